"""Recognising a comparator that orders elements by keys, so that a sort need not call it."""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.graph import Computation, Instruction


class Key(NamedTuple):
    """`value` belongs to the comparator, and depends only on the first of the two elements that it compares."""

    value: Instruction
    descending: bool
    is_total: bool  # for floats: whether -0 precedes +0, and NaNs are told apart by their bits


def keys_of(comparator: Computation) -> list[Key] | None:
    """The keys, the most significant first, or None if it is not known to compare them lexicographically."""
    matcher, keys = _Matcher(comparator), []
    test = comparator.root
    while found := matcher.tie_break(test):
        key, test = found
        keys.append(key)
    last = matcher.strict(test)
    return [*keys, last] if last else None


class _Matcher:
    def __init__(self, comparator: Computation) -> None:
        self.sides: dict[Instruction, frozenset[int]] = {}  # which of the two elements each value depends on
        self.forms: dict[Instruction, int] = {}  # equal for values that are computed alike, on whichever side
        numbers: dict[object, int] = {}
        for instr in comparator.post_order():
            if isinstance(instr.op, ops.Parameter):
                form: object = instr.op.number // 2
                self.sides[instr] = frozenset([instr.op.number % 2])
            else:
                form = (instr.op, instr.shape, *(self.forms[x] for x in instr.operands))
                self.sides[instr] = frozenset[int]().union(*(self.sides[x] for x in instr.operands))
            self.forms[instr] = numbers.setdefault(form, len(numbers))

    def strict(self, test: Instruction) -> Key | None:
        """f(a) < f(b), or f(a) > f(b)"""
        return self._compared(test, Direction.LT, Direction.GT)

    def tie_break(self, test: Instruction) -> tuple[Key, Instruction] | None:
        """One key, and the test that decides where it is equal."""
        ways: list[tuple[Instruction, Instruction, Direction, Instruction]] = []
        if isinstance(test.op, ops.Or):
            for first, both in (test.operands, test.operands[::-1]):
                if isinstance(both.op, ops.And):
                    ways += [(first, tie, Direction.EQ, rest) for tie, rest in (both.operands, both.operands[::-1])]
        elif isinstance(test.op, ops.Select):
            tie, on_true, on_false = test.operands
            ways = [(on_false, tie, Direction.EQ, on_true), (on_true, tie, Direction.NE, on_false)]
        for first, tie, direction, rest in ways:
            key, tied = self.strict(first), self._compared(tie, direction)
            if key and tied and self.forms[key.value] == self.forms[tied.value] and first.op.type is tie.op.type:
                return key, rest
        return None

    def _compared(self, test: Instruction, *directions: Direction) -> Key | None:
        if not isinstance(test.op, ops.Compare) or test.op.direction not in directions:
            return None
        x, y = test.operands
        is_swapped = self.sides[x] == {1}
        if is_swapped:
            x, y = y, x
        if self.sides[x] != {0} or self.sides[y] != {1} or self.forms[x] != self.forms[y] or x.array.type.is_complex:
            return None
        return Key(x, (test.op.direction is Direction.GT) != is_swapped, test.op.type is Ordering.TOTALORDER)
