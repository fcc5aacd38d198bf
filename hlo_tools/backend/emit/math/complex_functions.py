"""Functions of complex numbers, built from the real ones. Branch cuts follow the sign of zero, as in C."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo_tools.backend.emit.math import exponentials, logarithms, powers, primitives, trigonometry
from hlo_tools.backend.emit.math.exponentials import LN2
from hlo_tools.backend.emit.math.primitives import (
    INF,
    NAN,
    at_least,
    at_most,
    copysign,
    equal,
    exact_fma,
    exact_product,
    fma,
    is_finite,
    is_infinite,
    is_nan,
    less,
    like,
    magnitude,
    select,
)
from hlo_tools.backend.loop_ir.nodes import Operand, Value

_HUGE = 2.0**500  # the square of a larger f64 may overflow


class Complex(NamedTuple):
    """The arithmetic works on f32 or f64 parts. The functions from `sqrt` on need f64."""

    re: Value
    im: Value


def choose(condition: Value, z: tuple[Operand, Operand], w: tuple[Operand, Operand]) -> Complex:
    return Complex(select(condition, z[0], w[0]), select(condition, z[1], w[1]))


def is_zero(z: Complex) -> Value:
    return equal(z.re, 0) & equal(z.im, 0)


def _has_infinity(z: Complex) -> Value:
    return is_infinite(z.re) | is_infinite(z.im)


def _is_finite(z: Complex) -> Value:
    return is_finite(z.re) & is_finite(z.im)


def _direction(z: Complex) -> Complex:
    """1 for each infinite part and 0 for each other, with their signs."""
    return Complex(*(copysign(select(is_infinite(part), like(part, 1), 0), part) for part in z))


def _larger_part(z: Complex) -> Value:
    return at_least(magnitude(z.re), magnitude(z.im))


def _one(z: Complex) -> Complex:
    return Complex(like(z.re, 1), like(z.re, 0))


def _times_i(z: Complex) -> Complex:
    return Complex(-z.im, z.re)


def _over_i(z: Complex) -> Complex:
    return Complex(z.im, -z.re)


def _scaled(z: Complex, factor: Operand) -> Complex:
    return Complex(z.re * factor, z.im * factor)


def _times_unless_zero(factor: Value, x: Value) -> Value:
    """An exact 0 stays 0, even if the factor is infinite."""
    return select(equal(x, 0), copysign(1, factor), factor) * x


def add(z: Complex, w: Complex) -> Complex:
    return Complex(z.re + w.re, z.im + w.im)


def subtract(z: Complex, w: Complex) -> Complex:
    return Complex(z.re - w.re, z.im - w.im)


def negate(z: Complex) -> Complex:
    return Complex(-z.re, -z.im)


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method: dividing through by the larger part of w avoids its square."""
    is_steep = less(magnitude(w.re), magnitude(w.im))
    top, bottom = choose(is_steep, _over_i(z), z), choose(is_steep, _over_i(w), w)
    ratio = bottom.im / bottom.re
    divisor = bottom.re + bottom.im * ratio
    quotient = Complex((top.re + top.im * ratio) / divisor, (top.im - top.re * ratio) / divisor)
    is_lost = is_nan(quotient.re) & is_nan(quotient.im)
    return choose(is_zero(w), _scaled(z, copysign(INF, w.re)), choose(is_lost, _quotient_with_infinity(z, w), quotient))


def _quotient_with_infinity(z: Complex, w: Complex) -> Complex:
    """As in C, infinite / finite is infinite and finite / infinite is 0, whatever the other parts are. Else NaN."""
    grows, shrinks = _has_infinity(z) & _is_finite(w), _is_finite(z) & _has_infinity(w)
    top, bottom = choose(grows, _direction(z), z), choose(shrinks, _direction(w), w)
    factor = select(grows, INF, select(shrinks, 0, like(z.re, NAN)))
    return _scaled(multiply(top, Complex(bottom.re, -bottom.im)), factor)


def absolute(z: Complex) -> Value:
    return powers.hypot(*z)


def sign(z: Complex) -> Complex:
    size = absolute(z)
    return choose(equal(size, 0), z, (z.re / size, z.im / size))


def sqrt(z: Complex) -> Complex:
    """The larger part is sqrt((|z| + |re|) / 2), which never cancels; the other follows from their product."""
    is_large = less(1, _larger_part(z))
    scaled = _scaled(z, select(is_large, like(z.re, 0.25), 2.0**108))  # away from overflow, and from subnormals
    large = primitives.sqrt((absolute(scaled) + magnitude(scaled.re)) * 0.5) * select(is_large, like(z.re, 2), 2.0**-54)
    small = select(equal(large, 0), large, magnitude(z.im) / (large + large))
    root = choose(is_infinite(z.im), (INF, INF), choose(less(z.re, 0), (small, large), (large, small)))
    return Complex(root.re, copysign(root.im, z.im))


def rsqrt(z: Complex) -> Complex:
    return divide(_one(z), sqrt(z))


def cbrt(z: Complex) -> Complex:
    sine, cosine = trigonometry.sin_and_cos(trigonometry.atan2(z.im, z.re) / 3)
    size = powers.cbrt(absolute(z))
    return Complex(size * cosine, _times_unless_zero(size, sine))


def exp(z: Complex) -> Complex:
    """A large e^re is applied in two halves, as it may overflow where its products do not."""
    sine, cosine = trigonometry.sin_and_cos(select(equal(z.re, -INF) & ~is_finite(z.im), 0, z.im))
    is_large = less(700, z.re)
    first = exponentials.exp(select(is_large, z.re * 0.5, z.re))
    second = select(is_large, first, 1)
    real = select(equal(z.re, INF) & is_nan(cosine), INF, first * cosine * second)
    return Complex(real, select(equal(z.im, 0), z.im, first * sine * second))


def exp2(z: Complex) -> Complex:
    return exp(Complex(z.re * LN2, z.im * LN2))


def expm1(z: Complex) -> Complex:
    """Near 0 the real part is expm1(re) cos(im) - 2 sin^2(im / 2)."""
    whole, half_sine = exp(z), trigonometry.sin(z.im * 0.5)
    versine = half_sine * half_sine * 2
    near_zero = fma(exponentials.expm1(z.re), 1 - versine, -versine)
    real = select(less(magnitude(z.re), 1), near_zero, whole.re - 1)
    return choose(is_finite(z.im), (real, whole.im), (NAN, NAN))


def log(z: Complex) -> Complex:
    large, small = _larger_part(z), at_most(magnitude(z.im), magnitude(z.re))
    square, loss = exact_product(large, large)
    return _log(z, exact_fma(small, small, square - 1) + loss)


def log2(z: Complex) -> Complex:
    natural = log(z)
    return Complex(natural.re / LN2, natural.im / LN2)


def log1p(z: Complex) -> Complex:
    square, loss = exact_product(z.im, z.im)
    return _log(Complex(z.re + 1, z.im), exact_fma(z.re, z.re, fma(z.re, 2, square)) + loss)


def _log(z: Complex, excess: Value) -> Complex:
    """`excess` is |z|^2 - 1, which near the unit circle is more accurate than |z|."""
    is_huge = less(_HUGE, _larger_part(z))
    size = absolute(_scaled(z, select(is_huge, like(z.re, 0.5), 1)))
    far = logarithms.log(size) + select(is_huge, like(z.re, LN2), 0)
    real = select(less(magnitude(excess), 0.5), logarithms.log1p(excess) * 0.5, far)
    return Complex(real, trigonometry.atan2(z.im, z.re))


def power(z: Complex, w: Complex) -> Complex:
    """e^(w log z), with XLA's cases: z^0 and 1^w are 1, and 0 or infinity to a real power is 0 or infinity."""
    is_positive, is_negative = equal(w.im, 0) & less(0, w.re), equal(w.im, 0) & less(w.re, 0)
    is_infinity = equal(z.re, INF) & equal(z.im, 0)
    result = choose((is_zero(z) & is_positive) | (is_infinity & is_negative), (0, 0), exp(multiply(w, log(z))))
    result = choose(is_infinity & is_positive, (INF, 0), result)
    return choose(is_zero(w) | (equal(z.re, 1) & equal(z.im, 0)), _one(z), result)


def logistic(z: Complex) -> Complex:
    """From whichever of e^z and e^-z is smaller."""
    is_left = less(z.re, 0)
    small = exp(choose(is_left, z, negate(z)))
    return divide(choose(is_left, small, _one(z)), Complex(small.re + 1, small.im))


def sinh(z: Complex) -> Complex:
    sine, cosine = trigonometry.sin_and_cos(z.im)
    needs_no_angle = is_nan(cosine) & (equal(z.re, 0) | is_infinite(z.re))
    real = select(needs_no_angle, magnitude(z.re), exponentials.sinh(z.re) * cosine)
    return Complex(real, _times_unless_zero(exponentials.cosh(z.re), sine))


def cosh(z: Complex) -> Complex:
    sine, cosine = trigonometry.sin_and_cos(z.im)
    imaginary = select(equal(z.re, 0) & is_nan(sine), z.re, _times_unless_zero(exponentials.sinh(z.re), sine))
    return Complex(select(is_infinite(z.re) & is_nan(cosine), INF, exponentials.cosh(z.re) * cosine), imaginary)


def tanh(z: Complex) -> Complex:
    """(sinh(re) cosh(re) + i sin(im) cos(im)) / (sinh^2(re) + cos^2(im)), in which nothing cancels."""
    sine, cosine = trigonometry.sin_and_cos(select(is_infinite(z.re) & ~is_finite(z.im), 0, z.im))
    s, c = exponentials.sinh(z.re), exponentials.cosh(z.re)
    divisor = fma(s, s, cosine * cosine)
    real = select(less(40, magnitude(z.re)) & ~is_nan(sine), copysign(1, z.re), s * c / divisor)
    return Complex(select(equal(z.re, 0), z.re, real), select(equal(z.im, 0), z.im, sine * cosine / divisor))


def sin(z: Complex) -> Complex:
    """Swapping the parts, before and after, turns sinh into sin."""
    imaginary, real = sinh(Complex(z.im, z.re))
    return Complex(real, imaginary)


def cos(z: Complex) -> Complex:
    return cosh(_times_i(z))


def tan(z: Complex) -> Complex:
    return _over_i(tanh(_times_i(z)))


def _arc_parts(z: Complex) -> tuple[Value, Value, Value]:
    """The sine and cosine of asin(z).re, times a common factor, and asin(z).im, by Kahan's formulas.

    Far from 0, asin(z) only grows with log|z|. So z is first brought nearer, and the difference is added back.
    """
    is_huge = less(_HUGE, _larger_part(z))
    direction = [copysign(select(is_infinite(part), like(part, _HUGE), part * 0), part) for part in z]
    near = choose(_has_infinity(z), Complex(*direction), _scaled(z, select(is_huge, like(z.re, 2.0**-400), 1)))
    minus, plus = sqrt(Complex(1 - near.re, -near.im)), sqrt(Complex(near.re + 1, near.im))
    height = magnitude(logarithms.asinh(minus.re * plus.im - minus.im * plus.re))
    height = select(_has_infinity(z), INF, height + select(is_huge, like(z.re, 400 * LN2), 0))
    return near.re, minus.re * plus.re - minus.im * plus.im, copysign(height, z.im)


def asin(z: Complex) -> Complex:
    sine, cosine, height = _arc_parts(z)
    return Complex(select(equal(z.re, 0), z.re, trigonometry.atan2(sine, cosine)), height)


def acos(z: Complex) -> Complex:
    sine, cosine, height = _arc_parts(z)
    return Complex(select(equal(z.re, 0), math.pi / 2, trigonometry.atan2(cosine, sine)), -height)


def asinh(z: Complex) -> Complex:
    return _over_i(asin(_times_i(z)))


def acosh(z: Complex) -> Complex:
    angle, height = acos(z)
    return Complex(magnitude(height), copysign(angle, z.im))


def atanh(z: Complex) -> Complex:
    """(log(1 + z) - log(1 - z)) / 2, with each part under one logarithm or arctangent."""
    x, y = magnitude(z.re), z.im
    distance = absolute(Complex(1 - x, y))
    ratio = select(less(distance, 1 / _HUGE), INF, x / distance / distance * 4)
    near_pole = (LN2 - logarithms.log(distance)) * 0.5
    real = select(equal(ratio, INF), near_pole, logarithms.log1p(ratio) * 0.25)
    real = select(_has_infinity(z) | equal(x, 0), 0, real)
    is_huge = less(_HUGE, x) | less(_HUGE, magnitude(y))
    angle = trigonometry.atan2(y + y, (1 - x) * (x + 1) - y * y) * 0.5
    return Complex(copysign(real, z.re), select(is_huge & ~is_nan(y), copysign(math.pi / 2, y), angle))


def atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + iy) / sqrt(x^2 + y^2))"""
    return _over_i(log(divide(add(x, _times_i(y)), sqrt(add(multiply(x, x), multiply(y, y))))))
