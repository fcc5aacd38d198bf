"""Argument reduction for the trigonometric functions: Cody and Waite's method, or Payne and Hanek's for huge angles."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.backend.emit.math.coefficients import QUARTER_PI, TWO_OVER_PI
from hlo_tools.backend.emit.math.primitives import (
    at_least,
    by_width,
    exact_fma,
    exponent_bias,
    fma,
    less,
    mantissa_bits,
    nearest_multiple,
    select,
    shift_right,
    to_bits,
)
from hlo_tools.backend.loop_ir.builder import builder_of
from hlo_tools.backend.loop_ir.nodes import I8, I64, Type, Value

# pi / 2 as a sum of floats.
HALF_PI_PARTS = {
    32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
_UNREDUCED = 0.78  # safely below pi / 4, so that the reduction would leave the angle as it is
_TABLE_BITS = 1280
_TABLE = TWO_OVER_PI.to_bytes(_TABLE_BITS // 8 + 16, "little")  # the zeros on top serve the smallest exponents


def reduce_angle(x: Value) -> tuple[Value, Value]:
    """The n and r of x = n pi / 2 + r, for x >= 0, with |r| <= pi / 4. Only the low two bits of n are valid."""
    b = builder_of(x)
    if x.lanes > 1 or b.target.is_gpu:
        return _reduce_any(x)
    # A scalar is often part of a recurrence, which waits for each step of the reduction.
    quadrant, r = b.choose(less(x, _UNREDUCED), lambda: (b.constant(to_bits(x).type, 0), x), lambda: _reduce_any(x))
    return quadrant, r


def _reduce_any(x: Value) -> tuple[Value, Value]:
    b, limit = builder_of(x), by_width(x, 2.0**15, 2.0**30)
    n, quadrant = nearest_multiple(x, math.pi / 2)
    r = x
    for part in HALF_PI_PARTS[x.type.bits]:
        r = exact_fma(n, -part, r)
    is_huge = less(limit, x)

    def reduce_lane(lane: Value, carried: Sequence[Value]) -> Sequence[Value]:
        parts = _reduce_huge(at_least(b.extract(x, lane), limit))
        return [b.insert(vector, lane, part) for vector, part in zip(carried, parts, strict=True)]

    def reduce_each_lane() -> Sequence[Value]:
        huge_quadrant, huge_r = b.for_loop(0, x.lanes, 1, (quadrant, r), reduce_lane)
        return select(is_huge, huge_quadrant, quadrant), select(is_huge, huge_r + (x - x), r)  # infinity gives NaN

    quadrant, r = b.choose(b.any_lane(is_huge), reduce_each_lane, lambda: (quadrant, r))
    return quadrant, r


def _reduce_huge(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method for one scalar, in fixed point four times as wide as the float.

    Bits of 2 / pi that would only add multiples of 2 pi overflow out of the product, so a window of them is enough.
    """
    b, precision, wide = builder_of(x), mantissa_bits(x.type), Type("i", 4 * x.type.bits)
    bits = b.cast("zext", to_bits(x), I64)
    mantissa = bits & ((1 << precision) - 1) | (1 << precision)
    exponent = (shift_right(bits, precision) & (2 * exponent_bias(x.type) + 1)) - (exponent_bias(x.type) + precision)
    below_window = (_TABLE_BITS - wide.bits + 2) - exponent
    window = b.load(
        b.offset(b.table(_TABLE), shift_right(below_window + 7, 3)), I8.vector(wide.bits // 8), invariant=True
    )
    phase = b.cast("zext", mantissa << (-below_window & 7), wide) * b.reinterpret(window, wide)

    quadrant = shift_right(phase + (1 << (wide.bits - 3)), wide.bits - 2)
    fraction = shift_right(phase << 2, wide.bits // 2, signed=True)
    angle = fraction * (QUARTER_PI >> (128 - wide.bits // 2))
    return b.cast("trunc", quadrant, x.type.as_integer), _fixed_to_float(angle, x.type)


def _fixed_to_float(fixed: Value, type: Type) -> Value:
    """A signed fraction below 1. Near a multiple of pi / 2 its high bits cancel, so it reads three pieces."""
    b, precision = builder_of(fixed), mantissa_bits(type)
    total = b.constant(type, 0)
    for i in range(3):
        piece = b.cast("trunc", shift_right(fixed, fixed.type.bits - (i + 1) * precision, signed=True), I64)
        piece = piece & ((1 << precision) - 1) if i else piece
        total = fma(b.cast("sitofp", piece, type), 2.0 ** (1 - (i + 1) * precision), total)
    return total
