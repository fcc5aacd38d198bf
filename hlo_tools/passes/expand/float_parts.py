"""The sign, exponent and bits of f32 and f64 values, for expanders that write formulas with operators."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import (
    Operand,
    maximum,
    minimum,
    select,
)
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.instruction import draft
from hlo_tools.ir.types import ElementType, integer_type


def clip(low: Operand, x: Instruction, high: Operand) -> Instruction:
    return minimum(maximum(x, low), high)


def convert(x: Instruction, type: ElementType) -> Instruction:
    return x if x.array.type is type else draft(ops.Convert(), x, shape=x.array.with_type(type))


def bits_of(x: Instruction) -> Instruction:
    """The bit pattern as a signed integer, which is negative where the sign bit is set."""
    return draft(ops.BitcastConvert(), x, shape=x.array.with_type(integer_type(x.array.type.bits, signed=True)))


def float_of(bits: Instruction, type: ElementType) -> Instruction:
    return draft(ops.BitcastConvert(), bits, shape=bits.array.with_type(type))


def times_sign(x: Instruction, y: Instruction) -> Instruction:
    """`x`, negated where `y` has its sign bit set, as -0 has."""
    return select(bits_of(y) < 0, -x, x)


def mantissa_bits(x: Instruction) -> int:
    assert x.array.type.format is not None
    return x.array.type.format.mantissa_bits


def exponent_bias(x: Instruction) -> int:
    return (1 << (x.array.type.bits - mantissa_bits(x) - 2)) - 1


def exponent_of(x: Instruction) -> Instruction:
    """floor(log2(|x|)) for a normal number, and one less than the least of those for a subnormal or 0."""
    return (bits_of(abs(x)) >> mantissa_bits(x)) - exponent_bias(x)


def ldexp(x: Instruction, n: Instruction) -> Instruction:
    """x 2^n, for integers as wide as `x`. Two factors reach twice as far as one, and `n` is clamped to that."""
    bias, type = exponent_bias(x), x.array.type
    n = clip(2 - 2 * bias, n, 2 * bias)
    first, second = (float_of((part + bias) << mantissa_bits(x), type) for part in (n >> 1, n - (n >> 1)))
    return x * first * second
