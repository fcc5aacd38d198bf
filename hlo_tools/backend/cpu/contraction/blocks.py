"""Cache blocks: cutting M, N or K into pieces of one shape, so that the code for a piece has constant bounds."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from hlo_tools.analysis.affine import ZERO, Index, Var, flattened, index_of, unflattened
from hlo_tools.analysis.contractions import Contraction, Loops, trip_count
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.backend.schedules import require
from hlo_tools.ir.sizes import ceil_div

LoopValues = dict[Var, Index]
Strides = dict[Var, int]  # by how many elements an iteration of each loop advances in memory


@dataclass(frozen=True)
class CacheBlock:
    """A piece of one of M, N and K: one iteration of its outer loops, some of the next, and all of the inner ones.

    Where the extent does not divide its loop, the last block is moved back, and overlaps the one before it.
    """

    extents: dict[Var, int]  # the iterations of each loop in a block
    size: int  # elements in a block
    count: int  # blocks

    @staticmethod
    def of(extents: dict[Var, int]) -> CacheBlock:
        count = math.prod(ceil_div(loop.size, extent) for loop, extent in extents.items())
        return CacheBlock(extents, math.prod(extents.values()), count)

    @staticmethod
    def of_size(loops: Loops, size: int, name: str) -> CacheBlock:
        """`name` is that of the schedule's field."""
        extents, rest = dict.fromkeys(loops, 1), max(size, 1)
        for loop in reversed(loops):
            extents[loop] = min(rest, loop.size)
            rest //= extents[loop]
        block, sizes = CacheBlock.of(extents), [loop.size for loop in loops]
        require(block.size == size, f"{name} is {size}, but must span whole inner loops and a part of one, of {sizes}")
        return block

    @property
    def overlaps(self) -> bool:
        return self.size * self.count != trip_count(self.extents)

    @property
    def innermost_extent(self) -> int:
        return next(reversed(self.extents.values()), 1)

    def position(self, steps: LoopValues) -> Index:
        """The number of the element that lies this many iterations of each loop into the block."""
        return flattened(tuple(steps[loop] for loop in self.extents), list(self.extents.values()))

    def offsets(self, strides: Strides) -> list[int]:
        """Of each element in memory, from the first."""
        offsets = [0]
        for loop, extent in self.extents.items():
            offsets = [offset + step * strides[loop] for offset in offsets for step in range(extent)]
        return offsets

    def stride(self, strides: Strides) -> int | None:
        """The distance in memory from each element to the next, if that is constant."""
        moving = [(strides[loop], extent) for loop, extent in self.extents.items() if extent > 1]
        if any(outer != inner * extent for (outer, _), (inner, extent) in itertools.pairwise(moving)):
            return None
        return moving[-1][0] if moving else 0

    def contiguous_run(self, strides: Strides) -> int:
        """The elements of as many inner loops as are contiguous in memory."""
        run = 1
        for loop, extent in reversed(self.extents.items()):
            if extent > 1 and strides[loop] != run:
                break
            run *= extent
        return run

    def origin(self, e: Indexer, number: Index) -> tuple[LoopValues, Index]:
        """Where the block of this number begins, and how many of its first elements the block before it also holds."""
        counts = [ceil_div(loop.size, extent) for loop, extent in self.extents.items()]
        origin, overlap = {}, ZERO
        for (loop, extent), digit in zip(self.extents.items(), unflattened(number, counts), strict=True):
            start = digit * extent
            origin[loop] = e.capped(start, loop.size - extent + 1)
            if origin[loop] is not start:
                overlap = (start - origin[loop]) * (self.size // extent)
        return origin, overlap

    def any_origin(self) -> LoopValues:
        """In terms of new variables, so that what holds for it holds for every block."""

        def start(size: int, extent: int) -> Index:
            return index_of(Var(size - extent + 1)) if size % extent else index_of(Var(size // extent)) * extent

        return {loop: start(loop.size, extent) for loop, extent in self.extents.items()}


class BlockedGemm(NamedTuple):
    """An output block is `m` by `n` elements of one matrix of the batch. It is summed one block of `k` at a time."""

    contraction: Contraction
    m: CacheBlock
    n: CacheBlock
    k: CacheBlock

    @property
    def output_blocks(self) -> int:
        return trip_count(self.contraction.batch) * self.m.count * self.n.count


def advanced(origin: LoopValues, steps: LoopValues) -> LoopValues:
    return origin | {loop: origin[loop] + step for loop, step in steps.items()}
