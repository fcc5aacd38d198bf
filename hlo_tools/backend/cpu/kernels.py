"""A CPU kernel for each fusion. Its hero, if it has one, decides the kernel's shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.cpu.contraction import GemmSchedule, choose_contraction, emit_contraction
from hlo_tools.backend.cpu.maps import emit_map, emit_update
from hlo_tools.backend.cpu.scan import emit_scan
from hlo_tools.backend.cpu.scatter import emit_scatter
from hlo_tools.backend.cpu.select_and_scatter import emit_select_and_scatter
from hlo_tools.backend.cpu.sort import emit_sort
from hlo_tools.backend.cpu.sort.top_k import emit_top_k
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


@dataclass(frozen=True)
class Default(Schedule):
    """The kernel chooses while it emits."""

    kind = "default"


def _unscheduled(emit: Callable[[Kernel, Computation, Instruction], None]) -> KernelShape:
    return KernelShape(Default, lambda *_: Default(), lambda kernel, body, hero, _: emit(kernel, body, hero))


_CONTRACTION = KernelShape(GemmSchedule, choose_contraction, emit_contraction)

_MAP = _unscheduled(lambda kernel, body, _: emit_map(kernel, body))
HERO_KERNELS: dict[type[Op], KernelShape] = {
    ops.Convolution: _CONTRACTION,
    ops.Dot: _CONTRACTION,
    ops.DynamicUpdateSlice: _unscheduled(emit_update),
    ops.ReduceWindow: _unscheduled(emit_scan),
    ops.Scatter: _unscheduled(emit_scatter),
    ops.SelectAndScatter: _unscheduled(emit_select_and_scatter),
    ops.Sort: _unscheduled(emit_sort),
    ops.TopK: _unscheduled(emit_top_k),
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
