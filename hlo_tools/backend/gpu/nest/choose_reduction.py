"""The default schedule of a nest with reductions. It decides the order of each sum, so it depends on shapes alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.analysis.reducers import commutes
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.nest.chunks import segments
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest
from hlo_tools.backend.gpu.nest.reductions import ReductionSchedule
from hlo_tools.backend.gpu.nest.rows import Rows, inner_loops
from hlo_tools.backend.gpu.nest.thread_groups import ThreadLayout
from hlo_tools.backend.gpu.nest.unrolling import SHORT_TERMS
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div, power_above, power_below

_BUSY_THREADS = 2**16  # about as many as keep a large GPU busy, if each has several loads in flight
_BUSY_BLOCKS = 128  # about one for each core
_MANY_ROWS = 2**14  # so many keep it busy with a thread for each
_BLOCK_SIZE = 128
_SECTOR = 32  # bytes: the smallest transfer from memory
_UNROLL, _MOST_UNROLL = 4, 16
_ROW_REGISTERS = 32  # of a thread, for the elements of a row or for accumulators


def choose_reduction(nest: FusionNest) -> ReductionSchedule | None:
    """None where each thread does best to compute whole elements by itself."""
    loops = inner_loops(nest.space)
    # Only a group has memory for a staged row, so every axis that such a row depends on is an outer one.
    least = max((loop.depth for loop in loops if loop.is_staged), default=0)
    depths = {max(loop.depth, least) for loop in loops if loop.is_staged or loop.trips > SHORT_TERMS}
    candidates = {rows: _schedule(rows) for rows in (Rows(nest, loops, depth) for depth in sorted(depths))}
    if candidates:
        return candidates[min(candidates, key=lambda rows: _cost(rows, candidates[rows]))]
    return _short_row_schedule(Rows(nest, loops, max(loop.depth for loop in loops))) if loops else None


def _cost(rows: Rows, schedule: ReductionSchedule) -> float:
    """The iterations of one thread, times the number of waves in which the device runs all threads."""
    threads = schedule.threads_per_row
    segment, groups = segments(rows.length, threads, schedule.groups_per_row)
    waves = max(1, rows.count * groups * threads / _BUSY_THREADS)
    return (sum(loop.trips for loop in rows.loops) + segment * (1 + rows.trips_per_element)) / threads * waves


def _schedule(rows: Rows) -> ReductionSchedule:
    last = max((n for n, side in enumerate(rows.shared_tile) if side == 1), default=None)
    if last is None or not rows.only_reduces:
        return _row_schedule(rows)
    windows = [loop.instr for loop in rows.loops if isinstance(loop.instr.op, ops.Convolution | ops.ReduceWindow)]
    if windows and rows.count >= _MANY_ROWS:
        return _window_schedule(rows, last, windows[0])
    return _column_schedule(rows, last) if rows.runs_across(rows.outer[last]) else _row_schedule(rows)


def _groups_of(
    rows: Rows, threads: int, layout: ThreadLayout, block_size: int, tile: Sequence[int]
) -> ReductionSchedule:
    """With nothing unrolled but the short reductions."""
    schedule = ReductionSchedule(len(rows.outer), max(WARP, threads, block_size), threads, layout, 1, SHORT_TERMS + 1)
    row_tile = tuple(tile) if math.prod(tile) > 1 else ()
    return replace(schedule, unroll_terms=rows.unroll_terms, row_tile=row_tile, stage_rows=not rows.only_reduces)


def _largest_block(rows: Rows, elements: int) -> int:
    """In which a thread has the registers for so many elements, and for their arithmetic."""
    if rows.copies < _ROW_REGISTERS:
        return 256
    return 1024 if elements * rows.registers_per_element <= _ROW_REGISTERS // 2 else 512


# Threads across adjacent results


def _widened_tile(rows: Rows, axis: int) -> list[int]:
    """The shared tile, with a chunk of adjacent results along this axis."""
    tile = list(rows.shared_tile)
    tile[axis] = min(
        rows.vector_across(rows.outer[axis]), power_below(min(rows.copies, _ROW_REGISTERS) // math.prod(tile))
    )
    return tile


def _window_schedule(rows: Rows, axis: int, window: Instruction) -> ReductionSchedule:
    """A thread takes a line of the window in each iteration, whose taps its adjacent results may share."""
    tile = _widened_tile(rows, axis)
    line = next((size for size in reversed(reduction_sizes(window)) if size > 1), 1)
    most = max(1, min(_MOST_UNROLL, rows.copies // math.prod(tile)))
    return replace(
        _groups_of(rows, 1, "column", _BLOCK_SIZE, tile), unroll=line if line <= most else min(most, _UNROLL)
    )


def _column_schedule(rows: Rows, axis: int) -> ReductionSchedule:
    """A block spans at least a sector of columns, and up to a warp of chunks if that leaves enough blocks."""
    tile = _widened_tile(rows, axis)
    results, chunk_bytes = math.prod(tile), tile[axis] * min(x.itemsize for x in rows.streams)
    groups = rows.count // results
    spare = power_below(groups // _BUSY_BLOCKS)
    per_block = max(min(ceil_div(_SECTOR, chunk_bytes), power_above(groups)), min(WARP, spare))
    largest = _largest_block(rows, 2 * results)
    threads = power_below(min(rows.terms // _UNROLL, 2 * _BUSY_THREADS // groups, largest // per_block))
    unroll = min(max(_UNROLL, _MOST_UNROLL // results), power_below(rows.copies // results))
    block_size = max(threads * per_block, min(_BLOCK_SIZE, threads * spare))
    return replace(_groups_of(rows, threads, "column", block_size, tile), unroll=unroll)


# Threads along a row


def _row_schedule(rows: Rows) -> ReductionSchedule:
    results = math.prod(rows.shared_tile)
    tiles, vector = rows.count // results, min(rows.vector_along(), power_below(rows.copies // results))
    chunks = ceil_div(max(rows.terms, min(rows.length, 2 * WARP)), vector)
    # The chunks of a thread: as many as there may be code for, as many as it can keep, and as many as it should have.
    most = max(1, min(rows.copies // (results * vector), _MOST_UNROLL))
    kept = max(1, min(most, _ROW_REGISTERS // (rows.registers_per_element * vector)))
    is_revisited = rows.copies > 1 and (rows.length > 1 or len(rows.loops) > 1)
    wanted = min(max(_UNROLL, 2 * _UNROLL // vector), kept if is_revisited else _MOST_UNROLL)
    threads = _row_threads(rows, tiles, chunks, wanted, is_revisited)
    threads = min(threads, _largest_block(rows, results * vector * wanted))
    fits = ceil_div(chunks, threads) <= kept
    # A few long rows would leave most of the device idle. No segment is shorter than the reductions that it repeats.
    repeated = max(sum(loop.trips for loop in rows.loops), threads)
    _, groups = segments(rows.length, threads, max(1, min(_BUSY_THREADS // (tiles * threads), rows.length // repeated)))
    block_size = min(_BLOCK_SIZE, threads * power_above(tiles * groups))
    return replace(
        _groups_of(rows, threads, "row", block_size, rows.shared_tile),
        groups_per_row=groups,
        vector_size=vector,
        unroll=ceil_div(chunks, threads) if fits else min(wanted, most),
        stage_rows=not (rows.only_reduces or (fits and rows.copies > 1 and rows.has_one_length)),
    )


def _short_row_schedule(rows: Rows) -> ReductionSchedule | None:
    """A thread for each row, where a map would repeat costly reductions for each of the row's elements."""
    most = min(_MOST_UNROLL, _UNROLL * rows.copies) if rows.copies > 1 else 1  # the copies share their reductions
    if not (1 < rows.length <= most and rows.is_costly and rows.count >= _MANY_ROWS):
        return None
    vector = math.gcd(rows.length, rows.vector_along())
    return replace(_groups_of(rows, 1, "row", _BLOCK_SIZE, ()), vector_size=vector, unroll=rows.length // vector)


def _row_threads(rows: Rows, tiles: int, chunks: int, per_thread: int, is_revisited: bool) -> int:
    """Enough to have `per_thread` chunks each, and to keep the device busy. Up to a warp they need no barrier."""
    wanted = power_above(ceil_div(chunks, per_thread))
    if not is_revisited:  # nothing is kept in registers, so a loop does as well
        wanted = min(wanted, max(_BLOCK_SIZE, power_below(2 * _BUSY_THREADS // tiles)))
    busy = power_below(min(chunks, max(WARP, min(chunks // 2, _BUSY_THREADS // power_above(tiles)))))
    if not all(loop.is_staged or commutes(loop.instr) for loop in rows.loops):
        busy = min(busy, power_below(chunks // per_thread))  # each shuffle costs a call of the reducer
    return max(wanted, busy)
