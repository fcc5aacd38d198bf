"""Batch normalisation as sums and elementwise arithmetic."""

from __future__ import annotations

import numpy as np

from hlo_tools.analysis.dimensions import others
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import F32, F64
from hlo_tools.passes.patterns import is_static
from hlo_tools.passes.rewriting import rule_pass
from hlo_tools.passes.shorthands import total

RULES = rule_pass(
    "batchnorm_expander",
    "Rewrite the three batch-norm ops as arithmetic. Narrow floats are computed in f32.",
    forced=True,
    required=True,
)


class _Features:
    """Goes between arrays of the operand's size and vectors with one element for each feature."""

    def __init__(self, instr: Instruction[ops.BatchNorm], b: Builder) -> None:
        self.b, self.op, self.shape = b, instr.op, instr.operands[0].array
        self.operands = [b.convert(x, F64 if self.shape.type is F64 else F32) for x in instr.operands]
        self.others = others(self.shape.rank, self.op.feature_index)
        self.epsilon = float(np.float32(self.op.epsilon))  # as XLA stores it
        self.count = self._count(instr.operands[0])

    def _count(self, x: Instruction) -> Instruction:
        b, type = self.b, self.operands[0].array.type
        if is_static(self.shape):
            return b.constant(type, self.shape.permuted(self.others).size)
        count = b.constant(type, 1)
        for d in self.others:
            count = b.emit(ops.Multiply(), count, b.convert(b.emit(ops.GetDimensionSize((d,)), x), type))
        return count

    def spread(self, vector: Instruction) -> Instruction:
        return self.b.broadcast(vector, self.shape.dims, [self.op.feature_index])

    def sum(self, x: Instruction) -> Instruction:
        return total(self.b, x, self.others)

    def per_element(self, sums: Instruction) -> Instruction:
        return sums / self.count

    def centred(self, x: Instruction, mean: Instruction) -> Instruction:
        return self.b.emit(ops.Subtract(), x, self.spread(mean))

    def scaled(self, x: Instruction, factor: Instruction) -> Instruction:
        return self.b.emit(ops.Multiply(), x, self.spread(factor))

    def standardised(self, centred: Instruction, variance: Instruction) -> Instruction:
        deviation = self.b.emit(ops.Sqrt(), variance + self.epsilon)
        return centred / self.spread(deviation)

    def normalised(self, centred: Instruction, variance: Instruction) -> Instruction:
        scale, offset = self.operands[1:3]
        return self.b.emit(ops.Add(), self.scaled(self.standardised(centred, variance), scale), self.spread(offset))

    def results(self, *values: Instruction) -> Instruction:
        return self.b.one_or_tuple([self.b.convert(x, self.shape.type) for x in values])


@RULES.rule(ops.BatchNormInference)
def expand_inference(instr: Instruction[ops.BatchNorm], b: Builder) -> Instruction:
    """(x - mean) / sqrt(variance + epsilon) * scale + offset"""
    f = _Features(instr, b)
    x, _, _, mean, variance = f.operands
    return f.results(f.normalised(f.centred(x, mean), variance))


@RULES.rule(ops.BatchNormTraining)
def expand_training(instr: Instruction[ops.BatchNorm], b: Builder) -> Instruction:
    """The variance is the mean of (x - mean)^2. The shorter mean(x^2) - mean^2 would cancel badly."""
    f = _Features(instr, b)
    mean = f.per_element(f.sum(f.operands[0]))
    centred = f.centred(f.operands[0], mean)
    variance = f.per_element(f.sum(b.emit(ops.Multiply(), centred, centred)))
    return f.results(f.normalised(centred, variance), mean, variance)


@RULES.rule(ops.BatchNormGrad)
def expand_gradient(instr: Instruction[ops.BatchNorm], b: Builder) -> Instruction:
    """With z the standardised x: dx = (dy - mean(dy) - z * mean(dy * z)) * scale / sqrt(variance + epsilon)"""
    f = _Features(instr, b)
    x, scale, mean, variance, dy = f.operands
    z = f.standardised(f.centred(x, mean), variance)
    d_scale, d_offset = f.sum(b.emit(ops.Multiply(), dy, z)), f.sum(dy)
    residual = b.emit(ops.Subtract(), f.centred(dy, f.per_element(d_offset)), f.scaled(z, f.per_element(d_scale)))
    return f.results(f.scaled(f.standardised(residual, variance), scale), d_scale, d_offset)
