"""The math functions. They have no definition, only lemmas: special values, domains, ranges, signs and parity."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import inf

import z3
from z3 import And, Implies, Not, Or

from hlo_tools.debug.proof import floats
from hlo_tools.debug.proof.functions import Function
from hlo_tools.debug.proof.ieee import Float, float_function
from hlo_tools.debug.proof.scalars import Scalar, Term, bits, constant, from_bits, identical, key, resized
from hlo_tools.ir import ops
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import ElementType

_Interval = tuple[float, float]  # closed, and in the total order, in which -0 < +0

_ZERO, _MINUS_ZERO, _ONE = (0.0, 0.0), (-0.0, -0.0), (1.0, 1.0)
_INF, _MINUS_INF = (inf, inf), (-inf, -inf)
_ZEROS, _POSITIVE, _NEGATIVE, _UNIT = (-0.0, 0.0), (0.0, inf), (-inf, -0.0), (0.0, 1.0)
_HUGE, _MINUS_HUGE = (2048.0, inf), (-inf, -2048.0)  # an exponential overflows or underflows there in every type
_EXPONENTIAL = [(_NEGATIVE, _UNIT), (_POSITIVE, (1.0, inf)), (_ZEROS, _ONE), (_HUGE, _INF), (_MINUS_HUGE, _ZERO)]
_LOGARITHM = [((-0.0, 1.0), (-inf, 0.0)), ((1.0, inf), _POSITIVE), (_ZEROS, _MINUS_INF), (_ONE, _ZERO), (_INF, _INF)]
_KEEPS_ZEROS = [(_ZERO, _ZERO), (_MINUS_ZERO, _MINUS_ZERO)]
_UNBOUNDED = [(_POSITIVE, _POSITIVE), (_ZERO, _ZERO), (_INF, _INF)]
_SIGMOID = [(_POSITIVE, _UNIT), (_ZERO, _ZERO), (_HUGE, _ONE)]

# Pairs of an interval of operands and one that holds their results. Any other operand gives NaN.
# Of an odd or even function, only the positive half is listed.
_Table = dict[type[Op], list[tuple[_Interval, _Interval]]]
_ODD: _Table = {
    ops.Asin: [(_UNIT, (0.0, 2.0)), (_ZERO, _ZERO)],
    ops.Asinh: _UNBOUNDED,
    ops.Atanh: [(_UNIT, _POSITIVE), (_ZERO, _ZERO), (_ONE, _INF)],
    ops.Cbrt: [*_UNBOUNDED, (_ONE, _ONE)],
    ops.Erf: _SIGMOID,
    ops.Sine: [(_POSITIVE, (-1.0, 1.0)), ((0.0, 3.0), _UNIT), (_ZERO, _ZERO)],
    ops.Sinh: [*_UNBOUNDED, (_HUGE, _INF)],
    ops.Tan: [(_POSITIVE, (-inf, inf)), ((0.0, 1.5), _POSITIVE), (_ZERO, _ZERO)],
    ops.Tanh: _SIGMOID,
}
_EVEN: _Table = {
    ops.Cosh: [(_POSITIVE, (1.0, inf)), (_ZERO, _ONE), (_HUGE, _INF)],
    ops.Cosine: [(_POSITIVE, (-1.0, 1.0)), ((0.0, 1.5), _UNIT), (_ZERO, _ONE)],
}
_WITHOUT_PARITY: _Table = {
    ops.Acos: [((-1.0, 1.0), (0.0, 4.0)), (_ONE, _ZERO)],
    ops.Acosh: [((1.0, inf), _POSITIVE), (_ONE, _ZERO), (_INF, _INF)],
    ops.Exp2: _EXPONENTIAL,
    ops.Exponential: _EXPONENTIAL,
    ops.ExponentialMinusOne: [
        *((_NEGATIVE, (-1.0, -0.0)), (_POSITIVE, _POSITIVE), (_HUGE, _INF), (_MINUS_HUGE, (-1.0, -1.0))),
        *_KEEPS_ZEROS,
    ],
    ops.Log: _LOGARITHM,
    ops.Log2: _LOGARITHM,
    ops.LogPlusOne: [((-1.0, -0.0), _NEGATIVE), ((-1.0, -1.0), _MINUS_INF), *_UNBOUNDED, *_KEEPS_ZEROS],
    ops.Logistic: [(_NEGATIVE, (0.0, 0.5)), (_POSITIVE, (0.5, 1.0)), (_ZEROS, (0.5, 0.5)), (_HUGE, _ONE)],
    ops.Rsqrt: [(_UNIT, (1.0, inf)), ((1.0, inf), _UNIT), (_ZERO, _INF), (_MINUS_ZERO, _MINUS_INF), (_INF, _ZERO)],
}
_PERIODIC = (ops.Sine, ops.Cosine, ops.Tan)  # an infinity gives NaN


def _unary_lemmas(cls: type[Op], r: Float, x: Float) -> Iterator[Term]:
    pieces = (_ODD | _EVEN | _WITHOUT_PARITY)[cls]
    operand = x if cls in _WITHOUT_PARITY else abs(x)
    result = r.signed(r.sign ^ x.sign) if cls in _ODD else r
    is_valid = x.is_finite if cls in _PERIODIC else Or([operand.within(*operands) for operands, _ in pieces])
    yield r.is_nan == Not(is_valid)
    for operands, results in pieces:
        yield Implies(And(is_valid, operand.within(*operands)), result.within(*results))


def _unary(cls: type[Op]) -> Callable[[Float], Float]:
    """Parity is built into the term, so that tanh(-x) is -tanh(x) without a lemma."""
    function = float_function(cls(), 1, partial(_unary_lemmas, cls))

    def odd(x: Float) -> Float:
        r = function(abs(x))
        return r.signed(r.sign ^ x.sign)

    return odd if cls in _ODD else (lambda x: function(abs(x))) if cls in _EVEN else function


def _power_lemmas(r: Float, x: Float, y: Float) -> Iterator[Term]:
    is_whole = floats.floor(y).bits == y.bits
    is_odd = And(is_whole, Not(abs(y) >= 2.0 ** (y.format.mantissa_bits + 1)), _last_whole_bit(y))
    is_one = Or(y.is_zero, x.same(1.0), And(x.same(-1.0), y.is_infinite))
    has_no_root = And(x.is_negative, x.is_finite, Not(x.is_zero), Not(is_whole))
    yield Implies(is_one, r.same(1.0))
    yield r.is_nan == And(Not(is_one), Or(x.is_nan, y.is_nan, has_no_root))
    is_number = And(Not(is_one), Not(r.is_nan))
    grows = (abs(x) >= 1.0) != y.is_negative
    yield Implies(is_number, r.is_negative == And(x.is_negative, is_odd))
    yield Implies(is_number, z3.If(Or(grows, x.same(-1.0)), abs(r) >= 1.0, abs(r) <= 1.0))
    yield Implies(And(is_number, Or(x.is_zero, x.is_infinite, y.is_infinite)), z3.If(grows, r.is_infinite, r.is_zero))
    yield Implies(y.same(1.0), r.same(x))
    if z3.is_bv_value(y.bits):  # the interpreter rounds these correctly
        if y.bits.eq(y.like(2.0).bits):
            yield r.same(floats.multiply(x, x))
        if y.bits.eq(y.like(-1.0).bits):
            yield r.same(floats.divide(x.like(1.0), x))
        if y.bits.eq(y.like(0.5).bits):
            yield r.same(abs(floats.sqrt(x)).unless(x.is_infinite, inf))


def _last_whole_bit(x: Float) -> Term:
    """Whether the bit of weight 1 is set, in a number that has one."""
    width = x.significand.size()
    place = resized(x.format.bias + x.format.mantissa_bits - x.exponent, width)
    return z3.Extract(0, 0, z3.LShR(x.significand, place)) == 1


def _angle_lemmas(r: Float, y: Float, x: Float) -> Iterator[Term]:
    is_number = Not(Or(x.is_nan, y.is_nan))
    on_axis = Or(y.is_zero, And(y.is_finite, x.is_infinite))
    yield r.is_nan == Not(is_number)
    yield Implies(is_number, And(r.sign == y.sign, abs(r) <= math.pi))
    yield Implies(And(is_number, on_axis), abs(r).same(x.like(0.0).unless(x.is_negative, math.pi)))
    yield Implies(And(is_number, x.is_zero, Not(y.is_zero)), abs(r).same(math.pi / 2))
    yield Implies(is_number, z3.If(x.is_negative, abs(r) >= 1.5, abs(r) <= 2.0))


_angle = float_function(ops.Atan2(), 2, _angle_lemmas)

REAL: dict[type[Op], Callable[..., Float]] = {
    **{cls: _unary(cls) for cls in _ODD | _EVEN | _WITHOUT_PARITY},
    ops.Atan2: lambda y, x: _angle(abs(y), x).signed(y.sign),
    ops.Power: float_function(ops.Power(), 2, _power_lemmas),
}


def opaque(op: Op, type: ElementType, *operands: Scalar) -> Scalar:
    """A complex function, of which little or nothing is known. It gets the bits of NaNs, since some read the sign."""
    return from_bits(type, _opaque_function(op, type, *(x.type for x in operands))(*map(bits, operands)))


@cache
def _opaque_function(op: Op, type: ElementType, *operand_types: ElementType) -> Function:
    def lemmas(*terms: Term) -> Iterator[Term]:
        r, *operands = map(from_bits, (type, *operand_types), terms)
        if isinstance(op, ops.Power):
            x, y = operands
            yield Implies(Or(_equals(y, 0), _equals(x, 1)), identical(r, constant(type, 1)))
        elif isinstance(op, ops.Abs):
            yield Not(Float(type, key(r)).is_negative)

    return Function(op, type, operand_types, lemmas)


def _equals(z: Scalar, value: float) -> Term:
    real, imaginary = (Float(z.type.real, term) for term in z.terms)
    return And(real.same(value) if value else real.is_zero, imaginary.is_zero)
