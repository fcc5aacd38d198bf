"""How a contraction is cut among blocks and threads.

The cut decides the order of a sum, so it depends on shapes alone, and not on the device.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from hlo_tools.analysis.contractions import Contraction, trip_count
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.ir.sizes import ceil_div, power_above

_ENOUGH_BLOCKS = 256  # about two for each core of a large GPU
_LEAST_SPLIT = 256  # terms; a shorter part of a sum does not repay its trip through the workspace
_MOST_TILE_BYTES = 32768  # a finished tile passes through shared memory
_SLAB_BYTES = 8192  # of each factor, at most
_DEEPEST_SLAB = 32
_ACCESS_BYTES = 16  # the widest
# What reading an element costs, in multiply-adds: roughly the ratios of a core's peak rates.
_SHARED_COST = 2
_GLOBAL_COST = 16


class Side(NamedTuple):
    """The rows or the columns of a tile: `threads` share them, and each has `each`."""

    threads: int
    each: int

    @property
    def size(self) -> int:
        return self.threads * self.each

    def lanes(self, itemsize: int) -> int:
        """How many of a thread's rows are adjacent, so that one access reaches them."""
        return min(self.each, _ACCESS_BYTES // itemsize)


_SIDES = (Side(16, 8), Side(16, 4), Side(8, 4), Side(8, 2), Side(8, 1), Side(4, 1))


class Tiling(NamedTuple):
    """All sizes are powers of two. Tiles and slabs may hang over the far edges."""

    rows: Side
    columns: Side
    depth: int  # of a slab
    slabs: int  # in a whole sum
    grid: tuple[int, int, int, int]  # a block for each: part of the sum, matrix of the batch, tile down, tile across

    @property
    def threads(self) -> int:
        return self.rows.threads * self.columns.threads

    @property
    def splits(self) -> int:
        return self.grid[0]

    @property
    def blocks(self) -> int:
        splits, batch, down, across = self.grid
        return splits * batch * down * across

    @property
    def cost(self) -> int:
        """Large tiles read least. But they waste more at the edges, and too few of them leave cores idle."""
        rows, columns = self.rows, self.columns
        reads = _SHARED_COST * self.threads * (rows.each + columns.each) + _GLOBAL_COST * (rows.size + columns.size)
        terms = ceil_div(self.slabs, self.splits) * self.depth
        return max(self.blocks, _ENOUGH_BLOCKS // 2) * terms * (rows.size * columns.size + reads)


def choose_tiling(contraction: Contraction) -> Tiling:
    return min(tilings_for(contraction), key=lambda tiling: tiling.cost)


def tilings_for(contraction: Contraction) -> Iterator[Tiling]:
    """Those that fit a block, the largest tiles first."""
    itemsize = contraction.lhs.instr.array.type.itemsize
    for rows, columns in itertools.product(_SIDES, repeat=2):
        if rows.threads * columns.threads >= WARP and rows.size * columns.size * itemsize <= _MOST_TILE_BYTES:
            yield _tiling(contraction, rows, columns, itemsize)


def _tiling(contraction: Contraction, rows: Side, columns: Side, itemsize: int) -> Tiling:
    batch, terms = trip_count(contraction.batch), trip_count(contraction.k)
    down = ceil_div(trip_count(contraction.m), rows.size)
    across = ceil_div(trip_count(contraction.n), columns.size)
    depth = min(_DEEPEST_SLAB, _SLAB_BYTES // itemsize // max(rows.size, columns.size), power_above(terms))
    slabs = ceil_div(terms, depth)
    splits = max(1, min(_ENOUGH_BLOCKS // (batch * down * across), terms // _LEAST_SPLIT, slabs))
    return Tiling(rows, columns, depth, slabs, (splits, batch, down, across))
