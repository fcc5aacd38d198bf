"""The simulator as a driver: compiling kernels for the host, launching them, and putting their faults into words."""

from __future__ import annotations

import ctypes
import hashlib
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import Launch
from hlo_tools.backend.gpu.simulator import accesses, halves, scheduler
from hlo_tools.backend.gpu.simulator.rendering import HostKernel, host_kernel
from hlo_tools.backend.llvm.cache import object_code
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.errors import HloError
from hlo_tools.ir.sizes import round_up
from hlo_tools.ir.types import Array
from hlo_tools.runtime.cpu import linker as jit
from hlo_tools.runtime.cpu.native import core_count
from hlo_tools.runtime.cuda.executor import Entry, KernelFault, host_address
from hlo_tools.runtime.cuda.simulator_memory import Allocation, Heap
from hlo_tools.runtime.cuda.simulator_state import ENDED, Fault, Grid, Region, Thread
from hlo_tools.runtime.program import ALIGNMENT

_ROUTINES = {  # that kernels call
    "check_private": accesses.check_private,
    "check_region": accesses.check_region,
    "check_anywhere": accesses.check_anywhere,
    "widen_half": halves.widen_half,
    "narrow_half": halves.narrow_half,
}
_BLOCKS_AT_ONCE = 16  # Ctrl-C is seen between these
_SPARE_BYTES = 4096
_PLACEHOLDER = "the.kernel"


class Simulator:
    """`reverse` runs blocks and threads from the last to the first. `races` looks for races, at some cost.

    The environment can ask for either. A launch has ended when its call returns.
    """

    def __init__(self, device: GpuModel, *, reverse: bool = False, races: bool = False) -> None:
        self.device = device
        self._reverse = reverse or _is_asked("HLO_TOOLS_SIM_ORDER", "forward", "reverse")
        races = races or _is_asked("HLO_TOOLS_SIM_RACES", "off", "on")
        self._lock = threading.Lock()
        self._freed: list[int] = []
        self._memory = Heap(device.memory_bytes, watched=races)
        self._shared = Allocation(device.shared_bytes, watched=races)
        self._spare, self._private = Allocation(_SPARE_BYTES), Allocation(0)
        self._threads = (Thread * device.threads_per_block)()
        self._time = 1

    def load(self, launches: Mapping[str, Launch]) -> dict[str, Entry]:
        """A kernel is named after its text, so that the disk cache knows it in any module."""
        target, kernels, objects = host_target(), {}, {}
        with ThreadPoolExecutor(core_count()) as pool:
            for name, launch in launches.items():
                self._check_limits(name, launch)
                kernel = host_kernel(_PLACEHOLDER, launch.function)
                symbol = f"kernel.{hashlib.sha256(kernel.text.encode()).hexdigest()[:24]}"
                kernels[name] = symbol, kernel._replace(text="")
                if symbol not in objects:
                    objects[symbol] = pool.submit(object_code, kernel.text.replace(_PLACEHOLDER, symbol, 1), target)
        if not objects:
            return {}
        routines = {name: _runtime().address(name) for name in _ROUTINES}
        library = jit.Library([code.result() for code in objects.values()], objects, routines)
        return {name: _Entry(self, name, launches[name], library, *found) for name, found in kernels.items()}

    def _check_limits(self, name: str, launch: Launch) -> None:
        for what, amount, allowed in (
            ("blocks", launch.blocks, range(1, self.device.max_blocks + 1)),
            ("threads a block", launch.threads, range(WARP, self.device.threads_per_block + 1, WARP)),
            ("bytes of shared memory", launch.shared_bytes, range(self.device.shared_bytes + 1)),
        ):
            if amount not in allowed:
                steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
                raise KernelFault(f"{name} has {amount:,} {what}; it may have {allowed[0]} to {allowed[-1]:,}{steps}")

    def allocate(self, nbytes: int) -> int:
        with self._lock:
            self._release_freed()
            return self._memory.allocate(nbytes)

    def free(self, address: int) -> None:
        """The collector may call this while its thread holds the lock, so it never waits for that."""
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

    def run(self, entry: _Entry, addresses: Sequence[int]) -> None:
        grid, regions = entry.grid, entry.regions
        with self._lock:
            entry.arguments[:] = list(addresses)
            regions[0] = self._shared.region()
            regions[0].size = grid.shared_bytes
            for number, address in enumerate(addresses, 1):
                regions[number] = self._memory.holding(address).region() if address else Region()
                regions[number].since = self._time
            if (needed := grid.thread_count * (grid.stack_bytes + grid.frame_bytes)) > self._private.size:
                self._private = Allocation(needed)
            grid.shared, grid.private, grid.spare = self._shared.start, self._private.start, self._spare.start
            grid.threads, grid.reverse = ctypes.addressof(self._threads), self._reverse
            grid.time, grid.fault = self._time, Fault.NONE
            try:
                for first in range(0, grid.block_count, _BLOCKS_AT_ONCE):
                    entry.run_blocks(ctypes.addressof(grid), first, min(first + _BLOCKS_AT_ONCE, grid.block_count))
                    if grid.fault:
                        raise KernelFault(self._describe_fault(entry))
            finally:
                self._time = grid.time

    def _describe_fault(self, entry: _Entry) -> str:
        grid = entry.grid
        where = f"{entry.name}, block {grid.fault_block}, thread {grid.fault_thread}"
        if grid.fault == Fault.DIVERGENCE:
            other = self._threads[grid.fault_detail]
            return f"{where}: it {_state(grid.fault_site)}, but thread {other.number} {_state(other.site)}"
        problem = {
            Fault.OUT_OF_BOUNDS: "is out of bounds",
            Fault.MISALIGNED: "is misaligned",
            Fault.RACE: "races with another thread",
        }[grid.fault]
        return f"{where}: its {entry.accesses[grid.fault_site]}, at byte {grid.fault_detail:,}, {problem}"


class _Entry:
    def __init__(
        self, simulator: Simulator, name: str, launch: Launch, library: jit.Library, symbol: str, kernel: HostKernel
    ) -> None:
        self._simulator, self._library = simulator, library
        self.name, self.accesses = name, kernel.accesses
        word, pointer = ctypes.c_int64, ctypes.c_void_p
        self.run_blocks = ctypes.CFUNCTYPE(None, pointer, word, word)(_runtime().address("run_blocks"))
        frame_bytes = ctypes.CFUNCTYPE(word, pointer)(library.address(symbol))(None)
        count = len(launch.function.parameters)
        self.arguments, self.regions = (word * count)(), (Region * (count + 1))()
        self.grid = Grid(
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
        if len(addresses) != len(self.arguments):
            raise KernelFault(f"{self.name} takes {len(self.arguments)} addresses, but is given {len(addresses)}")
        self._simulator.run(self, addresses)


def _state(site: int) -> str:
    return "has ended" if site == ENDED else f"waits at {'barrier' if site > 0 else 'shuffle'} {abs(site)}"


def _is_asked(variable: str, no: str, yes: str) -> bool:
    if (value := os.environ.get(variable) or no) not in (no, yes):
        raise HloError(f"{variable} is {value!r}", hint=f"it can be {no} or {yes}")
    return value == yes


_loading = threading.Lock()


def _runtime() -> jit.Library:
    with _loading:
        return _build_runtime()


@cache
def _build_runtime() -> jit.Library:
    target = host_target()
    functions = {name: build(target) for name, build in {**_ROUTINES, "run_blocks": scheduler.run_blocks}.items()}
    return jit.Library([object_code(module_text(functions), target)], functions)
