"""Rules for choices."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import PRED
from hlo_tools.passes.patterns import same_number, uniform_value
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.simplify.algebraic.comparisons import GREATER, LESS, orders_where

RULES = Rules()
rule = RULES.rule


@rule(ops.Select)
def decide_select(instr: Instruction, b: Builder) -> Instruction | None:
    """select(true, x, y) -> x, and select(p, x, x) -> x"""
    predicate, x, y = instr.operands
    if x is y:
        return x
    value = uniform_value(predicate)
    return None if value is None else x if value else y


@rule(ops.Select)
def swap_choices(instr: Instruction, b: Builder) -> Instruction | None:
    """select(not p, x, y) -> select(p, y, x)"""
    predicate, x, y = instr.operands
    return b.emit(instr.op, predicate.operands[0], y, x) if isinstance(predicate.op, ops.Not) else None


@rule(ops.Select)
def merge_selects(instr: Instruction, b: Builder) -> Instruction | None:
    """select(p, select(p, x, _), y) -> select(p, x, y), and likewise on the other side"""
    predicate, x, y = instr.operands

    def decided(choice: Instruction, side: int) -> Instruction:
        return (
            choice.operands[side] if isinstance(choice.op, ops.Select) and choice.operands[0] is predicate else choice
        )

    choices = decided(x, 1), decided(y, 2)
    return b.emit(instr.op, predicate, *choices) if choices != (x, y) else None


@rule(ops.Select)
def select_to_logic(instr: Instruction, b: Builder) -> Instruction | None:
    """select(p, q, false) -> p and q, select(p, true, q) -> p or q, and select(p, false, true) -> not p"""
    predicate, x, y = instr.operands
    if instr.array.type is not PRED or predicate.array.dims != instr.array.dims:
        return None
    if uniform_value(y) is False:
        return b.emit(ops.And(), predicate, x)
    if uniform_value(x) is False and uniform_value(y) is True:
        return b.emit(ops.Not(), predicate)
    return b.emit(ops.Or(), predicate, y) if uniform_value(x) is True else None


@rule(ops.Select)
def select_to_convert(instr: Instruction, b: Builder) -> Instruction | None:
    """select(p, 1, 0) -> convert(p)"""
    predicate, x, y = instr.operands
    if instr.array.type.is_complex or predicate.array.dims != instr.array.dims:
        return None
    return (
        b.convert(predicate, instr.array.type) if uniform_value(x) == 1 and same_number(uniform_value(y), 0) else None
    )


@rule(ops.Select)
def select_to_extreme(instr: Instruction, b: Builder) -> Instruction | None:
    """select(x < y, x, y) -> min(x, y), and select(x == y, x, y) -> y, for integers"""
    test, x, y = instr.operands
    if not isinstance(test.op, ops.Compare) or set(test.operands) != {x, y} or not instr.array.type.is_integer:
        return None
    if_less, if_greater = (order in orders_where(test, x) for order in (LESS, GREATER))
    if if_less == if_greater:
        return x if if_less else y
    return b.emit(ops.Minimum() if if_less else ops.Maximum(), x, y)


@rule(ops.Select)
def decide_extreme_in_select(instr: Instruction, b: Builder) -> Instruction | None:
    """select(x < y, min(x, y), z) -> select(x < y, x, z), for integers, and likewise on the other side"""
    test, *choices = instr.operands
    if type(test.op) is not ops.Compare or not instr.array.type.is_integer:
        return None
    for side, choice in enumerate(choices):
        if type(choice.op) in (ops.Maximum, ops.Minimum) and set(choice.operands) == set(test.operands):
            x, y = choice.operands
            possible = {order for order in (LESS, GREATER) if (order in orders_where(test, x)) != side}
            if len(possible) < 2:
                choices[side] = x if (LESS in possible) == isinstance(choice.op, ops.Minimum) else y
                return b.emit(instr.op, test, *choices)
    return None
