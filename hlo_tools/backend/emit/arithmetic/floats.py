"""Arithmetic on real floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlo_tools.backend.emit.arithmetic import integers
from hlo_tools.backend.emit.arithmetic.narrow_floats import add_rounding, narrow, truncate_to_bf16, widen
from hlo_tools.backend.emit.math import exponentials, logarithms, powers, rounding, trigonometry
from hlo_tools.backend.emit.math.primitives import (
    INF,
    copysign,
    exponent_bias,
    from_bits,
    has_sign_bit,
    is_finite,
    is_nan,
    less,
    like,
    magnitude,
    mantissa_bits,
    shift_right,
    times_sign,
    to_bits,
)
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import DOUBLE, ArithmeticName, BinaryName, Predicate, Value
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import BF16, F8E8M0FNU, ElementType, Specials

_INSTRUCTIONS: dict[type[Op], ArithmeticName] = {
    ops.Add: "add",
    ops.Subtract: "sub",
    ops.Multiply: "mul",
    ops.Divide: "div",
    ops.Fma: "fma",
    ops.Sqrt: "sqrt",
    ops.Negate: "neg",
    ops.Abs: "abs",
    ops.Floor: "floor",
    ops.Ceil: "ceil",
    ops.RoundNearestEven: "roundeven",
}
FUNCTIONS: dict[type[Op], Callable[..., Value]] = {
    ops.Exponential: exponentials.exp,
    ops.Exp2: exponentials.exp2,
    ops.ExponentialMinusOne: exponentials.expm1,
    ops.Logistic: exponentials.logistic,
    ops.Sinh: exponentials.sinh,
    ops.Cosh: exponentials.cosh,
    ops.Tanh: exponentials.tanh,
    ops.Erf: exponentials.erf,
    ops.Log: logarithms.log,
    ops.Log2: logarithms.log2,
    ops.LogPlusOne: logarithms.log1p,
    ops.Asinh: logarithms.asinh,
    ops.Acosh: logarithms.acosh,
    ops.Atanh: logarithms.atanh,
    ops.Power: powers.power,
    ops.Rsqrt: powers.rsqrt,
    ops.Cbrt: powers.cbrt,
    ops.Sine: trigonometry.sin,
    ops.Cosine: trigonometry.cos,
    ops.Tan: trigonometry.tan,
    ops.Asin: trigonometry.asin,
    ops.Acos: trigonometry.acos,
    ops.Atan2: trigonometry.atan2,
    ops.Remainder: rounding.remainder,
    ops.RoundNearestAfz: rounding.round_away,
}
_PREDICATES: dict[Direction, Predicate] = {
    Direction.EQ: "oeq",
    Direction.NE: "une",
    Direction.LT: "olt",
    Direction.LE: "ole",
    Direction.GT: "ogt",
    Direction.GE: "oge",
}
_ON_16_BITS: dict[type[Op], BinaryName] = {
    ops.Add: "add",
    ops.Subtract: "sub",
    ops.Multiply: "mul",
    ops.Maximum: "maximum",
    ops.Minimum: "minimum",
}
# The others make a NaN of their own. LLVM moves a function's `copysign` across a conversion in some kernels and not in
# others, so its NaN has the same sign in all only if conversions keep that.
_PASS_NAN_ON = (ops.Sign, ops.ReducePrecision, *FUNCTIONS)
_NEVER_ROUND = (ops.Maximum, ops.Minimum, ops.Floor, ops.Ceil, ops.RoundNearestEven, ops.Sign)


def apply(b: LoopBuilder, op: Op, type: ElementType, operands: Sequence[Value]) -> Value | None:
    if isinstance(op, ops.Real):
        return operands[0]
    if isinstance(op, (ops.Negate, ops.Abs)) and type.bits == 16:
        bits = to_bits(operands[0])
        return b.cast("bitcast", bits ^ 0x8000 if isinstance(op, ops.Negate) else bits & 0x7FFF, operands[0].type)
    if isinstance(op, ops.Compare) and op.type is Ordering.TOTALORDER:
        return integers.compare(b, op.direction, *(total_order_key(b, type, x) for x in operands), signed=True)
    if type.bits == 16 and op.__class__ in _ON_16_BITS and b.target.has_bf16_instructions:
        return b.op(_ON_16_BITS[op.__class__], *operands)
    wide = [widen(b, type, x, any_nan=not isinstance(op, _PASS_NAN_ON)) for x in operands]
    if isinstance(op, ops.Compare):
        return compare(b, op.direction, *wide)
    if isinstance(op, ops.IsFinite):
        return is_finite(*wide)
    if isinstance(op, ops.Fma) and type.bits < 32:
        return _rounded(b, op, type, _fma_rounded_to_odd(b, *(b.cast("fpext", x, DOUBLE) for x in wide)))
    if isinstance(op, ops.Divide) and type is BF16 and (b.target.is_gpu or wide[1].lanes < wide[0].lanes):
        return _rounded(b, op, type, _bf16_quotient(b, *wide))
    if isinstance(op, ops.Multiply) and type is BF16 and operands[0] is operands[1] and b.target.keeps_nan_payloads:
        # An odd square is 1 modulo 4, so at a tie the even neighbour is always the lower one.
        return truncate_to_bf16(b, to_bits(wide[0] * wide[0]) + 0x7FFF)
    if type is F8E8M0FNU and op.__class__ in FUNCTIONS:  # it has no 0, so an underflow in f32 would become NaN
        wide = [b.cast("fpext", x, DOUBLE) for x in wide]
    result = _unrounded(b, op, type, wide)
    return result and _rounded(b, op, type, result)


def compare(b: LoopBuilder, direction: Direction, x: Value, y: Value) -> Value:
    return b.compare(_PREDICATES[direction], x, y)


def total_order_key(b: LoopBuilder, type: ElementType, x: Value) -> Value:
    """A signed integer that sorts as -NaN < -inf < -0 < +0 < inf < NaN."""
    bits = to_bits(widen(b, type, x) if type.bits < 16 else x)
    return bits ^ shift_right(shift_right(bits, bits.type.bits - 1, signed=True), 1)


def _unrounded(b: LoopBuilder, op: Op, type: ElementType, operands: Sequence[Value]) -> Value | None:
    if name := _INSTRUCTIONS.get(op.__class__):
        return b.op(name, *operands)
    if function := FUNCTIONS.get(op.__class__):
        return function(*operands)
    x = operands[0]
    match op:
        case ops.Maximum() | ops.Minimum():
            return _extreme(b, "maximum" if isinstance(op, ops.Maximum) else "minimum", *operands)
        case ops.Sign():
            return b.select(less(0, magnitude(x)), copysign(1, x), x)
        case ops.Imag():
            return like(x, 0)
        case ops.ReducePrecision():
            return _reduce_precision(b, op, type, x)
    return None


def _rounded(b: LoopBuilder, op: Op, type: ElementType, x: Value) -> Value:
    """Rounding to bf16 costs more than most operations do, so leave out the steps that cannot change this result."""
    if type is BF16 and x.type.bits == 32 and b.target.keeps_nan_payloads:
        if isinstance(op, _NEVER_ROUND):
            return truncate_to_bf16(b, to_bits(x))
        if op.__class__ in _INSTRUCTIONS:  # the low half of a NaN is still 0, so rounding carries nothing into it
            return truncate_to_bf16(b, add_rounding(to_bits(x), 16))
    if type.format and type.format.specials is Specials.NONE:  # else the sign of a new NaN would choose the zero
        x = b.select(is_nan(x), 0, x)
    return narrow(b, type, x, any_nan=not isinstance(op, _PASS_NAN_ON))


def _bf16_quotient(b: LoopBuilder, x: Value, y: Value) -> Value:
    """Close enough to x / y to round to the same bf16. A divisor that a row shares then takes one division in all.

    A quotient of 8-bit mantissas is never near a tie. The scale keeps the reciprocal normal.
    """
    scale = b.select(less(magnitude(y), 2.0**-64), like(y, 2.0**64), 2.0**-8)
    return (x * scale) * (1 / (y * scale))


def _fma_rounded_to_odd(b: LoopBuilder, x: Value, y: Value, z: Value) -> Value:
    """For operands whose product is exact. An inexact sum gets an odd last bit, so that narrowing it rounds once."""
    product = x * y
    total = product + z
    z_part = total - product
    error = (product - (total - z_part)) + (z - z_part)  # Knuth's TwoSum
    bits = to_bits(total)
    truncated = b.select(has_sign_bit(times_sign(error, total)), bits - 1, bits)
    return b.select(less(0, magnitude(error)), from_bits(truncated | 1), total)


def _extreme(b: LoopBuilder, name: BinaryName, x: Value, y: Value) -> Value:
    """IEEE's `maximum` or `minimum`: NaN wins, and -0 < +0. Against a constant, as in ReLU, one comparison does it."""
    if isinstance(x.constant, float):
        x, y = y, x
    if b.target.has_ieee_maximum or not isinstance(y.constant, float) or math.isnan(y.constant):
        is_x86_scalar = x.lanes == y.lanes == 1 and b.target.triple.startswith("x86_64")
        return _scalar_extreme(b, name, x, y) if is_x86_scalar else b.op(name, x, y)
    wins_ties = y.constant == 0 and (math.copysign(1, y.constant) > 0) == (name == "maximum")
    strict, weak = (Direction.LT, Direction.LE) if name == "maximum" else (Direction.GT, Direction.GE)
    return b.select(compare(b, weak if wins_ties else strict, x, y), y, x)


def _scalar_extreme(b: LoopBuilder, name: BinaryName, x: Value, y: Value) -> Value:
    """Both orders of the operands at once, which differ only for zeros. It has less latency than LLVM's code."""
    direction = Direction.GT if name == "maximum" else Direction.LT
    first, second = (to_bits(b.select(compare(b, direction, p, q), p, q)) for p, q in ((x, y), (y, x)))
    ordered = from_bits(first & second if name == "maximum" else first | second)
    return b.select(is_nan(x), x, b.select(is_nan(y), y, ordered))


def _reduce_precision(b: LoopBuilder, op: ops.ReducePrecision, type: ElementType, x: Value) -> Value:
    """Rounds the mantissa, ties to even. Beyond the exponent's range it gives infinity, or 0 with no subnormals."""
    assert type.format is not None
    result = x
    if op.mantissa_bits < type.format.mantissa_bits:
        # Scaling gives a widened float its own exponent field back, and makes a subnormal subnormal again.
        scale, dropped = 2.0 ** (type.format.bias - exponent_bias(x.type)), mantissa_bits(x.type) - op.mantissa_bits
        result = from_bits(add_rounding(to_bits(x if scale == 1 else x * scale), dropped) & -(1 << dropped))
        result = result if scale == 1 else result * (1 / scale)
    if op.exponent_bits < type.format.exponent_bits:
        bias, size = (1 << (op.exponent_bits - 1)) - 1, magnitude(result)
        size = b.select(less(size, 2.0 ** (bias + 1)), b.select(less(size, 2.0 ** (1 - bias)), 0, size), INF)
        result = copysign(size, x)
    return b.select(is_nan(x), x, result)
