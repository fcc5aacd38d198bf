"""The order of the calls that a dump's snapshots record.

A snapshot's name ends in a number that counts the calls of its executable. XLA starts each count at a random 32-bit
number, which may be negative and may wrap. Between executables, only the times of the files tell the order.
"""

from __future__ import annotations

import heapq
import os
import re
from collections import defaultdict
from collections.abc import Sequence

_SNAPSHOT = re.compile(
    r"(?s)(?P<module>.*)\.(?:snapshot\.(?P<id>-?\d+)\.pb|execution_(?P<run>\d+)\.hlo_unoptimized_snapshot\.(?:pb|txt))"
    r"(?:\.gz)?"
)
_WRAP = 2**32


def is_snapshot(path: str) -> bool:
    return bool(_SNAPSHOT.fullmatch(path))


def module_of(snapshot: str) -> str:
    """The part of its path that all files of its module share."""
    return _parsed(snapshot)["module"]


def in_call_order(snapshots: Sequence[str]) -> list[tuple[str, int | None]]:
    """Each path with the number of its call, from 1. Those beside it on disk count, so a few keep their numbers."""
    series = defaultdict[tuple[str, bool], list[str]](list)
    for path in snapshots:
        series[_series(path)].append(path)
    listed = {folder: _listing(folder) for folder in {os.path.dirname(module) for module, _ in series}}
    numbered = []
    for key, paths in series.items():
        known = [_count(x) for x in listed[os.path.dirname(key[0])].get((os.path.basename(key[0]), key[1]), [])]
        numbers = _numbers(known)
        numbered.append(sorted(((x, numbers.get(_count(x))) for x in paths), key=lambda call: call[1] or 0))
    return list(heapq.merge(*numbered, key=lambda call: _written(call[0])))


def _parsed(snapshot: str) -> re.Match[str]:
    match = _SNAPSHOT.fullmatch(snapshot)
    assert match is not None, snapshot
    return match


def _series(snapshot: str) -> tuple[str, bool]:
    """Snapshots from before and after optimisation are counted apart."""
    return module_of(snapshot), _parsed(snapshot)["id"] is None


def _count(snapshot: str) -> int:
    match = _parsed(snapshot)
    return int(match["id"] or match["run"]) % _WRAP


def _listing(folder: str) -> dict[tuple[str, bool], list[str]]:
    found = defaultdict(list)
    try:
        names = os.listdir(folder or ".")
    except OSError:  # reading the file will say what is wrong
        return {}
    for name in filter(is_snapshot, names):
        found[_series(name)].append(name)
    return found


def _numbers(counts: list[int]) -> dict[int, int]:
    """The first call is the one after the widest gap in the circle of counts."""
    ordered = sorted(set(counts))
    first = max(range(len(ordered)), key=lambda i: (ordered[i] - ordered[i - 1]) % _WRAP, default=0)
    return {count: number for number, count in enumerate(ordered[first:] + ordered[:first], 1)}


def _written(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0
