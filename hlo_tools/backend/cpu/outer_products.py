"""A register tile is a sum of outer products. How large it can be, and its loop where the lhs is contiguous."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import Type, Value
from hlo_tools.backend.target import Target

# From a position along K, a function that gives each row's element there, and the carried values, to the next ones.
Iteration = Callable[[Value, Callable[[int], Value], Sequence[Value]], Sequence[Value]]


def most_rows(target: Target, vectors: int) -> int:
    """Of a tile that is so many vectors wide. Registers are left for a row of the rhs and one element of the lhs.

    Where FMAs go by lane, each row of the lhs takes one too.
    """
    return (target.vector_registers - vectors - 1) // (vectors + target.has_fma_by_lane)


def most_vectors(target: Target, rows: int) -> int:
    """Likewise, of a tile with so many rows."""
    return (target.vector_registers - rows * target.has_fma_by_lane - 1) // (rows + 1)


def along_k(
    b: LoopBuilder,
    vector: Type,
    vectors: int,
    lhs_rows: Sequence[Value],
    span: tuple[Value, Value],
    initial: Sequence[Value],
    iteration: Iteration,
    *,
    may_be_empty: bool,
) -> Sequence[Value]:
    """The carried values after an iteration for each position of `span`, in order, for a tile `vectors` wide.

    x86 broadcasts an element as it loads it. NEON's FMA takes any lane of a register instead, so there one load of a
    row serves as many iterations as a vector has lanes.
    """
    start, stop = span

    def one(position: Value, carried: Sequence[Value]) -> Sequence[Value]:
        return iteration(position, lambda i: b.load(b.offset(lhs_rows[i], position, vector), vector.scalar), carried)

    def several(position: Value, carried: Sequence[Value]) -> Sequence[Value]:
        xs = [b.load(b.offset(row, position, vector), vector) for row in lhs_rows]
        for lane in range(vector.lanes):
            carried = iteration(position + lane, [b.extract(x, lane) for x in xs].__getitem__, carried)
        return carried

    by_lane = b.target.has_fma_by_lane and vector.lanes > 1 and (vector.is_float or vector.bits == 32)
    if not by_lane or len(lhs_rows) > most_rows(b.target, vectors):
        return b.for_loop(start, stop, 1, initial, one, may_be_empty=may_be_empty)
    rest = stop - ((stop - start) & vector.lanes - 1)
    return b.for_loop(rest, stop, 1, b.for_loop(start, rest, vector.lanes, initial, several), one)
