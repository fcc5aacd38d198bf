"""How much memory is live as a module runs, estimated for any module: at any stage, and for any device.

Instructions run in the order in which they are listed. An array lives from the instruction that makes it to its last
reader, and an update or an elementwise operation writes over an operand that it is the last to read.

Arguments that are not donated live throughout, and arrays in host memory, `S(5)`, do not count. Loops, branches and
calls are followed. With no schedule, a reshape is free, and so is a broadcast or iota that only elementwise operations
read.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlo_tools.analysis.dataflow import Dataflow, HloValue, Update
from hlo_tools.analysis.leaves import arrays_at
from hlo_tools.analysis.liveness import donations
from hlo_tools.analysis.tiles import is_on_host, stored_bytes
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FusionKind
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape, ShapeIndex

_ANNOTATIONS = ("Sharding", "xla.sdy.", "annotate_device_placement", "LayoutConstraint")  # targets that copy nothing
_RUNS_CALLEES = (ops.Call, ops.While, ops.Conditional)
_UPDATES = (ops.DynamicUpdateSlice, ops.Scatter, ops.AllReduce, ops.AllReduceStart, ops.Sort)
# An asynchronous operation starts with a tuple, which holds its operands and its result at these places.
_OPERANDS_AT = {ops.AsyncStart: 0, ops.AllGatherStart: 0, ops.CollectivePermuteStart: 0, ops.CopyStart: 1, ops.Send: 0}
_RESULT_AT: dict[type, ShapeIndex] = {
    ops.AsyncDone: (1,),
    ops.AllGatherDone: (1,),
    ops.CollectivePermuteDone: (1,),
    ops.CopyDone: (0,),
    ops.RecvDone: (0,),
    ops.AllReduceDone: (),
    ops.Domain: (),
}


@dataclass(eq=False, slots=True)
class Span:
    """Memory that is in use from time `first` to time `last`, both included."""

    instr: Instruction
    shape: ArrayShape | None  # None for a kernel's workspace
    kind: str  # argument, result, constant, temporary, loop state or workspace
    nbytes: int
    first: int
    last: int
    leaf: int = 0  # which array of the instruction's result it holds


class Peak(NamedTuple):
    path: list[Instruction]  # in the entry, then in the loop, branch or call that runs there, and so on
    live: list[Span]


def live_bytes(spans: Sequence[Span], length: int) -> list[int]:
    """At each time."""
    steps = [0] * (length + 1)
    for span in spans:
        steps[span.first] += span.nbytes
        steps[span.last + 1] -= span.nbytes
    return list(itertools.accumulate(steps[:length]))


class MemoryUse:
    def __init__(self, module: Module) -> None:
        order = post_order([module.entry], _control_flow_callees)
        bodies = {x.op.body for computation in order for x in computation if isinstance(x.op, ops.While)}
        timelines: dict[Computation, _Timeline] = {}
        for computation in order:
            timelines[computation] = _Timeline(module, computation, timelines, computation in bodies)
        self._entry = timelines[module.entry]
        self._constants = [span for timeline in timelines.values() for span in timeline.constants]
        constant_bytes = sum(span.nbytes for span in self._constants)
        self.curve = {instr: n + constant_bytes for instr, n in zip(self._entry.order, self._entry.curve, strict=True)}
        self.peak_bytes = max(self.curve.values())

    def peak(self) -> Peak:
        path, live = [], list(self._constants)
        timeline: _Timeline | None = self._entry
        while timeline is not None:
            time = timeline.curve.index(max(timeline.curve))
            path.append(timeline.order[time])
            inner, replaced = timeline.inner.get(time, (None, []))
            left_out = set(replaced)
            live += [span for span in timeline.spans if span.first <= time <= span.last and span not in left_out]
            timeline = inner
        return Peak(path, live)


def _control_flow_callees(computation: Computation) -> list[Computation]:
    return [callee for instr in computation if isinstance(instr.op, _RUNS_CALLEES) for callee in instr.op.callees]


class _Timeline(Dataflow):
    """One computation. Its parameters are its caller's to count, except for the changing state of a loop."""

    def __init__(
        self, module: Module, computation: Computation, callees: Mapping[Computation, _Timeline], is_body: bool
    ) -> None:
        self._is_fused = module.is_scheduled
        super().__init__(computation, callees)
        self._time = {instr: time for time, instr in enumerate(self.order)}
        self._spans = {value: self._span(value) for value in self.values() if value.is_computed}
        self.constants = [self._span(x, "constant") for x in self.values() if isinstance(x.instr.op, ops.Constant)]
        self._kept: set[HloValue] = set(self.results)  # what nothing may write over
        if computation is module.entry:
            self._add_arguments(set(donations(module, self).values()))
        elif is_body:
            self._add_state()
        for value in self._kept & self._spans.keys():
            self._spans[value].last = len(self.order) - 1
        self._write_in_place()
        self.spans = [span for span in self._spans.values() if span.nbytes and span.first <= span.last]
        self.curve = live_bytes(self.spans, len(self.order))
        self.inner: dict[int, tuple[_Timeline, list[Span]]] = {}  # by time: a callee, and the spans that it counts
        self._add_callees(callees)

    def _forwarded(self, instr: Instruction) -> tuple[HloValue, ...] | None:
        if (index := _RESULT_AT.get(type(instr.op))) is not None:
            held, leaves = self.held[instr.operands[0]], arrays_at(instr.operands[0].shape, index)
            if len(leaves) == len(instr.shape.arrays()):
                for value in held:  # the operands are needed until now
                    value.readers[instr] = None
                return held[leaves.start : leaves.stop]
        if not self._is_fused and _is_never_stored(instr):
            return tuple(self.inputs(instr))
        return super()._forwarded(instr)

    def _define(self, instr: Instruction, callees: Mapping[Computation, Dataflow]) -> tuple[HloValue, ...]:
        held = list(super()._define(instr, callees))
        if (position := _OPERANDS_AT.get(type(instr.op))) is not None:
            leaves, inputs = arrays_at(instr.shape, (position,)), self.inputs(instr)
            if len(leaves) == len(inputs):
                held[leaves.start : leaves.stop] = inputs
                self.defined[instr] = [value for value in held if value.instr is instr]
        elif isinstance(instr.op, ops.CustomCall):
            for output, number, index in instr.op.output_to_operand_aliasing:
                operand = instr.operands[number]
                for new, old in zip(arrays_at(instr.shape, output), arrays_at(operand.shape, index), strict=False):
                    self.updates.setdefault(instr, []).append(Update(held[new], self.held[operand][old], number, old))
        return tuple(held)

    def _span(self, value: HloValue, kind: str = "temporary") -> Span:
        is_free = is_on_host(value.shape) or (not self._is_fused and _is_generated(value.instr))
        first, last = self._time[value.instr], self._time[next(reversed(value.readers), value.instr)]
        return Span(
            value.instr, value.shape, kind, 0 if is_free else stored_bytes(value.shape), first, last, value.leaf
        )

    def _add_arguments(self, donated: set[int]) -> None:
        for value in self._kept & self._spans.keys():
            self._spans[value].kind = "result"
        for number, value in enumerate(self.parameters):
            span = self._spans[value] = self._span(value, "argument")
            span.first = 0
            if number not in donated:
                self._kept.add(value)

    def _add_state(self) -> None:
        for leaf in self.changing_state():
            old, new = self.parameters[leaf], self.results[leaf]
            span = self._spans[old] = self._span(old, "loop state")
            span.first = 0
            span.instr, span.leaf = new.instr, new.leaf  # the parameter's name is the same for all of the state
            if new.is_computed:
                self._spans[new].kind = "loop state"

    def _write_in_place(self) -> None:
        """The span of an overwritten value ends just before that of its successor starts."""
        for instr in self.defined:
            time, placed = self._time[instr], set()
            for new, old in self._overwrites(instr):
                span = self._spans.get(old)
                if span and span.nbytes and span.last == time and new not in placed and old not in self._kept:
                    span.last -= 1
                    placed.add(new)

    def _overwrites(self, instr: Instruction) -> Iterator[tuple[HloValue, HloValue]]:
        op = instr.op
        if instr in self.updates:
            yield from ((update.new, update.old) for update in self.updates[instr])
        elif isinstance(op, _UPDATES):
            yield from zip(self.defined[instr], self.inputs(instr), strict=False)
        elif op.traits & Trait.ELEMENTWISE or (isinstance(op, ops.Fusion) and op.kind is FusionKind.LOOP):
            inputs = self.inputs(instr)
            yield from ((new, old) for new in self.defined[instr] for old in inputs if old.shape is new.shape)

    def _add_callees(self, callees: Mapping[Computation, _Timeline]) -> None:
        for instr, values in self.defined.items():
            if isinstance(instr.op, _RUNS_CALLEES):
                time, made = self._time[instr], [self._spans[value] for value in values]
                base = self.curve[time]
                if isinstance(instr.op, ops.While):  # what fills an array says more about it than the loop does
                    for value, span in zip(values, made, strict=True):
                        filler = callees[instr.op.body].results[value.leaf]
                        span.instr, span.leaf = filler.instr, filler.leaf
                for callee in instr.op.callees:
                    # A callee counts its own results, but those of a loop are not those of its condition.
                    replaced = [] if isinstance(instr.op, ops.While) and callee is instr.op.condition else made
                    total = base - sum(span.nbytes for span in replaced) + max(callees[callee].curve)
                    if total > self.curve[time]:
                        self.curve[time], self.inner[time] = total, (callees[callee], replaced)


def _is_never_stored(instr: Instruction) -> bool:
    """Whether every compiler would read its operand in its place."""
    op = instr.op
    if isinstance(op, ops.CustomCall):
        is_same = len(instr.operands) == 1 and instr.shape.without_layout() is instr.operands[0].shape.without_layout()
        return is_same and op.custom_call_target.startswith(_ANNOTATIONS)
    return isinstance(op, ops.Reshape) or (isinstance(op, ops.Broadcast) and _feeds_only_fusible(instr))


def _is_generated(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.Iota) and _feeds_only_fusible(instr)


def _feeds_only_fusible(instr: Instruction) -> bool:
    return bool(instr.users) and all(x.op.traits & Trait.ELEMENTWISE for x in instr.users)
