"""A stable merge sort. One launch sorts tiles of each row in shared memory, and each further one merges pairs of runs.

Where only the first `keep` records of a row are wanted, no run holds more than that many.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from hlo_tools.analysis.affine import Point, unflattened
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import SHARED_ALIGNMENT, GridBuilder, GridKernel
from hlo_tools.backend.gpu.sort.merge_path import CHUNK, Merge, Run
from hlo_tools.backend.gpu.sort.records import Order, Record, Records, WorkspaceRecords
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.sizes import ceil_div, power_above, power_below

Sink = Callable[[Emitter, Point, Value, Record], None]  # takes a row, a place in it, and the record that belongs there

_MAX_TILE_THREADS = 512
_PACKED_THREADS = 128  # of a block that holds several short rows


def sort_rows(kernel: GridKernel, order: Order, sink: Sink, keep: int | None = None) -> None:
    plan = _Plan(kernel, order, sink, keep or order.length)
    _TileSort(plan).launch()
    for level in range(plan.levels):
        _merge_runs(plan, level)


class _Plan:
    """The runs of level n are `tile << n` elements wide. The last level has one run in a row, which the sink takes."""

    def __init__(self, kernel: GridKernel, order: Order, sink: Sink, keep: int) -> None:
        self.kernel, self.order, self.sink, self.keep = kernel, order, sink, keep
        self.length, self.rows = order.length, math.prod(order.dims)
        room = kernel.device.shared_bytes - SHARED_ALIGNMENT * len(order.types)
        fitting = room // (2 * CHUNK * sum(type.bits // 8 for type in order.types))
        most = min(_MAX_TILE_THREADS, power_below(fitting))
        self.tile_threads = min(most, power_above(ceil_div(self.length, CHUNK)))
        self.block_tiles = max(1, min(most, _PACKED_THREADS) // self.tile_threads)
        self.tile = CHUNK * self.tile_threads
        self.levels = (self.runs(0) - 1).bit_length()
        self._row_room = min(self.length, self.runs(0) * keep)
        room_for_runs = partial(WorkspaceRecords, kernel, order.types, self.rows * self._row_room)
        self.buffers = [room_for_runs() for _ in range(min(2, self.levels))]

    def runs(self, level: int) -> int:
        return ceil_div(self.length, self.tile << level)

    def start(self, level: int, row: Value, run: Value) -> Value:
        return row * self._row_room + run * min(self.tile << level, self.keep)

    def put(self, e: Emitter, level: int, row: Value, run: Value, place: Value, record: Record) -> None:
        if level == self.levels:
            self.sink(e, self.point(e, row), place, record)
        else:
            self.buffers[level % 2].seen_by(e.b)[self.start(level, row, run) + place] = record

    def point(self, e: Emitter, row: Value) -> Point:
        return unflattened(e.variable(row, self.rows), self.order.dims)


def _size(b: GridBuilder, remaining: Value, most: Value | int) -> Value:
    return b.op("smax", b.op("smin", remaining, most), 0)


class _TileSort:
    """Each thread sorts a chunk by insertion. Then the runs are merged back and forth between two halves of memory."""

    def __init__(self, plan: _Plan) -> None:
        self.plan, self.order, self.tiles = plan, plan.order, plan.rows * plan.runs(0)
        self.b = b = GridBuilder(plan.kernel, max(WARP, plan.block_tiles * plan.tile_threads))
        self.e, self.half = Emitter(b), plan.block_tiles * plan.tile
        types = plan.order.types
        self.records = Records(b, types, [b.shared(2 * self.half * type.bits // 8) for type in types])
        in_block, self.member = b.op("udiv", b.thread, plan.tile_threads), b.thread & plan.tile_threads - 1
        number, self.start = b.block * plan.block_tiles + in_block, in_block * plan.tile
        self.row = b.op("udiv", number, plan.runs(0))
        self.run = number - self.row * plan.runs(0)
        # A thread with no tile has an empty one, and so still reaches every barrier.
        has_tile = b.compare("slt", number, self.tiles) & b.compare("slt", in_block, plan.block_tiles)
        self.size = b.select(has_tile, _size(b, plan.length - self.run * plan.tile, plan.tile), 0)

    def launch(self) -> None:
        e, b, plan = self.e, self.b, self.plan
        steps = plan.tile_threads.bit_length() - 1
        with b.when(b.compare("ne", self.size, 0)), b.loop(self.member, self.size, plan.tile_threads) as i:
            self.records[self.start + i] = self.order.record(e, plan.point(e, self.row), self.run * plan.tile + i)
        b.barrier()
        self._sort_chunk()
        b.barrier()
        with b.loop(0, steps) as step:
            self._merge(step)
            b.barrier()
        kept = b.op("smin", self.size, plan.keep)
        with b.when(b.compare("ne", self.size, 0)), b.loop(self.member, kept, plan.tile_threads) as i:
            plan.put(e, 0, self.row, self.run, i, self.records[self.start + steps % 2 * self.half + i])
        b.launch(ceil_div(self.tiles, plan.block_tiles))

    def _sort_chunk(self) -> None:
        b, records, first = self.b, self.records, self.start + self.member * CHUNK
        with b.loop(first + 1, b.op("smin", first + CHUNK, self.start + self.size)) as i:
            record = records[i]

            def goes_earlier(gap: Sequence[Value]) -> Value:
                before = records[b.op("smax", gap[0] - 1, first)]
                return b.compare("sgt", gap[0], first) & self.order.precedes(self.e, record, before)

            def move_gap(gap: Sequence[Value]) -> list[Value]:
                records[gap[0]] = records[gap[0] - 1]
                return [gap[0] - 1]

            records[b.while_loop([i], goes_earlier, move_gap)[0]] = record

    def _merge(self, step: Value) -> None:
        b, keep, width = self.b, self.plan.keep, self.b.index(CHUNK) << step
        chunk = self.member & (b.index(2) << step) - 1
        first, most = (self.member - chunk) * CHUNK, b.op("smin", width, keep)
        source, target = (self.start + (n & 1) * self.half for n in (step, step + 1))
        left, right = (Run(source + at, _size(b, self.size - at, most)) for at in (first, first + width))

        def put(place: Value, record: Record) -> None:
            self.records[target + first + place] = record

        Merge(self.e, self.order, self.records, left, right).emit_chunk(chunk, step + 1, keep, put)


def _merge_runs(plan: _Plan, level: int) -> None:
    e, width = Emitter(b := GridBuilder(plan.kernel)), plan.tile << level
    chunks = ceil_div(min(2 * width, plan.keep), CHUNK)
    dims = (plan.rows, plan.runs(level + 1), chunks)
    with b.each_thread(math.prod(dims)) as thread:
        row, pair, chunk = map(e.value, unflattened(e.variable(thread, math.prod(dims)), dims))
        left, right = (
            Run(plan.start(level, row, run), _size(b, plan.length - run * width, min(width, plan.keep)))
            for run in (pair * 2, pair * 2 + 1)
        )
        merge = Merge(e, plan.order, plan.buffers[level % 2].seen_by(b), left, right)
        put = partial(plan.put, e, level + 1, row, pair)
        merge.emit_chunk(chunk, b.index((chunks - 1).bit_length()), plan.keep, put)
