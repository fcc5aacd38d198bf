"""One element of a reduce, a reduce-window, a dot or a convolution, as loops that carry an accumulator.

If the vector lanes compute different results, each lane reduces its own terms. If they all compute one result, its
terms are divided among the lanes, and a horizontal reduction combines the lanes at the end.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Sequence

from hlo_tools.analysis.accesses import Trace, live_reads, staged_row_dims
from hlo_tools.analysis.affine import Index, Point, fixed, inner_point, reshaped
from hlo_tools.analysis.index_maps import REDUCTIONS, Read, operand_reads, reduction_sizes
from hlo_tools.analysis.reducers import Monoid, accumulator_type, monoid_of
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element, flatten, number_element, regroup, select_element
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.backend.emit.fusion.reduction_loops import ReductionLoops, choose_reduction_loops, reduction_space
from hlo_tools.backend.emit.math.primitives import from_bits, mantissa_bits, shift_right, to_bits
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.types import F32, PRED, ElementType, integer_type

Accumulators = list[Element]  # an element for each array that is reduced


class ElementReader(Indexer, abc.ABC):
    """What a reduction needs of the fusion's emitter, which in turn calls `emit_reduction`."""

    @abc.abstractmethod
    def is_known(self, instr: Instruction, point: Point) -> bool:
        """Whether this element can be read without computing its operands."""

    @abc.abstractmethod
    def call(self, computation: Computation, arguments: Sequence[Element]) -> list[Element]:
        """Run a scalar computation, such as a reducer, in each lane."""


class Reduction:
    """The arithmetic of one element of a reduction. `inner` is a point of the reduced dimensions.

    `monoid` is None unless the reducer is a known commutative operation, whose terms may be reordered.
    """

    def __init__(self, e: ElementReader, instr: Instruction, point: Point, monoid: Monoid | None) -> None:
        self.e, self.b, self.instr, self.point, self.monoid = e, e.b, instr, point, monoid

    def initial(self) -> Accumulators:
        return self._widened([self.e.read(x, ()) for x in self.instr.operands[len(self.instr.operands) // 2 :]])

    def term(self, inner: Point) -> Accumulators:
        reads = operand_reads(self.instr, self.point, inner)
        count = len(reads) // 2
        pairs = zip(reads[:count], reads[count:], strict=True)
        return self._widened([self._read_or(read, self.e.read(initial.operand, ())) for read, initial in pairs])

    def combine(self, earlier: Accumulators, later: Accumulators) -> Accumulators:
        if self.monoid is None:
            return self.e.call(self.instr.op.to_apply, [*earlier, *later])
        op, type, _ = self.monoid
        return [arithmetic.apply(self.b, op, type, [type, type], [*earlier, *later])]

    def step(self, state: Accumulators, inner: Point) -> Accumulators:
        return self.combine(state, self.term(inner))

    def result(self, state: Accumulators) -> Accumulators:
        if self.monoid is None:
            return state
        return [arithmetic.convert(self.b, state[0], self.monoid.type, self.instr.shape.arrays()[0].type)]

    def _read_or(self, read: Read, outside: Element, type: ElementType | None = None) -> Element:
        if any(guard.high < 0 for guard in read.guards):
            return outside
        own = read.operand.array.type
        inside = arithmetic.convert(self.b, self.e.read(read.operand, read.point), own, type or own)
        return select_element(self.b, self.e.holds(read.guards), inside, outside) if read.guards else inside

    def _widened(self, state: Accumulators) -> Accumulators:
        if self.monoid is None:
            return state
        return [arithmetic.convert(self.b, state[0], self.instr.operands[0].array.type, self.monoid.type)]


class SumOfProducts(Reduction):
    """A dot or a convolution that is too small or too narrow for the GEMM microkernel."""

    def __init__(self, e: ElementReader, instr: Instruction, point: Point) -> None:
        self.type = accumulator_type(instr.array.type)
        super().__init__(e, instr, point, Monoid(ops.Add(), self.type, 0))

    def initial(self) -> Accumulators:
        return [number_element(self.b, self.type, 0)]

    def term(self, inner: Point) -> Accumulators:
        return [arithmetic.apply(self.b, ops.Multiply(), self.type, [self.type] * 2, self._operands(inner))]

    def step(self, state: Accumulators, inner: Point) -> Accumulators:
        if not self.type.is_float:
            return super().step(state, inner)
        (x,), (y,) = self._operands(inner)
        return [(self.b.fma(x, y, state[0][0]),)]

    def _operands(self, inner: Point) -> list[Element]:
        zero = number_element(self.b, self.type, 0)  # of the sum's type, since f8e8m0fnu has none
        return [self._read_or(read, zero, self.type) for read in operand_reads(self.instr, self.point, inner)]


class KeyedExtreme(Reduction):
    """A float maximum or minimum, as the maximum of integer keys in which every NaN comes last.

    IEEE's `maximum` is a chain of five instructions on x86. Here only one depends on the accumulator.
    """

    def __init__(self, e: ElementReader, instr: Instruction, point: Point, extreme: Monoid) -> None:
        keys = integer_type(extreme.type.bits, signed=True)
        super().__init__(e, instr, point, Monoid(ops.Maximum(), keys, keys.limits[0]))
        self.type, self.is_minimum = extreme.type, isinstance(extreme.op, ops.Minimum)

    def _widened(self, state: Accumulators) -> Accumulators:
        (x,) = arithmetic.convert(self.b, state[0], self.instr.operands[0].array.type, self.type)
        return [(self._ordered(to_bits(x)) - self._nans(x),)]  # the NaNs that came first wrap around

    def result(self, state: Accumulators) -> Accumulators:
        ((key,),) = state
        bits = key + self._nans(key)
        x = from_bits(self._flipped(bits ^ -1 if self.is_minimum else bits))
        return [arithmetic.convert(self.b, (x,), self.type, self.instr.array.type)]

    def _ordered(self, bits: Value) -> Value:
        return self._flipped(bits) ^ -1 if self.is_minimum else self._flipped(bits)

    @staticmethod
    def _flipped(bits: Value) -> Value:
        """Between sign and magnitude, and two's complement. It is its own inverse."""
        return bits ^ (shift_right(bits, bits.type.bits - 1, signed=True) & (1 << bits.type.bits - 1) - 1)

    @staticmethod
    def _nans(x: Value) -> int:
        """How many there are of each sign."""
        return (1 << mantissa_bits(x.type)) - 1


def _with_integer_keys(reduction: Reduction) -> Reduction:
    """For one whose lanes are combined at the end, which waits for each step of the reducer in turn."""
    monoid, is_x86 = reduction.monoid, reduction.b.target.triple.startswith("x86_64")
    if not (is_x86 and monoid and monoid.type is F32 and isinstance(monoid.op, ops.Maximum | ops.Minimum)):
        return reduction
    return KeyedExtreme(reduction.e, reduction.instr, reduction.point, monoid)


def reduction_at(e: ElementReader, instr: Instruction, point: Point) -> Reduction:
    if isinstance(instr.op, ops.Dot | ops.Convolution):
        return SumOfProducts(e, instr, point)
    return Reduction(e, instr, point, monoid_of(instr.op.to_apply))


def emit_reduction(e: ElementReader, instr: Instruction, point: Point, loops: ReductionLoops | None) -> Accumulators:
    """Without `loops` from the kernel's schedule, it gets those that the heuristic chooses."""
    reduction = reduction_at(e, instr, point)
    dims, state, lanes = reduction_sizes(instr), reduction.initial(), e.lanes_at(point)
    if 0 in dims:
        return reduction.result(state)
    if loops is None:
        space = reduction_space(e.b.target, instr, point, e.is_known)
        loops = choose_reduction_loops(instr, space, vectorize=lanes == 1)
        _hoist_reductions(e, space.trace)
    elif any(map(has_loops, post_order(instr.operands, lambda x: x.operands))):
        terms = live_reads(instr, point, inner_point(dims, ())[0])
        _hoist_reductions(e, Trace([read[:2] for read in terms], e.is_known))
    if lanes == 1 and loops.vector_axis is not None:
        reduction = _with_integer_keys(reduction)
        vectorized = _vectorized if reduction.monoid else _vectorized_in_order
        return reduction.result(vectorized(reduction, loops, reduction.initial()))
    if loops.unrolled:
        for inner in itertools.product(*map(range, dims)):
            state = reduction.step(state, tuple(map(fixed, inner)))
        return reduction.result(state)

    def step(before: Accumulators, indices: list[Index]) -> Accumulators:
        return reduction.step(before, _term_point(reduction, loops, indices))

    return reduction.result(_loops(reduction, loops.extents, splat_accumulators(e.b, state, lanes), step))


def has_loops(instr: Instruction) -> bool:
    """Whether it is a reduction, or is staged a row at a time."""
    return isinstance(instr.op, REDUCTIONS) or staged_row_dims(instr) is not None


def _term_point(reduction: Reduction, loops: ReductionLoops, indices: Sequence[Index]) -> Point:
    return reshaped(tuple(indices), loops.extents, reduction_sizes(reduction.instr))


def _hoist_reductions(e: ElementReader, trace: Trace) -> None:
    """Emit, ahead of the loops, the nested reductions that do not depend on them."""
    for instr, point in trace.loops():
        whole = len(point) == instr.shape.arrays()[0].rank
        if whole and all(e.is_bound(var) for index in point for var in index.vars):
            e.read(instr, point)


def _vectorized(reduction: Reduction, loops: ReductionLoops, state: Accumulators) -> Accumulators:
    """Vectorise a reducer that commutes: each lane accumulates a strided subset of the terms."""
    b, width = reduction.b, loops.lanes * loops.registers
    assert reduction.monoid is not None
    identity = [number_element(b, reduction.monoid.type, reduction.monoid.identity)]

    def step(sums: Accumulators, indices: list[Index]) -> Accumulators:
        inner = _term_point(reduction, loops, indices)
        lanes = reduction.e.lanes_at(inner)
        if lanes == width:
            return reduction.step(sums, inner)
        term, unused = splat_accumulators(b, reduction.term(inner), lanes), splat_accumulators(b, identity, lanes)
        return reduction.combine(
            sums, [tuple(_padded(b, x, y, width) for x, y in zip(term[0], unused[0], strict=True))]
        )

    sums = _loops(reduction, loops.extents, splat_accumulators(b, identity, width), step, loops.vector_axis, width)
    return reduction.combine(state, _horizontal(reduction, sums, width))


def _vectorized_in_order(reduction: Reduction, loops: ReductionLoops, state: Accumulators) -> Accumulators:
    """Vectorise a reducer that may not commute: an earlier term is always its left operand.

    Each of `width` lanes holds the result of a run of consecutive terms. An iteration appends `width` new terms and
    combines adjacent pairs, which leaves `width` runs again.
    """
    e, b, lanes, width = reduction.e, reduction.b, loops.lanes, loops.lanes * loops.registers
    count, rest = divmod(loops.extents[-1], width)
    like = splat_accumulators(b, state, lanes) * loops.registers

    def registers(parts: Sequence[Value]) -> list[Accumulators]:
        elements = regroup(parts, like)
        return [elements[n : n + len(state)] for n in range(0, len(like), len(state))]

    def row(before: Accumulators, outer: list[Index]) -> Accumulators:
        def terms(first: Index, size: int) -> Accumulators:
            inner = _term_point(reduction, loops, [*outer, first + e.lanes(size)])
            return splat_accumulators(b, reduction.term(inner), size)

        def step(counter: Value, carried: Sequence[Value]) -> Sequence[Value]:
            wide = flatten(terms(e.variable(counter, count) * width, width))
            new = [b.shuffle(x, x, range(n, n + lanes)) for n in range(0, width, lanes) for x in wide]

            def merged() -> list[Value]:
                return [
                    x
                    for run in _combine_pairs(reduction, registers(carried) + registers(new), lanes)
                    for x in flatten(run)
                ]

            return b.choose(b.compare("eq", counter, 0), lambda: new, merged)

        runs = registers(b.for_loop(0, count, 1, flatten(like), step))
        while len(runs) > 1:
            runs = _combine_pairs(reduction, runs, lanes)
        after = reduction.combine(before, _horizontal(reduction, runs[0], lanes))
        return (
            reduction.combine(after, _horizontal(reduction, terms(fixed(count * width), rest), rest)) if rest else after
        )

    return _loops(reduction, loops.extents[:-1], state, row)


def _combine_pairs(reduction: Reduction, runs: Sequence[Accumulators], lanes: int) -> list[Accumulators]:
    """Combine each lane with its neighbour, which makes one register of every two."""
    b, halves = reduction.b, []
    for first, second in zip(runs[::2], runs[1::2], strict=True):
        pairs = list(zip(flatten(first), flatten(second), strict=True))
        evens, odds = (regroup([b.shuffle(x, y, range(n, 2 * lanes, 2)) for x, y in pairs], first) for n in (0, 1))
        halves.append(splat_accumulators(b, reduction.combine(evens, odds), lanes))
    return halves


def _padded(b: LoopBuilder, x: Value, filler: Value, lanes: int) -> Value:
    """`x`, padded to that many lanes."""
    if x.lanes == 1:
        return b.insert(b.splat(filler, lanes), 0, x)
    return b.shuffle(x, filler, (min(n, x.lanes) for n in range(lanes)))


def _horizontal(reduction: Reduction, state: Accumulators, lanes: int) -> Accumulators:
    """Reduce the lanes to one. Combining halves is cheaper than combining neighbours, but reorders the terms."""
    b, left_over = reduction.b, []
    state = splat_accumulators(b, state, lanes)
    if reduction.monoid and reduction.monoid[:2] == (ops.Or(), PRED) and lanes in (8, 16, 32, 64):
        return [(b.any_lane(state[0][0]),)]

    def picked(pattern: Sequence[int]) -> Accumulators:
        return [tuple(b.shuffle(part, part, pattern) for part in element) for element in state]

    while lanes > 1:
        half = lanes // 2
        if lanes % 2:
            left_over.append(picked([lanes - 1]))
        first, second = range(0, 2 * half, 2), range(1, 2 * half, 2)
        if reduction.monoid is not None:
            first, second = range(half), range(half, 2 * half)
        state, lanes = splat_accumulators(b, reduction.combine(picked(first), picked(second)), half), half
    for later in reversed(left_over):
        state = reduction.combine(state, later)
    return state


def _loops(
    reduction: Reduction,
    extents: Sequence[int],
    state: Accumulators,
    step: Callable[[Accumulators, list[Index]], Accumulators],
    vector: int | None = None,
    width: int = 1,
) -> Accumulators:
    """A loop nest that carries `state`. The `vector` axis takes `width` terms at a time, then the rest."""
    e, b = reduction.e, reduction.b

    def level(state: Accumulators, indices: list[Index]) -> Accumulators:
        if len(indices) == len(extents):
            return step(state, indices)
        lanes = width if len(indices) == vector else 1
        count, rest = divmod(extents[len(indices)], lanes)

        def body(counter: Value, carried: Sequence[Value]) -> list[Value]:
            index = e.variable(counter, count) * lanes + e.lanes(lanes)
            return flatten(level(regroup(carried, state), [*indices, index]))

        state = regroup(b.for_loop(0, count, 1, flatten(state), body), state)
        return level(state, [*indices, e.lanes(rest) + count * lanes]) if rest else state

    return level(state, [])


def splat_accumulators(b: LoopBuilder, state: Accumulators, lanes: int) -> Accumulators:
    return [tuple(b.splat(part, lanes) for part in element) for element in state]
