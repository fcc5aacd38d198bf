"""Weights that are contiguous along K, as in [N, K]. Each column of the register tile is one stream.

An accumulator has `k_lanes` partial sums for each of several rows. A step broadcasts that many weights of a column to
all those rows, so with many rows there are few lanes left to add up at the end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlo_tools.analysis.affine import Index, fixed
from hlo_tools.backend.cpu.thin.work_item import Sums, WorkItem
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.sizes import ceil_div, round_up


def multiply_along_k(item: WorkItem) -> Sums:
    return _AlongK(item).multiply()


class _AlongK:
    def __init__(self, item: WorkItem) -> None:
        self.item, self.e, self.b, self.schedule = item, item.e, item.b, item.schedule
        s, lanes, rows = item.schedule, item.lanes, item.row_tiles * item.schedule.tile_rows
        self.tiles, self.blocks = s.n_block // s.tile_columns, ceil_div(item.k, s.k_block)
        self.vectors = s.tile_rows * s.k_lanes // lanes  # of accumulators, for each column
        self.packed_rows = item.scratch(item.row_tiles, s.k_block // s.k_lanes, s.tile_rows * s.k_lanes)
        self.stage = item.scratch(s.tile_columns, s.k_block + lanes) if s.staged else None
        height = round_up(rows, lanes) if rows > lanes else 1 << (rows - 1).bit_length()
        self.sums = item.scratch(round_up(s.n_block, lanes), height)

    def multiply(self) -> Sums:
        e, item = self.e, self.item
        with e.loop(self.blocks) as block:
            self._pack_rows(block)
            with e.loop(self.tiles) as tile:
                if self.stage:
                    self._stage_weights(self.stage, block, tile)
                with e.loop(item.row_tiles) as row_tile:
                    self._add_to_sums(self._accumulate(block, tile, row_tile), block, tile, row_tile)
        if item.m == 1 or item.product.has_rows_innermost:
            return lambda row, column: item.load(self.sums, column, row)
        by_rows = self._transposed_sums()
        return lambda row, column: item.load(by_rows, row, column)

    def _columns(self, tile: Index) -> list[Index]:
        count = self.schedule.tile_columns
        return [tile + j * self.tiles if self.schedule.spread else tile * count + j for j in range(count)]

    def _steps(self, block: Index, width: int, total: int) -> tuple[Value, Value]:
        """The range of a block, among `total` steps of `width` terms."""
        count = self.schedule.k_block // width
        return self.e.value(block * count), self.b.op("smin", self.e.value(block * count + count), total)

    def _vectors(self, block: Index) -> Iterator[tuple[Index, Index]]:
        """Yields in a loop over a block's vectors of terms, and for a partial one: its number there, and the terms."""
        e, b, lanes = self.e, self.b, self.item.lanes
        (whole, rest), count = divmod(self.item.k, lanes), self.schedule.k_block // lanes
        if whole:
            first, end = self._steps(block, lanes, whole)
            with b.loop(first, end) as counter:
                yield e.variable(counter - first, count), e.variable(counter, whole) * lanes + e.lanes(lanes)
        if rest:
            with b.when(self._is_last(block)):
                yield fixed(whole % count), e.lanes(rest) + whole * lanes

    def _is_last(self, block: Index) -> Value:
        return self.b.compare("eq", self.e.value(block), self.blocks - 1)

    def _pack_rows(self, block: Index) -> None:
        """In the order in which the steps read them. Zeros follow the last term."""
        e, item, width = self.e, self.item, self.schedule.k_lanes
        pieces = item.lanes // width
        for vector, k in self._vectors(block):
            with e.loop(item.row_tiles) as row_tile, e.loop(self.schedule.tile_rows) as row:
                x = _zero_padded(self.b, item.row_element(row_tile * self.schedule.tile_rows + row, k), item.lanes)
                for piece in range(pieces):
                    point = (row_tile, vector * pieces + piece, row * width + e.lanes(width))
                    e.store(self.packed_rows, point, (_lanes(self.b, x, range(piece * width, (piece + 1) * width)),))

    def _stage_weights(self, stage: Array, block: Index, tile: Index) -> None:
        e, item = self.e, self.item
        for vector, k in self._vectors(block):
            for j, column in enumerate(self._columns(tile)):
                weights = _zero_padded(self.b, item.weight(column, k), item.lanes)
                e.store(stage, (fixed(j), vector * item.lanes + e.lanes(item.lanes)), (weights,))

    def _accumulate(self, block: Index, tile: Index, row_tile: Index) -> Sequence[Value]:
        e, b, item, width = self.e, self.b, self.item, self.schedule.k_lanes
        columns, count = self._columns(tile), self.schedule.k_block // width
        whole, rest = (ceil_div(item.k, width), 0) if self.stage else divmod(item.k, width)
        first, end = self._steps(block, width, whole)

        def multiply(step: Index, weights: Iterator[Value], sums: Sequence[Value]) -> list[Value]:
            places = (e.lanes(item.lanes) + i * item.lanes for i in range(self.vectors))
            xs = [item.load(self.packed_rows, row_tile, step, place) for place in places]
            return item.outer_product(xs, (_lanes(b, x, [n % width for n in range(item.lanes)]) for x in weights), sums)

        def iteration(counter: Value, sums: Sequence[Value]) -> list[Value]:
            step, k = e.variable(counter - first, count), e.variable(counter, whole) * width
            self._prefetch(columns[0], k, row_tile)
            if stage := self.stage:
                terms = step * width + e.lanes(width)
                return multiply(step, (item.load(stage, fixed(j), terms) for j in range(len(columns))), sums)
            return multiply(step, (item.weight(column, k + e.lanes(width)) for column in columns), sums)

        def partial_step() -> list[Value]:
            weights = (_zero_padded(b, item.weight(x, e.lanes(rest) + whole * width), width) for x in columns)
            return multiply(fixed(whole % count), weights, sums)

        sums = b.for_loop(first, end, 1, [item.zero] * (self.vectors * len(columns)), iteration)
        return b.choose(self._is_last(block), partial_step, lambda: sums) if rest else sums

    def _prefetch(self, column: Index, k: Index, row_tile: Index) -> None:
        item, s = self.item, self.schedule
        column_bytes = item.source_bytes(item.product.n_stride)
        stream_bytes, tile_bytes = (self.tiles * column_bytes, column_bytes)
        if not s.spread:
            stream_bytes, tile_bytes = column_bytes, s.tile_columns * column_bytes
        ahead, run_bytes = s.prefetch_bytes, max(item.source_bytes(item.product.k_stride * s.k_block), 1)
        # Weights that are read more than once, or before the steps, must have arrived a whole tile earlier. And what
        # follows a short run may belong to another matrix.
        if s.staged or item.row_tiles > 1 or run_bytes < min(2 * ahead, tile_bytes):
            ahead = ceil_div(ahead, run_bytes) * tile_bytes
        item.prefetch(column, k, (j * stream_bytes + ahead for j in item.share_of_prefetches(s.tile_columns, row_tile)))

    def _add_to_sums(self, accumulators: Sequence[Value], block: Index, tile: Index, row_tile: Index) -> None:
        e, b, s = self.e, self.b, self.schedule
        for j, column in enumerate(self._columns(tile)):
            total = _row_sums(b, accumulators[j * self.vectors : (j + 1) * self.vectors], s.k_lanes, s.tile_rows)
            point = (column, row_tile * s.tile_rows + e.lanes(s.tile_rows))
            if self.blocks > 1:
                total = b.select(b.compare("eq", e.value(block), 0), total, self.item.load(self.sums, *point) + total)
            e.store(self.sums, point, (total,))

    def _transposed_sums(self) -> Array:
        e, item, lanes, (columns, height) = self.e, self.item, self.item.lanes, self.sums.dims
        count, flat = min(height, lanes), self.sums._replace(dims=(columns * height,))
        by_rows = item.scratch(height, columns)
        with e.loop(columns // lanes) as across, e.loop(height // count) as down:
            corner = across * lanes * height + down * lanes + e.lanes(lanes)
            vectors = [item.load(flat, corner + n * max(height, lanes)) for n in range(count)]
            for _ in range(count.bit_length() - 1):
                evens, odds = _deinterleaved(self.b, vectors)
                vectors = evens + odds
            for n, vector in enumerate(vectors):
                e.store(by_rows, (down * count + n, across * lanes + e.lanes(lanes)), (vector,))
        return by_rows


def _lanes(b: LoopBuilder, x: Value, pattern: Sequence[int]) -> Value:
    if list(pattern) == list(range(x.lanes)):
        return x
    return b.splat(x, len(pattern)) if x.lanes == 1 else b.shuffle(x, x, pattern)


def _zero_padded(b: LoopBuilder, x: Value, lanes: int) -> Value:
    if x.lanes == lanes:
        return x
    if x.lanes == 1:
        return b.insert(b.constant(x.type.vector(lanes), 0), 0, x)
    return b.shuffle(x, b.constant(x.type, 0), (min(n, x.lanes) for n in range(lanes)))


def _deinterleaved(b: LoopBuilder, vectors: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """The even and the odd lanes of the vectors laid end to end. An odd number of them gets the last one twice."""
    pairs = list(zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False))
    length = vectors[0].lanes * min(len(vectors), 2)
    evens, odds = ([b.shuffle(x, y, range(first, length, 2)) for x, y in pairs] for first in (0, 1))
    return evens, odds


def _row_sums(b: LoopBuilder, vectors: Sequence[Value], k_lanes: int, rows: int) -> Value:
    """Adds up each run of `k_lanes` lanes, by the same tree for every row."""
    for _ in range(k_lanes.bit_length() - 1):
        vectors = [x + y for x, y in zip(*_deinterleaved(b, vectors), strict=True)]
    (total,) = vectors
    return _lanes(b, total, range(rows))
