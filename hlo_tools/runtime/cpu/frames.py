"""The memory of a run. A frame is kept for the next run, since touching fresh pages costs more than most kernels."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array
from hlo_tools.runtime.cpu.constants import HUGE_PAGE_BYTES, placed_constants
from hlo_tools.runtime.cpu.native import address_of
from hlo_tools.runtime.program import ALIGNMENT, Program, Space

_POOLED_BYTES = 1 << 15  # smaller results come quickly enough from malloc, which keeps their pages
_KEPT_BLOCKS = 3  # a caller that feeds each result to the next run needs two, and one more is slack
# A load waits for an earlier store whose physical address has the same low 20 bits. In huge pages, that slows a loop up
# to four times if its result lies just over a multiple of 1 MiB after its operand, which is where malloc would put it.
_STAGGERED_BYTES = 1 << 18
_staggers = itertools.cycle(range(8192, 8 * 8192, 8192))


@dataclass(frozen=True)
class FrameLayout:
    """What all the frames of one executable have in common."""

    steps: Array
    table: Array  # for a temporary, its offset in the arena
    temporaries: Array  # the slots that hold those
    bindings: Array  # pairs of a slot and a position among the arguments and then the results
    buffer_count: int  # of those
    constants: list[Array]  # kept alive here, for the table has only their addresses
    arena_bytes: int
    scratch_bytes: int  # for each thread
    threads: int

    @staticmethod
    def of(program: Program[Any], addresses: Mapping[str, int], stopwatch: int, threads: int) -> FrameLayout:
        """`addresses` has those of the functions that the steps name."""
        steps = [(act, slot, addresses[to] if isinstance(to, str) else to, n) for act, slot, to, n in program.steps]
        constants = placed_constants(program.constants)
        spaces, table = np.array(program.table, np.int64).reshape(-1, 2).T.copy()
        is_constant, is_result = spaces == Space.CONSTANT, spaces == Space.RESULT
        (bound,) = ((spaces == Space.ARGUMENT) | is_result).nonzero()
        table[is_constant] = np.array(list(map(address_of, constants)), np.int64)[table[is_constant]]
        table[spaces == Space.STOPWATCH] = stopwatch
        table[is_result] += len(program.argument_bytes)
        return FrameLayout(
            steps=np.array(steps, np.int64),
            table=table,
            temporaries=np.flatnonzero(spaces == Space.ARENA),
            bindings=np.stack([bound, table[bound]], axis=1),
            buffer_count=len(program.argument_bytes) + len(program.results),
            constants=constants,
            arena_bytes=program.arena_bytes,
            scratch_bytes=program.scratch_bytes,
            threads=threads,
        )

    @property
    def temp_bytes(self) -> int:
        return self.arena_bytes + self.scratch_bytes * self.threads


class FrameImage:
    """How the memory of a run begins: program.ll's %Frame, and its table. A run has a copy at the start of one block.

    The addresses of the arguments and results follow, with a word to spare, and then the arena and the scratch memory.
    """

    POOL, STOP, TABLE = 4, 8, 9  # numbers of words

    def __init__(self, layout: FrameLayout) -> None:
        self.addresses = self.TABLE + len(layout.table)
        arena = -(-8 * (self.addresses + layout.buffer_count + 1) // ALIGNMENT) * ALIGNMENT
        program = [address_of(layout.steps), 8 * self.TABLE, address_of(layout.bindings), len(layout.bindings)]
        threads = [0, arena + layout.arena_bytes, layout.scratch_bytes]
        self.words = np.concatenate([np.array([*program, *threads, 0, 0], np.int64), layout.table])
        self.words[self.TABLE + layout.temporaries] += arena
        # The words that hold an offset in the block, to which its address must be added.
        self.relocations = np.concatenate([np.array([1, 5], np.int64), self.TABLE + layout.temporaries])
        self.block_bytes = arena + layout.temp_bytes


class RunFrame:
    """One run at a time uses a frame. `address` is that of program.ll's %Frame, and `call` of python.ll's %Call."""

    def __init__(self, image: FrameImage, buffer_count: int, results: Sequence[ArrayShape], pool: int) -> None:
        self.pool = pool
        self.new_results = [_ResultPool(x).take if x.nbytes >= _POOLED_BYTES else _allocator(x) for x in results]
        self._words: Array = np.ndarray([image.addresses + buffer_count], np.int64, *_aligned_block(image.block_bytes))
        self.address = address_of(self._words)
        self._words[: image.addresses] = image.words
        self._words[image.relocations] += self.address
        self._words[image.POOL] = pool
        self.table, self.buffers = self._words[image.TABLE : image.addresses], self._words[image.addresses :]
        self._call = np.array([self.address, address_of(self.buffers), buffer_count], np.int64)
        self.call = address_of(self._call)
        self.checked_start: Callable[..., int] | None = None  # made on first use

    def stop(self) -> None:
        """Make the run end early, from another thread. The frame is of no use afterwards."""
        self._words[FrameImage.STOP] = 1


class _ResultPool:
    """Gives arrays of one shape, in the memory of an earlier one if nothing refers to that any longer."""

    def __init__(self, shape: ArrayShape) -> None:
        self._dims, self._dtype, self._nbytes = shape.dims, shape.type.dtype, shape.nbytes
        self._blocks: list[tuple[Array, int]] = []

    def take(self) -> Array:
        for block in self._blocks:
            if _references(block) == _UNUSED:  # every view of a result, however made, refers to the block
                break
        else:
            block = _aligned_block(self._nbytes)
            self._blocks = [block, *self._blocks[: _KEPT_BLOCKS - 1]]
        return np.ndarray(self._dims, self._dtype, *block)


def _references(block: tuple[Array, int]) -> int:
    return sys.getrefcount(block[0])


def _aligned_block(nbytes: int) -> tuple[Array, int]:
    """Memory, and the offset in it of that many aligned bytes."""
    alignment = HUGE_PAGE_BYTES if nbytes >= HUGE_PAGE_BYTES else ALIGNMENT  # NumPy then asks for huge pages
    stagger = next(_staggers) if nbytes >= _STAGGERED_BYTES else 0
    memory = np.empty(nbytes + alignment + stagger, np.uint8)
    return memory, -address_of(memory) % alignment + stagger


_UNUSED = _references(_aligned_block(0))


def _allocator(shape: ArrayShape) -> Callable[[], Array]:
    return partial(np.empty, shape.dims, shape.type.dtype)
