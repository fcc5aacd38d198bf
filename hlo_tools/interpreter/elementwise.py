"""Arithmetic, logic and comparison. Operands may be scalars, so every rule broadcasts."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from hlo_tools.interpreter.numbers import (
    bits_of,
    convert,
    element_type,
    from_bits,
    is_narrow,
    make_complex,
    total_order_key,
    widen,
    widest,
)
from hlo_tools.interpreter.rules import PreparedRule, evaluates, prepares
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import Array, ElementType, Kind, Specials

_Formula = TypeVar("_Formula", bound=Callable[..., Any])
_REAL = Kind.ANY & ~Kind.COMPLEX


def calculates(
    cls: type[Op], kinds: Kind = Kind.ANY, *, in_f64: bool = False, library: str = ""
) -> Callable[[_Formula], _Formula]:
    """Register a formula on NumPy's own types. Operands are widened for it, and its value is rounded or wrapped.

    A `library` that the formula imports is loaded when it is prepared, so that no run pays for that.
    """

    def register(formula: _Formula) -> _Formula:
        @prepares(cls, kinds=kinds)
        def prepare(instr: Instruction) -> PreparedRule:
            if library:
                import_module(library)
            type, load = instr.array.type, widest if in_f64 else widen
            if in_f64 or is_narrow(instr.operands[0].array.type):
                return lambda run, *operands: rounded(formula(*map(load, operands)), type)
            return lambda run, *operands: formula(*operands)

        return formula

    return register


def rounded(x: Array, type: ElementType) -> Array:
    """Without NaN, an invalid operation gives +0. `convert` would go by the NaN's sign, which processors differ in."""
    if type.format and type.format.specials is Specials.NONE:
        x = np.where(np.isnan(x), 0, x)
    return convert(x, type)


# On pred, NumPy's add is `or` and its multiply is `and`, as in the specification.
calculates(ops.Add)(np.add)
calculates(ops.Subtract)(np.subtract)
calculates(ops.Multiply, _REAL)(np.multiply)
calculates(ops.Divide, Kind.FLOAT)(np.divide)
calculates(ops.Remainder, Kind.FLOAT)(np.fmod)
calculates(ops.Negate, Kind.INTEGER | Kind.COMPLEX)(np.negative)
calculates(ops.Abs, Kind.INTEGER)(np.abs)
calculates(ops.Abs, Kind.COMPLEX, in_f64=True)(np.abs)
calculates(ops.Sign, Kind.INTEGER)(np.sign)
calculates(ops.Ceil)(np.ceil)
calculates(ops.Floor)(np.floor)
calculates(ops.RoundNearestEven)(np.rint)
calculates(ops.IsFinite)(np.isfinite)
evaluates(ops.Real)(lambda op, x: np.real(x))  # without widening, which would change the bits of a NaN
calculates(ops.Imag)(np.imag)
calculates(ops.Complex)(make_complex)
calculates(ops.Not)(np.invert)
calculates(ops.And)(np.bitwise_and)
calculates(ops.Or)(np.bitwise_or)
calculates(ops.Xor)(np.bitwise_xor)


@evaluates(ops.Negate, ops.Abs, kinds=Kind.FLOAT)
def change_sign(op: ops.Negate | ops.Abs, x: Array) -> Array:
    """Only the sign bit changes, even in a NaN. Formats without -0 go through their values."""
    type = element_type(x)
    if type.bits < 16:
        return convert(-widen(x) if isinstance(op, ops.Negate) else np.abs(widen(x)), type)
    sign = 1 << (type.bits - 1)
    return from_bits(bits_of(x) ^ sign if isinstance(op, ops.Negate) else bits_of(x) & (sign - 1), type)


@calculates(ops.Sign, Kind.FLOAT)
def sign_of_floats(x: Array) -> Array:
    return np.where((x == 0) | np.isnan(x), x, np.sign(x))


@calculates(ops.Sign, Kind.COMPLEX, in_f64=True)
def sign_of_complex(z: Array) -> Array:
    size = np.abs(z)
    return np.where(size == 0, z, make_complex(z.real / size, z.imag / size))


@calculates(ops.RoundNearestAfz)
def round_away_from_zero(x: Array) -> Array:
    """Not floor(x + 0.5): that sum can itself round up."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


@calculates(ops.Multiply, Kind.COMPLEX)
def multiply_complex(x: Array, y: Array) -> Array:
    """Spelled out, since NumPy fuses the products on some processors."""
    return make_complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


@calculates(ops.Divide, Kind.COMPLEX, in_f64=True)
def divide_complex(x: Array, y: Array) -> Array:
    """Smith's algorithm. Where that gives only NaN though the quotient is infinite or zero, C99's recovery follows."""
    infinity = np.copysign(np.inf, y.real)
    quotient = np.where(y == 0, make_complex(infinity * x.real, infinity * x.imag), x / y)
    lost = np.isnan(quotient.real) & np.isnan(quotient.imag)
    if not lost.any():
        return quotient
    for big, small, scale in ((x, y, np.inf), (y, x, 0.0)):
        unit = make_complex(*(np.copysign(np.isinf(part).astype(np.float64), part) for part in (big.real, big.imag)))
        direction = multiply_complex(unit, np.conj(y)) if scale else multiply_complex(x, np.conj(unit))
        recovered = make_complex(scale * direction.real, scale * direction.imag)
        quotient = np.where(lost & np.isinf(big) & np.isfinite(small), recovered, quotient)
    return quotient


@calculates(ops.Divide, Kind.INTEGER)
def divide_integers(x: Array, y: Array) -> Array:
    """Round toward zero. As in XLA's evaluator, x / 0 is all ones and MIN / -1 is MIN."""
    divisor = np.where(y == 0, np.ones_like(y), y)
    quotient = (x - np.fmod(x, divisor)) // divisor  # // floors, so make it exact first
    return np.where(y == 0, ~np.zeros_like(x), quotient)


@calculates(ops.Remainder, Kind.INTEGER)
def remainder_of_integers(x: Array, y: Array) -> Array:
    """It has the sign of x, and x % 0 is x."""
    return np.where(y == 0, x, np.fmod(x, y))


@calculates(ops.Power, Kind.INTEGER)
def power_of_integers(x: Array, y: Array) -> Array:
    """A negative exponent gives a fraction, which truncates to 0 unless the base is 1 or -1."""
    power = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), np.zeros_like(power), power)


def _extreme(ufunc: np.ufunc, on_signs: np.ufunc, x: Array, y: Array) -> Array:
    """NaN propagates. NumPy leaves the choice between 0 and -0 open, so equal floats combine their bits."""
    if x.dtype.kind != "f":
        return np.asarray(ufunc(x, y))
    return np.where(x == y, from_bits(on_signs(bits_of(x), bits_of(y)), element_type(x)), ufunc(x, y))


@calculates(ops.Maximum)
def maximum(x: Array, y: Array) -> Array:
    return _extreme(np.maximum, np.bitwise_and, x, y)


@calculates(ops.Minimum)
def minimum(x: Array, y: Array) -> Array:
    return _extreme(np.minimum, np.bitwise_or, x, y)


@calculates(ops.Clamp)
def clamp(low: Array, x: Array, high: Array) -> Array:
    return minimum(maximum(x, low), high)


@evaluates(ops.Select)
def select(op: ops.Select, predicate: Array, on_true: Array, on_false: Array) -> Array:
    return np.where(predicate, on_true, on_false)


_COMPARISONS: dict[Direction, np.ufunc] = {
    Direction.EQ: np.equal,
    Direction.NE: np.not_equal,
    Direction.LT: np.less,
    Direction.LE: np.less_equal,
    Direction.GT: np.greater,
    Direction.GE: np.greater_equal,
}


@evaluates(ops.Compare)
def compare(op: ops.Compare, x: Array, y: Array) -> Array:
    """Complex numbers go by their real parts first. Unlike in NumPy, an imaginary NaN counts only if those tie."""
    if np.iscomplexobj(x):
        return np.where(x.real == y.real, compare(op, x.imag, y.imag), compare(op, x.real, y.real))
    key = {Ordering.TOTALORDER: total_order_key, Ordering.WEAKORDER: _weak_order_key}.get(
        op.type or Ordering.FLOAT, widen
    )
    return np.asarray(_COMPARISONS[op.direction](key(x), key(y)))


def _weak_order_key(x: Array) -> Array:
    """-inf < -0 == +0 < inf < NaN"""
    x = widen(x)
    return total_order_key(np.where(np.isnan(x), np.nan, x + 0).astype(x.dtype))


@evaluates(ops.ShiftLeft, ops.ShiftRightLogical)
def shift_in_zeros(op: ops.ShiftLeft | ops.ShiftRightLogical, x: Array, amount: Array) -> Array:
    """The amount counts as unsigned. NumPy, unlike C, defines a shift by the width or more as 0."""
    shift = np.left_shift if isinstance(op, ops.ShiftLeft) else np.right_shift
    return from_bits(shift(bits_of(x), bits_of(amount)), element_type(x))


@evaluates(ops.ShiftRightArithmetic)
def shift_in_top_bit(op: ops.ShiftRightArithmetic, x: Array, amount: Array) -> Array:
    """Unsigned types fill with their top bit too."""
    type, signed = element_type(x), f"i{x.itemsize}"
    spare = 8 * x.itemsize - type.bits
    extended = (bits_of(x) << spare).astype(signed) >> spare
    return from_bits(extended >> np.minimum(bits_of(amount), type.bits - 1).astype(signed), type)


@evaluates(ops.Popcnt)
def count_ones(op: ops.Popcnt, x: Array) -> Array:
    return from_bits(np.bitwise_count(bits_of(x)), element_type(x))


@evaluates(ops.CountLeadingZeros)
def count_leading_zeros(op: ops.CountLeadingZeros, x: Array) -> Array:
    type, smeared = element_type(x), bits_of(x)
    for step in range(type.bits.bit_length() - 1):  # set every bit below the highest one
        smeared = smeared | (smeared >> (1 << step))
    return from_bits(type.bits - np.bitwise_count(smeared), type)


@evaluates(ops.Mulhi)
def multiply_high(op: ops.Mulhi, x: Array, y: Array) -> Array:
    """The upper half of the product of twice the width."""
    type = element_type(x)
    if type.bits < 64:
        wide = np.int64 if type.is_signed else np.uint64
        return from_bits((widen(x).astype(wide) * widen(y).astype(wide)) >> type.bits, type)
    # Long multiplication in digits of 32 bits. The upper digits keep their signs.
    (a, b), (c, d) = ((v >> 32, v & 0xFFFFFFFF) for v in (x, y))
    first = a * d + ((b.astype(np.uint64) * d.astype(np.uint64)) >> 32).astype(x.dtype)
    second = b * c + (first & 0xFFFFFFFF)
    return np.asarray(a * c + (first >> 32) + (second >> 32))
