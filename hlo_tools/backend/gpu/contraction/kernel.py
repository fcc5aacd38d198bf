"""What a block does: the pipelined loop along K, and then the epilogue, or with split-K a store of its partial sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hlo_tools.analysis.affine import Index, unflattened
from hlo_tools.analysis.contractions import Contraction, trip_count
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.gpu.contraction import multipliers
from hlo_tools.backend.gpu.contraction.copies import Panel, SharedTile, TileCopier
from hlo_tools.backend.gpu.contraction.epilogue import Span, Sums, combine_splits, each_run, emit_epilogue
from hlo_tools.backend.gpu.contraction.layouts import result_pitch, shared_bytes, tile_layouts
from hlo_tools.backend.gpu.contraction.operands import gemm_of, loop_values, matrix_element
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule, check_gemm, result_dims
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import I32, I64, MatrixElement, Value
from hlo_tools.ir.graph import Computation, Instruction

_GROUPED_ROWS = 8  # of tiles. Blocks that run together then cover a square, and find more of their operands in L2.


def emit_gemm(kernel: GridKernel, body: Computation, hero: Instruction, schedule: GemmSchedule) -> None:
    element = None if schedule.tiling.unit == "fma" else matrix_element(hero, kernel.device)
    c = gemm_of(hero, element, swapped=schedule.swap_operands)
    check_gemm(c, element, schedule, kernel.device)
    block, splits = _BlockGemm(kernel, c, element, schedule), schedule.tiling.grid(c)[0]
    if splits == 1:
        with block.each_run() as sums:
            emit_epilogue(block.e, body, hero, c, sums)
        return
    # Split-K: each block stores partial sums in the workspace, and a second launch adds them.
    dims = (splits, *result_dims(c))
    offset = kernel.reserve_workspace(math.prod(dims) * c.accumulator.itemsize)
    with block.each_run() as sums:
        for point, partial in sums:
            block.e.store(Array(block.b.workspace(offset), c.accumulator, dims), (block.split, *point), partial)
    b = GridBuilder(kernel, schedule.combine_block_size)
    combine_splits(b, body, hero, c, Array(b.workspace(offset), c.accumulator, dims, invariant=True))


class _BlockGemm:
    """The launch in which each block computes one tile of the result."""

    def __init__(self, kernel: GridKernel, c: Contraction, element: MatrixElement | None, schedule: GemmSchedule):
        self.c, self.schedule, self.tiling, self.steps = c, schedule, schedule.tiling, schedule.tiling.steps(c)
        self.b = b = GridBuilder(kernel, self.tiling.block_size)
        self.e = e = Emitter(b)
        self.thread, self.type = e.variable(b.thread, b.threads), c.lhs.instr.array.type
        self.split, self.batch, self.rows, self.columns = self._own_tile()
        copies, self.layouts = (schedule.lhs, schedule.rhs), tile_layouts(c, schedule)
        self.memory = b.shared(shared_bytes(c, schedule))
        sides = zip(self._panels(), self.layouts, copies, strict=True)
        self.copiers = [TileCopier(b, e, self.thread, *side) for side in sides]
        self.has_async_copies = any(copy.method == "async" for copy in copies)
        self.multiplier = self._multiplier(element)

    def _own_tile(self) -> tuple[Index, Index, Span, Span]:
        splits, batches, rows, columns = grid = self.tiling.grid(self.c)
        group, block = math.gcd(rows, _GROUPED_ROWS), self.e.variable(self.b.block, math.prod(grid))
        split, batch, high, column, low = unflattened(block, (splits, batches, rows // group, columns, group))
        _, m, n = result_dims(self.c)
        return (
            split,
            batch,
            self._span(high * group + low, self.tiling.m.size, m),
            self._span(column, self.tiling.n.size, n),
        )

    def _span(self, number: Index, size: int, total: int) -> Span:
        """The last tile is moved back to end at the edge, so that copies need no guards. It overlaps the one before."""
        unit = math.gcd(size, total)
        first = self.e.capped(number * (size // unit), max(0, total - size) // unit + 1) * unit
        return Span(first, size, number * size, total)

    def _panels(self) -> list[Panel]:
        """K is padded at its start, so that only the first step needs guards, and a sum that underflows stays -0."""
        c, depth = self.c, self.steps * self.tiling.k
        batch, first_k = loop_values(c.batch, self.batch), self.split * depth - -trip_count(c.k) % depth
        return [Panel(x, c.k, batch, span.first, first_k) for x, span in ((c.lhs, self.rows), (c.rhs, self.columns))]

    def _multiplier(self, element: MatrixElement | None) -> multipliers.Multiplier:
        if element is None:
            return multipliers.ThreadMultiplier(self.b, self.e, self.tiling, self.thread, self.type, self.layouts)
        kind = multipliers.WarpMultiplier if self.tiling.unit == "wmma" else multipliers.WarpgroupMultiplier
        return kind(self.b, self.e, self.tiling, self.thread, element)

    @contextmanager
    def each_run(self) -> Iterator[Sums]:
        """Run the body of the `with` for each run of sums in the tile; then launch."""
        b, tiling, type = self.b, self.tiling, self.c.accumulator
        sums = self._main_loop()
        b.barrier()
        tile = Array(self.memory, type, (tiling.m.size, result_pitch(self.c, self.schedule)))
        self.multiplier.store(tile, sums)
        b.barrier()
        with each_run(b, self.e, tile, self.schedule.store_width, self.batch, self.rows, self.columns) as run:
            yield run
        b.launch(math.prod(tiling.grid(self.c)), prefers_registers=tiling.unit == "fma")

    def _main_loop(self) -> Sequence[Value]:
        """A software pipeline: each step multiplies the tiles of one stage, and fills the stage of a later step.

        One barrier a step is enough. After it, this step's tiles are complete, and no thread still reads the stage
        that is filled next.
        """
        b, e, multiplier = self.b, self.e, self.multiplier
        ahead, overlaps = self.tiling.steps_ahead(self.c), self.tiling.overlaps_steps
        with e.loop(ahead) as step:
            self._start_filling(step, step, e.holds([]))()

        def one_step(number: Value, sums: Sequence[Value]) -> Sequence[Value]:
            if self.has_async_copies:
                b.perform(nodes.AsyncWait(ahead - 1))
            b.barrier()
            tiles = self._tiles(self._stage(number))
            if multiplier.is_async:
                sums = multiplier.multiply(*tiles, sums)
                self._start_later_step(number + ahead, ahead)()
                return sums if overlaps else multiplier.completed(sums)
            finish_filling = self._start_later_step(number + ahead, ahead)
            sums = multiplier.multiply(*tiles, sums)
            finish_filling()
            return sums

        sums = b.for_loop(0, self.steps, 1, multiplier.zeros(), one_step)
        return multiplier.completed(sums) if overlaps else sums

    def _start_later_step(self, number: Value, ahead: int) -> Callable[[], None]:
        """Past the last step there is nothing to copy, but each step commits a group, since waits count groups."""
        if ahead == self.steps:
            self._commit()
            return lambda: None
        step = self.e.variable(self.b.op("smin", number, self.steps - 1) - ahead, self.steps - ahead) + ahead
        return self._start_filling(self._stage(number), step, self.b.compare("slt", number, self.steps))

    def _start_filling(self, stage: Index, step: Index, is_needed: Value) -> Callable[[], None]:
        rests = [x.start(tile, step, is_needed) for x, tile in zip(self.copiers, self._tiles(stage), strict=True)]
        self._commit()

        def finish() -> None:
            for rest in rests:
                rest()

        return finish

    def _commit(self) -> None:
        if self.has_async_copies:
            self.b.perform(nodes.AsyncCommit())

    def _stage(self, number: Value) -> Index:
        b, stages = self.b, self.tiling.stages
        if self.steps <= stages:
            return self.e.variable(number, self.steps)
        return self.e.variable(b.cast("zext", b.op("urem", b.cast("trunc", number, I32), stages), I64), stages)

    def _tiles(self, stage: Index) -> tuple[SharedTile, SharedTile]:
        lhs, rhs = self.layouts
        first = self.b.offset(self.memory, self.e.value(stage * (lhs.nbytes + rhs.nbytes)))
        second = self.b.offset(first, lhs.nbytes)
        return SharedTile(Array(first, self.type, ()), lhs), SharedTile(Array(second, self.type, ()), rhs)
