"""The simulator as a CUDA driver: it links kernels that were compiled for the host, runs them, and reports faults."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache

from hlo_tools._forks import hold_during_forks
from hlo_tools.ir.sizes import round_up
from hlo_tools.ir.types import Array
from hlo_tools.runtime.cpu.linker import Library
from hlo_tools.runtime.cuda.code import SimulatedKernel, SimulatorCode
from hlo_tools.runtime.cuda.executor import KernelFault, LoadedKernel, environment_says, host_address, load_on
from hlo_tools.runtime.cuda.simulator_memory import Heap, PoisonedAllocation
from hlo_tools.runtime.cuda.simulator_state import ENDED, Fault, GridState, MemoryRegion, ThreadState
from hlo_tools.runtime.cuda.simulator_traffic import RequestLog, Traffic
from hlo_tools.runtime.host_driven import HostDrivenExecutor
from hlo_tools.runtime.program import ALIGNMENT, Program

_BLOCKS_AT_ONCE = 16  # Ctrl-C is seen between these
_SPARE_BYTES = 4096

_linking = threading.Lock()


def load_on_simulator(program: Program[SimulatorCode]) -> HostDrivenExecutor:
    return load_on(shared_simulator(program.code.memory_bytes), program)


def shared_simulator(memory_bytes: int) -> Simulator:
    """Programs share a device, so that the results of one can be the arguments of another."""
    return _simulator_for(memory_bytes, os.environ.get("HLO_TOOLS_SIM_ORDER"), os.environ.get("HLO_TOOLS_SIM_RACES"))


@cache
def _simulator_for(memory_bytes: int, *settings: str | None) -> Simulator:
    return Simulator(memory_bytes)


class Simulator:
    """`reverse` runs blocks and threads from the last to the first. `races` looks for races, at some cost.

    HLO_TOOLS_SIM_ORDER and HLO_TOOLS_SIM_RACES also turn them on. A launch has ended when its call returns.
    """

    def __init__(self, memory_bytes: int, *, reverse: bool = False, races: bool = False) -> None:
        self._reverse = reverse or environment_says("HLO_TOOLS_SIM_ORDER", "forward", "reverse")
        self._races = races = races or environment_says("HLO_TOOLS_SIM_RACES", "off", "on")
        self._lock = threading.Lock()
        hold_during_forks(self._lock)
        self._freed: list[int] = []
        self._memory = Heap(memory_bytes, watched=races)
        self._shared = PoisonedAllocation(0, watched=races)
        self._spare, self._private = PoisonedAllocation(_SPARE_BYTES), PoisonedAllocation(0)
        self._threads = (ThreadState * 0)()
        self._time = 1
        self.traffic: dict[str, Traffic] = {}  # so far, of each kernel that records its accesses

    def load(self, code: SimulatorCode) -> dict[str, LoadedKernel]:
        if not code.kernels:
            return {}
        with _linking:
            runtime = _linked_runtime(code.runtime, ("run_blocks", *code.routines))
        routines = {name: runtime.address(name) for name in code.routines}
        library = Library(code.objects, {kernel.symbol for kernel in code.kernels.values()}, routines)
        return {name: _LinkedKernel(self, name, kernel, library, runtime) for name, kernel in code.kernels.items()}

    def allocate(self, nbytes: int) -> int:
        with self._lock:
            self._release_freed()
            return self._memory.allocate(nbytes)

    def free(self, address: int) -> None:
        """The garbage collector may call this while its thread holds the lock, so it never waits for that."""
        self._freed.append(address)
        if self._lock.acquire(blocking=False):
            try:
                self._release_freed()
            finally:
                self._lock.release()

    def _release_freed(self) -> None:
        while self._freed:
            self._memory.free(self._freed.pop())

    def upload(self, address: int, array: Array) -> None:
        self._move(address, host_address(array), array.nbytes, address)

    def download(self, array: Array, address: int) -> None:
        self._move(host_address(array), address, array.nbytes, address)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if abs(to - source) < nbytes:
            raise KernelFault(f"a copy of {nbytes:,} bytes from {source:#x} to {to:#x} overlaps itself")
        self._move(to, source, nbytes, to, source)

    def _move(self, to: int, source: int, nbytes: int, *on_device: int) -> None:
        if nbytes:
            with self._lock:
                for address in on_device:
                    self._memory.holding(address, nbytes)
                ctypes.memmove(to, source, nbytes)

    def synchronize(self) -> None:
        """There is nothing to wait for."""

    def run(self, kernel: _LinkedKernel, addresses: Sequence[int]) -> None:
        grid, regions = kernel.grid, kernel.regions
        with self._lock:
            self._make_room_for(grid)
            kernel.arguments[:] = list(addresses)
            regions[0] = self._shared.region()
            regions[0].size = grid.shared_bytes
            for number, address in enumerate(addresses, 1):
                regions[number] = self._memory.holding(address).region() if address else MemoryRegion()
                regions[number].since = self._time
            grid.shared, grid.private, grid.spare = self._shared.start, self._private.start, self._spare.start
            grid.threads, grid.reverse = ctypes.addressof(self._threads), self._reverse
            grid.time, grid.fault = self._time, Fault.NONE
            try:
                if kernel.is_counted:
                    self._run_and_count(kernel)
                else:
                    for first in range(0, grid.block_count, _BLOCKS_AT_ONCE):
                        self._run_blocks(kernel, first, min(first + _BLOCKS_AT_ONCE, grid.block_count))
            finally:
                self._time = grid.time

    def _run_blocks(self, kernel: _LinkedKernel, first: int, last: int) -> None:
        kernel.run_blocks(ctypes.addressof(kernel.grid), first, last)
        if kernel.grid.fault:
            raise KernelFault(self._describe_fault(kernel))

    def _run_and_count(self, kernel: _LinkedKernel) -> None:
        traffic, log, blocks = self.traffic.setdefault(kernel.name, Traffic()), RequestLog(), kernel.grid.block_count
        traffic.launches += 1
        kernel.grid.requests = log.address
        for block in range(blocks):
            self._run_blocks(kernel, block, block + 1)
            if log.has_batch or block == blocks - 1:
                log.drain(traffic, self._shared.addresses, self._private.addresses)

    def _make_room_for(self, grid: GridState) -> None:
        """One block runs at a time, so all launches use the same shared memory, stacks and thread states."""
        if grid.shared_bytes > self._shared.size:
            self._shared = PoisonedAllocation(grid.shared_bytes, watched=self._races)
        if (needed := grid.thread_count * (grid.stack_bytes + grid.frame_bytes)) > self._private.size:
            self._private = PoisonedAllocation(needed)
        if grid.thread_count > len(self._threads):
            self._threads = (ThreadState * grid.thread_count)()

    def _describe_fault(self, kernel: _LinkedKernel) -> str:
        grid = kernel.grid
        where = f"{kernel.name}, block {grid.fault_block}, thread {grid.fault_thread}"
        if grid.fault == Fault.DIVERGENCE:
            other = self._threads[grid.fault_detail]
            return f"{where}: it {_state(grid.fault_site)}, but thread {other.number} {_state(other.site)}"
        problem = {
            Fault.OUT_OF_BOUNDS: "is out of bounds",
            Fault.MISALIGNED: "is misaligned",
            Fault.RACE: "races with another thread",
            Fault.NOT_UNIFORM: "is not at the same address as that of the warp's first thread",
        }[grid.fault]
        return f"{where}: its {kernel.accesses[grid.fault_site]}, at byte {grid.fault_detail:,}, {problem}"


class _LinkedKernel:
    def __init__(self, simulator: Simulator, name: str, kernel: SimulatedKernel, library: Library, runtime: Library):
        launch, symbol = kernel.launch, kernel.symbol
        self._simulator, self._library = simulator, library
        self.name, self.accesses, self.is_counted = name, kernel.accesses, kernel.is_counted
        word, pointer = ctypes.c_int64, ctypes.c_void_p
        self.run_blocks = ctypes.CFUNCTYPE(None, pointer, word, word)(runtime.address("run_blocks"))
        frame_bytes = ctypes.CFUNCTYPE(word, pointer)(library.address(symbol))(None)
        self.arity = count = launch.arity
        self.arguments, self.regions = (word * count)(), (MemoryRegion * (count + 1))()
        self.grid = GridState(
            kernel=library.address(symbol),
            arguments=ctypes.addressof(self.arguments),
            regions=ctypes.addressof(self.regions),
            region_count=count + 1,
            shared_bytes=launch.shared_bytes,
            thread_count=launch.threads,
            stack_bytes=kernel.stack_bytes,
            frame_bytes=round_up(frame_bytes, ALIGNMENT),
            block_count=launch.blocks,
        )

    def launch(self, addresses: Sequence[int]) -> None:
        if len(addresses) != self.arity:
            raise KernelFault(f"{self.name} takes {self.arity} addresses, but is given {len(addresses)}")
        self._simulator.run(self, addresses)


def _state(site: int) -> str:
    return "has ended" if site == ENDED else f"waits at {'barrier' if site > 0 else 'warp operation'} {abs(site)}"


@cache
def _linked_runtime(code: bytes, exports: tuple[str, ...]) -> Library:
    return Library([code], exports)
