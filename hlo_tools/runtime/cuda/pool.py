"""A caching allocator. NVIDIA's own takes far longer than a small kernel does, and freeing waits for the device.

Nothing is reserved in advance. Idle blocks go back to the driver when an executable is freed, when memory runs out, and
before the pool grows if they fill a quarter of the device.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable

from hlo_tools.errors import OutOfMemoryError
from hlo_tools.runtime.memory import ALLOCATION_ALIGNMENT

_CLASS_BITS = 4  # a size is rounded up to so many leading bits, which adds at most an eighth


class MemoryPool:
    """Freed blocks wait by size class. All work is in one stream, so a block can be handed out again at once.

    The lowest idle block of a class goes first. A loop of runs then soon repeats its addresses, whatever the order in
    which Python drops the buffers, and so finds its graphs ready.
    """

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], None], idle_limit: int) -> None:
        self._allocate, self._free, self._idle_limit = allocate, free, idle_limit
        self._idle: defaultdict[int, list[int]] = defaultdict(list)  # a heap of addresses for each size
        self._home: dict[int, list[int]] = {}  # the heap that each block returns to

    def allocate(self, nbytes: int) -> int:
        unit = max(ALLOCATION_ALIGNMENT, 1 << max(nbytes.bit_length() - _CLASS_BITS, 0))
        size = nbytes + -nbytes % unit or unit
        try:
            return heapq.heappop(self._idle[size])
        except IndexError:
            return self._grow(size)

    def free(self, address: int) -> None:
        """The garbage collector may call this at any time, so it takes no lock: a push or a pop is atomic."""
        heapq.heappush(self._home[address], address)

    def trim(self) -> None:
        """Give all idle blocks back to the driver."""
        for heap in self._idle.copy().values():
            while True:
                try:
                    address = heap.pop()
                except IndexError:
                    break
                del self._home[address]
                self._free(address)

    def _grow(self, size: int) -> int:
        if sum(each * len(heap) for each, heap in self._idle.copy().items()) > self._idle_limit:
            self.trim()
        try:
            address = self._allocate(size)
        except OutOfMemoryError:
            self.trim()
            address = self._allocate(size)
        self._home[address] = self._idle[size]
        return address
