"""A module's compile time, run time and memory on a platform."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.differential.run import Side
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.formats.text import parse_module
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.isolation.child import Child
from hlo_tools.platforms.registry import find, is_built_in
from hlo_tools.platforms.xla.platform import XlaExecutable
from hlo_tools.runtime.device_buffer import DeviceBuffer
from hlo_tools.runtime.host_driven import HostDrivenExecutor
from hlo_tools.runtime.program import ALIGNMENT

Timer = Callable[[], float]  # runs something once, and gives the seconds that it took

_LEAST_RUNS = 3
_WARM_UP = "HloModule warm_up\nENTRY main {\n p = f32[4] parameter(0)\n ROOT sum = f32[4] add(p, p)\n}"


class Benchmark(NamedTuple):
    platform: str
    compile_seconds: float
    run_seconds: float  # the median
    fastest_seconds: float
    runs: int
    temp_bytes: int


class Workload:
    """A module with its arguments, which start on cache lines as those of a framework do."""

    def __init__(self, module: Module, arguments: Sequence[Array], options: Options) -> None:
        self.module = module
        self._lists = [list(map(_aligned, own)) for own in Devices.of(module, options).lists(arguments)]
        self._fake = FakeData(module)

    def timer(self, executable: Executable) -> Timer:
        """The executable has then run once, so that its memory is mapped and its threads have started."""
        run: Timer = partial(self.run, executable)
        if isinstance(inner := getattr(executable, "inner", executable), XlaExecutable):
            run = inner.timer(self._lists)
        elif executor := executable.device_executor:
            buffers = [DeviceBuffer.holding(executor.memory, x) for x in self._lists[0]]
            run = partial(self._run_on_buffers, executor, buffers)
        run()
        return run

    def run(self, executable: Executable) -> float:
        """Once. Gives the seconds that it took."""
        feeds = [self._fake.feeds(1) for _ in self._lists]
        start = time.perf_counter()
        if len(feeds) > 1:
            executable.run_devices(self._lists, feeds=feeds)
        else:
            executable.run(self._lists[0], feeds=feeds[0])
        return time.perf_counter() - start

    def results(self, executable: Executable) -> list[Array]:
        """Those of all devices, with what each sent to its outfeed."""
        feeds = [FakeData(self.module).feeds(1) for _ in self._lists]
        if len(feeds) > 1:
            results = executable.run_devices(self._lists, feeds=feeds)
        else:
            results = [executable.run(self._lists[0], feeds=feeds[0])]
        return [x for arrays in (*results, *(entry for own in feeds for entry in own.outfeed)) for x in arrays]

    def _run_on_buffers(self, executor: HostDrivenExecutor, buffers: list[DeviceBuffer]) -> float:
        """The arguments are on the device already, and the results stay there."""
        feeds = self._fake.feeds(1)
        start = time.perf_counter()
        executor.enqueue(buffers, feeds=feeds)
        executor.memory.synchronize()
        return time.perf_counter() - start


def samples(timer: Timer, seconds: float) -> list[float]:
    """The times of as many runs as fit in `seconds`, and of a few at least."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _LEAST_RUNS or time.perf_counter() < deadline:
        times.append(timer())
    return times


def benchmark(module: Module, arguments: Sequence[Array], side: Side, seconds: float) -> Benchmark:
    """In a new process, which has compiled nothing of the module yet and has no other platform's threads."""
    is_ours = is_built_in(find(side.platform))  # only a fork knows any other
    with contextlib.closing(Child(side.platform, forked=not is_ours)) as child:
        return child.call(_benchmark_here, module.to_text(), arguments, side, seconds)


def _benchmark_here(text: str, arguments: Sequence[Array], side: Side, seconds: float) -> Benchmark:
    os.environ["HLO_TOOLS_CACHE"] = "off"
    platform, options = find(side.platform), side.options.without_dumps()
    # Loading the compiler is no part of compiling.
    platform.build(parse_module(_WARM_UP, "<warm-up>"), options.without_schedules())
    module = parse_module(text, "<module>")
    start = time.perf_counter()
    executable = platform.build(module, options)
    compile_seconds = time.perf_counter() - start
    times = samples(Workload(module, arguments, options).timer(executable), seconds)
    median = statistics.median(times)
    return Benchmark(platform.name, compile_seconds, median, min(times), len(times), executable.temp_bytes)


def _aligned(array: Array) -> Array:
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    dtype = np.dtype(array.dtype.type)  # pickling makes a copy of a dtype, and `run` is quickest on NumPy's own
    copy: Array = np.ndarray(array.shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy
