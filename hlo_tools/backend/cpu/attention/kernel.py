"""Applying an attention kernel's schedule."""

from __future__ import annotations

from array import array as c_array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hlo_tools.analysis.accesses import Node, Trace
from hlo_tools.analysis.affine import ZERO, Index, Point, Var, fixed, flattened, index_of
from hlo_tools.analysis.attention import Attention, attention_in
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.backend.cpu.attention.schedule import AttentionSchedule, PanelTile
from hlo_tools.backend.cpu.contraction.microkernel import (
    LhsBlock,
    Microkernel,
    OutputBlock,
    RhsBlock,
    TiledRegion,
    call_microkernel,
)
from hlo_tools.backend.cpu.contraction.packing import scratch_matrix
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.cpu.tasks import ParallelLoop
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import number_element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import require, require_range
from hlo_tools.ir import ops
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_CACHE_LINE_BYTES = 64
_MAX_BLOCK_ELEMENTS = 1 << 22  # bounds the memory that a schedule can ask for


def emit_attention(kernel: Kernel, body: Computation, hero: Instruction, schedule: AttentionSchedule) -> None:
    attention = attention_in(body)
    assert attention is not None
    sizes, registers = attention.sizes, kernel.target.vector_registers
    require_range("row_block", schedule.row_block, 1, min(sizes.rows, _MAX_BLOCK_ELEMENTS // max(sizes[2:])))
    require_range("term_block", schedule.term_block, 1, sizes.terms)
    require_range("parts", schedule.parts, 1, ceil_div(sizes.rows, schedule.row_block))
    for tile in (schedule.score_tile, schedule.product_tile):
        fits = tile.rows >= 1 and tile.vectors >= 1 and tile.rows * tile.vectors <= registers
        require(fits, f"a tile must have from 1 to {registers} accumulators")
    _AttentionPhase(kernel, body, attention, schedule).emit()


class _Panels(NamedTuple):
    """A packed matrix: element (k, n) is at (n // width, k, n % width) of the array."""

    array: Array
    columns: int
    tile: PanelTile


class _AttentionPhase:
    def __init__(self, kernel: Kernel, body: Computation, attention: Attention, schedule: AttentionSchedule) -> None:
        self.b = PhaseBuilder(kernel)
        self.e = Emitter(self.b)
        self.body, self.attention, self.sizes, self.schedule = body, attention, attention.sizes, schedule
        self.type = accumulator_type(attention.product.array.type)
        self.lanes = kernel.target.lanes(self.type.itemsize)
        self._widened: dict[Instruction, Instruction] = {}

    def emit(self) -> None:
        e, attention, sizes, schedule = self.e, self.attention, self.sizes, self.schedule
        items = ParallelLoop([sizes.batch, schedule.parts], schedule.task_size)
        with items.points(e) as (matrix, part):
            key, value = attention.key, attention.value
            keys = self._pack(lambda k, n: key(matrix, k, n), sizes.depth, sizes.keys, schedule.score_tile)
            values = self._pack(lambda k, n: value(matrix, k, n), sizes.terms, sizes.columns, schedule.product_tile)
            with self._blocks(part) as first:
                weights = self._weights(matrix, first, keys)
                sums = scratch_matrix(e, self.type, schedule.row_block, sizes.columns)
                self._multiply(weights, values, sums, schedule.term_block)
                self._epilogue(matrix, first, sums)
        self.b.add_phase(items.tasks)

    @contextmanager
    def _blocks(self, part: Index) -> Iterator[Index]:
        """A loop over the blocks of one part of a matrix, which gives the first row of each."""
        e, rows, block, parts = self.e, self.sizes.rows, self.schedule.row_block, self.schedule.parts
        count = ceil_div(rows, block)
        with self.b.loop(e.value(part * count // parts), e.value((part + 1) * count // parts)) as counter:
            yield e.capped(e.variable(counter, count) * block, rows - block + 1)

    def _store(self, node: Node, to: Array, at: Point) -> list[ElementStore]:
        """Of an operand's element, in the type that is multiplied."""
        instr, point = node
        if instr not in self._widened:
            self._widened[instr] = DraftBuilder().convert(instr, self.type)
        return [ElementStore(self._widened[instr], point, to, at)]

    # The two GEMMs

    def _pack(self, element: Callable[[Index, Index], Node], height: int, columns: int, tile: PanelTile) -> _Panels:
        e, width = self.e, tile.vectors * self.lanes
        dims = (ceil_div(columns, width), height, width)
        array = Array(self.b.scratch(dims[0] * height * width * self.type.itemsize), self.type, dims)

        def copy(panel: Index, count: int) -> None:
            emit_default_nest(
                e, [height, count], lambda at: self._store(element(at[0], panel * width + at[1]), array, (panel, *at))
            )

        whole, rest = divmod(columns, width)
        if whole:
            with e.loop(whole) as panel:
                copy(panel, width)
        if rest % self.lanes:
            # Nothing uses the sums of the last lanes, but a subnormal that was left in one could slow the whole vector.
            with e.loop(height) as k:
                last = e.lanes(self.lanes) + (rest - rest % self.lanes)
                e.store(array, (fixed(whole), k, last), number_element(self.b, self.type, 0))
        if rest:
            copy(fixed(whole), rest)
        return _Panels(array, columns, tile)

    def _multiply(self, lhs: Array, rhs: _Panels, sums: Array, k_block: int) -> None:
        """A block of a panel stays in the L1 cache while all rows are multiplied by it."""
        e, b, rows, (_, height, width) = self.e, self.b, self.schedule.row_block, rhs.array.dims
        offsets = self._table(range(0, rows * lhs.dims[1], lhs.dims[1])), self._table(range(k_block))

        def multiply_panel(panel: Index, vectors: int) -> None:
            microkernel = Microkernel(
                stored_type(self.type).vector(self.lanes), rhs.tile.rows, vectors, False, is_contiguous=True
            )
            region = TiledRegion(range(0, rows, rhs.tile.rows), range(0, vectors, vectors))
            output = OutputBlock(self._address(sums, (ZERO, panel * width)), b.index(sums.dims[1]))
            with e.loop(ceil_div(height, k_block)) as number:
                k = number * k_block
                left = LhsBlock(self._address(lhs, (ZERO, k)), *offsets)
                right = RhsBlock(self._address(rhs.array, (panel, k, ZERO)), b.index(width), b.index(height))
                count = b.op("smin", e.value(height - k), k_block)
                call_microkernel(b, microkernel, region, left, right, output, count, e.value(number))

        whole, rest = divmod(ceil_div(rhs.columns, self.lanes), rhs.tile.vectors)
        if whole:
            with e.loop(whole) as panel:
                multiply_panel(panel, rhs.tile.vectors)
        if rest:
            multiply_panel(fixed(whole), rest)

    def _table(self, offsets: range) -> Value:
        return self.b.table(c_array("q", offsets).tobytes())

    def _address(self, array: Array, point: Point) -> Value:
        return self.e.address(array, flattened(point, array.dims))[0]

    # The work on rows

    def _weights(self, matrix: Index, first: Index, keys: _Panels) -> Array:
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
        self._multiply(queries, keys, scores, sizes.depth)
        with e.loop(rows) as row:
            self._bind(attention.scores, scores, lambda point: (row, attention.key_of(point)))
            if self.schedule.prefetch:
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
                    for n in range(0, var.size, _CACHE_LINE_BYTES // array.type.itemsize):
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
        e.bind(dot, lambda point: arithmetic.convert(self.b, e.load(sums, place(point)), self.type, type))
