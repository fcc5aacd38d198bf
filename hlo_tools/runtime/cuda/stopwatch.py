"""Timing each kernel of a real run on a GPU, by the device's own clock."""

from __future__ import annotations

import dataclasses
import statistics

import numpy as np

from hlo_tools.ir.types import Array
from hlo_tools.runtime.cpu.stopwatch import Reading
from hlo_tools.runtime.cuda.code import PtxCode
from hlo_tools.runtime.cuda.gpu import Gpu
from hlo_tools.runtime.cuda.gpu_executor import GpuExecutor
from hlo_tools.runtime.device_buffer import DeviceBuffer
from hlo_tools.runtime.program import FINISHED, LAP, Action, Program, Slot, Space, Step

_IDLE_LAPS, _IDLE_RUNS = 100, 5


class GpuStopwatch:
    """The counters of support.ptx's `lap`. As a kernel it can be in a graph's loop, where an event cannot."""

    def __init__(self, program: Program[PtxCode], gpu: Gpu) -> None:
        self._gpu, self._timed = gpu, program.timed
        self._cleared = np.zeros((3 + len(program.timed), 2), np.int64)
        self._buffer = DeviceBuffer.holding(gpu, self._cleared)
        self.address = self._buffer.address
        self._lap_nanoseconds = self._time_of_a_lap(program)

    def take_readings(self) -> dict[str, Reading]:
        """By name, for each instruction that ran since they were last taken."""
        return {
            name: Reading(max(0, nanoseconds - calls * self._lap_nanoseconds) / 1e9, calls)
            for name, (nanoseconds, calls) in zip(self._timed, self._take_counters().tolist(), strict=False)
            if calls
        }

    def _take_counters(self) -> Array:
        """From counter 1 on."""
        words = np.empty_like(self._cleared)
        self._gpu.download(words, self.address)
        self._gpu.upload(self.address, self._cleared)
        return words[2:]

    def _time_of_a_lap(self, program: Program[PtxCode]) -> float:
        """From a program of nothing but laps."""
        lap = Step(Action.CALL, 0, LAP)
        laps = dataclasses.replace(
            program,
            code=program.code._replace(launches={}),
            steps=[lap, *[lap._replace(slot=2)] * _IDLE_LAPS, Step(Action.RETURN, target=FINISHED)],
            table=[Slot(Space.STOPWATCH, 0), Slot(Space.NUMBER, 0), Slot(Space.STOPWATCH, 0), Slot(Space.NUMBER, 1)],
            constants=[],
            argument_bytes=[],
            results=[],
            donations=[],
            arena_bytes=0,
            timed=["lap"],
        )
        executor, times = GpuExecutor(laps, self._gpu, self.address), []
        for _ in range(_IDLE_RUNS):
            executor.enqueue([])
            times.append(int(self._take_counters()[0, 0]) / _IDLE_LAPS)
        return statistics.median(times)
