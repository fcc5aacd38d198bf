"""A CPU kernel for each fusion. Its hero, if it has one, decides the kernel's shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.cpu.contraction import GemmSchedule, choose_contraction, emit_contraction
from hlo_tools.backend.cpu.maps import choose_map, choose_update, emit_map, emit_update
from hlo_tools.backend.cpu.nest.schedule import NestSchedule
from hlo_tools.backend.cpu.scan import ScanSchedule, choose_scan, emit_scan
from hlo_tools.backend.cpu.scatter import ScatterSchedule, choose_scatter, emit_scatter
from hlo_tools.backend.cpu.select_and_scatter import (
    SelectAndScatterSchedule,
    choose_select_and_scatter,
    emit_select_and_scatter,
)
from hlo_tools.backend.cpu.sort import emit_sort
from hlo_tools.backend.cpu.sort.schedule import SortSchedule, choose_sort
from hlo_tools.backend.cpu.sort.top_k import TopKSchedule, choose_top_k, emit_top_k
from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.schedules import Schedule, require
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op


class KernelShape(NamedTuple):
    """Both functions take the fusion's body and its hero, or its root if it has none."""

    schedule: type[Schedule]
    choose: Callable[[Computation, Instruction, Target], Schedule]
    emit: Callable[[Kernel, Computation, Instruction, Any], None]  # the last argument is of the class `schedule`


_MAP = KernelShape(NestSchedule, choose_map, emit_map)
_CONTRACTION = KernelShape(GemmSchedule, choose_contraction, emit_contraction)
HERO_KERNELS: dict[type[Op], KernelShape] = {
    ops.Convolution: _CONTRACTION,
    ops.Dot: _CONTRACTION,
    ops.DynamicUpdateSlice: KernelShape(NestSchedule, choose_update, emit_update),
    ops.ReduceWindow: KernelShape(ScanSchedule, choose_scan, emit_scan),
    ops.Scatter: KernelShape(ScatterSchedule, choose_scatter, emit_scatter),
    ops.SelectAndScatter: KernelShape(SelectAndScatterSchedule, choose_select_and_scatter, emit_select_and_scatter),
    ops.Sort: KernelShape(SortSchedule, choose_sort, emit_sort),
    ops.TopK: KernelShape(TopKSchedule, choose_top_k, emit_top_k),
}
SCHEDULE_KINDS = tuple(dict.fromkeys(shape.schedule for shape in (_MAP, *HERO_KERNELS.values())))


def choose_schedule(fusion: Instruction[ops.Fusion], target: Target) -> Schedule:
    shape, hero = _shape_of(fusion.op.calls)
    return shape.choose(fusion.op.calls, hero, target)


def emit_kernel(fusion: Instruction[ops.Fusion], schedule: Schedule, target: Target) -> Kernel:
    shape, hero = _shape_of(fusion.op.calls)
    require(isinstance(schedule, shape.schedule), f"its kind must be {shape.schedule.kind}, not {schedule.kind}")
    kernel = Kernel(target, len(fusion.operands), len(fusion.shape.arrays()))
    shape.emit(kernel, fusion.op.calls, hero, schedule)
    return kernel


def _shape_of(body: Computation) -> tuple[KernelShape, Instruction]:
    hero = hero_of(body)
    return (HERO_KERNELS[type(hero.op)], hero) if hero else (_MAP, body.root)
