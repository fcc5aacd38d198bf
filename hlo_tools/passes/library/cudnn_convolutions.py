"""cuDNN's convolutions. In every call, the window and the labels are those of the forward convolution."""

from __future__ import annotations

import math
import re

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import clamp, select
from hlo_tools.ir.attributes import DimLabels, WindowDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.instruction import draft
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES, F32, S32, ElementType
from hlo_tools.passes.library import cudnn_int8
from hlo_tools.passes.library.arithmetic import amax, compute_type, elu, narrowed, plus, relu, reshaped, scaled
from hlo_tools.passes.library.forms import Operands, outputs, rounded_results
from hlo_tools.passes.library.gpu_config import Config
from hlo_tools.passes.library.table import library_call

_CONFIG = "cudnn_conv_backend_config"
_ACTIVATIONS = "kNone kSigmoid kRelu kRelu6 kReluX kTanh kBandPass kElu kLeakyRelu kGeluExact".split()  # noqa: SIM905
_GRAPH_NODE = re.compile(r"(\d+):\[(\w+)\](\w+)\(([\d,]*)\)")
_GRAPH_OPS: dict[str, Op] = {
    "add": ops.Add(),
    "min": ops.Minimum(),
    "max": ops.Maximum(),
    "scale": ops.Multiply(),
    "invscale": ops.Divide(),
}


def _labels(op: ops.CustomCall) -> DimLabels:
    if op.dim_labels is None:
        raise UnsupportedError("it has no dim_labels")
    return op.dim_labels


def _forward_op(op: ops.CustomCall, labels: DimLabels) -> ops.Convolution:
    return ops.Convolution(
        window=op.window,
        dim_labels=labels,
        feature_group_count=op.feature_group_count,
        batch_group_count=op.batch_group_count,
    )


def _convolve(b: Builder, op: ops.Convolution, x: Instruction, kernel: Instruction, type: ElementType) -> Instruction:
    """Integers add up exactly in s32, whatever the result's type."""
    shape = op.infer(x.array, kernel.array).with_type(type if x.array.type.is_inexact else S32)
    return b.emit(op, x, kernel, shape=shape)


class _Forward:
    """A forward convolution in the type that cuDNN computes in, with the features of each array in one dimension."""

    def __init__(self, instr: Instruction[ops.CustomCall], b: Builder, is_last: bool = False) -> None:
        self.config, self.operands, output = Config.of(instr, _CONFIG), Operands(instr), outputs(instr)[0]
        x, kernel = self.operands.take("the input"), self.operands.take("the filter")
        self.is_reordered = self.config.flag("reordered_int8_nchw_vect")
        if self.is_reordered:
            kernel = cudnn_int8.restored_filter(b, kernel)
        self.vectors = cudnn_int8.FeatureVectors(b, _labels(instr.op), output)
        op, scale = _forward_op(instr.op, self.vectors.labels), self.config.number("conv_result_scale", 1)
        is_last &= scale == 1 and output.type.bits > 8
        type = output.type if is_last else compute_type(output.type)
        y = _convolve(b, op, self.vectors.input(x), self.vectors.kernel(kernel), type)
        self.value = scaled(b, b.convert(y, type), scale)


@library_call("__cudnn$convForward")
def forward(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(input, filter) -> output"""
    conv = _Forward(instr, b, is_last=True)
    conv.operands.finish()
    return rounded_results(instr, b, conv.vectors.split(conv.value))


@library_call("__cudnn$convBiasActivationForward")
def fused_forward(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(input, filter, bias, [side input]) -> activation(scale * convolution + side scale * side input + bias)"""
    conv = _Forward(instr, b)
    y, bias, feature = conv.value, conv.operands.take("the bias"), conv.vectors.labels.output_feature
    side_scale = conv.config.number("side_input_scale")
    if side_scale or conv.operands.rest:
        side = conv.vectors.side_input(conv.operands.take("the side input"))
        y = plus(b, y, side, side_scale) if side_scale else y
    conv.operands.finish()
    bias = reshaped(b, bias, [y.array.dims[feature]])
    if conv.is_reordered:
        bias = cudnn_int8.restored_bias(b, bias)
    y = plus(b, y, b.broadcast(bias, y.array.dims, [feature]))
    return rounded_results(instr, b, conv.vectors.split(_activated(b, y, conv.config)))


def _activated(b: Builder, x: Instruction, config: Config) -> Instruction:
    match mode := config.choice("activation_mode", _ACTIVATIONS):
        case "kNone":
            return x
        case "kRelu":
            return relu(b, x)
        case "kRelu6":
            return clamp(0, x, 6)
        case "kElu":
            return elu(b, x)
        case "kLeakyRelu":
            leak = scaled(b, x, config.number("leakyrelu_alpha"))
            return select(x > 0, x, leak)
        case "kSigmoid":
            return b.emit(ops.Logistic(), x)
        case "kTanh":
            return b.emit(ops.Tanh(), x)
        case "kGeluExact":
            erf = b.emit(ops.Erf(), scaled(b, x, math.sqrt(0.5)))
            return scaled(b, x, 0.5) * (erf + 1)
    raise UnsupportedError(f"the activation {mode} needs a bound, which the call cannot give")


@library_call("__cudnn$convForwardGraph")
def graph_forward(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(input, filter, operands of the graph...) -> (output, amax...)

    The graph is a list of `ID:[TYPE]NAME(IDS);`. A binary node that lists one ID takes the call's next operand too.
    """
    conv, values, maxima = _Forward(instr, b), dict[str, Instruction](), []
    last = conv.value
    for text in conv.config.text("serialized_graph").rstrip(";").split(";"):
        node = _GRAPH_NODE.fullmatch(text)
        ids = node[4].split(",") if node and node[4] else []
        if (
            not node
            or node[2] not in ELEMENT_TYPES
            or not values.keys() >= set(ids)
            or bool(ids) == (node[3] == "conv")
        ):
            raise UnsupportedError(f"its serialized_graph has {text!r:.60}, which is not a valid node")
        inputs = [values[id] for id in ids]
        if node[3] == "amax":
            maxima.append(amax(b, inputs[0]))
        else:
            last = _graph_node(b, node[3], inputs, conv.operands) if inputs else conv.value
            last = values[node[1]] = b.convert(narrowed(b, last, ELEMENT_TYPES[node[2]]), F32)
    conv.operands.finish()
    return rounded_results(instr, b, last, *maxima)


def _graph_node(b: Builder, name: str, inputs: list[Instruction], operands: Operands) -> Instruction:
    match name, inputs:
        case "relu", [x]:
            return relu(b, x)
        case "elu", [x]:
            return elu(b, x)
        case _, [x] if name in _GRAPH_OPS:
            other = b.convert(operands.take(f"the graph's {name}"), F32)
            return draft(_GRAPH_OPS[name], x, b.reshape(other, ()) if other.array.size == 1 else other)
        case _, [x, y] if name in _GRAPH_OPS:
            return b.emit(_GRAPH_OPS[name], x, y)
    raise UnsupportedError(f"its serialized_graph has {name} on {len(inputs)} value(s), which is unknown")


def _check_gradient(op: ops.CustomCall, x: ArrayShape, kernel: ArrayShape, gradient: ArrayShape) -> None:
    if op.batch_group_count != 1:
        raise UnsupportedError("cuDNN has no batch_group_count")
    if (y := _forward_op(op, _labels(op)).infer(x, kernel)).dims != gradient.dims:
        raise UnsupportedError(f"the forward convolution gives {y}, but its gradient is {gradient}")


def _span(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


@library_call("__cudnn$convBackwardInput")
def input_gradient(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(gradient of the output, filter) -> gradient of the input: a convolution with the filter reversed."""
    op, n, operands, x = instr.op, _labels(instr.op), Operands(instr), outputs(instr)[0]
    gradient, kernel = operands.take("the gradient"), operands.take("the filter")
    operands.finish()
    _check_gradient(op, x, kernel.array, gradient.array)
    window = []
    for w, i, o in zip(op.window, n.input_spatial, n.output_spatial, strict=True):
        high = _span(x.dims[i], w.lhs_dilate) - _span(gradient.array.dims[o], w.stride) + w.low
        window.append(WindowDim(w.size, w.lhs_dilate, w.span - 1 - w.low, high, w.stride, w.rhs_dilate, not w.reversal))
    labels = DimLabels(*n[6:], n.kernel_output, n.kernel_input, n.kernel_spatial, *n[:3])
    transposed = ops.Convolution(window=tuple(window), dim_labels=labels, feature_group_count=op.feature_group_count)
    kernel = _regrouped(b, kernel, n.kernel_output, n.kernel_input, op.feature_group_count)
    return _scaled_result(instr, b, _convolve(b, transposed, gradient, kernel, x.type))


def _regrouped(b: Builder, kernel: Instruction, source: int, target: int, groups: int) -> Instruction:
    """Move the groups, which are the major part of the dimension `source`, to the major part of `target`."""
    if groups == 1:
        return kernel
    dims = list(kernel.array.dims)
    dims[source] //= groups
    split = b.reshape(kernel, (*dims[:source], groups, *dims[source:]))
    order = [d for d in range(len(dims) + 1) if d != source]
    order.insert(target, source)
    dims[target] *= groups
    return b.reshape(b.transpose(split, order), dims)


@library_call("__cudnn$convBackwardFilter")
def filter_gradient(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(input, gradient of the output) -> gradient of the filter: a convolution that sums over the batch."""
    op, n, operands, kernel = instr.op, _labels(instr.op), Operands(instr), outputs(instr)[0]
    x, gradient = operands.take("the input"), operands.take("the gradient")
    operands.finish()
    _check_gradient(op, x.array, kernel, gradient.array)
    window = []
    for w, i, o in zip(op.window, n.input_spatial, n.output_spatial, strict=True):
        size = gradient.array.dims[o]
        high = w.span - 1 + _span(size, w.stride) - _span(x.array.dims[i], w.lhs_dilate) - w.low
        window.append(WindowDim(size, w.rhs_dilate, w.low, high, w.lhs_dilate, w.stride))
    labels = DimLabels(n.input_feature, n.input_batch, n.input_spatial, *n[6:], *n[3:6])
    over_batch = ops.Convolution(window=tuple(window), dim_labels=labels, batch_group_count=op.feature_group_count)
    y = _convolve(b, over_batch, x, gradient, kernel.type)
    if reversed_dims := tuple(d for w, d in zip(op.window, n.kernel_spatial, strict=True) if w.reversal):
        y = b.emit(ops.Reverse(reversed_dims), y)
    return _scaled_result(instr, b, y)


def _scaled_result(instr: Instruction, b: Builder, y: Instruction) -> Instruction:
    return rounded_results(instr, b, scaled(b, y, Config.of(instr, _CONFIG).number("conv_result_scale", 1)))
