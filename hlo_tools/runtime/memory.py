"""Memory by address: the interface to a device's memory, the host's own, and the limit on its size."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from functools import cache
from typing import Protocol

import numpy as np

from hlo_tools.errors import OutOfMemoryError, Place
from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.types import Array
from hlo_tools.system import SYSTEM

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


@cache
def memory_bytes() -> int:
    """The machine's memory, or the container's share of it."""
    return SYSTEM.memory_bytes()


def total_bytes(shapes: Iterable[Shape]) -> int:
    return sum(abs(array.nbytes) for shape in shapes for array in shape.arrays())  # an unbounded size counts as 1


def require_memory(needed: int, purpose: str, place: Place | None = None) -> None:
    """Refuse at once what would otherwise end with the system killing the process."""
    if needed > memory_bytes():
        present = _gibibytes(memory_bytes())
        raise OutOfMemoryError(
            f"{_gibibytes(needed)} of memory is needed for {purpose}, but this machine has {present}",
            place=place,
            hint="isolate-hlo cuts out one instruction, which may fit",
        )


def _gibibytes(count: int) -> str:
    whole, tenths = divmod((count * 10 + 2**29) >> 30, 10)  # in integers, since a shape's size can outgrow a float
    return f"{whole:,}.{tenths} GiB"
