"""Powers and roots."""

from __future__ import annotations

import functools
import operator

from hlo_tools.backend.emit.math import coefficients
from hlo_tools.backend.emit.math.exponentials import LN2, exp
from hlo_tools.backend.emit.math.logarithms import log, log_in_two_parts, split, with_log_edges
from hlo_tools.backend.emit.math.primitives import (
    INF,
    NAN,
    at_least,
    at_most,
    copysign,
    equal,
    exact_product,
    fma,
    is_infinite,
    is_nan,
    less,
    magnitude,
    nearest_multiple,
    parallel_polynomial,
    power_of_two,
    select,
    sqrt,
)
from hlo_tools.backend.loop_ir.builder import builder_of
from hlo_tools.backend.loop_ir.nodes import DOUBLE, FLOAT, Value

_MULTIPLIED_EXPONENTS = range(3, 9)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def cbrt(x: Value) -> Value:
    """One step of Newton's method on e^(log(x) / 3)."""
    size = magnitude(x)
    guess = exp(log(size) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)
    return select(is_nan(root), x, copysign(root, x))  # 0 and infinity are their own roots


def hypot(x: Value, y: Value) -> Value:
    """sqrt(x^2 + y^2), with no overflow or underflow on the way."""
    x, y = magnitude(x), magnitude(y)
    large, small = at_least(x, y), at_most(y, x)
    ratio = select(equal(small, 0), small, at_most(x, y) / large)
    return select(equal(x, INF) | equal(y, INF), INF, large * sqrt(fma(ratio, ratio, 1)) + (small - small))


def power(x: Value, y: Value) -> Value:
    """e^(y log|x|), with the signs and special values of C's `pow`.

    The exponential magnifies the logarithm's error by up to 700, so that is worked out in higher precision.
    """
    has_wider_type = x.type.bits == 32 and not builder_of(x).target.is_gpu  # most GPUs are very slow at f64
    if has_wider_type and isinstance(y.constant, float) and y.constant in _MULTIPLIED_EXPONENTS:
        return _product_in_f64(x, int(y.constant))
    size = magnitude(x)
    result = _power_in_f64(size, y) if has_wider_type else _power_in_two_parts(size, y)
    is_whole = _is_whole(y)
    result = select(is_whole & ~_is_whole(y * 0.5), copysign(result, x), result)
    result = select(less(x, 0) & less(-INF, x) & ~is_whole, NAN, result)
    return select(equal(y, 0) | equal(x, 1) | (equal(x, -1) & is_infinite(y)), 1, result)


def _product_in_f64(x: Value, exponent: int) -> Value:
    """For f32. Only the last rounding counts, and f64 overflows or underflows only where f32 would."""
    b = builder_of(x)
    return b.cast("fptrunc", functools.reduce(operator.mul, [b.cast("fpext", x, DOUBLE)] * exponent), FLOAT)


def _is_whole(x: Value) -> Value:
    return equal(builder_of(x).op("trunc", x), x)


def _power_in_f64(x: Value, y: Value) -> Value:
    """For f32. The polynomials are no longer than an f32 result needs."""
    b = builder_of(x)
    exponent, mantissa = split(x)
    exponent, mantissa, y = (b.cast("fpext", v, DOUBLE) for v in (with_log_edges(exponent, x), mantissa, y))
    s = (mantissa - 1) / (mantissa + 1)
    half_log = fma(s * (s * s), parallel_polynomial(s * s, coefficients.ATANH_FOR_POWER[32]), s)
    product = at_least(at_most(fma(exponent, LN2 / 2, half_log) * (y + y), 128), -128)
    n, biased = nearest_multiple(product, LN2, 1023)
    near_one = parallel_polynomial(fma(n, -LN2, product), (1, 1, *coefficients.EXP[32]))
    return b.cast("fptrunc", near_one * power_of_two(biased), FLOAT)


def _power_in_two_parts(x: Value, y: Value) -> Value:
    high, low = log_in_two_parts(x)
    product, loss = exact_product(with_log_edges(high, x), y)
    return exp(product, tail=select(less(magnitude(product), 1000), fma(low, y, loss), 0))
