"""Choosing a thin dot's schedule. Only `n_block` and `tasks`, which change no sum, depend on the caches and cores."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hlo_tools.analysis.thin_dots import is_marked_thin, streamed_operand
from hlo_tools.backend.cpu.thin.product import LEAST_RUN, ThinProduct
from hlo_tools.backend.cpu.thin.schedule import ThinSchedule
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div, power_below, round_up

_STREAMS = 8  # enough to use a core's bandwidth, and no more than the ways of an L1 cache
_PREFETCH_BYTES = 768
_NEAR_PREFETCH_BYTES, _FEW_STREAMS = 256, 4  # where the hardware's prefetcher does most of the work
_LEAST_BROADCAST_BYTES = 16  # narrower pieces make the rows slow to pack
_FMA_LATENCY = 4

# Along K
_PACKED_ROW_BYTES = 256 * 1024  # they are read again for each tile, from the L2 cache
_STAGED_BYTES = 24 * 1024
_LONGEST_SUM = 1024  # terms in one lane

# Along N
_MOST_STREAMS = 32  # that prefetchers follow
_BLOCK_BYTES, _MOST_TERMS = 32 * 1024, 128  # short rows of weights share pages, so a block may have more of them
_MOST_SPREAD_ROWS, _COLUMNS_PER_SPREAD_ROW = 4, 32  # otherwise gathering the terms costs more than long streams gain
_CACHED_BYTES = 512 * 1024  # weights this small may well stay in the cache
_NARROW_ROW_BYTES = 1024  # too few columns to share among cores
_MOST_SPLIT_K, _LEAST_PART_BYTES = 16, 256 * 1024
_TERMS_PER_PARTIAL_SUM = 24  # for each row, so that the partial sums are few beside the weights
_SPLIT_ROW_BYTES = 128 * 1024  # longer rows of weights give every core a long stream without split-K

# Work items
_LEAST_ITEM_BYTES = 128 * 1024  # of weights as wide as the sums
_ROWS_PER_FETCH = 8  # multiplying so many takes as long as fetching the weights
_PACKING_COLUMNS_PER_ROW, _LEAST_PACKING_COLUMNS = 64, 512  # so many repay packing the rows again
_SUMS_IN_L2, _MOST_COLUMNS = 8, 8192  # the cache has room for so many blocks of sums
_LEAST_STREAM_BYTES = 8192
_ITEMS_PER_CORE = 8


class _Tile(NamedTuple):
    cycles: float  # for each weight
    rows: int
    columns: int
    k_lanes: int
    staged: bool


def choose_thin(hero: Instruction, target: Target) -> ThinSchedule | None:
    """None if the GEMM kernel is better."""
    if not is_marked_thin(hero) and streamed_operand(hero) is None:
        return None
    return next(thin_schedules(hero, target), None)


def thin_schedules(hero: Instruction, target: Target) -> Iterator[ThinSchedule]:
    """One for each register tile, the most promising first. There are none unless the weights have streams."""
    product = ThinProduct.of(hero)
    along_n = product.n_stride < product.k_stride
    stride, run = (product.n_stride, product.n_run) if along_n else (product.k_stride, product.k_run)
    if product.sizes[1] > 1 and not (0 < stride <= 1 and run >= LEAST_RUN):
        return
    tiles, schedule_of = (_tiles_along_n, _along_n) if along_n else (_tiles_along_k, _along_k)
    for tile in sorted(tiles(product, target)):
        schedule = schedule_of(product, tile, target)
        if tile.rows == 1 and not target.gains_from_stream_hints:
            schedule = _for_hardware_prefetcher(schedule)
        yield with_work_items(schedule, product, target)


def _for_hardware_prefetcher(s: ThinSchedule) -> ThinSchedule:
    """For one row, which leaves no arithmetic to hide the prefetches behind. It changes no sum."""
    columns = min(s.tile_columns, _FEW_STREAMS) if s.along == "k" else s.tile_columns
    return dataclasses.replace(s, tile_columns=columns, prefetch_bytes=_NEAR_PREFETCH_BYTES)


def _step_cycles(accumulators: int, loads: int, other_operations: float) -> float:
    """A core starts two operations and two loads in a cycle. Each load costs a little even where that is enough."""
    return max((accumulators + other_operations) / 2, loads / 2, _FMA_LATENCY) + loads / 8


def _staging_cycles(product: ThinProduct) -> float:
    """For a vector of weights."""
    return product.decoding / 2 + 1


def _most_decoded(product: ThinProduct) -> int:
    """Vectors of weights in a step. If decoding them sets the pace, more would only take longer to compile."""
    return _FMA_LATENCY if product.decoding > _FMA_LATENCY and product.sizes[1] <= 2 else _STREAMS


def _along_k(product: ThinProduct, tile: _Tile, target: Target) -> ThinSchedule:
    (_, m, _, k), itemsize = product.sizes, product.contraction.accumulator.itemsize
    lanes = target.lanes(itemsize)
    longest = min(_PACKED_ROW_BYTES // (m * itemsize), _LONGEST_SUM * tile.k_lanes)
    if tile.staged:
        longest = min(longest, _STAGED_BYTES // (tile.columns * itemsize))
    k_block = round_up(ceil_div(k, ceil_div(k, longest)), lanes)
    return _schedule("k", tile, k_block, spread=True)


def _tiles_along_k(product: ThinProduct, target: Target) -> Iterator[_Tile]:
    (_, m, n, k), itemsize = product.sizes, product.contraction.accumulator.itemsize
    lanes = k_lanes = target.lanes(itemsize)
    while k_lanes >= min(lanes, _LEAST_BROADCAST_BYTES // itemsize):
        for vectors in range(1, min(k_lanes, target.vector_registers // 4) + 1):
            rows, spare = vectors * lanes // k_lanes, 1 + bool(product.decoding)
            row_tiles = ceil_div(m, rows)
            staged = bool(product.decoding) and (row_tiles > 1 or k_lanes < lanes)
            spare = 1 if staged else spare
            columns = min(_most_decoded(product), n, (target.vector_registers - spare) // vectors - 1)
            # The packed rows come from the L2 cache, and so do weights that many tiles of rows read whole vectors of.
            # The last term is for the prefetches.
            loads = 2 * vectors + columns * (1 + (row_tiles > 1) * k_lanes / lanes) + columns / row_tiles / 2
            step = _step_cycles(vectors * columns, int(loads), 0 if staged else columns * product.decoding)
            reduction = 1.5 * (vectors + k_lanes.bit_length()) / k
            cycles = row_tiles * (step / columns / k_lanes + reduction) + staged * _staging_cycles(product) / lanes
            yield _Tile(cycles, rows, columns, k_lanes, staged)
        k_lanes //= 2


def _along_n(product: ThinProduct, tile: _Tile, target: Target) -> ThinSchedule:
    (batch, m, n, k), itemsize = product.sizes, product.contraction.accumulator.itemsize
    is_cached = batch * n * k * itemsize <= _CACHED_BYTES
    spread = m <= min(_MOST_SPREAD_ROWS, n // _COLUMNS_PER_SPREAD_ROW) and not is_cached
    if spread:  # narrow weights leave memory time to spare, so it counts for more that the sums are updated seldom
        k_block = _STREAMS * (1 + (product.source_itemsize < itemsize))
    else:
        nearby = _BLOCK_BYTES // (product.k_stride * product.source_itemsize)
        k_block = power_below(min(max(nearby, _MOST_STREAMS), k, _MOST_TERMS))
    split_k = min(
        _MOST_SPLIT_K // batch,
        k // max(m * _TERMS_PER_PARTIAL_SUM, k_block),
        n * k * itemsize // _LEAST_PART_BYTES,
        (_NARROW_ROW_BYTES if is_cached else _SPLIT_ROW_BYTES) // (n * product.source_itemsize),
    )
    schedule = _schedule("n", tile, k_block, spread=spread)
    return dataclasses.replace(schedule, split_k=power_below(max(split_k, 1)))


def _tiles_along_n(product: ThinProduct, target: Target) -> Iterator[_Tile]:
    (_, m, n, _), lanes = product.sizes, target.lanes(product.contraction.accumulator.itemsize)
    for vectors in range(1, min(_most_decoded(product), max(n // lanes, 1)) + 1):
        most_rows = max((target.vector_registers - 1) // vectors - 1, 1)
        row_tiles = ceil_div(m, most_rows)
        rows, columns, staged = ceil_div(m, row_tiles), vectors * lanes, bool(product.decoding) and row_tiles > 1
        loads = rows + vectors * (1 if row_tiles == 1 else 3)  # weights that are read again come from the L2 cache
        step = _step_cycles(rows * vectors, loads, 0 if staged else vectors * product.decoding)
        cycles = row_tiles * step / columns + staged * _staging_cycles(product) / lanes
        # Columns that do not fill the tiles are left to two blocks that overlap.
        computed = n if n % columns == 0 else round_up(n, 2 * columns)
        yield _Tile(cycles * computed / n, rows, columns, 1, staged)


def _schedule(along: Literal["k", "n"], tile: _Tile, k_block: int, *, spread: bool) -> ThinSchedule:
    return ThinSchedule(
        along=along,
        k_lanes=tile.k_lanes,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        n_block=tile.columns,
        k_block=k_block,
        spread=spread,
        staged=tile.staged,
        prefetch_bytes=_PREFETCH_BYTES,
        prefetch_level=1 if spread else 2,  # neighbouring rows tend to share the sets of the L1 cache
        split_k=1,
        tasks=1,
    )


def with_work_items(s: ThinSchedule, product: ThinProduct, target: Target) -> ThinSchedule:
    """Wide blocks of columns have long streams and pack the rows seldom. Narrower ones keep all cores busy."""
    (batch, m, n, k), itemsize, cores = product.sizes, product.contraction.accumulator.itemsize, target.cores
    worthwhile = max(batch * n * k * itemsize * ceil_div(m, _ROWS_PER_FETCH) // _LEAST_ITEM_BYTES, 1)
    parts, narrowest = batch * s.split_k, min(_PACKING_COLUMNS_PER_ROW * m, _LEAST_PACKING_COLUMNS)
    if s.along == "n":
        narrowest = _LEAST_STREAM_BYTES // product.source_itemsize
    rounds = min(_ITEMS_PER_CORE, parts * n // narrowest // cores, worthwhile // cores)
    items = min(worthwhile, cores * max(rounds, 1))
    widest = min(target.l2_bytes // _SUMS_IN_L2 // (m * itemsize), _MOST_COLUMNS)
    blocks = max(ceil_div(items, parts), ceil_div(n, max(widest, s.tile_columns)))
    if parts < items and parts * blocks > cores:  # whole rounds, so that no core waits for the last one
        blocks = round_up(blocks, cores // math.gcd(parts, cores))
    while (n_block := round_up(ceil_div(n, blocks), s.tile_columns)) > n:
        blocks += 1
    tasks = min(parts * ceil_div(n, n_block), worthwhile, _ITEMS_PER_CORE * cores)
    return dataclasses.replace(s, n_block=n_block, tasks=tasks)
