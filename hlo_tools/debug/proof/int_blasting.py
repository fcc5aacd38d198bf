"""Bit-vector formulas as formulas on unbounded integers, where division by a constant is linear and so is easy.

The translation may have more models than the original: what it cannot express becomes an unknown function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import z3

from hlo_tools.debug.proof.scalars import Term


class _Word(NamedTuple):
    """An Int from `low` to `high` that equals the bit-vector modulo 2^width. It is wrapped only where that matters."""

    value: Term
    low: int
    high: int
    width: int

    def wrapped(self, *, signed: bool = False) -> _Word:
        size = 1 << self.width
        least = -size // 2 if signed else 0
        first, last = ((bound - least) // size for bound in (self.low, self.high))
        value = self.value - first * size if first else self.value
        if first == last:
            return _Word(value, self.low - first * size, self.high - first * size, self.width)
        value = (
            z3.If(value < least + size, value, value - size) if last == first + 1 else (value - least) % size + least
        )
        return _Word(value, least, least + size - 1, self.width)


def _number(value: int, width: int) -> _Word:
    return _Word(z3.IntVal(value), value, value, width)


def _add(*words: _Word) -> _Word:
    values, lows, highs, widths = zip(*words, strict=True)
    return _Word(z3.Sum(*values), sum(lows), sum(highs), widths[0])


def _multiply(*words: _Word) -> _Word:
    product = words[0]
    for word in words[1:]:
        x, y = (z.wrapped(signed=True) if z.low == z.high else z for z in (product, word))  # all ones is -1
        corners = [a * b for a in (x.low, x.high) for b in (y.low, y.high)]
        product = _Word(x.value * y.value, min(corners), max(corners), x.width)
    return product


def _choose(condition: Term, x: _Word, y: _Word) -> _Word:
    return _Word(z3.If(condition, x.value, y.value), min(x.low, y.low), max(x.high, y.high), x.width)


def _concatenate(*words: _Word) -> _Word:
    whole = words[0]
    for word in words[1:]:
        scale, width = 1 << word.width, whole.width + word.width
        whole = _add(_Word(whole.value * scale, whole.low * scale, whole.high * scale, width), word.wrapped())
    return whole


def _extract(x: _Word, high: int, low: int) -> _Word:
    return _Word(x.value / (1 << low) if low else x.value, x.low >> low, x.high >> low, high - low + 1)


def _divide(x: _Word, y: _Word, *, signed: bool, remainder: bool) -> _Word:
    """z3's division of bit-vectors: toward zero, with x % 0 = x, and x / 0 = -1 or, for a negative x, 1."""
    x, y = x.wrapped(signed=signed), y.wrapped(signed=signed)
    size, divisor = (max(-z.low, z.high) for z in (x, y))
    if remainder:
        magnitude = z3.If(y.value == 0, _abs(x), _abs(x) % _abs(y))
        size = size if y.low <= 0 <= y.high else min(size, divisor - 1)
        return _Word(z3.If(x.value < 0, -magnitude, magnitude), -size if x.low < 0 else 0, size, x.width)
    magnitude = z3.If(y.value == 0, -1, _abs(x) / _abs(y))
    value = z3.If((x.value < 0) != (y.value < 0), -magnitude, magnitude)
    if x.low >= 0 and y.low > 0:
        return _Word(value, x.low // y.high, x.high // y.low, x.width)
    size = size // y.low if y.low > 0 else max(size, 1)
    return _Word(value, -size, size, x.width)


def _abs(x: _Word) -> Term:
    return x.value if x.low >= 0 else z3.If(x.value < 0, -x.value, x.value)


def _division(signed: bool, remainder: bool) -> Callable[[_Word, _Word], _Word]:
    return lambda x, y: _divide(x, y, signed=signed, remainder=remainder)


_DIVISIONS = {
    **dict.fromkeys((z3.Z3_OP_BUDIV, z3.Z3_OP_BUDIV_I), _division(signed=False, remainder=False)),
    **dict.fromkeys((z3.Z3_OP_BUREM, z3.Z3_OP_BUREM_I), _division(signed=False, remainder=True)),
    **dict.fromkeys((z3.Z3_OP_BSDIV, z3.Z3_OP_BSDIV_I), _division(signed=True, remainder=False)),
    **dict.fromkeys((z3.Z3_OP_BSREM, z3.Z3_OP_BSREM_I), _division(signed=True, remainder=True)),
}
# Only what z3's simplifier leaves: it rewrites subtraction, extension, most comparisons and most constant shifts.
_TRANSLATIONS: dict[int, Callable[..., _Word | Term]] = {
    **_DIVISIONS,
    z3.Z3_OP_BADD: _add,
    z3.Z3_OP_BMUL: _multiply,
    z3.Z3_OP_BNOT: lambda x: _Word(-1 - x.value, -1 - x.high, -1 - x.low, x.width),
    z3.Z3_OP_CONCAT: _concatenate,
    z3.Z3_OP_ITE: _choose,
    z3.Z3_OP_EQ: lambda x, y: x.wrapped().value == y.wrapped().value,
    z3.Z3_OP_ULEQ: lambda x, y: x.wrapped().value <= y.wrapped().value,
    z3.Z3_OP_SLEQ: lambda x, y: x.wrapped(signed=True).value <= y.wrapped(signed=True).value,
    z3.Z3_OP_BV2INT: lambda x: x.wrapped().value,
}


def has_hard_arithmetic(term: Term) -> bool:
    """Whether its top operation is one that bit-blasting is slow at. z3 writes -x as a product too."""
    kind = term.decl().kind()
    if kind == z3.Z3_OP_BMUL:
        return not (term.num_args() == 2 and z3.is_bv_value(term.arg(0)) and term.arg(0).as_signed_long() == -1)
    return kind in _DIVISIONS or kind in (z3.Z3_OP_BV2INT, z3.Z3_OP_INT2BV)


class IntBlasting:
    """`terms` are all the subterms of the `formula`, operands first. It has no quantifier."""

    def __init__(self, formula: Term, terms: Sequence[Term]) -> None:
        self.formulas: list[Term] = []
        self._images: dict[int, _Word | Term] = {}
        self._unknowns: list[Term] = []
        for term in terms:
            self._images[term.get_id()] = self._translate(term, [self._images[x.get_id()] for x in term.children()])
        self.formulas.append(self._images[formula.get_id()])

    def values_in(self, model: z3.ModelRef) -> list[Term]:
        """Equations that give the original's unknowns the values that they have in a model of the translation."""
        values = (model.eval(_plain(self._images[x.get_id()]), model_completion=True) for x in self._unknowns)
        return [
            x == (value.as_long() if z3.is_bv(x) else value) for x, value in zip(self._unknowns, values, strict=True)
        ]

    def _translate(self, term: Term, operands: list[_Word | Term]) -> _Word | Term:
        declaration = term.decl()
        kind, has_words = declaration.kind(), any(isinstance(x, _Word) for x in operands)
        if kind == z3.Z3_OP_UNINTERPRETED:
            self._unknowns.append(term)
        if kind == z3.Z3_OP_BNUM:
            return _number(term.as_long(), term.size())
        if kind == z3.Z3_OP_EXTRACT:
            return _extract(operands[0], *term.params())
        if kind == z3.Z3_OP_BASHR and z3.is_bv_value(term.arg(1)):
            shift = min(term.arg(1).as_long(), term.size())
            return _extract(operands[0].wrapped(signed=True), shift + term.size() - 1, shift)
        if kind == z3.Z3_OP_INT2BV:
            return _Word(_plain(operands[0]) % (1 << term.size()), 0, (1 << term.size()) - 1, term.size())
        if has_words and kind in _TRANSLATIONS:
            return _TRANSLATIONS[kind](*operands)
        if not has_words and not z3.is_bv(term):
            return z3.substitute(term, *zip(term.children(), operands, strict=True))
        return self._unknown(term, list(map(_plain, operands)))

    def _unknown(self, term: Term, operands: list[Term]) -> _Word | Term:
        sort = z3.IntSort() if z3.is_bv(term) else term.sort()
        value = z3.Function(f"int#{term.decl().get_id()}", *(x.sort() for x in operands), sort)(*operands)
        if not z3.is_bv(term):
            return value
        self.formulas.append(z3.And(value >= 0, value < 1 << term.size()))
        return _Word(value, 0, (1 << term.size()) - 1, term.size())


def _plain(x: _Word | Term) -> Term:
    return x.wrapped().value if isinstance(x, _Word) else x
