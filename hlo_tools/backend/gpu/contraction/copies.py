"""Copying the tiles of a GEMM's operand into shared memory. The whole block takes part, each thread with a few runs.

`cp.async` is much the quickest method. It needs capability 8.0, and an array that is seen only through views and
padding with zeros, in aligned runs of 4 to 16 bytes. So `passes/fuse` stores some computed operands beforehand, and
pads rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Index, Point, Var, unflattened
from hlo_tools.analysis.contractions import GemmOperand, Loops, substituted, trip_count
from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.gpu.contraction.layouts import BANK_GROUPS, TileLayout
from hlo_tools.backend.gpu.contraction.operands import ACCESS_BYTES, loop_values, plain_read
from hlo_tools.backend.gpu.contraction.schedule import TileCopy
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import Value


class SharedTile(NamedTuple):
    """One stage of an operand."""

    array: Array
    layout: TileLayout

    def address(self, e: Emitter, free: Index, k: Index) -> Value:
        return e.address(self.array, self.layout.offset(e, free, k))[0]


class Panel(NamedTuple):
    """The part of an operand that one block multiplies."""

    operand: GemmOperand
    k: Loops
    batch: dict[Var, Index]
    first_free: Index
    first_k: Index  # before 0 a tile has zeros. Past the end of M or N it may have anything, as no such sum is stored.


class _Run(NamedTuple):
    """Adjacent elements of a tile, by the indices of the first."""

    free: Index
    k: Index


class TileCopier:
    def __init__(self, b: GridBuilder, e: Emitter, thread: Index, panel: Panel, layout: TileLayout, copy: TileCopy):
        self.b, self.e, self.thread, self.panel, self.layout, self.copy = b, e, thread, panel, layout, copy
        self.runs = layout.rows * layout.columns // copy.width

    def start(self, tile: SharedTile, step: Index, is_needed: Value) -> Callable[[], None]:
        """Begin to fill `tile` for that step along K. What it returns does the rest, and may be called much later.

        If the tile is not needed, it may be filled or not.
        """
        if self.copy.method == "loop":
            return lambda: self._fill_in_loop(tile, step, is_needed)
        runs = [self._run(self.thread + first) for first in range(0, self.runs, self.b.threads)]
        if self.copy.method == "async":
            copies = [self._async_copy(tile, step, run) for run in runs]  # out here, their addresses can be hoisted
            with self._if_taking_part(is_needed):
                for copy in copies:
                    self.b.perform(copy)
            return lambda: None
        points = [self._points(step, run) for run in runs]
        self._prefetch([point for some in points for point in some])

        def finish() -> None:
            with self._if_taking_part(self.e.holds([])):
                for run, some in zip(runs, points, strict=True):
                    self._store(tile, step, run, some)

        return finish

    @contextmanager
    def _if_taking_part(self, condition: Value) -> Iterator[None]:
        """A small tile has no run for some of the threads."""
        if self.runs < self.b.threads:
            condition &= self.b.compare("slt", self.b.thread, self.runs)
        if condition.constant == 1:
            yield
        else:
            with self.b.when(condition):
                yield

    def _run(self, number: Index) -> _Run:
        layout, width = self.layout, self.copy.width
        per_row = layout.columns // width
        row, column = unflattened(number % self.runs, (layout.rows, per_row))
        is_short = width * layout.itemsize == ACCESS_BYTES and per_row < BANK_GROUPS <= layout.rows
        if is_short and layout.pitch > layout.columns:
            # Adjacent padded rows overlap in their banks, but those that are `per_row` apart do not.
            group, late, early = unflattened(row, (layout.rows // BANK_GROUPS, per_row, BANK_GROUPS // per_row))
            row = group * BANK_GROUPS + early * per_row + late
        return _Run(row, column * width) if layout.along_k else _Run(column * width, row)

    def _place(self, step: Index, run: _Run) -> _Run:
        """In the whole operand."""
        depth = self.layout.columns if self.layout.along_k else self.layout.rows
        return _Run(self.panel.first_free + run.free, self.panel.first_k + step * depth + run.k)

    def _point(self, free: Index, k: Index) -> Point:
        operand, panel = self.panel.operand, self.panel
        return substituted(operand.point, panel.batch | loop_values(operand.free, free) | loop_values(panel.k, k))

    def _async_copy(self, tile: SharedTile, step: Index, run: _Run) -> nodes.AsyncCopy:
        e, operand, (free, k) = self.e, self.panel.operand, self._place(step, run)
        read = plain_read(operand.instr, self._points(step, run)[0])
        nbytes, to = self.copy.width * self.layout.itemsize, tile.address(e, *run)
        if read is None:  # the run is known to lie in the padding
            return nodes.AsyncCopy(to, self.b.operand(0), self.b.constant(nodes.BOOL, 0), nbytes)
        guards = [x for x in (trip_count(operand.free) - 1 - free, k, *read.guards) if x.low < 0]
        return nodes.AsyncCopy(to, e.address(e.operand(read.parameter), read.offset)[0], e.holds(guards), nbytes)

    def _points(self, step: Index, run: _Run) -> list[Point]:
        """Those of a run's elements. A run beyond an edge is replaced by the nearest one within."""
        (free, k), loops, width = self._place(step, run), self.panel.operand.free, self.copy.width
        if self.layout.along_k:
            free, k = self._clamped(free, loops, 1), self._clamped(k, self.panel.k, width)
            return [self._point(free, k + lane) for lane in range(width)]
        free, k = self._clamped(free, loops, width), self._clamped(k, self.panel.k, 1)
        return [self._point(free + lane, k) for lane in range(width)]

    def _clamped(self, first: Index, loops: Loops, width: int) -> Index:
        e, run, runs = self.e, first // width, trip_count(loops) // width
        return (e.capped(run, runs) if run.low >= 0 else e.variable(self.b.op("smax", e.value(run), 0), runs)) * width

    def _prefetch(self, points: list[Point]) -> None:
        """Emit only the loads, which the emitter remembers. A warp stalls at the first use of what it has loaded."""
        trace = Trace([(self.panel.operand.instr, point) for point in points], lambda instr, point: False)
        if not trace.loops():
            for access in trace.accesses:
                self.e.read(access.instr, access.point)

    def _store(self, tile: SharedTile, step: Index, run: _Run, points: list[Point]) -> None:
        b, e, type = self.b, self.e, tile.array.type
        vector = b.constant(stored_type(type).vector(len(points)), 0)
        for lane, point in enumerate(points):
            vector = b.insert(vector, lane, e.read(self.panel.operand.instr, point)[0])
        if (k := self._place(step, run).k).low < 0:
            vector = b.select(e.holds([k]), vector, 0)
        b.store_aligned(tile.address(e, *run), vector)

    def _fill_in_loop(self, tile: SharedTile, step: Index, is_needed: Value) -> None:
        with self._if_taking_part(is_needed), self.e.loop(max(1, self.runs // self.b.threads)) as number:
            run = self._run(number * self.b.threads + self.thread)
            self._store(tile, step, run, self._points(step, run))
