"""What Python, the scheduler and the kernels share while a launch runs. It is all in 64-bit words."""

from __future__ import annotations

import ctypes
from enum import IntEnum

POISON = 0xFF  # NaN as a float, and -1 as an integer
ENDED = 0  # a thread's site otherwise numbers the barrier (above 0) or the shuffle (below 0) at which it waits
HISTORY_BYTES = 16  # for each byte of memory, when races are detected
LANES = 32  # of a warp
BUCKET_BITS = 14

_WORD, ADDRESS = ctypes.c_int64, ctypes.c_void_p


class Fault(IntEnum):
    NONE = 0
    DIVERGENCE = 1
    OUT_OF_BOUNDS = 2
    MISALIGNED = 3
    RACE = 4
    NOT_UNIFORM = 5


class MemoryRegion(ctypes.Structure):
    """Memory that a pointer must stay in: an allocation, or a block's shared memory."""

    _fields_ = (
        ("start", _WORD),
        ("size", _WORD),
        ("history", ADDRESS),  # for each byte, the stamps of a write and of a read; null unless races are detected
        ("since", _WORD),  # accesses before this time cannot race with any to come
    )


class ThreadState(ctypes.Structure):
    _fields_ = (
        ("grid", ADDRESS),
        ("number", _WORD),
        ("stack", ADDRESS),
        ("frame", ADDRESS),  # where its coroutine keeps values while it waits
        ("site", _WORD),
        ("offered", _WORD),  # to a shuffle
        ("source", _WORD),  # the lane that it reads in a shuffle
        ("received", _WORD),
    )


class Request(ctypes.Structure):
    """One load or store of one warp, when traffic is counted."""

    _fields_ = (
        ("warp", _WORD),  # its number in the grid
        ("site", _WORD),
        ("iteration", _WORD),  # a hash of how often each loop around the site has gone round
        ("nbytes", _WORD),  # for each lane
        ("writes", _WORD),
        ("next", _WORD),  # the row of the next request in its bucket, or 0
        ("addresses", _WORD * LANES),  # 0 for a lane that takes no part
    )


class RequestTable(ctypes.Structure):
    """A hash table with chaining. Row 0 ends each chain, and takes the requests for which there is no room."""

    _fields_ = (
        ("rows", ADDRESS),
        ("buckets", ADDRESS),  # 2**BUCKET_BITS numbers of rows
        ("capacity", _WORD),
        ("count", _WORD),
    )


class GridState(ctypes.Structure):
    """One launch."""

    _fields_ = (
        ("kernel", ADDRESS),
        ("arguments", ADDRESS),
        ("regions", ADDRESS),  # the shared memory's, and then one for each argument
        ("region_count", _WORD),
        ("shared", ADDRESS),
        ("shared_bytes", _WORD),
        ("threads", ADDRESS),
        ("thread_count", _WORD),
        ("private", ADDRESS),  # each thread's stack and frame
        ("stack_bytes", _WORD),
        ("frame_bytes", _WORD),
        ("block_count", _WORD),
        ("reverse", _WORD),
        ("block", _WORD),
        ("time", _WORD),  # goes up with each block and each barrier
        ("block_time", _WORD),  # when this block started
        ("requests", ADDRESS),  # a RequestTable, if the kernel records its accesses
        ("spare", ADDRESS),  # where a bad access goes instead
        ("fault", _WORD),  # the first one, whose details follow
        ("fault_block", _WORD),
        ("fault_thread", _WORD),
        ("fault_site", _WORD),  # the number of an access, or the site at which the thread waits
        ("fault_detail", _WORD),  # an offset in a region, or another thread
    )
