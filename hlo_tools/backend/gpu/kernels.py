"""A GPU kernel for each fusion: its points are spread over blocks of threads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.gpu.contraction import emit_contraction
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.gpu.maps import emit_map, emit_update
from hlo_tools.backend.gpu.scan import emit_scan
from hlo_tools.backend.gpu.scatter import emit_scatter
from hlo_tools.backend.gpu.select_and_scatter import emit_select_and_scatter
from hlo_tools.backend.gpu.sort import emit_sort, emit_top_k
from hlo_tools.backend.schedules import Schedule
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op

HERO_KERNELS: dict[type[Op], Callable[[GridKernel, Computation, Instruction], None]] = {
    ops.DynamicUpdateSlice: emit_update,
    ops.Convolution: emit_contraction,
    ops.Dot: emit_contraction,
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


def choose_schedule(fusion: Instruction[ops.Fusion], device: GpuModel) -> Schedule:
    return Default()


def emit_kernel(fusion: Instruction[ops.Fusion], schedule: Schedule, device: GpuModel) -> GridKernel:
    body = fusion.op.calls
    kernel = GridKernel(device, len(fusion.operands), len(fusion.shape.arrays()))
    hero = hero_of(body)
    try:
        if hero is None:
            emit_map(kernel, body)
        else:
            HERO_KERNELS[type(hero.op)](kernel, body, hero)
    except UnsupportedError as error:
        if error.place:
            raise
        named = hero or body.root
        problem = f"{named.op.opcode} %{named.name} cannot be compiled for a GPU: {error.message}"
        raise UnsupportedError(problem, place=named.place, hint=error.hint) from None
    return kernel
