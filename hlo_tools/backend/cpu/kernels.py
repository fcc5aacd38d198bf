"""A CPU kernel for each fusion. Its hero, if it has one, decides the kernel's shape."""

from __future__ import annotations

from hlo_tools.analysis.attention import attention_in
from hlo_tools.analysis.convolutions import is_direct
from hlo_tools.analysis.lapack_calls import calls_library
from hlo_tools.backend.cpu.attention import AttentionSchedule, choose_attention, emit_attention
from hlo_tools.backend.cpu.concatenate import (
    ConcatenateSchedule,
    choose_concatenate,
    emit_concatenate,
    only_concatenates,
)
from hlo_tools.backend.cpu.contraction import GemmSchedule, choose_contraction, emit_contraction
from hlo_tools.backend.cpu.convolution import ConvolutionSchedule, choose_convolution, emit_convolution
from hlo_tools.backend.cpu.fft import FftSchedule, choose_fft, emit_fft
from hlo_tools.backend.cpu.lapack import LapackSchedule, choose_lapack, emit_lapack
from hlo_tools.backend.cpu.linalg import LinalgSchedule, choose_linalg, emit_linalg
from hlo_tools.backend.cpu.nest.kernel import choose_fusion_nest, choose_update, emit_fusion_nest, emit_update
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
from hlo_tools.backend.cpu.thin import ThinSchedule, choose_thin, emit_thin
from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.kernel_shapes import KernelShape, KernelShapeTable
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op


def _choose_without_hero(body: Computation, root: Instruction, target: Target) -> Schedule:
    return choose_concatenate(body, target) if only_concatenates(body) else choose_fusion_nest(body, root, target)


def _emit_without_hero(
    kernel: Kernel, body: Computation, root: Instruction, schedule: NestSchedule | ConcatenateSchedule
) -> None:
    if isinstance(schedule, ConcatenateSchedule):
        emit_concatenate(kernel, body, schedule)
    else:
        emit_fusion_nest(kernel, body, root, schedule)


def _choose_dot(body: Computation, hero: Instruction, target: Target) -> Schedule:
    return choose_thin(hero, target) or choose_contraction(body, hero, target)


def _emit_dot(kernel: Kernel, body: Computation, hero: Instruction, schedule: GemmSchedule | ThinSchedule) -> None:
    if isinstance(schedule, ThinSchedule):
        emit_thin(kernel, body, hero, schedule)
    else:
        emit_contraction(kernel, body, hero, schedule)


def _choose_for_convolution(body: Computation, hero: Instruction, target: Target) -> Schedule:
    return choose_convolution(hero, target) if is_direct(hero) else choose_contraction(body, hero, target)


def _emit_for_convolution(
    kernel: Kernel, body: Computation, hero: Instruction, schedule: GemmSchedule | ConvolutionSchedule
) -> None:
    if isinstance(schedule, ConvolutionSchedule):
        emit_convolution(kernel, body, hero, schedule)
    else:
        emit_contraction(kernel, body, hero, schedule)


_NEST = KernelShape((NestSchedule, ConcatenateSchedule), _choose_without_hero, _emit_without_hero)
HERO_KERNELS: dict[type[Op], KernelShape[Target, Kernel]] = {
    ops.Convolution: KernelShape((GemmSchedule, ConvolutionSchedule), _choose_for_convolution, _emit_for_convolution),
    ops.CustomCall: KernelShape((LinalgSchedule,), choose_linalg, emit_linalg),
    ops.Dot: KernelShape((GemmSchedule, ThinSchedule), _choose_dot, _emit_dot),
    ops.DynamicUpdateSlice: KernelShape((NestSchedule,), choose_update, emit_update),
    ops.Fft: KernelShape((FftSchedule,), choose_fft, emit_fft),
    ops.ReduceWindow: KernelShape((ScanSchedule,), choose_scan, emit_scan),
    ops.Scatter: KernelShape((ScatterSchedule,), choose_scatter, emit_scatter),
    ops.SelectAndScatter: KernelShape((SelectAndScatterSchedule,), choose_select_and_scatter, emit_select_and_scatter),
    ops.Sort: KernelShape((SortSchedule,), choose_sort, emit_sort),
    ops.TopK: KernelShape((TopKSchedule,), choose_top_k, emit_top_k),
}
_SHAPES = KernelShapeTable(_NEST, HERO_KERNELS)
_ATTENTION = KernelShape((AttentionSchedule,), choose_attention, emit_attention)  # the one shape with two heroes
_LAPACK = KernelShape((LapackSchedule,), choose_lapack, emit_lapack)
SCHEDULE_KINDS = (*_SHAPES.kinds, AttentionSchedule, LapackSchedule)


def _shape_of(body: Computation) -> tuple[KernelShape[Target, Kernel], Instruction]:
    if attention := attention_in(body):
        return _ATTENTION, attention.product
    shape, hero = _SHAPES.find(body)
    return _LAPACK if calls_library(hero) else shape, hero


def choose_schedule(fusion: Instruction[ops.Fusion], target: Target) -> Schedule:
    shape, hero = _shape_of(fusion.op.calls)
    return shape.choose(fusion.op.calls, hero, target)


def emit_kernel(fusion: Instruction[ops.Fusion], schedule: Schedule, target: Target) -> Kernel:
    shape, hero = _shape_of(fusion.op.calls)
    kernel = Kernel(target, len(fusion.operands), len(fusion.shape.arrays()))
    shape.apply(kernel, fusion.op.calls, hero, schedule)
    return kernel
