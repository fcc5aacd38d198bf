"""Top-k as one scan of each row.

An element is a candidate only if it beats the worst of the best k so far, which soon becomes rare, so most vectors
cost one comparison. Whenever the buffer of candidates is full, it is sorted and cut back to k. A short
row needs no scan: it stays in registers, and gives up its best element k times.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.affine import Point
from hlo_tools.backend.cpu.sort.pieces import pieces_of, position_at
from hlo_tools.backend.cpu.sort.words import buffer_bytes, sort_words
from hlo_tools.backend.cpu.walks import Shares
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import TopKRows, key_bits
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Type, Value
from hlo_tools.ir.graph import Computation, Instruction

_BLOCK = 32  # elements that are tested together
_SHORT_ROW = 64  # elements; one bit for each must fit in an integer
_CANDIDATE_COST = 200  # simple operations for each of the k results, over all the sorts


class _TopK:
    """The buffer of candidates holds words. `seen` counts the elements scanned, and `count` those in the buffer."""

    def __init__(self, e: Emitter, rows: TopKRows) -> None:
        self.e, self.b, self.rows = e, e.b, rows
        self.k, self.type = rows.hero.op.k, rows.hero.operands[0].array.type
        self.key = rows.key
        self.full = 2 * self.k
        self.capacity = min(self.full + _BLOCK - 1, rows.length)
        self.words, self.spare = (e.b.scratch(buffer_bytes(self.capacity)) for _ in range(2))

    def select(self, row: Point) -> None:
        """Leave the positions of the best k at the front of the buffer, in order."""
        if self.rows.length <= _SHORT_ROW:
            self._take_in_turn(row)
        else:
            self._scan(row)

    def _take_in_turn(self, row: Point) -> None:
        b, length = self.b, self.rows.length
        keys = b.splat(self.key(self.e, row, self.e.lanes(length)), length)
        greatest = (1 << keys.type.bits - 1) - 1

        def take(place: Value, state: Sequence[Value]) -> list[Value]:
            keys, left = state  # a key that is taken becomes the greatest, which others may be too
            position = _lowest_bit(b, _as_bits(b, b.compare("eq", keys, _least_lane(b, keys))) & left)
            b.store(b.offset(self.words, place, I64), position)
            is_taken = b.compare("eq", b.lane_numbers(keys.type), b.cast("trunc", position, keys.type.scalar))
            return [b.select(is_taken, greatest, keys), left ^ b.index(1) << position]

        b.for_loop(0, self.k, 1, [keys, b.index(-1)], take)

    def _scan(self, row: Point) -> None:
        b, length = self.b, self.rows.length

        def fill_and_cut(state: Sequence[Value]) -> list[Value]:
            seen, count, threshold = state
            at_first = b.select(b.compare("eq", seen, 0), b.index((1 << _BLOCK) - 1), 0)
            seen, count = b.while_loop(
                [seen, count],
                lambda now: b.compare("slt", now[0], length) & b.compare("slt", now[1], self.full),
                lambda now: self._scan_block(row, now[0], now[1], threshold, at_first),
            )
            for piece in pieces_of(self.key, self.type):
                piece.reload(self.e, row, length, self.words, 0, count)
                sort_words(b, self.words, self.spare, count, most=self.capacity, bits=piece.bits)
            worst = self.e.variable(position_at(b, self.words, self.k - 1), length)
            return [seen, b.index(self.k), self.key(self.e, row, worst)]

        unknown = b.constant(Type("i", key_bits(self.type)), 0)
        b.while_loop([b.index(0), b.index(0), unknown], lambda now: b.compare("slt", now[0], length), fill_and_cut)

    def _scan_block(self, row: Point, seen: Value, count: Value, threshold: Value, forced: Value) -> list[Value]:
        """`forced` has a bit set for each lane as long as there is no threshold."""
        b, last = self.b, self.rows.length - _BLOCK
        first = b.op("smin", seen, last)  # the last block overlaps the one before
        keys = b.splat(self.key(self.e, row, self.e.variable(first, last + 1) + self.e.lanes(_BLOCK)), _BLOCK)
        hits = b.op("lshr", _as_bits(b, b.compare("slt", keys, threshold)) | forced, seen - first)

        def append_lowest(state: Sequence[Value]) -> list[Value]:
            hits, count = state
            b.store(b.offset(self.words, count, I64), seen + _lowest_bit(b, hits))
            return [hits & hits - 1, count + 1]

        return [seen + _BLOCK, b.while_loop([hits, count], lambda now: b.compare("ne", now[0], 0), append_lowest)[1]]


def _as_bits(b: LoopBuilder, mask: Value) -> Value:
    return b.cast("zext", b.reinterpret(mask, Type("i", mask.lanes)), I64)


def _lowest_bit(b: LoopBuilder, bits: Value) -> Value:
    return b.op("popcount", ~bits & bits - 1)


def _least_lane(b: LoopBuilder, x: Value) -> Value:
    """With an odd number of lanes the halves overlap, which a minimum does not mind."""
    while x.lanes > 1:
        half = (x.lanes + 1) // 2
        x = b.op("smin", b.shuffle(x, x, range(half)), b.shuffle(x, x, range(x.lanes - half, x.lanes)))
    return x


def emit_top_k(kernel: Kernel, body: Computation, hero: Instruction) -> None:
    if hero.shape.arrays()[0].size == 0:
        return
    e, rows = Emitter(b := PhaseBuilder(kernel)), TopKRows(body, hero)
    top = _TopK(e, rows)
    shares = Shares(rows.dims, rows.length + _CANDIDATE_COST * top.k)
    with shares.loop(e) as row:
        top.select(row)
        with b.loop(0, top.k) as place:
            rows.move(e, row, position_at(b, top.words, place), place)
    b.add_phase(shares.tasks)
