"""A program for this processor, loaded. Python gives it memory, and serves the host calls that it returns for."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hlo_tools.errors import HloError, OutOfMemoryError
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array
from hlo_tools.runtime.cpu.frames import FrameImage, FrameLayout, RunFrame
from hlo_tools.runtime.cpu.interrupts import run_interruptibly
from hlo_tools.runtime.cpu.linker import NativeCode, link
from hlo_tools.runtime.cpu.native import NOT_CONFORMING, PAUSED, address_of, runtime_from
from hlo_tools.runtime.cpu.stopwatch import Stopwatch
from hlo_tools.runtime.distributed.devices import Device, Grid
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.runtime.host.blas_threads import limit_blas_threads
from hlo_tools.runtime.memory import bytes_at, memory_bytes
from hlo_tools.runtime.program import FINISHED, Action, Program

if TYPE_CHECKING:
    from hlo_tools.runtime.cpu.handler_steps import HandlerSteps
    from hlo_tools.runtime.host.functions import HostFunction

_BRIEF_SECONDS = 0.2  # Ctrl-C may wait for so long


class _CallersFrame(NamedTuple):
    address: int
    table: Array


class CpuExecutor:
    def __init__(self, program: Program[NativeCode]) -> None:
        self._library, self._runtime = link(program.code), runtime_from(program.code.runtime)
        addresses = {name: self._library.address(name) for name in program.code.names} if self._library else {}
        self._host_functions = _host_functions(program)
        self._handlers = _handler_steps(program, [function for function, _ in self._host_functions])
        self._is_parallel = not program.code.is_serial and any(step.action == Action.LAUNCH for step in program.steps)
        if program.code.lapack or program.host_calls:
            limit_blas_threads()
        self.stopwatch = Stopwatch(program.timed)
        threads = self._runtime.threads if self._is_parallel else 1
        loaded = self._handlers.program if self._handlers else program
        self._layout = FrameLayout.of(loaded, addresses | self._runtime.functions, self.stopwatch.address, threads)
        self.program, self.image = program, FrameImage(self._layout)
        self._name, self._results, self._donations = program.name, program.results, program.donations
        self._idle_frames: list[RunFrame] = []
        self._is_brief = False  # as far as the runs so far tell
        self.temp_bytes = self._layout.temp_bytes

    def run(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        try:
            frame = self._take_frame()
            if donate:
                sources = zip(self._donations, frame.new_results, strict=True)
                results = [new() if argument is None else args[argument] for argument, new in sources]
            else:
                results = [new() for new in frame.new_results]
        except MemoryError:
            raise self._memory_error() from None
        arrays = (*args, *results)
        if feeds and self._handlers:
            self._handlers.begin_run(frame.table, feeds.context, 0, Grid())
        if feeds and feeds.context.callbacks:  # they expect the caller's thread, with its settings and its terminal
            self._serve(self._runtime.start_on_arrays(frame.call, arrays), frame, feeds, math.inf, Device())
        elif not self._is_brief:
            self._run_interruptibly(frame, arrays, feeds or Feeds(), None, Device())
        elif (request := self._runtime.start_on_arrays(frame.call, arrays)) != FINISHED:
            self._finish_brief_run(request, frame, arrays, feeds or Feeds())
        self._idle_frames.append(frame)  # not after an interrupt, when a task may still be using it
        return results

    def run_if_conforming(self, args: Sequence[Any], shapes: Sequence[ArrayShape]) -> list[Array] | None:
        """The shortest way through a brief run, on unchecked arguments. None if it takes `run` and its checks.

        `shapes` are those of the parameters, and the same in every call.
        """
        if not self._is_brief:
            return None
        try:
            frame = self._take_frame()
            results = [*map(operator.call, frame.new_results)]
        except MemoryError:
            raise self._memory_error() from None
        if frame.checked_start is None:
            frame.checked_start = self._runtime.checked_start(frame.call, shapes)
        if (request := frame.checked_start(*args, *results)) not in (FINISHED, NOT_CONFORMING):
            self._finish_brief_run(request, frame, (*args, *results), Feeds())
        self._idle_frames.append(frame)
        return None if request == NOT_CONFORMING else results

    def run_on(self, device: Device, args: list[Array], feeds: Feeds) -> list[Array]:
        try:
            frame = self._take_frame()
            results = [new() for new in frame.new_results]
        except MemoryError:
            raise self._memory_error() from None
        self._run_in(frame, list(map(address_of, (*args, *results))), feeds, device)
        return results

    def run_at(self, addresses: Sequence[int]) -> None:
        """Run on memory that the caller owns: the address of each argument, and then of each result."""
        self._run_in(self._take_frame(), addresses, Feeds(), Device())

    def finish_at(self, block: int, request: int, feeds: Feeds) -> None:
        """Go on with a run that the caller has started itself, on a copy of `image`, and that has made a request."""
        table = bytes_at(block, self.image.words.nbytes).view("int64")[self.image.TABLE :]
        self._serve(request, _CallersFrame(block, table), feeds, math.inf, Device())

    @property
    def start_address(self) -> int:
        """That of `program_start`."""
        return self._runtime.start_address

    @property
    def user_data_word(self) -> int | None:
        """The word of `image` for the address of a run's user data, if the program calls handlers natively."""
        return self.image.TABLE + self._handlers.user_data_slot if self._handlers else None

    def pool(self) -> int:
        """The address of the thread pool, or 0 if the program needs none."""
        return self._runtime.pool() if self._is_parallel else 0

    def _run_in(self, frame: RunFrame, addresses: Sequence[int], feeds: Feeds, device: Device) -> None:
        frame.buffers[:] = addresses
        if self._handlers:
            self._handlers.begin_run(frame.table, feeds.context, device.id, device.grid)
        self._serve(self._runtime.start(frame.address, address_of(frame.buffers)), frame, feeds, math.inf, device)
        self._idle_frames.append(frame)

    def _finish_brief_run(self, request: int, frame: RunFrame, arrays: tuple[Array, ...], feeds: Feeds) -> None:
        device = Device()
        if not self._serve(request, frame, feeds, time.monotonic() + _BRIEF_SECONDS, device):
            self._run_interruptibly(frame, arrays, feeds, PAUSED, device)

    def _run_interruptibly(
        self, frame: RunFrame, arrays: tuple[Array, ...], feeds: Feeds, request: int | None, device: Device
    ) -> None:
        """Start or resume a run that may be long. A thread costs too much for those that are known to be brief."""

        def work() -> None:
            first = self._runtime.start_on_arrays(frame.call, arrays) if request is None else request
            self._serve(first, frame, feeds, math.inf, device)

        self._is_brief, started = False, time.monotonic()
        run_interruptibly(work, frame.stop)
        self._is_brief = request is None and time.monotonic() - started < _BRIEF_SECONDS

    def _serve(
        self, request: int, frame: RunFrame | _CallersFrame, feeds: Feeds, deadline: float, device: Device
    ) -> bool:
        """Native code returns for each host call, and now and then in a long loop. False if time ran out first."""
        while request != FINISHED:
            if self._handlers and request in self._handlers.sites:
                raise self._handlers.failure(request, frame.table)
            if request != PAUSED:
                function, slot = self._host_functions[request - 1]
                function.run(frame.table[slot:], feeds, device)
            device.checkpoint()
            if time.monotonic() > deadline:
                return False
            request = self._runtime.resume(frame.address)
        return True

    def _take_frame(self) -> RunFrame:
        pool = self.pool() if self._is_parallel else 0
        try:
            while (frame := self._idle_frames.pop()).pool != pool:  # it was made before a fork
                pass
        except IndexError:
            if self._needed_bytes() > memory_bytes():
                raise self._memory_error() from None
            frame = RunFrame(self.image, self._layout.buffer_count, self._results, pool)
        return frame

    def _needed_bytes(self) -> int:
        return self.temp_bytes + sum(shape.nbytes for shape in self._results)

    def _memory_error(self) -> HloError:
        needed = f"{self._needed_bytes() / 2**30:,.1f} GiB"
        problem = f"{self._name} needs {needed} for its results and temporaries, which is more than is available"
        return OutOfMemoryError(problem)


def _host_functions(program: Program[Any]) -> list[tuple[HostFunction, int]]:
    """Each with its first slot. Most programs have none, and are spared the import."""
    if not program.host_calls:
        return []
    from hlo_tools.runtime.host.functions import HostFunction

    return [(HostFunction(call.instr), call.slot) for call in program.host_calls]


def _handler_steps(program: Program[Any], functions: Sequence[HostFunction]) -> HandlerSteps | None:
    """Python calls the few handlers whose arrays must be laid out anew."""
    sites = {n: x.handler for n, x in enumerate(functions, 1) if x.handler and x.handler.takes_plain_arrays}
    if not sites:
        return None
    from hlo_tools.runtime.cpu.handler_steps import HandlerSteps

    return HandlerSteps(program, sites)
