"""Exact operations on floats that processors have no instruction for."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.backend.emit.math.primitives import (
    NAN,
    copysign,
    exact_fma,
    exponent_bias,
    is_finite,
    less,
    magnitude,
    mantissa_bits,
    select,
)
from hlo_tools.backend.loop_ir.builder import builder_of
from hlo_tools.backend.loop_ir.nodes import Value


def round_away(x: Value) -> Value:
    """To the nearest whole number, ties away from 0. Adding exactly 1/2 would round up the float just below 1/2."""
    return builder_of(x).op("trunc", x + copysign(0.5 - 2.0 ** -(mantissa_bits(x.type) + 2), x))


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, by long division. A step takes a whole mantissa of the quotient, so one is nearly always enough."""
    b, divisor = builder_of(x), magnitude(y)

    def unfinished(carried: Sequence[Value]) -> Value:
        return b.any_lane(b.compare("oge", magnitude(carried[0]), divisor))

    def step(carried: Sequence[Value]) -> Sequence[Value]:
        (rest,), multiple = carried, divisor
        for _ in range(2):  # a multiple of the divisor that keeps the quotient finite
            larger = multiple * 2.0 ** (exponent_bias(x.type) - 1)
            multiple = select(less(larger, magnitude(rest)), larger, multiple)
        reduced = exact_fma(-b.op("trunc", rest / multiple), multiple, rest)
        return [select(less(magnitude(rest), divisor), rest, reduced)]

    (rest,) = b.while_loop([select(is_finite(x) & less(0, divisor), magnitude(x), NAN)], unfinished, step)
    return copysign(select(less(rest, 0), rest + divisor, rest), x)  # a quotient that rounded up took too much
