"""Scatter, in place.

Updates to one element must be applied in the order of their index vectors. So one thread applies them all. It finds
them by a linear search of the index vectors, or next to each other after the updates have been sorted by their target:
by each block in shared memory (`partitions`), or in the workspace (`sorted`). Atomics are used only where the order
cannot change the result, as in a sum of integers.

`unique_indices` is not relied on: a wrong promise would become a race.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from hlo_tools.analysis.affine import unflattened
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel
from hlo_tools.backend.gpu.scatter.partitions import PartitionedScatter, record_type
from hlo_tools.backend.gpu.scatter.sorted import order_of_items, scatter_after_sorting
from hlo_tools.backend.gpu.scatter.unsorted import atomic_for, scatter_atomically, scatter_by_search
from hlo_tools.backend.gpu.scatter.updates import Scatter
from hlo_tools.backend.gpu.sort.merge_sort import SortSchedule, choose_merge_sort
from hlo_tools.backend.gpu.transforms.narrow_indices import narrow_indices
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import power_above, power_below

_FEW_VECTORS = 16  # up to this many index vectors, a search is quicker than a sort
_MOST_PARTITIONED = 2**19  # items; beyond, reading all the indices in every block takes longer than a sort
_LEAST_ITEMS = 32  # of a partition
_TASKS_PER_THREAD = 4
_WIDE = 32  # points of the free dimensions; with fewer, vectors would leave too few threads for a long segment
_MOST_FILLED = 128  # elements of a thread; beyond, the partitions are too few to fill the result quickly
_PREFETCHED = 16  # elements
_PREFETCHED_INSTRUCTIONS = 1024  # of code
_MAX_WIDTH, _MAX_PREFETCH, _MAX_PARTITIONS = 16, 64, 4096


@dataclass(frozen=True)
class ScatterSchedule(Schedule):
    kind = "scatter"

    method: Literal["atomic", "search", "partition", "sort"]  # how updates to one element are kept from racing
    block_size: int
    sort: SortSchedule | None  # for the method "sort" alone
    # For "partition" and "sort":
    width: int = 1  # the adjacent elements of a window that a thread applies
    prefetch: int = 1  # the updates to one element that it loads before it applies any
    # For "partition":
    partitions: int = 1  # of the targets, among blocks; a power of two
    column_splits: int = 1  # the blocks that share each window
    fills: bool = False  # whether each block fills its part of a result that starts as a constant, or a launch before


class _NarrowingBuilder(GridBuilder):
    """Most of a scatter's work is index arithmetic."""

    def optimize(self, blocks: int) -> None:
        super().optimize(blocks)
        narrow_indices(self, blocks, self.threads)


def choose_scatter(body: Computation, hero: Instruction, device: GpuModel) -> ScatterSchedule:
    scatter = Scatter(body, hero)
    if atomic_for(hero.op.to_apply):
        return ScatterSchedule("atomic", BLOCK_SIZE, None)
    if scatter.is_empty or scatter.count(scatter.vectors) <= _FEW_VECTORS:
        return ScatterSchedule("search", BLOCK_SIZE, None)
    itemsize = max(x.array.type.itemsize for x in scatter.updates)
    columns = scatter.count(scatter.free)
    nbytes = 32 if columns >= 4 * _WIDE else 16  # wider ones share the search of a segment among more elements
    width = math.gcd(scatter.sizes[max(scatter.free)], nbytes // itemsize, 8) if columns >= _WIDE else 1
    elements = min(_PREFETCHED * 4 // max(itemsize, 4) // len(scatter.updates), _PREFETCHED_INSTRUCTIONS // len(body))
    prefetch = power_below(elements // width)
    if scatter.count(scatter.items) <= _MOST_PARTITIONED and record_type(scatter):
        return _choose_partitions(scatter, width, prefetch, device)
    return ScatterSchedule("sort", BLOCK_SIZE, choose_merge_sort(order_of_items(scatter), device), width, prefetch)


def _choose_partitions(scatter: Scatter, width: int, prefetch: int, device: GpuModel) -> ScatterSchedule:
    """About one block for each core, since each block reads all the indices of its row."""
    rows, length = scatter.count(scatter.rows), scatter.count(scatter.items)
    columns, blocks = scatter.count(scatter.free) // width, power_above(max(1, device.core_count * 3 // (4 * rows)))
    partitions = min(blocks, power_above(scatter.key_count), power_below(length * columns // _LEAST_ITEMS))
    splits = math.gcd(columns, power_below(min(blocks // partitions, columns // WARP)))
    work = max(
        length * columns // (partitions * splits * _TASKS_PER_THREAD), min(length // 2, BLOCK_SIZE), length // 32
    )
    block_size = min(max(power_below(work), WARP), device.threads_per_block)
    threads = rows * partitions * splits * block_size
    fills = (
        bool(scatter.fill) and scatter.covers_keys and width > 1 and math.prod(scatter.dims) <= threads * _MOST_FILLED
    )
    return ScatterSchedule("partition", block_size, None, width, prefetch, partitions, splits, fills)


def emit_scatter(kernel: GridKernel, body: Computation, hero: Instruction, schedule: ScatterSchedule) -> None:
    scatter, b = Scatter(body, hero), _NarrowingBuilder(kernel, schedule.block_size)
    require((schedule.sort is not None) == (schedule.method == "sort"), 'sort must be given just if method is "sort"')
    is_possible = schedule.method == "partition" and scatter.fill and scatter.covers_keys and not scatter.is_empty
    require(is_possible or not schedule.fills, "fills is for partitions that cover a result which starts as a constant")
    if scatter.fill and not schedule.fills:
        _launch_fill(GridBuilder(kernel), scatter)
    if scatter.is_empty:
        return
    width, prefetch, columns = schedule.width, schedule.prefetch, scatter.count(scatter.free)
    require_power_of_two("width", width, _MAX_WIDTH)
    require(columns % width == 0, f"width must divide the {columns} elements of a window that no index moves")
    require_range("prefetch", prefetch, 1, _MAX_PREFETCH)
    require_power_of_two("partitions", schedule.partitions, _MAX_PARTITIONS)
    if schedule.sort:
        scatter_after_sorting(b, scatter, schedule.sort, width, prefetch)
    elif schedule.method == "partition":
        PartitionedScatter(b, scatter, schedule.partitions, schedule.column_splits, width, prefetch).launch(
            fills=schedule.fills
        )
    elif schedule.method == "atomic":
        scatter_atomically(b, scatter)
    else:
        scatter_by_search(b, scatter)


def _launch_fill(b: GridBuilder, scatter: Scatter) -> None:
    e, size = Emitter(b), math.prod(scatter.dims)
    width = math.gcd(size, max(1, 16 // scatter.updates[0].array.type.itemsize))
    with b.each_thread(size // width) as thread:
        first = e.variable(thread, size // width) * width
        scatter.store_fill(e, [unflattened(first + n, scatter.dims) for n in range(width)])
