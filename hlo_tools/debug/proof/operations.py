"""The elementwise operations on Scalars: one table for each kind of element type, keyed by op class."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import z3

from hlo_tools.debug.proof import floats, integers, transcendentals
from hlo_tools.debug.proof.conversions import convert, is_tiny, open_nan, round_result, stochastic_convert
from hlo_tools.debug.proof.functions import tabulated
from hlo_tools.debug.proof.ieee import Float, total_order_key
from hlo_tools.debug.proof.scalars import (
    Scalar,
    Term,
    bits,
    choose,
    constant,
    from_bits,
    has_nan,
    is_finite,
    is_nan,
    numeral,
    of_parts,
    of_term,
)
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.types import F32, F64, PRED, ElementType, Kind, Specials


def apply(op: Op, type: ElementType, operands: Sequence[Scalar]) -> Scalar:
    """The element of `type` that the op gives. Implicit mixed precision must have been made explicit."""
    if rule := _FOR_ANY_TYPE.get(op.__class__):
        return rule(op, type, *operands)
    if rule := _BY_KIND[operands[0].type.kind].get(op.__class__):
        return rule(op, type, *operands)
    raise UnsupportedError(f"{op.opcode} has no meaning for {operands[0].type}")


def encodes(op: Op) -> bool:
    """Whether `apply` takes the op. It takes a bitcast-convert only between types of one width."""
    return any(type(op) in table for table in (_FOR_ANY_TYPE, *_BY_KIND.values()))


def sees_nan_bits(op: Op, type: ElementType, operand: ElementType | None = None) -> bool:
    """Whether operands that are the `same`, but not `identical`, can give results of `type` that are not the same."""
    if isinstance(op, ops.Compare):
        return op.type is Ordering.TOTALORDER
    if isinstance(op, ops.Convert):
        return type.is_float and not has_nan(type)
    is_complex = (operand or type).is_complex
    return isinstance(op, ops.Bitcast | ops.BitcastConvert) or (is_complex and op.__class__ in _OPAQUE_IF_COMPLEX)


def _made(name: str, type: ElementType, term: Term, operands: Sequence[Scalar]) -> Scalar:
    """The result of float arithmetic, which leaves the sign and payload of a NaN open."""
    if not has_nan(type):
        return of_term(type, term)
    nan = open_nan(name, type, *map(bits, operands))
    return Scalar(type, (term,), (z3.If(is_nan(of_term(type, term)), nan, term),))


def _arithmetic(formula: Callable[..., Float], op: Op, type: ElementType, *operands: Scalar) -> Scalar:
    terms = [x.term for x in operands]
    term = _tiny_result(formula, op, type, terms) if is_tiny(type) else formula(*(Float(type, x) for x in terms)).bits
    return _made(op.opcode, type, term, operands)


def _tiny_result(formula: Callable[..., Float], op: Op, type: ElementType, terms: Sequence[Term]) -> Term:
    """A table if one value varies. Otherwise they are widened, to a type in which a second rounding does no harm."""
    constants = tuple(x.as_long() if z3.is_bv_value(x) else None for x in terms)
    variables = [x for x in terms if not z3.is_bv_value(x)]
    if variables and all(x.eq(variables[0]) for x in variables):
        return tabulated(op.__class__(), type, type, constants)(variables[0])
    wide = F64 if op.traits & Trait.TRANSCENDENTAL or isinstance(op, ops.Fma) else F32
    return round_result(formula(*(Float(wide, convert(of_term(type, x), wide).term) for x in terms)), type)


def _on_bits(formula: Callable[[Op, Float], Float], op: Op, type: ElementType, x: Scalar) -> Scalar:
    """An operation that defines the bits of a NaN too."""
    if is_tiny(type):
        return of_term(type, tabulated(op, type, type, keeps_nan_bits=True)(bits(x)))
    return Scalar(type, (formula(op, Float(type, x.term)).bits,), (formula(op, Float(type, bits(x))).bits,))


def _reduce_precision(op: Op, x: Float) -> Float:
    assert isinstance(op, ops.ReducePrecision)
    return floats.reduce_precision(x, op.exponent_bits, op.mantissa_bits)


def _clamp(op: Op, type: ElementType, low: Scalar, x: Scalar, high: Scalar) -> Scalar:
    return apply(ops.Minimum(), type, [apply(ops.Maximum(), type, [x, low]), high])


def _bitcast_convert(op: Op, type: ElementType, x: Scalar) -> Scalar:
    if x.type.bits != type.bits:
        raise UnsupportedError(f"a bitcast-convert from {x.type} to {type} is not elementwise")
    return x if x.type is type else from_bits(type, bits(x))


def _compare(op: ops.Compare, type: ElementType, x: Scalar, y: Scalar) -> Scalar:
    if x.type.is_complex:
        real, imaginary = (_compare(op, PRED, a, b) for a, b in zip(x.parts, y.parts, strict=True))
        return choose(_compare(ops.Compare(Direction.EQ), PRED, x.parts[0], y.parts[0]).term, imaginary, real)
    if op.direction in (Direction.GT, Direction.GE):
        x, y = y, x
    a, b = _order_key(x, op.type), _order_key(y, op.type)
    less = operator.lt if x.type.is_signed or x.type.is_float else z3.ULT
    if op.direction in (Direction.EQ, Direction.NE):
        holds = a == b
    else:
        holds = less(a, b) if op.direction in (Direction.LT, Direction.GT) else z3.Not(less(b, a))
    if x.type.is_float and op.type in (None, Ordering.FLOAT):
        holds = z3.And(holds, z3.Not(is_nan(x)), z3.Not(is_nan(y)))
    return of_term(PRED, z3.Not(holds) if op.direction is Direction.NE else holds)


def _order_key(x: Scalar, ordering: Ordering | None) -> Term:
    """An integer in the order of the elements. That of a float is signed."""
    format = x.type.format
    if format is None:
        return bits(x)
    if ordering is not Ordering.TOTALORDER:
        wide = convert(x, F32) if is_tiny(x.type) else x
        value = Float(wide.type, wide.term)
        value = value.unless(value.is_zero, 0.0)
        return (value.unless(value.is_nan, math.nan) if ordering is Ordering.WEAKORDER else value).order
    if not format.signed:
        return z3.ZeroExt(1, bits(x))
    order = total_order_key(bits(x))
    if format.specials is Specials.NAN_NEGATIVE_ZERO:  # the one NaN comes first
        return z3.If(is_nan(x), numeral(1 << x.type.bits, x.type.bits + 1), z3.SignExt(1, order))
    return order


def _by_parts(op: Op, type: ElementType, *operands: Scalar) -> Scalar:
    return of_parts(type, [apply(op, type.real, parts) for parts in zip(*(x.parts for x in operands), strict=True)])


def _multiply_complex(op: Op, type: ElementType, x: Scalar, y: Scalar) -> Scalar:
    ac, ad, bc, bd = (apply(op, type.real, [left, right]) for left in x.parts for right in y.parts)
    return of_parts(type, [apply(ops.Subtract(), type.real, [ac, bd]), apply(ops.Add(), type.real, [ad, bc])])


def _complex_extreme(direction: Direction, op: Op, type: ElementType, x: Scalar, y: Scalar) -> Scalar:
    """An operand with a NaN in either part wins, and the first wins a tie."""
    wins = _compare(ops.Compare(direction), PRED, x, y).term
    return choose(z3.Or(is_nan(x), z3.And(z3.Not(is_nan(y)), wins)), x, y)


def _complex_abs(op: Op, type: ElementType, z: Scalar) -> Scalar:
    sizes = of_parts(z.type, [apply(op, type, [part]) for part in z.parts])
    return _made(op.opcode, type, transcendentals.opaque(op, type, sizes).term, [z])


def _opaque(op: Op, type: ElementType, *operands: Scalar) -> Scalar:
    terms = transcendentals.opaque(op.__class__(), type, *operands).terms
    return of_parts(type, [_made(f"{op.opcode}.{i}", type.real, term, operands) for i, term in enumerate(terms)])


def _logical(formula: Callable[..., Term], op: Op, type: ElementType, *operands: Scalar) -> Scalar:
    return of_term(PRED, formula(*(x.term for x in operands)))


def _integral(formula: Callable[..., Term], op: Op, type: ElementType, *operands: Scalar) -> Scalar:
    return of_term(type, formula(type, *(x.term for x in operands)))


_Table = dict[type[Op], Callable[..., Scalar]]

_FOR_ANY_TYPE: _Table = {
    ops.BitcastConvert: _bitcast_convert,
    ops.Clamp: _clamp,
    ops.Compare: _compare,
    ops.Convert: lambda op, type, x: convert(x, type),
    ops.Copy: lambda op, type, x: x,
    ops.Select: lambda op, type, predicate, x, y: choose(predicate.term, x, y),
}
_LOGIC: dict[type[Op], Callable[..., Term]] = {
    **dict.fromkeys((ops.Add, ops.Maximum, ops.Or), z3.Or),
    **dict.fromkeys((ops.Multiply, ops.Minimum, ops.And), z3.And),
    ops.Not: z3.Not,
    ops.Xor: z3.Xor,
}
_ARITHMETIC: dict[type[Op], Callable[..., Float]] = {
    ops.Add: floats.add,
    ops.Ceil: floats.ceil,
    ops.Divide: floats.divide,
    ops.Floor: floats.floor,
    ops.Fma: floats.fma,
    ops.Maximum: floats.maximum,
    ops.Minimum: floats.minimum,
    ops.Multiply: floats.multiply,
    ops.Remainder: floats.remainder,
    ops.RoundNearestAfz: floats.round_away_from_zero,
    ops.RoundNearestEven: floats.round_to_even,
    ops.Sign: floats.sign,
    ops.Sqrt: floats.sqrt,
    ops.Subtract: floats.subtract,
    **transcendentals.REAL,
}
_FLOAT: _Table = {
    **{cls: partial(_arithmetic, formula) for cls, formula in _ARITHMETIC.items()},
    ops.Abs: partial(_on_bits, lambda op, x: abs(x)),
    ops.Complex: lambda op, type, *parts: of_parts(type, parts),
    ops.Imag: lambda op, type, x: constant(type, 0),
    ops.IsFinite: lambda op, type, x: of_term(PRED, is_finite(x)),
    ops.Negate: partial(_on_bits, lambda op, x: -x),
    ops.Real: lambda op, type, x: x,
    ops.ReducePrecision: partial(_on_bits, _reduce_precision),
    ops.StochasticConvert: lambda op, type, x, random: stochastic_convert(x, random, type),
}
_OPAQUE_IF_COMPLEX: set[type[Op]] = {ops.Abs, ops.Divide, ops.Sign, ops.Sqrt, *transcendentals.REAL}
_COMPLEX: _Table = {
    **dict.fromkeys(_OPAQUE_IF_COMPLEX, _opaque),
    **dict.fromkeys((ops.Add, ops.Negate, ops.Subtract), _by_parts),
    ops.Abs: _complex_abs,
    ops.Imag: lambda op, type, z: z.parts[1],
    ops.Maximum: partial(_complex_extreme, Direction.GE),
    ops.Minimum: partial(_complex_extreme, Direction.LE),
    ops.Multiply: _multiply_complex,
    ops.Real: lambda op, type, z: z.parts[0],
}
_INTEGER: _Table = {cls: partial(_integral, formula) for cls, formula in integers.OPERATIONS.items()}
_BY_KIND: dict[Kind, _Table] = {
    Kind.PRED: {cls: partial(_logical, formula) for cls, formula in _LOGIC.items()},
    Kind.SIGNED: _INTEGER,
    Kind.UNSIGNED: _INTEGER,
    Kind.FLOAT: _FLOAT,
    Kind.COMPLEX: _COMPLEX,
}
