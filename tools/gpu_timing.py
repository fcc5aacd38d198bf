"""Timing work on a GPU, whichever library of the process starts it and on whichever stream.

There are two clocks. Between events: up to 24 runs queue up behind a held stream, between two CUDA events, and the
median of 7 such batches counts. This includes the gaps between kernels, and the host's work only where a run waits for
the device. In kernels: the time for which at least one kernel or copy runs, from CUPTI. A run of more than 0.1 s is not
traced.
"""

from __future__ import annotations

import ctypes
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_LONGEST_HOLD_SECONDS = 0.03  # a run that waits for the device would otherwise wait for ever


def _call(function: str, *arguments: object) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status.value:
        raise RuntimeError(f"{function} gave {status.name}")
    return results[0] if results else None


class EventTimer:
    """Two CUDA events around all the work of the first GPU's primary context, which hlo_tools and XLA both use.

    A kernel may take less time than Python needs to launch it. So the context first waits for a host function,
    which returns once all the runs are queued. A run that itself waits for the device is timed with its host work.
    """

    def __init__(self) -> None:
        from cuda.bindings import driver

        _call("cuInit", 0)
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", 0))
        _call("cuCtxSetCurrent", self._context)
        self._stream = _call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._start, self._done, self._end = (_call("cuEventCreate", 0) for _ in range(3))
        self._queued = threading.Event()
        # The bindings call it with the GIL, so it must be Python: a sleep in C would stop the thread that enqueues.
        self._hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: self._queued.wait(_LONGEST_HOLD_SECONDS))
        self._host_function = driver.CUhostFn(ctypes.cast(self._hold, ctypes.c_void_p).value)

    def wait(self) -> None:
        _call("cuCtxSetCurrent", self._context)
        _call("cuCtxSynchronize")

    def seconds(self, enqueue: Callable[[], object]) -> float:
        """The device's time for the work that `enqueue` starts."""
        self.wait()
        self._queued.clear()
        _call("cuLaunchHostFunc", self._stream, self._host_function, 0)
        _call("cuEventRecord", self._start, self._stream)
        _call("cuCtxWaitEvent", self._context, self._start)
        enqueue()
        _call("cuCtxRecordEvent", self._context, self._done)
        _call("cuStreamWaitEvent", self._stream, self._done, 0)
        _call("cuEventRecord", self._end, self._stream)
        self._queued.set()
        self.wait()
        return float(_call("cuEventElapsedTime", self._start, self._end)) / 1e3


class Activity(NamedTuple):
    """A kernel, a copy or a fill."""

    name: str
    start_ns: int
    end_ns: int


# CUPTI's kinds of activity record. Each has its start and end at one offset, and a kernel's has its name at another.
_COPY, _FILL, _KERNEL = 1, 2, 10
_TIMES_OFFSET, _NAME_OFFSET = 16, 104
_BUFFER_BYTES = 1 << 23
_FLUSH_FORCED = 1

_Pointer, _Size = ctypes.c_void_p, ctypes.c_size_t
_Request = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Pointer), ctypes.POINTER(_Size), ctypes.POINTER(_Size))
_Complete = ctypes.CFUNCTYPE(None, _Pointer, ctypes.c_uint32, _Pointer, _Size, _Size)


class Tracer:
    """The device's own record of each kernel, through CUPTI, which JAX's CUDA packages bring.

    CUPTI slows launches from its first use on, so trace only after timing with events.
    """

    def __init__(self) -> None:
        found = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/lib/libcupti.so*")]
        self._cupti = ctypes.CDLL(str(found[0]) if found else "libcupti.so")
        self._buffers: list[ctypes.Array[ctypes.c_uint64]] = []
        self._activities: list[Activity] = []
        self._callbacks = _Request(self._give_buffer), _Complete(self._read_buffer)
        self._check("cuptiActivityRegisterCallbacks", *self._callbacks)

    def trace(self, run_and_wait: Callable[[], object]) -> list[Activity]:
        self._activities = []
        for kind in (_COPY, _FILL, _KERNEL):
            self._check("cuptiActivityEnable", kind)
        run_and_wait()
        self._check("cuptiActivityFlushAll", _FLUSH_FORCED)
        for kind in (_COPY, _FILL, _KERNEL):
            self._check("cuptiActivityDisable", kind)
        return sorted(self._activities, key=lambda activity: activity.start_ns)

    def _check(self, function: str, *arguments: object) -> None:
        if status := getattr(self._cupti, function)(*arguments):
            raise OSError(f"{function} gave status {status}")

    def _give_buffer(self, address: Any, size: Any, most_records: Any) -> None:
        self._buffers.append((ctypes.c_uint64 * (_BUFFER_BYTES // 8))())
        address[0], size[0], most_records[0] = ctypes.addressof(self._buffers[-1]), _BUFFER_BYTES, 0

    def _read_buffer(self, context: int, stream: int, address: int, size: int, valid_bytes: int) -> None:
        record = _Pointer()
        while not self._cupti.cuptiActivityGetNextRecord(_Pointer(address), _Size(valid_bytes), ctypes.byref(record)):
            at = record.value or 0
            kind = ctypes.c_uint32.from_address(at).value
            start, end = struct.unpack("QQ", ctypes.string_at(at + _TIMES_OFFSET, 16))
            if kind == _KERNEL:
                name = ctypes.c_char_p.from_address(at + _NAME_OFFSET).value or b""
                self._activities.append(Activity(name.decode(errors="replace"), start, end))
            elif kind in (_COPY, _FILL):
                self._activities.append(Activity("copy" if kind == _COPY else "fill", start, end))
        self._buffers = [buffer for buffer in self._buffers if ctypes.addressof(buffer) != address]


def busy_seconds(activities: list[Activity]) -> float:
    """For how long at least one of them ran. They are in the order of their starts."""
    total = covered = 0
    for activity in activities:
        total += max(0, activity.end_ns - max(activity.start_ns, covered))
        covered = max(covered, activity.end_ns)
    return total / 1e9
