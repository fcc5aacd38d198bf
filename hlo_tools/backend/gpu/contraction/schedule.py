"""How a GEMM is tiled among blocks and threads.

Split-K decides the order of a sum, so the default schedule depends on shapes and types, and not on the device. Tiles
are sized for the accumulator's type, since operands are converted from their `source_type` as they are copied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.contractions import Contraction, GemmOperand, Loops, contraction_of, loops_in, trip_count
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above

_ACCESS_BYTES = 16  # of the widest load or store

# What the default schedule aims for
_ENOUGH_BLOCKS = 256  # about two for each multiprocessor of a large GPU
_MIN_K_PER_SPLIT = 256  # a shorter partial sum does not repay its trip through the workspace
_RESULT_TILE_BYTES = 32768  # at most; the finished tile passes through shared memory
_OPERAND_TILE_BYTES = 8192  # at most, for each operand
_LONGEST_K = 32
_UNROLLED_NODES = 64  # a thread's copies are unrolled, so that they overlap, if they compute no more values than this
# What reading an element costs, in multiply-adds: roughly the ratios of a multiprocessor's peak rates.
_SHARED_COST = 2
_GLOBAL_COST = 16

# What any schedule may ask for. These bound the size of the code; the launch checks the shared memory.
_MAX_PER_THREAD = 16
_MAX_K = 1024
_MAX_UNROLLED_COPIES = _UNROLLED_NODES


@dataclass(frozen=True)
class TileAxis:
    """The M or the N of a block's tile: `threads` lie along it, and each has `per_thread` of its indices."""

    threads: int
    per_thread: int

    @property
    def size(self) -> int:
        return self.threads * self.per_thread

    def lanes(self, itemsize: int) -> int:
        """How many of a thread's indices are adjacent, so that one vector access reaches them."""
        return min(self.per_thread, _ACCESS_BYTES // itemsize)


@dataclass(frozen=True)
class GemmTiling:
    """All sizes of tiles are powers of two. Tiles may extend past the far edges of the matrices."""

    m: TileAxis
    n: TileAxis
    k: int  # of a shared-memory tile
    split_k: int  # how many blocks share the sums of one tile of the result

    @property
    def block_size(self) -> int:
        return self.m.threads * self.n.threads

    def k_tiles(self, c: Contraction) -> int:
        return ceil_div(trip_count(c.k), self.k)

    def grid(self, c: Contraction) -> tuple[int, int, int, int]:
        """There is a block for each split, each matrix of the batch, each tile along M and each along N."""
        batch, m, n = result_dims(c)
        return self.split_k, batch, ceil_div(m, self.m.size), ceil_div(n, self.n.size)

    def copies_per_thread(self, axis: TileAxis) -> int:
        """Of elements, into the shared-memory tile of the operand that has this axis."""
        return axis.size * self.k // self.block_size


@dataclass(frozen=True)
class TileCopy:
    """How a block copies a tile of one operand into shared memory."""

    along_k: bool  # whether adjacent threads take adjacent indices of K, rather than of M or N
    unrolled: bool


@dataclass(frozen=True)
class GemmSchedule(Schedule):
    kind = "gemm"

    swap_operands: bool  # compute the transposed GEMM; the other fields describe the one that is computed
    tiling: GemmTiling
    lhs: TileCopy
    rhs: TileCopy
    combine_block_size: int  # of the launch that adds the partial sums of split-K


def result_dims(c: Contraction) -> tuple[int, int, int]:
    return trip_count(c.batch), trip_count(c.m), trip_count(c.n)


def check_gemm(c: Contraction, schedule: GemmSchedule, device: GpuModel) -> None:
    tiling = schedule.tiling
    for name, axis in (("m", tiling.m), ("n", tiling.n)):
        require_power_of_two(f"{name}.threads", axis.threads, device.threads_per_block)
        require_power_of_two(f"{name}.per_thread", axis.per_thread, _MAX_PER_THREAD)
    require_range("m.threads times n.threads", tiling.block_size, WARP, device.threads_per_block)
    require_power_of_two("k", tiling.k, _MAX_K)
    require_range("split_k", tiling.split_k, 1, tiling.k_tiles(c))
    for name, copy, axis in (("lhs", schedule.lhs, tiling.m), ("rhs", schedule.rhs, tiling.n)):
        problem = f"{name} cannot be unrolled, as a thread copies more than {_MAX_UNROLLED_COPIES} elements"
        require(not copy.unrolled or tiling.copies_per_thread(axis) <= _MAX_UNROLLED_COPIES, problem)


# Choosing

# The candidates for the M and for the N of a tile.
_TILE_AXES = (TileAxis(16, 8), TileAxis(16, 4), TileAxis(8, 4), TileAxis(8, 2), TileAxis(8, 1), TileAxis(4, 1))


def choose_gemm(body: Computation, hero: Instruction, device: GpuModel) -> GemmSchedule:
    c = contraction_of(hero)
    # Adjacent threads store adjacent indices of N, so N should have the shorter stride in the result.
    swap = [loop for loop in loops_in(c.result) if loop not in c.batch][-1] in c.m
    c = c.swapped() if swap else c
    tiling = min(candidate_tilings(c), key=lambda tiling: _cost(c, tiling))
    lhs = _choose_copy(c.lhs, c.k, tiling.copies_per_thread(tiling.m))
    rhs = _choose_copy(c.rhs, c.k, tiling.copies_per_thread(tiling.n))
    return GemmSchedule(swap, tiling, lhs, rhs, BLOCK_SIZE)


def candidate_tilings(c: Contraction) -> Iterator[GemmTiling]:
    """Those that fit a block, the largest tiles first."""
    itemsize, terms, (batch, rows, columns) = c.accumulator.itemsize, trip_count(c.k), result_dims(c)
    for m, n in itertools.product(_TILE_AXES, repeat=2):
        if m.threads * n.threads >= WARP and m.size * n.size * itemsize <= _RESULT_TILE_BYTES:
            k = min(_LONGEST_K, _OPERAND_TILE_BYTES // itemsize // max(m.size, n.size), power_above(terms))
            tiles = batch * ceil_div(rows, m.size) * ceil_div(columns, n.size)
            split_k = min(_ENOUGH_BLOCKS // tiles, terms // _MIN_K_PER_SPLIT, ceil_div(terms, k))
            yield GemmTiling(m, n, k, max(1, split_k))


def _cost(c: Contraction, tiling: GemmTiling) -> int:
    """Large tiles read least. But they waste more at the edges, and too few of them leave multiprocessors idle."""
    m, n = tiling.m, tiling.n
    reads = _SHARED_COST * tiling.block_size * (m.per_thread + n.per_thread) + _GLOBAL_COST * (m.size + n.size)
    terms = ceil_div(tiling.k_tiles(c), tiling.split_k) * tiling.k
    return max(math.prod(tiling.grid(c)), _ENOUGH_BLOCKS // 2) * terms * (m.size * n.size + reads)


def _choose_copy(operand: GemmOperand, k: Loops, copies: int) -> TileCopy:
    """Threads go the way of the shorter stride in the largest array that the operand reads, so that loads coalesce."""
    trace = Trace([(operand.instr, operand.point)], lambda instr, point: False)
    access = max(trace.accesses, key=lambda access: access.instr.array.size, default=None)

    def stride(loops: Loops) -> float:
        step = access.offset.stride(loops[-1]) if access and loops else None
        return math.inf if step is None else abs(step)

    return TileCopy(stride(k) <= stride(operand.free), copies * len(trace.nodes) <= _UNROLLED_NODES)
