"""The host-driven executor: Python walks through a program's steps, and the arrays stay on the device."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sizes import round_up
from hlo_tools.ir.types import PRED, S32, Array, ElementType
from hlo_tools.runtime.device_buffer import DeviceBuffer
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.runtime.host.functions import HostFunction
from hlo_tools.runtime.memory import ALLOCATION_ALIGNMENT, Memory, require_memory, total_bytes
from hlo_tools.runtime.program import COPY, FINISHED, Action, Program, Space

# Starts a kernel function, given the table of addresses and the slot at which its own begin.
Launcher = Callable[[list[int], int], None]


class HostDrivenExecutor:
    """Constants lie in one buffer. Each run has an arena, and a buffer for each argument and result."""

    def __init__(self, program: Program[Any], driver: Memory, launchers: Mapping[str, Launcher]) -> None:
        self.program, self.memory = program, driver
        self._steps, self._driver, self._launchers = program.steps, driver, launchers
        self._host_functions = [(HostFunction(call.instr), call.slot) for call in program.host_calls]
        self._constant_offsets, constant_bytes = _end_to_end(map(len, program.constants), 0)
        self._constants = DeviceBuffer(driver, constant_bytes)
        for offset, data in zip(self._constant_offsets, program.constants, strict=True):
            driver.upload(self._constants.address + offset, np.frombuffer(data, np.uint8))
        self.temp_bytes = program.arena_bytes + program.scratch_bytes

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
        """Start a run on buffers in `memory`, and wait for the device only where a step needs to.

        An argument whose number is in `donated` may be overwritten, and come back as a result.
        """
        results = [
            args[donor] if donor is not None and donor in donated else DeviceBuffer(self.memory, shape.nbytes)
            for shape, donor in zip(self.program.results, self.program.donations, strict=True)
        ]
        arena = DeviceBuffer(self.memory, self.program.arena_bytes)
        listed = {
            Space.CONSTANT: [self._constants.address + offset for offset in self._constant_offsets],
            Space.ARGUMENT: [x.address for x in args],
            Space.RESULT: [x.address for x in results],
        }
        bases = {Space.NUMBER: 0, Space.ARENA: arena.address}
        table = [listed[space][at] if space in listed else bases[space] + at for space, at in self.program.table]
        self._run_steps(table, feeds or Feeds(), device or Device())
        return results

    def _run_steps(self, table: list[int], feeds: Feeds, device: Device) -> None:
        position = 0
        while True:
            step = self._steps[position]
            position += 1
            if isinstance(step.target, str):
                self._launch(step.target, table, step.slot)
            elif step.action is Action.BRANCH:
                position = position if self._scalar(PRED, table[step.slot]) else step.target
            elif step.action is Action.SWITCH:
                branch = self._scalar(S32, table[step.slot])
                position += branch if 0 <= branch < step.amount else step.amount
            elif step.action is Action.JUMP:
                device.checkpoint()
                position = step.target
            elif step.target == FINISHED:
                return
            else:
                self._call_host(*self._host_functions[step.target - 1], table, feeds, device)

    def _launch(self, function: str, table: list[int], slot: int) -> None:
        if function != COPY:
            self._launchers[function](table, slot)
            return
        source, to, nbytes = table[slot : slot + 3]
        if source != to:  # a result may lie where its argument does
            self._driver.copy(to, source, nbytes)

    def _call_host(self, function: HostFunction, slot: int, table: list[int], feeds: Feeds, device: Device) -> None:
        middle = slot + len(function.operands)
        values = function.values(self._download(function.operands, table[slot:middle]), feeds, device)
        for at, (shape, value) in enumerate(zip(function.results, values, strict=True), middle):
            array = np.empty(shape.dims, shape.type.dtype)
            array[...] = value
            self._driver.upload(table[at], array)

    def _scalar(self, type: ElementType, address: int) -> int:
        """Reading it waits for the device."""
        value = np.empty(1, type.dtype)
        self._driver.download(value, address)
        return int(value[0])

    def _download(self, shapes: Sequence[ArrayShape], addresses: Sequence[int]) -> list[Array]:
        arrays = [np.empty(shape.dims, shape.type.dtype) for shape in shapes]
        for array, address in zip(arrays, addresses, strict=True):
            self._driver.download(array, address)
        return arrays


def _end_to_end(sizes: Iterable[int], end: int) -> tuple[list[int], int]:
    """An aligned offset after `end` for each size, and the new end."""
    offsets = []
    for size in sizes:
        offsets.append(round_up(end, ALLOCATION_ALIGNMENT) if size else 0)
        end = max(end, offsets[-1] + size)
    return offsets, end
