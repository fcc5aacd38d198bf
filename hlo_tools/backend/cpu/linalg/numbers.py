"""Real or complex numbers in vector lanes, so that one text of an algorithm serves both."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from hlo_tools.backend.loop_ir.builder import builder_of
from hlo_tools.backend.loop_ir.nodes import Value


class Number:
    """One part if it is real, and two if it is complex."""

    __slots__ = ("b", "parts")

    def __init__(self, *parts: Value) -> None:
        self.parts, self.b = parts, builder_of(*parts)

    @property
    def real(self) -> Value:
        return self.parts[0]

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2

    def like(self, real: Value | float) -> Number:
        """A real value, with as many parts as this."""
        real = real if isinstance(real, Value) else self.b.constant(self.real.type, real)
        return Number(real, *(self.b.constant(real.type, 0) for _ in self.parts[1:]))

    def conjugate(self) -> Number:
        return Number(self.real, *(-x for x in self.parts[1:]))

    def __neg__(self) -> Number:
        return Number(*(-x for x in self.parts))

    def __add__(self, other: Number) -> Number:
        return Number(*(x + y for x, y in zip(self.parts, other.parts, strict=True)))

    def __sub__(self, other: Number) -> Number:
        return Number(*(x - y for x, y in zip(self.parts, other.parts, strict=True)))

    def __mul__(self, other: Number | Value | float) -> Number:
        if not isinstance(other, Number):
            return Number(*(x * other for x in self.parts))
        if not self.is_complex:
            return self * other.real
        (p, q), (r, s) = self.parts, other.parts
        return Number(p * r - q * s, p * s + q * r)

    def plus_product(self, x: Number, y: Number) -> Number:
        fma = self.b.fma
        if not self.is_complex:
            return Number(fma(x.real, y.real, self.real))
        (p, q), (r, s) = x.parts, y.parts
        return Number(fma(-q, s, fma(p, r, self.real)), fma(q, r, fma(p, s, self.parts[1])))

    def plus_square(self, total: Value) -> Value:
        """`total` plus the square of the modulus."""
        return reduce(lambda so_far, x: self.b.fma(x, x, so_far), self.parts, total)

    def square(self) -> Value:
        """Of the modulus."""
        return reduce(Value.__add__, (x * x for x in self.parts))

    def magnitude(self) -> Value:
        """|re| + |im|, by which BLAS picks a pivot."""
        return reduce(Value.__add__, (self.b.op("abs", x) for x in self.parts))

    def is_zero(self) -> Value:
        return reduce(Value.__and__, (self.b.compare("oeq", x, 0) for x in self.parts))

    def reciprocal(self) -> Number:
        if not self.is_complex:
            return Number(1 / self.real)
        factor = Scale.of(greatest_bits(self.parts)).factor
        scaled = self * factor
        return scaled.conjugate() * (1 / scaled.square()) * factor


def select(condition: Value, x: Number, y: Number) -> Number:
    return Number(*(x.b.select(condition, *parts) for parts in zip(x.parts, y.parts, strict=True)))


def limits(x: Value) -> np.finfo[Any]:
    """Those of the float that is as wide as `x`."""
    return np.finfo(np.float32 if x.type.bits == 32 else np.float64)


def greatest_bits(floats: Iterable[Value], *others: Value) -> Value:
    """The bits of the greatest absolute value, in which NaN wins. `others` are earlier results."""
    bits = [builder_of(x).reinterpret(x, x.type.as_integer) & (1 << x.type.bits - 1) - 1 for x in floats]
    return reduce(lambda x, y: builder_of(x).op("smax", x, y), [*others, *bits])


class Scale(NamedTuple):
    """The power of two that brings some value near 1, so that squares neither overflow nor underflow."""

    factor: Value
    inverse: Value
    is_finite: Value  # whether that value is
    is_nan: Value

    @staticmethod
    def of(bits: Value) -> Scale:
        b, unit, type = builder_of(bits), 1 << limits(bits).nmant, bits.type._replace(kind="f")
        infinity = (2 * limits(bits).maxexp - 1) * unit
        exponent = b.op("smin", b.op("smax", bits, unit), infinity - 2 * unit) & infinity
        factor = b.reinterpret(infinity - unit - exponent, type)
        return Scale(
            factor, b.reinterpret(exponent, type), b.compare("slt", bits, infinity), b.compare("sgt", bits, infinity)
        )
