"""A CPU kernel for each fusion. Its hero, if it has one, decides the kernel's shape.

Most programs have loop nests and dots. Any other shape's code is imported when a fusion first needs it.
"""

from __future__ import annotations

from functools import cache

from hlo_tools.analysis.attention import attention_in
from hlo_tools.analysis.convolutions import is_direct
from hlo_tools.analysis.lapack_calls import calls_library
from hlo_tools.backend.cpu.amx import AmxSchedule, choose_amx, emit_amx
from hlo_tools.backend.cpu.concatenate import (
    ConcatenateSchedule,
    choose_concatenate,
    emit_concatenate,
    only_concatenates,
)
from hlo_tools.backend.cpu.contraction import GemmSchedule, choose_contraction, emit_contraction
from hlo_tools.backend.cpu.nest.kernel import choose_fusion_nest, choose_update, emit_fusion_nest, emit_update
from hlo_tools.backend.cpu.nest.schedule import NestSchedule
from hlo_tools.backend.cpu.thin import ThinSchedule, choose_thin, emit_thin
from hlo_tools.backend.emit.kernel import Kernel, OnRoutine
from hlo_tools.backend.kernel_shapes import KernelShape, KernelShapeTable, LazyShape
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op

_Shape = KernelShape[Target, Kernel]


def _nest() -> _Shape:
    def choose(body: Computation, root: Instruction, target: Target) -> Schedule:
        return choose_concatenate(body, target) if only_concatenates(body) else choose_fusion_nest(body, root, target)

    def emit(
        kernel: Kernel, body: Computation, root: Instruction, schedule: NestSchedule | ConcatenateSchedule
    ) -> None:
        if isinstance(schedule, ConcatenateSchedule):
            emit_concatenate(kernel, body, schedule)
        else:
            emit_fusion_nest(kernel, body, root, schedule)

    return KernelShape((NestSchedule, ConcatenateSchedule), choose, emit)


def _dot() -> _Shape:

    def choose(body: Computation, hero: Instruction, target: Target) -> Schedule:
        return choose_amx(hero, target) or choose_thin(hero, target) or choose_contraction(body, hero, target)

    def emit(
        kernel: Kernel, body: Computation, hero: Instruction, schedule: GemmSchedule | ThinSchedule | AmxSchedule
    ) -> None:
        if isinstance(schedule, AmxSchedule):
            emit_amx(kernel, body, hero, schedule)
        elif isinstance(schedule, ThinSchedule):
            emit_thin(kernel, body, hero, schedule)
        else:
            emit_contraction(kernel, body, hero, schedule)

    return KernelShape((GemmSchedule, ThinSchedule, AmxSchedule), choose, emit)


def _convolution() -> _Shape:
    from hlo_tools.backend.cpu.convolution.schedule import ConvolutionSchedule

    def choose(body: Computation, hero: Instruction, target: Target) -> Schedule:
        if not is_direct(hero):
            return choose_contraction(body, hero, target)
        from hlo_tools.backend.cpu.convolution.choose import choose_convolution

        return choose_convolution(hero, target)

    def emit(
        kernel: Kernel, body: Computation, hero: Instruction, schedule: GemmSchedule | ConvolutionSchedule
    ) -> None:
        if isinstance(schedule, ConvolutionSchedule):
            from hlo_tools.backend.cpu.convolution.kernel import emit_convolution

            emit_convolution(kernel, body, hero, schedule)
        else:
            emit_contraction(kernel, body, hero, schedule)

    return KernelShape((GemmSchedule, ConvolutionSchedule), choose, emit)


def _update() -> _Shape:
    return KernelShape((NestSchedule,), choose_update, emit_update)


def _attention() -> _Shape:
    from hlo_tools.backend.cpu.attention import AttentionSchedule, choose_attention, emit_attention

    return KernelShape((AttentionSchedule,), choose_attention, emit_attention)


def _fft() -> _Shape:
    from hlo_tools.backend.cpu.fft import FftSchedule, choose_fft, emit_fft

    return KernelShape((FftSchedule,), choose_fft, emit_fft)


def _lapack() -> _Shape:
    from hlo_tools.backend.cpu.lapack import LapackSchedule, choose_lapack, emit_lapack

    return KernelShape((LapackSchedule,), choose_lapack, emit_lapack)


def _linalg() -> _Shape:
    from hlo_tools.backend.cpu.linalg import LinalgSchedule, choose_linalg, emit_linalg

    return KernelShape((LinalgSchedule,), choose_linalg, emit_linalg)


def _scan() -> _Shape:
    from hlo_tools.backend.cpu.scan import ScanSchedule, choose_scan, emit_scan

    return KernelShape((ScanSchedule,), choose_scan, emit_scan)


def _scatter() -> _Shape:
    from hlo_tools.backend.cpu.scatter import ScatterSchedule, choose_scatter, emit_scatter

    return KernelShape((ScatterSchedule,), choose_scatter, emit_scatter)


def _select_and_scatter() -> _Shape:
    from hlo_tools.backend.cpu.select_and_scatter import (
        SelectAndScatterSchedule,
        choose_select_and_scatter,
        emit_select_and_scatter,
    )

    return KernelShape((SelectAndScatterSchedule,), choose_select_and_scatter, emit_select_and_scatter)


def _top_k() -> _Shape:
    from hlo_tools.backend.cpu.sort.top_k import TopKSchedule, choose_top_k, emit_top_k

    return KernelShape((TopKSchedule,), choose_top_k, emit_top_k)


def _sort() -> _Shape:
    from hlo_tools.backend.cpu.sort.kernel import emit_sort
    from hlo_tools.backend.cpu.sort.schedule import SortSchedule, choose_sort

    return KernelShape((SortSchedule,), choose_sort, emit_sort)


HERO_KERNELS: dict[type[Op], LazyShape[Target, Kernel]] = {
    ops.Convolution: _convolution,
    ops.CustomCall: _linalg,
    ops.Dot: _dot,
    ops.DynamicUpdateSlice: _update,
    ops.Fft: _fft,
    ops.ReduceWindow: _scan,
    ops.Scatter: _scatter,
    ops.SelectAndScatter: _select_and_scatter,
    ops.Sort: _sort,
    ops.TopK: _top_k,
}
_SHAPES = KernelShapeTable(_nest(), HERO_KERNELS)


@cache
def schedule_kinds() -> tuple[type[Schedule], ...]:
    return (*_SHAPES.kinds, *_attention().kinds, *_lapack().kinds)


def _shape_of(body: Computation) -> tuple[_Shape, Instruction]:
    if attention := attention_in(body):  # the one shape with two heroes
        return _attention(), attention.product
    if library_call := next(filter(calls_library, body), None):
        return _lapack(), library_call
    return _SHAPES.find(body)


def choose_schedule(fusion: Instruction[ops.Fusion], target: Target) -> Schedule:
    shape, hero = _shape_of(fusion.op.calls)
    return shape.choose(fusion.op.calls, hero, target)


def emit_kernel(
    fusion: Instruction[ops.Fusion], schedule: Schedule, target: Target, on_routine: OnRoutine | None = None
) -> Kernel:
    shape, hero = _shape_of(fusion.op.calls)
    kernel = Kernel(target, len(fusion.operands), len(fusion.shape.arrays()), on_routine=on_routine)
    shape.apply(kernel, fusion.op.calls, hero, schedule)
    return kernel
