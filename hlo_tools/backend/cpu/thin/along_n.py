"""Weights that are contiguous along N, as in [K, N]. Each term of a block of K is one stream.

The register tile sweeps across the columns once for each block of K, and adds its sums to those in scratch memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.affine import Index
from hlo_tools.backend.cpu.thin.work_item import Sums, WorkItem
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.target import CACHE_LINE_BYTES
from hlo_tools.ir.sizes import ceil_div, power_below, round_up


def multiply_along_n(item: WorkItem, part: Index) -> Sums:
    """Over the part of K that has this number."""
    return _AlongN(item).multiply(part)


class _AlongN:
    def __init__(self, item: WorkItem) -> None:
        self.item, self.e, self.b, self.schedule = item, item.e, item.b, item.schedule
        s, rows = item.schedule, item.row_tiles * item.schedule.tile_rows
        self.tiles, self.blocks = s.n_block // s.tile_columns, ceil_div(item.k, s.k_block)
        # How far along K it is to a block's next term, and to the same term of the next block.
        self.term_step, self.block_step = (self.blocks, 1) if s.spread else (1, s.k_block)
        self.pack_lanes = min(item.lanes, power_below(s.k_block))
        self.packed_rows = item.scratch(rows, round_up(s.k_block, self.pack_lanes))
        self.stage = item.scratch(s.k_block, s.tile_columns) if s.staged else None
        self.sums = item.scratch(rows, (s.n_block // item.lanes | 1) * item.lanes)  # odd, to use every cache set
        self.places = [self.e.lanes(item.lanes) + first for first in range(0, s.tile_columns, item.lanes)]

    def multiply(self, part: Index) -> Sums:
        e, b, item, s = self.e, self.b, self.item, self.schedule
        with e.loop(self.sums.dims[0]) as row, e.loop(s.n_block // item.lanes) as vector:
            e.store(self.sums, (row, vector * item.lanes + e.lanes(item.lanes)), (item.zero,))
        first, end = (e.value(x * self.blocks // s.split_k) for x in (part, part + 1))
        with b.loop(first, end) as counter:
            block = e.variable(counter, self.blocks)
            self._pack_rows(block)
            with e.loop(self.tiles) as tile:
                if self.stage:
                    self._stage_weights(self.stage, block, tile)
                with e.loop(item.row_tiles) as row_tile:
                    self._add_to_sums(self._accumulate(block, tile, row_tile), tile, row_tile)
        return lambda row, column: item.load(self.sums, row, column)

    def _term_count(self, block: Index) -> Value:
        if self.item.k % self.schedule.k_block == 0:
            return self.b.index(self.schedule.k_block)
        left = self.item.k - block * self.block_step
        return self.b.op("smin", self.e.value((left + self.term_step - 1) // self.term_step), self.schedule.k_block)

    def _k(self, block: Index, term: Index) -> Index:
        """Of a term that the block has."""
        k = term * self.term_step + block * self.block_step
        return k if k.within(self.item.k) else self.e.variable(self.e.value(k), self.item.k)

    def _pack_rows(self, block: Index) -> None:
        """Terms that a short block lacks get arbitrary values, which nothing reads."""
        e, (rows, terms) = self.e, self.packed_rows.dims
        with e.loop(rows) as row, e.loop(terms // self.pack_lanes) as vector:
            term = vector * self.pack_lanes + e.lanes(self.pack_lanes)
            k = term * self.term_step + block * self.block_step
            e.store(self.packed_rows, (row, term), (self.item.row_element(row, k),))

    def _stage_weights(self, stage: Array, block: Index, tile: Index) -> None:
        with self.b.loop(0, self._term_count(block)) as counter:
            term = self.e.variable(counter, self.schedule.k_block)
            k = self._k(block, term)
            for place in self.places:
                self.e.store(stage, (term, place), (self.item.weight(tile * self.schedule.tile_columns + place, k),))

    def _accumulate(self, block: Index, tile: Index, row_tile: Index) -> Sequence[Value]:
        item, s = self.item, self.schedule
        column, distances = tile * s.tile_columns, self._prefetch_distances(tile, row_tile)

        def iteration(counter: Value, sums: Sequence[Value]) -> list[Value]:
            term = self.e.variable(counter, s.k_block)
            k = self._k(block, term)
            item.prefetch(column, k, distances)
            weights = [
                item.load(self.stage, term, x) if self.stage else item.weight(column + x, k) for x in self.places
            ]
            xs = (item.load(self.packed_rows, row_tile * s.tile_rows + row, term) for row in range(s.tile_rows))
            return item.outer_product(weights, xs, sums)

        return self.b.for_loop(0, self._term_count(block), 1, [item.zero] * (s.tile_rows * len(self.places)), iteration)

    def _prefetch_distances(self, tile: Index, row_tile: Index) -> list[Value]:
        """To the cache lines of a later tile, which may be in a later block."""
        item, product = self.item, self.item.product
        tile_bytes = max(item.source_bytes(product.n_stride * self.schedule.tile_columns), 1)
        later = tile + ceil_div(self.schedule.prefetch_bytes, tile_bytes)
        block_bytes = item.source_bytes(product.k_stride * self.block_step)
        distance = self.e.value((later % self.tiles - tile) * tile_bytes + later // self.tiles * block_bytes)
        lines = min(ceil_div(tile_bytes, CACHE_LINE_BYTES), len(self.places))
        return [distance + line * CACHE_LINE_BYTES for line in item.share_of_prefetches(lines, row_tile)]

    def _add_to_sums(self, accumulators: Sequence[Value], tile: Index, row_tile: Index) -> None:
        """Each block is summed from zero and then added to the earlier ones, which keeps long sums accurate."""
        s = self.schedule
        rows = (row_tile * s.tile_rows + row for row in range(s.tile_rows))
        points = [(row, tile * s.tile_columns + place) for row in rows for place in self.places]
        for point, x in zip(points, accumulators, strict=True):
            self.e.store(self.sums, point, (self.item.load(self.sums, *point) + x,))
