"""A convolution of an image with holes, such as the gradient of a strided one, without multiplying by the holes.

With a hole after each pixel, the even positions of the result meet pixels only at every other tap, and the odd
positions at the rest. So each such phase is a convolution of the plain image with a part of the kernel. The phases are
computed side by side, as more features, and then interleaved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hlo_tools.analysis.call_graph import unfused_computations
from hlo_tools.analysis.dimensions import inverse
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim, WindowDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.entries import frontend_text, frontend_values
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import PRED
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.shorthands import nested, parts_of

RULES = Rules()

_LEAST_PRODUCTS = 1 << 26  # fewer do not repay the time to compile both forms
_VECTOR_FEATURES = 16
_LEAST_GAIN = 1.5
_KEPT = "keeps_holes"  # a frontend attribute on the fallback, so that a second run leaves it alone

Convolution = Instruction[ops.Convolution]


class _Phases(NamedTuple):
    """Along one spatial dimension, position `i` of the result is number `(i + skipped) // period` of its phase."""

    period: int
    skipped: int  # chosen so that the phases need the fewest taps
    size: int
    window: WindowDim


@module_pass("convolution-dilation-remover")
def remove_dilations(module: Module, *, permit: Permit) -> None:
    """Compute each large `convolution` with `lhs_dilate` by phases, whenever its operands are finite."""
    for computation in unfused_computations(module):
        RULES.apply(computation, permit)


@RULES.rule(ops.Convolution)
def convolve_by_phases(instr: Convolution, b: Builder) -> Instruction | None:
    """The two forms multiply by different zeros, which only an infinity or a NaN can tell."""
    if not _is_eligible(instr):
        return None
    old = math.prod(instr.array.dims[d] * w.size for d, w in zip(*_spatial(instr), strict=True))
    if old < _LEAST_GAIN * math.prod(x.period * x.size * x.window.size for x in _phases(instr)):
        return None
    operands = b.tuple_of(instr.operands)

    def branch(name: str, build: Callable[..., Instruction]) -> Computation:
        inner = nested(b, name)
        return inner.finish(build(inner, *parts_of(inner, inner.parameter(operands.shape))))

    branches = (
        branch("by_phases", lambda b, x, kernel: _by_phases(b, instr, x, kernel)),
        branch("with_holes", lambda b, x, kernel: _with_holes(b, instr, x, kernel)),
    )
    is_finite = b.emit(ops.And(), *(_is_finite(b, x) for x in instr.operands))
    return b.emit(ops.Conditional(branches), is_finite, operands, operands)


def _is_eligible(instr: Convolution) -> bool:
    op = instr.op
    if all(w.lhs_dilate == 1 for w in op.window) or any(w.stride * w.rhs_dilate > 1 for w in op.window):
        return False
    if op.feature_group_count * op.batch_group_count > 1 or len(instr.operands) > 2 or not has_static_shapes(instr):
        return False
    if _KEPT in frontend_values(instr.frontend_attributes):
        return False
    are_floats = all(x.array.type.is_float and x.array.type.bits >= 16 and x.array.size for x in instr.operands)
    # Each pixel is loaded once for a vector of features, so fewer features take no less time.
    slowdown = ceil_div(_VECTOR_FEATURES, max(instr.array.dims[op.dim_labels.output_feature], 1))
    return are_floats and slowdown * instr.array.size * math.prod(reduction_sizes(instr)) >= _LEAST_PRODUCTS


def _spatial(instr: Convolution) -> tuple[Sequence[int], Sequence[WindowDim]]:
    return instr.op.dim_labels.output_spatial, instr.op.window


def _phases(instr: Convolution) -> list[_Phases]:
    found, image = [], instr.operands[0].array
    for source, target, window in zip(instr.op.dim_labels.input_spatial, *_spatial(instr), strict=True):
        period = window.lhs_dilate
        skipped, low, taps = (period - 1 - window.low) % period, window.low // period, ceil_div(window.size, period)
        size = ceil_div(instr.array.dims[target] + skipped, period)
        high = size + taps - 1 - image.dims[source] - low
        found.append(_Phases(period, skipped, size, WindowDim(taps, low=low, high=high)))
    return found


def _is_finite(b: Builder, x: Instruction) -> Instruction:
    every = ops.Reduce(tuple(range(x.array.rank)), scalar_computation(ops.And(), PRED))
    return b.emit(every, b.emit(ops.IsFinite(), x), b.constant(PRED, True))


def _with_holes(b: Builder, instr: Convolution, x: Instruction, kernel: Instruction) -> Instruction:
    fallback = b.emit(instr.op, x, kernel, shape=instr.array.without_layout())
    fallback.frontend_attributes = frontend_text({_KEPT: "true"})
    return fallback


def _by_phases(b: Builder, instr: Convolution, x: Instruction, kernel: Instruction) -> Instruction:
    labels, phases, rank = instr.op.dim_labels, _phases(instr), len(instr.op.window)
    spatial, counts = tuple(range(1, rank + 1)), [phase.period for phase in phases]
    batch, features = (instr.array.dims[d] for d in (labels.output_batch, labels.output_feature))
    # The kernel and the result take the forms [in, taps..., out] and [batch, positions..., out].
    plain = labels._replace(kernel_input=0, kernel_spatial=spatial, kernel_output=rank + 1)
    plain = plain._replace(output_batch=0, output_spatial=spatial, output_feature=rank + 1)
    op = instr.op.replace(window=tuple(phase.window for phase in phases), dim_labels=plain)
    shape = instr.array.with_dims([batch, *(phase.size for phase in phases), math.prod(counts) * features])
    y = b.emit(op, x, _dealt_kernel(b, instr.op, kernel, phases), shape=shape)
    y = b.reshape(y, [*shape.dims[:-1], *counts, features])
    y = b.transpose(y, [0, *_interleaved(spatial, (d + rank for d in spatial)), 2 * rank + 1])
    y = b.reshape(y, [batch, *(phase.size * phase.period for phase in phases), features])
    for d, target, phase in zip(spatial, labels.output_spatial, phases, strict=True):
        y = b.slice(y, d, phase.skipped, phase.skipped + instr.array.dims[target])
    order = [labels.output_batch, *labels.output_spatial, labels.output_feature]
    return b.transpose(y, inverse(order))


def _dealt_kernel(b: Builder, op: ops.Convolution, kernel: Instruction, phases: Sequence[_Phases]) -> Instruction:
    """Deal the taps out to the phases, the first to the last phase. Zeros fill the last round."""
    labels, rank = op.dim_labels, len(phases)
    kernel = b.transpose(kernel, [labels.kernel_input, *labels.kernel_spatial, labels.kernel_output])
    if backwards := tuple(d for d, window in enumerate(op.window, 1) if window.reversal):
        kernel = b.emit(ops.Reverse(backwards), kernel)
    inputs, *sizes, outputs = kernel.array.dims
    taps, counts = [phase.window.size for phase in phases], [phase.period for phase in phases]
    highs = [0, *(-size % count for size, count in zip(sizes, counts, strict=True)), 0]
    kernel = b.pad(kernel, b.constant(kernel.array.type, 0), [PadDim(0, high, 0) for high in highs])
    kernel = b.reshape(kernel, [inputs, *_interleaved(taps, counts), outputs])
    tap_dims, phase_dims = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
    kernel = b.emit(ops.Reverse(tuple(phase_dims)), kernel)
    kernel = b.transpose(kernel, [0, *tap_dims, *phase_dims, 2 * rank + 1])
    return b.reshape(kernel, [inputs, *taps, math.prod(counts) * outputs])


def _interleaved(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [n for pair in zip(first, second, strict=True) for n in pair]
