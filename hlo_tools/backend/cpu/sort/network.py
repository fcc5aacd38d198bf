"""A bitonic sorting network, for rows with one narrow key.

A key and its position fill one 32-bit word, so no two words are equal and the sort is stable. Comparing two vectors of
words takes a minimum and a maximum. The sorted order runs down each lane in turn: word i is in vector i % vectors, at
lane i // vectors. So all but a few stages compare whole vectors, and need no shuffle.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.orders import Key
from hlo_tools.backend.cpu.sort.routines import call_routine
from hlo_tools.backend.cpu.tasks import ParallelLoop
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import SortRows, key_bits, read_key
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, I64, PTR, Function, Value
from hlo_tools.backend.target import Target

_POSITION_BITS = 16
_PADDING = 2**31 - 1  # follows every other word
_GROUP = 8  # vectors that stay in registers for three stages


def fits_network(keys: Sequence[Key], length: int) -> bool:
    is_narrow = len(keys) == 1 and key_bits(keys[0].value.array.type) + _POSITION_BITS <= I32.bits
    return is_narrow and length <= 1 << _POSITION_BITS


def sort_by_network(kernel: Kernel, rows: SortRows, key: Key, lanes: int, task_size: int) -> None:
    """`lanes` keys are computed at a time."""
    e = Emitter(b := PhaseBuilder(kernel))
    length, width, parallel = rows.length, b.target.lanes(4), ParallelLoop(rows.dims, task_size)
    padded = max(1 << (length - 1).bit_length(), _GROUP * width)
    words, vectors = b.scratch(4 * padded), padded // width
    with parallel.points(e) as row:
        if padded > length:
            with b.loop(length - length % width, padded, width) as i:
                b.store(b.offset(words, i, I32), b.constant(I32.vector(width), _PADDING))
        with b.loop(0, length, lanes) as i:
            first = b.op("smin", i, length - lanes)  # the last vector overlaps the one before
            keys = read_key(rows, key, e, row, e.variable(first, length - lanes + 1) + e.lanes(lanes))
            positions = b.lane_numbers(I32.vector(lanes)) + b.cast("trunc", first, I32)
            b.store(b.offset(words, first, I32), b.cast("sext", keys, I32) << _POSITION_BITS | positions)
        call_routine(b, bitonic_sort, words, vectors)
        with b.loop(0, length, vectors) as first:
            lane = b.offset(words, b.op("udiv", first, vectors), I32)
            with b.loop(0, b.op("smin", b.index(length) - first, vectors)) as i:
                word = b.load(b.offset(lane, i * width, I32), I32)
                rows.move(e, row, b.cast("zext", word & (1 << _POSITION_BITS) - 1, I64), first + i)
    b.add_phase(parallel.tasks)


def bitonic_sort(target: Target) -> Function:
    """Sort some vectors of words. Their number is a power of two, and at least a group."""
    b = LoopBuilder(target, (PTR, I64))
    _Network(b, *b.parameters).sort()
    return b.finish()


class _Network:
    """Merging two sorted runs compares each word with its mirror image, and then at distances that halve down to one.

    Sizes and strides count bytes.
    """

    def __init__(self, b: LoopBuilder, words: Value, vectors: Value) -> None:
        self.b, self.words, self.type = b, words, I32.vector(b.target.lanes(4))
        self.step = 4 * self.type.lanes
        self.total = vectors * self.step

    def sort(self) -> None:
        b = self.b
        self._pass(b.index(self.step), [(1, 1), (3, 2), (1, 1), (7, 4), (2, 2), (1, 1)])

        def merge(state: Sequence[Value]) -> list[Value]:
            (size,) = state  # of a merged run, which beyond the total takes several lanes

            def within_lanes() -> list[Value]:
                stride = b.op("lshr", size, 3)
                self._pass(stride, [(7, 4), (2, 2), (1, 1)], mirrored=True)
                return [stride]

            def across_lanes() -> list[Value]:
                for level in range(1, self.type.lanes.bit_length()):
                    with b.when(b.compare("eq", size, self.total << level)):
                        self._across_lanes(1 << level)
                return [self.total]

            done = b.choose(b.compare("sle", size, self.total), within_lanes, across_lanes)
            b.while_loop(done, lambda now: b.compare("slt", self.step, now[0]), self._halve)
            return [size * 2]

        last = self.total * self.type.lanes
        b.while_loop([b.index(2 * _GROUP * self.step)], lambda now: b.compare("sle", now[0], last), merge)

    def _halve(self, state: Sequence[Value]) -> list[Value]:
        """The three stages after the one at this stride. The last pass may repeat some, which changes nothing."""
        stride = self.b.op("smax", self.b.op("lshr", state[0], 3), self.step)
        self._pass(stride, [(4, 4), (2, 2), (1, 1)])
        return [stride]

    def _pass(self, stride: Value, stages: Sequence[tuple[int, int]], *, mirrored: bool = False) -> None:
        """In each group, a stage (flip, bit) orders the vectors k and k ^ flip, for each k without that bit."""
        b, within = self.b, stride - 1
        with b.loop(0, b.op("lshr", self.total, 3), self.step) as i:
            start = (i & ~within) * _GROUP | i & within
            upper = start ^ stride - self.step if mirrored else start
            halves = [b.offset(self.words, start), b.offset(b.offset(self.words, stride * 4), upper)]
            places = [b.offset(half, stride * k) for half in halves for k in range(_GROUP // 2)]
            x = [b.load(place, self.type) for place in places]
            for flip, bit in stages:
                for k in (k for k in range(_GROUP) if not k & bit):
                    x[k], x[k ^ flip] = b.op("smin", x[k], x[k ^ flip]), b.op("smax", x[k], x[k ^ flip])
            for place, vector in zip(places, x, strict=True):
                b.store(place, vector)

    def _across_lanes(self, span: int) -> None:
        """The stages that compare different lanes, in a merge of runs that together take `span` lanes."""
        b = self.b
        with b.loop(0, b.op("lshr", self.total, 1), self.step) as i:
            places = b.offset(self.words, i), b.offset(self.words, self.total - self.step - i)
            x, y = (b.load(place, self.type) for place in places)
            x, y = self._ordered(x, self._flipped(y, span - 1), span // 2)
            for place, vector in zip(places, (x, self._flipped(y, span - 1)), strict=True):
                for level in reversed(range(span.bit_length() - 2)):
                    vector, _ = self._ordered(vector, self._flipped(vector, 1 << level), 1 << level)
                b.store(place, vector)

    def _flipped(self, x: Value, flip: int) -> Value:
        return self.b.shuffle(x, x, (lane ^ flip for lane in range(x.lanes)))

    def _ordered(self, x: Value, y: Value, bit: int) -> tuple[Value, Value]:
        """The first result takes the greater word in lanes whose number has this bit, and the lesser in the others."""
        b = self.b
        least, most = b.op("smin", x, y), b.op("smax", x, y)
        pattern = [lane + x.lanes * bool(lane & bit) for lane in range(x.lanes)]
        return b.shuffle(least, most, pattern), b.shuffle(most, least, pattern)
