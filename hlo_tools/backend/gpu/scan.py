"""Scans (prefix sums), in linear time.

The array is seen as [outer, length, inner], and a column is one sequence to scan. A warp runs down a few adjacent
columns. With fewer columns than lanes, it takes several positions in each iteration, and does a Kogge-Stone scan of
them by shuffles. Where there are too few columns to fill the device, each is split, for a reduce-then-scan: one launch
finds each split's total, the totals are scanned in the same way, and a last launch starts each split from its carry.

Nothing here needs an identity, and operands keep their order, so any associative reducer will do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hlo_tools.analysis.affine import ZERO, Point, reshaped, unflattened
from hlo_tools.backend.emit.elements import Element, number_element, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.scans import ScanArithmetic
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above

_BLOCK_SIZE = 128
_ENOUGH_WARPS = 4096  # not the device's figure, so that sums are the same on all devices
_MIN_ITERATIONS = 32  # of a split
_MAX_LEVELS = 8

# Their points count positions in the order of the scan.
_Source = Callable[[Emitter, Point], Element]
_Sink = Callable[[Emitter, Point, Element], None]


@dataclass(frozen=True)
class ScanSchedule(Schedule):
    kind = "scan"

    block_size: int
    columns_per_warp: int
    splits: tuple[int, ...]  # of a column, then of the column of their totals, and so on; empty for a single launch
    padding_splits: tuple[int, ...]  # the same for the scan of the padding, where that is needed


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
    splits = _choose_splits(scan.length, WARP // columns, scan.outer * ceil_div(scan.inner, columns))
    return ScanSchedule(_BLOCK_SIZE, columns, splits, () if scan.scan.monoid else _choose_splits(scan.length, WARP, 1))


def _choose_splits(length: int, positions: int, warps: int) -> tuple[int, ...]:
    """A warp takes `positions` in each iteration. Without splits there would be `warps` warps."""
    iterations = ceil_div(length, positions)
    _, splits = _split(iterations, max(1, min(_ENOUGH_WARPS // warps, iterations // _MIN_ITERATIONS)))
    return () if splits == 1 else (splits, *_choose_splits(splits - 1, positions, warps))


# Applying


def emit_scan(kernel: GridKernel, body: Computation, hero: Instruction, schedule: ScanSchedule) -> None:
    if hero.array.size == 0:
        return
    scan = ScanArithmetic(body, hero)
    dims = (scan.outer, scan.length, scan.inner)
    require_power_of_two("columns_per_warp", schedule.columns_per_warp, WARP)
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
        one_column = ScanSchedule(schedule.block_size, 1, schedule.padding_splits, ())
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
        self.columns, self.positions = schedule.columns_per_warp, WARP // schedule.columns_per_warp
        self.iterations, self.splits = ceil_div(self.length, self.positions), 1
        if schedule.splits:
            require_range("the number of levels of splits", len(schedule.splits), 1, _MAX_LEVELS)
            require_range(f"the splits of a column of {self.length}", schedule.splits[0], 2, self.iterations)
            self.iterations, self.splits = _split(self.iterations, schedule.splits[0])

    def launch(self, sink: _Sink) -> None:
        carries = None
        if self.splits > 1:
            dims = (self.outer, self.splits - 1, self.inner)  # nothing follows the last split
            totals, carries = (_WorkspaceArray(self.kernel, self.arithmetic, dims) for _ in range(2))
            _WarpScan(self, self.splits - 1).launch_reduce(totals)
            rest = replace(self.schedule, splits=self.schedule.splits[1:])
            _ScanLevel(self.kernel, self.arithmetic, dims, rest, totals.read).launch(carries.write)
        _WarpScan(self, self.splits).launch_scan(carries, sink)


class _WarpScan:
    """A launch in which each warp runs down one split of its columns.

    Every lane runs every iteration, because of the shuffles. A lane past the end of the array stores nothing, and its
    values reach only other such lanes.
    """

    def __init__(self, level: _ScanLevel, splits: int) -> None:
        self.b = b = GridBuilder(level.kernel, level.schedule.block_size)
        self.e = e = Emitter(b)
        self.level, self.extended = level, partial(level.arithmetic.extended, e)
        dims = (level.outer, splits, ceil_div(level.inner, level.columns))
        warps, warp = math.prod(dims), b.op("udiv", b.global_thread, WARP)
        self.blocks = ceil_div(warps * WARP, b.threads)
        self.outer, self.split, strip = unflattened(e.variable(b.op("smin", warp, warps - 1), warps), dims)
        self.lane_position, self.lane_column = unflattened(e.variable(b.lane, WARP), (level.positions, level.columns))
        self.column = strip * level.columns + self.lane_column
        self.has_column = b.compare("slt", warp, warps) & e.holds([level.inner - 1 - self.column])

    def launch_reduce(self, totals: _WorkspaceArray) -> None:
        total = self._run(None, None)
        with self.b.when(self.has_column & self.e.holds([0 - self.lane_position])):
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
            position = overall * level.positions + self.lane_position
            point = (self.outer, position, self.column)
            inside = tuple(map(e.capped, point, (level.outer, level.length, level.inner)))
            terms = self._kogge_stone(level.source(e, inside))
            has_carry = e.holds([(overall if carries else in_split) - 1])
            prefix = select_element(b, has_carry, self.extended(tuple(carry), terms), terms)
            if sink:
                with b.when(self.has_column & e.holds([level.length - 1 - position])):
                    sink(e, point, prefix)
            if level.positions == 1:
                return prefix
            return self._shuffled(prefix, e.value(self.lane_column + WARP - level.columns))

        unused = number_element(b, level.arithmetic.type, 1)
        first = carries.read(e, (self.outer, self.split - 1, self.column)) if carries else unused
        return tuple(b.for_loop(0, level.iterations, 1, first, step))

    def _kogge_stone(self, terms: Element) -> Element:
        """An inclusive scan across the lanes of a column. Each round doubles the positions that a lane has combined."""
        b = self.b
        for power in range((min(self.level.positions, self.level.length) - 1).bit_length()):
            source = b.lane - (self.level.columns << power)
            extended = self.extended(self._shuffled(terms, source), terms)
            terms = select_element(b, b.compare("sge", source, 0), extended, terms)
        return terms

    def _shuffled(self, element: Element, lane: Value) -> Element:
        return tuple(self.b.warp_shuffle(part, lane) for part in element)
