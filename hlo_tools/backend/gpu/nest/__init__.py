"""The kernels that are one loop nest: fusions with no hero, and the in-place dynamic-update-slice.

The kind of the schedule says how threads share the nest: a thread for each element (`maps`), a thread group for each
row (`reductions`), a block for each tile (`transposes`), or several blocks for one reduction (`split_reductions`).

All are limited by memory. A thread takes a chunk of adjacent elements at a time, and adjacent threads take adjacent
chunks. The nest emits scalar code, which `gpu/transforms` vectorises, so any chunk size is right for any shape. The
default is the widest at which each large array moves as one aligned vector: 4 elements of f32, 2 of a slice that starts
at column 2, and 1 for rows of odd length or a start that is known only at run time. Default schedules depend on shapes
alone, and not on the device.

A fusion with no hero can take any kind that its structure allows, a dynamic-update-slice any but `split-reduction`, and
a large dot also `map` or `reduction`.
"""

from __future__ import annotations

from functools import lru_cache

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.gpu.nest.choose_reduction import choose_reduction
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest, UpdateNest
from hlo_tools.backend.gpu.nest.maps import MapSchedule, choose_map, emit_map
from hlo_tools.backend.gpu.nest.reductions import ReductionSchedule, emit_reduction
from hlo_tools.backend.gpu.nest.split_reductions import SplitReductionSchedule, choose_split, emit_split
from hlo_tools.backend.gpu.nest.thin_dots import is_thin
from hlo_tools.backend.gpu.nest.transposes import TransposeSchedule, choose_transpose, emit_transpose
from hlo_tools.backend.kernel_shapes import KernelShape
from hlo_tools.backend.schedules import Schedule
from hlo_tools.ir.graph import Computation, Instruction

_DOT_KINDS = (MapSchedule, ReductionSchedule)
UPDATE_KINDS = (*_DOT_KINDS, TransposeSchedule)
NEST_KINDS = (*UPDATE_KINDS, SplitReductionSchedule)


def choose_nest(body: Computation, root: Instruction, device: GpuModel) -> Schedule:
    whole = _choose(_nest_of(body, body.version, None, device))
    return choose_split(body, whole) or whole


def emit_nest(kernel: GridKernel, body: Computation, root: Instruction, schedule: Schedule) -> None:
    if isinstance(schedule, SplitReductionSchedule):
        emit_split(kernel, body, schedule)
    else:
        _emit(kernel, _nest_of(body, body.version, None, kernel.device), schedule)


def choose_update(body: Computation, hero: Instruction, device: GpuModel) -> Schedule:
    return _choose(_nest_of(body, body.version, hero, device))


def emit_update(kernel: GridKernel, body: Computation, hero: Instruction, schedule: Schedule) -> None:
    _emit(kernel, _nest_of(body, body.version, hero, kernel.device), schedule)


def or_nest_if_thin(gemm: KernelShape[GpuModel, GridKernel]) -> KernelShape[GpuModel, GridKernel]:
    """A dot can also be a loop nest, and by default is one if its tiles would be mostly padding."""

    def choose(body: Computation, hero: Instruction, device: GpuModel) -> Schedule:
        return (choose_nest if is_thin(hero) else gemm.choose)(body, hero, device)

    def emit(kernel: GridKernel, body: Computation, hero: Instruction, schedule: Schedule) -> None:
        (emit_nest if isinstance(schedule, _DOT_KINDS) else gemm.emit)(kernel, body, hero, schedule)

    return KernelShape((*gemm.kinds, *_DOT_KINDS), choose, emit)


@lru_cache(maxsize=1)
def _nest_of(body: Computation, version: int, update: Instruction | None, device: GpuModel) -> FusionNest:
    """A schedule is applied straight after it is chosen, so the two steps share one analysis."""
    return UpdateNest(body, update, device.target) if update else FusionNest(body, device.target)


def _choose(nest: FusionNest) -> Schedule:
    if nest.size == 0:
        return choose_map(nest)
    return choose_reduction(nest) or choose_transpose(nest) or choose_map(nest)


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
