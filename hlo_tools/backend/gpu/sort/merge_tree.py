"""The plan of a stable merge sort: where its sorted runs lie, and the launches that merge pairs of them.

Where only the first `keep` records of a row are wanted, no run holds more than that many.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from hlo_tools.analysis.affine import Index, Point, unflattened
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.gpu.sort.merge_path import MergePath, SortedRun
from hlo_tools.backend.gpu.sort.records import Record, RecordOrder, WorkspaceRecords
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.sizes import ceil_div

# It takes a row, a rank in it, and the records from that rank on.
Sink = Callable[[Emitter, Point, Index, Sequence[Record]], None]


class MergeTree:
    """A run of level n covers `tile << n` elements. The last level's runs are rows, for the sink."""

    def __init__(self, kernel: GridKernel, order: RecordOrder, tile: int, sink: Sink, keep: int) -> None:
        self.kernel, self.order, self.tile, self.sink, self.keep = kernel, order, tile, sink, keep
        self.length, self.rows = order.length, math.prod(order.dims)
        self.levels = (self.runs(0) - 1).bit_length()
        self._row_pitch = min(self.length, self.runs(0) * keep)
        count = self.rows * self._row_pitch
        self._buffers = [WorkspaceRecords(kernel, order.types, count) for _ in range(min(2, self.levels))]

    def runs(self, level: int) -> int:
        return ceil_div(self.length, self.tile << level)

    def put(self, e: Emitter, level: int, row: Value, run: Value, rank: Value, record: Record) -> None:
        self.put_several(e, level, row, run, e.variable(rank, self.keep), [record])

    def put_several(
        self, e: Emitter, level: int, row: Value, run: Value, rank: Index, records: Sequence[Record]
    ) -> None:
        if level == self.levels:
            self.sink(e, self.point(e, row), rank, records)
            return
        for n, record in enumerate(records):
            self._buffers[level % 2].seen_by(e.b)[self._start(level, row, run) + e.value(rank + n)] = record

    def point(self, e: Emitter, row: Value) -> Point:
        return unflattened(e.variable(row, self.rows), self.order.dims)

    def launch_merges(self, block_size: int, chunk_size: int) -> None:
        """After the launch that has put the runs of level 0. A thread produces `chunk_size` records."""
        for level in range(self.levels):
            self._merge_runs(GridBuilder(self.kernel, block_size), level, chunk_size)

    def _start(self, level: int, row: Value, run: Value) -> Value:
        return row * self._row_pitch + run * min(self.tile << level, self.keep)

    def _merge_runs(self, b: GridBuilder, level: int, chunk_size: int) -> None:
        e, width = Emitter(b), self.tile << level
        chunks = ceil_div(min(2 * width, self.keep), chunk_size)
        dims = (self.rows, self.runs(level + 1), chunks)
        with b.each_thread(math.prod(dims)) as thread:
            row, pair, chunk = map(e.value, unflattened(e.variable(thread, math.prod(dims)), dims))
            left, right = (
                SortedRun(self._start(level, row, run), run_size(b, self.length - run * width, min(width, self.keep)))
                for run in (pair * 2, pair * 2 + 1)
            )
            merge = MergePath(e, self.order, self._buffers[level % 2].seen_by(b), left, right, chunk_size)
            put = partial(self.put, e, level + 1, row, pair)
            merge.emit_chunk(chunk, b.index((chunks - 1).bit_length()), self.keep, put)


def run_size(b: GridBuilder, remaining: Value, most: Value | int) -> Value:
    return b.op("smax", b.op("smin", remaining, most), 0)
