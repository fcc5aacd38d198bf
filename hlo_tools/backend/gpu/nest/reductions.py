"""Row and column reductions, with their producers and consumers, as in a softmax.

A row is a point of the outer axes. A thread group computes the reductions that the row needs, and then the row's
elements. Where its loops are unrolled whole, each pass finds the row's values in the registers that the last one left.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopAxis, LoopBody
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.gpu.nest.chunks import segments
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest, NestBuilder
from hlo_tools.backend.gpu.nest.thread_groups import GroupPlan, ThreadGroup, ThreadLayout
from hlo_tools.backend.gpu.nest.unrolling import check_unrolling
from hlo_tools.backend.gpu.spaces import delinearized, size_of
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir import ops
from hlo_tools.ir.sizes import ceil_div

_MOST_ROWS = 64  # of a tile


@dataclass(frozen=True)
class ReductionSchedule(Schedule):
    """A thread group shares each row. `block_size` and `threads_per_row` are powers of two."""

    kind = "reduction"
    ordering = (
        "outer_axes",
        "threads_per_row",
        "layout",
        "groups_per_row",
        "serial_below",
        "vector_size",
        "unroll",
        "unroll_terms",
        "row_tile",
        "stage_rows",
    )

    outer_axes: int  # how many axes of the iteration space pick the row
    block_size: int
    threads_per_row: int  # the size of a thread group
    layout: ThreadLayout  # a group's threads are adjacent (`row`), or interleaved with other groups' (`column`)
    groups_per_row: int  # each computes a segment of the row's elements, and all of the row's reductions
    serial_below: int  # every thread of a group computes a reduction of fewer terms by itself
    vector_size: int = 1  # the adjacent terms, or elements of the row, in a chunk
    unroll: int = 1  # chunks in an iteration, whose loads are in flight together
    unroll_terms: int = 0  # a reduction that one thread computes has no loop if it has at most so many terms
    # The rows along each outer axis that a group computes together. Each divides its axis; empty for one row.
    row_tile: tuple[int, ...] = ()
    stage_rows: bool = True  # whether a staged row goes to shared memory, or is computed where it is read

    def summation_order(self) -> Hashable:
        """In the column layout, the block's size sets how many threads of a group share a warp."""
        return super().summation_order(), self.layout == "column" and self.block_size

    @property
    def plan(self) -> GroupPlan:
        fields = self.vector_size, self.unroll, self.serial_below, self.stage_rows
        return GroupPlan(self.threads_per_row, self.layout, *fields)


def emit_reduction(kernel: GridKernel, nest: FusionNest, schedule: ReductionSchedule) -> None:
    space, b = nest.space, NestBuilder(kernel, schedule.block_size)
    _check(space, schedule)
    outer, inner = space.axes[: schedule.outer_axes], space.axes[schedule.outer_axes :]
    tile, length = schedule.row_tile or (1,) * len(outer), size_of(inner)
    chunk_count = length // math.gcd(length, schedule.vector_size)
    segment, per_row = segments(chunk_count, schedule.threads_per_row, schedule.groups_per_row)
    tiles = size_of(outer) // math.prod(tile)
    groups = tiles * per_row
    blocks = ceil_div(groups * schedule.threads_per_row, b.threads)
    e = nest.emitter(b, schedule.unroll_terms)
    group = ThreadGroup(b, e, schedule.plan, blocks)
    # Spare groups in the last block must reach each barrier too. They repeat the last row, and store nothing.
    number, has_spares = b.block * group.per_block + group.number, groups % group.per_block != 0
    own, nth = delinearized(b, b.op("smin", number, groups - 1) if has_spares else number, (tiles, per_row))
    rows = _rows_of_tile(e, own, outer, tile)

    def points(inner_points: Sequence[Point]) -> list[Point]:
        return [space.point([*row, *point]) for row in rows for point in inner_points]

    def body(inner_point: Point) -> LoopBody:
        bodies = list(map(nest.body_at, points([inner_point])))
        return LoopBody([root for x in bodies for root in x.roots], [store for x in bodies for store in x.stores])

    chunks = group.hoist([axis.size for axis in inner], body, for_all=bool(inner))
    if not inner and _may_be_in_place(kernel, space):
        b.barrier()  # the result may replace an operand that the whole group has read
    with b.when(b.compare("slt", number, groups)) if has_spares else nullcontext():
        group.workers.visit_segment(chunks.count, nth, segment, lambda ns: nest.store(e, points(chunks.points(*ns))))
    b.launch(blocks)


def _may_be_in_place(kernel: GridKernel, space: IterationSpace) -> bool:
    operands = [x for x in space.trace.accesses if isinstance(x.instr.op, ops.Parameter)]
    return any(x.offset in space.stores and x.instr.op.number not in kernel.read_only for x in operands)


def _rows_of_tile(e: Indexer, number: Value, axes: Sequence[LoopAxis], tile: Sequence[int]) -> list[tuple[Index, ...]]:
    """The indices of each row of the tile with this number."""
    counts = [axis.size // side for axis, side in zip(axes, tile, strict=True)]
    corner = map(e.variable, delinearized(e.b, number, counts), counts)
    return list(
        itertools.product(*([at * side + n for n in range(side)] for at, side in zip(corner, tile, strict=True)))
    )


def _check(space: IterationSpace, schedule: ReductionSchedule) -> None:
    require_range("outer_axes", schedule.outer_axes, 0, len(space.axes))
    require_range("groups_per_row", schedule.groups_per_row, 1, size_of(space.axes[schedule.outer_axes :]))
    require_power_of_two("threads_per_row", schedule.threads_per_row, schedule.block_size)
    require(schedule.serial_below >= 1, f"serial_below must be positive, but is {schedule.serial_below}")
    tile, sizes = schedule.row_tile, [axis.size for axis in space.axes[: schedule.outer_axes]]
    divides = len(tile) == len(sizes) and all(n > 0 and size % n == 0 for n, size in zip(tile, sizes, strict=True))
    require(divides or not tile, f"row_tile must be empty, or have a divisor of each of {sizes}")
    require(math.prod(tile) <= _MOST_ROWS, f"row_tile must hold at most {_MOST_ROWS} rows")
    check_unrolling(space.trace, schedule.vector_size, schedule.unroll, schedule.unroll_terms, math.prod(tile))
