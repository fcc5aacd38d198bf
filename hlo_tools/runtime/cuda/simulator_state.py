"""What Python, the scheduler and the kernels share while a launch runs. Every field is one 64-bit word."""

from __future__ import annotations

import ctypes
from enum import IntEnum

from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Value

POISON = 0xFF  # NaN as a float, and -1 as an integer
ENDED = 0  # a thread's site otherwise numbers the barrier (above 0) or the shuffle (below 0) at which it waits

_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p


class Fault(IntEnum):
    NONE = 0
    DIVERGENCE = 1
    OUT_OF_BOUNDS = 2
    MISALIGNED = 3
    RACE = 4


class Region(ctypes.Structure):
    """Memory that a pointer must stay in: an allocation, or a block's shared memory."""

    _fields_ = (
        ("start", _WORD),
        ("size", _WORD),
        ("history", _ADDRESS),  # for each byte, the stamps of a write and of a read; null unless races are sought
        ("since", _WORD),  # accesses before this time cannot race with any to come
    )


class Thread(ctypes.Structure):
    _fields_ = (
        ("grid", _ADDRESS),
        ("number", _WORD),
        ("stack", _ADDRESS),
        ("frame", _ADDRESS),  # where its coroutine keeps values while it waits
        ("site", _WORD),
        ("offered", _WORD),  # to a shuffle
        ("source", _WORD),  # the lane that it asks
        ("received", _WORD),
    )


class Grid(ctypes.Structure):
    """One launch."""

    _fields_ = (
        ("kernel", _ADDRESS),
        ("arguments", _ADDRESS),
        ("regions", _ADDRESS),  # the shared memory's, and then one for each argument
        ("region_count", _WORD),
        ("shared", _ADDRESS),
        ("shared_bytes", _WORD),
        ("threads", _ADDRESS),
        ("thread_count", _WORD),
        ("private", _ADDRESS),  # each thread's stack and frame
        ("stack_bytes", _WORD),
        ("frame_bytes", _WORD),
        ("block_count", _WORD),
        ("reverse", _WORD),
        ("block", _WORD),
        ("time", _WORD),  # goes up with each block and each barrier
        ("block_time", _WORD),  # when this block started
        ("spare", _ADDRESS),  # where a bad access goes instead
        ("fault", _WORD),  # the first one, whose details follow
        ("fault_block", _WORD),
        ("fault_thread", _WORD),
        ("fault_site", _WORD),  # the number of an access, or the site at which the thread waits
        ("fault_detail", _WORD),  # an offset in a region, or another thread
    )


class Record:
    """A structure at an address, as generated code sees it: `record["field"]` loads, and assigning to that stores."""

    def __init__(self, b: LoopBuilder, layout: type[ctypes.Structure], array: Value, index: Value | int = 0) -> None:
        self._b, self._layout = b, layout
        self.address = b.offset(array, b.index(index) * ctypes.sizeof(layout))

    def __getitem__(self, name: str) -> Value:
        is_address = (name, _ADDRESS) in self._layout._fields_
        return self._b.load(self._field(name), PTR if is_address else I64)

    def __setitem__(self, name: str, value: Value | int) -> None:
        self._b.store(self._field(name), self._b.index(value))

    def _field(self, name: str) -> Value:
        return self._b.offset(self.address, getattr(self._layout, name).offset)


def report(b: LoopBuilder, thread: Record, fault: Fault, site: Value, detail: Value) -> None:
    """Note a fault, unless there has been one. The scheduler stops at the next barrier."""
    grid = Record(b, Grid, thread["grid"])
    with b.when(b.compare("eq", grid["fault"], Fault.NONE)):
        grid["fault"], grid["fault_site"], grid["fault_detail"] = fault, site, detail
        grid["fault_block"], grid["fault_thread"] = grid["block"], thread["number"]
