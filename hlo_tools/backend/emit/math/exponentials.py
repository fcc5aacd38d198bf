"""The exponential, and the functions that are made from it."""

from __future__ import annotations

import math

from hlo_tools.backend.emit.math import coefficients
from hlo_tools.backend.emit.math.primitives import (
    at_least,
    at_most,
    bounded_quotient,
    by_width,
    copysign,
    exact_sum,
    exponent_bias,
    fma,
    from_bits,
    less,
    like,
    magnitude,
    mantissa_bits,
    nearest_multiple,
    odd_polynomial,
    polynomial,
    power_of_two,
    select,
    shift_right,
)
from hlo_tools.backend.loop_ir.nodes import Value

LN2 = math.log(2)
# ln 2 as a sum. The first part is short, so that its product with any exponent is exact.
LN2_PARTS = {32: (0.693145751953125, 1.4286068203094173e-06), 64: (0.6931471803691238, 1.9082149292705877e-10)}
_HEADROOM = 65  # more than a mantissa's bits, and odd, so that `nearest_multiple` rounds ties as it does in `exp`


def exp(x: Value, *, tail: Value | None = None, doublings: int = 0) -> Value:
    """e^(x + tail) * 2^doublings, for a small tail. Only the result can overflow or underflow."""
    limit = 2 * exponent_bias(x.type)
    x = at_least(at_most(x, (limit - doublings) * LN2), (-limit - doublings) * LN2)
    return _exp_within_limits(x, tail, doublings)


def exp_of_nonpositive(x: Value) -> Value:
    """With no overflow to reach, one factor is enough for the subnormals: the polynomial is scaled down instead."""
    offset = exponent_bias(x.type) + _HEADROOM
    r, exponent = _reduce(at_least(x, -offset * LN2), offset)
    scaled = [c * 2.0**-_HEADROOM for c in (1, 1, *coefficients.EXP[x.type.bits])]
    return polynomial(r, scaled) * power_of_two(exponent)


def _exp_within_limits(x: Value, tail: Value | None = None, doublings: int = 0) -> Value:
    offset = 2 * exponent_bias(x.type) + doublings
    return _exp_of_two_parts(x, tail, offset) if tail else _scaled_exp(*_reduce(x, offset))


def _exp_of_two_parts(x: Value, tail: Value, offset: int) -> Value:
    """The large terms are added exactly, so that a power that a float can hold, such as 10^3, comes out exact."""
    n, exponent = nearest_multiple(x, LN2, offset)
    high, low = LN2_PARTS[x.type.bits]
    r_high, r_low = fma(n, -high, x), fma(n, -low, tail)
    r = r_high + r_low
    near_one, loss = exact_sum(like(x, 1), r_high)
    return _scaled(near_one + (fma(r * r, polynomial(r, coefficients.EXP[x.type.bits]), r_low) + loss), exponent)


def exp2(x: Value) -> Value:
    """2^n e^(f ln 2) for x = n + f. A whole number gives its power of two exactly."""
    limit = 2 * exponent_bias(x.type)
    x = at_least(at_most(x, limit), -limit)
    n, exponent = nearest_multiple(x, 1, limit)
    return _scaled_exp((x - n) * LN2, exponent)


def _scaled_exp(r: Value, exponent: Value) -> Value:
    """2^n e^r, where `exponent` holds n plus twice the bias."""
    return _scaled(polynomial(r, (1, 1, *coefficients.EXP[r.type.bits])), exponent)


def _scaled(near_one: Value, exponent: Value) -> Value:
    # Two factors reach the subnormals and infinity. At the lower limit they are 0, which spares a masked softmax
    # the slow path that some processors take on underflow.
    place = mantissa_bits(near_one.type)
    half = shift_right(exponent, 1) << place
    return near_one * from_bits(half) * from_bits((exponent << place) - half)


def _reduce(x: Value, offset: int) -> tuple[Value, Value]:
    """Cody and Waite's argument reduction: the r and n + offset of x = n ln 2 + r, with |r| <= ln 2 / 2."""
    n, exponent = nearest_multiple(x, LN2, offset)
    high, low = LN2_PARTS[x.type.bits]
    return fma(n, -low, fma(n, -high, x)), exponent


def expm1(x: Value) -> Value:
    """2^n (e^r - 1) + (2^n - 1), worked out at half its size because 2^n may overflow before the result does."""
    bias = exponent_bias(x.type)
    r, exponent = _reduce(at_least(at_most(x, (bias + 1.25) * LN2), -40), bias - 1)
    half_scale = power_of_two(exponent)
    near_zero = fma(r * r, polynomial(r, coefficients.EXP[x.type.bits]), r)
    half = fma(half_scale, near_zero, half_scale - 0.5)
    return select(less(magnitude(x), 2.0**-60), x, half + half)


def logistic(x: Value) -> Value:
    """From e^-|x|, which cannot overflow."""
    small = _exp_within_limits(at_least(-magnitude(x), -2 * exponent_bias(x.type) * LN2))
    return bounded_quotient(select(less(x, 0), small, 1), small + 1)


def tanh(x: Value) -> Value:
    """(e^2x - 1) / (e^2x + 1) for x = n ln 2 / 2 + r, where e^2r = (c + r) / (c - r) with c = r coth(r).

    c needs a very short polynomial, and the two quotients become one. Its divisor is made from its dividend, so that
    near 1 their errors cancel and the result never passes 1.
    """
    size = at_most(magnitude(x), by_width(x, 10, 20))
    n, exponent = nearest_multiple(size, LN2 / 2, exponent_bias(x.type) - 1)
    r = fma(n, -LN2 / 2, size)  # one part of ln 2 is enough, as tanh flattens faster than n grows
    c = polynomial(r * r, (1, *coefficients.COTH[x.type.bits]))
    dividend = fma(power_of_two(exponent) - 0.5, c + r, r)
    return copysign(bounded_quotient(dividend, dividend + (c - r)), x)


def cosh(x: Value) -> Value:
    half = exp(magnitude(x), doublings=-1)
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    size = magnitude(x)
    half = exp(size, doublings=-1)
    near_zero = odd_polynomial(size, x * x, coefficients.SINH[x.type.bits])
    return copysign(select(less(size, 1), near_zero, half - 0.25 / half), x)


def erf(x: Value) -> Value:
    size = magnitude(x)
    return copysign(_erf_from_odds(size) if x.type.bits == 32 else _erf_in_two_ranges(size), x)


def _erf_from_odds(x: Value) -> Value:
    """erf = odds / (1 + odds) is accurate both near 0 and near 1, so one formula serves the whole range.

    The odds grow too fast for a polynomial. So one gives the v of 1 + odds = (1 + v / 4)^4.
    """
    x = at_most(x, 4)
    v = fma(x, polynomial(x, coefficients.ERF_ODDS[32]), x)
    odds = fma(v * v, polynomial(v, (3 / 8, 1 / 16, 1 / 256)), v)
    return bounded_quotient(odds, odds + 1)


def _erf_in_two_ranges(x: Value) -> Value:
    x = at_most(x, 6)
    square = x * x
    near_zero = fma(x, polynomial(square, coefficients.ERF[64]), x)
    near_one = fma(-_exp_within_limits(-square), polynomial((x - 2) / (x + 2), coefficients.ERFC[64]), 1)
    return select(less(x, 1), near_zero, near_one)
