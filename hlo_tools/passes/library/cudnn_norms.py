"""cuDNN's layer norm, and the batch norm that XLA called until 2022. Both keep rsqrt(variance + epsilon) for later."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.library.arithmetic import compute_type, reshaped
from hlo_tools.passes.library.forms import Operands, outputs, rounded_results
from hlo_tools.passes.library.gpu_config import Config
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import total

_KINDS = ("LAYER_FWD_INFER", "LAYER_FWD_TRAIN", "LAYER_BWD")


class _Norm:
    """`groups` are the dimensions that have statistics of their own, and `features` those of the scale and the bias."""

    def __init__(self, b: Builder, x: Instruction, groups: Sequence[int], features: Sequence[int]) -> None:
        self._b, self._groups, self._features = b, groups, features
        self._x = b.convert(x, compute_type(x.array.type))

    def statistics(self, epsilon: float) -> tuple[Instruction, Instruction]:
        """The mean, and the norm factor."""
        mean = self._mean(self._x)
        centered = self._centered(mean)
        return mean, self.factor(self._mean(self._times(centered, centered)), epsilon)

    def factor(self, variance: Instruction, epsilon: float) -> Instruction:
        return self._b.emit(ops.Rsqrt(), variance + epsilon)

    def forward(self, scale: Instruction, bias: Instruction, mean: Instruction, factor: Instruction) -> Instruction:
        y = self._times(self._normalized(mean, factor), self._spread(scale, self._features))
        return self._b.emit(ops.Add(), y, self._spread(bias, self._features))

    def backward(
        self, scale: Instruction, gradient: Instruction, mean: Instruction, factor: Instruction
    ) -> list[Instruction]:
        """The gradients of the input, the scale and the bias."""
        b, normalized = self._b, self._normalized(mean, factor)
        gradient = b.convert(gradient, self._x.array.type)
        dx = weighted = self._times(gradient, self._spread(scale, self._features))
        along = self._spread(self._mean(self._times(weighted, normalized)), self._groups)
        for part in (self._spread(self._mean(weighted), self._groups), self._times(normalized, along)):
            dx = b.emit(ops.Subtract(), dx, part)
        sums = [total(b, x, self._besides(self._features)) for x in (self._times(gradient, normalized), gradient)]
        return [self._times(dx, self._spread(factor, self._groups)), *sums]

    def _centered(self, mean: Instruction) -> Instruction:
        return self._b.emit(ops.Subtract(), self._x, self._spread(mean, self._groups))

    def _normalized(self, mean: Instruction, factor: Instruction) -> Instruction:
        return self._times(self._centered(mean), self._spread(factor, self._groups))

    def _mean(self, x: Instruction) -> Instruction:
        reduced = self._besides(self._groups)
        return total(self._b, x, reduced) / math.prod(x.array.dims[d] for d in reduced)

    def _spread(self, x: Instruction, dimensions: Sequence[int]) -> Instruction:
        b, whole = self._b, self._x.array
        return b.broadcast(
            b.convert(reshaped(b, x, whole.permuted(dimensions).dims), whole.type), whole.dims, dimensions
        )

    def _besides(self, dimensions: Sequence[int]) -> list[int]:
        return [d for d in range(self._x.array.rank) if d not in dimensions]

    def _times(self, x: Instruction, y: Instruction) -> Instruction:
        return self._b.emit(ops.Multiply(), x, y)


def _result(instr: Instruction, b: Builder, *values: Instruction) -> Instruction:
    """cuDNN pads the statistics and the sums to rank 4."""
    return rounded_results(
        instr, b, *(reshaped(b, x, shape.dims) for x, shape in zip(values, outputs(instr), strict=False))
    )


@library_call("__cudnn$norm")
def layer_norm(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(x, scale, bias) -> (y, [mean, factor]), or (x, scale, dy, mean, factor) -> (dx, dscale, dbias)"""
    config, operands = Config.of(instr, "cudnn_norm_backend_config"), Operands(instr)
    x, scale = operands.take("the input"), operands.take("the scale")
    if x.array.rank < 2:
        raise UnsupportedError(f"the input must have rows and columns, but is {x.shape}")
    norm = _Norm(b, x, [0], range(1, x.array.rank))
    if config.choice("kind", _KINDS) == "LAYER_BWD":
        values = norm.backward(scale, *map(operands.take, ("the gradient", "the mean", "the norm factor")))
    else:
        statistics = norm.statistics(config.number("epsilon"))
        values = [norm.forward(scale, operands.take("the bias"), *statistics), *statistics]
    operands.finish()
    return _result(instr, b, *values)


def _batch_norm(instr: Instruction, b: Builder, *roles: str) -> tuple[_Norm, float, list[Instruction]]:
    """The norm of the first operand, epsilon, and the operands for `roles`. The last two operands are constants."""
    operands = Operands(instr)
    x, *others = map(operands.take, ("the input", *roles))
    epsilon, feature = (_constant(operands, role) for role in ("epsilon", "the feature index"))
    operands.finish()
    if feature not in range(x.array.rank):
        raise UnsupportedError(f"the feature index, {feature:g}, is no dimension of {x.shape}")
    return _Norm(b, x, [int(feature)], [int(feature)]), epsilon, others


def _constant(operands: Operands, role: str) -> float:
    op = operands.take(role, rank=0).op
    if not isinstance(op, ops.Constant) or not op.literal.is_known:
        raise UnsupportedError(f"{role} must be a constant")
    return float(op.literal.values().real)


@library_call("__cudnn$batchNormalizationForwardInference")
def batch_norm_inference(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    norm, epsilon, (scale, bias, mean, variance) = _batch_norm(instr, b, "scale", "offset", "mean", "variance")
    return _result(instr, b, norm.forward(scale, bias, mean, norm.factor(variance, epsilon)))


@library_call("__cudnn$batchNormalizationForwardTraining")
def batch_norm_training(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    norm, epsilon, (scale, bias) = _batch_norm(instr, b, "scale", "offset")
    statistics = norm.statistics(epsilon)
    return _result(instr, b, norm.forward(scale, bias, *statistics), *statistics)


@library_call("__cudnn$batchNormalizationBackward")
def batch_norm_gradient(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    norm, _, (scale, mean, factor, gradient) = _batch_norm(instr, b, "scale", "mean", "the norm factor", "the gradient")
    return _result(instr, b, *norm.backward(scale, gradient, mean, factor))
