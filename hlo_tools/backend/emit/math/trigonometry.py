"""Sine, cosine and tangent, and their inverses."""

from __future__ import annotations

import math

from hlo_tools.backend.emit.math import coefficients
from hlo_tools.backend.emit.math.primitives import (
    copysign,
    equal,
    fma,
    from_bits,
    has_sign_bit,
    less,
    like,
    magnitude,
    odd_polynomial,
    polynomial,
    select,
    sqrt,
    times_sign,
)
from hlo_tools.backend.emit.math.quadrants import HALF_PI_PARTS, reduce_angle
from hlo_tools.backend.loop_ir.builder import builder_of
from hlo_tools.backend.loop_ir.nodes import Value


def sin(x: Value) -> Value:
    return times_sign(_sine(*reduce_angle(magnitude(x))), x)


def cos(x: Value) -> Value:
    quadrant, r = reduce_angle(magnitude(x))
    return _sine(quadrant + 1, r)


def sin_and_cos(x: Value) -> tuple[Value, Value]:
    quadrant, r = reduce_angle(magnitude(x))
    return times_sign(_sine(quadrant, r), x), _sine(quadrant + 1, r)


def _sine(quadrant: Value, r: Value) -> Value:
    """sin(quadrant * pi / 2 + r)"""
    bits, square = r.type.bits, r * r
    sine = odd_polynomial(r, square, coefficients.SIN[bits])
    cosine = polynomial(square, (1, *coefficients.COS[bits]))
    return times_sign(select(_is_odd(quadrant), cosine, sine), from_bits(quadrant << (bits - 2)))


def _is_odd(n: Value) -> Value:
    return builder_of(n).compare("slt", n << (n.type.bits - 1), 0)


def tan(x: Value) -> Value:
    """With c = r cot(r), it is r / c in the even quadrants and -c / r in the odd ones."""
    quadrant, r = reduce_angle(magnitude(x))
    c, is_odd = polynomial(r * r, (1, *coefficients.COT[x.type.bits])), _is_odd(quadrant)
    return times_sign(select(is_odd, -c, r) / select(is_odd, r, c), x)


def asin(x: Value) -> Value:
    is_small, angle = _reduced_asin(x)
    return copysign(select(is_small, angle, _subtract_from_half_pis(1, angle + angle)), x)


def acos(x: Value) -> Value:
    is_small, angle = _reduced_asin(x)
    near_an_end = select(less(x, 0), _subtract_from_half_pis(2, angle + angle), angle + angle)
    return select(is_small, _subtract_from_half_pis(1, copysign(angle, x)), near_an_end)


def _reduced_asin(x: Value) -> tuple[Value, Value]:
    """Whether |x| < 1/2, and then asin|x|; otherwise acos|x| / 2, which is asin(sqrt((1 - |x|) / 2))."""
    size = magnitude(x)
    is_small = less(size, 0.5)
    square = select(is_small, x * x, fma(size, -0.5, 0.5))
    return is_small, odd_polynomial(select(is_small, size, sqrt(square)), square, coefficients.ASIN[x.type.bits])


def _subtract_from_half_pis(count: Value | int, angle: Value) -> Value:
    """count * pi / 2 - angle"""
    high, low, _ = HALF_PI_PARTS[angle.type.bits]
    return count * high - (angle - count * low)


def atan2(y: Value, x: Value) -> Value:
    """The angle in the first octant, reflected into the right one."""
    width, height = magnitude(x), magnitude(y)
    is_steep = less(width, height)
    ratio = select(is_steep, width, height) / select(is_steep, height, width)
    angle = odd_polynomial(ratio, ratio * ratio, coefficients.ATAN[x.type.bits])
    diagonal = select(equal(width, 0), like(x, 0), math.pi / 4)  # also stands in for 0 / 0 and inf / inf
    angle = select(equal(width, height), diagonal, angle)
    is_left = has_sign_bit(x)
    half_pis = select(is_steep, 1, select(is_left, like(x, 2), 0))
    return copysign(_subtract_from_half_pis(half_pis, select(is_steep ^ is_left, angle, -angle)), y)
