"""Folding what follows a convolution, feature by feature, into its weights and one bias.

A convolution is linear in its kernel, so (conv(x, k) + bias) * s is conv(x, k * s) + bias * s, but for rounding.
"""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.analysis.dimensions import surviving_dimensions
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op
from hlo_tools.options import Options
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import Permit, computation_pass
from hlo_tools.passes.rewriting import Licence, Rules
from hlo_tools.passes.shorthands import at_least_f32

RULES = Rules()


@computation_pass("conv-batchnorm-folding")
def fold_batch_norms(computation: Computation, *, permit: Permit, options: Options) -> None:
    """Fold a batch norm, or a scale and shift, into a convolution's weights. Needs --xla_cpu_enable_fast_math."""
    RULES.apply(computation, permit, fast_math=options.xla_cpu_enable_fast_math)


class _Layer(NamedTuple):
    """conv(x, kernel) + bias, where x and the attributes are those of `convolution`."""

    convolution: Instruction[ops.Convolution]
    kernel: Instruction
    bias: Instruction | None = None  # a vector, in f32 or wider

    @property
    def feature(self) -> int:
        return self.convolution.op.dim_labels.output_feature

    def shifted(self, b: Builder, op: Op, vector: Instruction) -> _Layer:
        if self.bias is not None:
            return self._replace(bias=b.emit(op, self.bias, vector))
        return self._replace(bias=b.emit(ops.Negate(), vector) if isinstance(op, ops.Subtract) else vector)

    def scaled(self, b: Builder, op: Op, vector: Instruction) -> _Layer:
        shape = self.kernel.array
        factors = b.broadcast(vector, shape.dims, [self.convolution.op.dim_labels.kernel_output])
        kernel = b.convert(b.emit(op, b.convert(self.kernel, vector.array.type), factors), shape.type)
        return _Layer(self.convolution, kernel, self.bias and b.emit(op, self.bias, vector))

    def build(self, b: Builder) -> Instruction:
        result = self.convolution
        if self.kernel is not result.operands[1]:
            result = result.copy([result.operands[0], self.kernel])
        if self.bias is None:
            return result
        bias = b.convert(self.bias, result.array.type)
        return b.emit(ops.Add(), result, b.broadcast(bias, result.array.dims, [self.feature]))


@RULES.rule(ops.Multiply, ops.Divide, floats_need=Licence.REROUND)
def fold_scale(instr: Instruction, b: Builder) -> Instruction | None:
    """(conv(x, k) + bias) * s -> conv(x, k * s) + bias * s"""
    for x, other in _orders(instr):
        if (layer := _layer(x, b)) and (vector := _per_feature(other, layer.feature, b)):
            return layer.scaled(b, instr.op, vector).build(b)
    return None


@RULES.rule(ops.Add, ops.Subtract, floats_need=Licence.REROUND)
def fold_shift(instr: Instruction, b: Builder) -> Instruction | None:
    """(conv(x, k) + bias) + t -> conv(x, k) + (bias + t)"""
    for x, other in _orders(instr):
        if (layer := _layer(x, b)) and layer.bias and (vector := _per_feature(other, layer.feature, b)):
            return layer.shifted(b, instr.op, vector).build(b)
    return None


@RULES.rule(ops.BatchNormInference, floats_need=Licence.REROUND, static_only=True)
def fold_batch_norm(instr: Instruction[ops.BatchNormInference], b: Builder) -> Instruction | None:
    """A shift by the mean, a scale by scale / sqrt(variance + epsilon), and a shift by the offset"""
    layer = _layer(instr.operands[0], b)
    if layer is None or layer.feature != instr.op.feature_index:
        return None
    if any(x.array.type is not instr.array.type for x in instr.operands):
        return None
    scale, offset, mean, variance = (at_least_f32(b, x) for x in instr.operands[1:])
    factor = scale / b.emit(ops.Sqrt(), variance + instr.op.epsilon)
    layer = layer.shifted(b, ops.Subtract(), mean).scaled(b, ops.Multiply(), factor)
    return layer.shifted(b, ops.Add(), offset).build(b)


def _orders(instr: Instruction) -> list[tuple[Instruction, ...]]:
    commutes = isinstance(instr.op, ops.Add | ops.Multiply)
    return [instr.operands, instr.operands[::-1]] if commutes else [instr.operands]


def _layer(x: Instruction, b: Builder) -> _Layer | None:
    """`x` as a convolution with or without a bias, if nothing else needs its parts."""
    if not isinstance(x.op, ops.Add | ops.Subtract):
        return _bare_layer(x)
    for first, second in _orders(x):
        if _is_private(x) and (layer := _bare_layer(first)) and (vector := _per_feature(second, layer.feature, b)):
            return layer.shifted(b, x.op, vector)
    return None


def _bare_layer(x: Instruction) -> _Layer | None:
    if not isinstance(x.op, ops.Convolution) or len(x.operands) != 2 or not _is_private(x) or not has_static_shapes(x):
        return None
    kernel = x.operands[1]
    # Weights of 8 bits or fewer are quantised: scaling them would lose most of their values.
    types = x.array.type, kernel.array.type
    return _Layer(x, kernel) if all(type.is_float and type.bits > 8 for type in types) else None


def _is_private(x: Instruction) -> bool:
    is_annotated = x.has_control_edges or x.sharding is not None
    return len(x.users) == 1 and not is_annotated and x.parent is not None and x is not x.parent.root


def _per_feature(x: Instruction, feature: int, b: Builder) -> Instruction | None:
    """The vector that `x` repeats along all dimensions but `feature`, in f32 or wider."""
    count = x.array.dims[feature]
    place: int | None = feature
    while x.array.size != (1 if place is None else count):
        if not isinstance(x.op, ops.Broadcast | ops.Reshape) or not has_static_shapes(x):
            return None
        source = x.operands[0]
        if isinstance(x.op, ops.Broadcast):
            place = x.op.dimensions.index(place) if place in x.op.dimensions else None
        else:
            place = None if place is None else surviving_dimensions(x.array.dims, source.array.dims).get(place)
        x = source
    return at_least_f32(b, b.broadcast(b.reshape(x, ()), [count]) if place is None else b.reshape(x, [count]))
