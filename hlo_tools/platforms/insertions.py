"""The passes that plug-ins put into the pipelines of platforms."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlo_tools.errors import PluginWarning
from hlo_tools.passes.registry import Pass, canonical, find_pass


class Insertion(NamedTuple):
    """With neither `before` nor `after`, the place is the start."""

    platform: str
    before: str | None
    after: str | None


_INSERTIONS: dict[str, tuple[Pass, Sequence[Insertion]]] = {}


def insert(entry: Pass, places: Sequence[Insertion]) -> None:
    _INSERTIONS.pop(canonical(entry.name), None)
    if places:
        _INSERTIONS[canonical(entry.name)] = entry, places


def extended(name: str, pipeline: tuple[str, ...], resolve: Callable[[str], str | None]) -> tuple[str, ...]:
    """The pipeline of the platform `name` with the inserted passes. Those at one place are in order of registration.

    `resolve` gives the true name of a platform, or None if there is no such one to insert into.
    """
    steps, inserted = list(pipeline), set[str]()
    for entry, places in _INSERTIONS.values():
        for place in places:
            if (target := resolve(place.platform)) is None:
                _warn(entry, f"{place.platform} is not a platform that has a pipeline")
            elif target == name and find_pass(entry.name) is entry:
                if (position := _position(steps, inserted, place)) is None:
                    known = ", ".join(map(_name_of, steps))
                    _warn(entry, f"the pipeline of {name} has no step {place.before or place.after!r}, only {known}")
                else:
                    steps.insert(position, entry.name)
                    inserted.add(entry.name)
    return tuple(steps)


def _position(steps: list[str], inserted: set[str], place: Insertion) -> int | None:
    names = [canonical(_name_of(spec)) for spec in steps]
    anchor = canonical(place.before or place.after or "")
    if anchor and anchor not in names:
        return None
    if place.before:
        return names.index(anchor)
    position = names.index(anchor) + 1 if anchor else 0
    while position < len(steps) and steps[position] in inserted:
        position += 1
    return position


def _name_of(spec: str) -> str:
    return spec.partition("{")[0]


def _warn(entry: Pass, reason: str) -> None:
    message = f"the pass {entry.name} of the plug-in {entry.plugin} is not inserted: {reason}"
    warnings.warn(message, PluginWarning, stacklevel=1)
