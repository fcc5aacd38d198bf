"""Rules for the signs of numbers and of zeros. As in IEEE 754, arithmetic leaves the sign of a NaN open."""

from __future__ import annotations

from hlo_tools.analysis.ranges import value_range
from hlo_tools.analysis.reducers import is_sum
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Ordering
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import ElementType
from hlo_tools.passes.patterns import uniform_value
from hlo_tools.passes.rewriting import Licence, Rules
from hlo_tools.passes.simplify.algebraic.facts import is_never_minus_zero

RULES = Rules()
rule = RULES.rule


@rule(ops.Negate, ops.Not)
def cancel_twice(instr: Instruction, b: Builder) -> Instruction | None:
    """-(-x) -> x, and ~~x -> x"""
    inner = instr.operands[0]
    return inner.operands[0] if inner.op == instr.op and _has_sign_or_bits(instr.array.type) else None


@rule(ops.Abs)
def drop_sign_under_abs(instr: Instruction, b: Builder) -> Instruction | None:
    """abs(-x) or abs(abs(x)) -> abs(x)"""
    inner = instr.operands[0]
    if isinstance(inner.op, ops.Negate | ops.Abs) and _has_sign_or_bits(instr.array.type):
        return b.emit(instr.op, inner.operands[0])
    return None


@rule(ops.Abs, floats_need=Licence.FINITE)
def drop_idle_abs(instr: Instruction, b: Builder) -> Instruction | None:
    """abs(x) -> x, where x is a square, an exponential, an iota, ... A total order would see the sign of a NaN."""
    return instr.operands[0] if value_range(instr.operands[0]).is_never_negative else None


@rule(ops.Add, ops.Subtract)
def absorb_negation(instr: Instruction, b: Builder) -> Instruction | None:
    """x + -y -> x - y, and x - -y -> x + y"""
    x, y = instr.operands
    adds = isinstance(instr.op, ops.Add)
    if adds and isinstance(x.op, ops.Negate):
        x, y = y, x
    if not isinstance(y.op, ops.Negate) or not _has_sign_or_bits(instr.array.type):
        return None
    return b.emit(ops.Subtract() if adds else ops.Add(), x, y.operands[0])


@rule(ops.Multiply, ops.Divide)
def cancel_signs(instr: Instruction, b: Builder) -> Instruction | None:
    """-x * -y -> x * y, -x * c -> x * -c, and abs(x) * abs(x) -> x * x; likewise for a division"""
    (x, y), type = instr.operands, instr.array.type
    if not isinstance(x.op, ops.Negate | ops.Abs) or not type.is_float or not _has_sign_or_bits(type):
        return None
    if isinstance(x.op, ops.Abs):
        return b.emit(instr.op, *x.operands * 2) if x is y and x.operands[0].array.type is type else None
    if isinstance(y.op, ops.Negate):
        return b.emit(instr.op, *x.operands, *y.operands)
    value = uniform_value(y)  # not a zero, since some types have only one
    return b.emit(instr.op, *x.operands, b.full(instr.array, -value)) if value and value == value else None


@rule(ops.Add)
def drop_idle_zero(instr: Instruction, b: Builder) -> Instruction | None:
    """x + 0 -> x, where x cannot be -0"""
    x = _without_added_zero(instr)
    return x if x is not instr and is_never_minus_zero(x) else None


def _ignores_zero_sign(op: ops.Add | ops.Compare | ops.Reduce, other: Instruction) -> bool:
    """Whether `op` gives the same for -0 as for 0 in one operand, where `other` is its other operand."""
    if isinstance(op, ops.Compare):
        return op.type is not Ordering.TOTALORDER
    return (isinstance(op, ops.Add) or is_sum(op.to_apply)) and is_never_minus_zero(other)


@rule(ops.Add, ops.Compare, ops.Reduce)
def drop_unseen_zero(instr: Instruction, b: Builder) -> Instruction | None:
    """op(x + 0, y) -> op(x, y), where op does not tell -0 from 0: a comparison, or a sum with a term that is not -0"""
    if len(instr.operands) != 2:
        return None
    left, right = instr.operands
    if (x := _without_added_zero(left)) is not left and _ignores_zero_sign(instr.op, right):
        return b.emit(instr.op, x, right)
    is_initial_value = isinstance(instr.op, ops.Reduce)  # which is the result of an empty sum
    if not is_initial_value and (y := _without_added_zero(right)) is not right and _ignores_zero_sign(instr.op, left):
        return b.emit(instr.op, left, y)
    return None


def _without_added_zero(x: Instruction) -> Instruction:
    adds_zero = type(x.op) is ops.Add and x.array.type.is_float and uniform_value(x.operands[1]) == 0
    return x.operands[0] if adds_zero else x


def _has_sign_or_bits(type: ElementType) -> bool:
    """All types do but the unsigned floats, in which a negative number is NaN."""
    return type.format is None or type.format.signed
