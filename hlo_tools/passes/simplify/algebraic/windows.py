"""Rules for the ops that slide a window: reduce-window and convolution."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.convolutions import is_direct
from hlo_tools.analysis.dimensions import inverse, others
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim, WindowDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.expand.maps import widen
from hlo_tools.passes.patterns import same_number, uniform_value
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.simplify.algebraic.slicing import sliced

RULES = Rules()
rule = RULES.rule


@rule(ops.ReduceWindow)
def window_of_one_element(instr: Instruction[ops.ReduceWindow], b: Builder) -> Instruction | None:
    """A window of one element, with strides, padding or dilation -> f(init, slice(pad(x, init)))"""
    window, count, dims = instr.op.window, len(instr.operands) // 2, instr.shape.arrays()[0].dims
    if any(w.size > 1 for w in window) or 0 in dims:
        return None
    inputs, initial = instr.operands[:count], instr.operands[count:]
    padding = [PadDim(w.low, w.high, w.lhs_dilate - 1) for w in window]
    taken = [range(0, places * w.stride, w.stride) for w, places in zip(window, dims, strict=True)]
    terms = [sliced(b, b.pad(x, value, padding), taken) for x, value in zip(inputs, initial, strict=True)]
    return widen(b, instr.op.to_apply, [*(b.broadcast(value, dims) for value in initial), *terms])


@rule(ops.ReduceWindow)
def window_to_reduce(instr: Instruction[ops.ReduceWindow], b: Builder) -> Instruction | None:
    """A window that takes each dimension whole, or else one element of it at a time -> reduce"""
    if len(instr.operands) != 2:
        return None
    window, dims = instr.op.window, instr.operands[0].array.dims
    for w, size in zip(window, dims, strict=True):
        if not _is_dense(w) or not (w.size == size or w.size == w.stride == 1):
            return None
    reduced = tuple(d for d, w in enumerate(window) if w.size > 1)
    return b.reshape(b.emit(ops.Reduce(reduced, instr.op.to_apply), *instr.operands), instr.array.dims)


@rule(ops.ReduceWindow)
def window_over_pad(instr: Instruction[ops.ReduceWindow], b: Builder) -> Instruction | None:
    """reduce-window(pad(x, v), v) -> reduce-window(x, v), with the padding in the window"""
    match instr.operands:
        case [Instruction(ops.Pad(padding), [x, value]), initial] if x.array.size:
            same = value is initial or (isinstance(value.op, ops.Constant) and value.op == initial.op)
            window = _padded_window(instr.op.window, padding)
            if same and window and (value is initial or value.op.literal.is_known):
                return b.emit(instr.op.replace(window=window), x, initial)
    return None


@rule(ops.Convolution)
def convolution_over_pad(instr: Instruction[ops.Convolution], b: Builder) -> Instruction | None:
    """convolution(pad(x, 0), k) -> convolution(x, k), with the padding in the window"""
    match instr.operands:
        case [Instruction(ops.Pad(padding), [x, value]), kernel] if x.array.size and not x.array.type.is_complex:
            labels = instr.op.dim_labels
            if any(padding[labels.input_batch] + padding[labels.input_feature]):
                return None
            window = _padded_window(instr.op.window, [padding[d] for d in labels.input_spatial])
            if window and same_number(uniform_value(value), 0):
                return b.emit(instr.op.replace(window=window), x, kernel, shape=instr.shape)
    return None


@rule(ops.Convolution)
def convolution_to_dot(instr: Instruction[ops.Convolution], b: Builder) -> Instruction | None:
    """A convolution whose window is one element, or the whole input, in each dimension -> dot"""
    op, labels = instr.op, instr.op.dim_labels
    if op.feature_group_count * op.batch_group_count > 1 or op.is_compressed or op.algorithm or is_direct(instr):
        return None
    x, kernel = instr.operands
    free = {labels.input_batch: labels.output_batch}
    summed, kernel_summed, units = [labels.input_feature], [labels.kernel_input], {}
    for w, d, k, out in zip(op.window, labels.input_spatial, labels.kernel_spatial, labels.output_spatial, strict=True):
        if _is_dense(w) and w.size == x.array.dims[d] and (w.size == 1 or not w.reversal):
            summed.append(d)
            kernel_summed.append(k)
        elif _is_dense(w) and w.size == w.stride == 1:
            free[d], units[k] = out, out
        else:
            return None
    kept = others(kernel.array.rank, *units)
    dot = ops.Dot(
        lhs_contracting_dims=tuple(summed),
        rhs_contracting_dims=tuple(map(kept.index, kernel_summed)),
        operand_precision=op.operand_precision,
    )
    places = [*(free[d] for d in sorted(free)), labels.output_feature]
    weights = b.reshape(kernel, (kernel.array.dims[d] for d in kept))
    product = b.emit(dot, x, weights, shape=instr.array.permuted(places))
    return b.reshape(b.transpose(product, inverse(places)), instr.array.dims)


def _is_dense(w: WindowDim) -> bool:
    return (w.low, w.high, w.lhs_dilate) == (0, 0, 1) and (w.rhs_dilate == 1 or w.size == 1)


def _padded_window(window: Sequence[WindowDim], padding: Sequence[PadDim]) -> tuple[WindowDim, ...] | None:
    """The window that sees the same in the unpadded array. What one cuts off, the other must not bring back."""
    sides = list(zip(window, padding, strict=True))
    if any(min(p) < 0 or (any(p) and w.lhs_dilate > 1) for w, p in sides):
        return None
    return tuple(
        w._replace(low=w.low + p.low, high=w.high + p.high, lhs_dilate=w.lhs_dilate * (p.interior + 1))
        for w, p in sides
    )
