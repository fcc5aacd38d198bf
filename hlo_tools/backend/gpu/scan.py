"""Scans (prefix sums), in linear time.

The array is seen as [outer, length, inner], and a column is one sequence to scan. A group of warps runs down a few
adjacent columns. In each iteration, every thread scans a run of consecutive positions by itself. The runs' totals are
scanned across a warp by shuffles (Kogge-Stone), and across the warps through shared memory.

Where there are too few columns to fill the device, each is split, for a reduce-then-scan: one launch finds each split's
total, the totals are scanned in the same way, and a last launch starts each split from its carry.

Nothing here needs an identity, and operands keep their order, so any associative reducer will do.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from hlo_tools.analysis.affine import ZERO, Index, Point, fixed, reshaped, unflattened
from hlo_tools.backend.emit.elements import Element, number_element, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.scans import ScanArithmetic
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import BOOL, Value
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above, power_below

_BLOCK_SIZE = 128
_ENOUGH_WARPS = 4096  # not the device's figure, so that sums are the same on all devices
_MIN_ITERATIONS = 8  # of a column that is split; fewer take less time than two more launches
_MIN_SPLITS = 8  # fewer do not repay reading the operand twice
_RUN_LENGTH, _MAX_RUN_LENGTH = 8, 32
_FEW_INSTRUCTIONS = 40  # of a fusion whose code may be repeated for a whole run
_MAX_WARPS = 8
_MAX_LEVELS = 8

# Their points count positions in the order of the scan.
_Source = Callable[[Emitter, Point], Element]
_Sink = Callable[[Emitter, Point, Element], None]


@dataclass(frozen=True)
class ScanSchedule(Schedule):
    """`columns_per_warp`, `run_length` and `warps_per_column` are powers of two."""

    kind = "scan"

    block_size: int
    columns_per_warp: int
    splits: tuple[int, ...]  # of a column, then of the column of their totals, and so on; empty for a single launch
    padding_splits: tuple[int, ...]  # the same for the scan of the padding, where that is needed
    run_length: int = 1  # the consecutive positions that a thread takes in each iteration
    warps_per_column: int = 1  # the size of a group. If it is more than one, a group is a block


class _Carry(NamedTuple):
    """The combination of some terms. There may be none, and then its value means nothing."""

    value: Element
    exists: Value


def _split(iterations: int, wanted: int) -> tuple[int, int]:
    """The iterations in each split of a column, and the number of splits, so that none is empty."""
    each = ceil_div(iterations, wanted)
    return each, ceil_div(iterations, each)


# Choosing


def choose_scan(body: Computation, hero: Instruction, device: GpuModel) -> ScanSchedule:
    if hero.array.size == 0:
        return ScanSchedule(_BLOCK_SIZE, 1, (), ())
    scan = ScanArithmetic(body, hero)
    columns = min(WARP, power_above(scan.inner))
    lanes, groups = WARP // columns, scan.outer * ceil_div(scan.inner, columns)
    run_length = min(_RUN_LENGTH if len(body) <= _FEW_INSTRUCTIONS else 2, power_above(ceil_div(scan.length, lanes)))
    # More warps shorten a column's chain of iterations, but cost two barriers in each.
    warps = min(
        _MAX_WARPS, power_below(max(1, _ENOUGH_WARPS // groups)), power_above(ceil_div(scan.length, lanes * run_length))
    )
    splits = _choose_splits(scan.length, warps * lanes * run_length, groups * warps)
    padding_splits = () if scan.scan.monoid else _choose_splits(scan.length, warps * WARP * run_length, warps)
    block_size = warps * WARP if warps > 1 else _BLOCK_SIZE
    return ScanSchedule(block_size, columns, splits, padding_splits, run_length, warps)


def _choose_splits(length: int, positions: int, warps: int) -> tuple[int, ...]:
    """A group takes `positions` in each iteration. Without splits there would be `warps` warps."""
    iterations = ceil_div(length, positions)
    _, splits = _split(iterations, max(1, min(2 * _ENOUGH_WARPS // warps, iterations)))
    if splits < _MIN_SPLITS or iterations < _MIN_ITERATIONS:
        return ()
    return (splits, *_choose_splits(splits - 1, positions, warps))


# Applying


def emit_scan(kernel: GridKernel, body: Computation, hero: Instruction, schedule: ScanSchedule) -> None:
    if hero.array.size == 0:
        return
    scan = ScanArithmetic(body, hero)
    dims = (scan.outer, scan.length, scan.inner)
    require_power_of_two("columns_per_warp", schedule.columns_per_warp, WARP)
    require_power_of_two("run_length", schedule.run_length, _MAX_RUN_LENGTH)
    require_power_of_two("warps_per_column", warps := schedule.warps_per_column, WARP)
    require(warps == 1 or warps * WARP == schedule.block_size, "warps_per_column must be 1, or those of a block")
    require(not (scan.scan.monoid and schedule.padding_splits), "padding_splits must be empty: no padding is scanned")

    def in_array(point: Point) -> Point:
        outer, done, column = point
        position = scan.length - 1 - done if scan.scan.is_reverse else done
        return reshaped((outer, position, column), dims, hero.array.dims)

    def term(e: Emitter, point: Point) -> Element:
        return scan.widened(e, e.read(hero.operands[0], in_array(point)))

    def initial(e: Emitter, point: Point = ()) -> Element:
        return scan.widened(e, e.read(hero.operands[1], ()))

    # A window's padding holds the initial value. Unless that is known to change nothing, it is scanned first.
    padding = None if scan.scan.monoid else _WorkspaceArray(kernel, scan, (1, scan.length, 1))
    if padding:
        one_column = replace(schedule, columns_per_warp=1, splits=schedule.padding_splits)
        _ScanLevel(kernel, scan, padding.dims, one_column, initial).launch(padding.write)

    def store(e: Emitter, point: Point, prefix: Element) -> None:
        if padding:
            last_padding = scan.length - 2 - point[1]
            padded = scan.extended(e, padding.read(e, (ZERO, last_padding, ZERO)), prefix)
            window = select_element(e.b, e.holds([last_padding]), padded, prefix)
            (result,) = e.call(hero.op.to_apply, [initial(e), window])
        else:
            result = scan.narrowed(e, scan.extended(e, initial(e), prefix))
        e.store(e.results(body)[0], in_array(point), result)

    _ScanLevel(kernel, scan, dims, schedule, term).launch(store)


class _WorkspaceArray:
    """Partial results that one launch leaves for another."""

    def __init__(self, kernel: GridKernel, scan: ScanArithmetic, dims: tuple[int, ...]) -> None:
        self.type, self.dims = scan.type, dims
        self.offset = kernel.reserve_workspace(math.prod(dims) * scan.type.itemsize)

    def read(self, e: Emitter, point: Point) -> Element:
        return e.load(Array(e.b.workspace(self.offset), self.type, self.dims), point)

    def write(self, e: Emitter, point: Point, element: Element) -> None:
        e.store(Array(e.b.workspace(self.offset), self.type, self.dims), point, element)


class _ScanLevel:
    """The scan of one array: the operand, or the totals of the splits of the level before."""

    def __init__(
        self,
        kernel: GridKernel,
        arithmetic: ScanArithmetic,
        dims: Sequence[int],
        schedule: ScanSchedule,
        source: _Source,
    ) -> None:
        self.kernel, self.arithmetic, self.schedule, self.source = kernel, arithmetic, schedule, source
        self.outer, self.length, self.inner = dims
        self.columns, self.warps, self.run_length = (
            schedule.columns_per_warp,
            schedule.warps_per_column,
            schedule.run_length,
        )
        self.piece = math.gcd(self.run_length, self.length)
        positions = self.warps * WARP // self.columns * self.run_length  # of one iteration
        self.iterations, self.splits = ceil_div(self.length, positions), 1
        if schedule.splits:
            require_range("the number of levels of splits", len(schedule.splits), 1, _MAX_LEVELS)
            require_range(f"the splits of a column of {self.length}", schedule.splits[0], 2, self.iterations)
            self.iterations, self.splits = _split(self.iterations, schedule.splits[0])

    def launch(self, sink: _Sink) -> None:
        carries = None
        if self.splits > 1:
            dims = (self.outer, self.splits - 1, self.inner)  # nothing follows the last split
            totals, carries = (_WorkspaceArray(self.kernel, self.arithmetic, dims) for _ in range(2))
            _GroupScan(self, self.splits - 1).launch_reduce(totals)
            rest = replace(self.schedule, splits=self.schedule.splits[1:])
            _ScanLevel(self.kernel, self.arithmetic, dims, rest, totals.read).launch(carries.write)
        _GroupScan(self, self.splits).launch_scan(carries, sink)


class _GroupScan:
    """A launch in which each group of warps runs down one split of its columns.

    Every thread runs every iteration, because of the shuffles and barriers. A thread past the end of the array stores
    nothing, and its values reach only other such threads.
    """

    def __init__(self, level: _ScanLevel, splits: int) -> None:
        self.b = b = GridBuilder(level.kernel, level.schedule.block_size)
        self.e = e = Emitter(b)
        self.level, self.extended = level, partial(level.arithmetic.extended, e)
        dims, size = (level.outer, splits, ceil_div(level.inner, level.columns)), level.warps * WARP
        groups, group = math.prod(dims), b.op("udiv", b.global_thread, size)
        self.blocks = ceil_div(groups * size, b.threads)
        self.outer, self.split, strip = unflattened(e.variable(b.op("smin", group, groups - 1), groups), dims)
        self.lanes = WARP // level.columns  # of one column in a warp
        rank = e.variable(b.thread & size - 1, size)
        self.warp, self.lane_position, self.lane_column = unflattened(rank, (level.warps, self.lanes, level.columns))
        self.column = strip * level.columns + self.lane_column
        self.has_column = b.compare("slt", group, groups) & e.holds([level.inner - 1 - self.column])

    def launch_reduce(self, totals: _WorkspaceArray) -> None:
        total = self._run(None, None)
        with self.b.when(self.has_column & self.e.holds([0 - self.lane_position, 0 - self.warp])):
            totals.write(self.e, (self.outer, self.split, self.column), total)
        self.b.launch(self.blocks)

    def launch_scan(self, carries: _WorkspaceArray | None, sink: _Sink) -> None:
        self._run(carries, sink)
        self.b.launch(self.blocks)

    def _run(self, carries: _WorkspaceArray | None, sink: _Sink | None) -> Element:
        e, b, level = self.e, self.b, self.level

        def step(number: Value, carry: Sequence[Value]) -> Element:
            in_split = e.variable(number, level.iterations)
            overall = self.split * level.iterations + in_split
            run = (overall * level.warps + self.warp) * self.lanes + self.lane_position
            prefixes = list(itertools.accumulate(self._terms(run), self.extended))
            earlier = _Carry(tuple(carry), e.holds([(overall if carries else in_split) - 1]))
            earlier, total = self._across_threads(earlier, prefixes[-1])
            if sink:
                self._store(sink, run, [self._after(earlier, prefix) for prefix in prefixes])
            return total

        unused = number_element(b, level.arithmetic.type, 1)
        first = carries.read(e, (self.outer, self.split - 1, self.column)) if carries else unused
        return tuple(b.for_loop(0, level.iterations, 1, first, step))

    def _pieces(self, run: Index) -> list[Index]:
        """A run is cut into pieces that lie wholly inside or outside the array. The accesses of each become vectors."""
        count = self.level.run_length // self.level.piece
        return [run * count + n for n in range(count)]

    def _terms(self, run: Index) -> list[Element]:
        e, level, column = self.e, self.level, self.e.capped(self.column, self.level.inner)
        starts = [e.capped(piece, level.length // level.piece) * level.piece for piece in self._pieces(run)]
        return [level.source(e, (self.outer, start + n, column)) for start in starts for n in range(level.piece)]

    def _store(self, sink: _Sink, run: Index, prefixes: list[Element]) -> None:
        level = self.level
        for number, piece in enumerate(self._pieces(run)):
            with self.b.when(self.has_column & self.e.holds([level.length // level.piece - 1 - piece])):
                for n in range(level.piece):
                    sink(self.e, (self.outer, piece * level.piece + n, self.column), prefixes[number * level.piece + n])

    def _after(self, carry: _Carry, terms: Element) -> Element:
        return select_element(self.b, carry.exists, self.extended(carry.value, terms), terms)

    def _followed_by(self, carry: _Carry, terms: Element, condition: Value) -> _Carry:
        """With the terms if the condition holds, and otherwise as it is."""
        return _Carry(
            select_element(self.b, condition, self._after(carry, terms), carry.value), carry.exists | condition
        )

    def _across_threads(self, carry: _Carry, own: Element) -> tuple[_Carry, Element]:
        """All that precedes this thread's run, and the carry for the next iteration. `own` is the run's total."""
        e, b, columns = self.e, self.b, self.level.columns
        in_warp, earlier = self._kogge_stone(own), carry
        for warp, total in enumerate(self._warp_totals(in_warp)):
            carry = _Carry(self._after(carry, total), b.constant(BOOL, True))
            if warp < self.level.warps - 1:
                precedes = e.holds([self.warp - warp - 1])
                earlier = _Carry(select_element(b, precedes, carry.value, earlier.value), earlier.exists | precedes)
        if self.lanes > 1:
            earlier = self._followed_by(
                earlier, self._shuffled(in_warp, b.lane - columns), e.holds([self.lane_position - 1])
            )
        return earlier, carry.value

    def _warp_totals(self, in_warp: Element) -> list[Element]:
        """Of this thread's column. The last lane of the column in each warp has that warp's."""
        e, b, level, type = self.e, self.b, self.level, self.level.arithmetic.type
        if level.warps == 1:
            last = e.value(self.lane_column + WARP - level.columns)
            return [self._shuffled(in_warp, last) if self.lanes > 1 else in_warp]
        totals = Array(b.shared(level.columns * level.warps * type.itemsize), type, (level.warps, level.columns))
        with b.when(e.holds([self.lane_position - self.lanes + 1])):
            e.store(totals, (self.warp, self.lane_column), in_warp)
        b.barrier()
        found = [e.load(totals, (fixed(warp), self.lane_column)) for warp in range(level.warps)]
        b.barrier()
        return found

    def _kogge_stone(self, terms: Element) -> Element:
        """An inclusive scan across the lanes of a column. Each round doubles the positions that a lane has combined."""
        b = self.b
        for power in range((min(self.lanes, ceil_div(self.level.length, self.level.run_length)) - 1).bit_length()):
            source = b.lane - (self.level.columns << power)
            extended = self.extended(self._shuffled(terms, source), terms)
            terms = select_element(b, b.compare("sge", source, 0), extended, terms)
        return terms

    def _shuffled(self, element: Element, lane: Value) -> Element:
        return tuple(self.b.warp_shuffle(part, lane) for part in element)
