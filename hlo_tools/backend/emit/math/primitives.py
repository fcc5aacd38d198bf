"""What the math functions are built from: IEEE operations, and access to the bits of a float.

Every function here takes scalars or vectors of f32 or f64, and emits into the builder that made its operands.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.backend.loop_ir.builder import builder_of
from hlo_tools.backend.loop_ir.nodes import Operand, Type, Value

INF, NAN = math.inf, math.nan


def mantissa_bits(type: Type) -> int:
    return 23 if type.bits == 32 else 52


def exponent_bias(type: Type) -> int:
    return 127 if type.bits == 32 else 1023


def by_width(x: Value, for_f32: float, for_f64: float) -> float:
    return for_f32 if x.type.bits == 32 else for_f64


def like(x: Value, number: float) -> Value:
    return builder_of(x).constant(x.type, number)


def to_bits(x: Value) -> Value:
    return builder_of(x).cast("bitcast", x, x.type.as_integer)


def from_bits(x: Value) -> Value:
    return builder_of(x).cast("bitcast", x, Type("f", x.type.bits))


def shift_right(x: Value, count: Operand, *, signed: bool = False) -> Value:
    return builder_of(x).op("ashr" if signed else "lshr", x, count)


def less(x: Operand, y: Operand) -> Value:
    return builder_of(x, y).compare("olt", x, y)


def equal(x: Operand, y: Operand) -> Value:
    return builder_of(x, y).compare("oeq", x, y)


def is_nan(x: Value) -> Value:
    return builder_of(x).compare("uno", x, x)


def is_infinite(x: Value) -> Value:
    return equal(magnitude(x), INF)


def is_finite(x: Value) -> Value:
    return less(magnitude(x), INF)


def has_sign_bit(x: Value) -> Value:
    return builder_of(x).compare("slt", to_bits(x), 0)


def select(condition: Value, x: Operand, y: Operand) -> Value:
    return builder_of(condition).select(condition, x, y)


def at_least(x: Value, low: Operand) -> Value:
    """Gives `x` if either is NaN. That is one instruction on x86, which IEEE's maximum is not."""
    return select(less(x, low), low, x)


def at_most(x: Value, high: Operand) -> Value:
    return select(less(high, x), high, x)


def magnitude(x: Value) -> Value:
    return builder_of(x).op("abs", x)


def copysign(x: Operand, sign: Value) -> Value:
    return builder_of(sign).op("copysign", x, sign)


def times_sign(x: Value, sign: Value) -> Value:
    """`x`, negated where `sign` has its sign bit set."""
    return from_bits(to_bits(x) ^ (to_bits(sign) & (1 << (sign.type.bits - 1))))


def sqrt(x: Value) -> Value:
    return builder_of(x).op("sqrt", x)


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """x * y + z, fused if the target has FMA. For uses that can tolerate a rounded product."""
    return builder_of(x, y, z).fma(x, y, z)


def exact_fma(x: Operand, y: Operand, z: Operand) -> Value:
    """x * y + z, rounded once. A processor without the instruction calls the C library for it."""
    return builder_of(x, y, z).op("fma", x, y, z)


def bounded_quotient(x: Value, y: Value) -> Value:
    """x / y for 0 <= x <= y and 1/2 <= y <= 2^100, to 0.8 ULP. A GPU's division branches on the range, and is slower.

    Subtracting the bits of y from a constant gives -1 / y to 5%. A third-order step cubes that error, and a Newton
    step on the quotient squares it. Both work on negated values, which saves negating y.
    """
    if y.type.bits != 32 or not builder_of(y).target.is_gpu:
        return x / y
    guess = from_bits(0xFEF311C7 - to_bits(y))
    error = fma(y, guess, 1)
    reciprocal = fma(guess, fma(error, error, error), guess)
    quotient = x * reciprocal
    return -fma(fma(y, quotient, x), reciprocal, quotient)


def exact_product(x: Value, y: Operand) -> tuple[Value, Value]:
    """TwoProduct: the rounded product, and its rounding error."""
    product = x * y
    return product, exact_fma(x, y, -product)


def exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """Fast2Sum: the rounded sum, and its rounding error. `large` is 0, or its exponent is at least that of `small`."""
    total = large + small
    return total, (large - total) + small


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def parallel_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Estrin's scheme: more products than Horner's rule, in a shorter chain. A GPU hides latency anyway."""
    if builder_of(x).target.is_gpu or len(coefficients) < 4:
        return polynomial(x, coefficients)
    terms = [like(x, coefficient) for coefficient in coefficients]
    while len(terms) > 2:
        pairs = [fma(high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return fma(terms[1], x, terms[0])


def odd_polynomial(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """x + x^3 P(x^2). The leading term is added last, so the errors of the others hardly count."""
    return fma(x * square, polynomial(square, coefficients), x)


def nearest_multiple(x: Value, unit: float, offset: int = 0) -> tuple[Value, Value]:
    """The whole number n nearest to x / unit as a float, and an integer whose low bits are those of n + offset.

    Adding a large number pushes the fraction out of the mantissa, which rounds and converts in one step.
    """
    large = 1.5 * 2.0 ** mantissa_bits(x.type) + offset
    shifted = fma(x, 1 / unit, large)
    return shifted - large, to_bits(shifted)


def power_of_two(biased_exponent: Value) -> Value:
    """The float with this exponent field. Bits of the integer beyond the field and the sign are ignored."""
    return from_bits(biased_exponent << mantissa_bits(biased_exponent.type))
