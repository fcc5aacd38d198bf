"""The words that are sorted in place of the elements.

A word has a position in its lower half, and in its upper half a piece of that element's key, as an unsigned number.
Sorting stably by each piece in turn, the least significant first, sorts by the whole key.
"""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import KeyReader, key_bits
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.ir.types import ElementType

HALF_BITS = 32


class Piece(NamedTuple):
    """Some of the bits of a key."""

    key: KeyReader
    shift: int
    bits: int

    def word(self, e: Emitter, row: Point, position: Index) -> Value:
        b, key = e.b, self.key(e, row, position)
        unsigned = b.resize(key ^ 1 << key.type.bits - 1, I64, signed=False)
        return b.op("lshr", unsigned, self.shift) << HALF_BITS | b.resize(e.value(position), I64, signed=False)

    def reload(self, e: Emitter, row: Point, length: int, words: Value, start: Value | int, stop: Value | int) -> None:
        """Put this piece in the upper halves of some words."""
        b = e.b
        with b.loop(start, stop) as i:
            position = e.variable(position_at(b, words, i), length)
            b.store(b.offset(words, i, I64), self.word(e, row, position))


def pieces_of(key: KeyReader, type: ElementType) -> list[Piece]:
    """The least significant first."""
    bits = key_bits(type)
    return [Piece(key, shift, min(bits, HALF_BITS)) for shift in range(0, bits, HALF_BITS)]


def position_at(b: LoopBuilder, words: Value, number: Value | int) -> Value:
    return b.load(b.offset(words, number, I64), I64) & (1 << HALF_BITS) - 1
