"""Merge path: merging two sorted runs in parallel, with each thread producing one chunk of the result.

A binary search along a diagonal tells a thread how many records each run gives to the chunks before its own. From there
it merges serially.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.sort.records import Record, RecordOrder, Records
from hlo_tools.backend.loop_ir.nodes import I64, Value


class SortedRun(NamedTuple):
    start: Value
    size: Value


class MergePath:
    """Of equal records, those of the left run come first. Only the right run may be empty.

    A span is a range of each run: the start and end in the left one, then in the right one.
    """

    def __init__(
        self, e: Emitter, order: RecordOrder, records: Records, left: SortedRun, right: SortedRun, chunk_size: int
    ) -> None:
        self.e, self.b, self.order, self.records, self.left, self.right = e, e.b, order, records, left, right
        self.size, self.chunk_size = left.size + right.size, chunk_size

    def emit_chunk(self, chunk: Value, chunk_bits: Value, keep: int, put: Callable[[Value, Record], None]) -> None:
        """Call `put` with each rank of the chunk that lies below `keep`, and its record."""
        b, first = self.b, chunk * self.chunk_size
        stop = b.op("smin", b.op("smin", self.size, keep), first + self.chunk_size)
        with b.when(b.compare("slt", first, stop)):
            i, left_end, j, right_end = self._span(chunk, chunk_bits)

            def step(rank: Value, heads: Sequence[Value]) -> list[Value]:
                i, j = heads
                has_right = b.compare("slt", j, right_end)
                at = self.left.start + b.op("smin", i, self.left.size - 1)
                left, right = self.records[at], self.records[b.select(has_right, self.right.start + j, at)]
                takes_right = has_right & (b.compare("sge", i, left_end) | self.order.precedes(self.e, right, left))
                put(rank, [b.select(takes_right, *pair) for pair in zip(right, left, strict=True)])
                taken = b.cast("zext", takes_right, I64)
                return [i + 1 - taken, j + taken]

            b.for_loop(first, stop, 1, [i, j], step)

    def _span(self, chunk: Value, chunk_bits: Value) -> Sequence[Value]:
        """A span whose merge begins with the chunk's records.

        If the comparator is not a strict weak order, separate searches may contradict each other and lose records. So
        all threads then partition the runs at one diagonal, then the half that holds their chunk, and so on.
        """
        b = self.b
        whole = [b.index(0), self.left.size, b.index(0), self.right.size]
        if self.order.is_consistent:
            return self._partition(whole, chunk * self.chunk_size)[1]

        def halve(done: Value, span: Sequence[Value]) -> list[Value]:
            bit = chunk_bits - 1 - done
            leading = b.op("lshr", chunk, bit)
            halves = self._partition(span, b.op("smin", ((leading | 1) << bit) * self.chunk_size, self.size))
            return [b.select(b.compare("eq", leading & 1, 0), *ends) for ends in zip(*halves, strict=True)]

        return b.for_loop(0, chunk_bits, 1, whole, halve)

    def _partition(self, span: Sequence[Value], rank: Value) -> tuple[list[Value], list[Value]]:
        """Cut a span where the merge path crosses the diagonal of `rank`: the earlier records, and the rest."""
        b, (left_start, left_end, right_start, right_end) = self.b, span

        def bisect(bounds: Sequence[Value]) -> list[Value]:
            low, high = bounds
            middle = b.op("lshr", low + high, 1)
            left, right = self.records[self.left.start + middle], self.records[self.right.start + rank - 1 - middle]
            is_late = self.order.precedes(self.e, right, left)
            return [b.select(is_late, low, middle + 1), b.select(is_late, middle, high)]

        bounds = [b.op("smax", left_start, rank - right_end), b.op("smin", left_end, rank - right_start)]
        i, _ = b.while_loop(bounds, lambda now: b.compare("slt", now[0], now[1]), bisect)
        return [left_start, i, right_start, rank - i], [i, left_end, rank - i, right_end]
