"""A thin dot as `result[batch, m, n] += rows[batch, m, k] * weights[batch, k, n]`, and how its weights lie."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from hlo_tools.analysis.accesses import Access, Trace
from hlo_tools.analysis.affine import FloorDiv, Index, Point, Var, flattened, index_of, unflattened
from hlo_tools.analysis.contractions import Contraction, Loops, contraction_of, trip_count
from hlo_tools.ir.graph import Instruction

LEAST_RUN = 32  # contiguous weights; fewer are no stream


class ThinProduct(NamedTuple):
    """The weights are the contraction's rhs. Its loops of N and of K are in the order in which the weights lie."""

    contraction: Contraction
    source: Instruction | None  # the array in memory that the weights are decoded from
    # By how many elements of it the next column and the next term lie further on. Packed weights share an element.
    n_stride: Fraction
    k_stride: Fraction
    # For how many columns, and for how many terms, those strides hold.
    n_run: int
    k_run: int
    decoding: float  # simple operations for each weight

    @staticmethod
    def of(dot: Instruction) -> ThinProduct:
        c = contraction_of(dot)
        if trip_count(c.m) > trip_count(c.n):
            c = c.swapped()
        trace = Trace([(c.rhs.instr, c.rhs.point)], lambda instr, point: False)
        decoding = sum(trace.work.values())
        matrices = [x for x in trace.accesses if _varies(x, c.n) and _varies(x, c.k)]
        if not matrices:
            return ThinProduct(c, None, Fraction(0), Fraction(0), 1, 1, decoding)
        source, _, offset = max(matrices, key=lambda x: x.instr.array.size)
        strides = {loop: abs(_stride(offset, loop)) for loop in c.n + c.k}
        n, k = (tuple(sorted(loops, key=lambda loop: -strides[loop] or -source.array.size)) for loops in (c.n, c.k))
        # Columns that do not continue those after them, such as the heads in [head, K, column], are other matrices.
        run = _evenly_spaced(n, strides)
        outer = n[: -len(run)] if trip_count(run) >= LEAST_RUN else ()
        c = c._replace(batch=c.batch + outer, k=k, rhs=c.rhs._replace(free=n[len(outer) :]))
        runs = trip_count(run), trip_count(_evenly_spaced(k, strides))
        return ThinProduct(c, source, strides[n[-1]], strides[k[-1]], *runs, decoding)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Of the batch, M, N and K."""
        c = self.contraction
        return trip_count(c.batch), trip_count(c.m), trip_count(c.n), trip_count(c.k)

    @property
    def source_itemsize(self) -> int:
        return self.source.array.type.itemsize if self.source else 0

    @property
    def has_rows_innermost(self) -> bool:
        """Whether neighbours in the result belong to different rows, as when the weights are the lhs."""
        c = self.contraction
        last = next((index for index in reversed(c.result) if index.terms), None)
        return last is not None and not last.vars.isdisjoint(c.m)

    def position(self, loops: Loops, point: Point) -> Index:
        """The number, within some of the loops, of a point of the result."""
        at = dict(zip(self.contraction.result, point, strict=True))
        return flattened(tuple(at[index_of(loop)] for loop in loops), [loop.size for loop in loops])


def loop_values(loops: Loops, position: Index) -> dict[Var, Index]:
    """Where the loops stand in the iteration of this number."""
    return dict(zip(loops, unflattened(position, [loop.size for loop in loops]), strict=True))


def _varies(access: Access, loops: Loops) -> bool:
    return any(_stride(access.offset, loop) for loop in loops)


def _stride(index: Index, loop: Var) -> Fraction:
    """The mean step of the index from one iteration to the next. What is looked up counts as constant."""
    terms = index.terms.items()
    divided = (n * _stride(x.dividend, loop) / x.divisor for x, n in terms if isinstance(x, FloorDiv))
    return sum(divided, Fraction(index.terms.get(loop, 0)))


def _evenly_spaced(loops: Loops, strides: dict[Var, Fraction]) -> Loops:
    """The innermost loops, as far as each continues the next one."""
    first = len(loops) - 1
    while first and strides[loops[first - 1]] == strides[loops[first]] * loops[first].size:
        first -= 1
    return loops[first:]
