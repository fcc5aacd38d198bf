"""The log of a run on the interpreter: each array that it computed, as a sketch, and what from."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.debug.diff.sketches import Sketch, sketch_of
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.debug.nans.findings import CallFrame
from hlo_tools.errors import HloError
from hlo_tools.interpreter.evaluator import Evaluator
from hlo_tools.interpreter.rules import Prepare, PreparedRule, Run, Value, flatten, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds

_CALLS = (ops.Call, ops.Fusion, ops.While, ops.Conditional, ops.AsyncDone)
_MOST_EVENTS = 500_000  # which take up to 1 GB
_SHOWN_ELEMENTS = 4


class Event(NamedTuple):
    """One array of one execution of an instruction."""

    instr: Instruction
    frames: tuple[CallFrame, ...]
    operands: tuple[int, ...]  # the numbers of their events
    sketch: Sketch
    head: Array  # the first elements
    size: int


class ValueLog(NamedTuple):
    events: list[Event]  # in the order of the run
    outputs: list[int]  # the event of each result, and then of each array that was fed out


def log_values(
    devices: Devices, arguments: Sequence[Array], feeds: Feeds, check_time: Callable[[], None]
) -> list[ValueLog]:
    """One for each device that runs."""
    steps = devices.steps(devices.module.entry)

    def run(own: list[Array], feeds: Feeds, device: Device) -> ValueLog:
        logger = _Logger(steps, check_time)
        program = Evaluator(devices.module.entry, logger.step_for)
        program.run([x.view() for x in own], feeds, logger.watch, device)  # each argument is an object of its own
        return ValueLog(logger.events, logger.results + logger.outfed)

    return devices.interpret(arguments, feeds, run)


class _Logger:
    """An array is known by its identity, so it passes through tuples, calls and loops as the same event."""

    def __init__(self, steps: Prepare, check_time: Callable[[], None]) -> None:
        self.events: list[Event] = []
        self.results: list[int] = []
        self.outfed: list[int] = []
        self._steps, self._check_time = steps, check_time
        self._numbers: dict[int, tuple[weakref.ref[Array], int]] = {}
        self._frames: tuple[CallFrame, ...] = ()
        self._inside = False  # of an op's own work, such as a reducer

    def step_for(self, instr: Instruction) -> PreparedRule:
        step, is_call = self._steps(instr), isinstance(instr.op, _CALLS)
        frame = (CallFrame(instr, 0 if isinstance(instr.op, ops.While) else None),) if is_call else ()

        def logged(run: Run, *operands: Value) -> Value:
            if self._inside or isinstance(instr.op, ops.Tuple | ops.GetTupleElement):
                return step(run, *operands)
            sources, outer = self._log(instr, flatten(operands)), self._frames
            self._frames, self._inside = outer + frame, not is_call
            arrays = list(map(np.asarray, flatten(step(run, *operands))))
            self._frames, self._inside = outer, False
            self._log(instr, arrays, sources)
            if isinstance(instr.op, ops.Outfeed):
                self.outfed += sources
            return unflatten(instr.shape, iter(arrays))

        return logged

    def watch(self, instr: Instruction, value: Value) -> None:
        self._check_time()
        if self._inside:
            return
        if isinstance(instr.op, ops.Parameter):
            self._log(instr, flatten(value))
        if instr.parent is None or instr is not instr.parent.root:
            return
        if not self._frames:
            self.results = list(self._log(instr, flatten(value)))
        elif (loop := self._frames[-1]).iteration is not None and instr.parent is loop.caller.op.body:
            self._frames = (*self._frames[:-1], CallFrame(loop.caller, loop.iteration + 1))

    def _log(self, instr: Instruction, arrays: list[Array], operands: tuple[int, ...] = ()) -> tuple[int, ...]:
        """The event of each array. Those that have none yet were made by `instr`."""
        for x in arrays:
            if id(x) not in self._numbers or self._numbers[id(x)][0]() is not x:
                self._numbers[id(x)] = weakref.ref(x), len(self.events)
                sketch = sketch_of(x)
                self.events.append(Event(instr, self._frames, operands, sketch, x.flat[:_SHOWN_ELEMENTS], x.size))
        if len(self.events) > _MOST_EVENTS:
            raise HloError(f"the run computes more than {_MOST_EVENTS:,} arrays")
        return tuple(self._numbers[id(x)][1] for x in arrays)
