"""The host-driven executor: Python walks through a program's commands, and the arrays stay on the device."""

from __future__ import annotations

import array
import itertools
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_tools._forks import hold_during_forks
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sizes import round_up
from hlo_tools.ir.types import PRED, Array, ElementType
from hlo_tools.runtime.commands import Case, HostStep, Launch, While, commands_of
from hlo_tools.runtime.device_buffer import DeviceBuffer
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.runtime.host.functions import HostFunction
from hlo_tools.runtime.memory import ALLOCATION_ALIGNMENT, Memory, require_memory, total_bytes
from hlo_tools.runtime.program import COPY, Program, Space

# Starts a kernel function, given the table of addresses and the slot at which its own begin.
Launcher = Callable[[Sequence[int], int], None]

_KEPT_FRAMES = 4  # a loop that feeds results back as arguments alternates between two sets of addresses


class Frame:
    """The table of one run at a time. It is kept, so that a run on the same buffers finds it ready."""

    def __init__(self, table: Iterable[int], buffer_count: int) -> None:
        self.table = array.array("Q", table)
        self.addresses = (0,) * buffer_count  # of the arena, the arguments and the results
        self.prepared: dict[object, Any] = {}  # what a subclass has built from the table

    def bind(self, addresses: tuple[int, ...], users: Sequence[Sequence[tuple[int, int]]]) -> None:
        """`users` has, for each buffer, the slots that point into it and their offsets."""
        for old, new, slots in zip(self.addresses, addresses, users, strict=True):
            if old != new:
                for slot, offset in slots:
                    self.table[slot] = new + offset
        self.addresses = addresses


class HostDrivenExecutor:
    """Constants lie in one buffer. Each run has an arena, and a buffer for each argument and result."""

    def __init__(self, program: Program[Any], memory: Memory, launchers: Mapping[str, Launcher]) -> None:
        self.program, self.memory, self._launchers = program, memory, launchers
        self.temp_bytes = program.arena_bytes + program.scratch_bytes
        self._commands: Sequence[Any] = commands_of(program.steps)
        self._host_functions = [(HostFunction(call.instr), call.slot) for call in program.host_calls]
        self._result_plan = [(x.nbytes, donor) for x, donor in zip(program.results, program.donations, strict=True)]
        offsets, constant_bytes = _end_to_end(x.nbytes for x in program.constants)
        self._constants = DeviceBuffer(memory, constant_bytes)
        for offset, data in zip(offsets, program.constants, strict=True):
            memory.upload(self._constants.address + offset, np.ascontiguousarray(data).reshape(-1).view(np.uint8))
        self._fixed_table = [
            self._constants.address + offsets[at] if space == Space.CONSTANT else at for space, at in program.table
        ]
        self._users = _slots_by_buffer(program)
        self._idle_frames: dict[tuple[int, ...], Frame] = {}  # by their addresses, the least recently used first
        self._lock = threading.Lock()
        hold_during_forks(self._lock)

    def run(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        return self.run_on(Device(), args, feeds or Feeds())

    def run_on(self, device: Device, args: list[Array], feeds: Feeds) -> list[Array]:
        shapes = self.program.results
        require_memory(total_bytes(shapes), f"the results of {self.program.name}")
        # The device has its own copy of each argument, so a result may always overwrite the argument it aliases.
        results = self.enqueue([DeviceBuffer.holding(self.memory, x) for x in args], range(len(args)), feeds, device)
        self.memory.synchronize()
        return [buffer.read(shape) for buffer, shape in zip(results, shapes, strict=True)]

    def enqueue(
        self,
        args: Sequence[DeviceBuffer],
        donated: Container[int] = (),
        feeds: Feeds | None = None,
        device: Device | None = None,
    ) -> list[DeviceBuffer]:
        """Start a run on buffers in `memory`. It waits only for a host step, or for a loop that may never end.

        An argument whose number is in `donated` may be overwritten, and come back as a result.
        """
        memory = self.memory
        if donated and len(set(args)) < len(args):
            donated = [n for n, x in enumerate(args) if n in donated and args.count(x) == 1]
        arena = DeviceBuffer(memory, self.program.arena_bytes)
        results = [
            args[donor] if donor is not None and donor in donated else DeviceBuffer(memory, nbytes)
            for nbytes, donor in self._result_plan
        ]
        frame = self._take_frame(tuple([x.address for x in (arena, *args, *results)]))
        self._walk(self._commands, frame, feeds, device)
        with self._lock:
            self._idle_frames[frame.addresses] = frame
        return results

    def _take_frame(self, addresses: tuple[int, ...]) -> Frame:
        with self._lock:
            if frame := self._idle_frames.pop(addresses, None):
                return frame
            if len(self._idle_frames) >= _KEPT_FRAMES:
                frame = self._idle_frames.pop(next(iter(self._idle_frames)))
        frame = frame or Frame(self._fixed_table, len(self._users))
        frame.bind(addresses, self._users)
        return frame

    def _walk(self, commands: Sequence[Any], frame: Frame, feeds: Feeds | None, device: Device | None) -> None:
        table, blocks = frame.table, [iter(commands)]
        while blocks:
            match command := next(blocks[-1], None):
                case None:
                    blocks.pop()
                case While():
                    blocks.append(self._iterations(command, table, device))
                case Case():
                    blocks.append(iter(command.branch_for(self._scalar(command.type, table[command.slot]))))
                case HostStep():
                    feeds, device = feeds or Feeds(), device or Device()
                    self._call_host(*self._host_functions[command.call], table, feeds, device)
                case _:
                    self._launch(command, frame, device)

    def _iterations(self, loop: While, table: Sequence[int], device: Device | None) -> Iterator[Any]:
        for _ in itertools.count() if loop.trips is None else range(loop.trips):
            if loop.trips is None:
                yield from loop.condition
                if not self._scalar(PRED, table[loop.slot]):
                    return
            yield from loop.body
            if device:
                device.checkpoint()

    def _launch(self, command: Launch, frame: Frame, device: Device | None) -> None:
        if command.function != COPY:
            self._launchers[command.function](frame.table, command.slot)
            return
        source, to, nbytes = frame.table[command.slot : command.slot + 3]
        if source != to:  # a result may lie where its argument does
            self.memory.copy(to, source, nbytes)

    def _call_host(self, function: HostFunction, slot: int, table: Sequence[int], feeds: Feeds, device: Device) -> None:
        middle = slot + len(function.operands)
        values = function.values(self._download(function.operands, table[slot:middle]), feeds, device)
        for at, (shape, value) in enumerate(zip(function.results, values, strict=True), middle):
            result = np.empty(shape.dims, shape.type.dtype)
            result[...] = value
            self.memory.upload(table[at], result)

    def _scalar(self, type: ElementType, address: int) -> int:
        """Reading it waits for the device."""
        value = np.empty(1, type.dtype)
        self.memory.download(value, address)
        return int(value[0])

    def _download(self, shapes: Sequence[ArrayShape], addresses: Sequence[int]) -> list[Array]:
        arrays = [np.empty(shape.dims, shape.type.dtype) for shape in shapes]
        for values, address in zip(arrays, addresses, strict=True):
            self.memory.download(values, address)
        return arrays


def buffer_number(program: Program[Any], slot: int) -> int | None:
    """The position, in a frame's `addresses`, of the buffer that a slot points into. None if the slot is fixed."""
    space, at = program.table[slot]
    return {Space.ARENA: 0, Space.ARGUMENT: 1 + at, Space.RESULT: 1 + len(program.argument_bytes) + at}.get(space)


def _slots_by_buffer(program: Program[Any]) -> list[list[tuple[int, int]]]:
    users: list[list[tuple[int, int]]] = [[] for _ in range(1 + len(program.argument_bytes) + len(program.results))]
    for slot, (space, at) in enumerate(program.table):
        if (number := buffer_number(program, slot)) is not None:
            users[number].append((slot, at if space == Space.ARENA else 0))
    return users


def _end_to_end(sizes: Iterable[int]) -> tuple[list[int], int]:
    """An aligned offset for each size, and the end of the last."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(round_up(end, ALLOCATION_ALIGNMENT) if size else 0)
        end = max(end, offsets[-1] + size)
    return offsets, end
