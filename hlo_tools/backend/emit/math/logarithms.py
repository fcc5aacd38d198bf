"""The logarithm, and the inverse hyperbolic functions that are made from it."""

from __future__ import annotations

import math

from hlo_tools.backend.emit.math import coefficients
from hlo_tools.backend.emit.math.exponentials import LN2, LN2_PARTS
from hlo_tools.backend.emit.math.primitives import (
    INF,
    NAN,
    copysign,
    equal,
    exact_fma,
    exact_product,
    exact_sum,
    exponent_bias,
    fma,
    from_bits,
    less,
    like,
    magnitude,
    mantissa_bits,
    parallel_polynomial,
    polynomial,
    select,
    shift_right,
    sqrt,
    to_bits,
)
from hlo_tools.backend.loop_ir.builder import builder_of
from hlo_tools.backend.loop_ir.nodes import I32, Value

_TWO_THIRDS_PARTS = {32: (2 / 3, -(2.0**-24) / 3), 64: (2 / 3, 2.0**-53 / 3)}


def log(x: Value) -> Value:
    exponent, mantissa = split(x)
    return with_log_edges(fma(exponent, LN2, _log1p_near_zero(mantissa - 1)), x)


def log2(x: Value) -> Value:
    """A power of two gives its exponent exactly."""
    exponent, mantissa = split(x)
    return with_log_edges(fma(_log1p_near_zero(mantissa - 1), 1 / LN2, exponent), x)


def log1p(x: Value) -> Value:
    """1 + x would round away the low bits of x. So it only gives the exponent e, and x and 1 are scaled apart."""
    total = x + 1
    field = _exponent_field(total)
    scaled_four = from_bits(to_bits(like(x, 4)) - field)  # 2^-e itself may be subnormal
    f = from_bits(to_bits(x) - field) + fma(scaled_four, 0.25, -1)
    return with_log_edges(copysign(fma(_exponent(field, x), LN2, _log1p_near_zero(f)), x), total)


def split(x: Value) -> tuple[Value, Value]:
    """The e and m of a positive finite x = 2^e m, with sqrt(1/2) <= m < sqrt(2)."""
    b = builder_of(x)
    if x.lanes > 1 or b.target.is_gpu:
        return _split_any(x)
    # A scalar is often part of a recurrence, and a branch keeps the test out of its chain of dependent operations.
    exponent, mantissa = b.choose(_is_below_normal(x), lambda: _split_any(x), lambda: _split_normal(x))
    return exponent, mantissa


def _is_below_normal(x: Value) -> Value:
    return less(x, 2.0 ** (1 - exponent_bias(x.type)))


def _split_any(x: Value) -> tuple[Value, Value]:
    exponent, mantissa = _split_normal(select(_is_below_normal(x), x * 2.0**64, x))
    return exponent - select(_is_below_normal(x), like(x, 64), 0), mantissa


def _split_normal(x: Value) -> tuple[Value, Value]:
    field = _exponent_field(x)
    return _exponent(field, x), from_bits(to_bits(x) - field)


def _exponent_field(x: Value) -> Value:
    """The e of `split` for a normal x, in the place of a float's exponent."""
    return (to_bits(x) - to_bits(like(x, math.sqrt(0.5)))) & -(1 << mantissa_bits(x.type))


def _exponent(field: Value, x: Value) -> Value:
    """Goes through 32 bits, as AVX2 can neither shift nor convert signed 64-bit lanes."""
    b, dropped = builder_of(x), x.type.bits - 32
    top = b.cast("trunc", shift_right(field, dropped), I32)
    return b.cast("sitofp", shift_right(top, mantissa_bits(x.type) - dropped, signed=True), x.type)


def _log1p_near_zero(f: Value) -> Value:
    """2 atanh(s) for s = f / (2 + f). As 2s = f - s f, the leading term is f, which has no rounding error."""
    if f.type.bits == 32 and builder_of(f).target.is_gpu:  # there the division costs more than a longer polynomial
        return fma(f * polynomial(f, coefficients.LOG1P[32]), f, f)
    s = f / (f + 2)
    z = s * s
    return fma(s, fma(z, parallel_polynomial(z, [2 * c for c in coefficients.ATANH[f.type.bits]]), -f), f)


def with_log_edges(result: Value, x: Value) -> Value:
    """`result` where x is positive and finite, and log(x) elsewhere."""
    not_positive = select(equal(x, 0), like(x, -INF), NAN)
    return select(builder_of(x).compare("ole", x, 0), not_positive, select(less(x, INF), result, x))


def log_in_two_parts(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive finite x, as a sum of two floats. It has about 12 bits more than one could hold."""
    bits = x.type.bits
    exponent, mantissa = split(x)
    f = mantissa - 1
    divisor, divisor_low = exact_sum(like(x, 2), f)
    s = f / divisor
    s_low = fma(-s, divisor_low, exact_fma(-s, divisor, f)) * fma(s, -0.5, 0.5)  # that is 1 / divisor

    # 2 atanh(s) = 2s + s^3 (2/3 + s^2 P(s^2)), and s_low adds its product with the derivative, 2 / (1 - s^2).
    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    rest = z * parallel_polynomial(z, [2 * c for c in coefficients.ATANH_TAIL[bits]])
    factor, factor_low = exact_sum(like(x, _TWO_THIRDS_PARTS[bits][0]), rest)
    term, term_low = exact_product(cube, factor)
    term_low = fma(cube, factor_low + _TWO_THIRDS_PARTS[bits][1], fma(fma(z_low, s, cube_low), factor, term_low))
    low = fma(s_low, polynomial(z, (2, 2, 2)), term_low)

    high, first_loss = exact_sum(exponent * LN2_PARTS[bits][0], s + s)
    high, second_loss = exact_sum(high, term)
    return exact_sum(high, fma(exponent, LN2_PARTS[bits][1], low + (first_loss + second_loss)))


def asinh(x: Value) -> Value:
    size, square = magnitude(x), x * x
    return copysign(_log1p_or_log_of_twice(size + square / (sqrt(square + 1) + 1), size), x)


def acosh(x: Value) -> Value:
    t = x - 1
    return select(less(x, 1), NAN, _log1p_or_log_of_twice(t + sqrt(fma(t, t, t + t)), x))


def _log1p_or_log_of_twice(argument: Value, x: Value) -> Value:
    """log1p(argument). For a huge x that equals log(2x), and the square inside `argument` may have overflowed."""
    is_huge = less(2.0**60, x)
    return log1p(select(is_huge, x, argument)) + select(is_huge, like(x, LN2), 0)


def atanh(x: Value) -> Value:
    """log1p(2x / (1 - x)) / 2, with the exact 2x taken out of the quotient."""
    size = magnitude(x)
    twice = size + size
    return select(less(1, size), NAN, copysign(log1p(fma(twice, size / (1 - size), twice)) * 0.5, x))
