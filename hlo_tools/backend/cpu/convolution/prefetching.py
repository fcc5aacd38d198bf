"""Prefetching, during the products, the memory that is needed after them.

A burst of prefetches stalls as long as the loads would. So the addresses of the cache lines are listed in scratch
memory, and the microkernel takes one at each iteration, or at every few.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.analysis.affine import Index, Var, flattened, weighted_sum
from hlo_tools.backend.cpu.tasks import serial_loops
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.backend.target import CACHE_LINE_BYTES
from hlo_tools.ir.sizes import ceil_div


class Stream(NamedTuple):
    """Contiguous runs of memory, one at each point of `extents`."""

    pointer: Value
    run_bytes: int
    extents: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()  # in bytes

    @property
    def run_lines(self) -> int:
        return ceil_div(self.run_bytes, CACHE_LINE_BYTES)

    @property
    def lines(self) -> int:
        return self.run_lines * math.prod(self.extents)


class Prefetches(NamedTuple):
    """Iteration `i` of the microkernels prefetches the address `addresses[i >> shift]`."""

    addresses: Value
    shift: Value

    def after(self, b: LoopBuilder, iterations: Value) -> Prefetches:
        return self._replace(addresses=b.offset(self.addresses, b.op("lshr", iterations, self.shift), I64))


def stream_of(e: Emitter, array: Array, offset: Index, loops: Sequence[Var]) -> Stream | None:
    """What an access touches while the loops run. None if it stays in place, or has no runs of a cache line."""
    strides, run, outer = {loop: offset.stride(loop) for loop in loops}, 1, {}
    if None in strides.values() or not all(isinstance(atom, Var) for atom in offset.terms):
        return None
    for loop, stride in sorted(strides.items(), key=lambda item: item[1] or 0):
        if stride == run:
            run *= loop.size
        elif stride:
            outer[loop] = stride * array.type.itemsize
    if run * array.type.itemsize < CACHE_LINE_BYTES:
        return None
    first = Index({atom: n for atom, n in offset.terms.items() if atom not in strides}, offset.constant)
    extents = tuple(loop.size for loop in outer)
    return Stream(e.address(array, first)[0], run * array.type.itemsize, extents, tuple(outer.values()))


def list_lines(e: Emitter, streams: Sequence[Stream], iterations: int) -> Prefetches:
    """Spread over that many iterations. A stream that would not fit is left out."""
    b, lanes, kept, lines = e.b, e.b.target.lanes(8), [], 0
    for stream in streams:
        if lines + stream.lines <= iterations:
            kept.append((lines, stream))
            lines += stream.lines
    shift = max(iterations // max(lines, 1), 1).bit_length() - 1
    length = (iterations >> shift) + 1
    addresses = b.scratch((length + lanes) * 8)  # the last vector of each run overhangs
    steps = b.constant(I64.vector(lanes), tuple(range(0, lanes * CACHE_LINE_BYTES, CACHE_LINE_BYTES)))
    for start, stream in kept:
        with serial_loops(e, stream.extents) as point, b.loop(0, stream.run_lines, lanes) as line:
            first = b.cast("ptrtoint", stream.pointer, I64) + e.value(weighted_sum(point, stream.strides))
            run = b.offset(addresses, e.value(flattened(point, stream.extents) * stream.run_lines + start), I64)
            b.store(b.offset(run, line, I64), steps + first + line * CACHE_LINE_BYTES)
    with b.loop(lines, length, lanes) as line:  # an address that is not mapped would cost a page walk
        b.store(b.offset(addresses, line, I64), b.splat(b.cast("ptrtoint", addresses, I64), lanes))
    return Prefetches(addresses, b.index(shift))
