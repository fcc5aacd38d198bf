"""Giving each temporary buffer an offset in the arena, by greedy first fit on their live ranges."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir.sizes import round_up

_ROUND = 4096


class LiveRange(NamedTuple):
    nbytes: int
    first: int  # the first and last time at which it is in use
    last: int


def pack(ranges: Sequence[LiveRange], alignment: int) -> tuple[list[int], int]:
    """An offset for each buffer, and the size of the arena.

    The largest go first, each to the lowest gap among those that are live with it. That compares every pair, so a long
    list is taken in rounds, in order of time, and a round sees only those earlier buffers that are still live.
    """
    sizes = [round_up(live.nbytes, alignment) for live in ranges]
    if sum(sizes) >= 2**63:
        raise HloError(f"the temporary arrays take {sum(sizes)} bytes, which no machine can address")
    offsets = [0] * len(ranges)
    by_time = sorted((i for i in range(len(ranges)) if sizes[i]), key=lambda i: ranges[i].first)
    placed: list[int] = []
    for start in range(0, len(by_time), _ROUND):
        batch = by_time[start : start + _ROUND]
        placed = [i for i in placed if ranges[i].last >= ranges[batch[0]].first]
        arena = _Arena(len(placed) + len(batch))
        for i in placed:
            arena.add(offsets[i], sizes[i], ranges[i])
        for i in sorted(batch, key=lambda i: -sizes[i]):
            offsets[i] = arena.lowest_gap(sizes[i], ranges[i])
            arena.add(offsets[i], sizes[i], ranges[i])
        placed += batch
    return offsets, max((offset + size for offset, size in zip(offsets, sizes, strict=True)), default=0)


class _Arena:
    """The buffers that have an offset, sorted by offset."""

    def __init__(self, capacity: int) -> None:
        self._offsets: list[int] = []
        self._columns = np.empty((4, capacity), np.int64)  # start, end, first time, last time

    def add(self, offset: int, size: int, live: LiveRange) -> None:
        count, at = len(self._offsets), bisect.bisect_right(self._offsets, offset)
        self._offsets.insert(at, offset)
        self._columns[:, at + 1 : count + 1] = self._columns[:, at:count]
        self._columns[:, at] = offset, offset + size, live.first, live.last

    def lowest_gap(self, size: int, live: LiveRange) -> int:
        starts, ends, firsts, lasts = self._columns[:, : len(self._offsets)]
        overlaps = (firsts <= live.last) & (lasts >= live.first)
        starts, filled = starts[overlaps], np.maximum.accumulate(ends[overlaps])
        if not len(starts) or starts[0] >= size:
            return 0
        (gaps,) = (starts[1:] - filled[:-1] >= size).nonzero()
        return int(filled[gaps[0] if len(gaps) else -1])
