"""The simulated device's memory."""

from __future__ import annotations

import bisect

import numpy as np

from hlo_tools.errors import OutOfMemoryError
from hlo_tools.runtime.cpu.native import address_of
from hlo_tools.runtime.cuda.executor import KernelFault
from hlo_tools.runtime.cuda.simulator_state import HISTORY_BYTES, POISON, MemoryRegion
from hlo_tools.runtime.memory import ALLOCATION_ALIGNMENT, aligned_bytes, require_memory


class PoisonedAllocation:
    """Poisoned bytes. A watched allocation also has an access history, for detecting races."""

    def __init__(self, nbytes: int, *, watched: bool = False) -> None:
        require_memory(nbytes * (1 + watched * HISTORY_BYTES), "the buffers of the simulated GPU")
        try:
            self.bytes = aligned_bytes(nbytes, ALLOCATION_ALIGNMENT)
            self._history = np.zeros(nbytes * HISTORY_BYTES, np.uint8) if watched else None
        except MemoryError:
            raise OutOfMemoryError(f"the host has no memory for {nbytes:,} bytes of the simulated GPU") from None
        self.bytes.fill(POISON)
        self.start, self.size = address_of(self.bytes), nbytes

    @property
    def addresses(self) -> range:
        return range(self.start, self.start + self.size)

    def region(self) -> MemoryRegion:
        return MemoryRegion(self.start, self.size, None if self._history is None else address_of(self._history))


class Heap:
    """All allocations, found by any address within them."""

    def __init__(self, capacity: int, *, watched: bool) -> None:
        self._room, self._watched = capacity, watched
        self._starts: list[int] = []
        self._allocations: dict[int, PoisonedAllocation] = {}

    def allocate(self, nbytes: int) -> int:
        if nbytes > self._room:
            raise OutOfMemoryError(
                f"the simulated GPU is out of memory: {nbytes:,} bytes are needed, {self._room:,} are free"
            )
        allocation = PoisonedAllocation(nbytes, watched=self._watched)
        self._room -= nbytes
        self._allocations[allocation.start] = allocation
        bisect.insort(self._starts, allocation.start)
        return allocation.start

    def free(self, address: int) -> None:
        if address not in self._allocations:
            raise KernelFault(f"{address:#x} is freed, but is not allocated")
        self._starts.remove(address)
        self._room += self._allocations.pop(address).size

    def holding(self, address: int, nbytes: int = 0) -> PoisonedAllocation:
        if place := bisect.bisect_right(self._starts, address):
            allocation = self._allocations[self._starts[place - 1]]
            if address + nbytes <= allocation.start + allocation.size:
                return allocation
        raise KernelFault(f"the {nbytes:,} bytes at {address:#x} are not within an allocation")
