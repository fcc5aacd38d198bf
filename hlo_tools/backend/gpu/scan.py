"""A cumulative fold, in linear time.

A warp runs down some columns of [outer, length, inner]. With fewer columns than lanes, it takes several positions at a
step, and scans them by doubling. Where there are too few columns to fill a GPU, they are cut into parts: one launch
finds each part's total, those are scanned in the same way, and a last launch starts each part from the one before.

Nothing here needs an identity, and earlier elements stay on their side, so any associative reducer will do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from hlo_tools.analysis.affine import ZERO, Point, reshaped, unflattened
from hlo_tools.backend.emit.elements import Element, number_element, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.scans import ScanArithmetic
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above

_THREADS = 128
_ENOUGH_WARPS = 4096  # not the device's figure, so that sums are the same on all
_LEAST_STEPS = 32  # of a part

# Their points count positions in the order of the scan.
_Source = Callable[[Emitter, Point], Element]
_Sink = Callable[[Emitter, Point, Element], None]


class _Table:
    """Partial folds, in the workspace."""

    def __init__(self, kernel: GridKernel, fold: ScanArithmetic, dims: tuple[int, ...]) -> None:
        self.type, self.dims = fold.type, dims
        self.offset = kernel.reserve_workspace(math.prod(dims) * fold.type.itemsize)

    def read(self, e: Emitter, point: Point) -> Element:
        return e.load(Array(e.b.workspace(self.offset), self.type, self.dims), point)

    def write(self, e: Emitter, point: Point, element: Element) -> None:
        e.store(Array(e.b.workspace(self.offset), self.type, self.dims), point, element)


class _Scan:
    def __init__(self, kernel: GridKernel, fold: ScanArithmetic, dims: Sequence[int], source: _Source) -> None:
        self.kernel, self.fold, self.source = kernel, fold, source
        self.outer, self.length, self.inner = dims
        self.across = min(WARP, power_above(self.inner))  # lanes that hold different columns
        self.along = WARP // self.across
        self.strips, steps = ceil_div(self.inner, self.across), ceil_div(self.length, self.along)
        wanted = max(1, min(_ENOUGH_WARPS // (self.outer * self.strips), steps // _LEAST_STEPS))
        self.steps = ceil_div(steps, wanted)
        self.parts = ceil_div(steps, self.steps)

    def launch(self, sink: _Sink) -> None:
        carries = None
        if self.parts > 1:
            dims = (self.outer, self.parts - 1, self.inner)  # nothing follows the last part
            totals, carries = (_Table(self.kernel, self.fold, dims) for _ in range(2))
            _Sweep(self, self.parts - 1).find_totals(totals)
            _Scan(self.kernel, self.fold, dims, totals.read).launch(carries.write)
        _Sweep(self, self.parts).find_results(carries, sink)


class _Sweep:
    """A launch in which each warp passes down one part of a strip of columns.

    Every lane takes every step, for the sake of the shuffles. Those with no element of their own store nothing, and
    what they fold reaches only lanes that have none either.
    """

    def __init__(self, scan: _Scan, parts: int) -> None:
        self.b = b = GridBuilder(scan.kernel, _THREADS)
        self.e = e = Emitter(b)
        self.scan, self.extended = scan, partial(scan.fold.extended, e)
        dims = (scan.outer, parts, scan.strips)
        warps, warp = math.prod(dims), b.op("udiv", b.global_thread, WARP)
        self.blocks = ceil_div(warps * WARP, _THREADS)
        self.outer, self.part, strip = unflattened(e.variable(b.op("smin", warp, warps - 1), warps), dims)
        self.depth, self.beside = unflattened(e.variable(b.lane, WARP), (scan.along, scan.across))
        self.column = strip * scan.across + self.beside
        self.has_column = b.compare("slt", warp, warps) & e.holds([scan.inner - 1 - self.column])

    def find_totals(self, totals: _Table) -> None:
        total = self._sweep(None, None)
        with self.b.when(self.has_column & self.e.holds([0 - self.depth])):
            totals.write(self.e, (self.outer, self.part, self.column), total)
        self.b.launch(self.blocks)

    def find_results(self, carries: _Table | None, sink: _Sink) -> None:
        self._sweep(carries, sink)
        self.b.launch(self.blocks)

    def _sweep(self, carries: _Table | None, sink: _Sink | None) -> Element:
        e, b, scan = self.e, self.b, self.scan

        def step(number: Value, carry: Sequence[Value]) -> Element:
            in_part = e.variable(number, scan.steps)
            overall = self.part * scan.steps + in_part
            position = overall * scan.along + self.depth
            point = (self.outer, position, self.column)
            terms = self._scanned(scan.source(e, tuple(map(e.capped, point, (scan.outer, scan.length, scan.inner)))))
            has_carry = e.holds([(overall if carries else in_part) - 1])
            folded = select_element(b, has_carry, self.extended(tuple(carry), terms), terms)
            if sink:
                with b.when(self.has_column & e.holds([scan.length - 1 - position])):
                    sink(e, point, folded)
            return self._shuffled(folded, e.value(self.beside + WARP - scan.across)) if scan.along > 1 else folded

        unused = number_element(b, scan.fold.type, 1)
        first = carries.read(e, (self.outer, self.part - 1, self.column)) if carries else unused
        return tuple(b.for_loop(0, scan.steps, 1, first, step))

    def _scanned(self, terms: Element) -> Element:
        """After the step of each distance, a lane has folded twice that many of its predecessors."""
        b = self.b
        for level in range((min(self.scan.along, self.scan.length) - 1).bit_length()):
            source = b.lane - (self.scan.across << level)
            extended = self.extended(self._shuffled(terms, source), terms)
            terms = select_element(b, b.compare("sge", source, 0), extended, terms)
        return terms

    def _shuffled(self, element: Element, lane: Value) -> Element:
        return tuple(self.b.warp_shuffle(part, lane) for part in element)


def emit_scan(kernel: GridKernel, body: Computation, hero: Instruction) -> None:
    if hero.array.size == 0:
        return
    fold = ScanArithmetic(body, hero)
    dims = (fold.outer, fold.length, fold.inner)

    def in_array(point: Point) -> Point:
        outer, done, column = point
        position = fold.length - 1 - done if fold.scan.is_reverse else done
        return reshaped((outer, position, column), dims, hero.array.dims)

    def term(e: Emitter, point: Point) -> Element:
        return fold.widened(e, e.read(hero.operands[0], in_array(point)))

    def initial(e: Emitter, point: Point = ()) -> Element:
        return fold.widened(e, e.read(hero.operands[1], ()))

    # A window's padding holds the initial value. Unless that is known to change nothing, a table gives its powers.
    powers = None if fold.scan.monoid else _Table(kernel, fold, (1, fold.length, 1))
    if powers:
        _Scan(kernel, fold, powers.dims, initial).launch(powers.write)

    def store(e: Emitter, point: Point, folded: Element) -> None:
        if powers:
            last_padding = fold.length - 2 - point[1]
            padded = fold.extended(e, powers.read(e, (ZERO, last_padding, ZERO)), folded)
            window = select_element(e.b, e.holds([last_padding]), padded, folded)
            (result,) = e.call(hero.op.to_apply, [initial(e), window])
        else:
            result = fold.narrowed(e, fold.extended(e, initial(e), folded))
        e.store(e.results(body)[0], in_array(point), result)

    _Scan(kernel, fold, dims, term).launch(store)
