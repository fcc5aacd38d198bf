"""Prefetching, during the products, the memory that is needed after them.

A burst of prefetches stalls as long as the loads would. So the addresses of the cache lines are listed in scratch
memory, and the microkernel takes one at each iteration, or at every few.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from hlo_tools.analysis.accesses import Node, Trace
from hlo_tools.analysis.affine import FloorDiv, Index, Var, flattened, index_of, vars_of, weighted_sum
from hlo_tools.backend.cpu.contraction.blocks import LoopValues, advanced
from hlo_tools.backend.cpu.tasks import serial_loops
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Function, Value
from hlo_tools.backend.target import CACHE_LINE_BYTES, Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div

_ROUTINE = "list_cache_lines"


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

    def part(self, e: Emitter, number: Index, count: int) -> Stream:
        """One of so many pieces, which together cover it."""
        size, stride = (self.extents[0], self.strides[0]) if self.extents else (self.run_lines, CACHE_LINE_BYTES)
        moved = self._replace(pointer=e.b.offset(self.pointer, e.value(number * size // count * stride)))
        if self.extents:
            return moved._replace(extents=(ceil_div(size, count), *self.extents[1:]))
        return moved._replace(run_bytes=ceil_div(size, count) * stride)


class LineList(NamedTuple):
    """The addresses of so many cache lines."""

    addresses: Value
    lines: int


class Footprint:
    """The memory that a block of some loops touches. `at` is any point of the block."""

    def __init__(self, e: Emitter, origin: LoopValues, extents: dict[Var, int]) -> None:
        steps = {loop: Var(extent) for loop, extent in extents.items() if extent > 1}
        self.at = advanced(origin, {loop: index_of(step) for loop, step in steps.items()})
        self._e, self._steps, self._outer = e, list(steps.values()), vars_of(tuple(origin.values()))

    def reads(self, nodes: Iterable[Node], known: Instruction | None = None) -> list[Stream]:
        """Of the fusion's parameters, other than through `known`."""
        accesses = Trace(nodes, lambda instr, point: instr is known).accesses
        return self._streams(
            (self._e.operand(x.instr), x.offset) for x in accesses if type(x.instr.op) is ops.Parameter
        )

    def writes(self, stores: Iterable[ElementStore]) -> list[Stream]:
        return self._streams((store.to, flattened(store.at, store.to.dims)) for store in stores)

    def _streams(self, accesses: Iterable[tuple[Array, Index]]) -> list[Stream]:
        return [stream for array, offset in accesses if (stream := self._stream(array, offset))]

    def _stream(self, array: Array, offset: Index) -> Stream | None:
        """None unless the access is affine within the block, and has runs of a cache line."""
        first = Index({atom: n for atom, n in offset.terms.items() if atom not in self._steps}, offset.constant)
        if not (first.vars <= self._outer and _is_arithmetic(first)):
            return None
        itemsize, loops = array.type.itemsize, [(offset.terms.get(step, 0), step.size) for step in self._steps]
        first += sum(min(stride, 0) * (size - 1) for stride, size in loops)
        (_, run), *outer = _merged([(abs(stride) * itemsize, size) for stride, size in loops], itemsize)
        if run < CACHE_LINE_BYTES:
            return None
        strides, extents = (tuple(x[n] for x in reversed(outer)) for n in (0, 1))
        return Stream(self._e.address(array, first)[0], run, extents, strides)


def _is_arithmetic(index: Index) -> bool:
    return all(isinstance(x, Var) or (isinstance(x, FloorDiv) and _is_arithmetic(x.dividend)) for x in index.terms)


def _merged(loops: list[tuple[int, int]], itemsize: int) -> list[tuple[int, int]]:
    """Pairs of a stride in bytes and an extent, from the contiguous one outwards. Windows that overlap count once."""
    merged = [(1, itemsize)]
    for stride, extent in sorted(loops):
        inner, count = merged[-1]
        if stride % inner == 0 and stride <= max(inner * count, CACHE_LINE_BYTES):
            merged[-1] = inner, count + (extent - 1) * stride // inner
        else:
            merged.append((stride, extent))
    return merged


def within(streams: Sequence[Stream], lines: int) -> list[Stream]:
    """Without those that would take it past so many lines."""
    kept: list[Stream] = []
    for stream in streams:
        if stream.lines <= lines:
            kept.append(stream)
            lines -= stream.lines
    return kept


def list_lines(e: Emitter, streams: Sequence[Stream], length: int = 0) -> LineList:
    """At least `length` addresses: the list itself fills the rest, since one that is not mapped costs a page walk."""
    b, lanes, lines, start = e.b, e.b.target.lanes(8), sum(stream.lines for stream in streams), 0
    addresses = b.scratch((max(lines, length) + 2 * lanes) * 8)  # the last vector of each run overhangs
    filler = Stream(addresses, lanes * CACHE_LINE_BYTES, (ceil_div(length - lines, lanes),), (0,))
    for stream in [*streams, filler] if length > lines else streams:
        b.kernel.add_routine(_ROUTINE, partial(_listing_function, b.target))
        (*outer, rows), (*strides, row_stride) = stream.extents or (1,), stream.strides or (0,)
        with serial_loops(e, outer) as point:
            to = b.offset(addresses, e.value(flattened(point, outer) * (rows * stream.run_lines) + start), I64)
            first = b.offset(stream.pointer, e.value(weighted_sum(point, strides)))
            b.call(_ROUTINE, to, first, *map(b.index, (rows, row_stride, stream.run_lines)))
        start += stream.lines
    return LineList(addresses, start)


def _listing_function(target: Target) -> Function:
    b, lanes = LoopBuilder(target, (PTR, PTR, I64, I64, I64)), target.lanes(8)
    to, first, rows, row_stride, run_lines = b.parameters
    steps = b.constant(I64.vector(lanes), tuple(range(0, lanes * CACHE_LINE_BYTES, CACHE_LINE_BYTES)))
    with b.loop(0, rows) as row, b.loop(0, run_lines, lanes) as line:
        address = b.cast("ptrtoint", first, I64) + row * row_stride + line * CACHE_LINE_BYTES
        b.store(b.offset(to, row * run_lines + line, I64), steps + address)
    return b.finish()
