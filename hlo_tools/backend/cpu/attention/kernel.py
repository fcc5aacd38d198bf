"""Applying an attention kernel's schedule."""

from __future__ import annotations

import math
from array import array as c_array
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hlo_tools.analysis.accesses import Node, Trace
from hlo_tools.analysis.affine import ZERO, Index, Point, Var, fixed, flattened, index_of
from hlo_tools.analysis.attention import Attention, attention_in
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.backend.cpu.attention.schedule import AttentionSchedule, PanelTile
from hlo_tools.backend.cpu.contraction.microkernel import (
    CACHE_LINE_BYTES,
    SEGMENT_BYTES,
    LhsBlock,
    Microkernel,
    NextBlock,
    OutputBlock,
    Prefetches,
    RhsBlock,
    TiledRegion,
    call_microkernel,
)
from hlo_tools.backend.cpu.contraction.packing import scratch_matrix
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.cpu.tasks import ParallelLoop, choose_task_size
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element, number_element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.emit.math.primitives import to_bits
from hlo_tools.backend.loop_ir.nodes import BOOL, Value
from hlo_tools.backend.schedules import require, require_range
from hlo_tools.ir import ops
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_MAX_BLOCK_ELEMENTS = 1 << 22  # bounds the memory that a schedule can ask for


def emit_attention(kernel: Kernel, body: Computation, hero: Instruction, schedule: AttentionSchedule) -> None:
    attention = attention_in(body)
    assert attention is not None
    sizes, registers = attention.sizes, kernel.target.vector_registers
    require_range("row_block", schedule.row_block, 1, min(sizes.rows, _MAX_BLOCK_ELEMENTS // max(sizes[2:])))
    require_range("term_block", schedule.term_block, 1, sizes.terms)
    for tile in (schedule.score_tile, schedule.product_tile):
        fits = tile.rows >= 1 and tile.vectors >= 1 and tile.rows * tile.vectors <= registers
        require(fits, f"a tile must have from 1 to {registers} accumulators")
    phase = _AttentionPhase(kernel, body, attention, schedule)
    require(not schedule.skip_zeros or sizes.terms >= phase.lanes, f"skip_zeros needs at least {phase.lanes} terms")
    if not schedule.shared_panels:
        phase.pack_and_attend()
        return
    offset = kernel.reserve_workspace(sizes.batch * phase.packed_bytes)
    phase.pack(offset)
    _AttentionPhase(kernel, body, attention, schedule).attend(offset)


class _Panels(NamedTuple):
    """A packed matrix: element (k, n) is at (n // width, k, n % width) of an array."""

    height: int
    columns: int
    width: int
    tile: PanelTile

    @property
    def dims(self) -> tuple[int, int, int]:
        return ceil_div(self.columns, self.width), self.height, self.width


class _AttentionPhase:
    """Builds one phase. There are two if the panels are shared, and otherwise one."""

    def __init__(self, kernel: Kernel, body: Computation, attention: Attention, schedule: AttentionSchedule) -> None:
        self.b = PhaseBuilder(kernel)
        self.e = Emitter(self.b)
        self.body, self.attention, self.sizes, self.schedule = body, attention, attention.sizes, schedule
        self.type = accumulator_type(attention.product.array.type)
        self.lanes = kernel.target.lanes(self.type.itemsize)
        sizes, score_tile, product_tile = self.sizes, schedule.score_tile, schedule.product_tile
        self.keys = _Panels(sizes.depth, sizes.keys, score_tile.vectors * self.lanes, score_tile)
        self.values = _Panels(sizes.terms, sizes.columns, product_tile.vectors * self.lanes, product_tile)
        self.packed_bytes = (math.prod(self.keys.dims) + math.prod(self.values.dims)) * self.type.itemsize
        self.blocks = ceil_div(sizes.rows, schedule.row_block)
        self._widened: dict[Instruction, Instruction] = {}

    def pack_and_attend(self) -> None:
        items = ParallelLoop([self.sizes.batch], self.schedule.task_size)
        with items.points(self.e) as (matrix,):
            packed = self._arrays_at(self.b.scratch(self.packed_bytes))
            with self.e.loop(self.keys.dims[0]) as panel:
                self._pack(matrix, panel, *packed)
            with self.e.loop(self.blocks) as block:
                self._attend(matrix, block, *packed)
        self.b.add_phase(items.tasks)

    def pack(self, offset: int) -> None:
        """The first of two phases leaves the panels in the workspace, at this offset."""
        dims = self.sizes.batch, self.keys.dims[0]
        cost = self.packed_bytes / self.type.itemsize / dims[1]
        items = ParallelLoop(dims, choose_task_size(math.prod(dims), cost, self.b.target))
        with items.points(self.e) as (matrix, panel):
            self._pack(matrix, panel, *self._shared_arrays(offset, matrix))
        self.b.add_phase(items.tasks)

    def attend(self, offset: int) -> None:
        items = ParallelLoop([self.sizes.batch, self.blocks], self.schedule.task_size)
        with items.points(self.e) as (matrix, block):
            self._attend(matrix, block, *self._shared_arrays(offset, matrix))
        self.b.add_phase(items.tasks)

    def _shared_arrays(self, offset: int, matrix: Index) -> tuple[Array, Array]:
        return self._arrays_at(self.b.offset(self.b.workspace(offset), self.e.value(matrix * self.packed_bytes)))

    def _arrays_at(self, pointer: Value) -> tuple[Array, Array]:
        """The keys of one matrix, and then its values."""
        second = self.b.offset(pointer, math.prod(self.keys.dims), stored_type(self.type))
        return Array(pointer, self.type, self.keys.dims), Array(second, self.type, self.values.dims)

    def _attend(self, matrix: Index, block: Index, keys: Array, values: Array) -> None:
        rows = self.schedule.row_block
        first = self.e.capped(block * rows, self.sizes.rows - rows + 1)
        weights = self._weights(matrix, first, keys)
        sums = scratch_matrix(self.e, self.type, rows, self.sizes.columns)
        terms = self._live_terms(weights, values) if self.schedule.skip_zeros else fixed(self.sizes.terms)
        self._multiply(weights, self.values, values, sums, terms, self.schedule.term_block)
        self._epilogue(matrix, first, sums)

    def _store(self, node: Node, to: Array, at: Point) -> list[ElementStore]:
        """Of an operand's element, in the type that is multiplied."""
        instr, point = node
        if instr not in self._widened:
            self._widened[instr] = DraftBuilder().convert(instr, self.type)
        return [ElementStore(self._widened[instr], point, to, at)]

    # Packing

    def _pack(self, matrix: Index, panel: Index, keys: Array, values: Array) -> None:
        """One panel of the keys, and as large a share of the rows of the values."""
        e, b, count, terms = self.e, self.b, self.keys.dims[0], self.sizes.terms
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
            return self._store(self.attention.key(matrix, at[0], panel * self.keys.width + at[1]), to, (panel, *at))

        if count % self.lanes:
            with self.e.loop(self.keys.height) as k:
                self._clear_last_vector(self.keys, to, k)
        emit_default_nest(self.e, [self.keys.height, count], stores)

    def _pack_values(self, matrix: Index, term: Index, to: Array) -> None:
        def stores(first_panel: int, at: Point) -> list[ElementStore]:
            panel, column = at[0] + first_panel, at[1]
            return self._store(self.attention.value(matrix, term, panel * width + column), to, (panel, term, column))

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

    # The two GEMMs

    def _multiply(self, lhs: Array, panels: _Panels, rhs: Array, sums: Array, terms: Index, k_block: int) -> None:
        """A block of a panel stays in the L1 cache while all rows are multiplied by it."""
        e, b, rows, (height, columns, width, tile) = self.e, self.b, self.schedule.row_block, panels
        offsets = self._table(range(0, rows * lhs.dims[1], lhs.dims[1])), self._table(range(k_block))
        vector, streams = stored_type(self.type).vector(self.lanes), self.schedule.prefetch_panels
        segments = range(0, k_block * width * self.type.itemsize, SEGMENT_BYTES)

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
                    following = b.offset(right.pointer, count * width, vector)
                    ahead = Prefetches(NextBlock(following, self._table(segments), b.index(len(segments))), output)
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

    # The work on rows

    def _weights(self, matrix: Index, first: Index, keys: Array) -> Array:
        """A block of them. Each row takes the place of the scores of the row before, which are still in the cache."""
        e, attention, sizes, rows = self.e, self.attention, self.sizes, self.schedule.row_block
        queries = scratch_matrix(e, self.type, rows, sizes.depth)
        with e.loop(rows) as row:
            query = attention.query
            emit_default_nest(
                e, [sizes.depth], lambda at: self._store(query(matrix, first + row, *at), queries, (row, *at))
            )
        weights = scratch_matrix(e, self.type, rows + 1, max(sizes.keys, sizes.terms))
        scores = Array(self._address(weights, (fixed(1), ZERO)), self.type, (rows, weights.dims[1]))
        self._multiply(queries, self.keys, keys, scores, fixed(sizes.depth), sizes.depth)
        with e.loop(rows) as row:
            self._bind(attention.scores, scores, lambda point: (row, attention.key_of(point)))
            if self.schedule.prefetch_inputs:
                self._prefetch(matrix, first + row)
            weight = attention.weight
            emit_default_nest(
                e, [sizes.terms], lambda at: self._store(weight(matrix, first + row, *at), weights, (row, *at))
            )
        return weights

    def _prefetch(self, matrix: Index, row: Index) -> None:
        """This row of the result, and one row of each input of the next matrix.

        A head has a few cache lines in each row of these arrays, which is too few for the hardware's prefetcher.
        """
        e, attention, sizes = self.e, self.attention, self.sizes
        following, depth, column = e.capped(matrix + 1, sizes.batch), Var(sizes.depth), Var(sizes.columns)
        inputs = [
            attention.query(following, row, index_of(depth)),
            attention.key(following, index_of(depth), row * sizes.keys // sizes.rows),
            attention.value(following, row * sizes.terms // sizes.rows, index_of(column)),
        ]
        accesses = (x for x in Trace(inputs, e.is_known).accesses if isinstance(x.instr.op, ops.Parameter))
        places = [(e.operand(x.instr), x.offset) for x in accesses if not row.vars.isdisjoint(x.offset.vars)]
        written = flattened(attention.result_point(matrix, row, index_of(column)), attention.result.array.dims)
        for array, offset in [*places, *((result, written) for result in e.results(self.body))]:
            for var in (depth, column):
                if offset.stride(var) == 1:
                    for n in range(0, var.size, CACHE_LINE_BYTES // array.type.itemsize):
                        self.b.prefetch(e.address(array, offset - index_of(var) + n)[0], level=2)

    def _epilogue(self, matrix: Index, first: Index, sums: Array) -> None:
        """Fusion lets an epilogue read the product only at the point that is being stored."""
        e, attention, results = self.e, self.attention, self.e.results(self.body)
        with e.loop(self.schedule.row_block) as row:

            def stores(at: Point) -> list[ElementStore]:
                self._bind(attention.product, sums, lambda _: (row, *at))
                point = attention.result_point(matrix, first + row, *at)
                return output_stores(self.body, results, point, attention.result.array.dims)

            self._bind(attention.product, sums, lambda _: (row, ZERO))
            emit_default_nest(e, [self.sizes.columns], stores)

    def _bind(self, dot: Instruction, sums: Array, place: Callable[[Point], Point]) -> None:
        """Take the elements of a dot from its sums, rounded."""
        e, type = self.e, dot.array.type

        def rounded(point: Point) -> Element:
            (x,) = e.load(sums, place(point))
            if self.schedule.skip_zeros and dot is self.attention.product:
                x += 0  # or the sign of a sum that underflows would depend on how many zeros its block has skipped
            return arithmetic.convert(self.b, (x,), self.type, type)

        e.bind(dot, rounded)
