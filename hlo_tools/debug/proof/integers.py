"""Integer operations, as bit-vector terms. Each takes the type first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial

import z3

from hlo_tools.debug.proof.functions import Function
from hlo_tools.debug.proof.scalars import Term, numeral, resized
from hlo_tools.ir import ops
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import ElementType


def less(type: ElementType, x: Term, y: Term) -> Term:
    return x < y if type.is_signed else z3.ULT(x, y)


def _divide(type: ElementType, x: Term, y: Term) -> Term:
    """x / 0 is all ones, where z3's signed division would give 1 for a negative x."""
    return z3.If(y == 0, numeral(-1, type.bits), x / y) if type.is_signed else z3.UDiv(x, y)


def _multiply_high(type: ElementType, x: Term, y: Term) -> Term:
    x, y = (resized(z, 2 * type.bits, signed=type.is_signed) for z in (x, y))
    return z3.Extract(2 * type.bits - 1, type.bits, x * y)


def _count_ones(type: ElementType, x: Term) -> Term:
    width = type.bits.bit_length()
    return resized(z3.Sum([resized(z3.Extract(bit, bit, x), width) for bit in range(type.bits)]), type.bits)


def _count_leading_zeros(type: ElementType, x: Term) -> Term:
    count = numeral(type.bits, type.bits)
    for bit in range(type.bits):
        count = z3.If(z3.Extract(bit, bit, x) == 1, numeral(type.bits - 1 - bit, type.bits), count)
    return count


def _power(type: ElementType, x: Term, y: Term) -> Term:
    """A small constant exponent gives a few products, which z3 can put in a normal form."""
    return _exact_power(type, x, y) if _is_small(y) else _power_function(type)(x, y)


def _is_small(exponent: Term) -> bool:
    return bool(z3.is_bv_value(exponent) and exponent.as_long() <= 16)


@cache
def _power_function(type: ElementType) -> Function:
    def lemmas(r: Term, x: Term, y: Term) -> Iterator[Term]:
        yield z3.Implies(z3.Or(y == 0, x == 1), r == 1)
        yield z3.Implies(z3.And(x == 0, y != 0), r == 0)
        if _is_small(y):
            yield r == _exact_power(type, x, y)

    return Function(ops.Power(), type, [type, type], lemmas, partial(_exact_power, type))


def _exact_power(type: ElementType, x: Term, y: Term) -> Term:
    """Square and multiply. A negative exponent gives 0 unless the base is 1 or -1."""
    one = numeral(1, type.bits)
    power, square = one, x
    for bit in range(y.as_long().bit_length() if z3.is_bv_value(y) else type.bits):
        power, square = z3.If(z3.Extract(bit, bit, y) == 1, power * square, power), square * square
    if not type.is_signed:
        return power
    reciprocal = z3.If(z3.Or(x == 1, x == -1), z3.If(y & 1 == 1, x, one), 0)
    return z3.If(y < 0, reciprocal, power)


# As in HLO, z3's x % 0 is x, and a shift by the width or more leaves only the fill.
OPERATIONS: dict[type[Op], Callable[..., Term]] = {
    ops.Abs: lambda type, x: z3.If(x < 0, -x, x),
    ops.Add: lambda type, x, y: x + y,
    ops.And: lambda type, x, y: x & y,
    ops.CountLeadingZeros: _count_leading_zeros,
    ops.Divide: _divide,
    ops.Maximum: lambda type, x, y: z3.If(less(type, x, y), y, x),
    ops.Minimum: lambda type, x, y: z3.If(less(type, x, y), x, y),
    ops.Mulhi: _multiply_high,
    ops.Multiply: lambda type, x, y: x * y,
    ops.Negate: lambda type, x: -x,
    ops.Not: lambda type, x: ~x,
    ops.Or: lambda type, x, y: x | y,
    ops.Popcnt: _count_ones,
    ops.Power: _power,
    ops.Remainder: lambda type, x, y: z3.SRem(x, y) if type.is_signed else z3.URem(x, y),
    ops.ShiftLeft: lambda type, x, y: x << y,
    ops.ShiftRightArithmetic: lambda type, x, y: x >> y,
    ops.ShiftRightLogical: lambda type, x, y: z3.LShR(x, y),
    ops.Sign: lambda type, x: z3.If(x < 0, numeral(-1, type.bits), z3.If(x == 0, x, 1)),
    ops.Subtract: lambda type, x, y: x - y,
    ops.Xor: lambda type, x, y: x ^ y,
}
