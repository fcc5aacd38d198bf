"""A stable merge sort. One launch sorts tiles of each row, and each further one merges pairs of runs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, SHARED_ALIGNMENT, GridKernel
from hlo_tools.backend.gpu.sort.merge_tiles import MergeTileSort
from hlo_tools.backend.gpu.sort.merge_tree import MergeTree, Sink
from hlo_tools.backend.gpu.sort.network_tiles import NetworkTileSort
from hlo_tools.backend.gpu.sort.records import PackedKeys, RecordOrder
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir.sizes import ceil_div, power_above, power_below, round_up

_CHUNK_SIZE = 5  # odd, so that the threads of a warp store to different banks of shared memory
_THREADS_PER_LONG_TILE = 512
_PACKED_BLOCK_SIZE = 128  # of a block that holds several short rows
_MAX_CHUNK_SIZE = 64
_MAX_SEARCHED = 4096

_NETWORK_BYTES = 32768  # of the records that a block sorts in registers; they pass through shared memory
_REGISTER_BITS = 512  # of the records of one thread
_BUSY_THREADS = 2**16
_SEARCHED_VECTORS = 8  # a thread's share of a top-k's tile is a multiple of this many elements
_MOST_SEARCHED = 128  # elements of one thread, where there are too few rows to fill the device


@dataclass(frozen=True)
class SortSchedule(Schedule):
    """`threads_per_tile` and `tiles_per_block` are powers of two, and with a network so is `chunk_size`."""

    kind = "sort"

    chunk_size: int  # how many records a thread sorts
    threads_per_tile: int
    tiles_per_block: int
    merge_block_size: int  # of the launches that merge runs in the workspace
    network: bool = False  # whether tiles are sorted by a bitonic network, rather than by merging
    searched: int = 0  # for a top-k with a network: a thread's elements, of which it offers the best. 0 is for none


# Choosing


def choose_merge_sort(order: RecordOrder, device: GpuModel, keep: int | None = None) -> SortSchedule:
    packed = order.packed()
    if packed is None:
        return _choose_merging(order, device)
    return (_choose_search(packed, keep) if keep else None) or _choose_network(packed)


def _choose_merging(order: RecordOrder, device: GpuModel) -> SortSchedule:
    """A tile holds a whole row, or as much of one as shared memory can hold twice."""
    usable = device.shared_bytes - SHARED_ALIGNMENT * len(order.types)
    fitting = usable // (2 * _CHUNK_SIZE * sum(type.bits // 8 for type in order.types))
    most = min(_THREADS_PER_LONG_TILE, power_below(fitting))
    threads = min(most, power_above(ceil_div(order.length, _CHUNK_SIZE)))
    return SortSchedule(_CHUNK_SIZE, threads, max(1, min(most, _PACKED_BLOCK_SIZE) // threads), BLOCK_SIZE)


def _choose_network(order: PackedKeys) -> SortSchedule:
    """Steps within a thread cost least, so threads take many records, unless that leaves the device idle."""
    bits, rows = order.types[0].bits, math.prod(order.dims)
    tile = min(power_above(order.length), _NETWORK_BYTES * 8 // bits)
    for_busy_device = power_below(max(rows * order.length // _BUSY_THREADS, 2))
    chunk = min(tile, _REGISTER_BITS // bits, max(for_busy_device, tile // _THREADS_PER_LONG_TILE))
    return SortSchedule(chunk, tile // chunk, _tiles_per_block(tile // chunk, rows), BLOCK_SIZE, True)


def _choose_search(order: PackedKeys, keep: int) -> SortSchedule | None:
    """The two sorts of a tile are about equally long. None if they would not be much shorter than the tile."""
    rows, bits = math.prod(order.dims), order.types[0].bits
    threads = max(power_below(math.isqrt(order.length * keep)), power_above(4 * keep), WARP)
    threads = min(
        threads, _THREADS_PER_LONG_TILE, max(power_above(8 * keep), power_above(4 * _BUSY_THREADS // rows), WARP)
    )
    most = min(_NETWORK_BYTES * 8 // bits, threads * _REGISTER_BITS // bits) // keep
    most = min(most, _MOST_SEARCHED if rows * threads < _BUSY_THREADS // 8 else _MAX_SEARCHED)
    searched = min(round_up(ceil_div(order.length, threads), _SEARCHED_VECTORS), most - most % _SEARCHED_VECTORS)
    if 4 * keep > threads or order.length < threads * _SEARCHED_VECTORS // 2 or not searched:
        return None
    chunk = power_above(ceil_div(keep * searched, threads))
    return SortSchedule(chunk, threads, _tiles_per_block(threads, rows), BLOCK_SIZE, True, searched)


def _tiles_per_block(threads: int, rows: int) -> int:
    return max(1, min(_PACKED_BLOCK_SIZE // threads, power_above(rows)))


# Applying


def order_for(order: RecordOrder, schedule: SortSchedule) -> RecordOrder:
    """That of the records which the sink is given."""
    packed = order.packed() if schedule.network else order
    require(packed, "a network is only for keys that fit in 64 bits together with a position")
    assert packed is not None
    return packed


def emit_merge_sort(
    kernel: GridKernel, order: RecordOrder, schedule: SortSchedule, sink: Sink, keep: int | None = None
) -> None:
    """`order` comes from `order_for`."""
    keep = keep or order.length
    _check(schedule, kernel.device, keep)
    sizes = schedule.chunk_size, schedule.threads_per_tile, schedule.tiles_per_block
    tree = MergeTree(kernel, order, (schedule.searched or schedule.chunk_size) * schedule.threads_per_tile, sink, keep)
    if isinstance(order, PackedKeys):
        NetworkTileSort(tree, order, *sizes).launch(searches=schedule.searched > 0)
    else:
        MergeTileSort(tree, *sizes).launch()
    tree.launch_merges(schedule.merge_block_size, _CHUNK_SIZE if schedule.network else schedule.chunk_size)


def _check(schedule: SortSchedule, device: GpuModel, keep: int) -> None:
    most, threads = device.threads_per_block, schedule.threads_per_tile
    require_range("chunk_size", schedule.chunk_size, 1, _MAX_CHUNK_SIZE)
    require_power_of_two("threads_per_tile", threads, most)
    require_power_of_two("tiles_per_block", schedule.tiles_per_block, most // threads)
    if schedule.network:
        require_power_of_two("chunk_size", schedule.chunk_size, _MAX_CHUNK_SIZE)
    if schedule.searched:
        require(
            schedule.network and keep <= threads, "searched needs a network, and a thread for each record that is kept"
        )
        require_range("searched", schedule.searched, 1, min(schedule.chunk_size * threads // keep, _MAX_SEARCHED))
