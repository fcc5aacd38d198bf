"""A CPU kernel for each fusion. Its hero, if it has one, decides the kernel's shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.cpu.contraction import emit_contraction
from hlo_tools.backend.cpu.maps import emit_map, emit_update
from hlo_tools.backend.cpu.scan import emit_scan
from hlo_tools.backend.cpu.scatter import emit_scatter
from hlo_tools.backend.cpu.select_and_scatter import emit_select_and_scatter
from hlo_tools.backend.cpu.sort import emit_sort
from hlo_tools.backend.cpu.sort.top_k import emit_top_k
from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op

HERO_KERNELS: dict[type[Op], Callable[[Kernel, Computation, Instruction], None]] = {
    ops.Convolution: emit_contraction,
    ops.Dot: emit_contraction,
    ops.DynamicUpdateSlice: emit_update,
    ops.ReduceWindow: emit_scan,
    ops.Scatter: emit_scatter,
    ops.SelectAndScatter: emit_select_and_scatter,
    ops.Sort: emit_sort,
    ops.TopK: emit_top_k,
}


@dataclass(frozen=True)
class Default(Schedule):
    """The kernel chooses while it emits."""

    kind = "default"


SCHEDULE_KINDS = (Default,)


def choose_schedule(fusion: Instruction[ops.Fusion], target: Target) -> Schedule:
    return Default()


def emit_kernel(fusion: Instruction[ops.Fusion], schedule: Schedule, target: Target) -> Kernel:
    body = fusion.op.calls
    kernel = Kernel(target, len(fusion.operands), len(fusion.shape.arrays()))
    if hero := hero_of(body):
        HERO_KERNELS[type(hero.op)](kernel, body, hero)
    else:
        emit_map(kernel, body)
    return kernel
