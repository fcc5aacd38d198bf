"""Proving pairs of values equal from the parameters up, and merging each, as in SAT sweeping.

Once a pair is merged, its users are one value by hash-consing, so only the places that changed reach the solver.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlo_tools.debug.proof.evaluation import mismatches
from hlo_tools.debug.proof.induction import equal_slots
from hlo_tools.debug.proof.pairs import Pair, candidates, namesakes
from hlo_tools.debug.proof.questions import Doubt, Effort, doubt_of
from hlo_tools.debug.proof.value_graph import ValueGraph
from hlo_tools.debug.proof.values import Function, Loop, Value, cone, nan_bits_observed
from hlo_tools.ir.graph import post_order

# Each is tried only after those before it.
EFFORTS = (
    Effort(private=24, shared=0, unroll=0, seconds=1, exact=False),
    Effort(private=32, shared=4, unroll=0, seconds=1, exact=False),
    Effort(private=48, shared=12, unroll=32, seconds=2, exact=True, points=8),
    Effort(private=200, shared=64, unroll=0, seconds=5, exact=True),
    Effort(private=2000, shared=2000, unroll=32, seconds=float("inf"), exact=True),
)
_MAX_HEIGHT = 3  # a pair is tried if fewer unproved ones than this lie in a row below it


class Sweeper:
    def __init__(self, graph: ValueGraph, *, finite: bool) -> None:
        self.graph, self.finite = graph, finite
        self.level = 0  # the last of the efforts that may be tried
        self.depth = 0  # of inductions within each other
        self.doubts: dict[Pair, Doubt] = {}  # of the pairs that are still open, in the order in which they were met
        self._answers: dict[tuple[Value, Value, bool, int], Doubt | None] = {}
        self._equal_slots: dict[tuple[Value, Value, bool, int], set[tuple[int, int]]] = {}
        self._used: set[Value] = set()

    def sweep(self, goals: Sequence[Pair], *, strict: bool = False) -> list[Pair]:
        """For each goal, two values that equal its own, and that are one if it is proved. `strict` counts NaN bits."""
        if not (open_goals := [(x, y) for x, y in goals if x is not y]):
            return list(goals)
        values = cone(roots := [x for pair in open_goals for x in pair])
        self._used.update(values)
        observed = nan_bits_observed(values, roots if strict else ())
        images, heights = _Images(self.graph), dict[Pair, int]()
        is_last = self.level == len(EFFORTS) - 1
        for pair, below in candidates(open_goals + (namesakes(open_goals) if self.level else [])).items():
            x, y = map(images.fresh, pair)
            height = 1 + max((heights.get(lower, 0) for lower in below), default=0)
            is_worth_trying = height <= _MAX_HEIGHT + self.level // 2 or (is_last and pair in open_goals)
            is_strict = not observed.isdisjoint(pair) and x.array.type.is_inexact
            if x is y or (is_worth_trying and self._are_equal(x, y, is_strict, pair in open_goals)):
                images.merge(*pair)
            else:
                heights[pair] = height
        return [(x, y) if x is y else (images.of(x), images.of(y)) for x, y in goals]

    def proves(self, goals: Sequence[Pair], *, strict: bool) -> list[bool]:
        return [x is y for x, y in self.sweep(goals, strict=strict)]

    def _are_equal(self, x: Value, y: Value, strict: bool, is_goal: bool) -> bool:
        if x.array.dynamic or y.array.dynamic or min(x.array.dims, default=0) < 0:
            return self._are_congruent(x, y, strict)
        if not x.array.size or self._are_congruent(x, y, strict):
            return True
        left, right = self.graph.constants.of(x), self.graph.constants.of(y) if x.is_constant else None
        if left is not None and right is not None:
            return self._are_equal_constants(x, y, left, right, strict)
        for level, effort in enumerate(EFFORTS[: self.level + 1]):
            if (key := (x, y, strict, level)) not in self._answers:
                share = effort._replace(seconds=min(effort.seconds, self.graph.limit.left / (2 if is_goal else 6)))
                self._answers[key] = doubt_of(self.graph, x, y, share, strict=strict, finite=self.finite)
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
                self._equal_slots[key] = equal_slots(self, first, second, self._used, strict)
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
        """The newer one gives way, since its users are yet to come, unless it has been merged already."""
        kept, dropped = (x, y) if x.serial < y.serial else (y, x)
        if dropped in self._merged and kept not in self._merged:
            kept, dropped = dropped, kept
        self._images[dropped] = self._images[kept]
        self._merged.add(dropped)
