"""Proposing schedules. It works on the fields of any schedule, and so knows no target and no kernel shape."""

from __future__ import annotations

import dataclasses
import random
import types
import typing
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from hlo_tools.backend.schedules import Schedule

_OFFERED = "offered"  # the name of every move that a backend proposes
_PRIOR_WINS, _PRIOR_TRIES = 0.3, 2
_OFFERED_WEIGHT = 8  # as many fields


class Move(NamedTuple):
    name: str  # the same for the like move in another kernel
    schedule: Schedule


class Proposer:
    """It favours the moves that have won so far, in any kernel."""

    def __init__(self, rng: random.Random) -> None:
        self._rng, self._tries, self._wins = rng, Counter[str](), Counter[str]()

    def propose(self, incumbent: Schedule, offered: Iterable[Schedule], tried: set[Schedule]) -> Move | None:
        """Once all the neighbours have been tried, it looks two moves away. None if nothing new is found there."""
        near = [*neighbours(incumbent), *(Move(f"{x.kind} {_OFFERED}", x) for x in offered)]
        if untried := [move for move in near if move.schedule not in tried]:
            return self._pick(untried)
        for _ in range(8 if near else 0):
            if untried := [x for x in neighbours(self._pick(near).schedule) if x.schedule not in tried]:
                return self._pick(untried)
        return None

    def record(self, move: Move, *, won: bool) -> None:
        self._tries[move.name] += 1
        self._wins[move.name] += won

    def _pick(self, moves: list[Move]) -> Move:
        counts = Counter(move.name for move in moves)
        weights = {name: self._promise(name) / count for name, count in counts.items()}
        return self._rng.choices(moves, [weights[move.name] for move in moves])[0]

    def _promise(self, name: str) -> float:
        rate = (self._wins[name] + _PRIOR_WINS) / (self._tries[name] + _PRIOR_TRIES)
        return rate * (_OFFERED_WEIGHT if name.endswith(_OFFERED) else 1)


def neighbours(schedule: Schedule) -> Iterator[Move]:
    """The schedules that differ in one place. Many are not valid."""
    return (Move(schedule.kind + path, x) for path, x in _changes(schedule, type(schedule)) if x != schedule)


def _changes(value: Any, kind: Any) -> Iterator[tuple[str, Any]]:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # X | None
        yield from [("", None), *_changes(value, parts[0])] if value is not None else _first_values(parts[0])
    elif origin is typing.Literal:
        yield from ((f"={part}", part) for part in parts)
    elif origin is tuple and parts[0] is not int:  # a tuple of numbers describes the arrays rather than a choice
        for n, item in enumerate(value):
            yield from ((path, (*value[:n], x, *value[n + 1 :])) for path, x in _changes(item, parts[0]))
            yield from [(" swapped", (*value[: n - 1], item, value[n - 1], *value[n + 1 :]))] if n else ()
    elif kind is bool:
        yield f"={not value}", not value
    elif kind is int:
        yield from ((" up" if x > value else " down", x) for x in _numbers_near(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for name, hint in _choices(type(value)).items():
            for path, x in _changes(getattr(value, name), hint):
                yield f".{name}{path}", dataclasses.replace(value, **{name: x})


@cache
def _choices(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {x.name: hints[x.name] for x in dataclasses.fields(kind) if x.name not in ("axis", "extent")}


def _first_values(kind: Any) -> list[tuple[str, int]]:
    return [(" set", x) for x in (0, 1, 16)] if kind is int else []


def _numbers_near(value: int) -> list[int]:
    if value == 0:
        return [1, 4, 64, 1024]
    steps = {value - 1, value + 1} if value <= 12 else set()
    return sorted({value // 4, value // 2, value * 3 // 4, value * 3 // 2, value * 2, value * 4, *steps})


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """For people: each field in which two schedules differ, given as `schedule_data`."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("kind") != new.get("kind") and not path:
        yield f"kind {old['kind']} -> {new['kind']}"
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            yield from differences(old[name], new[name], f"{path}.{name}" if path else name)
    elif isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        before, after = ([x["axis"] for x in loops if isinstance(x, dict) and "axis" in x] for loops in (old, new))
        if before != after and sorted(before) == sorted(after):  # an interchange, rather than a change of each field
            yield f"order of {path} {_short(tuple(before))} -> {_short(tuple(after))}"
            old = tuple(old[before.index(axis)] for axis in after)
        for n, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{n}]")
    elif old != new:
        yield f"{path} {_short(old)} -> {_short(new)}"


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return "x".join(map(_short, value.values()))
    return f"[{' '.join(map(_short, value))}]" if isinstance(value, tuple) else str(value).lower()
