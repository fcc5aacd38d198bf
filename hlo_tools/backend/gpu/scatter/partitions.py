"""The method in which each block owns a partition of the keys: one launch, and no workspace.

Every block reads all the indices of its row, and collects its own items in shared memory. It sorts them by key and
number, which undoes the chance order in which they arrived, and applies the segments. If they do not all fit, it takes
a shorter range of the items at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import unflattened
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.scatter.segments import Segments
from hlo_tools.backend.gpu.scatter.updates import Scatter
from hlo_tools.backend.gpu.sort.bitonic import sort_in_shared_memory
from hlo_tools.backend.loop_ir.nodes import I32, I64, Type, Value
from hlo_tools.backend.schedules import require
from hlo_tools.ir.sizes import ceil_div

LIST_BYTES = 16368  # with its counter it is 16 KiB, so that the kernel may share a launch
_INDICES_IN_FLIGHT = 8  # of a thread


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

    def launch(self) -> None:
        b = self.b

        def take_range(state: Sequence[Value]) -> list[Value]:
            start, span = state
            count = self._collect(start, b.op("smin", start + span, self.length))
            fits = b.compare("sle", count, self.capacity)
            with b.when(fits):
                sort_in_shared_memory(b, self.records, self.type, count)
                self._apply(count)
            b.barrier()
            shorter = b.op("smax", b.op("lshr", span, 1), self.capacity)
            return [b.select(fits, start + span, start), b.select(fits, span, shorter)]

        # The first range fills half of the list, if the keys are spread evenly.
        span = max(self.capacity, self.capacity * self.partitions // 2)
        b.while_loop([b.index(0), b.index(span)], lambda state: b.compare("slt", state[0], self.length), take_range)
        b.launch(self.blocks)

    def _collect(self, start: Value, stop: Value) -> Value:
        """Gives the number of this block's items in the range. The list is complete only if it can hold them."""
        e, b, scatter = self.e, self.b, self.scatter
        with b.when(b.compare("eq", b.thread, 0)):
            b.store(self.counter, b.constant(I32, 0))
        b.barrier()
        unrolled = min(_INDICES_IN_FLIGHT, ceil_div(self.length, b.threads))
        with b.loop(start + b.thread, stop, unrolled * b.threads) as first:
            numbers = [first + n * b.threads for n in range(unrolled)]
            keys = [
                scatter.key(e, self.row, e.variable(b.op("smin", n, self.length - 1), self.length)) for n in numbers
            ]
            for number, key in zip(numbers, keys, strict=True):
                is_own = b.compare(
                    "eq",
                    b.resize(key, I32, signed=False) & self.partitions - 1,
                    b.resize(e.value(self.partition), I32, signed=False),
                )
                with b.when(is_own), b.when(b.compare("slt", number, stop) & b.compare("ne", key, scatter.key_count)):
                    self._append(b.resize(key << self.shift | number, self.type, signed=False))
        b.barrier()
        return b.resize(b.load(self.counter, I32), I64, signed=False)

    def _append(self, record: Value) -> None:
        b = self.b
        place = b.resize(b.atomic("add", self.counter, b.constant(I32, 1)), I64, signed=False)
        with b.when(b.compare("slt", place, self.capacity)):
            b.store(b.offset(self.records, place, self.type), record)

    def _apply(self, count: Value) -> None:
        e, b = self.e, self.b

        def item(rank: Value) -> tuple[Value, Value]:
            record = b.resize(b.load(b.offset(self.records, rank, self.type), self.type), I64, signed=False)
            return b.op("lshr", record, self.shift), record & (1 << self.shift) - 1

        segments = Segments(e, self.scatter, self.row, item, count, self.width, self.prefetch)
        with b.loop(b.thread, count * self.columns, b.threads) as task:
            rank, column = unflattened(e.variable(task, self.capacity * self.columns), (self.capacity, self.columns))
            segments.apply_if_first(e.value(rank), self.split * self.columns + column)
