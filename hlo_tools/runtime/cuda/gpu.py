"""A real GPU: its memory, and the one stream that all our work goes to."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial

from hlo_tools.errors import HloError, InternalError
from hlo_tools.ir.types import Array
from hlo_tools.runtime.cuda.driver_api import driver_api
from hlo_tools.runtime.cuda.executor import host_address
from hlo_tools.runtime.cuda.pool import MemoryPool

_IDLE_SHARE = 4  # the pool stops growing while more than this part of the device's memory is idle in it
_SPIN_SECONDS = 0.002
_LONGEST_SLEEP_SECONDS = 0.001
_PAGE_BYTES = 4096


def gpu_architecture() -> tuple[int, int]:
    """The compute capability."""
    cuda = driver_api()
    return cuda.attribute("COMPUTE_CAPABILITY_MAJOR"), cuda.attribute("COMPUTE_CAPABILITY_MINOR")


class Gpu:
    """The `Memory` of the first GPU. Its stream neither waits for the default stream nor holds that up."""

    def __init__(self) -> None:
        self.cuda = cuda = driver_api()
        self.stream = cuda.in_context("cuStreamCreate", int(cuda.api.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.pool = MemoryPool(
            lambda nbytes: int(cuda.in_context("cuMemAlloc", nbytes)),
            self._give_back,
            cuda.call("cuDeviceTotalMem", cuda.device) // _IDLE_SHARE,
        )
        self.idle_flags: deque[ctypes.c_uint32] = deque()
        self._unused_modules: deque[object] = deque()

    def allocate(self, nbytes: int) -> int:
        return self.pool.allocate(nbytes)

    def free(self, address: int) -> None:
        self.pool.free(address)

    def _give_back(self, address: int) -> None:
        self.synchronize()
        self.cuda.release("cuMemFree", address)

    def upload(self, address: int, array: Array) -> None:
        """The driver has read pageable memory when its call returns, but reads page-locked memory later."""
        if array.nbytes:
            cuda, source = self.cuda, host_address(array)
            cuda.in_context("cuMemcpyHtoDAsync", address, source, array.nbytes, self.stream)
            kind = cuda.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            if any(cuda.in_context("cuPointerGetAttributes", 1, [kind], source)):  # it knows no pageable memory
                self.synchronize()

    def download(self, array: Array, address: int) -> None:
        if array.nbytes:
            self.synchronize()
            self.cuda.in_context("cuMemcpyDtoHAsync", host_address(array), address, array.nbytes, self.stream)
            self.cuda.in_context("cuStreamSynchronize", self.stream)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.cuda.in_context("cuMemcpyDtoDAsync", to, source, nbytes, self.stream)

    def synchronize(self, checkpoint: Callable[[], None] = lambda: None) -> None:
        """It polls, since Python sees no Ctrl-C inside the driver. Work that other threads add later does not count."""
        cuda = self.cuda
        if cuda.is_ready("cuStreamQuery", self.stream):
            return
        event = cuda.in_context("cuEventCreate", int(cuda.api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            cuda.in_context("cuEventRecord", event, self.stream)
            _poll(partial(cuda.is_ready, "cuEventQuery", event), checkpoint)
        finally:
            cuda.release("cuEventDestroy", event)

    def discard_module(self, module: object) -> None:
        """The garbage collector calls this, so it must not wait. If the stream is busy, unloading is put off."""
        self._unused_modules.append(module)
        with contextlib.suppress(HloError, InternalError):  # after a fault every call fails
            if self.cuda.is_ready("cuStreamQuery", self.stream):
                self.unload_unused_modules()

    def unload_unused_modules(self) -> None:
        while self._unused_modules:
            try:
                module = self._unused_modules.popleft()
            except IndexError:  # another thread took it
                return
            self.synchronize()
            self.cuda.release("cuModuleUnload", module)
            self.pool.trim()  # the sizes that its program used may never be asked for again

    def take_flag(self) -> ctypes.c_uint32:
        """A cleared word of host memory that kernels can read, at the same address. It returns to `idle_flags`."""
        try:
            return self.idle_flags.pop()
        except IndexError:
            page = int(self.cuda.in_context("cuMemHostAlloc", _PAGE_BYTES, self.cuda.api.CU_MEMHOSTALLOC_DEVICEMAP))
        ctypes.memset(page, 0, _PAGE_BYTES)
        first, *others = map(ctypes.c_uint32.from_address, range(page, page + _PAGE_BYTES, 4))
        self.idle_flags += others
        return first


def shared_gpu() -> Gpu:
    """There is one, even if two threads ask for it at once: buffers can be shared only within a stream."""
    with _starting:
        return _gpu()


_starting, _gpu = threading.Lock(), cache(Gpu)


def _poll(is_done: Callable[[], bool], checkpoint: Callable[[], None]) -> None:
    """It spins at first, and then sleeps for a hundredth of the time so far."""
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            checkpoint()
            time.sleep(min(waited / 100, _LONGEST_SLEEP_SECONDS))
