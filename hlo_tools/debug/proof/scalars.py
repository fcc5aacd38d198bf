"""One array element as z3 terms: a Bool for a pred, and a bit-vector for any other real number, floats included."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import z3

from hlo_tools.interpreter import numbers
from hlo_tools.ir.types import PRED, Array, ElementType, Specials

Term = Any  # z3 has no type annotations


@dataclass(frozen=True, slots=True, eq=False)
class Scalar:
    """Both tuples have one item for a real number, and two for a complex one: the real part, then the imaginary.

    They differ only in which NaN a NaN is. Few operations can see that, so most formulas never mention `patterns`.
    """

    type: ElementType
    terms: tuple[Term, ...]  # any NaN stands for all
    patterns: tuple[Term, ...]  # with a NaN's own sign and payload

    @property
    def term(self) -> Term:
        (term,) = self.terms
        return term

    @property
    def parts(self) -> list[Scalar]:
        return [Scalar(self.type.real, (t,), (p,)) for t, p in zip(self.terms, self.patterns, strict=True)]


def of_term(type: ElementType, term: Term) -> Scalar:
    return Scalar(type, (term,), (term,))


def of_parts(type: ElementType, parts: Sequence[Scalar]) -> Scalar:
    return Scalar(type, tuple(part.term for part in parts), tuple(part.patterns[0] for part in parts))


def constant(type: ElementType, value: Any) -> Scalar:
    """A NumPy value of the type keeps its bits. Any other is converted."""
    array = np.asarray(value)
    with np.errstate(all="ignore"):
        array = numbers.convert(array, type)
    if type is PRED:
        return of_term(PRED, z3.BoolVal(bool(array)))
    if type.is_complex:
        return of_parts(type, [constant(type.real, part) for part in (array.real, array.imag)])
    return of_term(type, numeral(numbers.bits_of(array).item(), type.bits))


def unknown(name: str, type: ElementType, *arguments: Term) -> Scalar:
    """The value of an uninterpreted function, such as an array at an index. Equal names give equal functions."""
    sort = z3.BoolSort() if type is PRED else z3.BitVecSort(type.bits)
    term = z3.Function(name, *(argument.sort() for argument in arguments), sort)(*arguments)
    return of_term(type, term) if type is PRED else from_bits(type, term)


def from_bits(type: ElementType, pattern: Term) -> Scalar:
    if type is PRED:
        return of_term(PRED, pattern != 0)
    if type.is_complex:
        half = type.real.bits
        parts = z3.Extract(half - 1, 0, pattern), z3.Extract(2 * half - 1, half, pattern)
        return Scalar(type, parts, parts)
    return of_term(type, pattern)


def bits(x: Scalar) -> Term:
    """The element as it lies in memory. A pred has 8 bits, and a complex number has its real part in the low half."""
    if x.type is PRED:
        return z3.If(x.term, numeral(1, PRED.bits), numeral(0, PRED.bits))
    return _joined(x.patterns)


def from_index(type: ElementType, index: Term) -> Scalar:
    """An Int or a signed bit-vector, wrapped to an integer type."""
    return of_term(type, z3.Int2BV(index, type.bits) if z3.is_int(index) else resized(index, type.bits, signed=True))


def to_index(x: Scalar) -> Term:
    """An integer's value, as an Int."""
    return z3.BV2Int(x.term, is_signed=x.type.is_signed)


def choose(condition: Term, x: Scalar, y: Scalar) -> Scalar:
    terms = tuple(either(condition, a, b) for a, b in zip(x.terms, y.terms, strict=True))
    if all(a is b for z in (x, y) for a, b in zip(z.terms, z.patterns, strict=True)):
        return Scalar(x.type, terms, terms)
    return Scalar(x.type, terms, tuple(either(condition, a, b) for a, b in zip(x.patterns, y.patterns, strict=True)))


def same(x: Scalar, y: Scalar) -> Term:
    """Our standard of exactness: all NaNs are equal, and -0 is not +0. Complex numbers go part by part."""
    if not x.type.is_inexact:
        return x.term == y.term
    pairs = zip(x.parts, y.parts, strict=True)
    return z3.And([z3.Or(a.term == b.term, z3.And(is_nan(a), is_nan(b))) for a, b in pairs])


def identical(x: Scalar, y: Scalar) -> Term:
    """Equal in every bit, those of a NaN too."""
    return _joined(x.patterns) == _joined(y.patterns)


def key(x: Scalar) -> Term:
    """One term, which is equal for two scalars just where they are the `same`."""
    if not has_nan(x.type.real):
        return x.term
    nan = constant(x.type.real, np.nan).term
    return _joined([z3.If(is_nan(part), nan, part.term) for part in x.parts])


def has_nan(type: ElementType) -> bool:
    return type.format is not None and type.format.specials is not Specials.NONE


def is_nan(x: Scalar) -> Term:
    if x.type.is_complex:
        return z3.Or([is_nan(part) for part in x.parts])
    format = x.type.format
    if format is None or format.specials is Specials.NONE:
        return z3.BoolVal(False)
    width = format.exponent_bits + format.mantissa_bits
    if format.specials is Specials.NAN_NEGATIVE_ZERO:
        return x.term == numeral(1 << width, width + 1)
    magnitude, ones = z3.Extract(width - 1, 0, x.term), (1 << width) - 1
    if format.specials is Specials.NAN_ALL_ONES:
        return magnitude == numeral(ones, width)
    return z3.UGT(magnitude, numeral(ones >> format.mantissa_bits << format.mantissa_bits, width))


def is_finite(x: Scalar) -> Term:
    if x.type.is_complex:
        return z3.And([is_finite(part) for part in x.parts])
    format = x.type.format
    if format is None or format.specials is not Specials.IEEE:
        return z3.Not(is_nan(x))
    return z3.Extract(x.type.bits - 2, format.mantissa_bits, x.term) != numeral(-1, format.exponent_bits)


def value_in(model: z3.ModelRef, x: Scalar) -> Array:
    """The element's value in a model, as an array of rank 0."""
    return array_of(x.type, [model.eval(bits(x), model_completion=True).as_long()]).reshape(())


def array_of(type: ElementType, patterns: Sequence[int]) -> Array:
    """The elements that have these `bits`."""
    if not type.is_complex:
        return numbers.from_bits(np.array(patterns, np.uint64), type)
    half = type.real.bits
    halves = [part for pattern in patterns for part in (pattern & ((1 << half) - 1), pattern >> half)]
    return array_of(type.real, halves).view(type.dtype)


def patterns_of(array: Array) -> list[int]:
    """The `bits` of each element of a vector."""
    type = numbers.element_type(array)
    if not type.is_complex:
        return list(numbers.bits_of(array).tolist())
    pairs = zip(patterns_of(array.real), patterns_of(array.imag), strict=True)
    return [imaginary << type.real.bits | real for real, imaginary in pairs]


@cache
def numeral(value: int, width: int) -> Term:
    return z3.BitVecVal(value, width)


def either(condition: Term, x: Term, y: Term) -> Term:
    return x if x.eq(y) else z3.If(condition, x, y)


def resized(x: Term, width: int, *, signed: bool = False) -> Term:
    """A bit-vector cut or extended."""
    extra = width - x.size()
    if extra < 0:
        return z3.Extract(width - 1, 0, x)
    return (z3.SignExt if signed else z3.ZeroExt)(extra, x) if extra else x


def _joined(parts: Sequence[Term]) -> Term:
    return parts[0] if len(parts) == 1 else z3.Concat(*reversed(parts))
