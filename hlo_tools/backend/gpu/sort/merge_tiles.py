"""Sorting tiles in shared memory, by merging. It suits any records and any comparator."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.sort.merge_path import MergePath, SortedRun
from hlo_tools.backend.gpu.sort.merge_tree import MergeTree, run_size
from hlo_tools.backend.gpu.sort.records import Record, Records
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.sizes import ceil_div


class MergeTileSort:
    """Each thread sorts a chunk by insertion. Then runs are merged back and forth between two shared-memory buffers."""

    def __init__(self, tree: MergeTree, chunk_size: int, threads: int, per_block: int) -> None:
        self.tree, self.order, self.tiles = tree, tree.order, tree.rows * tree.runs(0)
        self.chunk_size, self.threads, self.per_block = chunk_size, threads, per_block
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
        self.size = b.select(has_tile, run_size(b, tree.length - self.run * tree.tile, tree.tile), 0)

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
        left, right = (SortedRun(source + at, run_size(b, self.size - at, most)) for at in (first, first + width))

        def put(rank: Value, record: Record) -> None:
            self.records[target + first + rank] = record

        merge = MergePath(self.e, self.order, self.records, left, right, self.chunk_size)
        merge.emit_chunk(chunk, level + 1, keep, put)
