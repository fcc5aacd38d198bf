"""The point of divergence: the first instruction whose value a wrong step changed, though its operands are unchanged.

Both modules are interpreted, and the walk goes from a wrong result towards the parameters for as long as it finds a
pair of counterparts that differ. It enters a call, a branch or a loop with the values that were seen outside.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from hlo_tools.analysis.annotations import has_manual_regions
from hlo_tools.debug.bisection.findings import Divergence
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.debug.bisection.search import ModulePair
from hlo_tools.debug.differential.compare import compare
from hlo_tools.debug.execution.case import Values
from hlo_tools.errors import HloError
from hlo_tools.interpreter.control import branch_taken
from hlo_tools.interpreter.rules import Value, flatten, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.authorship import author_of
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.sources import call_stack
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds

_PLUMBING = (ops.Tuple, ops.GetTupleElement, ops.Copy, ops.Parameter)


class _Pair(NamedTuple):
    right: Instruction
    wrong: Instruction


class _Call(NamedTuple):
    """Two computations that give different results for the same arguments."""

    right: Computation
    wrong: Computation
    arguments: list[Array]
    iteration: tuple[int, ...] = ()


def diverging(change: ModulePair, oracle: Oracle) -> Divergence | None:
    """The instruction is one of the module as the user gave it, if that has one with the same value.

    There is none if a side holds only shards of the other's arrays, or has regions that cannot be entered alone.
    """
    if any(has_manual_regions(x) or not oracle.has_same_devices(x) for x in change):
        return None
    walk, path = _Walk(oracle), list[_Pair]()
    call: _Call | None = _Call(change.right.entry, change.wrong.entry, list(oracle.case.arguments))
    iterations: tuple[int, ...] = ()
    try:
        while call:
            pair, inner = walk.within(call)
            path.append(pair)
            iterations, call = iterations + call.iteration, inner
        original = walk.original(path[-1].right, change.right)
    except HloError:  # out of time, or a callee cannot run alone: report the calling instruction instead
        path, original = path or [_Pair(change.right.entry.root, change.wrong.entry.root)], None
    witnesses = [(oracle.case.module, original)] if original else []
    witnesses += [x for pair in reversed(path) for x in ((change.right, pair.right), (change.wrong, pair.wrong))]
    stacks = filter(None, (call_stack(*witness) for witness in witnesses))
    stack = min(stacks, key=lambda frames: min(author_of(x.file) for x in frames), default=[])  # the user's, if any
    return Divergence(witnesses[0][1], stack, iterations)


def _form(instr: Instruction) -> list[object]:
    return [instr.op.opcode, *(operand.shape.without_layout() for operand in instr.operands)]


class _Walk:
    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        self._check_time = oracle.deadline()
        self._program = cache(oracle.devices.program)
        self._values: Values = {}

    def within(self, call: _Call) -> tuple[_Pair, _Call | None]:
        """Where two computations diverge, and the callees to go on with if that is at a call."""
        for computation in (call.right, call.wrong):
            self._run(computation, call.arguments, self._values)
        by_name = {instr.name: instr for instr in call.wrong}
        pair = _Pair(call.right.root, call.wrong.root)
        while earlier := next(filter(self._differs, self._earlier(pair, by_name)), None):
            pair = earlier
        pair = _Pair(self._producer(pair), pair.wrong)
        return pair, self._callees(pair)

    def _earlier(self, pair: _Pair, by_name: dict[str, Instruction]) -> Iterator[_Pair]:
        """Counterparts have the same name or, where a name has gone, the same place among the operands of like ops."""
        right, wrong = pair
        if _form(right) == _form(wrong):
            for instr, other in zip(right.operands, wrong.operands, strict=True):
                if not isinstance(instr.op, ops.Parameter):
                    yield _Pair(instr, by_name.get(instr.name, other))
        for instr in post_order(right.operands, lambda x: x.operands):
            if instr.name in by_name and not isinstance(instr.op, ops.Parameter):
                yield _Pair(instr, by_name[instr.name])

    def _differs(self, pair: _Pair) -> bool:
        """Values of different shapes are not counterparts: a rewrite has rearranged them."""
        if pair.right.shape.without_layout() is not pair.wrong.shape.without_layout():
            return False
        return all(x in self._values for x in pair) and not self._close(*(self._values[x] for x in pair))

    def _close(self, right: Value, wrong: Value) -> bool:
        return not compare(flatten(wrong), flatten(right), self._oracle.bounds)

    def _producer(self, pair: _Pair) -> Instruction:
        """Tuples and copies compute nothing, so look through them to what made the array that differs."""
        instr, index = pair.right, list[int]()
        if self._differs(pair) and isinstance(instr.op, ops.Tuple):
            parts = zip(self._values[instr], self._values[pair.wrong], strict=True)
            index = [next(i for i, part in enumerate(parts) if not self._close(*part))]
        while isinstance(instr.op, _PLUMBING) and instr.operands:
            if isinstance(instr.op, ops.GetTupleElement):
                index.append(instr.op.index)
            if isinstance(instr.op, ops.Tuple) and not index:
                break
            instr = instr.operands[index.pop() if isinstance(instr.op, ops.Tuple) else 0]
        return pair.right if isinstance(instr.op, ops.Parameter) else instr

    def _callees(self, pair: _Pair) -> _Call | None:
        right, wrong = pair
        operands, others = (tuple(self._values.get(x) for x in instr.operands) for instr in pair)
        if type(right.op) is not type(wrong.op) or not self._differs(pair) or not self._close(operands, others):
            return None
        match right.op:
            case ops.Call() | ops.Fusion():
                return _Call(right.op.callees[0], wrong.op.callees[0], flatten(operands))
            case ops.Conditional():
                selectors = flatten(operands)[0].reshape(-1)  # one for each device
                chosen, *rest = {branch_taken(selector, len(operands) - 1) for selector in selectors}
                if rest:
                    return None
                return _Call(right.op.callees[chosen], wrong.op.callees[chosen], flatten(operands[1 + chosen]))
            case ops.While():
                return self._wrong_iteration(right.op, wrong.op, flatten(operands))
        return None

    def _wrong_iteration(self, right: ops.While, wrong: ops.While, state: list[Array]) -> _Call | None:
        """Both bodies get the right state each time. If they never diverge, the loop as a whole is what differs."""
        iteration = 0
        while True:
            continues = self._run(right.condition, state)
            if not self._close(continues, self._run(wrong.condition, state)):
                return _Call(right.condition, wrong.condition, state, (iteration,))
            if not continues.all():
                return None
            following = self._run(right.body, state)
            if not self._close(following, self._run(wrong.body, state)):
                return _Call(right.body, wrong.body, state, (iteration,))
            state, iteration = flatten(following), iteration + 1

    def original(self, instr: Instruction, module: Module) -> Instruction | None:
        """Passes and imports rename instructions, so it is sought by its value, among those with its opcode."""
        given = self._oracle.case.module
        if module is given or instr not in self._values:
            return instr if module is given else None
        devices, found = self._oracle.devices, defaultdict[Instruction, set[int]](set)
        expected = devices.lists(flatten(self._values[instr]))

        def watch(id: int, other: Instruction, value: Value) -> None:
            if other.op.opcode == instr.op.opcode and self._close(tuple(expected[id]), value):
                found[other].add(id)

        self._interpret(given.entry, self._oracle.case.arguments, watch)
        alike = [other for other, ids in found.items() if len(ids) == devices.grid.size]
        return max(alike, key=lambda x: (x.name == instr.name, x.metadata == instr.metadata), default=None)

    def _run(self, computation: Computation, arguments: Sequence[Array], kept: Values | None = None) -> Value:
        seen = [Values() for _ in range(self._oracle.devices.grid.size)]

        def watch(id: int, instr: Instruction, value: Value) -> None:
            if kept is not None and instr.parent is computation:
                seen[id][instr] = value

        results = self._interpret(computation, arguments, watch)
        if kept is not None:
            kept |= self._oracle.devices.stacked_values(seen)
        return unflatten(computation.root.shape, iter(results))

    def _interpret(
        self, computation: Computation, arguments: Sequence[Array], watch: Callable[[int, Instruction, Value], None]
    ) -> list[Array]:
        """`watch` gets the id of a device, and what the interpreter computes there."""

        def run(own: list[Array], feeds: Feeds, device: Device) -> list[Array]:
            def timed_watch(instr: Instruction, value: Value) -> None:
                self._check_time(instr, value)
                watch(device.id, instr, value)

            return self._program(computation).run(own, feeds, timed_watch, device)

        devices = self._oracle.devices
        return devices.stacked(devices.interpret(arguments, self._oracle.feeds(), run))
