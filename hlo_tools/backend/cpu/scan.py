"""A scan (prefix sum, cumulative maximum and so on), in linear time.

The array is seen as [outer, length, inner]. With an inner dimension, each lane runs down a column of its own. Without
one, the lanes hold neighbours in a row, and each vector gets a Hillis-Steele scan. Where there are too few rows to
share among threads, it is reduce-then-scan: one phase finds the total of each segment of a row, and the next starts
each segment from the totals before it.

A window's padding holds the initial value. Unless that is known to be the identity, a table gives its powers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlo_tools.analysis.affine import ZERO, Index, Point, reshaped
from hlo_tools.backend.cpu.tasks import MAX_LANES, ParallelLoop, choose_task_size
from hlo_tools.backend.emit.elements import Element, number_element, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.scans import ScanArithmetic
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import Schedule, require_range
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_ELEMENT_COST = 2
_STRIP = 256  # columns that are scanned together, so that each iteration reads whole cache lines
_AVX_ROW_LANES = 8  # two registers of 64-bit sums take fewer shuffles for each element than one
_LEAST_SEGMENT = 65536  # elements
_MOST_SEGMENTS = 32
# Segments cost a second pass, so they are used only where strips are too few to occupy the cores. For floats they
# also set the order of a sum, which must not depend on the number of cores.
_STRIPS_PER_CORE = 2
_ENOUGH_FLOAT_STRIPS = 4


@dataclass(frozen=True)
class ScanSchedule(Schedule):
    """A work item is one segment of one strip, at one index of `outer`."""

    kind = "scan"
    ordering = ("row_lanes", "segments")
    column_lanes: int  # lanes that hold different columns
    row_lanes: int  # lanes that hold neighbours along the scanned dimension
    strips: int  # into how many groups the columns are divided
    segments: int  # into how many ranges the scanned dimension is divided
    task_size: int


def choose_scan(body: Computation, hero: Instruction, target: Target) -> ScanSchedule:
    if hero.array.size == 0:
        return ScanSchedule(1, 1, 1, 1, 1)
    view = ScanArithmetic(body, hero)
    has_identity, lanes = view.scan.monoid is not None, target.lanes(max(4, view.type.real.itemsize))
    column_lanes, strips = min(lanes, view.inner), ceil_div(view.inner, _STRIP)
    neighbours = max(lanes, _AVX_ROW_LANES) if target.vector_bits == 256 else lanes
    row_lanes = min(neighbours, view.length) if has_identity and view.inner == 1 else 1
    strip_size = view.length * _strip_vectors(view.inner, column_lanes, strips) * column_lanes
    enough_strips = _ENOUGH_FLOAT_STRIPS if view.type.is_inexact else _STRIPS_PER_CORE * target.cores
    is_segmented = has_identity and view.outer * strips < enough_strips
    segments = max(1, min(_MOST_SEGMENTS, strip_size // _LEAST_SEGMENT)) if is_segmented else 1
    task_size = choose_task_size(view.outer * strips * segments, _ELEMENT_COST * strip_size / segments, target)
    return ScanSchedule(column_lanes, row_lanes, strips, segments, task_size)


def _strip_vectors(columns: int, lanes: int, strips: int) -> int:
    return ceil_div(ceil_div(columns, lanes), strips)


class _ScheduledScan(ScanArithmetic):
    """What the phases share: the checked schedule, and the workspace."""

    def __init__(self, kernel: Kernel, body: Computation, hero: Instruction, schedule: ScanSchedule) -> None:
        super().__init__(body, hero)
        self.column_lanes, self.row_lanes = schedule.column_lanes, schedule.row_lanes
        self.strips, self.segments = schedule.strips, schedule.segments
        has_identity = self.scan.monoid is not None
        require_range("column_lanes", self.column_lanes, 1, min(self.inner, MAX_LANES))
        most_row_lanes = min(self.length, MAX_LANES) if has_identity and self.inner == 1 else 1
        require_range("row_lanes", self.row_lanes, 1, most_row_lanes)
        require_range("strips", self.strips, 1, ceil_div(self.inner, self.column_lanes))
        require_range("segments", self.segments, 1, self.length // self.row_lanes if has_identity else 1)
        self.strip_vectors = _strip_vectors(self.inner, self.column_lanes, self.strips)
        self.totals_dims = (self.outer, self.strips, self.segments, self.strip_vectors, self.column_lanes)
        self.totals = kernel.reserve_workspace(math.prod(self.totals_dims) * self.type.itemsize * (self.segments > 1))
        self.powers = kernel.reserve_workspace(0 if has_identity else self.length * self.type.itemsize)

    def powers_table(self, b: PhaseBuilder) -> Array:
        """Entry i is i + 1 initial values, combined."""
        return Array(b.workspace(self.powers), self.type, (self.length,))


class _SegmentScan:
    """A pass over one segment of one strip. `carries` holds the running total of each column."""

    def __init__(self, e: Emitter, view: _ScheduledScan, outer: Index, strip: Index, segment: Index) -> None:
        self.e, self.b, self.view, self.outer, self.strip, self.segment = e, e.b, view, outer, strip, segment
        dims = (view.strip_vectors, view.column_lanes)
        self.carries = Array(e.b.scratch(math.prod(dims) * view.type.itemsize), view.type, dims)
        self.totals = Array(e.b.workspace(view.totals), view.type, view.totals_dims)
        self.lanes, (self.result,) = e.lanes(view.column_lanes), e.results(view.body)
        self.initial = view.widened(e, e.read(view.hero.operands[1], ()))

    def find_total(self) -> None:
        self._start_from(self._identity())
        self._scan_segment(stores=False)
        with self.e.loop(self.view.strip_vectors) as vector:
            carry = self.e.load(self.carries, (vector, self.lanes))
            self.e.store(self.totals, (self.outer, self.strip, self.segment, vector, self.lanes), carry)

    def find_results(self) -> None:
        e, view = self.e, self.view
        self._start_from(self.initial)
        if view.segments > 1:
            with self.b.loop(0, e.value(self.segment)) as earlier, e.loop(view.strip_vectors) as vector:
                total = e.load(
                    self.totals, (self.outer, self.strip, e.variable(earlier, view.segments), vector, self.lanes)
                )
                carry = e.load(self.carries, (vector, self.lanes))
                e.store(self.carries, (vector, self.lanes), self._extended(carry, total))
        self._scan_segment(stores=True)

    def _start_from(self, value: Element) -> None:
        with self.e.loop(self.view.strip_vectors) as vector:
            self.e.store(self.carries, (vector, self.lanes), value)

    def _scan_segment(self, *, stores: bool) -> None:
        e, b, view = self.e, self.b, self.view
        iterations, remainder = divmod(view.length, view.row_lanes)
        segment = e.value(self.segment)
        start, stop = (
            b.op("udiv", n * iterations, view.segments) if view.segments > 1 else n * iterations
            for n in (segment, segment + 1)
        )
        at = (ZERO, self.lanes)
        if view.strip_vectors > 1:
            with b.loop(start, stop) as step, e.loop(view.strip_vectors) as vector:
                at = (vector, self.lanes)
                carry = self._step(e.load(self.carries, at), e.variable(step, iterations), 1, vector, stores)
                e.store(self.carries, at, carry)
            return

        def advance(step: Value, carry: Sequence[Value]) -> Element:
            return self._step(tuple(carry), e.variable(step, iterations) * view.row_lanes, view.row_lanes, ZERO, stores)

        first = [b.splat(x, view.row_lanes * view.column_lanes) for x in e.load(self.carries, at)]
        carry = tuple(b.for_loop(start, stop, 1, first, advance))
        if view.row_lanes > 1:
            carry = tuple(b.extract(x, 0) for x in carry)
        e.store(self.carries, at, carry)
        if remainder and stores:
            with b.when(b.compare("eq", segment, view.segments - 1)):
                self._step(carry, ZERO + iterations * view.row_lanes, remainder, ZERO, stores)

    def _step(self, carry: Element, done: Index, count: int, vector: Index, stores: bool) -> Element:
        """Scan the next `count` elements of each column, after the `done` that `carry` holds."""
        point = self._point(done, count, vector)
        terms = self.view.widened(self.e, self.e.read(self.view.hero.operands[0], point))
        if self.view.scan.monoid is None:
            return self._step_with_padding(carry, terms, done, point)
        if count > 1:
            terms = self._scanned(terms, count)
        total = self._extended(carry, terms)
        if stores:
            self.e.store(self.result, point, self.view.narrowed(self.e, total))
        if count == 1:
            return total
        # The shuffle is kept out of the chain that runs from one carry to the next.
        last = [0 if self.view.scan.is_reverse else count - 1] * count
        return self._extended(carry, tuple(self.b.shuffle(x, x, last) for x in terms))

    def _step_with_padding(self, carry: Element, term: Element, done: Index, point: Point) -> Element:
        e, b, length = self.e, self.b, self.view.length
        total = select_element(b, e.holds([done - 1]), self._extended(carry, term), term)
        padding = e.load(self.view.powers_table(b), (length - 2 - done,))
        window = select_element(b, e.holds([length - 2 - done]), self._extended(padding, total), total)
        e.store(self.result, point, e.call(self.view.hero.op.to_apply, [self.initial, window])[0])
        return total

    def _scanned(self, terms: Element, count: int) -> Element:
        """After the step of each distance, a lane has combined twice that many of its predecessors."""
        b, sign = self.b, 1 if self.view.scan.is_reverse else -1
        terms, identity = (tuple(b.splat(x, count) for x in element) for element in (terms, self._identity()))
        for level in range((count - 1).bit_length()):
            sources = (lane + sign * 2**level for lane in range(count))
            pattern = [source if 0 <= source < count else count + lane for lane, source in enumerate(sources)]
            terms = self._extended(tuple(b.shuffle(x, y, pattern) for x, y in zip(terms, identity, strict=True)), terms)
        return terms

    def _point(self, done: Index, count: int, vector: Index) -> Point:
        """The last vector of columns overlaps the one before. Both then store the same results."""
        e, view = self.e, self.view
        column = e.capped(
            (self.strip * view.strip_vectors + vector) * view.column_lanes, view.inner - view.column_lanes + 1
        )
        position = (view.length - count - done if view.scan.is_reverse else done) + e.lanes(count)
        dims = (view.outer, view.length, view.inner)
        return reshaped((self.outer, position, column + self.lanes), dims, self.result.dims)

    def _extended(self, carry: Element, terms: Element) -> Element:
        return self.view.extended(self.e, carry, terms)

    def _identity(self) -> Element:
        assert self.view.scan.monoid is not None
        return number_element(self.b, self.view.type, self.view.scan.monoid.identity)


def _tabulate_powers(kernel: Kernel, view: _ScheduledScan) -> None:
    e = Emitter(b := PhaseBuilder(kernel))
    initial = e.read(view.hero.operands[1], ())

    def step(i: Value, power: Sequence[Value]) -> Element:
        e.store(view.powers_table(b), (e.variable(i, view.length),), tuple(power))
        return e.call(view.hero.op.to_apply, [tuple(power), initial])[0]

    b.for_loop(0, view.length, 1, initial, step)
    b.add_phase(1)


def emit_scan(kernel: Kernel, body: Computation, hero: Instruction, schedule: ScanSchedule) -> None:
    if hero.array.size == 0:
        return
    view = _ScheduledScan(kernel, body, hero, schedule)
    if view.scan.monoid is None:
        _tabulate_powers(kernel, view)
    parallel = ParallelLoop((view.outer, view.strips, view.segments), schedule.task_size)
    for work in [_SegmentScan.find_total] * (view.segments > 1) + [_SegmentScan.find_results]:
        e = Emitter(PhaseBuilder(kernel))
        with parallel.points(e) as point:
            work(_SegmentScan(e, view, *point))
        e.b.add_phase(parallel.tasks)
