"""Choosing a GEMM's schedule. Every tile size, block size and layout is decided here.

The order of a sum decides how it rounds, so it is chosen first, without a look at the target's caches or cores: results
are the same on every processor with the same vector registers. The rest is then fitted to the target.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from hlo_tools.analysis.affine import flattened
from hlo_tools.analysis.contractions import Contraction, Loops, contraction_of, trip_count
from hlo_tools.backend.cpu.contraction import layouts, narrow_integers
from hlo_tools.backend.cpu.contraction.blocks import BlockedGemm, CacheBlock
from hlo_tools.backend.cpu.contraction.cost_model import (
    FMA_LATENCY,
    MOST_BLOCK_BYTES,
    GemmCostModel,
    GemmWork,
    OperandReads,
    operand_budget,
)
from hlo_tools.backend.cpu.contraction.packing import CONFLICT_STRIDE_BYTES
from hlo_tools.backend.cpu.contraction.schedule import GemmSchedule, KeptOperand, LhsLayout, RegisterTile, RhsLayout
from hlo_tools.backend.cpu.outer_products import most_rows
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, round_up

# The register tile
_TILE_ROWS = 6  # MR
_NARROW_TILE_ROWS = (8, 9, 6)  # for a tile of at most half the width: the first that divides the block's rows
MOST_TILE_ROWS = 12  # each row of the lhs takes a general register
_LEAST_TILE_ROWS = 4  # fewer take as long, since each iteration waits for the one before
_TOLERATED_OVERHANG = 0.02  # of a block's rows

# The candidates for cache blocks are the largest within each of these limits.
_M_LIMITS = (512, 256, 128, 48)
_M_LIMIT_IN_PLACE = 1024  # rows that are read in place take no scratch memory
_N_LIMITS = (32, 16, 8, 4)  # in vectors
_K_LIMITS = (800, 400, 64)

# Keeping the rhs
_SHORT_M_LIMIT = 72  # twice as many where windows overlap, since the rows around a block are packed too
_KEPT_VECTORS = 16  # of columns; with many fewer, the lhs streams past too often
_ROWS_PER_PACKING = 192

# Split-K
_MAX_SPLIT_TASKS = 64
_PARTIAL_SUM_BYTES, _MOST_PARTIAL_SUM_BYTES = 512 * 1024, 1536 * 1024
_OPERANDS_PER_PARTIAL_SUM = 6  # between those limits

# Packing does not pay for an operand whose elements are hardly used again.
_FEW_ROWS = 12  # up to this MC, the rhs is read in place if it can be
_FEW_COLUMNS = 16  # up to this NC, so is the lhs

_LEAST_PREFETCHING_K = 64

# The order of a sum may not depend on the target's cores, so it is chosen for all of these counts alike.
_CORE_COUNTS = (1, 2, 4, 8, 16)
# Blocks fitted to the target replace that choice only if this much quicker. Less is within the error of the estimates.
_LEAST_GAIN = 1.02


class Candidate(NamedTuple):
    """One way to block and split the GEMM, with its estimated time."""

    cycles: float
    tasks: int
    split_k: int
    gemm: BlockedGemm
    model: GemmCostModel
    keep: KeptOperand = "neither"


def choose_contraction(body: Computation, hero: Instruction, target: Target) -> GemmSchedule:
    chooser = GemmChooser(body, hero, target)
    best = _fit_to_target(_choose_summation_order(chooser.models, target), target)
    best = _with_kept_rhs(best, target) or best._replace(gemm=_with_unpacked_rhs(best.gemm, best.model))
    return chooser.schedule(best, default_tile(target))


class GemmChooser:
    """What all schedules of one fusion have in common."""

    def __init__(self, body: Computation, hero: Instruction, target: Target) -> None:
        self.body, self.hero, self.target = body, hero, target
        c, packed = _with_packed_words(layouts.with_affine_k(contraction_of(hero)), target)
        self.pmaddwd, self.vnni = packed == narrow_integers.HALVES, packed == narrow_integers.BYTES
        lhs, rhs = OperandReads.of(c.lhs), OperandReads.of(c.rhs)
        result, lanes = flattened(c.result, hero.array.dims), target.lanes(c.accumulator.itemsize)
        # The second has the operands swapped.
        self.models = GemmCostModel(c, lhs, rhs, result, lanes), GemmCostModel(c.swapped(), rhs, lhs, result, lanes)

    def schedule(self, candidate: Candidate, tile: RegisterTile) -> GemmSchedule:
        """The edge tiles, layouts and prefetches follow from the blocks and the main tile."""
        _, tasks, split_k, gemm, model, keep = candidate
        in_result = split_k == 1 and layouts.can_accumulate_in_result(gemm, self.body, self.hero, model.lanes)
        lhs, prefetch = _lhs_layout(gemm), _is_worth_prefetching(gemm, self.target)
        by_rows = lhs == "in_place" and self.target.gains_from_stream_hints and _has_long_rows(gemm, model, self.target)
        return GemmSchedule(
            pmaddwd=self.pmaddwd,
            vnni=self.vnni,
            swap_operands=model is self.models[1],
            m_block=gemm.m.size,
            n_block=gemm.n.size,
            k_block=gemm.k.size,
            tiles=_register_tiles(gemm.m.size, ceil_div(gemm.n.size, model.lanes), tile, self.target.fma_units),
            lhs=lhs,
            rhs=_rhs_layout(gemm, model.lanes, tile.vectors),
            accumulate_in_result=in_result,
            split_k=split_k,
            tasks=min(tasks, gemm.output_blocks * split_k),
            prefetch=prefetch,
            prefetch_rows=prefetch and by_rows,
            keep=keep,
        )


def _with_packed_words(c: Contraction, target: Target) -> tuple[Contraction, int]:
    """With as many neighbours along K in each element as the target multiplies at once, and their number."""
    counts = [narrow_integers.BYTES] * narrow_integers.has_vnni(target) + [narrow_integers.HALVES]
    for count in counts if target.triple.startswith("x86_64") else ():
        if (loop := narrow_integers.packable_loop(c, count)) is not None:
            return narrow_integers.with_packed_words(c, loop, count), count
    return c, 1


# Register tiles


def default_tile(target: Target) -> RegisterTile:
    """As many vectors as leave registers for the operands: 6 x 2 for AVX2, 6 x 4 for AVX-512, 5 x 4 for NEON."""
    vectors = (target.vector_registers - 1) // (_TILE_ROWS + 1)
    return RegisterTile(min(_TILE_ROWS, most_rows(target, vectors)), vectors)


@lru_cache(maxsize=1024)
def _register_tiles(rows: int, vectors: int, tile: RegisterTile, fma_units: int) -> tuple[RegisterTile, ...]:
    """For an output block: a full tile, and a narrower one for the columns that are left over."""
    widths = [width for width in (tile.vectors, vectors % tile.vectors) if 0 < width <= vectors]
    heights = [tile.rows if 2 * x > tile.vectors else _narrow_tile_rows(rows, x, tile, fma_units) for x in widths]
    return tuple(RegisterTile(mr, nr, _edge_rows(rows, mr)) for mr, nr in zip(heights, widths, strict=True))


def _narrow_tile_rows(rows: int, vectors: int, full: RegisterTile, fma_units: int) -> int:
    """A narrow tile needs more rows to keep the FMA units busy."""
    least = min(ceil_div(fma_units * FMA_LATENCY, vectors), MOST_TILE_ROWS)
    heights = [least] if vectors == 1 else [x for x in _NARROW_TILE_ROWS if x >= least]
    return max(min(heights, key=lambda height: rows % height > 0), full.rows)


def _edge_rows(rows: int, tile_rows: int) -> int:
    """A shorter tile for the last rows is quicker than one that overhangs, but is one more microkernel to compile."""
    rest = rows % tile_rows
    edge = max(round_up(rest, 2), _LEAST_TILE_ROWS)
    is_tolerated = tile_rows - max(rest, _LEAST_TILE_ROWS) <= rows * _TOLERATED_OVERHANG
    return 0 if rest == 0 or edge >= tile_rows or is_tolerated else edge


# Cache blocks, split-K and tasks


def _choose_summation_order(models: Sequence[GemmCostModel], target: Target) -> Candidate:
    """The best candidate for default caches and any number of cores. Its operand order, KC and split-K are final."""
    generic = dataclasses.replace(target, l1_bytes=Target.l1_bytes, l2_bytes=_usual_l2_bytes(target))
    return min((x for model in models for x in candidates(model, generic, _CORE_COUNTS)), key=lambda x: x.cycles)


def candidates(model: GemmCostModel, target: Target, core_counts: tuple[int, ...]) -> Iterator[Candidate]:
    """For the default tile."""
    tile = default_tile(target)
    for gemm in _blockings(model, tile, target):
        work = _work(model, gemm, tile, target)
        for split_k in _split_ks(work.output_blocks, gemm):
            yield Candidate(*work.divided(split_k, core_counts), split_k, gemm, model)


def estimated(
    model: GemmCostModel,
    gemm: BlockedGemm,
    split_k: int,
    tile: RegisterTile,
    target: Target,
    keep: KeptOperand = "neither",
) -> Candidate:
    work = _work(model, gemm, tile, target, keep)
    return Candidate(*work.divided(split_k, (target.cores,)), split_k, gemm, model, keep)


def _usual_l2_bytes(target: Target) -> int:
    """Processors with wider vectors have larger caches."""
    return Target.l2_bytes * max(target.vector_bits // 256, 1)


def _fit_to_target(portable: Candidate, target: Target) -> Candidate:
    """Choose MC, NC and the tasks again, for the target's own caches and cores."""
    model, split_k, tile = portable.model, portable.split_k, default_tile(target)
    gemms = output_blockings(model, portable.gemm.k, tile, target)
    best = min((estimated(model, gemm, split_k, tile, target) for gemm in gemms), key=lambda x: x.cycles)
    incumbent = estimated(model, portable.gemm, split_k, tile, target)
    return incumbent if _fits_l2(portable.gemm, target) and incumbent.cycles <= best.cycles * _LEAST_GAIN else best


def output_blockings(model: GemmCostModel, k: CacheBlock, tile: RegisterTile, target: Target) -> list[BlockedGemm]:
    """Those that fit the cache with this block of K, or else the smallest."""
    m_blocks = _m_blocks(model, tile)
    gemms = [BlockedGemm(model.contraction, m, n, k) for n in _n_blocks(model, tile) for m in m_blocks]
    return [gemm for gemm in gemms if _fits_l2(gemm, target)] or gemms[-1:]


def _blockings(model: GemmCostModel, tile: RegisterTile, target: Target) -> Iterator[BlockedGemm]:
    m_blocks = _m_blocks(model, tile)
    for n in _n_blocks(model, tile):
        longest = operand_budget(target) // (n.size * model.itemsize)
        for k in _blocks(model.contraction.k, [min(limit, longest) for limit in _K_LIMITS], 1):
            for m in m_blocks:
                if _fits_l2(gemm := BlockedGemm(model.contraction, m, n, k), target):
                    yield gemm


def _work(
    model: GemmCostModel, gemm: BlockedGemm, tile: RegisterTile, target: Target, keep: KeptOperand = "neither"
) -> GemmWork:
    tiles = _register_tiles(gemm.m.size, ceil_div(gemm.n.size, model.lanes), tile, target.fma_units)
    return model.work(gemm, tiles, target, keep)


def _with_kept_rhs(best: Candidate, target: Target) -> Candidate | None:
    """If a thread can keep wide columns of the rhs for all of K, short blocks of rows cost no more packing.

    Cores then finish together, and the sums and the next rows of the lhs stay near in the cache.
    """
    model, old, tile = best.model, best.gemm, default_tile(target)
    c, rows = old.contraction, trip_count(old.contraction.m)
    if best.split_k > 1 or rows < 2 * _ROWS_PER_PACKING or model.is_prepacked:
        return None
    columns = min(kept_elements(old, target), _KEPT_VECTORS * model.lanes)
    if trip_count(c.n) * old.k.size * old.k.count * model.itemsize <= operand_budget(target):
        columns = trip_count(c.n)  # the lhs then streams past only once
    if columns < min(trip_count(c.n), _KEPT_VECTORS * model.lanes * 3 // 4):
        return None
    n = block_within(c.n, columns, tile.vectors * model.lanes)
    gemm = old._replace(m=block_within(c.m, _SHORT_M_LIMIT * (1 + model.has_windows), tile.rows), n=n)
    is_repaid = rows * trip_count(c.batch) * n.count >= _ROWS_PER_PACKING * target.cores
    if not is_repaid or _rhs_layout(gemm, model.lanes, tile.vectors) == "in_place":
        return None
    kept = estimated(model, gemm, 1, tile, target, "rhs")
    return kept if kept.cycles < best.cycles * _LEAST_GAIN else None


def kept_elements(gemm: BlockedGemm, target: Target) -> int:
    """How many rows of the lhs, or columns of the rhs, can stay in the L2 cache while the rest streams past."""
    return target.l2_bytes // 4 // (gemm.k.size * gemm.k.count * gemm.contraction.accumulator.itemsize)


def _fits_l2(gemm: BlockedGemm, target: Target) -> bool:
    """The block of the rhs is read again for each row of tiles, and the sums for each block of K."""
    row_bytes = gemm.n.size * gemm.contraction.accumulator.itemsize
    sums_budget = min(target.l2_bytes // 2, MOST_BLOCK_BYTES)
    return gemm.k.size * row_bytes <= operand_budget(target) and gemm.m.size * row_bytes <= sums_budget


def _split_ks(blocks: int, gemm: BlockedGemm) -> list[int]:
    """1, and further powers of two if there are too few output blocks to occupy many cores."""
    if 2 * blocks > _MAX_SPLIT_TASKS:
        return [1]
    result_bytes = blocks * gemm.m.size * gemm.n.size * gemm.contraction.accumulator.itemsize
    budget = _operand_bytes(gemm.contraction) // _OPERANDS_PER_PARTIAL_SUM
    budget = min(max(budget, _PARTIAL_SUM_BYTES), _MOST_PARTIAL_SUM_BYTES)
    most = min(gemm.k.count, _MAX_SPLIT_TASKS // blocks, budget // result_bytes)
    return [1 << power for power in range(max(most, 1).bit_length())]


def _m_blocks(model: GemmCostModel, tile: RegisterTile) -> list[CacheBlock]:
    return _blocks(model.contraction.m, (_M_LIMIT_IN_PLACE, *_M_LIMITS) if model.lhs.is_view else _M_LIMITS, tile.rows)


def _n_blocks(model: GemmCostModel, tile: RegisterTile) -> list[CacheBlock]:
    return _blocks(model.contraction.n, [n * model.lanes for n in _N_LIMITS], tile.vectors * model.lanes)


def _blocks(loops: Loops, limits: Sequence[int], tile: int) -> list[CacheBlock]:
    """A block within each limit, from large to small. `tile` is the register tile's size in this dimension."""
    blocks: list[CacheBlock] = []
    for limit in limits:
        if not blocks or blocks[-1].size > limit:
            blocks.append(block_within(loops, limit, tile))
    return blocks


def block_within(loops: Loops, limit: int, tile: int) -> CacheBlock:
    extents, inner = dict.fromkeys(loops, 1), 1
    for loop in reversed(loops):
        if inner * loop.size > limit:
            extents[loop] = _least_wasteful_extent(loop.size, max(limit // inner, 1), inner, tile)
            break
        extents[loop] = loop.size
        inner *= loop.size
    return CacheBlock.of(extents)


@lru_cache(maxsize=1024)
def _least_wasteful_extent(size: int, most: int, inner: int, tile: int) -> int:
    """For a loop with `inner` elements in each iteration. Overlapping blocks and overhanging tiles both waste work."""
    unit, fewest = tile // math.gcd(inner, tile), ceil_div(size, most)
    even = [ceil_div(size, parts) for parts in range(fewest, min(2 * fewest, fewest + 8))]
    rounded = [round_up(n, unit) for n in even if round_up(n, unit) <= most]

    def tiles(extent: int) -> int:
        # Beginning a block costs as much as a tile.
        return ceil_div(size, extent) * (ceil_div(extent * inner, tile) + 1)

    return min([*even, *rounded], key=tiles)


# Packing


def _with_unpacked_rhs(gemm: BlockedGemm, model: GemmCostModel) -> BlockedGemm:
    """With few rows, packing the rhs takes as long as the products. Whole vectors of columns need no packing."""
    lanes = model.lanes
    if gemm.m.size > _FEW_ROWS or not model.rhs.is_view or model.rhs_n_run <= lanes:
        return gemm
    loop, extent = list(gemm.n.extents.items())[-1]
    if extent % lanes == 0 or extent != gemm.n.size or loop.size < lanes:
        return gemm
    wider = round_up(extent, lanes)
    if wider >= loop.size:  # two blocks that overlap cover the loop instead
        wider = round_up(ceil_div(loop.size, 2), lanes)
    return gemm._replace(n=CacheBlock.of(gemm.n.extents | {loop: wider}))


def _operand_bytes(c: Contraction) -> int:
    return sum(x.instr.array.size * x.source_type.itemsize for x in (c.lhs, c.rhs))


def _is_worth_prefetching(gemm: BlockedGemm, target: Target) -> bool:
    """Small arrays are likely to be in the cache already, and short sums leave no time between the prefetches."""
    if not target.has_vectors:  # the exported loop IR has neither prefetches nor the casts that list their addresses
        return False
    c, m, n, k = gemm
    nbytes = _operand_bytes(c) + gemm.output_blocks * m.size * n.size * c.accumulator.itemsize
    return nbytes > target.l2_bytes // 2 and k.size >= _LEAST_PREFETCHING_K and m.size > _FEW_ROWS


def _has_long_rows(gemm: BlockedGemm, model: GemmCostModel, target: Target) -> bool:
    """Whether the next block of the lhs would crowd the cache, so that its rows are better fetched just in time."""
    return model.lhs_k_run > 1 and gemm.m.size * gemm.k.size * model.itemsize > target.l2_bytes // 24


def _lhs_layout(gemm: BlockedGemm) -> LhsLayout:
    c = gemm.contraction
    if (strides := layouts.strides_in_place(gemm, c.lhs, gemm.m, gemm.k)) is None:
        return "packed"
    k_stride = min((abs(strides[loop]) for loop, extent in gemm.k.extents.items() if extent > 1), default=0)
    is_dense = k_stride * c.accumulator.itemsize <= CONFLICT_STRIDE_BYTES
    return "in_place" if is_dense or gemm.n.size <= _FEW_COLUMNS else "packed"


def _rhs_layout(gemm: BlockedGemm, lanes: int, tile_vectors: int) -> RhsLayout:
    c, width = gemm.contraction, gemm.n.innermost_extent
    if (strides := layouts.strides_in_place(gemm, c.rhs, gemm.k, gemm.n)) is not None:
        if matrix := layouts.rhs_as_matrix(gemm, strides, lanes):
            is_dense = abs(matrix.row) * c.accumulator.itemsize <= CONFLICT_STRIDE_BYTES // 2
            if is_dense or gemm.m.size <= _FEW_ROWS:
                return "in_place"
        if tile_vectors * lanes % width == 0 and layouts.rhs_as_panels(gemm, strides, lanes):
            return "prepacked_panels"
    return "packed_matrix" if width % (tile_vectors * lanes) else "packed_panels"
