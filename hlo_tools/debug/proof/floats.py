"""IEEE arithmetic. The costly operations are Functions, with lemmas `r = f(x, y)`; the others are small circuits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import z3
from z3 import And, Implies, Not, Or

from hlo_tools.debug.proof.ieee import Float, float_function, fp_sort, from_fp
from hlo_tools.debug.proof.scalars import Term, array_of, numeral, resized
from hlo_tools.ir import ops


def add(x: Float, y: Float) -> Float:
    return _sum(*_in_canonical_order(x, y))


def subtract(x: Float, y: Float) -> Float:
    return add(x, -y)


def multiply(x: Float, y: Float) -> Float:
    return _product(*_in_canonical_order(abs(x), abs(y))).signed(x.sign ^ y.sign)


def divide(x: Float, y: Float) -> Float:
    return _quotient(abs(x), abs(y)).signed(x.sign ^ y.sign)


def remainder(x: Float, y: Float) -> Float:
    return _remainder(abs(x), abs(y)).signed(x.sign)


def _in_canonical_order(x: Float, y: Float) -> list[Float]:
    """So that x + y and y + x are mostly one term. A lemma covers the other cases."""
    return sorted((x, y), key=lambda z: z.bits.get_id())


def _rounded(operation: Callable[..., Term]) -> Callable[..., Float]:
    return lambda *operands: from_fp(operands[0].type, operation(z3.RNE(), *(x.fp for x in operands)))


def _sum_lemmas(r: Float, x: Float, y: Float) -> Iterator[Term]:
    agree, cancel = x.sign == y.sign, And(x.sign != y.sign, x.magnitude == y.magnitude)
    yield r.bits == _sum(y, x).bits
    yield r.is_nan == Or(x.is_nan, y.is_nan, And(cancel, x.is_infinite))
    yield r.is_zero == Or(And(x.is_zero, y.is_zero), And(cancel, x.is_finite))
    yield Implies(r.is_zero, r.sign == x.sign & y.sign)
    if x.bits.eq(y.bits):
        yield r.same(multiply(x, x.like(2.0)))
    for a, b in ((x, y), (y, x)):
        yield Implies(And(b.is_zero, Not(a.is_zero)), r.same(a))
        yield Implies(And(a.is_infinite, Not(r.is_nan)), r.bits == a.bits)
        yield Implies(And(agree, Not(r.is_nan)), And(r.sign == a.sign, z3.UGE(r.magnitude, a.magnitude)))


def _product_lemmas(r: Float, x: Float, y: Float) -> Iterator[Term]:
    yield r.bits == _product(y, x).bits
    yield r.is_nan == Or(x.is_nan, y.is_nan, And(x.is_zero, y.is_infinite), And(x.is_infinite, y.is_zero))
    for a, b in ((x, y), (y, x)):
        yield Implies(And(Not(r.is_nan), abs(a) <= 1.0), abs(r) <= abs(b))
        yield Implies(And(Not(r.is_nan), abs(a) >= 1.0), abs(r) >= abs(b))
        yield Implies(And(Not(r.is_nan), Or(a.is_zero, a.is_infinite)), r.magnitude == a.magnitude)


def _quotient_lemmas(r: Float, x: Float, y: Float) -> Iterator[Term]:
    is_number = Not(r.is_nan)
    yield r.is_nan == Or(x.is_nan, y.is_nan, And(x.is_zero, y.is_zero), And(x.is_infinite, y.is_infinite))
    yield Implies(And(is_number, Or(x.is_zero, y.is_infinite)), r.is_zero)
    yield Implies(And(is_number, Or(x.is_infinite, y.is_zero)), r.is_infinite)
    yield Implies(And(is_number, abs(y) >= 1.0), abs(r) <= abs(x))
    yield Implies(And(is_number, abs(y) <= 1.0), abs(r) >= abs(x))
    yield Implies(And(is_number, abs(x) <= abs(y)), abs(r) <= 1.0)
    yield Implies(And(is_number, abs(x) >= abs(y)), abs(r) >= 1.0)
    if (reciprocal := _exact_reciprocal(y)) is not None:
        yield r.same(multiply(x, reciprocal))


def _exact_reciprocal(x: Float) -> Float | None:
    """Dividing by it and multiplying by that round the same real number."""
    if not z3.is_bv_value(x.bits):
        return None
    value = float(array_of(x.type, [x.bits.as_long()])[0])
    fraction, exponent = math.frexp(value)
    is_held = 1 - x.format.bias - x.format.mantissa_bits <= 1 - exponent <= x.format.bias
    return x.like(1 / value) if abs(fraction) == 0.5 and is_held else None


def _remainder_lemmas(r: Float, x: Float, y: Float) -> Iterator[Term]:
    is_number = Not(r.is_nan)
    yield is_number == And(x.is_finite, Not(y.is_nan), Not(y.is_zero))
    yield Implies(is_number, And(r.sign == x.sign, z3.ULT(r.magnitude, y.magnitude), abs(r) <= abs(x)))
    yield Implies(And(is_number, z3.ULT(x.magnitude, y.magnitude)), r.bits == x.bits)
    yield Implies(And(is_number, x.magnitude == y.magnitude), r.is_zero)


def _exact_remainder(x: Float, y: Float) -> Float:
    """C's fmod, which z3 lacks. In units of y's last place it is (x's significand * 2^gap) mod y's significand."""
    digits, gap = x.format.mantissa_bits + 1, x.exponent - y.exponent

    def modulo(value: Term) -> Term:
        return resized(z3.URem(value, resized(y.significand, value.size())), digits)

    def times(a: Term, b: Term) -> Term:
        return resized(a, 2 * digits + 1) * resized(b, 2 * digits + 1)

    power = numeral(1, digits)
    for bit in reversed(range(gap.size())):  # square and multiply
        power = modulo(times(power, power) << resized(z3.Extract(bit, bit, gap), 2 * digits + 1))
    units = z3.fpUnsignedToFP(z3.RNE(), resized(modulo(times(power, x.significand)), 64), fp_sort(x.type))
    leading = y.signed(x.sign, z3.Concat(y.exponent, numeral(0, digits - 1)))
    fraction = z3.fpMul(z3.RNE(), units, x.like(2.0 ** (1 - digits)).fp)  # neither product rounds
    result = from_fp(x.type, z3.fpMul(z3.RNE(), fraction, leading.fp)).unless(z3.ULT(x.magnitude, y.magnitude), x)
    return result.unless(Or(Not(x.is_finite), y.is_nan, y.is_zero), math.nan)


def _root_lemmas(r: Float, x: Float) -> Iterator[Term]:
    yield r.is_nan == Not(x.within(-0.0, math.inf))
    yield Implies(Or(x.is_zero, x.same(math.inf)), r.bits == x.bits)
    yield Implies(x.within(0.0, 1.0), r.within(x, 1.0))
    yield Implies(x.within(1.0, math.inf), r.within(1.0, x))
    yield Implies(r.is_infinite, x.is_infinite)


def _fma_lemmas(r: Float, x: Float, y: Float, z: Float) -> Iterator[Term]:
    yield r.bits == fma(y, x, z).bits
    yield Implies(Or(x.is_nan, y.is_nan, z.is_nan), r.is_nan)
    yield Implies(z.same(-0.0), r.same(multiply(x, y)))
    for a, b in ((x, y), (y, x)):
        yield Implies(a.same(1.0), r.same(add(b, z)))


_sum = float_function(ops.Add(), 2, _sum_lemmas, _rounded(z3.fpAdd))
_product = float_function(ops.Multiply(), 2, _product_lemmas, _rounded(z3.fpMul))
_quotient = float_function(ops.Divide(), 2, _quotient_lemmas, _rounded(z3.fpDiv))
_remainder = float_function(ops.Remainder(), 2, _remainder_lemmas, _exact_remainder)
sqrt = float_function(ops.Sqrt(), 1, _root_lemmas, _rounded(z3.fpSqrt))
fma = float_function(ops.Fma(), 3, _fma_lemmas, _rounded(z3.fpFMA))


def maximum(x: Float, y: Float) -> Float:
    """NaN propagates, and -0 < +0."""
    return y.unless(x >= y, x).unless(Or(x.is_nan, y.is_nan), math.nan)


def minimum(x: Float, y: Float) -> Float:
    return y.unless(x <= y, x).unless(Or(x.is_nan, y.is_nan), math.nan)


def sign(x: Float) -> Float:
    return x.like(1.0).signed(x.sign).unless(Or(x.is_zero, x.is_nan), x)


def floor(x: Float) -> Float:
    return _to_integer(x, lambda fraction, half, is_odd: And(x.is_negative, fraction != 0))


def ceil(x: Float) -> Float:
    return -floor(-x)


def round_away_from_zero(x: Float) -> Float:
    return _to_integer(x, lambda fraction, half, is_odd: z3.UGE(fraction, half))


def round_to_even(x: Float) -> Float:
    return _to_integer(x, lambda fraction, half, is_odd: Or(z3.UGT(fraction, half), And(fraction == half, is_odd)))


def _to_integer(x: Float, goes_up: Callable[[Term, Term, Term], Term]) -> Float:
    """Clear the bits of the fraction, and perhaps add one unit. A carry out of the mantissa raises the exponent."""
    format, width = x.format, x.type.bits - 1
    unit = numeral(1 << format.mantissa_bits, width)
    unit = z3.LShR(unit, resized(x.exponent, width) - format.bias)
    fraction, is_odd = x.magnitude & (unit - 1), resized(x.significand, width) & unit != 0
    large = x.magnitude - fraction + z3.If(goes_up(fraction, z3.LShR(unit, 1), is_odd), unit, 0)
    small = z3.If(goes_up(x.magnitude, x.like(0.5).magnitude, z3.BoolVal(False)), x.like(1.0).magnitude, 0)
    rounded = z3.If(abs(x) >= 2.0**format.mantissa_bits, x.magnitude, z3.If(abs(x) >= 1.0, large, small))
    return x.signed(x.sign, rounded)


def reduce_precision(x: Float, exponent_bits: int, mantissa_bits: int) -> Float:
    """A NaN keeps its bits."""
    magnitude, width = x.magnitude, x.type.bits - 1
    if (dropped := x.format.mantissa_bits - mantissa_bits) > 0:
        last_kept = resized(z3.Extract(dropped, dropped, magnitude), width)
        magnitude = (magnitude + last_kept + ((1 << (dropped - 1)) - 1)) & numeral(-1 << dropped, width)
    result = x.signed(numeral(0, 1), magnitude)
    if exponent_bits < x.format.exponent_bits:
        bias = (1 << (exponent_bits - 1)) - 1
        result = result.unless(result >= 2.0 ** (bias + 1), math.inf).unless(Not(result >= 2.0 ** (1 - bias)), 0.0)
    return result.signed(x.sign).unless(x.is_nan, x)
