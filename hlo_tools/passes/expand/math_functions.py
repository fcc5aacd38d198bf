"""Math functions that some backends lack, in terms of `exponential`, `log`, `sqrt`, `atan2` and their kin.

Each is right to a few ULP, in each part of a complex result, and has C's special values and signed zeros.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import (
    Operand,
    complex_of,
    equal,
    exp,
    log,
    log1p,
    real_and_imag,
    select,
    sqrt,
)
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.instruction import draft
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import integer_type
from hlo_tools.passes.expand.float_parts import clip, convert, exponent_bias, ldexp, mantissa_bits, times_sign
from hlo_tools.passes.registry import Permit, computation_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.shorthands import at_least_f32

RULES = Rules(forced=True)

_LN2 = math.log(2)
_EXP_IS_SAFE = 80.0  # below it e^x is finite even in f32, and above it e^-x is negligible even in f64

_Parts = tuple[Instruction, Instruction]


@computation_pass("math-function-expander", value_preserving=False)
def expand_math_functions(computation: Computation, *, permit: Permit) -> None:
    """Rewrite `sinh`, `cosh`, `asin`, `acos`, `asinh`, `acosh`, `atanh`, `exp2` and `log2` to within a few ULP."""
    RULES.apply(computation, permit)


# Real functions.


def _sinh(x: Instruction, factor: Operand = 1.0) -> Instruction:
    """sinh(x) times a factor, which may bring it back from overflow."""
    size = abs(x)
    t = draft(ops.ExponentialMinusOne(), size)
    return times_sign(select(size < _EXP_IS_SAFE, (t + t / (t + 1)) * 0.5 * factor, _half_exp(size, factor)), x)


def _cosh(x: Instruction, factor: Operand = 1.0) -> Instruction:
    size = abs(x)
    return select(size < _EXP_IS_SAFE, (exp(size) + exp(-size)) * 0.5 * factor, _half_exp(size, factor))


def _half_exp(x: Instruction, factor: Operand) -> Instruction:
    """factor e^x / 2, in an order that overflows only if the result does."""
    root = exp(x * 0.5)
    return (root * factor) * (root * 0.5)


def _asin(x: Instruction) -> Instruction:
    return _atan2(x, sqrt((1 - x) * (1 + x)))


def _acos(x: Instruction) -> Instruction:
    return _atan2(sqrt((1 - x) * (1 + x)), x)


def _asinh(x: Instruction) -> Instruction:
    size, square = abs(x), x * x
    moderate = log1p(size + square / (1 + sqrt(1 + square)))
    return times_sign(select(_dwarfs_one(size), log(size) + _LN2, moderate), x)


def _acosh(x: Instruction) -> Instruction:
    excess = x - 1
    return select(_dwarfs_one(x), log(x) + _LN2, log1p(excess + sqrt(excess) * sqrt(x + 1)))


def _atanh(x: Instruction) -> Instruction:
    size = abs(x)
    return times_sign(log1p((size + size) / (1 - size)) * 0.5, x)


def _exp2(x: Instruction) -> Instruction:
    """2^n e^(f ln 2) for x = n + f, so a whole number gives its power of two exactly."""
    whole, n = _nearest_exponent(x)
    return ldexp(exp((x - whole) * _LN2), n)


def _log2(x: Instruction) -> Instruction:
    """n + log2(x / 2^n) for the nearest power of two, so that power gives its exponent exactly."""
    whole, n = _nearest_exponent(log(x) / _LN2)
    return whole + log(ldexp(x, -n)) / _LN2


def _nearest_exponent(x: Instruction) -> _Parts:
    """The nearest whole number that `ldexp` takes, as a float and as an integer."""
    limit = 2 * exponent_bias(x) - 2
    whole = draft(ops.RoundNearestEven(), clip(-limit, x, limit))
    return whole, convert(whole, integer_type(x.array.type.bits, signed=True))


# Complex functions, from and to their real and imaginary parts.


def _complex_sinh(x: Instruction, y: Instruction) -> _Parts:
    cosine, sine = _cosine_and_sine(x, y)
    return _sinh(x, cosine), select(equal(y, 0), y, _cosh(x, sine))


def _complex_cosh(x: Instruction, y: Instruction) -> _Parts:
    cosine, sine = _cosine_and_sine(x, y)
    undefined = equal(x, 0) & ~equal(sine, sine)
    imag = select(equal(y, 0), times_sign(y, x), select(undefined, 0, _sinh(x, sine)))
    return select(undefined, math.nan, _cosh(x, cosine)), imag


def _cosine_and_sine(x: Instruction, y: Instruction) -> _Parts:
    """Of `y`. Where that is not finite, a cosine of 1 lets an `x` of 0 or infinity through, as C wants."""
    cosine = draft(ops.Cosine(), y)
    return select(~equal(cosine, cosine) & (equal(x, 0) | _is_infinite(x)), 1, cosine), draft(ops.Sine(), y)


def _complex_asin(x: Instruction, y: Instruction) -> _Parts:
    adjacent, height = _arcsine_terms(x, y)
    return _atan2(x, adjacent), times_sign(height, y)


def _complex_acos(x: Instruction, y: Instruction) -> _Parts:
    adjacent, height = _arcsine_terms(x, y)
    return _atan2(adjacent, x), -times_sign(height, y)


def _complex_asinh(x: Instruction, y: Instruction) -> _Parts:
    imag, real = _complex_asin(y, x)
    return real, imag


def _complex_acosh(x: Instruction, y: Instruction) -> _Parts:
    adjacent, height = _arcsine_terms(x, y)
    return height, times_sign(_atan2(adjacent, x), y)


def _arcsine_terms(x: Instruction, y: Instruction) -> _Parts:
    """Re(sqrt(1 - z) sqrt(1 + z)) and |Im(asin z)|. Kahan's formulas, in the first quadrant, where nothing cancels."""
    a, b = abs(x), abs(y)
    (p, q), (r, s) = _upper_sqrt(1 + a, b), _upper_sqrt(1 - a, b)
    is_far = _dwarfs_one(a) | _dwarfs_one(b)
    adjacent = select(equal(x, 0), 1, select(is_far, b, p * r + q * s))
    far_height = log(_hypot(a * 0.5, b * 0.5)) + 2 * _LN2
    height = select(is_far, far_height, _asinh(r * q + s * p))
    return adjacent, select(_is_infinite(x) | _is_infinite(y), math.inf, height)


def _upper_sqrt(x: Instruction, y: Instruction) -> _Parts:
    """The root of x + iy, for y >= 0."""
    twice_larger = sqrt((abs(x) + _hypot(x, y)) * 2)
    larger = twice_larger * 0.5
    smaller = select(equal(y, 0), 0, y / (larger + larger))
    return select(x < 0, smaller, larger), select(x < 0, larger, smaller)


def _complex_atanh(x: Instruction, y: Instruction) -> _Parts:
    """Kahan's formulas, with their limits for a large z and next to the poles, where the squares leave the range."""
    a, b = abs(x), abs(y)
    is_far, reciprocal = _dwarfs_one(a) | _dwarfs_one(b), 1 / _hypot(a, b)
    real = log1p(4 * a / ((1 - a) * (1 - a) + b * b)) * 0.25
    real = select(equal(a, 1) & _dwarfs_one(1 / b), (_LN2 - log(b)) * 0.5, real)
    real = select(is_far, a * reciprocal * reciprocal, real)
    real = select(equal(x, 0) | _is_infinite(x) | _is_infinite(y), 0, real)
    imag = _atan2(b + b, (1 - a) * (1 + a) - b * b) * 0.5
    imag = select(_is_infinite(y) | (is_far & equal(a + b, a + b)), math.pi / 2, imag)
    return times_sign(real, x), times_sign(imag, y)


def _complex_exp2(x: Instruction, y: Instruction) -> _Parts:
    whole, n = _nearest_exponent(x)
    real, imag = real_and_imag(exp(complex_of((x - whole) * _LN2, y * _LN2)))
    return ldexp(real, n), ldexp(imag, n)


def _complex_log2(x: Instruction, y: Instruction) -> _Parts:
    real, imag = real_and_imag(log(complex_of(x, y)))
    return real / _LN2, imag / _LN2


_FORMULAS: dict[type[Op], tuple[Callable[[Instruction], Instruction], Callable[[Instruction, Instruction], _Parts]]] = {
    ops.Sinh: (_sinh, _complex_sinh),
    ops.Cosh: (_cosh, _complex_cosh),
    ops.Asin: (_asin, _complex_asin),
    ops.Acos: (_acos, _complex_acos),
    ops.Asinh: (_asinh, _complex_asinh),
    ops.Acosh: (_acosh, _complex_acosh),
    ops.Atanh: (_atanh, _complex_atanh),
    ops.Exp2: (_exp2, _complex_exp2),
    ops.Log2: (_log2, _complex_log2),
}
OPCODES = tuple(op.opcode for op in _FORMULAS)


@RULES.rule(*_FORMULAS, static_only=True)
def expand_math_function(instr: Instruction, b: Builder) -> Instruction | None:
    """Narrow floats are calculated in f32."""
    (x,), (on_reals, on_parts) = instr.operands, _FORMULAS[type(instr.op)]
    if x.array.type.is_complex:
        return complex_of(*on_parts(*real_and_imag(x)))
    return convert(on_reals(at_least_f32(b, x)), x.array.type)


def _dwarfs_one(x: Instruction) -> Instruction:
    """Whether 1 is lost beside the square of `x`. Below that, the square is far from overflow."""
    return x > 2.0 ** (mantissa_bits(x) + 1)


def _is_infinite(x: Instruction) -> Instruction:
    return equal(abs(x), math.inf)


def _atan2(y: Instruction, x: Instruction) -> Instruction:
    return draft(ops.Atan2(), y, x)


def _hypot(x: Instruction, y: Instruction) -> Instruction:
    return abs(complex_of(x, y))
