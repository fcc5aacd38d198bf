"""Native code that checks loads and stores. Each check gives the address to use, which is a spare one after a fault.

Races are found by stamping each byte with the time and the thread of its last write and read. Two accesses are ordered
only if they are by one thread, or by one block with a barrier between them, or by different launches.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.backend.gpu.simulator.state import StructView, report
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Function, Value
from hlo_tools.backend.target import Target
from hlo_tools.runtime.cuda.simulator_state import HISTORY_BYTES, Fault, GridState, MemoryRegion, ThreadState

_THREAD_BITS = 11
_SEVERAL_THREADS = 2**_THREAD_BITS - 1


def describe_access(number: int, nbytes: int, alignment: int, *, writes: bool) -> int:
    """One word, so that a check adds little to the code that LLVM has to compile."""
    return number << 25 | writes << 24 | alignment << 12 | nbytes


def unpacked_access(b: LoopBuilder, access: Value) -> Sequence[Value]:
    return [b.op("lshr", access, 25), b.op("lshr", access, 24) & 1, b.op("lshr", access, 12) & 0xFFF, access & 0xFFF]


def check_private(target: Target) -> Function:
    """`(thread, address, access, start, size)`, for a thread's stack or a constant table."""
    b = LoopBuilder(target, (PTR, PTR, I64, PTR, I64))
    thread, address, access, start, size = b.parameters
    return b.finish(
        _bounded(b, StructView(b, ThreadState, thread), address, access, b.cast("ptrtoint", start, I64), size)
    )


def check_region(target: Target) -> Function:
    """`(thread, address, access, number)`, for the grid's region of that number."""
    b = LoopBuilder(target, (PTR, PTR, I64, I64))
    thread, (_, address, access, number) = StructView(b, ThreadState, b.parameters[0]), b.parameters
    grid = StructView(b, GridState, thread["grid"])
    region = StructView(b, MemoryRegion, grid["regions"], number)
    checked = _bounded(b, thread, address, access, region["start"], region["size"])
    is_watched = b.compare("ne", b.cast("ptrtoint", region["history"], I64), 0)
    with b.when(is_watched), b.when(b.compare("eq", grid["fault"], Fault.NONE)):
        _stamp(b, thread, region, b.cast("ptrtoint", address, I64) - region["start"], access)
    return b.finish(checked)


def check_anywhere(target: Target) -> Function:
    """`(thread, address, access, has_private)`, for a pointer that was chosen at run time."""
    b = LoopBuilder(target, (PTR, PTR, I64, I64))
    thread, address, access, has_private = b.parameters
    grid = StructView(b, GridState, StructView(b, ThreadState, thread)["grid"])

    def search(number: Value, found: Sequence[Value]) -> Sequence[Value]:
        region = StructView(b, MemoryRegion, grid["regions"], number)
        holds = b.compare("ult", b.cast("ptrtoint", address, I64) - region["start"], region["size"])
        return [b.select(holds, number, found[0])]

    def check() -> Sequence[Value]:
        checked = b.call("check_region", thread, address, access, b.op("smax", number, 0), returns=PTR)
        assert checked is not None
        return [checked]

    (number,) = b.for_loop(0, grid["region_count"], 1, [b.index(-1)], search)
    may_be_private = b.compare("slt", number, 0) & b.compare("ne", has_private, 0)
    return b.finish(b.choose(may_be_private, lambda: [address], check)[0])


def _bounded(b: LoopBuilder, thread: StructView, address: Value, access: Value, start: Value, size: Value) -> Value:
    site, _, alignment, nbytes = unpacked_access(b, access)
    place = b.cast("ptrtoint", address, I64)
    offset = place - start
    is_outside = b.compare("uge", offset, size) | b.compare("ugt", offset + nbytes, size)
    is_misaligned = b.compare("ne", place & alignment - 1, 0)

    def refuse() -> Sequence[Value]:
        for fault, applies in ((Fault.OUT_OF_BOUNDS, is_outside), (Fault.MISALIGNED, is_misaligned)):
            with b.when(applies):
                report(b, thread, fault, site, offset)
        return [StructView(b, GridState, thread["grid"])["spare"]]

    return b.choose(is_outside | is_misaligned, refuse, lambda: [address])[0]


def _stamp(b: LoopBuilder, thread: StructView, region: StructView, offset: Value, access: Value) -> None:
    grid = StructView(b, GridState, thread["grid"])
    site, direction, _, nbytes = unpacked_access(b, access)
    writes = b.compare("ne", direction, 0)
    now, block_time, since, history = grid["time"], grid["block_time"], region["since"], region["history"]
    mine = now << _THREAD_BITS | thread["number"]

    def is_unordered(stamp: Value) -> Value:
        time = b.op("lshr", stamp, _THREAD_BITS)
        by_other_block = b.compare("sge", time, since) & b.compare("slt", time, block_time)
        return by_other_block | b.compare("eq", time, now) & b.compare("ne", stamp, mine)

    with b.loop(offset, offset + nbytes) as byte:
        write_at = b.offset(history, byte * HISTORY_BYTES)
        read_at = b.offset(write_at, 1, I64)
        written, read = b.load(write_at, I64), b.load(read_at, I64)
        with b.when(is_unordered(written) | writes & is_unordered(read)):
            report(b, thread, Fault.RACE, site, byte)
        with b.when(writes):
            b.store(write_at, mine)
        with b.when(~writes):
            # A read that is not ordered with this one stays on record, as it is not ordered with our next write either.
            b.store(read_at, b.select(is_unordered(read), read | _SEVERAL_THREADS, mine))
