"""A GPU kernel for each fusion. Its hero, if it has one, decides the kernel's shape."""

from __future__ import annotations

from hlo_tools.analysis.fusions import read_only_operands
from hlo_tools.backend.gpu import contraction, nest, scan, scatter, select_and_scatter, sort
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.kernel_shapes import KernelShape, KernelShapeTable
from hlo_tools.backend.schedules import Schedule, require
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op

_GEMM = KernelShape((contraction.GemmSchedule,), contraction.choose_gemm, contraction.emit_gemm)
HERO_KERNELS: dict[type[Op], KernelShape[GpuModel, GridKernel]] = {
    ops.Convolution: _GEMM,
    ops.Dot: nest.or_nest_if_thin(_GEMM),
    ops.DynamicUpdateSlice: KernelShape(nest.UPDATE_KINDS, nest.choose_update, nest.emit_update),
    ops.ReduceWindow: KernelShape((scan.ScanSchedule,), scan.choose_scan, scan.emit_scan),
    ops.Scatter: KernelShape((scatter.ScatterSchedule,), scatter.choose_scatter, scatter.emit_scatter),
    ops.SelectAndScatter: KernelShape(
        (select_and_scatter.SelectAndScatterSchedule,),
        select_and_scatter.choose_select_and_scatter,
        select_and_scatter.emit_select_and_scatter,
    ),
    ops.Sort: KernelShape((sort.SortSchedule,), sort.choose_sort, sort.emit_sort),
    ops.TopK: KernelShape((sort.TopKSchedule,), sort.choose_top_k, sort.emit_top_k),
}
_SHAPES = KernelShapeTable(KernelShape(nest.NEST_KINDS, nest.choose_nest, nest.emit_nest), HERO_KERNELS)
SCHEDULE_KINDS = _SHAPES.kinds


def choose_schedule(fusion: Instruction[ops.Fusion], device: GpuModel) -> Schedule:
    shape, hero = _SHAPES.find(fusion.op.calls)
    return shape.choose(fusion.op.calls, hero, device)


def emit_kernel(fusion: Instruction[ops.Fusion], schedule: Schedule, device: GpuModel) -> GridKernel:
    """A kernel beyond the device's limits is the fault of its schedule, unless that is the default one."""
    shape, hero = _SHAPES.find(fusion.op.calls)
    kernel = GridKernel(device, len(fusion.operands), len(fusion.shape.arrays()))
    kernel.read_only = read_only_operands(fusion)
    try:
        shape.apply(kernel, fusion.op.calls, hero, schedule)
    except UnsupportedError as error:
        if error.place:
            raise
        require(schedule == choose_schedule(fusion, device), error.message)
        problem = f"{hero.op.opcode} %{hero.name} cannot be compiled for a GPU: {error.message}"
        raise UnsupportedError(problem, place=hero.place, hint=error.hint) from None
    if kernel.workspace_bytes > device.memory_bytes:
        problem = f"its kernel needs {kernel.workspace_bytes:,} bytes of workspace, which is more than the device has"
        require(schedule == choose_schedule(fusion, device), problem)
    return kernel
