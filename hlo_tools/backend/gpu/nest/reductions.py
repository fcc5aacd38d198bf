"""Row and column reductions, with their producers and consumers, as in a softmax.

A row is a point of the outer axes. A thread group computes the reductions that the row needs, and then the row's
elements. The schedule decides the order of each sum, so the default one depends on shapes and not on the device.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.affine import vars_of
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest, strided_loop
from hlo_tools.backend.gpu.nest.thread_groups import ThreadGroup, ThreadLayout
from hlo_tools.backend.gpu.spaces import delinearized, indices_at, size_of
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir.sizes import ceil_div, power_above, power_below

_BUSY_THREADS = 2**16  # about as many as keep a large GPU busy
_TERMS_PER_THREAD = 8  # enough to repay combining the threads' partial results
_MIN_COLUMNS = 8  # of a block: so many floats fill a sector, the smallest transfer from memory
_SERIAL_BELOW = 16  # terms; a thread finishes a shorter reduction sooner than a group could combine its results


@dataclass(frozen=True)
class ReductionSchedule(Schedule):
    kind = "reduction"

    outer_axes: int  # how many axes of the iteration space pick the row
    block_size: int
    threads_per_row: int  # the size of a thread group
    layout: ThreadLayout
    groups_per_row: int  # each computes a segment of the row's elements, and all of the row's reductions
    serial_below: int  # every thread of a group computes a reduction of fewer terms by itself


def _segments(length: int, threads: int, groups: int) -> tuple[int, int]:
    """The length and the number of a row's segments. That length is a multiple of a group's threads."""
    segment = ceil_div(length, groups * threads) * threads
    return segment, ceil_div(length, segment)


# Choosing


class _InnerLoop(NamedTuple):
    """A reduction or a staged row."""

    depth: int  # how many axes must have values before it can run
    trips: int
    is_staged: bool


def choose_reduction(space: IterationSpace) -> ReductionSchedule | None:
    """None where each thread does best to compute whole elements by itself."""
    loops = _inner_loops(space)
    # Only a group has memory for a staged row, so every axis that such a row depends on is an outer one.
    least = max((loop.depth for loop in loops if loop.is_staged), default=0)
    depths = {max(loop.depth, least) for loop in loops if loop.is_staged or loop.trips >= _SERIAL_BELOW}
    candidates = [_candidate(space, loops, depth) for depth in sorted(depths)]
    return min(candidates, key=lambda schedule: _cost(space, loops, schedule), default=None)


def _inner_loops(space: IterationSpace) -> list[_InnerLoop]:
    """Those that are not inside another."""
    found = []
    for instr, point in space.trace.loops():
        if (needed := vars_of(point)).isdisjoint(space.trace.outer):
            is_staged = staged_row_dims(instr) is not None
            trips = math.prod(dims_of(instr)[len(point) :] if is_staged else reduction_sizes(instr))
            found.append(_InnerLoop(space.depth(needed), trips, is_staged))
    return found


def _candidate(space: IterationSpace, loops: list[_InnerLoop], depth: int) -> ReductionSchedule:
    rows, length = size_of(space.axes[:depth]), size_of(space.axes[depth:])
    trips = [loop.trips for loop in loops if loop.depth <= depth]
    is_column = length == 1 and not any(loop.is_staged for loop in loops) and _is_column_reduction(space)
    threads = _column_threads(rows, max(trips)) if is_column else _row_threads(max(*trips, min(length, 2 * WARP)))
    # A few long rows would leave most of the device idle. No segment is shorter than the reductions that it repeats.
    wanted = max(1, min(_BUSY_THREADS // (rows * threads), length // max(sum(trips), threads)))
    _, groups = _segments(length, threads, wanted)
    block_size = min(BLOCK_SIZE, max(WARP, threads * power_above(rows * groups)))
    return ReductionSchedule(depth, block_size, threads, "column" if is_column else "row", groups, _SERIAL_BELOW)


def _is_column_reduction(space: IterationSpace) -> bool:
    """Whether more reads have unit stride from one result to the next than from one term to the next."""
    if not space.axes:
        return False
    balance = 0
    for instr, _, offset in space.trace.accesses:
        if inner := offset.vars & space.trace.outer.keys():
            across = offset.stride(space.axes[-1].step) in (1, -1)
            along = any(offset.stride(var) in (1, -1) for var in inner)
            balance += math.prod(dims_of(instr)) * (across or -along)
    return balance >= 0


def _row_threads(terms: int) -> int:
    """Up to a warp, doubling the threads costs only one more shuffle."""
    return power_below(max(min(terms // 2, WARP), min(terms // _TERMS_PER_THREAD, BLOCK_SIZE)))


def _column_threads(columns: int, terms: int) -> int:
    most = BLOCK_SIZE // min(_MIN_COLUMNS, power_above(columns))
    return power_below(min(most, terms // _TERMS_PER_THREAD, _BUSY_THREADS // columns))


def _cost(space: IterationSpace, loops: list[_InnerLoop], schedule: ReductionSchedule) -> float:
    """The iterations of one thread, times the number of waves in which the device runs all threads."""
    depth, threads = schedule.outer_axes, schedule.threads_per_row
    segment, groups = _segments(size_of(space.axes[depth:]), threads, schedule.groups_per_row)
    per_row = sum(loop.trips for loop in loops if loop.depth <= depth)
    per_element = 1 + sum(loop.trips for loop in loops if loop.depth > depth)
    waves = max(1, size_of(space.axes[:depth]) * groups * threads / _BUSY_THREADS)
    return (per_row + segment * per_element) / threads * waves


# Applying


def emit_reduction(kernel: GridKernel, nest: FusionNest, schedule: ReductionSchedule) -> None:
    space, b = nest.space, GridBuilder(kernel, schedule.block_size)
    _check(space, schedule)
    outer, inner = space.axes[: schedule.outer_axes], space.axes[schedule.outer_axes :]
    segment, segments = _segments(size_of(inner), schedule.threads_per_row, schedule.groups_per_row)
    groups = size_of(outer) * segments
    blocks = ceil_div(groups * schedule.threads_per_row, b.threads)
    group = ThreadGroup(b, schedule.threads_per_row, schedule.layout, blocks, schedule.serial_below)
    # Spare groups in the last block must reach each barrier too. They repeat the last row, and store nothing.
    e, number = group.e, b.block * group.per_block + group.number
    row, nth = delinearized(b, b.op("smin", number, groups - 1), (size_of(outer), segments))
    indices, first = indices_at(e, row, outer), nth * segment

    rest = group.hoist([axis.size for axis in inner], lambda point: nest.body_at(space.point([*indices, *point])))
    stop = b.select(b.compare("slt", number, groups), b.op("smin", first + segment, size_of(inner)), 0)
    if not inner and any(offset in space.stores for offset in space.offsets):
        b.barrier()  # the result may replace an operand that the whole group has read
    with strided_loop(b, first + group.rank, stop, group.size) as position:
        nest.store(e, space.point([*indices, *rest.point(indices_at(e, position, rest.axes))]))
    b.launch(blocks)


def _check(space: IterationSpace, schedule: ReductionSchedule) -> None:
    require_range("outer_axes", schedule.outer_axes, 0, len(space.axes))
    require_range("groups_per_row", schedule.groups_per_row, 1, size_of(space.axes[schedule.outer_axes :]))
    require_power_of_two("threads_per_row", schedule.threads_per_row, schedule.block_size)
    require(schedule.serial_below >= 1, f"serial_below must be positive, but is {schedule.serial_below}")
