"""What follows a GEMM's sums: rounding, the fusion's other instructions, and the stores of its outputs."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from hlo_tools.analysis.affine import ZERO, Index, Point, fixed, unflattened
from hlo_tools.analysis.contractions import Contraction, substituted
from hlo_tools.backend.emit.arithmetic.narrow_floats import narrow
from hlo_tools.backend.emit.elements import Element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import output_stores
from hlo_tools.backend.gpu.contraction.layouts import BANK_GROUPS
from hlo_tools.backend.gpu.contraction.operands import ACCESS_BYTES, loop_values
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.graph import Computation, Instruction

_LOADS_IN_FLIGHT = 16  # of the partial sums that a thread adds

Sums = list[tuple[Point, Element]]  # each with its indices of the batch, M and N


class Span(NamedTuple):
    """The indices of M or of N that a tile has."""

    first: Index
    size: int
    first_stored: Index  # those before it are another tile's to store
    total: int  # the size of the matrix, which may be less than that of a tile

    def guards(self, offset: Index) -> list[Index]:
        return [x for x in (self.first + offset - self.first_stored, self.total - 1 - offset) if x.low < 0]

    def start_of_run(self, e: Emitter, offset: Index, width: int) -> Index:
        """Its index in the matrix, where the guards hold."""
        run, runs = (self.first + offset) // width, self.total // width
        return (run if run.within(runs) else e.variable(e.value(run), runs)) * width


@contextmanager
def each_run(b: GridBuilder, e: Emitter, tile: Array, width: int, batch: Index, m: Span, n: Span) -> Iterator[Sums]:
    """Run the body of the `with` for each run of the finished tile that this block stores.

    The sums pass through shared memory, so that the epilogue is emitted once, and its stores coalesce.
    """
    runs = m.size, n.size // width
    with e.loop(max(1, runs[0] * runs[1] // b.threads)) as number:
        i, run = unflattened(number * b.threads + e.variable(b.thread, b.threads), runs)
        j, in_tile = run * width, [] if i.within(m.size) else [m.size - 1 - i]
        with b.when(e.holds([*in_tile, *m.guards(i), *n.guards(j)])):
            sums = _read_run(b, e.address(tile, i * tile.dims[1] + j)[0], tile, width)
            row, column = m.start_of_run(e, i, 1), n.start_of_run(e, j, width)
            yield [((batch, row, column + lane), (x,)) for lane, x in enumerate(sums)]


def _read_run(b: GridBuilder, address: Value, tile: Array, width: int) -> list[Value]:
    lanes = min(width, ACCESS_BYTES // tile.type.itemsize)
    type = stored_type(tile.type).vector(lanes)
    if lanes == width:
        parts = [b.load_aligned(address, type)]
    else:
        # A run takes two loads. Half of the threads begin with its second half, or half of the banks would be idle.
        turn = b.op("udiv", b.thread, BANK_GROUPS // 2) & 1
        x, y = (b.load_aligned(b.offset(address, half * lanes, type), type) for half in (turn, turn ^ 1))
        is_turned = b.compare("ne", turn, 0)
        parts = [b.select(is_turned, y, x), b.select(is_turned, x, y)]
    return [b.extract(part, lane) for part in parts for lane in range(lanes)]


def emit_epilogue(e: Emitter, body: Computation, hero: Instruction, c: Contraction, sums: Sums) -> None:
    """Fusion lets the outputs read the hero only at their own point. Stores come last, so that adjacent ones merge."""
    results = []
    for point, total in sums:
        batch, m, n = map(loop_values, (c.batch, c.m, c.n), point)
        _bind(e, hero, total)
        stores = output_stores(body, e.results(body), substituted(c.result, batch | m | n), hero.array.dims)
        results.append([(store.to, store.at, e.read(store.instr, store.point)) for store in stores])
    for output in zip(*results, strict=True):
        for array, at, element in output:
            e.store(array, at, element)


def _bind(e: Emitter, hero: Instruction, total: Element) -> None:
    """A sum of floats is rounded here. If it is a NaN, it has no payload to keep."""
    type = hero.array.type
    rounded = (narrow(e.b, type, total[0], any_nan=True),) if type.is_float else total
    e.bind(hero, lambda _: rounded)


def combine_splits(b: GridBuilder, body: Computation, hero: Instruction, c: Contraction, partials: Array) -> None:
    """The second launch of split-K."""
    e, (splits, *dims) = Emitter(b), partials.dims
    with b.each_thread(hero.array.size) as number:
        point = unflattened(e.variable(number, hero.array.size), dims)

        def added(total: Value, first: Index, count: int) -> list[Value]:
            partial_sums = [e.load(partials, (first + n, *point))[0] for n in range(count)]
            return [reduce(operator.add, partial_sums, total)]

        def add_batch(batch: Value, total: Sequence[Value]) -> list[Value]:
            return added(total[0], e.variable(batch, batches) * _LOADS_IN_FLIGHT + rest + 1, _LOADS_IN_FLIGHT)

        batches, rest = divmod(splits - 1, _LOADS_IN_FLIGHT)
        total = added(e.load(partials, (ZERO, *point))[0], fixed(1), rest)
        emit_epilogue(
            e, body, hero, c, [(point, tuple(b.for_loop(0, batches, 1, total, add_batch) if batches else total))]
        )
