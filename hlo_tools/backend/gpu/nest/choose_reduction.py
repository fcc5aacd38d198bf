"""The default schedule of a nest with reductions. It decides the order of each sum, so it depends on shapes alone."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.affine import Index, Var, vars_of
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.analysis.reducers import commutes
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopAxis
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.nest.chunks import segments
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest
from hlo_tools.backend.gpu.nest.reductions import ReductionSchedule
from hlo_tools.backend.gpu.nest.thread_groups import ThreadLayout
from hlo_tools.backend.gpu.nest.unrolling import SHORT_TERMS, code_size, loads_of, major, vector_size
from hlo_tools.backend.gpu.spaces import size_of
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div, power_above, power_below

_BUSY_THREADS = 2**16  # about as many as keep a large GPU busy, if each has several loads in flight
_BUSY_BLOCKS = 128  # about one for each core
_BLOCK_SIZE, _LARGEST_BLOCK = 128, 1024
_SECTOR = 32  # bytes: the smallest transfer from memory
_SERIAL_BELOW = SHORT_TERMS + 1
_MANY_RESULTS = 2**14  # so many keep the device busy with a thread for each
_UNROLL = 4
_MOST_UNROLL = 16
_ROW_REGISTERS = 32  # of a thread, for the elements of a row or for accumulators
_SHORT_AXIS = 8
_SMALL = 2**14  # terms in all; unrolling fewer would save no time
_MOST_CODE = 4096


class _InnerLoop(NamedTuple):
    """A reduction or a staged row."""

    instr: Instruction
    depth: int  # how many axes must have values before it can run
    trips: int
    is_staged: bool


def choose_reduction(nest: FusionNest) -> ReductionSchedule | None:
    """None where each thread does best to compute whole elements by itself."""
    space = nest.space
    loops = _inner_loops(space)
    # Only a group has memory for a staged row, so every axis that such a row depends on is an outer one.
    least = max((loop.depth for loop in loops if loop.is_staged), default=0)
    depths = {max(loop.depth, least) for loop in loops if loop.is_staged or loop.trips >= _SERIAL_BELOW}
    candidates = [_Rows(nest, loops, depth) for depth in sorted(depths)]
    best = min(candidates, key=_Rows.cost, default=None)
    return best.schedule if best else None


def _inner_loops(space: IterationSpace) -> list[_InnerLoop]:
    """Those that are not inside another."""
    found = []
    for instr, point in space.trace.loops():
        if (needed := vars_of(point)).isdisjoint(space.trace.outer):
            is_staged = staged_row_dims(instr) is not None
            trips = math.prod(dims_of(instr)[len(point) :] if is_staged else reduction_sizes(instr))
            found.append(_InnerLoop(instr, space.depth(needed), trips, is_staged))
    return found


class _Rows:
    """The schedule in which the first `depth` axes pick the row."""

    def __init__(self, nest: FusionNest, loops: list[_InnerLoop], depth: int) -> None:
        self.nest, self.trace, self.all_loops = nest, nest.space.trace, loops
        self.outer, self.inner = nest.space.axes[:depth], nest.space.axes[depth:]
        self.loops = [loop for loop in loops if loop.depth <= depth]
        self.length, self.terms = size_of(self.inner), max(loop.trips for loop in self.loops)
        self.is_staged = any(loop.is_staged for loop in loops)
        self.streams = major(nest.streams)
        self.unroll_terms = SHORT_TERMS if code_size(self.trace, SHORT_TERMS) <= _MOST_CODE else 0
        # How many copies of the body there may be. One that has a loop of its own gains nothing from them.
        is_flat = self.is_flat = not any(self._is_nested_loop(var) for var in self.trace.outer)
        is_large = size_of(self.outer) * max(self.terms, self.length) >= _SMALL
        self.copies = max(1, int(_MOST_CODE // code_size(self.trace, self.unroll_terms))) if is_flat and is_large else 1
        self.tile = self._shared_tile()
        spread = [axis for axis, side in zip(self.outer, self.tile, strict=True) if side == 1]
        windows = [loop.instr for loop in self.loops if isinstance(loop.instr.op, ops.Convolution | ops.ReduceWindow)]
        if self.length > 1 or self.is_staged or not spread:
            self.schedule = self._row_schedule()
        elif windows and size_of(self.outer) >= _MANY_RESULTS:
            self.schedule = self._window_schedule(spread[-1], windows[0])
        else:
            self.schedule = self._column_schedule(spread[-1]) if self._runs_across(spread[-1]) else self._row_schedule()

    def cost(self) -> float:
        """The iterations of one thread, times the number of waves in which the device runs all threads."""
        threads = self.schedule.threads_per_row
        segment, groups = segments(self.length, threads, self.schedule.groups_per_row)
        per_row = sum(loop.trips for loop in self.loops)
        per_element = 1 + sum(loop.trips for loop in self.all_loops if loop not in self.loops)
        waves = max(1, size_of(self.outer) * groups * threads / _BUSY_THREADS)
        return (per_row + segment * per_element) / threads * waves

    # What the accesses allow

    def _is_nested_loop(self, var: Var) -> bool:
        """Whether one thread runs this inner loop by itself, for each term or element that it takes."""
        around = self.trace.outer[var]
        is_inside = not around.isdisjoint(self.trace.outer) or self.nest.space.depth(around) > len(self.outer)
        return is_inside and self.trace.trips[var] > self.unroll_terms

    def _shared_tile(self) -> list[int]:
        """All of a short axis whose rows read the same terms, as the few rows of a thin matrix product do."""
        tile = [1] * len(self.outer)
        terms = [x for x in major(loads_of(self.trace)) if not x.offset.vars.isdisjoint(self.trace.outer)]
        for n, axis in enumerate(self.outer if self.length == 1 and not self.is_staged else ()):
            fits = math.prod(tile) * axis.size <= min(_SHORT_AXIS, self.copies)
            if fits and any(axis.step not in x.offset.vars for x in terms) and size_of(self.outer) > _BUSY_BLOCKS:
                tile[n] = axis.size
        return tile

    def _runs_across(self, axis: LoopAxis) -> bool:
        """Whether more reads have unit stride from one result to the next than from one term to the next."""
        balance = 0
        for offset, _, size in loads_of(self.trace):
            if inner := offset.vars & self.trace.outer.keys():
                across = offset.stride(axis.step) in (1, -1)
                balance += size * (across or -any(offset.stride(var) in (1, -1) for var in inner))
        return balance >= 0

    def _vector_along_rows(self) -> int:
        shared = [var for var in self.trace.outer if self.trace.trips[var] >= _SERIAL_BELOW]
        along = [*shared, *(var for axis in self.inner for var in axis.variables)]

        def step(offset: Index) -> Var | None:
            return min((x for x in along if x in offset.vars), key=lambda x: abs(offset.stride(x) or 0), default=None)

        return math.gcd(vector_size(self.streams, along, step), self.terms)

    # Schedules

    def _widened_tile(self, axis: LoopAxis) -> tuple[list[int], int]:
        """The tile with a chunk of adjacent results along this axis, and the size of the chunk."""
        tile, most = list(self.tile), power_below(min(self.copies, _ROW_REGISTERS) // math.prod(self.tile))
        vector = math.gcd(most, axis.size, vector_size(self.streams, axis.variables, lambda _: axis.step))
        tile[self.outer.index(axis)] = vector
        return tile, vector

    def _window_schedule(self, axis: LoopAxis, window: Instruction) -> ReductionSchedule:
        """A thread takes a line of the window in each iteration, whose taps its adjacent results may share."""
        tile, _ = self._widened_tile(axis)
        line = next((size for size in reversed(reduction_sizes(window)) if size > 1), 1)
        most = max(1, min(_MOST_UNROLL, self.copies // math.prod(tile)))
        return self._with(
            _BLOCK_SIZE, 1, "column", 1, 1, line if line <= most else min(most, _UNROLL), tile, stage_rows=True
        )

    def _column_schedule(self, axis: LoopAxis) -> ReductionSchedule:
        """A thread takes a chunk of adjacent columns. A block spans at least a sector of them."""
        (tile, vector), rows = self._widened_tile(axis), math.prod(self.tile)
        groups, itemsize = size_of(self.outer) // (rows * vector), min(x.itemsize for x in self.streams)
        least = min(ceil_div(_SECTOR, vector * itemsize), power_above(groups))
        per_block = max(least, min(WARP, power_below(groups // _BUSY_BLOCKS)))
        largest = _LARGEST_BLOCK if rows * vector * self._registers_per_element <= 8 else _LARGEST_BLOCK // 4
        threads = power_below(min(self.terms // _UNROLL, 2 * _BUSY_THREADS // groups, largest // per_block))
        block_size = max(WARP, threads * per_block, min(_BLOCK_SIZE, threads * power_below(groups // _BUSY_BLOCKS)))
        unroll = min(max(_UNROLL, _MOST_UNROLL // vector // rows), power_below(self.copies // (rows * vector)))
        return self._with(block_size, threads, "column", 1, 1, unroll, tile, stage_rows=True)

    def _row_schedule(self) -> ReductionSchedule:
        rows = math.prod(self.tile)
        vector = min(self._vector_along_rows(), power_below(self.copies // rows))
        tiles, chunks = size_of(self.outer) // rows, ceil_div(max(self.terms, min(self.length, 2 * WARP)), vector)
        most = max(1, min(self.copies, _ROW_REGISTERS // self._registers_per_element) // (rows * vector))
        most = min(most, _MOST_UNROLL)
        threads = self._row_threads(
            tiles,
            chunks,
            max(_UNROLL, min(most, _MOST_UNROLL // 2 // vector))
            if self.copies == 1
            else min(most, max(_UNROLL, _MOST_UNROLL // 2 // vector)),
        )
        fits = ceil_div(chunks, threads) <= most
        unroll = ceil_div(chunks, threads) if fits else min(most, max(_UNROLL, _MOST_UNROLL // 2 // vector))
        # A few long rows would leave most of the device idle. No segment is shorter than the reductions it repeats.
        trips = sum(loop.trips for loop in self.loops)
        wanted = max(1, min(_BUSY_THREADS // (tiles * threads), self.length // max(trips, threads)))
        _, groups = segments(self.length, threads, wanted)
        block_size = max(WARP, threads, min(_BLOCK_SIZE, threads * power_above(tiles * groups)))
        in_registers = fits and self.is_flat and self.copies > 1 and self._has_one_length
        return self._with(block_size, threads, "row", groups, vector, unroll, self.tile, stage_rows=not in_registers)

    def _row_threads(self, rows: int, chunks: int, per_thread: int) -> int:
        """Enough to have `per_thread` chunks each, and to keep the device busy. Up to a warp they need no barrier."""
        is_revisited = self.length > 1 or len(self.loops) > 1
        wanted = power_above(ceil_div(chunks, per_thread))
        if not is_revisited or self.copies == 1:  # nothing is kept in registers, so a loop does as well
            wanted = min(wanted, max(_BLOCK_SIZE, power_below(2 * _BUSY_THREADS // rows)))
        busy = min(power_below(chunks), max(WARP, _BUSY_THREADS // power_above(rows)))
        is_light = self._registers_per_element == 1 and math.prod(self.tile) == 1 and self.copies >= _ROW_REGISTERS
        if not all(loop.is_staged or commutes(loop.instr) for loop in self.loops):
            busy = min(busy, power_below(chunks // per_thread))  # each shuffle costs a call of the reducer
        return min(max(wanted, busy), _LARGEST_BLOCK if is_light else _LARGEST_BLOCK // 4)

    @property
    def _registers_per_element(self) -> int:
        loads = loads_of(self.trace)
        large = set(major(loads))
        arrays = {access.instr: x.itemsize for access, x in zip(self.trace.accesses, loads, strict=True) if x in large}
        return max(1, sum(ceil_div(itemsize, 4) for itemsize in arrays.values()))

    @property
    def _has_one_length(self) -> bool:
        """Whether all passes share out the row alike, so that a thread reads the staged elements that it computed."""
        lengths = {self.length, *(loop.trips for loop in self.loops)} - {1}
        return len(lengths) == 1

    def _with(
        self,
        block_size: int,
        threads: int,
        layout: ThreadLayout,
        groups: int,
        vector: int,
        unroll: int,
        tile: list[int],
        *,
        stage_rows: bool,
    ) -> ReductionSchedule:
        row_tile = tuple(tile) if math.prod(tile) > 1 else ()
        unrolling = vector, unroll, self.unroll_terms
        return ReductionSchedule(
            len(self.outer), block_size, threads, layout, groups, _SERIAL_BELOW, *unrolling, row_tile, stage_rows
        )
