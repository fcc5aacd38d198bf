"""Choosing a direct convolution's schedule, by estimates of one core's cycles.

Only the division into tasks looks at the target's cores, and nothing at its caches, since the rest can change the
order of a sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from hlo_tools.analysis.contractions import Contraction, Loops, contraction_of, trip_count
from hlo_tools.backend.cpu.contraction.blocks import CacheBlock
from hlo_tools.backend.cpu.convolution.microkernel import tile_runs
from hlo_tools.backend.cpu.convolution.patches import Patch, windowed_loops
from hlo_tools.backend.cpu.convolution.schedule import ConvolutionSchedule
from hlo_tools.backend.cpu.outer_products import most_rows, most_vectors
from hlo_tools.backend.cpu.tasks import choose_task_size
from hlo_tools.backend.emit.fusion.indexing import MAX_SHUFFLED_STRIDE
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div, round_up

_TILE_VECTORS = 3
_LEAST_ACCUMULATORS = 8  # two FMA units with a latency of four cycles
_K_BLOCK = 512
# In vectors, since processors with wider ones have larger caches.
_PATCH_VECTORS = 8192  # the patch is read again for each tile's features, from the L2 cache
_SUM_VECTORS = 256  # the sums, and a patch that is read only once, stay in the L1 cache
_BLOCK_VECTORS = (256, 128, 64, 32, 16, 8, 4, 2)  # the candidates are the blocks of pixels near these sizes
_LEAST_PREFETCHED_BYTES = 1 << 18  # a smaller result is likely to be in the L2 cache

# In cycles
_VECTOR_COPY = 2.5
_GATHERED_ELEMENT = 1.5
_RUN = 12  # to begin a contiguous run of the image or the result, which is not being prefetched
_TILE_OVERHEAD = 30
_WEIGHT = 0.15  # to fetch one again for another block of pixels
_LEAST_ITEM = 12_000  # less than this is done sooner than another thread can be handed it
_IMBALANCE = 0.15  # of a work item: cores are never quite in step


class _Candidate(NamedTuple):
    """The cycles are those for one block of pixels of one group."""

    patch: Patch
    halos: int
    tail: bool
    filling: float
    multiplying: float

    @property
    def cycles(self) -> float:
        return self.patch.block.count * (self.filling + self.multiplying)


def choose_convolution(hero: Instruction, target: Target) -> ConvolutionSchedule:
    return next(convolution_schedules(hero, None, target))


def convolution_schedules(
    hero: Instruction, tile: tuple[int, int] | None, target: Target
) -> Iterator[ConvolutionSchedule]:
    """For a tile of so many rows and vectors, or the default one. The most promising come first."""
    c = contraction_of(hero)
    rows, vectors = tile or _register_tile(trip_count(c.n), target)
    candidates = _candidates(c, rows, vectors, target.lanes(c.accumulator.itemsize))
    return (_schedule(hero, x, rows, vectors, target) for x in sorted(candidates, key=lambda x: x.cycles))


def _schedule(hero: Instruction, best: _Candidate, rows: int, vectors: int, target: Target) -> ConvolutionSchedule:
    c, lanes = best.patch.contraction, best.patch.lanes
    features, k = trip_count(c.n), trip_count(c.k)
    blocks = trip_count(c.batch) * best.patch.block.count
    parts = _feature_parts(best, blocks, ceil_div(features, rows), target.cores)
    return ConvolutionSchedule(
        pixel_block=best.patch.block.size,
        halos=best.halos,
        k_block=min(k, round_up(ceil_div(k, ceil_div(k, _K_BLOCK)), lanes)),
        rows=rows,
        vectors=vectors,
        tail=best.tail,
        prefetch=hero.array.nbytes >= _LEAST_PREFETCHED_BYTES,
        feature_parts=parts,
        parts_outermost=hero.operands[1].array.size > hero.operands[0].array.size + hero.array.size,
        task_size=choose_task_size(blocks * parts, best.filling + best.multiplying / parts, target),
    )


def _register_tile(features: int, target: Target) -> tuple[int, int]:
    """Registers are left for the pixels and the weights. Fewer rows make a wider tile."""
    most = min(target.vector_registers // (_TILE_VECTORS + 1), most_rows(target, _TILE_VECTORS))
    rows = ceil_div(features, ceil_div(features, most))
    return rows, max(_TILE_VECTORS, min(_LEAST_ACCUMULATORS, most_vectors(target, rows)))


def _candidates(c: Contraction, rows: int, vectors: int, lanes: int) -> Iterator[_Candidate]:
    has_vectors_of_k = trip_count(c.k) % lanes == 0
    for block in _pixel_blocks(c.m, lanes):
        windowed = len(windowed_loops(c, block))
        for halos in sorted({0, min(windowed, 1), windowed}):
            patch = Patch(c, block, halos, lanes)
            may_have_tail = has_vectors_of_k and patch.positions % lanes and not block.overlaps
            for tail in (False, True) if may_have_tail else (False,):
                yield _Candidate(patch, halos, tail, _filling(patch), _multiplying(patch, rows, vectors, halos, tail))


def _pixel_blocks(loops: Loops, lanes: int) -> list[CacheBlock]:
    sizes: set[int] = set()
    for limit in (lanes * vectors for vectors in _BLOCK_VECTORS):
        inner = 1
        for loop in reversed(loops):
            if inner * loop.size > limit:
                sizes.update(inner * extent for extent in _extents(loop.size, limit // inner, inner, lanes))
                break
            inner *= loop.size
        else:
            sizes.add(inner)
    return [CacheBlock.of_size(loops, size, "pixel_block") for size in sorted(sizes, reverse=True)]


def _extents(size: int, most: int, inner: int, lanes: int) -> list[int]:
    """Of a loop with `inner` pixels in each iteration: an even share, one that divides it, and one of whole vectors."""
    even = ceil_div(size, ceil_div(size, most))
    divisor = next((n for n in range(most, most // 2, -1) if size % n == 0), even)
    return [even, divisor, min(size, round_up(even, lanes // math.gcd(inner, lanes)))]


def _filling(patch: Patch) -> float:
    """A dimension with a window or with padding ends each run of the copy."""
    dims, lanes = list(patch.pixels.values()), patch.lanes
    step, run = (dims[-1].step, dims[-1].size) if dims else (1, 1)
    if step == 1 and len(patch.planes) <= 1:
        run = patch.plane_size
    copy = ceil_div(run, lanes) * _VECTOR_COPY * step if step <= MAX_SHUFFLED_STRIDE else run * _GATHERED_ELEMENT
    return patch.plane_count * (patch.plane_size / run * (copy + 1) + _RUN)


def _multiplying(patch: Patch, rows: int, vectors: int, halos: int, tail: bool) -> float:
    """With the epilogue."""
    features, k, lanes = trip_count(patch.contraction.n), trip_count(patch.contraction.k), patch.lanes
    rest = patch.positions % lanes if tail else 0
    cycles = rest * (k / lanes * max(rows, _LEAST_ACCUMULATORS) * 0.6 + ceil_div(k, _K_BLOCK) * 2 * _TILE_OVERHEAD)
    for width, count in tile_runs(ceil_div(patch.positions - rest, lanes), vectors):
        loads = rows + 2 + width * (2 if halos else 1)  # an unaligned vector spans two cache lines
        cycles += count * (k * max(rows * width, loads, _LEAST_ACCUMULATORS) / 2 + _TILE_OVERHEAD)
    run = patch.block.size if patch.positions == patch.block.size else patch.block.innermost_extent
    cycles += rows * (patch.block.size / run * (ceil_div(run, lanes) * _VECTOR_COPY + 1) + _RUN + k * _WEIGHT)
    in_l1 = rows * patch.sums_pitch + (patch.size if features == rows else 0)
    for size, budget in ((patch.size, _PATCH_VECTORS), (in_l1, _SUM_VECTORS)):
        cycles *= 1 + 0.1 * max(0, math.log2(size / lanes / budget))
    return ceil_div(features, rows) * cycles


def _feature_parts(best: _Candidate, blocks: int, tiles: int, cores: int) -> int:
    """More work items balance the cores better, but each fills the patch again."""

    def elapsed(parts: int) -> float:
        item = best.filling + best.multiplying * ceil_div(tiles, parts) / tiles
        return item * (ceil_div(blocks * parts, cores) + _IMBALANCE * (cores > 1))

    most = max(1, min(tiles, 4 * cores, int(best.multiplying // _LEAST_ITEM)))
    return min(range(1, most + 1), key=elapsed)
