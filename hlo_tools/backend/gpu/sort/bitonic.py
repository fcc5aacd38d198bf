"""Bitonic sorting networks, for records that are one integer each and all differ.

Every comparison puts the smaller record first. So each merge starts with a flip, which compares the records of two
sorted runs from the middle outwards. Its other steps compare at half the distance of the step before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.loop_ir.nodes import I32, I64, Type, Value

_MOST_RANKED = 512
_INDEX_MASK = 2**20 - 1  # it changes no index into shared memory, but shows that 32 bits will do

_Exchange = Callable[[Sequence[Value], Value], list[Value]]  # the records of the thread whose number differs in a mask


def last_record(b: GridBuilder, type: Type) -> Value:
    """Padding. No record comes after it."""
    return b.constant(type, 2 ** (type.bits - 1) - 1)


class RegisterSort:
    """Each group of `threads` adjacent threads sorts the records in its registers. The whole block must take part.

    A step is within a thread, or between lanes by shuffles, or between warps through shared memory.
    """

    def __init__(self, b: GridBuilder, type: Type, threads: int, most_per_thread: int) -> None:
        self.b, self.type, self.levels = b, type, threads.bit_length() - 1
        self.memory = b.shared(b.threads * most_per_thread * type.bits // 8 if threads > WARP else 0)

    def sorted(self, records: Sequence[Value]) -> Sequence[Value]:
        """Each thread gives a power of two of records, and gets as many of consecutive ranks."""
        b, records, in_warp = self.b, list(records), min(self.levels, WARP.bit_length() - 1)
        for power in range(1, len(records).bit_length()):
            records = self._halving_steps(self._within_thread(records, 2**power - 1), 2**power // 4)

        def merge_in_warp(level: Value, records: Sequence[Value]) -> Sequence[Value]:
            records = self._steps(self._flip(records, level, self._shuffled), level, 0, self._shuffled)
            return self._halving_steps(records, len(records) // 2)

        def merge_warps(level: Value, records: Sequence[Value]) -> Sequence[Value]:
            records = self._steps(self._flip(records, level, self._shared), level, in_warp, self._shared)
            records = self._steps(records, b.index(in_warp), 0, self._shuffled)
            return self._halving_steps(records, len(records) // 2)

        merged = b.for_loop(0, in_warp, 1, records, merge_in_warp) if in_warp else records
        return b.for_loop(in_warp, self.levels, 1, merged, merge_warps) if self.levels > in_warp else merged

    def _within_thread(self, records: Sequence[Value], mask: int) -> list[Value]:
        pairs = ((n, *sorted((n, n ^ mask))) for n in range(len(records)))
        return [self.b.op("smin" if n == low else "smax", records[low], records[high]) for n, low, high in pairs]

    def _halving_steps(self, records: Sequence[Value], distance: int) -> list[Value]:
        while distance:
            records, distance = self._within_thread(records, distance), distance // 2
        return list(records)

    def _flip(self, records: Sequence[Value], level: Value, exchange: _Exchange) -> list[Value]:
        bit = self.b.index(1) << level
        return self._keep(records, exchange(records, 2 * bit - 1)[::-1], bit)

    def _steps(self, records: Sequence[Value], above: Value, lowest: int, exchange: _Exchange) -> Sequence[Value]:
        """One for each bit of the thread's number, from the one below `above` down to `lowest`."""

        def step(done: Value, records: Sequence[Value]) -> list[Value]:
            bit = self.b.index(1) << above - 1 - done
            return self._keep(records, exchange(records, bit), bit)

        return self.b.for_loop(0, above - lowest, 1, records, step)

    def _keep(self, ours: Sequence[Value], theirs: Sequence[Value], bit: Value) -> list[Value]:
        """The smaller of each pair, in the thread whose number lacks the bit, and the larger in the other."""
        b, is_late = self.b, self.b.compare("ne", self.b.thread & bit, 0)
        return [b.select(b.compare("slt", y, x) ^ is_late, y, x) for x, y in zip(ours, theirs, strict=True)]

    def _shuffled(self, records: Sequence[Value], mask: Value) -> list[Value]:
        return [self.b.warp_shuffle(x, self.b.lane ^ mask) for x in records]

    def _shared(self, records: Sequence[Value], mask: Value) -> list[Value]:
        """Each thread's records lie in pieces of 16 bytes, so that the accesses are vectors with no bank conflict."""
        b, width = self.b, min(len(records), 128 // self.type.bits)

        def address(thread: Value, n: int) -> Value:
            return b.offset(
                b.offset(self.memory, thread * width, self.type), n // width * width * b.threads + n % width, self.type
            )

        for n, x in enumerate(records):
            b.store(address(b.thread, n), x)
        b.barrier()
        theirs = [b.load(address(b.thread ^ mask, n), self.type) for n in range(len(records))]
        b.barrier()
        return theirs


def sort_in_shared_memory(b: GridBuilder, memory: Value, type: Type, count: Value) -> None:
    """The block sorts a number of records that is known only when it runs. It ends with a barrier.

    The memory is aligned for vectors, and has room for a whole number of them.
    """
    is_short = b.compare("sle", count, min(b.threads, _MOST_RANKED))
    b.choose(is_short, lambda: _sort_by_ranks(b, memory, type, count), lambda: _sort_by_network(b, memory, type, count))


def _sort_by_ranks(b: GridBuilder, memory: Value, type: Type, count: Value) -> list[Value]:
    """A thread takes one record, and counts those that precede it. For a few, that is quicker than many barriers."""
    width, at = 128 // type.bits, partial(b.offset, memory, element=type)
    vectors, has_record = b.op("udiv", count + width - 1, width), b.compare("slt", b.thread, count)
    with b.when(b.compare("slt", count + b.thread, vectors * width)):
        b.store(at(count + b.thread), last_record(b, type))
    b.barrier()
    own = b.load(at(b.select(has_record, b.thread, 0)), type)

    def add_earlier(vector: Value, rank: Sequence[Value]) -> list[Value]:
        others = [b.load(at(vector * width + n), type) for n in range(width)]
        return [sum((b.cast("zext", b.compare("slt", x, own), I32) for x in others), rank[0])]

    (rank,) = b.for_loop(0, b.select(has_record, vectors, 0), 1, [b.constant(I32, 0)], add_earlier)
    b.barrier()
    with b.when(has_record):
        b.store(at(b.resize(rank, I64, signed=False)), own)
    b.barrier()
    return []


def _sort_by_network(b: GridBuilder, memory: Value, type: Type, count: Value) -> list[Value]:
    levels = 64 - b.op("clz", count - 1)
    with b.loop(0, levels) as level, b.loop(0, level + 1) as done:
        bit = b.index(1) << level - done & _INDEX_MASK
        mask = b.select(b.compare("eq", done, 0), 2 * bit - 1, bit)
        with b.loop(b.thread, b.index(1) << levels - 1 & _INDEX_MASK, b.threads) as pair:
            low = 2 * pair - (pair & (bit - 1 & _INDEX_MASK))  # the pair's number, with a 0 put in at `bit`
            high = (low ^ mask) & _INDEX_MASK
            with b.when(b.compare("slt", high, count)):
                first, second = (b.offset(memory, n, type) for n in (low, high))
                x, y = b.load(first, type), b.load(second, type)
                b.store(first, b.op("smin", x, y))
                b.store(second, b.op("smax", x, y))
        b.barrier()
    return []
