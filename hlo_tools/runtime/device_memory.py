"""Memory by address: what a host-driven program asks of a device, and the answer where the device is the host."""

from __future__ import annotations

import ctypes
from typing import Protocol

import numpy as np

from hlo_tools.ir.types import Array
from hlo_tools.runtime.memory_limits import require_memory

ALLOCATION_ALIGNMENT = 256


class Memory(Protocol):
    """Launches and copies take effect in the order of the calls. Several threads may share one."""

    def allocate(self, nbytes: int) -> int:
        """The address of device memory with any content, aligned to ALLOCATION_ALIGNMENT."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, array: Array) -> None:
        """Copy the bytes of a contiguous array to the device."""

    def download(self, array: Array, address: int) -> None:
        """Fill a contiguous array from the device, once all that was launched has ended."""

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Copy within the device, between areas that do not overlap."""

    def synchronize(self) -> None:
        """Wait for all that was launched, and raise any fault of it."""


class HostMemory:
    """The `Memory` of a device that is the host itself."""

    def __init__(self) -> None:
        self._blocks: dict[int, Array] = {}

    def allocate(self, nbytes: int) -> int:
        require_memory(nbytes, "the module's buffers")
        block = aligned_bytes(nbytes, ALLOCATION_ALIGNMENT)
        address: int = block.ctypes.data
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def upload(self, address: int, array: Array) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: Array, address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def synchronize(self) -> None:
        """A launch has ended when it returns."""


def aligned_bytes(nbytes: int, alignment: int) -> Array:
    """With any content. Even an empty array has an aligned address of its own."""
    memory = np.empty(nbytes + alignment, np.uint8)
    return np.ndarray([nbytes], np.uint8, memory, -memory.ctypes.data % alignment)


def bytes_at(address: int, size: int) -> Array:
    return np.ndarray([size], np.uint8, memoryview((ctypes.c_char * size).from_address(address)) if size else None)
