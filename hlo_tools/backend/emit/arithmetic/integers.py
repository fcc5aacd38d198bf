"""Arithmetic on integers and pred. Every operation is defined for all operands, though LLVM's are not."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.backend.emit.elements import from_stored, to_stored
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import DOUBLE, FLOAT, ArithmeticName, BinaryName, Predicate, Type, Value
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import PRED, ElementType

_ON_PRED: dict[type[Op], BinaryName] = {ops.Add: "or", ops.Maximum: "or", ops.Multiply: "and", ops.Minimum: "and"}
_INSTRUCTIONS: dict[type[Op], ArithmeticName] = {
    ops.Add: "add",
    ops.Subtract: "sub",
    ops.Multiply: "mul",
    ops.And: "and",
    ops.Or: "or",
    ops.Xor: "xor",
    ops.Abs: "abs",
}
_PREDICATES: dict[Direction, tuple[Predicate, Predicate]] = {  # signed, unsigned
    Direction.EQ: ("eq", "eq"),
    Direction.NE: ("ne", "ne"),
    Direction.LT: ("slt", "ult"),
    Direction.LE: ("sle", "ule"),
    Direction.GT: ("sgt", "ugt"),
    Direction.GE: ("sge", "uge"),
}


def apply(b: LoopBuilder, op: Op, type: ElementType, operands: Sequence[Value]) -> Value | None:
    if isinstance(op, ops.Compare):
        return compare(b, op.direction, *operands, signed=type.is_signed)
    if type is PRED and op.__class__ in _ON_PRED:
        return b.op(_ON_PRED[op.__class__], *operands)
    result = _unwrapped(b, op, type, operands[0], operands[-1])
    return from_stored(b, type, result) if result and type.bits < 8 else result


def compare(b: LoopBuilder, direction: Direction, x: Value, y: Value, *, signed: bool) -> Value:
    return b.compare(_PREDICATES[direction][not signed], x, y)


def _unwrapped(b: LoopBuilder, op: Op, type: ElementType, x: Value, y: Value) -> Value | None:
    """The result, which for a sub-byte type is right only in its low bits. A unary operation ignores `y`."""
    if name := _INSTRUCTIONS.get(op.__class__):
        return b.op(name, x, y) if isinstance(op, ops.Binary) else b.op(name, x)
    match op:
        case ops.Negate():
            return -x
        case ops.Not():
            return ~x
        case ops.Sign():
            return b.op("smax", b.op("smin", x, 1), -1)
        case ops.Maximum():
            return b.op("smax" if type.is_signed else "umax", x, y)
        case ops.Minimum():
            return b.op("smin" if type.is_signed else "umin", x, y)
        case ops.Popcnt():
            return b.op("popcount", to_stored(b, type, x))
        case ops.CountLeadingZeros():
            return b.op("clz", to_stored(b, type, x)) - (x.type.bits - type.bits)
        case ops.Mulhi():
            wide = Type("i", 2 * x.type.bits)
            product = b.resize(x, wide, signed=type.is_signed) * b.resize(y, wide, signed=type.is_signed)
            return b.cast("trunc", b.op("lshr", product, type.bits), x.type)
        case ops.ShiftLeft():
            return _shift(b, "shl", type, x, y)
        case ops.ShiftRightLogical():
            return _shift(b, "lshr", type, to_stored(b, type, x), y)
        case ops.ShiftRightArithmetic():
            unused = x.type.bits - type.bits
            return b.op("ashr", x << unused, b.op("umin", y, type.bits - 1) + unused)
        case ops.Divide():
            return _divide(b, type, x, y)
        case ops.Remainder():
            return x - _divide(b, type, x, y) * y  # so x % 0 is x, and MIN % -1 is 0
        case ops.Power():
            return _power(b, type, x, y)
    return None


def _shift(b: LoopBuilder, name: BinaryName, type: ElementType, x: Value, count: Value) -> Value:
    """A count that is negative, or the width or more, gives 0."""
    if isinstance(count.constant, int):
        return b.op(name, x, count) if 0 <= count.constant < type.bits else x & 0
    return b.select(b.compare("ult", count, type.bits), b.op(name, x, count & (x.type.bits - 1)), 0)


def _divide(b: LoopBuilder, type: ElementType, x: Value, y: Value) -> Value:
    """Rounds toward zero. x / 0 is all ones and MIN / -1 is MIN; both would trap if they reached the processor."""
    if isinstance(y.constant, int) and y.constant not in (0, -1):
        return b.op("sdiv" if type.is_signed else "udiv", x, y)
    by_zero = b.compare("eq", y, 0)
    traps = by_zero
    if type.is_signed:
        traps |= b.compare("eq", x, 1 << (x.type.bits - 1)) & b.compare("eq", y, -1)
    return b.select(by_zero, -1, _quotient(b, x, b.select(traps, 1, y), signed=type.is_signed))


def _quotient(b: LoopBuilder, x: Value, y: Value, *, signed: bool) -> Value:
    if x.type.bits == 64 or x.lanes == y.lanes == 1:
        return b.op("sdiv" if signed else "udiv", x, y)
    # No CPU divides vectors of integers. The float is wide enough that a quotient never rounds up to an integer.
    wide = DOUBLE if x.type.bits == 32 else FLOAT
    dividend, divisor = (b.cast("sitofp" if signed else "uitofp", value, wide) for value in (x, y))
    return b.cast("fptosi" if signed else "fptoui", dividend / divisor, x.type)


def _power(b: LoopBuilder, type: ElementType, x: Value, y: Value) -> Value:
    """By repeated squaring. A negative exponent gives 0, unless the base is 1 or -1."""
    lanes = max(x.lanes, y.lanes)

    def step(carried: Sequence[Value]) -> Sequence[Value]:
        result, base, exponent = carried
        return b.select(b.compare("ne", exponent & 1, 0), result * base, result), base * base, b.op("lshr", exponent, 1)

    initial = (b.constant(x.type.vector(lanes), 1), b.splat(x, lanes), y)
    result, _, _ = b.while_loop(initial, lambda carried: b.any_lane(b.compare("ne", carried[2], 0)), step)
    if not type.is_signed:
        return result
    return b.select(b.compare("slt", y, 0) & b.compare("ne", b.op("abs", x), 1), 0, result)
