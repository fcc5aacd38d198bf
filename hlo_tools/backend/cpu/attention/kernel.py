"""Applying an attention kernel's schedule: its phases, and the work on each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from hlo_tools.analysis.accesses import Node, Trace
from hlo_tools.analysis.affine import ZERO, Index, Point, Var, flattened, index_of, reshaped
from hlo_tools.analysis.attention import Attention, attention_in
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.backend.cpu.attention.amx_gemms import AmxGemms
from hlo_tools.backend.cpu.attention.gemms import Gemms
from hlo_tools.backend.cpu.attention.schedule import AttentionSchedule
from hlo_tools.backend.cpu.attention.vector_gemms import VectorGemms
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.cpu.tasks import ParallelLoop, choose_task_size
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import require_range
from hlo_tools.backend.target import CACHE_LINE_BYTES
from hlo_tools.ir import ops
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_MAX_BLOCK_ROWS, _MAX_BLOCK_ELEMENTS = 1024, 1 << 22  # they bound the memory that a schedule can ask for


def emit_attention(kernel: Kernel, body: Computation, hero: Instruction, schedule: AttentionSchedule) -> None:
    attention = attention_in(body)
    assert attention is not None
    sizes = attention.sizes
    require_range("row_block", schedule.row_block, 1, min(_MAX_BLOCK_ROWS, _MAX_BLOCK_ELEMENTS // max(sizes[2:])))
    phase = _AttentionPhase(kernel, body, attention, schedule)
    if not schedule.shared_panels:
        phase.pack_and_attend()
        return
    offset = kernel.reserve_workspace(sizes.batch * phase.gemms.packed_bytes)
    phase.pack(offset)
    _AttentionPhase(kernel, body, attention, schedule).attend(offset)


class _AttentionPhase:
    """Builds one phase. There are two if the panels are shared, and otherwise one."""

    def __init__(self, kernel: Kernel, body: Computation, attention: Attention, schedule: AttentionSchedule) -> None:
        self.b = PhaseBuilder(kernel)
        self.e = Emitter(self.b)
        self.body, self.attention, self.sizes, self.schedule = body, attention, attention.sizes, schedule
        self.gemms: Gemms = (AmxGemms if schedule.amx else VectorGemms)(self.e, attention, schedule)
        self.blocks = ceil_div(self.sizes.rows, schedule.row_block)

    def pack_and_attend(self) -> None:
        items = ParallelLoop([self.sizes.batch], self.schedule.task_size)
        with items.points(self.e) as (matrix,):
            packed = self.b.scratch(self.gemms.packed_bytes)
            with self.e.loop(self.gemms.pieces) as piece:
                self.gemms.pack(matrix, piece, packed)
            with self.e.loop(self.blocks) as block:
                self._attend(matrix, block, packed)
        self.b.add_phase(items.tasks)

    def pack(self, offset: int) -> None:
        """The first of two phases leaves the panels in the workspace, at this offset."""
        dims = self.sizes.batch, self.gemms.pieces
        items = ParallelLoop(dims, choose_task_size(math.prod(dims), self.sizes.packed / dims[1], self.b.target))
        with items.points(self.e) as (matrix, piece):
            self.gemms.pack(matrix, piece, self._shared_panels(offset, matrix))
        self.b.add_phase(items.tasks)

    def attend(self, offset: int) -> None:
        items = ParallelLoop([self.sizes.batch, self.blocks], self.schedule.task_size)
        with items.points(self.e) as (matrix, block):
            self._attend(matrix, block, self._shared_panels(offset, matrix))
        self.b.add_phase(items.tasks)

    def _shared_panels(self, offset: int, matrix: Index) -> Value:
        return self.b.offset(self.b.workspace(offset), self.e.value(matrix * self.gemms.packed_bytes))

    def _attend(self, matrix: Index, block: Index, packed: Value) -> None:
        e, attention, sizes, first = self.e, self.attention, self.sizes, self.gemms.first_row(block)

        def queries(row: Index, to: Array) -> None:
            self._write_row(partial(attention.query, matrix, e.capped(first + row, sizes.rows)), sizes.depth, to)

        def weights(row: Index, to: Array) -> None:
            in_matrix = e.capped(first + row, sizes.rows)
            self._bind(attention.scores, scores, lambda point: (row, attention.key_of(point)))
            if self.schedule.prefetch_inputs:
                self._prefetch(matrix, in_matrix)
            self._write_row(partial(attention.weight, matrix, in_matrix), sizes.terms, to)
            for instr, point in attention.statistics_of(matrix, in_matrix):
                e.store(self._results()[instr], point, e.read(instr, point))

        scores = self.gemms.scores(first, queries, packed)
        self._epilogue(matrix, first, self.gemms.product(first, weights, packed))

    def _results(self) -> dict[Instruction, Array]:
        return dict(zip(outputs_of(self.body), self.e.results(self.body), strict=True))

    def _products(self) -> dict[Instruction, Array]:
        """The results that have an element for each one of the product."""
        return {x: array for x, array in self._results().items() if x not in self.attention.statistics}

    def _write_row(self, element: Callable[[Index], Node], size: int, to: Array) -> None:
        converted = DraftBuilder().convert(element(ZERO)[0], to.type)
        emit_default_nest(self.e, [size], lambda at: [ElementStore(converted, element(*at)[1], to, at)])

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
        for array, offset in [*places, *((result, written) for result in self._products().values())]:
            for var in (depth, column):
                if offset.stride(var) == 1:
                    for n in range(0, var.size, CACHE_LINE_BYTES // array.type.itemsize):
                        self.b.prefetch(e.address(array, offset - index_of(var) + n)[0], level=2)

    def _epilogue(self, matrix: Index, first: Index, sums: Array) -> None:
        """Fusion lets an epilogue read the product only at the point that is being stored."""
        e, attention, results, dims = self.e, self.attention, self._products(), self.attention.result.array.dims
        with e.loop(self.schedule.row_block) as row:
            in_matrix = e.capped(first + row, self.sizes.rows)  # a row beyond the last has the same sums as that

            def stores(at: Point) -> list[ElementStore]:
                self._bind(attention.product, sums, lambda _: (row, *at))
                point = attention.result_point(matrix, in_matrix, *at)
                points = (reshaped(point, dims, array.dims) for array in results.values())
                return [ElementStore(x, own, to, own) for (x, to), own in zip(results.items(), points, strict=True)]

            self._bind(attention.product, sums, lambda _: (row, ZERO))
            emit_default_nest(e, [self.sizes.columns], stores)

    def _bind(self, dot: Instruction, sums: Array, place: Callable[[Point], Point]) -> None:
        """Take the elements of a dot from its sums, rounded."""
        e, type = self.e, dot.array.type

        def rounded(point: Point) -> Element:
            (x,) = e.load(sums, place(point))
            if self.schedule.skip_zeros and dot is self.attention.product:
                x += 0  # or the sign of a sum that underflows would depend on how many zeros its block has skipped
            return arithmetic.convert(self.b, (x,), sums.type, type)

        e.bind(dot, rounded)
