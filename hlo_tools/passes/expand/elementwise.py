"""Elementwise ops that hardware seldom has: the logistic function, and comparison in a total or weak order."""

from __future__ import annotations

import math

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, not_equal, select
from hlo_tools.ir.attributes import Ordering
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import U8, Specials
from hlo_tools.passes.expand.bit_patterns import to_bits
from hlo_tools.passes.rewriting import rule_pass
from hlo_tools.passes.shorthands import at_least_f32

LOGISTIC_RULES = rule_pass(
    "logistic-expander", "Rewrite each `logistic` as an exponential and a division, in f32 or wider.", forced=True
)
COMPARISON_RULES = rule_pass(
    "comparison-expander", "Rewrite each `compare` of floats in the total order as one of integers.", forced=True
)
WEAK_ORDER_RULES = rule_pass(
    "weak-order-expander", "Rewrite each `compare` in the weak order as one in the total order.", forced=True
)


@LOGISTIC_RULES.rule(ops.Logistic, static_only=True)
def expand_logistic(instr: Instruction[ops.Logistic], b: Builder) -> Instruction | None:
    """logistic(x) -> 1 / (1 + exp(-x)), or exp(x) / (1 + exp(x)) below 0, where the first would overflow"""
    x, exp = at_least_f32(b, instr.operands[0]), ops.Exponential(instr.op.result_accuracy)
    if x.array.type.is_complex:
        return 1 / (1 + b.emit(exp, b.emit(ops.Negate(), x)))
    small = b.emit(exp, b.emit(ops.Negate(), b.emit(ops.Abs(), x)))
    numerator = select(x < 0, small, 1)
    return b.convert(numerator / (1 + small), instr.array.type)


@COMPARISON_RULES.rule(ops.Compare, static_only=True)
@WEAK_ORDER_RULES.rule(ops.Compare, static_only=True)
def compare_canonical_values(instr: Instruction[ops.Compare], b: Builder) -> Instruction | None:
    """compare(x, y), order=WEAK -> compare(canonical(x), canonical(y)), type=TOTALORDER"""
    if instr.op.type is not Ordering.WEAKORDER:
        return None
    operands = [_canonical(b, at_least_f32(b, x)) for x in instr.operands]
    return b.emit(ops.Compare(instr.op.direction, Ordering.TOTALORDER), *operands)


def _canonical(b: Builder, x: Instruction) -> Instruction:
    """`x` with +0 for each zero, and one positive NaN for each NaN."""
    unsigned_zero = select(equal(x, 0), 0, x)
    return select(not_equal(x, x), math.nan, unsigned_zero)


@COMPARISON_RULES.rule(ops.Compare, static_only=True)
def compare_keys(instr: Instruction[ops.Compare], b: Builder) -> Instruction | None:
    """compare(x, y), type=TOTALORDER -> compare(key(x), key(y))"""
    if instr.op.type is not Ordering.TOTALORDER:
        return None
    return b.compare(instr.op.direction, *(_order_key(b, x) for x in instr.operands))


def _order_key(b: Builder, x: Instruction) -> Instruction:
    """Unsigned integers in the floats' order. Negative floats get the lower half, with the largest magnitude first."""
    type, bits = x.array.type, to_bits(b, x)
    assert type.format is not None
    if not type.format.signed:
        return bits
    sign, bits = 1 << (type.bits - 1), b.convert(bits, U8) if type.bits < 8 else bits
    lower = b.emit(ops.Not(), bits)
    if type.format.specials is Specials.NAN_NEGATIVE_ZERO:  # the pattern of -0 is NaN, which wraps round to the front
        lower = lower + 1
    lower, upper = lower & (sign - 1), bits | sign
    return select(bits >= sign, lower, upper)
