"""A stable merge sort. One launch sorts tiles of each row in shared memory, and each further one merges pairs of runs.

Where only the first `keep` records of a row are wanted, no run holds more than that many.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from hlo_tools.analysis.affine import Point, unflattened
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, SHARED_ALIGNMENT, GridBuilder, GridKernel
from hlo_tools.backend.gpu.sort.merge_path import MergePath, SortedRun
from hlo_tools.backend.gpu.sort.records import Record, RecordOrder, Records, WorkspaceRecords
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import Schedule, require_power_of_two, require_range
from hlo_tools.ir.sizes import ceil_div, power_above, power_below

Sink = Callable[[Emitter, Point, Value, Record], None]  # takes a row, a rank in it, and the record of that rank

_CHUNK_SIZE = 5  # odd, so that the threads of a warp store to different banks of shared memory
_THREADS_PER_LONG_TILE = 512
_PACKED_BLOCK_SIZE = 128  # of a block that holds several short rows
_MAX_CHUNK_SIZE = 64


@dataclass(frozen=True)
class SortSchedule(Schedule):
    kind = "sort"

    chunk_size: int  # how many records a thread sorts, and produces in each merge
    threads_per_tile: int
    tiles_per_block: int
    merge_block_size: int  # of the launches that merge runs in the workspace


def choose_merge_sort(order: RecordOrder, device: GpuModel) -> SortSchedule:
    """A tile holds a whole row, or as much of one as shared memory can hold twice."""
    usable = device.shared_bytes - SHARED_ALIGNMENT * len(order.types)
    fitting = usable // (2 * _CHUNK_SIZE * sum(type.bits // 8 for type in order.types))
    most = min(_THREADS_PER_LONG_TILE, power_below(fitting))
    threads = min(most, power_above(ceil_div(order.length, _CHUNK_SIZE)))
    return SortSchedule(_CHUNK_SIZE, threads, max(1, min(most, _PACKED_BLOCK_SIZE) // threads), BLOCK_SIZE)


def emit_merge_sort(
    kernel: GridKernel, order: RecordOrder, schedule: SortSchedule, sink: Sink, keep: int | None = None
) -> None:
    most = kernel.device.threads_per_block
    require_range("chunk_size", schedule.chunk_size, 1, _MAX_CHUNK_SIZE)
    require_power_of_two("threads_per_tile", schedule.threads_per_tile, most)
    require_power_of_two("tiles_per_block", schedule.tiles_per_block, most // schedule.threads_per_tile)
    tree = _MergeTree(kernel, order, schedule, sink, keep or order.length)
    _TileSort(tree).launch()
    for level in range(tree.levels):
        _merge_runs(tree, level)


class _MergeTree:
    """Where the runs lie. One of level n covers `tile << n` elements. The last level's runs are rows, for the sink."""

    def __init__(self, kernel: GridKernel, order: RecordOrder, schedule: SortSchedule, sink: Sink, keep: int) -> None:
        self.kernel, self.order, self.schedule, self.sink, self.keep = kernel, order, schedule, sink, keep
        self.length, self.rows = order.length, math.prod(order.dims)
        self.tile = schedule.chunk_size * schedule.threads_per_tile
        self.levels = (self.runs(0) - 1).bit_length()
        self._row_pitch = min(self.length, self.runs(0) * keep)
        count = self.rows * self._row_pitch
        self.buffers = [WorkspaceRecords(kernel, order.types, count) for _ in range(min(2, self.levels))]

    def runs(self, level: int) -> int:
        return ceil_div(self.length, self.tile << level)

    def start(self, level: int, row: Value, run: Value) -> Value:
        return row * self._row_pitch + run * min(self.tile << level, self.keep)

    def put(self, e: Emitter, level: int, row: Value, run: Value, rank: Value, record: Record) -> None:
        if level == self.levels:
            self.sink(e, self.point(e, row), rank, record)
        else:
            self.buffers[level % 2].seen_by(e.b)[self.start(level, row, run) + rank] = record

    def point(self, e: Emitter, row: Value) -> Point:
        return unflattened(e.variable(row, self.rows), self.order.dims)


def _run_size(b: GridBuilder, remaining: Value, most: Value | int) -> Value:
    return b.op("smax", b.op("smin", remaining, most), 0)


class _TileSort:
    """Each thread sorts a chunk by insertion. Then runs are merged back and forth between two shared-memory buffers."""

    def __init__(self, tree: _MergeTree) -> None:
        self.tree, self.order, self.tiles = tree, tree.order, tree.rows * tree.runs(0)
        self.chunk_size, self.threads = tree.schedule.chunk_size, tree.schedule.threads_per_tile
        self.per_block = tree.schedule.tiles_per_block
        self.b = b = GridBuilder(tree.kernel, max(WARP, self.per_block * self.threads))
        self.e, self.half = Emitter(b), self.per_block * tree.tile
        types = tree.order.types
        self.records = Records(b, types, [b.shared(2 * self.half * type.bits // 8) for type in types])
        in_block, self.thread = b.op("udiv", b.thread, self.threads), b.thread & self.threads - 1
        number, self.start = b.block * self.per_block + in_block, in_block * tree.tile
        self.row = b.op("udiv", number, tree.runs(0))
        self.run = number - self.row * tree.runs(0)
        # A thread with no tile has an empty one, and so still reaches every barrier.
        has_tile = b.compare("slt", number, self.tiles) & b.compare("slt", in_block, self.per_block)
        self.size = b.select(has_tile, _run_size(b, tree.length - self.run * tree.tile, tree.tile), 0)

    def launch(self) -> None:
        e, b, tree = self.e, self.b, self.tree
        levels = self.threads.bit_length() - 1
        with b.when(b.compare("ne", self.size, 0)), b.loop(self.thread, self.size, self.threads) as i:
            self.records[self.start + i] = self.order.record(e, tree.point(e, self.row), self.run * tree.tile + i)
        b.barrier()
        self._sort_chunk()
        b.barrier()
        with b.loop(0, levels) as level:
            self._merge(level)
            b.barrier()
        kept = b.op("smin", self.size, tree.keep)
        with b.when(b.compare("ne", self.size, 0)), b.loop(self.thread, kept, self.threads) as i:
            tree.put(e, 0, self.row, self.run, i, self.records[self.start + levels % 2 * self.half + i])
        b.launch(ceil_div(self.tiles, self.per_block))

    def _sort_chunk(self) -> None:
        b, records, first = self.b, self.records, self.start + self.thread * self.chunk_size
        with b.loop(first + 1, b.op("smin", first + self.chunk_size, self.start + self.size)) as i:
            record = records[i]

            def goes_earlier(gap: Sequence[Value]) -> Value:
                before = records[b.op("smax", gap[0] - 1, first)]
                return b.compare("sgt", gap[0], first) & self.order.precedes(self.e, record, before)

            def move_gap(gap: Sequence[Value]) -> list[Value]:
                records[gap[0]] = records[gap[0] - 1]
                return [gap[0] - 1]

            records[b.while_loop([i], goes_earlier, move_gap)[0]] = record

    def _merge(self, level: Value) -> None:
        b, keep, width = self.b, self.tree.keep, self.b.index(self.chunk_size) << level
        chunk = self.thread & (b.index(2) << level) - 1
        first, most = (self.thread - chunk) * self.chunk_size, b.op("smin", width, keep)
        source, target = (self.start + (n & 1) * self.half for n in (level, level + 1))
        left, right = (SortedRun(source + at, _run_size(b, self.size - at, most)) for at in (first, first + width))

        def put(rank: Value, record: Record) -> None:
            self.records[target + first + rank] = record

        merge = MergePath(self.e, self.order, self.records, left, right, self.chunk_size)
        merge.emit_chunk(chunk, level + 1, keep, put)


def _merge_runs(tree: _MergeTree, level: int) -> None:
    e, width = Emitter(b := GridBuilder(tree.kernel, tree.schedule.merge_block_size)), tree.tile << level
    chunks = ceil_div(min(2 * width, tree.keep), tree.schedule.chunk_size)
    dims = (tree.rows, tree.runs(level + 1), chunks)
    with b.each_thread(math.prod(dims)) as thread:
        row, pair, chunk = map(e.value, unflattened(e.variable(thread, math.prod(dims)), dims))
        left, right = (
            SortedRun(tree.start(level, row, run), _run_size(b, tree.length - run * width, min(width, tree.keep)))
            for run in (pair * 2, pair * 2 + 1)
        )
        merge = MergePath(e, tree.order, tree.buffers[level % 2].seen_by(b), left, right, tree.schedule.chunk_size)
        put = partial(tree.put, e, level + 1, row, pair)
        merge.emit_chunk(chunk, b.index((chunks - 1).bit_length()), tree.keep, put)
