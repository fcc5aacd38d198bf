"""The kernels that are one loop nest: fusions with no hero, and the in-place dynamic-update-slice.

The kind of the schedule says how threads share the nest: a thread for each element (`maps`), a thread group for each
row (`reductions`), a block for each tile (`transposes`), or several blocks for one reduction (`split_reductions`).
"""

from __future__ import annotations

from functools import lru_cache

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest, UpdateNest
from hlo_tools.backend.gpu.nest.maps import MapSchedule, choose_map, emit_map
from hlo_tools.backend.gpu.nest.reductions import ReductionSchedule, choose_reduction, emit_reduction
from hlo_tools.backend.gpu.nest.split_reductions import SplitReductionSchedule, choose_split, emit_split
from hlo_tools.backend.gpu.nest.transposes import TransposeSchedule, choose_transpose, emit_transpose
from hlo_tools.backend.schedules import Schedule
from hlo_tools.ir.graph import Computation, Instruction

UPDATE_KINDS = (MapSchedule, ReductionSchedule, TransposeSchedule)
NEST_KINDS = (*UPDATE_KINDS, SplitReductionSchedule)


def choose_nest(body: Computation, root: Instruction, device: GpuModel) -> Schedule:
    return choose_split(body) or _choose(_nest_of(body, body.version, None, device))


def emit_nest(kernel: GridKernel, body: Computation, root: Instruction, schedule: Schedule) -> None:
    if isinstance(schedule, SplitReductionSchedule):
        emit_split(kernel, body, schedule)
    else:
        _emit(kernel, _nest_of(body, body.version, None, kernel.device), schedule)


def choose_update(body: Computation, hero: Instruction, device: GpuModel) -> Schedule:
    return _choose(_nest_of(body, body.version, hero, device))


def emit_update(kernel: GridKernel, body: Computation, hero: Instruction, schedule: Schedule) -> None:
    _emit(kernel, _nest_of(body, body.version, hero, kernel.device), schedule)


@lru_cache(maxsize=1)
def _nest_of(body: Computation, version: int, update: Instruction | None, device: GpuModel) -> FusionNest:
    """A schedule is applied straight after it is chosen, so the two steps share one analysis."""
    return UpdateNest(body, update, device.target) if update else FusionNest(body, device.target)


def _choose(nest: FusionNest) -> Schedule:
    if nest.size == 0:
        return choose_map(1, has_inner_loops=False)
    cooperative = choose_reduction(nest.space) or choose_transpose(nest)
    return cooperative or choose_map(nest.size, has_inner_loops=bool(nest.space.trace.outer))


def _emit(kernel: GridKernel, nest: FusionNest, schedule: Schedule) -> None:
    if nest.size == 0:
        return
    match schedule:
        case MapSchedule():
            emit_map(kernel, nest, schedule)
        case ReductionSchedule():
            emit_reduction(kernel, nest, schedule)
        case TransposeSchedule():
            emit_transpose(kernel, nest, schedule)
