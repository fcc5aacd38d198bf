"""Column reductions, and products of a vector with a matrix.

If each lane reduced a whole column, every iteration would touch a new page. So a band of rows is reduced across the
whole width into a row of accumulators, and then the next band. The processor sees a few streams, which it can prefetch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.affine import Index, Point, unflattened
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.analysis.reducers import monoid_of
from hlo_tools.backend.emit.elements import Element, flatten, number_element, regroup, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.reductions import Reduction, reduction_at, splat_accumulators
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction


def can_reduce_in_bands(instr: Instruction) -> bool:
    """Each band starts from the identity, so the reducer must be a known monoid."""
    is_monoid = isinstance(instr.op, ops.Dot) or (isinstance(instr.op, ops.Reduce) and monoid_of(instr.op.to_apply))
    return bool(is_monoid) and staged_row_dims(instr) is None and 0 not in reduction_sizes(instr)


class ColumnReduction:
    """The accumulators of one reduction, for one run of the vector loop."""

    def __init__(self, e: Emitter, instr: Instruction, width: int, point_at: Callable[[Index], Point | None]) -> None:
        """`point_at` gives the reduction's point for some columns, or None where a pad or concatenate omits it."""
        self.e, self.instr, self.point_at = e, instr, point_at
        monoid = reduction_at(e, instr, ()).monoid
        assert monoid is not None
        self.identity = number_element(e.b, monoid.type, monoid.identity)
        self.accumulators = Array(e.b.scratch(width * monoid.type.itemsize), monoid.type, (width,))

    def accumulate(self, band: int, column_loops: Callable[[], Iterable[Index]]) -> None:
        """`column_loops` opens the loops over this task's columns."""
        e, b, height = self.e, self.e.b, math.prod(reduction_sizes(self.instr))
        with b.loop(0, height, band) as top:
            for column in column_loops():
                if (point := self.point_at(column)) is None:
                    continue
                reduction = reduction_at(e, self.instr, point)
                partial = self._reduce_band(reduction, top, b.op("smin", top + band, height), e.lanes_at((column,)))
                is_first = b.compare("eq", top, 0)
                before = select_element(b, is_first, self.identity, e.load(self.accumulators, (column,)))
                e.store(self.accumulators, (column,), reduction.combine([before], partial)[0])

    def _reduce_band(self, reduction: Reduction, top: Value, bottom: Value, lanes: int) -> list[Element]:
        dims, start = reduction_sizes(self.instr), splat_accumulators(self.e.b, [self.identity], lanes)

        def step(row: Value, carried: Sequence[Value]) -> list[Value]:
            inner = unflattened(self.e.variable(row, math.prod(dims)), dims)
            return flatten(reduction.step(regroup(carried, start), inner))

        return regroup(self.e.b.for_loop(top, bottom, 1, flatten(start), step), start)

    def finish(self, column: Index) -> None:
        """Let the reduction's users find its result."""
        if (point := self.point_at(column)) is not None:
            reduction = reduction_at(self.e, self.instr, point)
            total = reduction.combine(reduction.initial(), [self.e.load(self.accumulators, (column,))])
            self.e.remember(self.instr, point, reduction.result(total)[0])
