"""Finding the instruction that made a NaN or an infinity which reaches the output.

This is taint tracking: the interpreter runs the module, and each such element carries a tag that says where it was
made. A tag ends with its element, so one that a `select` masks, a `slice` drops or `exp` makes 0 is never reported.

Past an operation that combines many elements, such as a dot, the instruction is still exact, but the index may be that
of another element which it spoiled. A module with manual regions is partitioned first, so its indices are a shard's.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from hlo_tools.debug.execution.devices import Devices
from hlo_tools.debug.execution.interpreting import with_library_calls
from hlo_tools.debug.nans.findings import CallFrame, NanFinding, NanOrigin, ValueRange
from hlo_tools.interpreter.evaluator import Evaluator, evaluate_op
from hlo_tools.interpreter.numbers import element_type, widen
from hlo_tools.interpreter.rules import PreparedRule, Run, Value, flatten, step_for, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import S64, Array
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds

_CALLS = (ops.Call, ops.Fusion, ops.While, ops.Conditional, ops.AsyncDone)
RECEIVERS = (ops.Collective, ops.AllReduceDone, ops.AllGatherDone, ops.CollectivePermuteDone, ops.RecvDone)
_UNTAGGED = np.iinfo(np.int64).max  # so that the least of several tags is the oldest real one


@dataclass(frozen=True)
class _Event:
    """The elements of one array that one execution of an instruction made. Their tags count up from `first`."""

    first: int
    instr: Instruction
    frames: tuple[CallFrame, ...]
    dims: tuple[int, ...]
    positions: Array
    values: Array
    operands: list[Array | ValueRange]
    causes: Array


def trace_on_devices(
    devices: Devices,
    arguments: Sequence[Array],
    feeds: Feeds,
    *,
    only_nans: bool = False,
    watch: Callable[[], None] = lambda: None,
) -> list[NanFinding]:
    """Each origin once, as the first device saw it. On a device that receives a NaN, the collective is its origin."""
    if devices.running != devices.grid:  # a tag cannot follow its element into a manual region and out again
        devices, arguments = devices.partitioned(arguments)
    trace_one = partial(trace_nan, devices.module, identities=devices.identities, only_nans=only_nans, watch=watch)
    traces = devices.interpret(arguments, feeds, trace_one)
    if not devices.are_several:
        return traces[0]
    if not any(name.startswith(("result", "outfeed")) for trace in traces for x in trace for name in x.outputs):
        return []  # whatever was sent is dropped on arrival
    found: dict[Instruction, NanFinding] = {}
    for id, trace in enumerate(traces):
        for finding in trace:
            outputs = found.setdefault(finding.origin.instr, NanFinding(finding.origin, {})).outputs
            outputs.update({f"{name} on device {id}": count for name, count in finding.outputs.items()})
    return sorted(found.values(), key=lambda x: isinstance(x.origin.instr.op, RECEIVERS))


def trace_nan(
    module: Module,
    arguments: Sequence[Array],
    feeds: Feeds | None = None,
    device: Device | None = None,
    identities: Collection[str] = (),
    *,
    only_nans: bool = False,
    watch: Callable[[], None] = lambda: None,
) -> list[NanFinding]:
    """The origins of all that is not finite in the results and outfeeds of a verified module, earliest first.

    `watch` is called before each instruction, and may raise an error to end the run.
    """
    tracer = _Tracer(module.entry, identities, is_nan if only_nans else not_finite, watch)
    arguments = [x.view() for x in arguments]  # each an object of its own
    owners = [parameter for parameter in module.entry.parameters for _ in parameter.shape.arrays()]
    for parameter, argument in zip(owners, arguments, strict=True):
        tracer.tag_all(parameter, argument)
    results = tracer.run(arguments, feeds, None, device)
    return tracer.findings([*((f"result {i}", tracer.sought_in(x)) for i, x in enumerate(results)), *tracer.outfed])


def not_finite(x: Array) -> Array:
    return np.asarray(~np.isfinite(widen(x))) if element_type(x).is_inexact else np.zeros(x.shape, bool)


def is_nan(x: Array) -> Array:
    return np.asarray(np.isnan(widen(x))) if element_type(x).is_inexact else np.zeros(x.shape, bool)


class _Tracer(Evaluator):
    """Tags are kept by the identity of their array, so they pass through tuples, calls and loops unchanged."""

    def __init__(
        self,
        entry: Computation,
        identities: Collection[str],
        is_sought: Callable[[Array], Array],
        watch: Callable[[], None],
    ) -> None:
        self._is_sought, self._watch = is_sought, watch
        self.outfed: list[tuple[str, Array]] = []
        self._tags: dict[int, Array] = {}
        self._events: list[_Event] = []
        self._firsts: list[int] = []
        self._next_tag = 0
        self._frames: list[CallFrame] = []
        self._inside = False  # of an op's own work, such as a reducer
        super().__init__(entry, with_library_calls(step_for, identities))

    def run(
        self, args: Sequence[Array], feeds: Feeds | None = None, watch: object = None, device: Device | None = None
    ) -> list[Array]:
        """The root's own arrays: filling a dynamic one up to its bound would lose its tags."""
        roots: list[Value] = []
        super().run(args, feeds, lambda instr, x: roots.append(x) if instr is self.entry.root else None, device)
        return flatten(roots[0])

    def tags_of(self, x: Array) -> Array:
        return self._tags[id(x)] if id(x) in self._tags else np.broadcast_to(np.int64(_UNTAGGED), x.shape)

    def sought_in(self, x: Array) -> Array:
        """The tags of an output's elements that are to be reported."""
        return self.tags_of(x)[self._is_sought(x)]

    def tag_all(self, instr: Instruction, x: Array) -> None:
        if not_finite(x).any():
            self._keep(instr, x, np.full(x.shape, _UNTAGGED), [])

    def findings(self, outputs: list[tuple[str, Array]]) -> list[NanFinding]:
        found: dict[Instruction, tuple[int, dict[str, int]]] = {}
        for name, tags in outputs:
            tags = np.sort(tags[tags != _UNTAGGED])
            _, starts, counts = np.unique(self._event_numbers(tags), return_index=True, return_counts=True)
            for tag, count in zip(tags[starts].tolist(), counts.tolist(), strict=True):
                earliest, affected = found.get(instr := self._event(tag).instr, (tag, {}))
                found[instr] = min(earliest, tag), affected | {name: affected.get(name, 0) + count}
        return [NanFinding(self._origin(tag), affected) for tag, affected in sorted(found.values(), key=lambda x: x[0])]

    def _step(self, instr: Instruction) -> PreparedRule:
        step = super()._step(instr)

        def traced(run: Run, *operands: Value) -> Value:
            if self._inside or isinstance(instr.op, ops.Tuple | ops.GetTupleElement):
                return step(run, *operands)
            self._watch()
            if isinstance(instr.op, _CALLS):
                return self._call(instr, step, run, operands)
            self._inside = True
            value = self._compute(instr, step, run, operands)
            self._inside = False
            return value

        return traced

    def _call(self, instr: Instruction, step: PreparedRule, run: Run, operands: tuple[Value, ...]) -> Value:
        if not isinstance(instr.op, ops.While):
            self._frames.append(CallFrame(instr, None))
            state = step(run, *operands)
        else:
            self._frames.append(CallFrame(instr, 0))
            state, iteration = operands[0], 0
            while run.call(instr.op.condition, state):
                state, iteration = run.call(instr.op.body, state), iteration + 1
                self._frames[-1] = CallFrame(instr, iteration)
        self._frames.pop()
        return state

    def _compute(self, instr: Instruction, step: PreparedRule, run: Run, operands: tuple[Value, ...]) -> Value:
        def evaluate(arrays: list[Array]) -> list[Array]:
            leaves = iter(arrays)
            return list(map(np.asarray, flatten(step(run, *(unflatten(x.shape, leaves) for x in instr.operands)))))

        arrays = flatten(operands)
        results = evaluate(arrays)
        if isinstance(instr.op, ops.Outfeed):
            self.outfed += [(f"outfeed %{instr.name}", self.sought_in(x)) for x in arrays if id(x) in self._tags]
        if run.device.grid.size > 1 and isinstance(instr.op, ops.Collective | ops.Send):
            sent = f"what %{instr.name} sends"
            self.outfed += [(sent, self.sought_in(x)) for x in arrays if id(x) in self._tags]
        for number, result in enumerate(results):
            if id(result) not in self._tags and not_finite(result).any():
                tags = self._inherited(instr, arrays, result, lambda probes, n=number: evaluate(probes)[n])  # type: ignore[misc]
                self._keep(instr, result, tags, arrays)
        return unflatten(instr.shape, iter(results))

    def _inherited(
        self, instr: Instruction, operands: list[Array], result: Array, evaluate: Callable[[list[Array]], Array]
    ) -> Array:
        """For each element that is not finite, the tag of an operand's element that it got that from."""
        tags = np.full(result.shape, _UNTAGGED)
        if isinstance(instr.op, RECEIVERS):  # one device cannot run it again
            return (
                np.where(not_finite(result), self.tags_of(operands[0]), tags) if _is_plain_all_reduce(instr) else tags
            )
        if instr.has_side_effect or not any(id(x) in self._tags for x in operands):
            return tags
        moves = instr.op.traits & Trait.MOVES_DATA or isinstance(instr.op, ops.Select)
        if moves and not self.is_dynamic:
            stand_ins = [self.tags_of(x) if element_type(x).is_inexact else x for x in operands]
            return np.array(evaluate_op(instr.op, instr.array.with_type(S64), stand_ins))
        for is_kind in (is_nan, _is_infinite):
            if not (affected := is_kind(result)).any():
                continue
            suspects = [np.where(is_kind(x), self.tags_of(x), _UNTAGGED) for x in operands]
            if not moves and _is_aligned(instr, operands, result):
                tags = np.where(affected, _least(suspects), tags)
            else:
                tags = np.where(affected, self._probed(operands, suspects, affected, evaluate, is_kind), tags)
        return tags

    def _probed(
        self,
        operands: list[Array],
        suspects: list[Array],
        affected: Array,
        evaluate: Callable[[list[Array]], Array],
        is_kind: Callable[[Array], Array],
    ) -> Array:
        """By experiment, for any op: the suspects become 1, and those of one event after another are put back."""
        events = [np.where(tags == _UNTAGGED, -1, self._event_numbers(tags)) for tags in suspects]

        def affected_by(event: int) -> Array:
            probes = [
                np.where((own < 0) | (own == event), x, np.ones((), x.dtype))
                for x, own in zip(operands, events, strict=True)
            ]
            return is_kind(evaluate(probes))

        tags, left = np.full(affected.shape, _UNTAGGED), affected & ~affected_by(-1)
        firsts = self._first_of_each_event(suspects)
        for event, tag in firsts:
            if left.any():
                hit = left & affected_by(event) if len(firsts) > 1 else left
                tags, left = np.where(hit, tag, tags), left & ~hit
        # What no single event causes, as with a maximum of infinities, goes to the first operand that has a suspect.
        return np.where(left, next((x.min() for x in suspects if (x != _UNTAGGED).any()), _UNTAGGED), tags)

    def _first_of_each_event(self, suspects: list[Array]) -> list[tuple[int, int]]:
        tags = np.unique(np.concatenate([x[x != _UNTAGGED] for x in suspects]))
        events, starts = np.unique(self._event_numbers(tags), return_index=True)
        return list(zip(events.tolist(), tags[starts].tolist(), strict=True))

    def _keep(self, instr: Instruction, result: Array, tags: Array, operands: list[Array]) -> None:
        """Give new tags to the elements that inherit none, and keep the tags for as long as the array lives."""
        new = not_finite(result) & (tags == _UNTAGGED)
        if count := int(new.sum()):
            seen: list[Array | ValueRange]
            if _is_aligned(instr, operands, result):
                seen = [np.broadcast_to(widen(x), new.shape)[new] for x in operands]
                causes = np.broadcast_to(_least([self.tags_of(x) for x in operands]), new.shape)[new]
            else:
                seen = list(map(_value_range, operands))
                causes = np.full(
                    count, _least([self.tags_of(x)[_is_infinite(x)].min(initial=_UNTAGGED) for x in operands])
                )
            first, self._next_tag = self._next_tag, self._next_tag + count
            where, values = np.flatnonzero(new), widen(result)[new]
            self._events.append(_Event(first, instr, tuple(self._frames), new.shape, where, values, seen, causes))
            self._firsts.append(first)
            tags[new] = np.arange(first, first + count)
        self._tags[id(result)] = tags
        weakref.finalize(result, self._tags.pop, id(result), None)

    def _event_numbers(self, tags: Array) -> Array:
        return np.asarray(np.searchsorted(self._firsts, tags, side="right") - 1)

    def _event(self, tag: int) -> _Event:
        return self._events[bisect.bisect(self._firsts, tag) - 1]

    def _origin(self, tag: int) -> NanOrigin:
        event = self._event(tag)
        own = tag - event.first
        index = tuple(map(int, np.unravel_index(event.positions[own], event.dims)))
        operands = tuple(x if isinstance(x, ValueRange) else x[own].item() for x in event.operands)
        value, cause = event.values[own].item(), int(event.causes[own])
        made_of_infinity = np.isnan(value) and cause != _UNTAGGED
        return NanOrigin(
            event.instr, event.frames, index, value, operands, self._origin(cause) if made_of_infinity else None
        )


def _is_plain_all_reduce(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.AllReduce) and len(instr.operands) == 1


def _is_infinite(x: Array) -> Array:
    return np.asarray(not_finite(x) & ~is_nan(x))


def _is_aligned(instr: Instruction, operands: list[Array], result: Array) -> bool:
    """Whether each element of the result comes from the same element of each operand."""
    elementwise = bool(instr.op.traits & Trait.ELEMENTWISE) or isinstance(instr.op, ops.Map)
    return elementwise and all(x.shape in ((), result.shape) for x in operands)


def _least(tags: Sequence[Array]) -> Array:
    return reduce(np.minimum, tags, np.asarray(_UNTAGGED))


def _value_range(x: Array) -> ValueRange:
    finite = widen(x)[~not_finite(x)]
    finite = np.abs(finite) if finite.dtype.kind == "c" else finite
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (np.nan, np.nan)
    return ValueRange(low, high, x.size - finite.size)
