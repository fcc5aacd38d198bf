"""Rules for comparisons. A comparison is the set of the orders of x and y at which it holds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Set

from hlo_tools.analysis.ranges import value_range
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import PRED
from hlo_tools.passes.patterns import uniform_value
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.simplify.algebraic.facts import is_limited_by

RULES = Rules()
rule = RULES.rule

LESS, EQUAL, GREATER, UNORDERED = -1, 0, 1, 2  # the sign of x - y; a NaN is neither less, equal nor greater
HOLDS_AT = {
    Direction.LT: {LESS},
    Direction.LE: {LESS, EQUAL},
    Direction.EQ: {EQUAL},
    Direction.NE: {LESS, GREATER, UNORDERED},
    Direction.GE: {EQUAL, GREATER},
    Direction.GT: {GREATER},
}
_ORDERED = frozenset({LESS, EQUAL, GREATER})
_ANY_ORDER = _ORDERED | {UNORDERED}


@rule(ops.Compare)
def decide_comparison(instr: Instruction[ops.Compare], b: Builder) -> Instruction | None:
    """iota < 0, abs(x) < 0, min(x, y) > x, ... -> false or true. For floats x <= x stays, since x may be NaN."""
    x, y = instr.operands
    if _is_numeric(instr):
        possible = _possible_orders(x, y)
    elif x is y and not x.array.type.is_complex:
        possible = {EQUAL}
    else:
        return None
    holds = HOLDS_AT[instr.op.direction]
    return b.full(instr.array, possible <= holds) if possible <= holds or possible.isdisjoint(holds) else None


@rule(ops.IsFinite)
def decide_finite(instr: Instruction, b: Builder) -> Instruction | None:
    """is-finite(convert(i)) -> true, and likewise for whatever has finite bounds and is never NaN"""
    low, high, may_be_nan = value_range(instr.operands[0])
    return None if may_be_nan or max(-low, high) == float("inf") else b.full(instr.array, True)


@rule(ops.Compare)
def compare_with_truth(instr: Instruction[ops.Compare], b: Builder) -> Instruction | None:
    """p == true -> p, and p == false -> not p"""
    p, direction = instr.operands[0], instr.op.direction
    if p.array.type is not PRED or direction not in (Direction.EQ, Direction.NE):
        return None
    if (value := uniform_value(instr.operands[1])) is None:
        return None
    return p if value == (direction is Direction.EQ) else b.emit(ops.Not(), p)


@rule(ops.Compare)
def compare_converted_truth(instr: Instruction[ops.Compare], b: Builder) -> Instruction | None:
    """convert(p) != 0 -> p, and likewise for any comparison of a converted pred with a constant"""
    match instr.operands:
        case [Instruction(ops.Convert(), [p]) as x, y] if p.array.type is PRED and x.array.type.bits >= 8:
            if not x.array.type.is_integer or (value := uniform_value(y)) is None:
                return None
            if_false, if_true = (_order(bit, value) in HOLDS_AT[instr.op.direction] for bit in (0, 1))
            return None if if_false == if_true else p if if_true else b.emit(ops.Not(), p)
    return None


@rule(ops.Compare)
def compare_with_own_extreme(instr: Instruction[ops.Compare], b: Builder) -> Instruction | None:
    """max(x, y) > x -> y > x, and min(x, y) == x -> y >= x"""
    for extreme, x in (instr.operands, instr.operands[::-1]):
        if type(extreme.op) in (ops.Maximum, ops.Minimum) and x in extreme.operands and _is_numeric(instr):
            y = extreme.operands[extreme.operands[0] is x]
            # Where y loses, the extreme equals x. Elsewhere it is y.
            loses = LESS if isinstance(extreme.op, ops.Maximum) else GREATER
            holds = orders_where(instr, extreme)
            if direction := _direction(holds | {loses} if EQUAL in holds else holds - {loses}, _orders_of(instr)):
                return b.emit(instr.op.replace(direction=direction), y, x)
    return None


@rule(ops.Not)
def invert_comparison(instr: Instruction, b: Builder) -> Instruction | None:
    """not(x == y) -> x != y, and not(x < y) -> x >= y where there is no NaN"""
    test = instr.operands[0]
    if not isinstance(test.op, ops.Compare) or len(test.users) > 1:
        return None
    opposite = _direction(_ANY_ORDER - HOLDS_AT[test.op.direction], _orders_of(test))
    return b.emit(test.op.replace(direction=opposite), *test.operands) if opposite else None


@rule(ops.And, ops.Or)
def merge_comparisons(instr: Instruction, b: Builder) -> Instruction | None:
    """x < 3 and x < 9 -> x < 3, and x < y or x == y -> x <= y"""
    first, second = instr.operands
    if type(first.op) is not ops.Compare or type(second.op) is not ops.Compare:
        return None
    if first.op.type is not second.op.type or not (cases := _joint_orders(first, second)):
        return None
    combine: Callable[[bool, bool], bool] = operator.and_ if isinstance(instr.op, ops.And) else operator.or_
    truths = [combine(p in HOLDS_AT[first.op.direction], q in HOLDS_AT[second.op.direction]) for p, q in cases]
    if len(set(truths)) == 1:
        return b.full(instr.array, truths[0])
    for test, orders in zip(instr.operands, zip(*cases, strict=True), strict=True):
        for direction in (test.op.direction, *HOLDS_AT):
            if [order in HOLDS_AT[direction] for order in orders] == truths:
                is_same = direction is test.op.direction
                return test if is_same else b.emit(test.op.replace(direction=direction), *test.operands)
    return None


def orders_where(test: Instruction[ops.Compare], left: Instruction) -> set[int]:
    """The orders at which the test holds, of `left`, which is either operand, and the other one."""
    holds = HOLDS_AT[test.op.direction]
    return holds if test.operands[0] is left else set(map(_reversed, holds))


def _joint_orders(first: Instruction[ops.Compare], second: Instruction[ops.Compare]) -> list[tuple[int, int]]:
    """The pairs of orders that two comparisons can find at once, or none if they are not known to be related."""
    (x, c), (y, d) = first.operands, second.operands
    if (x, c) in ((y, d), (d, y)):
        return [(order, order if x is y else _reversed(order)) for order in sorted(_orders_of(first))]
    if x is not y or not _is_numeric(first):
        return []
    low, high = uniform_value(c), uniform_value(d)
    if low is None or high is None or low != low or high != high:
        return []
    step = _order(high, low)
    between = [(EQUAL, -step), (step, -step), (step, EQUAL)]
    return between + [(order, order) for order in sorted(_orders_of(first) - {EQUAL})]


def _possible_orders(x: Instruction, y: Instruction) -> set[int]:
    left, right = value_range(x), value_range(y)
    lowest = EQUAL if is_limited_by(y, x) else LESS
    highest = EQUAL if is_limited_by(x, y) else GREATER
    orders = set(range(max(lowest, _order(left.low, right.high)), min(highest, _order(left.high, right.low)) + 1))
    return orders | {UNORDERED} if left.may_be_nan or right.may_be_nan else orders


def _direction(holds: Set[int], possible: Iterable[int]) -> Direction | None:
    """The comparison that holds at just these of the possible orders."""
    return next((d for d, at in HOLDS_AT.items() if (at ^ holds).isdisjoint(possible)), None)


def _orders_of(test: Instruction[ops.Compare]) -> Set[int]:
    type = test.operands[0].array.type
    return _ANY_ORDER if type.is_complex or (type.is_float and _is_numeric(test)) else _ORDERED


def _is_numeric(test: Instruction[ops.Compare]) -> bool:
    """Whether it goes by the values of real numbers. The other orders of floats give NaN a place."""
    type = test.operands[0].array.type
    return not type.is_inexact or (type.is_float and test.op.type not in (Ordering.TOTALORDER, Ordering.WEAKORDER))


def _order(x: float, y: float) -> int:
    return (x > y) - (x < y)


def _reversed(order: int) -> int:
    return order if order == UNORDERED else -order
