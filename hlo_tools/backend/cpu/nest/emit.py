"""Applying a loop nest's schedule.

Each reduction is computed in the outermost loop that its point allows, and so is each staged row. That is how a row's
maximum is found once, just before the row is visited again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from hlo_tools.analysis.accesses import Node, Trace, staged_row_dims
from hlo_tools.analysis.affine import Index, Point, Var, fixed, flattened, fresh_point, reshaped, vars_of
from hlo_tools.analysis.index_maps import dims_of
from hlo_tools.backend.cpu.nest import streams
from hlo_tools.backend.cpu.nest.columns import ColumnReduction, can_reduce_in_bands
from hlo_tools.backend.cpu.nest.schedule import (
    Loop,
    LoopNest,
    NestSchedule,
    check_nest,
    instructions_under,
    reduction_instructions,
    staged_instructions,
)
from hlo_tools.backend.cpu.nest.transposes import TileTransposer
from hlo_tools.backend.emit.arithmetic.narrow_floats import widen
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.fusion.emitter import Emitter, unstaged
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.emit.fusion.reduction_loops import check_reduction_loops
from hlo_tools.backend.emit.fusion.reductions import has_loops
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import require
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import BF16, F32

Stores = Callable[[Point], Sequence[ElementStore]]
_T = TypeVar("_T")
_LONGEST_WIDENED_ROW = 4096  # elements; it should stay in the L1 cache


def emit_nest(
    e: Emitter, dims: Sequence[int], stores: Stores, schedule: NestSchedule, *, parallel: bool = False
) -> None:
    """Run `stores` at each point. If `parallel`, the phase must have `schedule.tasks` tasks."""
    check_nest(schedule, dims, parallel=parallel)
    if 0 in dims:
        return
    instructions = instructions_under(store.instr for store in stores(fresh_point(dims)[0]))
    rows = _by_instruction("rows", staged_instructions(instructions), schedule.rows)
    reductions = _by_instruction("reductions", reduction_instructions(instructions), schedule.reductions)
    for instr, loops in reductions.items():
        check_reduction_loops(instr, loops)
    e.reduction_loops |= reductions
    for instr, row in rows.items():
        check_nest(row, dims_of(instr)[staged_row_dims(instr) :], parallel=False)
    _NestEmitter(e, dims, stores, schedule, instructions, rows, TileTransposer(e)).emit()


def _by_instruction(field: str, instructions: list[Instruction], items: Sequence[_T]) -> dict[Instruction, _T]:
    require(len(items) == len(instructions), f"{field} must have {len(instructions)} items, but has {len(items)}")
    return dict(zip(instructions, items, strict=True))


class _Enclosing(NamedTuple):
    """What the nest of a staged row knows of the kernel's nest."""

    points: int
    indices: Sequence[Index]  # of its open loops
    stores: Stores  # those that follow later from a point of the row, and are worth prefetching


class _NestEmitter:
    """`indices` is always a list with the index of each open loop, the outermost first."""

    def __init__(
        self,
        e: Emitter,
        dims: Sequence[int],
        stores: Stores,
        nest: LoopNest,
        instructions: Sequence[Instruction],
        rows: Mapping[Instruction, LoopNest],
        transposer: TileTransposer,
        enclosing: _Enclosing | None = None,
    ) -> None:
        self.e, self.b, self.dims, self.stores, self.rows, self.transposer = e, e.b, dims, stores, rows, transposer
        self.loops, self.band = nest.loops, nest.band
        self.prefetch_bytes, self.enclosing = nest.prefetch_bytes, enclosing
        self.nontemporal = isinstance(nest, NestSchedule) and nest.nontemporal
        self.tile_depth = next((depth for depth, loop in enumerate(self.loops) if loop.kind == "tile"), None)
        self.task_starts: list[Value] = []
        self.hoisted: dict[int, list[Instruction]] = {}  # the reductions and staged rows, by the number of open loops
        if any(map(has_loops, instructions)):
            self._place_inner_loops()
        require(
            self.band is None or any(map(can_reduce_in_bands, instructions)), "a band needs a commutative reduction"
        )

    def _place_inner_loops(self) -> None:
        indices, variables = fresh_point([loop.extent for loop in self.loops])
        trace = self._trace(indices)
        require(self.tile_depth is None or not trace.outer, "a nest that holds a reduction cannot have a tile loop")
        for instr, point in trace.loops():
            if (needed := vars_of(point)).isdisjoint(trace.outer):
                depth = max((n + 1 for n, var in enumerate(variables) if var in needed), default=0)
                self.hoisted.setdefault(depth, []).append(instr)

    def emit(self) -> None:
        b, counts = self.b, [loop.tasks for loop in self.loops]
        for n, loop in enumerate(self.loops):
            number = b.op("udiv", b.task, math.prod(counts[n + 1 :]))
            number = b.op("urem", number, counts[n]) if math.prod(counts[:n]) > 1 else number
            self.task_starts.append(number * loop.task_size if counts[n] > 1 else b.index(0))
        self._descend([], 0)
        if self.nontemporal:
            streams.fence_nontemporal_stores(b)

    # Points

    def _point(self, indices: Sequence[Index]) -> Point:
        by_axis = sorted(zip(self.loops, indices, strict=True), key=lambda pair: pair[0].axis)
        return reshaped(tuple(index for _, index in by_axis), [loop.extent for loop, _ in by_axis], self.dims)

    def _roots(self, indices: Sequence[Index]) -> list[Node]:
        return [(store.instr, store.point) for store in self.stores(self._point(indices))]

    def _trace(self, indices: Sequence[Index]) -> Trace:
        return Trace(self._roots(indices), self.e.is_known)

    # Loops

    def _descend(self, indices: list[Index], tile_rows: int) -> None:
        depth = len(indices)
        if depth in self.hoisted:
            self._hoist(indices)
        if depth == len(self.loops):
            self._innermost(indices, tile_rows)
            return
        loop, is_innermost = self.loops[depth], depth == len(self.loops) - 1
        if is_innermost and self.band and (instr := self._column_reduction()):
            self._reduce_columns(indices, instr, self.band)
            return
        for first, step in self._iterations(depth):
            if loop.kind == "vector":
                self._descend([*indices, first + self.e.lanes(step)], tile_rows)
            elif loop.kind == "tile":
                self._descend([*indices, first], step)
            elif is_innermost and loop.step > 1 and self._can_interleave():
                self._store(*([*indices, first + n] for n in range(step)))
            else:
                for n in range(step):
                    self._descend([*indices, first + n], tile_rows)

    def _can_interleave(self) -> bool:
        """Not if each unrolled copy of the body needs a loop of its own, over a tile or over a staged row."""
        return self.tile_depth is None and self.rows.keys().isdisjoint(self.hoisted.get(len(self.loops), ()))

    def _iterations(self, depth: int) -> Iterator[tuple[Index, int]]:
        """Open the main loop and the remainder of each split in turn. Yields an iteration's first index and size."""
        loop = self.loops[depth]
        if loop.kind == "serial" and loop.step == loop.extent and not loop.splits:
            yield fixed(0), loop.step
            return
        for start, stop in itertools.pairwise([0, *loop.splits, loop.extent]):
            count, remainder = divmod(stop - start, loop.step)
            for first, iterations, step in ((start, count, loop.step), (stop - remainder, 1, remainder)):
                if iterations and step:
                    with self._task_loop(loop, self.task_starts[depth], first, iterations, step) as index:
                        yield index, step

    @contextmanager
    def _task_loop(self, loop: Loop, task_start: Value, first: int, iterations: int, step: int) -> Iterator[Index]:
        """A loop over those of the iterations that begin among this task's elements."""
        b = self.b
        if loop.task_size == step and iterations * step == loop.extent:
            yield self.e.variable(b.op("udiv", task_start, step), iterations) * step
            return

        if iterations == 1 and loop.tasks > 1 and loop is self.loops[0]:  # no other task computes its invariants
            with b.when(b.compare("ult", first - task_start, loop.task_size)):
                yield fixed(first)
            return

        def count_before(position: Value) -> Value:
            return b.op("smin", b.op("udiv", b.op("smax", position + (step - 1 - first), 0), step), iterations)

        is_whole = loop.tasks == 1
        bounds = (0, iterations) if is_whole else (count_before(task_start), count_before(task_start + loop.task_size))
        with b.loop(*bounds) as counter:
            yield self.e.variable(counter, iterations) * step + first

    # Reductions and staged rows

    def _hoist(self, indices: list[Index]) -> None:
        """Compute those that need no further loop."""
        e = self.e
        inner, _ = fresh_point([loop.extent for loop in self.loops[len(indices) :]])
        for instr, point in self._trace([*indices, *inner]).loops():
            if not all(map(e.is_bound, vars_of(point))):
                continue
            if instr not in self.rows:
                e.read(instr, point)
            elif e.lanes_at(point) == 1:  # where each lane has another row, it is computed where it is read
                self._stage(instr, point, indices)

    def _stage(self, instr: Instruction, row: Point, indices: list[Index]) -> None:
        type, dims, plain = instr.array.type, dims_of(instr)[len(row) :], unstaged(instr)
        if type is BF16 and math.prod(dims) <= _LONGEST_WIDENED_ROW:
            type = F32  # in which it is computed and used
        array = Array(self.b.scratch(math.prod(dims) * type.itemsize), type, dims)

        def stores(point: Point) -> list[ElementStore]:
            return [ElementStore(plain, row + point, array, point)]

        if instr in self.e.reduction_loops:
            self.e.reduction_loops[plain] = self.e.reduction_loops[instr]
        instructions = instructions_under([plain])
        outer = _Enclosing(instr.array.size, indices, partial(self._later_stores, instr, row))
        _NestEmitter(self.e, dims, stores, self.rows[instr], instructions, self.rows, self.transposer, outer).emit()
        self.e.remember_row(instr, row, array)

    def _later_stores(self, instr: Instruction, row: Point, point: Point) -> Sequence[ElementStore]:
        """A result with as many elements as a staged instruction is taken to be written in the same order."""
        if self.enclosing or self.nontemporal or instr.array.size != math.prod(self.dims):
            return []
        return self.stores(reshaped(row + point, dims_of(instr), self.dims))

    def _column_reduction(self) -> Instruction | None:
        """The reduction that `band` applies to, if the innermost loop holds just one and nothing else with a loop."""
        innermost = self.hoisted.get(len(self.loops), [])
        return innermost[0] if len(innermost) == 1 and can_reduce_in_bands(innermost[0]) else None

    def _reduce_columns(self, indices: list[Index], instr: Instruction, band: int) -> None:
        def column_loops() -> Iterator[Index]:
            return (first + self.e.lanes(step) for first, step in self._iterations(len(indices)))

        def point_at(column: Index) -> Point | None:
            points = (point for other, point in self._trace([*indices, column]).loops() if other is instr)
            return next((point for point in points if all(map(self.e.is_bound, vars_of(point)))), None)

        reduction = ColumnReduction(self.e, instr, self.loops[-1].extent, point_at)
        reduction.accumulate(band, column_loops)
        for column in column_loops():
            reduction.finish(column)
            self._store([*indices, column])

    # The body

    def _innermost(self, indices: list[Index], tile_rows: int) -> None:
        if (depth := self.tile_depth) is None:
            self._store(indices)
            return

        def in_row(row: Index) -> list[Index]:
            return [*indices[:depth], indices[depth] + row, *indices[depth + 1 :]]

        with self.transposer.row_loop(Var(tile_rows), lambda row: self._roots(in_row(row))) as row:
            self._store(in_row(row))

    def _store(self, *copies: list[Index]) -> None:
        """The body, at the indices of each unrolled copy. Loads come first, as a result may overwrite an operand."""
        e, done = self.e, []
        if self.prefetch_bytes:
            self._prefetch(copies[0])
        for indices in reversed(copies):
            done.append([(store, self._element(store)) for store in self.stores(self._point(indices))])
        for run in zip(*reversed(done), strict=True):
            first = run[0][0]
            if self.nontemporal and len(run) == 1:
                streams.store_nontemporal(e, *run[0])
            elif _are_adjacent([store for store, _ in run]):
                e.store_run(first.to, first.at, [element for _, element in run])
            else:
                for store, element in run:
                    e.store(store.to, store.at, element)

    def _element(self, store: ElementStore) -> Element:
        element = self.e.read(store.instr, store.point)
        is_widened = self.enclosing and store.to.type is not store.instr.array.type
        return (widen(self.b, BF16, element[0]),) if is_widened else element

    def _prefetch(self, indices: list[Index]) -> None:
        point, outer = self._point(indices), self.enclosing
        stores = outer.stores(point) if outer else () if self.nontemporal else self.stores(point)
        read = streams.read_streams(
            self.e, self._trace(indices).accesses, outer.points if outer else math.prod(self.dims)
        )
        open_loops = [*(outer.indices if outer else ()), *indices]
        streams.prefetch(self.e, [*map(streams.written_stream, stores), *read], open_loops, self.prefetch_bytes)


def _are_adjacent(stores: Sequence[ElementStore]) -> bool:
    offsets = (flattened(store.at, store.to.dims) - n for n, store in enumerate(stores))
    return len(stores) == 1 or len(set(offsets)) == 1
