"""Proving pairs of values equal from the parameters up, and merging each, as in SAT sweeping.

Once a pair is merged, its users are one value by hash-consing, so only the places that changed reach the solver.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from hlo_tools.debug.proof.cuts import are_far_apart
from hlo_tools.debug.proof.evaluation import mismatches
from hlo_tools.debug.proof.induction import Slot, equal_slots
from hlo_tools.debug.proof.pairs import Pair, namesakes, partners
from hlo_tools.debug.proof.questions import Doubt, Effort, doubt_of
from hlo_tools.debug.proof.simulation import LookAlikes, Simulation
from hlo_tools.debug.proof.value_graph import ValueGraph
from hlo_tools.debug.proof.values import Function, Loop, Value, cone, leaves_nan_bits_open, nan_bits_observed
from hlo_tools.ir.graph import post_order
from hlo_tools.ir.shapes import ArrayShape

# Each is tried only after those before it.
EFFORTS = (
    Effort(private=24, shared=0, unroll=0, seconds=1, exact=False),
    Effort(private=32, shared=4, unroll=0, seconds=1, exact=False),
    Effort(private=48, shared=12, unroll=32, seconds=2, exact=True, points=8),
    Effort(private=200, shared=64, unroll=0, seconds=5, exact=True),
    Effort(private=2000, shared=2000, unroll=32, seconds=float("inf"), exact=True),
)
_MAX_WASTED = 2  # questions, after which the first sweep leaves the rest to those that simulate
_MAX_FAILURES = 3  # in a row, above which nothing is tried: most likely all of it depends on the first


class Sweeper:
    def __init__(self, graph: ValueGraph, *, finite: bool) -> None:
        self.graph, self.finite = graph, finite
        self.level = 0  # the last of the efforts that may be tried
        self.relies_on_open_nans = False  # something sees the bits of a NaN that other arithmetic now gives
        self.depth = 0  # of inductions within each other
        self.doubts: dict[Pair, Doubt] = {}  # of the pairs that are still open, in the order in which they were met
        self._answers: dict[tuple[Value, Value, bool, int], Doubt | None] = {}
        self._equal_slots: dict[tuple[Value, Value, bool, int], set[tuple[int, int]]] = {}
        self.simulation = Simulation(graph.limit)
        self.used: set[Slot] = set()

    def sweep(self, goals: Sequence[Pair], *, strict: bool = False) -> list[Pair]:
        """For each goal, two values that equal its own, and that are one if it is proved. `strict` counts NaN bits."""
        if not (open_goals := [(x, y) for x, y in goals if x is not y]):
            return list(goals)
        images = _Sweep(self, open_goals, strict).run()
        return [(x, y) if x is y else (images.of(x), images.of(y)) for x, y in goals]

    def proves(self, goals: Sequence[Pair], *, strict: bool) -> list[bool]:
        return [x is y for x, y in self.sweep(goals, strict=strict)]

    def are_plainly_equal(self, x: Value, y: Value, strict: bool) -> bool | None:
        """What can be told with no question about their elements; None if nothing."""
        if x is y or self._are_congruent(x, y, strict):
            return True
        if x.array.dynamic or min(x.array.dims, default=0) < 0:
            return False
        if not x.array.size:
            return True
        left, right = (self.graph.constants.of(z) if x.is_constant and y.is_constant else None for z in (x, y))
        return None if left is None or right is None else self._are_equal_constants(x, y, left, right, strict)

    def are_equal_elements(self, x: Value, y: Value, strict: bool, share: float) -> bool:
        """One question may take that share of the time that is left."""
        for level, effort in enumerate(EFFORTS[: self.level + 1]):
            if not effort.exact and are_far_apart(x, y, effort.private):
                continue
            if (key := (x, y, strict, level)) not in self._answers:
                limited = effort._replace(seconds=min(effort.seconds, self.graph.limit.left * share))
                self._answers[key] = doubt_of(self.graph, x, y, limited, strict=strict, finite=self.finite)
            if (doubt := self._answers[key]) is None:
                self.doubts.pop((x, y), None)
                return True
            self.doubts[x, y] = doubt
        return False

    def _are_equal_constants(self, x: Value, y: Value, left: Any, right: Any, strict: bool) -> bool:
        if left.tobytes() == right.tobytes() or not (strict or mismatches(left, right).any()):
            return True
        self.doubts[x, y] = Doubt("they are different constants")
        return False

    def _are_congruent(self, x: Value, y: Value, strict: bool) -> bool:
        """Whether they come from equal operands, through callees that can be proved equal."""
        first, second = x.producer, y.producer
        if not first.op.callee_fields or type(first.op) is not type(second.op):
            return False
        if type(first.op) is Loop:
            if (key := (first, second, strict, self.level)) not in self._equal_slots:
                self._equal_slots[key] = equal_slots(self, first, second, self.used, strict)
            return (x.op.index, y.op.index) in self._equal_slots[key]
        callees = iter(second.functions)
        if (first.operands, first.shape, first.detail) != (second.operands, second.shape, second.detail):
            return False
        if len(first.functions) != len(second.functions) or (x is not first and x.op != y.op):
            return False
        renamed = first.op.map_callees(lambda _: next(callees))
        return renamed == second.op and all(
            map(self._are_equal_functions, first.functions, second.functions, [strict] * len(first.functions))
        )

    def _are_equal_functions(self, f: Function, g: Function, strict: bool) -> bool:
        if f.parameters != g.parameters or [x.shape for x in f.results] != [x.shape for x in g.results]:
            return False
        goals = list(zip(f.results, g.results, strict=True))
        return all(self.proves(goals, strict=strict or f.sees_nan_bits or g.sees_nan_bits))


class _Sweep:
    """One pass over the values. The first goes by structure alone, which is all that a few rewrites need."""

    def __init__(self, sweeper: Sweeper, goals: list[Pair], strict: bool) -> None:
        self.sweeper, self.images = sweeper, _Images(sweeper.graph)
        self.goals = {frozenset(pair) for pair in goals}
        left, right = (cone(side) for side in zip(*goals, strict=True))
        self.sides = set(left), set(right)
        self.values = sorted(self.sides[0] | self.sides[1], key=lambda x: x.serial)
        roots = [x for pair in goals for x in pair] if strict else []
        self.reached = nan_bits_observed(self.values, roots, through_arithmetic=True)
        self.observed = nan_bits_observed(self.values, roots, through_arithmetic=False) if self.reached else set()
        private = [x for x in left if x not in self.sides[1]], [y for y in right if y not in self.sides[0]]
        self.partners = partners(goals + (namesakes(*private) if sweeper.level else []))
        self.look_alikes = [LookAlikes(sweeper.simulation) for _ in self.sides]
        self.shared = LookAlikes(sweeper.simulation)
        self.seen: list[set[Value]] = [set(), set()]  # the images of each side so far
        self.failures: dict[Value, int] = {}  # in a row, up to each value
        self.wasted = 0  # questions that proved nothing
        results = (x for x in self.values if x.producer is not x and type(x.producer.op) is Loop)
        sweeper.used.update((x.producer.op, x.op.index) for x in results)

    def run(self) -> _Images:
        for value in self.values:
            self.failures[value] = max([self.failures[x] for x in value.operands], default=0)
            for partner in self.partners.get(value, ()):
                self._try(partner, value)
            if self.sweeper.level and isinstance(value.shape, ArrayShape):
                self._meet_look_alikes(value)
            elif self.wasted > _MAX_WASTED and not self.sweeper.level:
                break
        return self.images

    def _meet_look_alikes(self, value: Value) -> None:
        """Among the other side's values that have no equal yet, and among the shared ones with the same op."""
        if value in self.sides[0] and value in self.sides[1]:
            for seen in self.seen:
                seen.add(self.images.of(value))
            self.shared.add(value, self.images.of(value))
            return
        own, other = (0, 1) if value in self.sides[0] else (1, 0)
        if (image := self.images.of(value)) not in self.seen[other]:
            untried = (x for x in self.look_alikes[other].of(image) if x not in self.partners.get(value, ()))
            single = (x for x in untried if self.images.of(x) not in self.seen[own])
            twins = (x for x in self.shared.of(image) if x.op == value.op and type(x.producer.op) is not Loop)
            if not any(self._try(partner, value) for partner in itertools.chain(single, twins)):
                self.look_alikes[own].add(value, image)
        self.seen[own].add(self.images.of(value))

    def _try(self, older: Value, newer: Value) -> bool:
        sweeper, x, y = self.sweeper, self.images.fresh(older), self.images.fresh(newer)
        is_open = not x.array.type.is_inexact or (leaves_nan_bits_open(older) and leaves_nan_bits_open(newer))
        strict = not is_open and not self.observed.isdisjoint((older, newer))
        if (is_equal := sweeper.are_plainly_equal(x, y, strict)) is None:
            is_goal = frozenset((older, newer)) in self.goals
            if not (is_goal and sweeper.level == len(EFFORTS) - 1) and not self._is_promising(x, y, newer):
                return False
            is_equal = sweeper.are_equal_elements(x, y, strict, share=1 / 2 if is_goal else 1 / 6)
            self.wasted += not is_equal
            self.failures[newer] += 1
        if is_equal:
            self.images.merge(older, newer)
            self.failures[newer] = 0
            is_reached = x.array.type.is_inexact and not self.reached.isdisjoint((older, newer))
            sweeper.relies_on_open_nans |= is_reached and not strict and x is not y
        return is_equal

    def _is_promising(self, x: Value, y: Value, newer: Value) -> bool:
        sweeper = self.sweeper
        if self.failures[newer] >= _MAX_FAILURES + sweeper.level // 2:
            return False
        return not sweeper.level or sweeper.finite or not sweeper.simulation.differ(x, y)


class _Images:
    """What each value has become by the merges below it."""

    def __init__(self, graph: ValueGraph) -> None:
        self._graph = graph
        self._images: dict[Value, Value] = {}
        self._merged: set[Value] = set()

    def of(self, value: Value) -> Value:
        images = self._images
        if value not in images:
            for x in post_order([value], lambda y: [z for z in y.operands if z not in images]):
                images[x] = self._graph.remade(x, tuple([images[operand] for operand in x.operands]))
        return images[value]

    def fresh(self, value: Value) -> Value:
        """An operand may have been merged since its image was made."""
        for x in (value.producer, value):
            if x not in self._merged:
                self._images.pop(x, None)
        return self.of(value)

    def merge(self, x: Value, y: Value) -> None:
        """The newer gives way, since its users are yet to come. If it has already, the older's users are redone."""
        kept, dropped = (x, y) if x.serial < y.serial else (y, x)
        if dropped in self._merged and kept not in self._merged and self._images[kept] is not self._images[dropped]:
            kept, dropped = dropped, kept
            self._images = {
                z: image for z, image in self._images.items() if z in self._merged or z.serial < dropped.serial
            }
        self._images[dropped] = self._images[kept]
        self._merged.add(dropped)
