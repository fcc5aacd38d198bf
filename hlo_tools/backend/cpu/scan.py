"""A cumulative fold, in linear time.

The array is seen as [outer, length, inner]. With an inner dimension, each lane runs down a column of its own. Without
one, the lanes hold neighbours in a row, and a vector is scanned by doubling. Where there are too few rows to share
among threads, they are cut into parts: one phase finds each part's total, and the next starts from those before it.

A window's padding holds the initial value. Unless that is known to change nothing, a table gives its powers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import ZERO, Index, Point, reshaped
from hlo_tools.backend.cpu.walks import Shares
from hlo_tools.backend.emit.elements import Element, number_element, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.scans import ScanArithmetic
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_ELEMENT_COST = 2
_STRIP = 256  # columns that go down together, so that each step reads whole cache lines
_STRIPS_FOR_THREADS = 4
_LEAST_PART = 65536  # elements
_MAX_PARTS = 32


class _Plan(ScanArithmetic):
    def __init__(self, kernel: Kernel, body: Computation, hero: Instruction) -> None:
        super().__init__(body, hero)
        monoid = self.scan.monoid
        lanes = kernel.target.lanes(max(4, self.type.real.itemsize))
        self.across = min(lanes, self.inner)  # lanes that hold different columns
        self.along = min(lanes, self.length) if monoid and self.inner == 1 else 1  # lanes that hold neighbours
        self.vectors = ceil_div(self.inner, self.across)
        self.strips = ceil_div(self.inner, _STRIP)
        self.strip_vectors = ceil_div(self.vectors, self.strips)
        is_cut = monoid and self.outer * self.strips < _STRIPS_FOR_THREADS
        self.strip_size = self.length * self.strip_vectors * self.across
        self.parts = max(1, min(_MAX_PARTS, self.strip_size // _LEAST_PART)) if is_cut else 1
        self.totals_dims = (self.outer, self.strips, self.parts, self.strip_vectors, self.across)
        self.totals = kernel.reserve_workspace(math.prod(self.totals_dims) * self.type.itemsize * (self.parts > 1))
        self.powers = kernel.reserve_workspace(0 if monoid else self.length * self.type.itemsize)

    def powers_table(self, b: PhaseBuilder) -> Array:
        """Entry i is the fold of i + 1 initial values."""
        return Array(b.workspace(self.powers), self.type, (self.length,))


class _Sweep:
    """One task's pass down one part of a strip. `carries` holds what has been folded so far in each column."""

    def __init__(self, e: Emitter, plan: _Plan, outer: Index, strip: Index, part: Index) -> None:
        self.e, self.b, self.plan, self.outer, self.strip, self.part = e, e.b, plan, outer, strip, part
        dims = (plan.strip_vectors, plan.across)
        self.carries = Array(e.b.scratch(math.prod(dims) * plan.type.itemsize), plan.type, dims)
        self.totals = Array(e.b.workspace(plan.totals), plan.type, plan.totals_dims)
        self.lanes, (self.result,) = e.lanes(plan.across), e.results(plan.body)
        self.initial = plan.widened(e, e.read(plan.hero.operands[1], ()))

    def find_total(self) -> None:
        self._start_from(self._identity())
        self._sweep(stores=False)
        with self.e.loop(self.plan.strip_vectors) as vector:
            carry = self.e.load(self.carries, (vector, self.lanes))
            self.e.store(self.totals, (self.outer, self.strip, self.part, vector, self.lanes), carry)

    def find_results(self) -> None:
        e, plan = self.e, self.plan
        self._start_from(self.initial)
        if plan.parts > 1:
            with self.b.loop(0, e.value(self.part)) as earlier, e.loop(plan.strip_vectors) as vector:
                total = e.load(
                    self.totals, (self.outer, self.strip, e.variable(earlier, plan.parts), vector, self.lanes)
                )
                carry = e.load(self.carries, (vector, self.lanes))
                e.store(self.carries, (vector, self.lanes), self._extended(carry, total))
        self._sweep(stores=True)

    def _start_from(self, value: Element) -> None:
        with self.e.loop(self.plan.strip_vectors) as vector:
            self.e.store(self.carries, (vector, self.lanes), value)

    def _sweep(self, *, stores: bool) -> None:
        e, b, plan = self.e, self.b, self.plan
        steps, rest = divmod(plan.length, plan.along)
        part = e.value(self.part)
        start, stop = (b.op("udiv", n * steps, plan.parts) if plan.parts > 1 else n * steps for n in (part, part + 1))
        at = (ZERO, self.lanes)
        if plan.strip_vectors > 1:
            with b.loop(start, stop) as step, e.loop(plan.strip_vectors) as vector:
                at = (vector, self.lanes)
                carry = self._step(e.load(self.carries, at), e.variable(step, steps), 1, vector, stores)
                e.store(self.carries, at, carry)
            return

        def advance(step: Value, carry: Sequence[Value]) -> Element:
            return self._step(tuple(carry), e.variable(step, steps) * plan.along, plan.along, ZERO, stores)

        first = [b.splat(x, plan.along * plan.across) for x in e.load(self.carries, at)]
        carry = tuple(b.for_loop(start, stop, 1, first, advance))
        if plan.along > 1:
            carry = tuple(b.extract(x, 0) for x in carry)
        e.store(self.carries, at, carry)
        if rest and stores:
            with b.when(b.compare("eq", part, plan.parts - 1)):
                self._step(carry, ZERO + steps * plan.along, rest, ZERO, stores)

    def _step(self, carry: Element, done: Index, count: int, vector: Index, stores: bool) -> Element:
        """Take in the next `count` elements of each column, after the `done` that `carry` holds."""
        point = self._point(done, count, vector)
        terms = self.plan.widened(self.e, self.e.read(self.plan.hero.operands[0], point))
        if self.plan.scan.monoid is None:
            return self._step_with_padding(carry, terms, done, point)
        if count > 1:
            terms = self._scanned(terms, count)
        folded = self._extended(carry, terms)
        if stores:
            self.e.store(self.result, point, self.plan.narrowed(self.e, folded))
        if count == 1:
            return folded
        # The shuffle is kept out of the chain that runs from one carry to the next.
        last = [0 if self.plan.scan.is_reverse else count - 1] * count
        return self._extended(carry, tuple(self.b.shuffle(x, x, last) for x in terms))

    def _step_with_padding(self, carry: Element, term: Element, done: Index, point: Point) -> Element:
        e, b, length = self.e, self.b, self.plan.length
        folded = select_element(b, e.holds([done - 1]), self._extended(carry, term), term)
        padding = e.load(self.plan.powers_table(b), (length - 2 - done,))
        window = select_element(b, e.holds([length - 2 - done]), self._extended(padding, folded), folded)
        e.store(self.result, point, e.call(self.plan.hero.op.to_apply, [self.initial, window])[0])
        return folded

    def _scanned(self, terms: Element, count: int) -> Element:
        """After the step of each distance, a lane has folded twice that many of its predecessors."""
        b, sign = self.b, 1 if self.plan.scan.is_reverse else -1
        terms, identity = (tuple(b.splat(x, count) for x in element) for element in (terms, self._identity()))
        for level in range((count - 1).bit_length()):
            sources = (lane + sign * 2**level for lane in range(count))
            pattern = [source if 0 <= source < count else count + lane for lane, source in enumerate(sources)]
            terms = self._extended(tuple(b.shuffle(x, y, pattern) for x, y in zip(terms, identity, strict=True)), terms)
        return terms

    def _point(self, done: Index, count: int, vector: Index) -> Point:
        """The last vector of columns overlaps the one before. Both then store the same results."""
        e, plan = self.e, self.plan
        column = e.capped((self.strip * plan.strip_vectors + vector) * plan.across, plan.inner - plan.across + 1)
        position = (plan.length - count - done if plan.scan.is_reverse else done) + e.lanes(count)
        view = (plan.outer, plan.length, plan.inner)
        return reshaped((self.outer, position, column + self.lanes), view, self.result.dims)

    def _extended(self, carry: Element, terms: Element) -> Element:
        return self.plan.extended(self.e, carry, terms)

    def _identity(self) -> Element:
        assert self.plan.scan.monoid is not None
        return number_element(self.b, self.plan.type, self.plan.scan.monoid.identity)


def _tabulate_powers(kernel: Kernel, plan: _Plan) -> None:
    e = Emitter(b := PhaseBuilder(kernel))
    initial = e.read(plan.hero.operands[1], ())

    def step(i: Value, power: Sequence[Value]) -> Element:
        e.store(plan.powers_table(b), (e.variable(i, plan.length),), tuple(power))
        return e.call(plan.hero.op.to_apply, [tuple(power), initial])[0]

    b.for_loop(0, plan.length, 1, initial, step)
    b.add_phase(1)


def emit_scan(kernel: Kernel, body: Computation, hero: Instruction) -> None:
    if hero.array.size == 0:
        return
    plan = _Plan(kernel, body, hero)
    if plan.scan.monoid is None:
        _tabulate_powers(kernel, plan)
    shares = Shares((plan.outer, plan.strips, plan.parts), _ELEMENT_COST * plan.strip_size / plan.parts)
    for work in [_Sweep.find_total] * (plan.parts > 1) + [_Sweep.find_results]:
        e = Emitter(PhaseBuilder(kernel))
        with shares.loop(e) as point:
            work(_Sweep(e, plan, *point))
        e.b.add_phase(shares.tasks)
