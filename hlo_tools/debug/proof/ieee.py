"""The fields of an f16, bf16, f32 or f64, and all that needs no arithmetic: classes, signs and order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, cached_property

import z3

from hlo_tools.debug.proof.functions import Function
from hlo_tools.debug.proof.scalars import Term, constant, numeral, resized
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import ElementType


class Float:
    """Its comparisons give terms. They are in the total order, in which -0 < +0, and take numbers too."""

    def __init__(self, type: ElementType, bits: Term) -> None:
        assert type.format is not None
        self.type, self.format, self.bits = type, type.format, bits

    @staticmethod
    @cache
    def _number(type: ElementType, value: str) -> Float:
        return Float(type, constant(type, float(value)).term)

    def like(self, value: Float | float) -> Float:
        return value if isinstance(value, Float) else Float._number(self.type, repr(value))  # as keys, 0.0 == -0.0

    @cached_property
    def _fields(self) -> list[Term]:
        """Seeing through `signed` makes (-x) * y the very same term as -(x * y)."""
        if z3.is_app_of(self.bits, z3.Z3_OP_CONCAT) and self.bits.num_args() == 2 and self.bits.arg(0).size() == 1:
            return list(self.bits.children())
        top = self.type.bits - 1
        if z3.is_bv_value(self.bits):
            return [numeral(self.bits.as_long() >> top, 1), numeral(self.bits.as_long(), top)]
        return [z3.Extract(top, top, self.bits), z3.Extract(top - 1, 0, self.bits)]

    @property
    def sign(self) -> Term:
        return self._fields[0]

    @property
    def magnitude(self) -> Term:
        return self._fields[1]

    def signed(self, sign: Term, magnitude: Term | None = None) -> Float:
        return Float(self.type, z3.Concat(sign, self.magnitude if magnitude is None else magnitude))

    @cached_property
    def exponent(self) -> Term:
        """Biased. That of a subnormal is 1, as its value needs."""
        return z3.If(self._is_subnormal, numeral(1, self.format.exponent_bits), self._exponent_field)

    @cached_property
    def significand(self) -> Term:
        """With its hidden bit."""
        hidden = z3.If(self._is_subnormal, numeral(0, 1), numeral(1, 1))
        return z3.Concat(hidden, resized(self.bits, self.format.mantissa_bits))

    @cached_property
    def _exponent_field(self) -> Term:
        return z3.Extract(self.type.bits - 2, self.format.mantissa_bits, self.bits)

    @cached_property
    def _is_subnormal(self) -> Term:
        return self._exponent_field == 0

    @cached_property
    def is_negative(self) -> Term:
        return self.sign == numeral(1, 1)

    @cached_property
    def is_nan(self) -> Term:
        return z3.UGT(self.magnitude, self.like(float("inf")).magnitude)

    @cached_property
    def is_infinite(self) -> Term:
        return self.magnitude == self.like(float("inf")).magnitude

    @cached_property
    def is_finite(self) -> Term:
        return z3.ULT(self.magnitude, self.like(float("inf")).magnitude)

    @cached_property
    def is_zero(self) -> Term:
        return self.magnitude == self.like(0.0).magnitude

    @cached_property
    def order(self) -> Term:
        """A signed integer in the total order."""
        return total_order_key(self.bits)

    def __neg__(self) -> Float:
        return self.signed(~self.sign)

    def __abs__(self) -> Float:
        return self.signed(numeral(0, 1))

    def __le__(self, other: Float | float) -> Term:
        return self.order <= self.like(other).order

    def __ge__(self, other: Float | float) -> Term:
        return self.like(other).order <= self.order

    def within(self, low: Float | float, high: Float | float) -> Term:
        return z3.And(self >= low, self <= high)

    def same(self, other: Float | float) -> Term:
        other = self.like(other)
        return z3.Or(self.bits == other.bits, z3.And(self.is_nan, other.is_nan))

    def unless(self, condition: Term, other: Float | float) -> Float:
        return Float(self.type, z3.If(condition, self.like(other).bits, self.bits))

    @property
    def fp(self) -> Term:
        """In z3's theory of floats."""
        return z3.fpBVToFP(self.bits, fp_sort(self.type))


def total_order_key(bits: Term) -> Term:
    """A signed integer in the order of sign-magnitude patterns."""
    width = bits.size()
    return z3.If(bits < numeral(0, width), bits ^ numeral((1 << (width - 1)) - 1, width), bits)


def fp_sort(type: ElementType) -> z3.FPSortRef:
    assert type.format is not None
    return z3.FPSort(type.format.exponent_bits, type.format.mantissa_bits + 1)


def from_fp(type: ElementType, value: Term) -> Float:
    return Float(type, z3.If(z3.fpIsNaN(value), constant(type, float("nan")).term, z3.fpToIEEEBV(value)))


def float_function(
    op: Op, arity: int, lemmas: Callable[..., Iterable[Term]], definition: Callable[..., Float] | None = None
) -> Callable[..., Float]:
    """A Function for each float type. It, its lemmas and its definition all work on Floats."""

    @cache
    def function(type: ElementType) -> Function:
        def floats(terms: Iterable[Term]) -> list[Float]:
            return [Float(type, term) for term in terms]

        exact = None if definition is None else lambda *terms: definition(*floats(terms)).bits
        return Function(op, type, [type] * arity, lambda *terms: lemmas(*floats(terms)), exact)

    return lambda *operands: Float(operands[0].type, function(operands[0].type)(*(x.bits for x in operands)))
