"""Sorting tiles in registers, by a bitonic network on packed records.

A top-k first discards most of a tile. Each thread finds the first record among its own elements. The first k records of
the tile belong to the threads that found the first k of those, so only their elements are read again and sorted.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from hlo_tools.analysis.affine import Point
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.sort.bitonic import RegisterSort, last_record
from hlo_tools.backend.gpu.sort.merge_tree import MergeTree, run_size
from hlo_tools.backend.gpu.sort.records import PackedKeys
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.sizes import ceil_div

_VECTORS_IN_FLIGHT = 8  # that a thread loads in one iteration of its search


class NetworkTileSort:
    """A tile is read as vectors of adjacent elements, which go to its threads in turn, so that loads coalesce."""

    def __init__(self, tree: MergeTree, order: PackedKeys, chunk_size: int, threads: int, per_block: int) -> None:
        self.tree, self.order, self.chunk_size, self.threads = tree, order, chunk_size, threads
        self.b = b = GridBuilder(tree.kernel, max(WARP, per_block * threads))
        self.e, self.type = Emitter(b), order.types[0]
        self.network = RegisterSort(b, self.type, threads, chunk_size)
        self.tiles, self.per_block = tree.rows * tree.runs(0), b.threads // threads
        self.in_block, self.thread = b.op("udiv", b.thread, threads), b.thread & threads - 1
        # Threads with no tile repeat the last one, and so reach every barrier, but store nothing.
        number = b.block * self.per_block + self.in_block
        self.has_tile, number = b.compare("slt", number, self.tiles), b.op("smin", number, self.tiles - 1)
        self.row = b.op("udiv", number, tree.runs(0))
        self.run = number - self.row * tree.runs(0) if tree.levels else b.index(0)
        self.point: Point = tree.point(self.e, self.row)
        self.width = math.gcd(tree.length, tree.tile // threads, max(1, 128 // order.key_bits))  # of a vector

    def launch(self, *, searches: bool) -> None:
        self._store(self.network.sorted(self._candidates() if searches else self._all_records()))
        self.b.launch(ceil_div(self.tiles, self.per_block))

    def _all_records(self) -> list[Value]:
        vectors = (self.thread + n * self.threads for n in range(self.chunk_size // self.width))
        return [record for vector in vectors for record in self._records(vector, self.width)]

    def _records(self, number: Value, width: int) -> list[Value]:
        """Those of the tile's vector with this number. Past the end of the row they are padding."""
        e, b, count = self.e, self.b, self.tree.length // width
        number += self.run * (self.tree.tile // width)
        is_whole = self.tree.length % self.tree.tile == 0
        first = e.variable(number if is_whole else b.op("smin", number, count - 1), count) * width
        records = [self.order.record_at(e, self.point, first + n)[0] for n in range(width)]
        if is_whole:
            return records
        return [b.select(b.compare("slt", number, count), x, last_record(b, self.type)) for x in records]

    def _first_record(self) -> Value:
        """Among this thread's elements."""
        b, vectors = self.b, self.tree.tile // (self.threads * self.width)
        unrolled = max(n for n in range(1, _VECTORS_IN_FLIGHT + 1) if vectors % n == 0)

        def search(first: Value, best: Sequence[Value]) -> list[Value]:
            numbers = ((first + n) * self.threads + self.thread for n in range(unrolled))
            records = [record for number in numbers for record in self._records(number, self.width)]
            return [reduce(lambda x, y: b.op("smin", x, y), records, best[0])]

        return b.for_loop(0, vectors, unrolled, [last_record(b, self.type)], search)[0]

    def _candidates(self) -> list[Value]:
        """The records of the `keep` best threads, shared out among all."""
        b, tree, each = self.b, self.tree, self.tree.tile // self.threads
        (first,) = self.network.sorted([self._first_record()])
        ranking = b.offset(b.shared(b.threads * self.type.bits // 8), self.in_block * self.threads, self.type)
        b.store(b.offset(ranking, self.thread, self.type), first)
        b.barrier()
        found = []
        for number in (self.thread + n * self.threads for n in range(self.chunk_size)):
            rank = b.op("udiv", number, each)
            best = b.load(b.offset(ranking, b.op("smin", rank, tree.keep - 1), self.type), self.type)
            owner = b.op("udiv", self.order.position(b, [best]), self.width) & self.threads - 1
            vector, lane = b.op("udiv", number - rank * each, self.width), number & self.width - 1
            (record,) = self._records((vector * self.threads + owner) * self.width + lane, 1)
            exists = b.compare("slt", rank, tree.keep) & b.compare("ne", best, last_record(b, self.type))
            found.append(b.select(exists, record, last_record(b, self.type)))
        return found

    def _store(self, records: Sequence[Value]) -> None:
        """In pieces that are wanted either wholly or not at all."""
        e, b, tree = self.e, self.b, self.tree
        piece = math.gcd(self.chunk_size, tree.length, tree.keep, tree.tile)
        kept = run_size(b, tree.length - self.run * tree.tile, min(tree.tile, tree.keep))
        for start in range(0, min(self.chunk_size, tree.keep), piece):
            number = self.thread * (self.chunk_size // piece) + start // piece
            with b.when(self.has_tile & b.compare("slt", number * piece, kept)):
                rank = e.variable(number, tree.keep // piece) * piece
                tree.put_several(e, 0, self.row, self.run, rank, [[x] for x in records[start : start + piece]])
