"""How threads share a loop nest that has folds. That decides the order of sums, so it depends on shapes alone."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.affine import vars_of
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.spaces import size_of
from hlo_tools.backend.gpu.thread_groups import LEAST_SHARED_STEPS, Seating
from hlo_tools.ir.sizes import ceil_div, power_above, power_below

BLOCK_THREADS = 256
_BUSY_THREADS = 2**16  # about as many as keep a large GPU busy
_STEPS = 8  # for each member: enough to repay combining their parts
_LEAST_COLUMNS = 8  # of a block: so many floats fill the smallest transfer from memory


class RowSchedule(NamedTuple):
    """A row is a point of the first `depth` axes. A team computes its folds, and then `span` of its elements."""

    depth: int
    seating: Seating
    threads: int  # of a block
    span: int
    spans: int  # of a row; each has a team, which computes the row's folds anew
    teams: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.teams * self.seating.members, self.threads)


class _Loop(NamedTuple):
    """A fold or a staged row."""

    depth: int  # how many axes must have values before it can run
    steps: int
    is_staged: bool


def row_schedule(plan: IterationSpace) -> RowSchedule | None:
    """None where each thread does best to compute whole elements by itself."""
    loops = _loops(plan)
    staged = [loop.depth for loop in loops if loop.is_staged]
    # Only a team has room for a staged row, so none may lie deeper than the teams.
    least = max(staged, default=0)
    depths = {max(loop.depth, least) for loop in loops if loop.is_staged or loop.steps >= LEAST_SHARED_STEPS}
    choices = [_schedule(plan, loops, depth) for depth in sorted(depths)]
    return min(choices, key=lambda schedule: _duration(schedule, loops), default=None)


def _loops(plan: IterationSpace) -> list[_Loop]:
    """Those that are not inside another."""
    found = []
    for instr, point in plan.trace.loops():
        if (needed := vars_of(point)).isdisjoint(plan.trace.outer):
            is_staged = staged_row_dims(instr) is not None
            steps = math.prod(dims_of(instr)[len(point) :] if is_staged else reduction_sizes(instr))
            found.append(_Loop(plan.depth(needed), steps, is_staged))
    return found


def _schedule(plan: IterationSpace, loops: list[_Loop], depth: int) -> RowSchedule:
    rows, length = size_of(plan.axes[:depth]), size_of(plan.axes[depth:])
    steps = max(loop.steps for loop in loops if loop.depth <= depth)
    is_column = length == 1 and not any(loop.is_staged for loop in loops) and _runs_down_columns(plan)
    members = _column_members(rows, steps) if is_column else _row_members(max(steps, min(length, 2 * WARP)))
    # Few long rows would leave most of the device idle. No span is shorter than the folds that it repeats.
    work = sum(loop.steps for loop in loops if loop.depth <= depth)
    spans = max(1, min(_BUSY_THREADS // (rows * members), length // max(work, members)))
    span = ceil_div(length, spans * members) * members
    spans = ceil_div(length, span)
    threads = min(BLOCK_THREADS, max(WARP, members * power_above(rows * spans)))
    return RowSchedule(
        depth, Seating(members, threads // members if is_column else 1), threads, span, spans, rows * spans
    )


def _runs_down_columns(plan: IterationSpace) -> bool:
    """Whether the folds find more adjacent elements from one result to the next than from one term to the next."""
    if not plan.axes:
        return False
    balance = 0
    for instr, _, offset in plan.trace.accesses:
        if inner := offset.vars & plan.trace.outer.keys():
            across = offset.stride(plan.axes[-1].step) in (1, -1)
            along = any(offset.stride(var) in (1, -1) for var in inner)
            balance += math.prod(dims_of(instr)) * (across or -along)
    return balance >= 0


def _row_members(steps: int) -> int:
    """Up to a warp, members cost only a shuffle for each doubling."""
    return power_below(max(min(steps // 2, WARP), min(steps // _STEPS, BLOCK_THREADS)))


def _column_members(columns: int, steps: int) -> int:
    room = BLOCK_THREADS // min(_LEAST_COLUMNS, power_above(columns))
    return power_below(min(room, steps // _STEPS, _BUSY_THREADS // columns))


def _duration(schedule: RowSchedule, loops: list[_Loop]) -> float:
    """The steps of one thread, times the turns that it takes for all threads to run."""
    members = schedule.seating.members
    common = sum(loop.steps for loop in loops if loop.depth <= schedule.depth)
    own = 1 + sum(loop.steps for loop in loops if loop.depth > schedule.depth)
    return (common + schedule.span * own) / members * max(1, schedule.teams * members / _BUSY_THREADS)
