"""Column reductions, and products of a vector with a matrix.

If each lane folded a whole column, every step would touch a new page. So a band of rows is folded across the whole
width into a row of accumulators, and then the next band: the processor sees a few streams, which it can prefetch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.affine import Index, Point, unflattened, vars_of
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.analysis.reducers import monoid_of
from hlo_tools.backend.emit.elements import Element, flatten, number_element, regroup, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import Axis, IterationSpace
from hlo_tools.backend.emit.fusion.reductions import Reduction, reduction_at, splat_accumulators
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction

LEAST_CHUNK = 512  # columns for one task; fewer would make the streams too short
_BAND = 16
_WIDTHS = range(64, 16385)  # narrower rows are one stream anyway, and wider accumulators would leave the cache


def column_fold(plan: IterationSpace, vector: Axis | None) -> Instruction | None:
    """The nest's only fold, if its columns lie along the lanes and are long."""
    loops = plan.trace.loops()
    if vector is None or vector is not plan.axes[-1] or vector.size not in _WIDTHS or len(loops) != 1:
        return None
    instr, point = loops[0]
    if staged_row_dims(instr) is not None or vector.step not in vars_of(point):
        return None
    is_any_order = isinstance(instr.op, ops.Dot) or (isinstance(instr.op, ops.Reduce) and monoid_of(instr.op.to_apply))
    steps = [var for var in plan.trace.outer if var.size > 1]
    is_tall = bool(steps) and math.prod(reduction_sizes(instr)) > 2 * _BAND
    is_strided = is_tall and any((offset.stride(steps[-1]) or 0) >= _WIDTHS.start for offset in plan.offsets)
    return instr if is_any_order and is_strided else None


class Columns:
    """The accumulators of one fold, for one run of the vector axis."""

    def __init__(self, e: Emitter, instr: Instruction, size: int, point_at: Callable[[Index], Point | None]) -> None:
        """`point_at` gives the fold's point for some columns, or None where a pad or a concatenate spares it."""
        self.e, self.instr, self.point_at = e, instr, point_at
        monoid = reduction_at(e, instr, ()).monoid
        assert monoid is not None
        self.identity = number_element(e.b, monoid.type, monoid.identity)
        self.sums = Array(e.b.scratch(size * monoid.type.itemsize), monoid.type, (size,))

    def accumulate(self, columns: Callable[[], Iterable[Index]]) -> None:
        """`columns` opens the loops over this task's columns."""
        e, b, height = self.e, self.e.b, math.prod(reduction_sizes(self.instr))
        with b.loop(0, height, _BAND) as top:
            for column in columns():
                if (point := self.point_at(column)) is None:
                    continue
                fold = reduction_at(e, self.instr, point)
                band = self._band(fold, top, b.op("smin", top + _BAND, height), e.lanes_at((column,)))
                before = select_element(b, b.compare("eq", top, 0), self.identity, e.load(self.sums, (column,)))
                e.store(self.sums, (column,), fold.combine([before], band)[0])

    def _band(self, fold: Reduction, top: Value, bottom: Value, lanes: int) -> list[Element]:
        dims, start = reduction_sizes(self.instr), splat_accumulators(fold.b, [self.identity], lanes)

        def step(row: Value, carried: Sequence[Value]) -> list[Value]:
            return flatten(fold.step(regroup(carried, start), unflattened(self.e.variable(row, math.prod(dims)), dims)))

        return regroup(fold.b.for_loop(top, bottom, 1, flatten(start), step), start)

    def finish(self, column: Index) -> None:
        """Let the fold's users find its result."""
        if (point := self.point_at(column)) is not None:
            fold = reduction_at(self.e, self.instr, point)
            (result,) = fold.result(fold.combine(fold.initial(), [self.e.load(self.sums, (column,))]))
            self.e.remember(self.instr, point, result)
