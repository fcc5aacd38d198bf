"""Attention's two GEMMs in vector registers, by the microkernel of `contraction`."""

from __future__ import annotations

import math
from array import array as c_array
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hlo_tools.analysis.affine import ZERO, Index, Point, fixed, flattened
from hlo_tools.analysis.attention import Attention
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.backend.cpu.attention.gemms import RowWriter
from hlo_tools.backend.cpu.attention.schedule import AttentionSchedule, PanelTile
from hlo_tools.backend.cpu.contraction.microkernel import (
    LhsBlock,
    Microkernel,
    OutputBlock,
    Prefetches,
    RhsBlock,
    TiledRegion,
    call_microkernel,
)
from hlo_tools.backend.cpu.contraction.packing import scratch_matrix
from hlo_tools.backend.cpu.contraction.prefetching import Stream
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.emit.elements import number_element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.emit.math.primitives import to_bits
from hlo_tools.backend.loop_ir.nodes import BOOL, Value
from hlo_tools.backend.schedules import require, require_range
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.sizes import ceil_div


class _Panels(NamedTuple):
    """A packed matrix: element (k, n) is at (n // width, k, n % width) of an array."""

    height: int
    columns: int
    width: int
    tile: PanelTile

    @property
    def dims(self) -> tuple[int, int, int]:
        return ceil_div(self.columns, self.width), self.height, self.width


class VectorGemms:
    def __init__(self, e: Emitter, attention: Attention, schedule: AttentionSchedule) -> None:
        self.e, self.b, self.attention, self.sizes, self.schedule = e, e.b, attention, attention.sizes, schedule
        self.type = accumulator_type(attention.product.array.type)
        self.lanes = e.b.target.lanes(self.type.itemsize)
        self._check()
        sizes, score_tile, product_tile = self.sizes, schedule.score_tile, schedule.product_tile
        self.keys = _Panels(sizes.depth, sizes.keys, score_tile.vectors * self.lanes, score_tile)
        self.values = _Panels(sizes.terms, sizes.columns, product_tile.vectors * self.lanes, product_tile)
        self.packed_bytes = (math.prod(self.keys.dims) + math.prod(self.values.dims)) * self.type.itemsize
        self.pieces = self.keys.dims[0]
        self._key, self._value = (DraftBuilder().convert(x, self.type) for x in attention.inputs[1:])

    def _check(self) -> None:
        schedule, registers = self.schedule, self.b.target.vector_registers
        require_range("row_block", schedule.row_block, 1, self.sizes.rows)
        require_range("term_block", schedule.term_block, 1, self.sizes.terms)
        require(not schedule.skip_zeros or self.sizes.terms >= self.lanes, f"skip_zeros needs {self.lanes} terms")
        for tile in (schedule.score_tile, schedule.product_tile):
            fits = tile.rows >= 1 and tile.vectors >= 1 and tile.rows * tile.vectors <= registers
            require(fits, f"a tile must have from 1 to {registers} accumulators")

    def _arrays_at(self, pointer: Value) -> tuple[Array, Array]:
        """The keys of one matrix, and then its values."""
        second = self.b.offset(pointer, math.prod(self.keys.dims), stored_type(self.type))
        return Array(pointer, self.type, self.keys.dims), Array(second, self.type, self.values.dims)

    # Packing

    def pack(self, matrix: Index, panel: Index, packed: Value) -> None:
        """One panel of the keys, and as large a share of the rows of the values."""
        e, b, count, terms = self.e, self.b, self.pieces, self.sizes.terms
        keys, values = self._arrays_at(packed)
        whole, rest = divmod(self.keys.columns, self.keys.width)
        if whole:
            with b.when(b.compare("slt", e.value(panel), whole)):
                self._pack_keys(matrix, e.capped(panel, whole), self.keys.width, keys)
        if rest:
            with b.when(b.compare("eq", e.value(panel), whole)):
                self._pack_keys(matrix, fixed(whole), rest, keys)
        with b.loop(e.value(panel * terms // count), e.value((panel + 1) * terms // count)) as counter:
            self._pack_values(matrix, e.variable(counter, terms), values)

    def _pack_keys(self, matrix: Index, panel: Index, count: int, to: Array) -> None:
        def stores(at: Point) -> list[ElementStore]:
            _, point = self.attention.key(matrix, at[0], panel * self.keys.width + at[1])
            return [ElementStore(self._key, point, to, (panel, *at))]

        if count % self.lanes:
            with self.e.loop(self.keys.height) as k:
                self._clear_last_vector(self.keys, to, k)
        emit_default_nest(self.e, [self.keys.height, count], stores)

    def _pack_values(self, matrix: Index, term: Index, to: Array) -> None:
        def stores(first_panel: int, at: Point) -> list[ElementStore]:
            panel, column = at[0] + first_panel, at[1]
            _, point = self.attention.value(matrix, term, panel * width + column)
            return [ElementStore(self._value, point, to, (panel, term, column))]

        width = self.values.width
        whole, rest = divmod(self.values.columns, width)
        if rest % self.lanes:
            self._clear_last_vector(self.values, to, term)
        emit_default_nest(self.e, [whole, width], partial(stores, 0))
        emit_default_nest(self.e, [1, rest], partial(stores, whole))

    def _clear_last_vector(self, panels: _Panels, array: Array, k: Index) -> None:
        """Nothing uses the sums of the last lanes, but a subnormal that was left in one could slow the whole vector."""
        panel, column = divmod(panels.columns - panels.columns % self.lanes, panels.width)
        point = fixed(panel), k, self.e.lanes(self.lanes) + column
        self.e.store(array, point, number_element(self.b, self.type, 0))

    # Multiplying

    def first_row(self, block: Index) -> Index:
        """The last block overlaps the one before it."""
        return self.e.capped(block * self.schedule.row_block, self.sizes.rows - self.schedule.row_block + 1)

    def scores(self, first: Index, queries: RowWriter, packed: Value) -> Array:
        """They lie one row further on than the weights. So a row of those is written where the cache has just read."""
        sizes, rows = self.sizes, self.schedule.row_block
        lhs = self._filled(scratch_matrix(self.e, self.type, rows, sizes.depth), queries)
        self._weights = scratch_matrix(self.e, self.type, rows + 1, max(sizes.keys, sizes.terms))
        scores = Array(self._address(self._weights, (fixed(1), ZERO)), self.type, (rows, self._weights.dims[1]))
        self._multiply(lhs, self.keys, self._arrays_at(packed)[0], scores, fixed(sizes.depth), sizes.depth)
        return scores

    def product(self, first: Index, weights: RowWriter, packed: Value) -> Array:
        lhs, values = self._filled(self._weights, weights), self._arrays_at(packed)[1]
        sums = scratch_matrix(self.e, self.type, self.schedule.row_block, self.sizes.columns)
        terms = self._live_terms(lhs, values) if self.schedule.skip_zeros else fixed(self.sizes.terms)
        self._multiply(lhs, self.values, values, sums, terms, self.schedule.term_block)
        return sums

    def _filled(self, matrix: Array, write: RowWriter) -> Array:
        with self.e.loop(self.schedule.row_block) as row:
            write(row, Array(self._address(matrix, (row, ZERO)), self.type, matrix.dims[1:]))
        return matrix

    def _multiply(self, lhs: Array, panels: _Panels, rhs: Array, sums: Array, terms: Index, k_block: int) -> None:
        """A block of a panel stays in the L1 cache while all rows are multiplied by it."""
        e, b, rows, (height, columns, width, tile) = self.e, self.b, self.schedule.row_block, panels
        offsets = self._table(range(0, rows * lhs.dims[1], lhs.dims[1])), self._table(range(k_block))
        vector, streams = stored_type(self.type).vector(self.lanes), self.schedule.prefetch_panels

        def multiply_panel(panel: Index, vectors: int) -> None:
            microkernel = Microkernel(vector, tile.rows, vectors, is_contiguous=True, prefetches=streams)
            region = TiledRegion(range(0, rows, tile.rows), range(0, vectors, vectors))
            output = OutputBlock(self._address(sums, (ZERO, panel * width)), b.index(sums.dims[1]))
            with b.loop(0, e.value((terms + (k_block - 1)) // k_block)) as counter:
                number = e.variable(counter, ceil_div(height, k_block))
                k = number * k_block
                left = LhsBlock(self._address(lhs, (ZERO, k)), *offsets)
                right = RhsBlock(self._address(rhs, (panel, k, ZERO)), b.index(width), b.index(height))
                count, ahead = b.op("smin", e.value(terms - k), k_block), None
                if streams:
                    following = Stream(
                        b.offset(right.pointer, count * width, vector), k_block * width * self.type.itemsize
                    )
                    ahead = Prefetches.spread(e, [following], region.tiles, k_block)
                call_microkernel(b, microkernel, region, left, right, output, count, e.value(number), ahead)

        whole, rest = divmod(ceil_div(columns, self.lanes), tile.vectors)
        if whole:
            with e.loop(whole) as panel:
                multiply_panel(panel, tile.vectors)
        if rest:
            multiply_panel(fixed(whole), rest)

    def _live_terms(self, weights: Array, values: Array) -> Index:
        """Without the last ones that add nothing, as under a causal mask: their weights are 0, their values finite."""
        e, b, lanes, terms, width = self.e, self.b, self.lanes, self.sizes.terms, self.values.width
        vector, vectors = stored_type(self.type).vector(lanes), ceil_div(self.sizes.columns, lanes)

        def any_set(count: int, bits_at: Callable[[Index], Value]) -> Value:
            def step(counter: Value, found: Sequence[Value]) -> list[Value]:
                return [found[0] | bits_at(e.variable(counter, count))]

            (found,) = b.for_loop(0, count, 1, [b.constant(vector.as_integer.vector(lanes), 0)], step)
            return b.any_lane(b.compare("ne", found << 1, 0))  # -0 is 0 too

        def can_drop(end: Sequence[Value]) -> Value:
            first = e.variable(end[0] - lanes, terms - lanes + 1)

            def weight(row: Index) -> Value:
                return to_bits(e.load(weights, (row, first + e.lanes(lanes)))[0])

            def value_times_zero(n: Index) -> Value:
                column = n // lanes * lanes
                at = self._address(values, (column // width, first + n % lanes, column % width))
                return to_bits(b.load(at, vector) * 0)

            is_live = any_set(self.schedule.row_block, weight) | any_set(vectors * lanes, value_times_zero)
            return b.select(is_live, b.constant(BOOL, 0), b.compare("sge", end[0], 2 * lanes))

        return e.variable(b.while_loop([b.index(terms)], can_drop, lambda end: [end[0] - lanes])[0], terms + 1)

    def _table(self, offsets: range) -> Value:
        return self.b.table(c_array("q", offsets).tobytes())

    def _address(self, array: Array, point: Point) -> Value:
        return self.e.address(array, flattened(point, array.dims))[0]
