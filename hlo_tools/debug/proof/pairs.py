"""Which values of two graphs are worth comparing. These are guesses, each of which is then proved or dropped."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from difflib import SequenceMatcher

from hlo_tools.debug.proof.values import Value
from hlo_tools.ir.graph import post_order
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape

Pair = tuple[Value, Value]


def partners(pairs: Iterable[Pair]) -> dict[Value, list[Value]]:
    """The pairs, and the operands of each that applies one op, and so on: the older values under the newer."""
    found: dict[Value, list[Value]] = {}
    for x, y in post_order(pairs, lambda pair: _operand_pairs(*pair)):
        older, newer = (x, y) if x.serial < y.serial else (y, x)
        found.setdefault(newer, []).append(older)
    return found


def namesakes(left: Iterable[Value], right: Iterable[Value]) -> list[Pair]:
    """Values that have one name, since passes keep the names of what they leave alone."""
    named: list[dict[Hashable, list[Value]]] = [{}, {}]
    for side, found in zip((left, right), named, strict=True):
        for x in side:
            if x.operands and isinstance(x.shape, ArrayShape):
                found.setdefault((x.name, x.shape, getattr(x.op, "index", None)), []).append(x)
    groups = ((ours, named[1].get(key, [])) for key, ours in named[0].items())
    return [pair for ours, theirs in groups if len(ours) == len(theirs) for pair in zip(ours, theirs, strict=True)]


def _operand_pairs(x: Value, y: Value) -> list[Pair]:
    x, y = x.producer, y.producer
    if type(x.op) is not type(y.op) or (not x.op.callee_fields and x.op != y.op):
        return []
    left, right = x.operands, y.operands
    if x.op.traits & Trait.COMMUTATIVE and _likeness(left, right[::-1]) > _likeness(left, right):
        right = right[::-1]
    pairs = zip(left, right, strict=True) if len(left) == len(right) else _aligned(left, right)
    return [(a, b) for a, b in pairs if a is not b and a.shape is b.shape]


def _likeness(left: Sequence[Value], right: Sequence[Value]) -> int:
    pairs = zip(left, right, strict=True)
    return sum(4 * (a is b) + 2 * (a.name == b.name) + (type(a.op) is type(b.op)) for a, b in pairs)


def _aligned(left: Sequence[Value], right: Sequence[Value]) -> Iterable[Pair]:
    """As of two loops, of which one has lost some slots."""
    ours, theirs = ([(x.shape, x.name) for x in side] for side in (left, right))
    for i, j, count in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
        yield from zip(left[i : i + count], right[j : j + count], strict=True)
