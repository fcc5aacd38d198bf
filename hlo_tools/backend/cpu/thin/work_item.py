"""What both directions of the lanes need to multiply one block of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from math import prod

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Index, Point, Var
from hlo_tools.analysis.contractions import substituted
from hlo_tools.backend.cpu.thin.product import ThinProduct, loop_values
from hlo_tools.backend.cpu.thin.schedule import ThinSchedule
from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.sizes import ceil_div

Sums = Callable[[Index, Index], Value]  # reads the finished sums at a row, and at a column of the block


class WorkItem:
    """One block of columns in one matrix of the batch. Its methods count columns from the first of the block."""

    def __init__(self, e: Emitter, product: ThinProduct, schedule: ThinSchedule, matrix: Index, first: Index) -> None:
        self.e, self.b, self.product, self.schedule = e, e.b, product, schedule
        self.matrix, self.first_column = matrix, first
        self.type = product.contraction.accumulator
        self.lanes = e.b.target.lanes(self.type.itemsize)
        self.zero = self.b.constant(stored_type(self.type).vector(self.lanes), 0)
        _, self.m, _, self.k = product.sizes
        self.row_tiles = ceil_div(self.m, schedule.tile_rows)

    def scratch(self, *dims: int) -> Array:
        return Array(self.b.scratch(prod(dims) * self.type.itemsize), self.type, dims)

    def load(self, array: Array, *point: Index) -> Value:
        return self.e.load(array, point)[0]

    def row_element(self, row: Index, k: Index) -> Value:
        """Of the thin operand. The rows that fill up the last tile repeat the last one."""
        c = self.product.contraction
        point = substituted(c.lhs.point, self._loop_values(m=self.e.capped(row, self.m), k=k))
        return self.b.splat(self.e.read(c.lhs.instr, point)[0], self.e.lanes_at((k,)))

    def weight(self, column: Index, k: Index) -> Value:
        (x,) = self.e.read(self.product.contraction.rhs.instr, self._weight_point(column, k))
        return self.b.splat(x, self.e.lanes_at((column, k)))

    def result_point(self, row: Index, column: Index) -> Point:
        return substituted(self.product.contraction.result, self._loop_values(m=row, n=self.first_column + column))

    def source_bytes(self, elements: Fraction) -> int:
        return int(elements * self.product.source_itemsize)

    def prefetch(self, column: Index, k: Index, distances: Iterable[Value]) -> None:
        """Prefetch the memory at these distances in bytes after a weight."""
        e, source = self.e, self.product.source
        if source is None or not self.schedule.prefetch_bytes:
            return
        trace = Trace([(self.product.contraction.rhs.instr, self._weight_point(column, k))], lambda instr, point: False)
        if access := next((x for x in trace.accesses if x.instr is source), None):
            pointer = e.address(e.operand(source), access.offset)[0]
            for distance in distances:
                self.b.prefetch(self.b.offset(pointer, distance), self.schedule.prefetch_level)

    def share_of_prefetches(self, count: int, row_tile: Index) -> list[Value]:
        """The numbers below `count` that fall to one tile of rows. Taking turns keeps the memory evenly busy."""
        share = ceil_div(count, self.row_tiles)
        first = self.b.op("smin", self.e.value(row_tile * share), count - share)
        return [first + number for number in range(share)]

    def outer_product(self, held: Sequence[Value], passing: Iterable[Value], sums: Sequence[Value]) -> list[Value]:
        """Added to the sums. Each of `passing` is loaded only when its turn comes, so they need just one register."""
        before = iter(sums)
        return [self.b.fma(x, y, next(before)) for y in passing for x in held]

    def _weight_point(self, column: Index, k: Index) -> Point:
        return substituted(self.product.contraction.rhs.point, self._loop_values(n=self.first_column + column, k=k))

    def _loop_values(self, **positions: Index) -> dict[Var, Index]:
        c = self.product.contraction
        values = loop_values(c.batch, self.matrix)
        for name, position in positions.items():
            values |= loop_values(getattr(c, name), position)
        return values
