"""The arithmetic and the memory traffic of instructions, counted as XLA's cost analysis counts them.

There are three differences. A loop counts once per iteration, if their number is known. A tuple costs nothing, since it
only names its parts. And a gather or a scatter in a fusion touches only the elements that it would touch outside one.

- An elementwise operation is one flop for each element; `exponential` and the like count as transcendentals instead.
- A dot or a convolution is two for each product. Padding and the holes of a dilation are no work.
- A reduction, a window or a scatter counts its reducer each time that it is applied.
- A fusion counts each of its instructions once, however often the kernel repeats it, and the bytes that cross its
  boundary. Slices, gathers and updates move only the elements that they touch.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hlo_tools.analysis.call_graph import reached
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.analysis.lapack_cost import lapack_flops
from hlo_tools.analysis.tiles import dense_bytes
from hlo_tools.analysis.trip_counts import expected_trips
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.op import Trait
from hlo_tools.ir.sizes import ceil_div

_SELECTING = (ops.Slice, ops.DynamicSlice, ops.Gather)  # they read only as much of operand 0 as they give
_MOST_PATHS, _LONGEST_PATH = 1000, 64  # paths can double with each level of calls; the rest count as the first


@dataclass(frozen=True, slots=True)
class Cost:
    flops: int = 0  # a multiply-add is two; integer operations, comparisons and conversions count too
    transcendentals: int = 0
    bytes: int = 0  # read and written, as if there were no cache
    is_lower_bound: bool = False  # it holds a loop of unknown length, which counts once

    def __add__(self, other: Cost) -> Cost:
        sums = self.flops + other.flops, self.transcendentals + other.transcendentals, self.bytes + other.bytes
        return Cost(*sums, self.is_lower_bound or other.is_lower_bound)

    def __mul__(self, times: int) -> Cost:
        return Cost(self.flops * times, self.transcendentals * times, self.bytes * times, self.is_lower_bound)


class Costs:
    """Each computation is counted once and remembered, so it must not change while this is in use.

    `expansion` gives the plain HLO that a custom call stands for, or None. Without that, only LAPACK's are counted.
    """

    def __init__(self, expansion: Callable[[Instruction], Computation | None] = lambda _: None) -> None:
        self._expansion = expansion
        self._totals: dict[Computation, Cost] = {}

    def of(self, instr: Instruction) -> Cost:
        """What one execution costs, with all that it calls. A conditional costs the most that any branch does."""
        op = instr.op
        if (
            op.traits & Trait.NO_WORK
            or isinstance(op, ops.Domain | ops.AsyncUpdate | ops.AsyncDone)
            or _only_relabels(instr)
        ):
            return Cost()
        if op.traits & Trait.CONTROL_FLOW:
            return self._control_flow(instr)
        work = self._arithmetic(instr)
        return Cost(work.flops, work.transcendentals, _traffic(instr), work.is_lower_bound)

    def total(self, computation: Computation) -> Cost:
        if computation not in self._totals:
            for callee in post_order([computation], self._uncounted_callees):
                self._totals[callee] = sum(map(self.of, callee), Cost())
        return self._totals[computation]

    def _uncounted_callees(self, computation: Computation) -> list[Computation]:
        return [callee for callee in computation.callees() if callee not in self._totals]

    def _control_flow(self, instr: Instruction) -> Cost:
        if isinstance(instr.op, ops.Conditional):
            return _most([self.total(branch) for branch in instr.op.callees])
        calls = _calls_made(instr)
        is_guess = isinstance(instr.op, ops.While) and expected_trips(instr) is None
        return sum((self.total(callee) * times for callee, times in calls), Cost(is_lower_bound=is_guess))

    def _arithmetic(self, instr: Instruction) -> Cost:
        op, operands = instr.op, instr.operands
        match op:
            case ops.Fusion():
                return self.total(op.calls)
            case ops.CustomCall() if body := self._expansion(instr):
                return self.total(body)
            case ops.Map():
                return self.total(op.to_apply) * _size(instr)
            case ops.Reduce():
                return self.total(op.to_apply) * max(_size(operands[0]) - _size(instr), 0)
            case ops.ReduceWindow():
                return self.total(op.to_apply) * _window_steps(instr)
            case ops.SelectAndScatter():
                choices = math.prod(w.size for w in op.window) - 1
                return (self.total(op.select) * choices + self.total(op.scatter)) * _size(operands[1])
            case ops.Scatter():
                return self.total(op.to_apply) * _size(operands[-1])
            case ops.Rng() | ops.RngBitGenerator():
                return Cost(transcendentals=_elements(instr))
            case _ if op.traits & Trait.TRANSCENDENTAL:
                return Cost(transcendentals=_size(instr))
        return Cost(flops=_flops(instr))


def executions(entry: Computation) -> dict[Computation, int]:
    """How often control flow enters each computation in one run, if every branch is taken.

    Computations that are applied to elements, and those of fusions, are part of their caller's cost and not listed.
    """
    counts = {entry: 1}
    for computation in reversed(reached([entry])):
        for instr in computation if computation in counts else ():
            if instr.op.traits & Trait.CONTROL_FLOW:
                for callee, times in _calls_made(instr):
                    counts[callee] = counts.get(callee, 0) + counts[computation] * times
    return counts


def call_paths(entry: Computation) -> dict[Computation, Counter[tuple[Instruction, ...]]]:
    """`executions`, told apart by the `call` instructions that lead there, outermost first."""
    paths = {entry: Counter[tuple[Instruction, ...]]({(): 1})}
    for computation in reversed(reached([entry])):
        for instr in computation if computation in paths else ():
            for callee, times in _calls_made(instr) if instr.op.traits & Trait.CONTROL_FLOW else ():
                found = paths.setdefault(callee, Counter())
                for path, count in paths[computation].items():
                    longer = (*path[-_LONGEST_PATH:], instr) if isinstance(instr.op, ops.Call) else path
                    found[longer if len(found) < _MOST_PATHS else next(iter(found))] += count * times
    return paths


def _calls_made(instr: Instruction) -> list[tuple[Computation, int]]:
    op = instr.op
    if isinstance(op, ops.While):
        trips = expected_trips(instr)
        return [(op.condition, 1), (op.body, 1)] if trips is None else [(op.condition, trips + 1), (op.body, trips)]
    times = abs(instr.operands[0].array.dims[op.dimensions[0]]) if isinstance(op, ops.Scan) else 1
    return [(callee, times) for callee in op.callees]


def _only_relabels(instr: Instruction) -> bool:
    """Whether it is a transpose whose layout keeps every element where it is."""
    if not isinstance(instr.op, ops.Transpose):
        return False
    return tuple(instr.op.dimensions[d] for d in instr.array.minor_to_major) == instr.operands[0].array.minor_to_major


def _most(costs: list[Cost]) -> Cost:
    flops, transcendentals = max(x.flops for x in costs), max(x.transcendentals for x in costs)
    return Cost(flops, transcendentals, max(x.bytes for x in costs), any(x.is_lower_bound for x in costs))


def _flops(instr: Instruction) -> int:
    op, operands = instr.op, instr.operands
    match op:
        case ops.Dot() | ops.ScaledDot() | ops.RaggedDot():
            k = math.prod(abs(operands[0].array.dims[d]) for d in op.lhs_contracting_dims)
            is_shared = isinstance(op, ops.RaggedDot) and op.lhs_ragged_dims[0] in op.lhs_contracting_dims
            return 2 * _size(instr) * k // (max(instr.array.dims[0], 1) if is_shared else 1)  # among the groups
        case ops.DotGeneral():  # only the stored elements of a sparse operand are multiplied
            sides = zip(operands, (op.lhs_contracting_dims, op.rhs_contracting_dims), strict=False)
            return 2 * _size(instr) * min(math.prod(abs(x.array.dims[d]) for d in dims) for x, dims in sides)
        case ops.Convolution():
            return 2 * _convolution_products(instr)
        case ops.Sort():
            return _size(operands[0]) * max(_size(operands[0]) - 1, 0).bit_length()
        case ops.Fft():
            return 8 * _size(operands[0]) * math.prod(max(length.bit_length() - 1, 0) for length in op.fft_length)
        case ops.TriangularSolve():
            return abs(operands[0].array.dims[-1]) * _size(operands[1])
        case ops.Cholesky():
            return abs(instr.array.dims[-1]) * _size(instr) // 3
        case ops.CustomCall():
            return lapack_flops(instr) or 0
        case ops.AllReduce() | ops.AllReduceStart():
            return _elements(instr)
    return _size(instr) if op.traits & Trait.ELEMENTWISE and not op.traits & Trait.MOVES_DATA else 0


def _convolution_products(instr: Instruction[ops.Convolution]) -> int:
    labels, result = instr.op.dim_labels, instr.array.dims
    x, kernel = (operand.array.dims for operand in instr.operands[:2])
    spatial = zip(instr.op.window, labels.input_spatial, labels.output_spatial, strict=True)
    taps = math.prod(_real_taps(window, abs(x[i]), abs(result[o])) for window, i, o in spatial)
    return abs(taps * kernel[labels.kernel_input] * result[labels.output_feature] * result[labels.output_batch])


def _real_taps(window: WindowDim, size: int, places: int) -> int:
    """How many pairs of a place and a window element meet a real element, not padding or a dilation's hole."""
    last = (size - 1) * window.lhs_dilate
    shared = math.gcd(window.stride, window.lhs_dilate)
    period = window.lhs_dilate // shared
    inverse, count = pow(window.stride // shared, -1, period), 0
    for tap in range(window.size):
        # Place p meets position p * stride + offset, which is real if it is a multiple of lhs_dilate up to `last`.
        offset = tap * window.rhs_dilate - window.low
        if offset % shared == 0:
            low, high = max(0, ceil_div(-offset, window.stride)), min(places - 1, (last - offset) // window.stride)
            first = low + (-offset // shared * inverse - low) % period
            count += max((high - first) // period + 1, 0)
    return count


def _window_steps(instr: Instruction[ops.ReduceWindow]) -> int:
    window, dims = instr.op.window, instr.shape.arrays()[0].dims
    wide = [(w, size) for w, size in zip(window, dims, strict=True) if w.size != 1 or w.low or w.high]
    if len(wide) == 1 and (w := wide[0][0]).low == w.high == wide[0][1] - 1 and w.size == 2 * w.low + 1:
        # Every place sees the whole row, so the row is reduced once.
        return _size(instr) // wide[0][1] * w.low
    return _size(instr) * (math.prod(w.size for w in window) - 1)


def _traffic(instr: Instruction) -> int:
    if isinstance(instr.op, ops.Fusion):
        body = instr.op.calls
        return sum(map(_read_from, body.parameters)) + sum(map(_written, outputs_of(body)))
    return sum(_read_by(instr, position) for position in range(len(instr.operands))) + _written(instr)


def _read_from(parameter: Instruction) -> int:
    """The users that take the whole of a fusion's parameter share one reading of it."""
    whole = _bytes([parameter])
    reads = [
        _bytes([user]) if isinstance(user.op, ops.GetTupleElement) else _read_by(user, user.operands.index(parameter))
        for user in parameter.users
    ]
    return sum(read for read in reads if read != whole) + whole * (whole in reads)


def _read_by(instr: Instruction, position: int) -> int:
    op, operands = instr.op, instr.operands
    if isinstance(op, _SELECTING) and position == 0:
        return _bytes([instr])
    if isinstance(op, ops.DynamicUpdateSlice) and position == 0:
        return 0
    if isinstance(op, ops.Scatter) and position < len(operands) // 2:
        return _bytes([operands[position + len(operands) // 2 + 1]])
    return _bytes([operands[position]])


def _written(instr: Instruction) -> int:
    """An update is taken to happen in place."""
    if isinstance(instr.op, ops.DynamicUpdateSlice):
        return _bytes(instr.operands[1:2])
    if isinstance(instr.op, ops.Scatter):
        return _bytes(instr.operands[len(instr.operands) // 2 + 1 :])
    return _bytes([instr])


# An unbounded size is -1, and counts as 1.
def _bytes(instrs: Iterable[Instruction]) -> int:
    return sum(dense_bytes(instr.shape) for instr in instrs)


def _elements(instr: Instruction) -> int:
    return sum(abs(leaf.size) for leaf in instr.shape.arrays())


def _size(instr: Instruction) -> int:
    """Of its first array."""
    return next((abs(leaf.size) for leaf in instr.shape.arrays()), 0)
