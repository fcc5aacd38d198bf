"""Computing as cuBLAS and cuDNN do: in wide types, with scales and activations, and rounding once.

A result in fp8 saturates. One in int8 also rounds to the nearest, where the program's `convert` truncated.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import ml_dtypes

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import clamp, maximum, select
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import F32, ElementType


def compute_type(type: ElementType) -> ElementType:
    """The libraries compute in f32 whatever is narrower, and round once at the end."""
    return type if type.is_inexact and type.bits >= F32.bits else F32


def narrowed(b: Builder, x: Instruction, type: ElementType) -> Instruction:
    """Unlike `convert`, the libraries saturate at the range of an 8-bit float, and round to the nearest integer."""
    if x.array.type is not type and x.array.type.is_float:
        if type.is_float and type.bits <= 8:
            limit = float(ml_dtypes.finfo(type.dtype).max)  # type: ignore[no-untyped-call]
            x = clamp(-limit, x, limit)
        elif not type.is_inexact:
            x = b.emit(ops.RoundNearestEven(), x)
    return b.convert(x, type)


def reshaped(b: Builder, x: Instruction, dims: Sequence[int]) -> Instruction:
    if x.array.size != math.prod(dims):
        raise UnsupportedError(f"{x.shape} must have {math.prod(dims)} element(s)")
    return b.reshape(x, dims)


def scaled(b: Builder, x: Instruction, *factors: Instruction | complex) -> Instruction:
    """`x` times numbers, or arrays of one element."""
    for factor in factors:
        if isinstance(factor, Instruction):
            x = x * b.convert(reshaped(b, factor, ()), x.array.type)
        elif factor != 1:
            x = x * b.full(x.array, factor)
    return x


def plus(b: Builder, x: Instruction, y: Instruction, factor: float = 1) -> Instruction:
    """x + factor * y, in the type of `x`"""
    return b.emit(ops.Add(), x, scaled(b, b.convert(y, x.array.type), factor))


def largest(b: Builder, x: Instruction, dimensions: Iterable[int], at_least: float) -> Instruction:
    reducer = scalar_computation(ops.Maximum(), x.array.type)
    return b.emit(ops.Reduce(tuple(dimensions), reducer), x, b.constant(x.array.type, at_least))


def amax(b: Builder, x: Instruction) -> Instruction:
    """The largest magnitude, from which fp8 training chooses its next scale."""
    return largest(b, b.emit(ops.Abs(), x), range(x.array.rank), 0)


def relu(b: Builder, x: Instruction) -> Instruction:
    return maximum(x, 0)


def elu(b: Builder, x: Instruction) -> Instruction:
    return select(x > 0, x, b.emit(ops.ExponentialMinusOne(), x))
