"""Applying items that have been sorted by their keys. Those of one key make a segment, which one thread applies."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlo_tools.analysis.affine import ZERO, Index, Point
from hlo_tools.backend.emit.elements import Element, flatten, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.scatter.updates import Scatter
from hlo_tools.backend.loop_ir.nodes import BOOL, Value

_FEW = 2  # items that are loaded together at the end of a segment

SortedItems = Callable[[Value], tuple[Value, Value]]  # the key and the number of the item of a rank


class Segments:
    """Of one row, which has `count` sorted items. A thread applies `width` adjacent points of the free dimensions.

    In a long segment it loads `prefetch` items before it applies any, so that it waits for memory once for them all.
    """

    def __init__(
        self, e: Emitter, scatter: Scatter, row: Point, items: SortedItems, count: Value, width: int, prefetch: int
    ) -> None:
        self.e, self.b, self.scatter, self.row, self.items, self.count = e, e.b, scatter, row, items, count
        self.width, self.prefetch = width, prefetch

    def apply_if_first(self, rank: Value, column: Index) -> None:
        """`column` counts groups of `width` points. Where only the last update counts, that one is the first."""
        e, b, scatter = self.e, self.b, self.scatter
        key, _ = self.items(rank)
        is_first = ~self._has_key(rank + (1 if scatter.overwrites else -1), key)
        with b.when(b.compare("ne", key, scatter.key_count) & is_first):
            free, results = [column * self.width + n for n in range(self.width)], e.results(scatter.body)
            place = e.variable(key, scatter.key_count)
            targets = [scatter.target_of_key(place, scatter.source(self.row, ZERO, index)) for index in free]
            old = [[e.load(result, target) for result in results] for target in targets]
            new = self._applied(old, self._load(rank, free)) if scatter.overwrites else self._walk(rank, key, free, old)
            for number, result in enumerate(results):
                for target, elements in zip(targets, new, strict=True):
                    e.store(result, target, elements[number])

    def _walk(self, first: Value, key: Value, free: list[Index], old: list[list[Element]]) -> list[list[Element]]:
        b = self.b

        def elements(parts: Sequence[Value]) -> list[list[Element]]:
            remaining = iter(parts)
            return [[tuple(next(remaining) for _ in element) for element in point] for point in old]

        def many(state: Sequence[Value]) -> list[Value]:
            totals = elements(state[1:])
            for updates in [self._load(state[0] + n, free) for n in range(self.prefetch)]:
                totals = self._applied(totals, updates)
            return [state[0] + self.prefetch, *_parts(totals)]

        def few(state: Sequence[Value]) -> list[Value]:
            """An item past the end of the segment is replaced by the first, and its effect is dropped."""
            rank, *parts = state
            inside = [b.constant(BOOL, True), *(self._has_key(rank + n, key) for n in range(1, count))]
            loaded = [self._load(b.select(holds, rank + n, rank), free) for n, holds in enumerate(inside)]
            for holds, updates in zip(inside, loaded, strict=True):
                applied = _parts(self._applied(elements(parts), updates))
                parts = list(select_element(b, holds, tuple(applied), tuple(parts)))
            return [rank + count, *parts]

        state: Sequence[Value] = [first, *_parts(old)]
        count = min(self.prefetch, _FEW)
        if self.prefetch > count:
            state = b.while_loop(state, lambda now: self._has_key(now[0] + self.prefetch - 1, key), many)
        return elements(b.while_loop(state, lambda now: self._has_key(now[0], key), few)[1:])

    def _has_key(self, rank: Value, key: Value) -> Value:
        is_inside = self.b.compare("ult", rank, self.count)
        return is_inside & self.b.compare("eq", self.items(self.b.select(is_inside, rank, 0))[0], key)

    def _load(self, rank: Value, free: list[Index]) -> list[list[Element]]:
        scatter = self.scatter
        item = self.e.variable(self.items(rank)[1], scatter.count(scatter.items))
        return [scatter.read(self.e, scatter.source(self.row, item, index)) for index in free]

    def _applied(self, totals: list[list[Element]], updates: list[list[Element]]) -> list[list[Element]]:
        return [self.scatter.combined(self.e, *pair) for pair in zip(totals, updates, strict=True)]


def _parts(points: list[list[Element]]) -> list[Value]:
    return [part for elements in points for part in flatten(elements)]
