"""Rules for the division, the remainders and the bits of integers. They wrap, x / 0 is all ones, and x % 0 is x."""

from __future__ import annotations

from hlo_tools.analysis.reducers import all_ones
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.patterns import uniform_value
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.simplify.algebraic.facts import integer_bounds

RULES = Rules()
rule = RULES.rule


@rule(ops.Divide, ops.Remainder, ops.Sign, ops.Clamp, ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic)
def fold_single_value(instr: Instruction, b: Builder) -> Instruction | None:
    """x % 1, iota / 1000, x >> 32, clamp(0, x, 0), ... -> constant, for integers whose range is one value"""
    if not instr.array.type.is_integer:
        return None
    low, high = integer_bounds(instr)
    return b.full(instr.array, low) if low == high else None


@rule(ops.Remainder)
def divide_by_larger(instr: Instruction, b: Builder) -> Instruction | None:
    """x % y -> x, for integers known to be nearer to 0 than y is"""
    x, y = instr.operands
    return x if instr.array.type.is_integer and max(map(abs, integer_bounds(x))) < integer_bounds(y)[0] else None


@rule(ops.Remainder)
def merge_remainders(instr: Instruction, b: Builder) -> Instruction | None:
    """(x % y) % y -> x % y, and (x % 12) % 3 -> x % 3 for integers"""
    match instr.operands:
        case [Instruction(ops.Remainder(), [x, y]) as inner, z] if not instr.array.type.is_complex:
            return inner if y is z else b.emit(instr.op, x, z) if _is_multiple(y, z) else None
    return None


@rule(ops.Remainder)
def drop_added_multiple(instr: Instruction, b: Builder) -> Instruction | None:
    """(x + 10) % 5 -> x % 5, for integers where neither x nor the sum is negative, and the sum does not wrap"""
    match instr.operands:
        case [Instruction(ops.Add(), [x, y]), z] if _is_multiple(y, z):
            (low, high), added = integer_bounds(x), uniform_value(y)
            fits = min(low, low + added) >= 0 and high + added <= instr.array.type.limits[1]
            return b.emit(instr.op, x, z) if fits else None
    return None


@rule(ops.Divide)
def merge_quotients(instr: Instruction, b: Builder) -> Instruction | None:
    """(x / 3) / 5 -> x / 15, for positive integers whose product the type holds"""
    match instr.operands:
        case [Instruction(ops.Divide(), [x, y]) as inner, z] if instr.array.type.is_integer and len(inner.users) == 1:
            first, second = uniform_value(y) or 0, uniform_value(z) or 0
            if min(first, second) > 0 and first * second <= instr.array.type.limits[1]:
                return b.emit(instr.op, x, b.full(instr.array, first * second))
    return None


@rule(ops.Divide, ops.Remainder)
def divide_by_shifting(instr: Instruction, b: Builder) -> Instruction | None:
    """x / 8 -> x >> 3 and x % 8 -> x & 7, for integers that are not negative"""
    x, divisor = instr.operands[0], uniform_value(instr.operands[1])
    if not instr.array.type.is_integer or not divisor or divisor < 2 or divisor.bit_count() > 1:
        return None
    if integer_bounds(x)[0] < 0:
        return None
    if isinstance(instr.op, ops.Remainder):
        return b.emit(ops.And(), x, b.full(instr.array, divisor - 1))
    return b.emit(ops.ShiftRightLogical(), x, b.full(instr.array, divisor.bit_length() - 1))


@rule(ops.And)
def drop_idle_mask(instr: Instruction, b: Builder) -> Instruction | None:
    """x & 255 -> x, where x is known to have no other bits"""
    x, mask = instr.operands[0], uniform_value(instr.operands[1])
    if not mask:
        return None
    low, high = integer_bounds(x)
    return x if low >= 0 and not ((1 << high.bit_length()) - 1) & ~int(mask) else None


@rule(ops.And, ops.Or, ops.Xor)
def combine_with_complement(instr: Instruction, b: Builder) -> Instruction | None:
    """x & ~x -> 0, and x | ~x -> ~0"""
    for x, y in (instr.operands, instr.operands[::-1]):
        if type(y.op) is ops.Not and y.operands[0] is x:
            return b.full(instr.array, 0 if isinstance(instr.op, ops.And) else all_ones(instr.array.type))
    return None


def _is_multiple(x: Instruction, divisor: Instruction) -> bool:
    """Whether both are integer constants, and the second divides the first."""
    if not x.array.type.is_integer:
        return False
    whole, part = uniform_value(x), uniform_value(divisor)
    return whole is not None and bool(part) and whole % part == 0
