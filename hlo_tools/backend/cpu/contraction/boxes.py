"""Cutting a list of loops into boxes of one shape, so that the code for a box has constant bounds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from hlo_tools.analysis.affine import ZERO, Index, Var, unflattened
from hlo_tools.analysis.contractions import Loops, trip_count
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.ir.sizes import ceil_div, round_up

_UNITS_PER_BOX = 1  # what it costs to begin a box


@dataclass(frozen=True)
class Box:
    """One step of the outer loops, some of the next, and all of the inner ones.

    Where the cut is not exact, the last box moves back and overlaps the one before it.
    """

    extents: dict[Var, int]
    size: int
    count: int

    @property
    def is_exact(self) -> bool:
        return self.size * self.count == trip_count(self.extents)


class Placed(NamedTuple):
    """Where a box begins in each loop, and how many of its first elements the box before it also holds."""

    starts: dict[Var, Index]
    repeated: Index


def box_within(loops: Loops, limit: int, multiple: int = 1) -> Box:
    """A large box of at most about `limit` elements that wastes little, if work comes in units of `multiple`."""
    extents, inner = dict.fromkeys(loops, 1), 1
    for loop in reversed(loops):
        if inner * loop.size > limit:
            extents[loop] = _extent(loop.size, max(limit // inner, 1), inner, multiple)
            break
        extents[loop] = loop.size
        inner *= loop.size
    return _box(extents)


def in_whole_vectors(box: Box, lanes: int) -> Box:
    """A box about as large whose last loop is cut at a whole vector. Two that overlap stand for a loop with no cut."""
    loop, extent = list(box.extents.items())[-1]
    if extent % lanes == 0 or extent != box.size or loop.size < lanes:
        return box
    wider = round_up(extent, lanes)
    return _box(box.extents | {loop: wider if wider < loop.size else round_up(ceil_div(loop.size, 2), lanes)})


def _box(extents: dict[Var, int]) -> Box:
    return Box(extents, math.prod(extents.values()), math.prod(ceil_div(loop.size, n) for loop, n in extents.items()))


def _extent(size: int, most: int, inner: int, multiple: int) -> int:
    unit, fewest = multiple // math.gcd(inner, multiple), ceil_div(size, most)
    even = [ceil_div(size, parts) for parts in range(fewest, min(2 * fewest, fewest + 8))]
    rounded = [round_up(n, unit) for n in even if round_up(n, unit) <= most]

    def work(extent: int) -> int:
        return ceil_div(size, extent) * (ceil_div(extent * inner, multiple) + _UNITS_PER_BOX)

    return min([*even, *rounded], key=work)


def place(e: Indexer, box: Box, number: Index) -> Placed:
    counts = [ceil_div(loop.size, extent) for loop, extent in box.extents.items()]
    starts, repeated = {}, ZERO
    for (loop, extent), digit in zip(box.extents.items(), unflattened(number, counts), strict=True):
        start = digit * extent
        starts[loop] = e.capped(start, loop.size - extent + 1)
        if starts[loop] is not start:
            repeated = (start - starts[loop]) * (box.size // extent)
    return Placed(starts, repeated)
