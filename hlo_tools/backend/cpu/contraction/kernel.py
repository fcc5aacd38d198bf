"""The loops around the register tile: over the blocks of a task, and over the boxes of depth of a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hlo_tools.analysis.affine import ZERO, Index, Point, Var, flattened, unflattened
from hlo_tools.analysis.contractions import contraction_of, loops_in, substituted
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.backend.cpu.contraction import packing, tiles
from hlo_tools.backend.cpu.contraction.blocking import Blocking, choose_blocking
from hlo_tools.backend.cpu.contraction.boxes import place
from hlo_tools.backend.cpu.contraction.packing import Starts
from hlo_tools.backend.cpu.contraction.pairs import in_pairs
from hlo_tools.backend.cpu.nest import emit_nest
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div


def emit_contraction(kernel: Kernel, body: Computation, hero: Instruction) -> None:
    contraction = in_pairs(kernel.target, contraction_of(hero))
    plan = choose_blocking(kernel.target, contraction, [flattened(contraction.result, hero.array.dims)])
    if plan.splits == 1:
        _Phase(kernel, body, hero, plan).whole_blocks()
        return
    first = _Phase(kernel, body, hero, plan)
    offset = kernel.reserve_workspace(plan.blocks * plan.splits * first.block_size * first.type.itemsize)
    first.partial_blocks(offset)
    _Phase(kernel, body, hero, plan).join_blocks(offset)


class _Phase:
    def __init__(self, kernel: Kernel, body: Computation, hero: Instruction, plan: Blocking) -> None:
        self.b = PhaseBuilder(kernel)
        self.e = Emitter(self.b)
        self.body, self.hero, self.plan, self.contraction = body, hero, plan, plan.contraction
        self.type = plan.contraction.lhs.instr.array.type
        self.lanes = kernel.target.lanes(self.type.itemsize)
        self.pitch = packing.padded_pitch(self.e, self.type, plan.columns.size)
        self.block_size = plan.rows.size * self.pitch

    def whole_blocks(self) -> None:
        e, plan = self.e, self.plan
        with self._task(plan.blocks, plan.tasks) as block:
            starts = self._starts(block)
            if result := self._result_matrix(starts):
                self._sum(starts, ZERO, result)
            else:
                sums = packing.scratch_matrix(e, self.type, plan.rows.size, plan.columns.size)
                self._sum(starts, ZERO, tiles.Matrix(sums.pointer, self.b.index(self.pitch)))
                self._epilogue(starts, sums)

    def partial_blocks(self, offset: int) -> None:
        """Where there are too few blocks to share, tasks share the depth, and leave their sums in the workspace."""
        plan = self.plan
        with self._task(plan.blocks * plan.splits, plan.tasks) as part:
            sums = tiles.Matrix(self._partial(offset, part).pointer, self.b.index(self.pitch))
            self._sum(self._starts(part // plan.splits), part % plan.splits, sums)

    def join_blocks(self, offset: int) -> None:
        e, plan = self.e, self.plan
        with self._task(plan.blocks, plan.blocks) as block:
            total = self._partial(offset, block * plan.splits)
            with e.loop(plan.splits - 1) as split, e.loop(self.block_size // self.lanes) as vector:
                point = (ZERO, vector * self.lanes + e.lanes(self.lanes))
                flat = total._replace(dims=(plan.splits, self.block_size))
                (x,), (y,) = e.load(flat, point), e.load(flat, (split + 1, point[1]))
                e.store(flat, point, (x + y,))
            self._epilogue(self._starts(block), total)

    def _partial(self, offset: int, part: Index) -> Array:
        pointer = self.b.offset(self.b.workspace(offset), self.e.value(part * self.block_size), stored_type(self.type))
        return Array(pointer, self.type, (self.plan.rows.size, self.pitch))

    @contextmanager
    def _task(self, count: int, tasks: int) -> Iterator[Index]:
        """The whole phase: a loop over this task's share of `count` items."""
        with self._share(self.e.variable(self.b.task, tasks), tasks, count) as (item, _):
            yield item
        self.b.add_phase(tasks)

    @contextmanager
    def _share(self, part: Index, parts: int, count: int) -> Iterator[tuple[Index, Index]]:
        """A loop over one of several nearly equal runs of the numbers below `count`. Also gives the run's first."""
        first, end = part * count // parts, (part + 1) * count // parts
        if parts == count:
            yield first, first
            return
        with self.b.loop(self.e.value(first), self.e.value(end)) as counter:
            yield self.e.variable(counter, count), first

    def _starts(self, block: Index) -> Starts:
        plan, batch = self.plan, self.contraction.batch
        *matrix, row, column = unflattened(block, [*(loop.size for loop in batch), plan.rows.count, plan.columns.count])
        starts = dict(zip(batch, matrix, strict=True))
        return starts | place(self.e, plan.rows, row).starts | place(self.e, plan.columns, column).starts

    def _result_matrix(self, starts: Starts) -> tiles.Matrix | None:
        """The block in the result itself, if there is no epilogue and whole vectors fit there."""
        rows, columns = self.plan.rows, self.plan.columns
        if outputs_of(self.body) != (self.hero,) or self.hero.array.type is not self.type:
            return None
        # Blocks that overlap may both store a finished sum, but not both add to it.
        if columns.size % self.lanes or not (self.plan.depth.count == 1 or (rows.is_exact and columns.is_exact)):
            return None
        (result,), (steps, values) = self.e.results(self.body), packing.steps_in(starts, rows, columns)
        offset = flattened(substituted(self.contraction.result, values), result.dims)
        view = packing.view_of(self.e, result, offset, steps)
        if view is None or view.pitch(columns) != 1 or (pitch := view.pitch(rows)) is None:
            return None
        return tiles.Matrix(view.pointer, self.b.index(pitch))

    def _sum(self, starts: Starts, split: Index, sums: tiles.Matrix) -> None:
        e, b, scalar = self.e, self.b, stored_type(self.type)
        c, rows, columns, depth, splits, *_ = self.plan
        lane = tiles.Lane(scalar, c.is_paired)
        with self._share(split, splits, depth.count) as (number, first):
            placed = place(e, depth, number)
            right, widest = packing.right_factor(e, c.rhs, starts | placed.starts, depth, columns, rows.size)
            left = packing.left_factor(e, c.lhs, starts | placed.starts, rows, depth, columns.size)
            skipped = e.value(placed.repeated)
            left = left._replace(steps=b.offset(left.steps, skipped, skipped.type))
            right = right._replace(pointer=b.offset(right.pointer, skipped * right.pitch, scalar))
            for region in tiles.regions(rows.size, ceil_div(columns.size, self.lanes), widest):
                tiles.multiply(b, lane, region, left, right, sums, depth.size - skipped, e.value(number - first))

    def _epilogue(self, starts: Starts, sums: Array) -> None:
        """Round the sums, and run the hero's users on them while they are still in the cache."""
        e, hero, plan = self.e, self.hero, self.plan
        extents = plan.rows.extents | plan.columns.extents
        loops = [loop for loop in loops_in(self.contraction.result) if loop in extents]
        # The nest does not see the gaps between rows of sums, and would gather across them as if they were one row.
        has_gaps = self.pitch > plan.columns.size >= self.lanes and loops[-1] in plan.columns.extents
        inner = [loop for loop in loops if loop in plan.columns.extents or not has_gaps]
        results = e.results(self.body)
        steps: dict[Var, Index] = {}

        def stores(point: Point) -> list[ElementStore]:
            steps.update(zip(inner, point, strict=True))
            at = substituted(self.contraction.result, packing.moved(starts, steps, steps.values()))
            return output_stores(self.body, results, at, hero.array.dims)

        def rounded(_: Point) -> Element:
            """Fusion lets an epilogue read its hero only at the point that is being stored."""
            element = e.load(sums, (packing.position(plan.rows, steps), packing.position(plan.columns, steps)))
            return arithmetic.convert(self.b, element, self.type, hero.array.type)

        e.bind(hero, rounded)
        with ExitStack() as outer:
            steps.update({loop: outer.enter_context(e.loop(extents[loop])) for loop in loops if loop not in inner})
            emit_nest(e, [extents[loop] for loop in inner], stores, parallel=False)
