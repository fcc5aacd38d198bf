"""A module with its arguments, and the values that the interpreter computes from them."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from hlo_tools.analysis.devices import grid_of
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.debug.execution.interpreting import deadline
from hlo_tools.errors import HloError
from hlo_tools.interpreter.rules import Value
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.runtime.distributed.devices import Device, Grid
from hlo_tools.runtime.feeds import Feeds

Values = dict[Instruction, Value]

_ONE_DEVICE = Grid()


class _SeenEnough(Exception):
    """Stops the interpreter early."""


@dataclass(frozen=True, eq=False)
class Case:
    """A verified module, and the array leaves of its arguments. The methods raise HloError if they cannot run it."""

    module: Module
    arguments: Sequence[Array]
    grid: Grid = _ONE_DEVICE  # the devices that take arguments of their own; with several, arrays have a device axis
    identities: tuple[str, ...] = ()  # the custom-call targets that only pass their operands on

    @staticmethod
    def of(module: Module, arguments: Sequence[Array], options: Options) -> Case:
        return Case(module, arguments, Devices.of(module, options).grid, options.identity_custom_calls)

    def with_module(self, edited: Module, arguments: Sequence[Array]) -> Case:
        """A case for the same devices. The edited module is marked as such, since it may have lost its collectives."""
        if self.devices.are_several:
            edited.replica_count, edited.num_partitions = grid_of(self.module)
        if self.grid.partitions > 1 and not edited.entry.name.endswith("_spmd"):
            edited.entry.name += "_spmd"
        return Case(edited, arguments, self.grid, self.identities)

    @property
    def devices(self) -> Devices:
        return Devices(self.module, self.grid, self.identities)

    @property
    def instruction_count(self) -> int:
        return sum(map(len, self.module.computations()))

    def values(self, wanted: Collection[Instruction], execution: int = 1, seconds: float = math.inf) -> Values:
        """The value of each instruction when it runs for the given time, counted from 1, if it runs that often."""
        return self.devices.stacked_values(self.values_by_device(wanted, execution, seconds))

    def values_by_device(
        self, wanted: Collection[Instruction], execution: int = 1, seconds: float = math.inf
    ) -> list[Values]:
        """Like `values`, for each device that runs."""
        entry, originals = self.module.entry, {instr: instr for instr in wanted}
        if all(instr.parent is entry for instr in wanted):
            # What they do not depend on may be slow, or beyond the interpreter.
            entry = entry.clone()
            originals = {
                new: old for new, old in zip(entry, self.module.entry.post_order(), strict=True) if old in originals
            }
            entry.root = Builder(entry).tuple_of(originals)
        counts, found = Counter[tuple[int, Instruction]](), [Values() for _ in range(self.devices.running.size)]

        def watch(id: int, instr: Instruction, value: Value) -> None:
            if instr in originals:
                counts[id, instr] += 1
                if counts[id, instr] == execution:
                    found[id][originals[instr]] = value
                    if len(found[id]) == len(originals):
                        raise _SeenEnough

        if originals:
            self._run(entry, watch, seconds)
        return found

    def trips(self, limit: float = math.inf, seconds: float = math.inf) -> Counter[Computation]:
        """How often each loop's body runs on the first device. It is an error if all together run over `limit`."""
        bodies = {x.op.body.root: x.op.body for x in self.module.instructions() if isinstance(x.op, ops.While)}
        counts = Counter[Computation]()

        def watch(id: int, instr: Instruction, value: Value) -> None:
            if id == 0 and instr in bodies:
                counts[bodies[instr]] += 1
                if counts.total() > limit:
                    raise HloError(f"the loops run more than {limit} times")

        if bodies:
            self._run(self.module.entry, watch, seconds)
        return counts

    def _run(self, entry: Computation, watch: Callable[[int, Instruction, Value], None], seconds: float) -> None:
        program, check_time = self.devices.program(entry), deadline(seconds)

        def run(arguments: list[Array], feeds: Feeds, device: Device) -> None:
            def timed_watch(instr: Instruction, value: Value) -> None:
                watch(device.id, instr, value)
                check_time()

            with contextlib.suppress(_SeenEnough):
                program.run(arguments, feeds, timed_watch, device)

        has_infeed = any(isinstance(instr.op, ops.Infeed) for instr in self.module.instructions())
        feeds = FakeData(self.module).feeds(1) if has_infeed else Feeds()  # what run-hlo-module feeds first
        self.devices.interpret(self.arguments, feeds, run)
