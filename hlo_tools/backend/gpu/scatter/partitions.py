"""The method in which each block owns a partition of the keys: one launch, and no workspace.

Every block reads all the indices of its row, and collects its own items in shared memory. It sorts them by key and
number, which undoes the chance order in which they arrived, and applies the segments. If they do not all fit, it takes
a shorter range of the items at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import ZERO, unflattened
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.scatter.segments import Segments
from hlo_tools.backend.gpu.scatter.updates import Scatter
from hlo_tools.backend.gpu.sort.bitonic import sort_in_shared_memory
from hlo_tools.backend.loop_ir.nodes import I32, I64, Type, Value
from hlo_tools.backend.schedules import require
from hlo_tools.ir.sizes import ceil_div, power_above

LIST_BYTES = 16368  # with its counter it is 16 KiB, so that the kernel may share a launch
_INDICES_IN_FLIGHT = 16  # of a thread
_INDICES_IN_A_VECTOR = 4


def record_type(scatter: Scatter) -> Type | None:
    """An integer that holds a key and an item's number."""
    bits = scatter.key_count.bit_length() + scatter.count(scatter.items).bit_length()
    return I32 if bits < I32.bits else I64 if bits < I64.bits else None


class PartitionedScatter:
    """A block takes one row, the keys that are equal modulo `partitions`, and one of `splits` ranges of columns."""

    def __init__(
        self, b: GridBuilder, scatter: Scatter, partitions: int, splits: int, width: int, prefetch: int
    ) -> None:
        type = record_type(scatter)
        require(type, "partition is only for a scatter in which a key and an update's number fit in 63 bits")
        assert type is not None
        self.b, self.e, self.scatter, self.type = b, Emitter(b), scatter, type
        self.partitions, self.width, self.prefetch = partitions, width, prefetch
        self.length, columns = scatter.count(scatter.items), scatter.count(scatter.free) // width
        require(splits >= 1 and columns % splits == 0, f"column_splits must divide the {columns} columns")
        self.columns, self.shift = columns // splits, self.length.bit_length()
        self.capacity = min(self.length, LIST_BYTES * 8 // type.bits)
        self.counter, self.records = b.shared(4), b.shared(self.capacity * type.bits // 8)
        dims = (*scatter.sizes_of(scatter.rows), partitions, splits)
        self.blocks = math.prod(dims)
        *row, self.partition, self.split = unflattened(self.e.variable(b.block, self.blocks), dims)
        self.row = tuple(row)

    def launch(self, *, fills: bool) -> None:
        b = self.b

        def take_range(state: Sequence[Value]) -> list[Value]:
            start, span = (_at_most(b, x, self.length) for x in state)
            found = self._collect(start, b.op("smin", start + span, self.length))
            fits, count = b.compare("sle", found, self.capacity), _at_most(b, found, self.capacity)
            with b.when(fits):
                sort_in_shared_memory(b, self.records, self.type, count)
                self._apply(count)
            b.barrier()
            shorter = b.op("smax", b.op("lshr", span, 1), self.capacity)
            return [b.select(fits, start + span, start), b.select(fits, span, shorter)]

        if fills:
            self._fill()
        # The first range fills half of the list, if the keys are spread evenly.
        span = max(self.capacity, self.capacity * self.partitions // 2)
        b.while_loop([b.index(0), b.index(span)], lambda state: b.compare("slt", state[0], self.length), take_range)
        b.launch(self.blocks)

    def _fill(self) -> None:
        """The part of the result that this block owns. The stores complete while it reads the indices."""
        e, b, scatter = self.e, self.b, self.scatter
        width = math.gcd(self.width, max(1, 16 // scatter.updates[0].array.type.itemsize))
        dims = (ceil_div(scatter.key_count, self.partitions), self.columns * self.width // width)
        with b.loop(b.thread, math.prod(dims), b.threads) as task:
            nth, column = unflattened(e.variable(task, math.prod(dims)), dims)
            key, first = nth * self.partitions + self.partition, (self.split * dims[1] + column) * width
            with b.when(e.holds([scatter.key_count - 1 - key])):
                key = e.capped(key, scatter.key_count)
                sources = (scatter.source(self.row, ZERO, first + n) for n in range(width))
                scatter.store_fill(e, [scatter.target_of_key(key, source) for source in sources])

    def _collect(self, start: Value, stop: Value) -> Value:
        """Gives the number of this block's items in the range. The list is complete only if it can hold them."""
        b = self.b
        with b.when(b.compare("eq", b.thread, 0)):
            b.store(self.counter, b.constant(I32, 0))
        b.barrier()
        width = math.gcd(self.length, _INDICES_IN_A_VECTOR)
        vectors = min(_INDICES_IN_FLIGHT // width, ceil_div(self.length, width * b.threads))
        chunk = vectors * width * b.threads
        with b.loop(b.op("udiv", start, chunk), b.op("udiv", stop + chunk - 1, chunk)) as number:
            self._collect_vectors(number * (vectors * b.threads) + b.thread, vectors, width, start, stop)
        b.barrier()
        return b.resize(b.load(self.counter, I32), I64, signed=False)

    def _collect_vectors(self, first: Value, vectors: int, width: int, start: Value, stop: Value) -> None:
        """Few items are the block's own. So a thread notes those as bits, with no branch, and then visits the bits."""
        e, b, count = self.e, self.b, self.length // width
        own, bits = b.resize(e.value(self.partition), I32, signed=False), b.constant(I32, 0)
        for vector in range(vectors):
            item = e.variable(b.op("smin", first + vector * b.threads, count - 1), count) * width
            for lane in range(width):
                key = b.resize(self.scatter.key(e, self.row, item + lane), I32, signed=False)
                is_own = b.compare("eq", key & self.partitions - 1, own)
                bits = b.select(is_own, bits | 1 << vector * width + lane, bits)

        def visit(state: Sequence[Value]) -> list[Value]:
            bit = 31 - b.op("clz", state[0])
            wide = b.resize(bit, I64, signed=False) & 31
            number = (first + b.op("udiv", wide, width) * b.threads) * width + (wide & width - 1)
            with b.when(b.compare("sge", number, start) & b.compare("slt", number, stop)):
                key = self.scatter.key(e, self.row, e.variable(number, self.length))
                with b.when(b.compare("ne", key, self.scatter.key_count)):
                    self._append(b.resize(key << self.shift | number, self.type, signed=False))
            return [state[0] ^ b.constant(I32, 1) << bit]

        b.while_loop([bits], lambda state: b.compare("ne", state[0], 0), visit)

    def _append(self, record: Value) -> None:
        b = self.b
        place = b.resize(b.atomic("add", self.counter, b.constant(I32, 1)), I64, signed=False)
        with b.when(b.compare("slt", place, self.capacity)):
            b.store(b.offset(self.records, place, self.type), record)

    def _apply(self, count: Value) -> None:
        e, b = self.e, self.b

        def item(rank: Value) -> tuple[Value, Value]:
            record = b.load(b.offset(self.records, rank, self.type), self.type)
            key = (
                b.resize(b.op("lshr", record, self.shift), I64, signed=False)
                & power_above(self.scatter.key_count + 1) - 1
            )
            return key, b.resize(record & (1 << self.shift) - 1, I64, signed=False)

        segments = Segments(e, self.scatter, self.row, item, count, self.width, self.prefetch)
        with b.loop(b.thread, count * self.columns, b.threads) as task:
            rank, column = unflattened(e.variable(task, self.capacity * self.columns), (self.capacity, self.columns))
            segments.apply_if_first(e.value(rank), self.split * self.columns + column)


def _at_most(b: GridBuilder, x: Value, most: int) -> Value:
    """Of a value that is not negative. The mask shows the range analysis that, so that it can use 32 bits."""
    return b.op("smin", x, most) & power_above(most + 1) - 1
