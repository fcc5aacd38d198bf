"""Proving slots of two loops equal after every iteration, by induction.

The hypothesis gives each slot a value, mostly a variable. Slots that are given one value are claimed to stay equal,
and a slot that is given its initial value is claimed to keep it. Claims that one iteration does not bear out are
dropped until the rest support each other (van Eijk's register correspondence).
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from typing import Protocol

from hlo_tools.debug.proof.pairs import Pair
from hlo_tools.debug.proof.value_graph import ValueGraph
from hlo_tools.debug.proof.values import Loop, Value
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.graph import post_order

Slot = tuple[Loop, int]

_FIXED = -1  # the class of a slot that keeps its initial value; any other class is named by a slot in it


class Prover(Protocol):
    graph: ValueGraph
    depth: int
    level: int

    def proves(self, goals: Sequence[Pair], *, strict: bool) -> list[bool]: ...


def equal_slots(
    prover: Prover, first: Value, second: Value, used: Container[Slot], strict: bool
) -> set[tuple[int, int]]:
    """The slots of two loops that are equal when both end. It is empty unless they end together."""
    prover.depth += 1
    try:
        loops = _Loops(prover, first, second, strict)
        classes = loops.guess(used)
        counter = loops.counter(classes) if prover.level else None  # its range is a fact from behind the first cut
        found = (counter and loops.refined(classes, counter)) or loops.refined(classes, None)
    finally:
        prover.depth -= 1
    count = len(first.operands)
    keys = [(label, loops.initial[slot]) for slot, label in enumerate(found or ())]
    return {(i, j) for i, key in enumerate(keys[:count]) for j, other in enumerate(keys[count:]) if key == other}


class _Loops:
    """Two loops as one state. The slots of the second are numbered after those of the first."""

    def __init__(self, prover: Prover, first: Value, second: Value, strict: bool) -> None:
        self.prover, self.graph, self.loops = prover, prover.graph, (first, second)
        self.strict = strict or any(function.sees_nan_bits for loop in self.loops for function in loop.functions)
        self.initial, self.count = first.operands + second.operands, len(first.operands)

    def guess(self, used: Container[Slot]) -> list[int]:
        """What each loop keeps fixed or equal by its structure; then pairs across, in order, that start equal."""
        classes = self._structural_classes()
        left, right = (self._live(side, used, classes) for side in (0, 1))
        if len(self.initial) == 2 * self.count:  # most likely nothing moved, and a slot may be live on one side only
            left = sorted({*left, *(classes[slot - self.count] for slot in right)} - {_FIXED})
            right = sorted({*right, *(classes[slot + self.count] for slot in left)} - {_FIXED})
        partners: dict[int, int] = {}
        for wants_same_place in (True, False) if len(self.initial) == 2 * self.count else (False,):
            for slot in right:
                free = (n for n in left if self.initial[n] is self.initial[slot] and n not in partners.values())
                partner = next((n for n in free if not wants_same_place or n == slot - self.count), None)
                if slot not in partners and partner is not None:
                    partners[slot] = partner
        fixed = {self.initial[slot] for slot, label in enumerate(classes) if label == _FIXED}
        single = {*left, *right} - {*partners, *partners.values()}
        partners |= {slot: _FIXED for slot in single if self.initial[slot] in fixed}
        return [partners.get(label, label) for label in classes]

    def refined(self, classes: list[int], counter: _Counter | None) -> list[int] | None:
        """The claims that hold. None if the loops may then end apart, or the counter may leave its range."""
        while True:
            tested = running = self._state(classes)
            if counter is not None:
                if classes[counter.slot] != counter.slot:
                    return None
                tested, running = counter.states(self.graph, self.loops[0], tested)
            following = self._step(running)
            slots = [slot for slot, label in enumerate(classes) if label != slot]
            goals = [(self.initial[n] if classes[n] == _FIXED else following[classes[n]], following[n]) for n in slots]
            halves = zip(self.loops, self._halves(tested), strict=True)
            (left,), (right,) = (self.graph.apply(loop.op.condition, state) for loop, state in halves)
            needs = [(left, right)]
            if counter is not None:
                needs.append((following[counter.slot], counter.clamped(self.graph, following[counter.slot])))
            if not all(self.prover.proves(needs, strict=self.strict)):
                return None
            proved = self.prover.proves(goals, strict=self.strict)
            if all(proved):
                return classes
            failed = {slot for slot, holds in zip(slots, proved, strict=True) if not holds}
            classes = [slot if slot in failed else label for slot, label in enumerate(classes)]

    def counter(self, classes: list[int]) -> _Counter | None:
        """A guess at the range of a slot that a constant bounds and another steps."""
        state = self._state(classes)
        (test,) = self.graph.apply(self.loops[0].op.condition, state)
        slot = next((n for n in range(self.count) if state[n] in test.operands and classes[n] == n), None)
        if slot is None or not isinstance(test.op, ops.Compare) or not state[slot].array.type.is_integer:
            return None
        stepped = self._step(state)[slot]
        known = [x for x in (self.initial[slot], *test.operands, *stepped.operands) if x is not state[slot]]
        numbers = [self.graph.constants.of(x) for x in known]
        if state[slot].array.rank or not isinstance(stepped.op, ops.Add | ops.Subtract) or len(known) != 3:
            return None
        if any(number is None for number in numbers):
            return None
        start, bound, step = map(int, numbers)
        step = step if isinstance(stepped.op, ops.Add) else -step
        stops_at_bound = test.op.direction not in (Direction.LE, Direction.GE)
        low, high = state[slot].array.type.limits
        end = min(max(bound + step - stops_at_bound * (1 if step > 0 else -1), low), high)
        return _Counter(slot, min(start, end), max(start, end))

    def _halves(self, state: list[Value]) -> tuple[list[Value], list[Value]]:
        return state[: self.count], state[self.count :]

    def _state(self, classes: list[int]) -> list[Value]:
        pairs = zip(classes, self.initial, strict=True)
        return [x if label == _FIXED else self.graph.variable(self.prover.depth, label, x.shape) for label, x in pairs]

    def _step(self, state: list[Value]) -> list[Value]:
        halves = zip(self.loops, self._halves(state), strict=True)
        return [x for loop, half in halves for x in self.graph.apply(loop.op.body, half)]

    def _structural_classes(self) -> list[int]:
        """Suppose that all is fixed, and split the classes of each loop until hash-consing bears them out."""
        classes = [_FIXED] * len(self.initial)
        while True:
            firsts: dict[Hashable, int] = {}
            split = [
                _FIXED
                if label == _FIXED and following is initial
                else firsts.setdefault((slot < self.count, label, initial, following), slot)
                for slot, (label, initial, following) in enumerate(
                    zip(classes, self.initial, self._step(self._state(classes)), strict=True)
                )
            ]
            if split == classes:
                return classes
            classes = split

    def _live(self, side: int, used: Container[Slot], classes: list[int]) -> list[int]:
        """The classes on which the condition and the used results depend."""
        loop, first = self.loops[side], side * self.count
        condition, body = loop.functions
        wanted = condition.parameters_read(condition.results)
        wanted |= {slot for slot in range(len(loop.operands)) if (loop.op, slot) in used}
        slots = post_order(wanted, lambda slot: body.parameters_read([body.results[slot]]))
        return sorted({classes[first + slot] for slot in slots} - {_FIXED})


class _Counter:
    """The claim that a slot of the first loop, on which alone its condition depends, stays in a range."""

    def __init__(self, slot: int, low: int, high: int) -> None:
        self.slot, self.low, self.high = slot, low, high

    def clamped(self, graph: ValueGraph, x: Value) -> Value:
        low, high = (graph.scalar(x.array.type, bound) for bound in (self.low, self.high))
        return graph.inferred(ops.Clamp(), low, x, high)

    def states(self, graph: ValueGraph, loop: Value, state: list[Value]) -> tuple[list[Value], list[Value]]:
        """Any state that the condition may see, and any that the body may: one that has passed it."""
        variable = state[self.slot]
        in_range = self.clamped(graph, variable)
        tested = [in_range if x is variable else x for x in state]
        (passes,) = graph.apply(loop.op.condition, tested)
        running = graph.select(passes, in_range, loop.operands[self.slot])
        return tested, [running if x is variable else x for x in state]
