"""Bytes that stay on a device between runs."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array
from hlo_tools.runtime.memory import Memory


class DeviceBuffer:
    """It is freed once nothing refers to it. Work that was enqueued before then may still use it."""

    __slots__ = ("address", "memory", "nbytes")

    def __init__(self, memory: Memory, nbytes: int) -> None:
        self.address = memory.allocate(nbytes)
        self.memory, self.nbytes = memory, nbytes

    @classmethod
    def holding(cls, memory: Memory, array: Array) -> DeviceBuffer:
        """The array is C-contiguous, and may change as soon as this returns."""
        buffer = cls(memory, array.nbytes)
        memory.upload(buffer.address, array)
        return buffer

    def read(self, shape: ArrayShape) -> Array:
        """Wait for the device, and give the content as a new array."""
        array = np.empty(shape.dims, shape.type.dtype)
        assert array.nbytes == self.nbytes, "the shape is not this buffer's"
        self.memory.download(array, self.address)
        return array

    def copy(self) -> DeviceBuffer:
        other = DeviceBuffer(self.memory, self.nbytes)
        self.memory.copy(other.address, self.address, self.nbytes)
        return other

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "memory") and not is_exiting():  # allocation may have failed; the driver may have shut down
            self.memory.free(self.address)
