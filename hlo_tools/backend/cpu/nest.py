"""A loop nest that computes elements and stores them, with its work cut into tasks.

This one nest is the map kernel, the row kernel and the column reduction. They differ only in where the folds sit:
each is computed in the outermost loop that it needs, so that a row's maximum is found once, just before the row is
visited again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hlo_tools.analysis.accesses import Trace, staged_row_dims
from hlo_tools.analysis.affine import Index, Point, Var, fixed, fresh_point, vars_of
from hlo_tools.analysis.index_maps import dims_of
from hlo_tools.backend.cpu.columns import LEAST_CHUNK, Columns, column_fold
from hlo_tools.backend.cpu.transposes import tile_axis, tile_size, transposed_reads
from hlo_tools.backend.emit.fusion.emitter import Emitter, unstaged
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import (
    CHEAP_WORK,
    Axis,
    ElementStore,
    IterationSpace,
    LoopBody,
    body_of,
    most_runs,
)
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div

TASK_COST = 20_000  # simple operations; less than this is done sooner than another thread can be handed it
MAX_TASKS = 256
_CUT_NODES = 60  # how much code may be added to spare the guards of pads and concatenates
_WORTH_WIDENING = 2_000_000  # simple operations; less does not repay four times the code
_MOST_WIDENED_WORK = 400  # at one point
_MOST_INTERLEAVED = 6
_MOST_INTERLEAVED_NODES = 200
_SHARED_FOLD_RUNS = 2048  # a fold of more steps than this is not computed again by several tasks


class _Level(NamedTuple):
    size: int
    width: int  # elements a step
    cuts: Sequence[int]  # a new loop begins at each, so that guards are constant within a loop
    chunk: int  # elements a task


def emit_nest(
    e: Emitter, dims: Sequence[int], stores: Callable[[Point], Sequence[ElementStore]], *, parallel: bool
) -> int:
    """Run `stores` at each point. Returns the number of tasks, which is 1 unless `parallel`."""
    if 0 in dims:
        return 1
    return _Nest(e, dims, stores).emit(parallel)


class _Nest:
    def __init__(
        self, e: Emitter, dims: Sequence[int], stores: Callable[[Point], Sequence[ElementStore]], repeats: int = 1
    ) -> None:
        """`repeats` says how often the whole nest runs."""
        self.e, self.b, self.stores, self.repeats = e, e.b, stores, repeats
        self.plan = plan = IterationSpace(e.b.target, dims, self._body, e.is_known)
        loops = [(instr, vars_of(point)) for instr, point in plan.trace.loops()]
        self.hoists = {plan.depth(needed) for _, needed in loops if needed.isdisjoint(plan.trace.outer)}
        in_rows = frozenset[Var]().union(*(needed for instr, needed in loops if staged_row_dims(instr) is not None))
        choices = [axis for axis in reversed(plan.axes) if in_rows.isdisjoint(axis.variables)]
        self.vector = min([*choices, None], key=plan.cost)
        self.unrolled: Axis | None = None
        last_two = plan.axes[::-1][:2]
        if choices[:2] == last_two and _pays_to_interleave(plan, self.vector):
            self.unrolled, self.vector = choices[:2]
        self.tile = None if self.unrolled else tile_axis(plan, self.vector)
        self.column_fold = column_fold(plan, self.vector)
        self.levels: list[_Level] = []
        self.starts: list[Value] = []

    def emit(self, parallel: bool) -> int:
        axes = self.plan.axes
        widths = [self._width(axis) for axis in axes]
        cost = self.plan.cost(self.vector, interleaved=self.unrolled is not None)
        tasks = min(MAX_TASKS, int(cost // TASK_COST)) if parallel else 1
        chunks = self._chunks(widths, tasks)
        self.levels = list(map(_Level, (axis.size for axis in axes), widths, self._cuts(), chunks))
        counts = [ceil_div(level.size, level.chunk) for level in self.levels]
        for n, level in enumerate(self.levels):
            number = self.b.op("udiv", self.b.task, math.prod(counts[n + 1 :]))
            number = self.b.op("urem", number, counts[n]) if math.prod(counts[:n]) > 1 else number
            self.starts.append(number * level.chunk if counts[n] > 1 else self.b.index(0))
        self._descend([], 0)
        return math.prod(counts)

    # Planning

    def _body(self, point: Point) -> LoopBody:
        return body_of(self.stores(point))

    def _width(self, axis: Axis) -> int:
        if self.tile and axis in (self.tile, self.vector):
            return tile_size(self.plan)
        if axis is not self.vector:
            return 1
        # A fold, or a long formula, is a chain of dependent steps. Several vectors give the processor several chains.
        plan, width = self.plan, self.plan.lanes
        work = sum(cost for variables, cost in plan.trace.work.items() if axis.step in variables)
        if any(axis.step in outer and var.size >= 8 for var, outer in plan.trace.outer.items()):
            while width < 4 * plan.lanes and 2 * width <= axis.size and plan.is_cheap:
                width *= 2
        elif CHEAP_WORK <= work <= _MOST_WIDENED_WORK and axis.size >= 32 * width:
            width *= 4 if self.repeats * plan.cost(axis) >= _WORTH_WIDENING else 1
        return min(width, axis.size)

    def _chunks(self, widths: Sequence[int], tasks: int) -> list[int]:
        chunks, deepest = [], self._deepest_split()
        for n, (axis, width) in enumerate(zip(self.plan.axes, widths, strict=True)):
            steps = ceil_div(axis.size, width)
            parts = min(steps, max(tasks, 1)) if n < deepest and axis is not self.unrolled else 1
            if self.column_fold and axis is self.vector:
                parts = min(parts, max(2, axis.size // LEAST_CHUNK))
            chunks.append(ceil_div(steps, parts) * width)
            tasks = round(tasks / parts)
        return chunks

    def _deepest_split(self) -> int:
        """Tasks that part inside a fold's place each compute it, which only a short one can afford."""
        outers = self.plan.trace.outer
        long_folds = [outer for var, outer in outers.items() if var.runs > _SHARED_FOLD_RUNS * most_runs(outer)]
        return min((self.plan.depth(outer) for outer in long_folds), default=len(self.plan.axes))

    def _cuts(self) -> list[list[int]]:
        trace, found, copies = self.plan.trace, [], 1
        for axis in reversed(self.plan.axes):
            seams = _changes(trace.seams, axis)
            # Between two seams only one operand of a concatenate is left, so these cuts add little code.
            size = len(trace.nodes) / (len(seams) + 1)
            both = seams | _changes(trace.positions, axis) if axis is self.vector and axis.size >= 64 else seams
            affordable = (
                cuts for cuts in (both, seams) if (copies * (len(cuts) + 1)) * size <= len(trace.nodes) + _CUT_NODES
            )
            cuts = next(affordable, set())
            copies *= len(cuts) + 1
            found.append(sorted(cuts))
        return found[::-1]

    # Emitting

    def _descend(self, indices: list[Index], tile_rows: int) -> None:
        depth = len(indices)
        if depth in self.hoists:
            self._hoist(indices)
        if depth == len(self.levels):
            self._innermost(indices, tile_rows)
            return
        axis = self.plan.axes[depth]
        if axis is self.unrolled:
            self._write(*([*indices, fixed(n)] for n in range(axis.size)))
            return
        if self.column_fold and axis is self.vector:
            self._columns(indices, self.column_fold)
            return
        for first, width in self._loops(depth):
            if axis is self.tile:
                self._descend([*indices, first], width)
            else:
                self._descend([*indices, first + self.e.lanes(width)], tile_rows)

    def _loops(self, depth: int) -> Iterator[tuple[Index, int]]:
        """Open each loop of an axis in turn. Gives the first index of a step, and its width."""
        level = self.levels[depth]
        for start, stop in itertools.pairwise([0, *level.cuts, level.size]):
            count, rest = divmod(stop - start, level.width)
            for first, steps, width in ((start, count, level.width), (stop - rest, min(rest, 1), rest)):
                if steps:
                    with self._steps(depth, first, steps, width) as index:
                        yield index, width

    def _columns(self, indices: list[Index], instr: Instruction) -> None:
        def each_column() -> Iterator[Index]:
            return (first + self.e.lanes(width) for first, width in self._loops(len(indices)))

        def point_at(column: Index) -> Point | None:
            loops = Trace(self._body(self.plan.point([*indices, column])).roots, self.e.is_known).loops()
            return loops[0][1] if loops else None

        columns = Columns(self.e, instr, self.levels[-1].size, point_at)
        columns.accumulate(each_column)
        for column in each_column():
            columns.finish(column)
            self._write([*indices, column])

    @contextmanager
    def _steps(self, depth: int, first: int, steps: int, width: int) -> Iterator[Index]:
        """A loop over those of the steps that begin in this task's chunk."""
        b, level, start = self.b, self.levels[depth], self.starts[depth]
        if level.chunk == width and steps * width == level.size:
            yield self.e.variable(b.op("udiv", start, width), steps) * width
            return

        def steps_before(position: Value) -> Value:
            return b.op("smin", b.op("udiv", b.op("smax", position + (width - 1 - first), 0), width), steps)

        bounds = (0, steps) if level.chunk >= level.size else (steps_before(start), steps_before(start + level.chunk))
        with b.loop(*bounds) as counter:
            yield self.e.variable(counter, steps) * width + first

    def _hoist(self, indices: list[Index]) -> None:
        e = self.e
        inner, _ = fresh_point([axis.size for axis in self.plan.axes[len(indices) :]])
        for instr, point in Trace(self._body(self.plan.point([*indices, *inner])).roots, e.is_known).loops():
            if not all(map(e.is_bound, vars_of(point))):
                continue
            if staged_row_dims(instr) is None:
                e.read(instr, point)
            elif e.lanes_at(point) == 1:
                self._stage(instr, point)

    def _stage(self, instr: Instruction, row: Point) -> None:
        type, dims = instr.array.type, dims_of(instr)[len(row) :]
        array = Array(self.b.scratch(math.prod(dims) * type.itemsize), type, dims)
        plain = unstaged(instr)
        rows = self.repeats * math.prod(dims_of(instr)[: len(row)])
        _Nest(self.e, dims, lambda point: [ElementStore(plain, row + point, array, point)], rows).emit(parallel=False)
        self.e.remember_row(instr, row, array)

    def _innermost(self, indices: list[Index], tile_rows: int) -> None:
        if self.tile is None:
            self._write(indices)
            return
        n, row = self.plan.axes.index(self.tile), Var(tile_rows)

        def roots_at(index: Index) -> list[Index]:
            return [*indices[:n], indices[n] + index, *indices[n + 1 :]]

        with transposed_reads(self.e, row, lambda index: self._body(self.plan.point(roots_at(index))).roots) as index:
            self._write(roots_at(index))

    def _write(self, *neighbours: list[Index]) -> None:
        """All loads come before any store, as a result may share the buffer of an operand."""
        elements = []
        for indices in reversed(neighbours):
            stores = self.stores(self.plan.point(indices))
            elements.append([self.e.read(store.instr, store.point) for store in stores])
        for store, run in zip(stores, zip(*reversed(elements), strict=True), strict=True):
            self.e.store_run(store.to, store.at, run)


def _pays_to_interleave(plan: IterationSpace, otherwise: Axis | None) -> bool:
    """Whether to unroll a short last axis, as of colours or pairs, and put the one before it along the lanes."""
    if len(plan.axes) < 2:
        return False
    outer, inner = plan.axes[-2:]
    nodes = inner.size * len(plan.trace.nodes)
    if inner.size > _MOST_INTERLEAVED or outer.size < plan.lanes or nodes > _MOST_INTERLEAVED_NODES:
        return False
    is_dense = all((at.stride(outer.step), at.stride(inner.step)) == (inner.size, 1) for at in plan.stores)
    return is_dense and plan.cost(outer, interleaved=True) < plan.cost(otherwise)


def _changes(guards: Sequence[Index], axis: Axis) -> set[int]:
    """The positions along the axis at which a guard that depends on nothing else changes its sign."""
    positions = set()
    for guard in guards:
        if len(axis.variables) == len(guard.terms) == 1 and (factor := guard.terms.get(axis.step)):
            positions.add(-(guard.constant // factor) if factor > 0 else guard.constant // -factor + 1)
    return {position for position in positions if 0 < position < axis.size}
