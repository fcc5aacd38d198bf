"""Pairing the instructions of two computations, in time near-linear in their size.

The surest evidence goes first: instructions whose structural hash is unique. Each pair then spreads to neighbours that
look alike, as a text diff grows a run from a unique line. Weaker evidence only gets what is left.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable

from hlo_tools.debug.diff.hashes import Edge, StructuralHashes, inputs
from hlo_tools.ir.graph import Computation, Instruction

_Key = Callable[[StructuralHashes, Instruction], Hashable]
_Pair = tuple[Instruction, Instruction]
_WIDEST_CONTEXT = 4


def match(
    first: StructuralHashes, a: Computation, second: StructuralHashes, b: Computation
) -> dict[Instruction, Instruction]:
    """For each instruction of `a` that has one, its counterpart in `b`."""
    return _Matcher(first, a, second, b).run()


def _full(side: StructuralHashes, x: Instruction) -> Hashable:
    return side.full[x]


def _down(side: StructuralHashes, x: Instruction) -> Hashable:
    return side.down[x]


def _up(side: StructuralHashes, x: Instruction) -> Hashable:
    return side.up[x]


def _label(side: StructuralHashes, x: Instruction) -> Hashable:
    return side.label[x]


def _opcode(side: StructuralHashes, x: Instruction) -> Hashable:
    return str(x.op.opcode)


class _Matcher:
    def __init__(self, first: StructuralHashes, a: Computation, second: StructuralHashes, b: Computation) -> None:
        self._sides = (first, second)
        self._orders = (first.order[a], second.order[b])
        self._roots = (a.root, b.root)
        self._pairs: list[_Pair] = []
        self._number: dict[Instruction, int] = {}  # of the pair that an instruction is in

    def run(self) -> dict[Instruction, Instruction]:
        self._seed(_full)
        self._seed(self._computed, spread=False)
        self._seed(_up, spread=False)
        self._spread(self._pairs, _down, _up, _label)
        self._seed(_down)
        for key in (_full, _up, self._computed):
            self._seed(key, ties=True)
        self._seed_by_context()
        self._spread(self._pairs, _label, _opcode)
        self._seed(lambda side, x: x.op.opcode if x in self._roots else None, loosely=True)
        self._seed(lambda side, x: x.op.number if x.op.opcode == "parameter" else None, loosely=True)
        self._seed(lambda side, x: self._context(side, x, _label), ties=True, loosely=True)
        self._seed(lambda side, x: self._anchored(side, x, inputs(x)), ties=True)
        self._seed(lambda side, x: self._anchored(side, x, side.uses[x]), ties=True)
        self._seed(self._place)
        return dict(self._pairs)

    def _computed(self, side: StructuralHashes, x: Instruction) -> Hashable:
        """A leaf's `down` says little: parameters get renumbered, and constants repeat. Its users place it better."""
        return side.down[x] if x.operands else None

    def _anchored(self, side: StructuralHashes, x: Instruction, edges: Iterable[Edge]) -> Hashable:
        """An instruction with those of its neighbours that are paired, if there are any."""
        anchors = frozenset((i, self._number[y]) for i, y in edges if y in self._number)
        return (side.label[x], anchors) if anchors else None

    def _place(self, side: StructuralHashes, x: Instruction) -> Hashable:
        """Another operation on the same operands for the same users is a change, not a removal and an addition."""
        neighbours = [y for _, y in (*inputs(x), *side.uses[x])]
        is_held = (side.uses[x] or x in self._roots) and all(y in self._number for y in neighbours)
        return self._context(side, x, _label)[1:] if is_held else None

    def _context(self, side: StructuralHashes, x: Instruction, key: _Key) -> tuple[Hashable, ...]:
        """An instruction's key with those of its neighbours. A matched neighbour's key is its pair's number."""

        def seen(edges: Iterable[Edge]) -> Hashable:
            return tuple(
                sorted(hash((i, self._number[y], 0) if y in self._number else (i, key(side, y))) for i, y in edges)
            )

        return key(side, x), seen(inputs(x)), seen(side.uses[x])

    def _seed_by_context(self) -> None:
        """Between two edits both `down` and `up` have changed, but the neighbourhood within a few edges has not."""
        levels: list[_Key] = [_label]
        for _ in range(_WIDEST_CONTEXT):
            known = {x: hash(self._context(side, x, levels[-1])) for side, free in self._free() for x in free}
            levels.append(lambda side, x, known=known: known[x])  # type: ignore[misc]
        for key in reversed(levels):
            self._seed(key)
        for key in reversed(levels[1:]):
            self._seed(key, ties=True)

    def _free(self) -> list[tuple[StructuralHashes, list[Instruction]]]:
        """Users before their operands: a user's pair decides those of its operands, but not the other way round."""
        return [
            (side, [x for x in reversed(order) if x not in self._number])
            for side, order in zip(self._sides, self._orders, strict=True)
        ]

    def _seed(self, key: _Key, *, ties: bool = False, spread: bool = True, loosely: bool = False) -> None:
        """Pair free instructions that alone have some key; or with `ties`, any that share one, in order."""
        groups: dict[Hashable, tuple[deque[Instruction], deque[Instruction]]] = defaultdict(lambda: (deque(), deque()))
        for which, (side, free) in enumerate(self._free()):
            for x in free:
                if (value := key(side, x)) is not None:
                    groups[value][which].append(x)
        keys = () if not spread else (_label, _opcode) if loosely else (_down, _up, _label)
        if not ties:
            self._spread([self._pair(xs[0], ys[0]) for xs, ys in groups.values() if len(xs) == len(ys) == 1], *keys)
            return
        for xs, ys in groups.values():
            while xs and ys:
                if xs[0] in self._number or ys[0] in self._number:
                    (xs if xs[0] in self._number else ys).popleft()
                else:
                    self._spread([self._pair(xs[0], ys[0])], *keys)

    def _spread(self, start: Iterable[_Pair], *keys: _Key) -> None:
        """Pair the free neighbours that alone have some key at some position, and go on from them."""
        first, second = self._sides
        work = deque(start if keys else ())
        while work:
            x, y = work.popleft()
            for ours, theirs in ((list(inputs(x)), list(inputs(y))), (first.uses[x], second.uses[y])):
                for key in keys:
                    if not (lone := self._lone(first, ours, key)):
                        continue
                    others = self._lone(second, theirs, key)
                    for value, p in lone.items():
                        if (q := others.get(value)) and p not in self._number and q not in self._number:
                            work.append(self._pair(p, q))

    def _lone(self, side: StructuralHashes, edges: list[Edge], key: _Key) -> dict[Hashable, Instruction]:
        found: dict[Hashable, Instruction | None] = {}
        for position, x in edges:
            if x not in self._number:
                value = position, key(side, x)
                found[value] = None if value in found else x
        return {value: x for value, x in found.items() if x}

    def _pair(self, x: Instruction, y: Instruction) -> _Pair:
        self._number[x] = self._number[y] = len(self._pairs)
        self._pairs.append((x, y))
        return x, y
