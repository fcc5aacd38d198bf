"""The 64-bit entries that are sorted in place of the elements.

An entry has a position in its lower half, and in its upper half a slice of that element's key, as an unsigned number.
Sorting stably by each slice, the least significant first, sorts by the whole key.
"""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import KeyReader, key_bits
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import ElementType

HALF_BITS = 32


class KeySlice(NamedTuple):
    """Some of the bits of a key."""

    key: KeyReader
    shift: int
    bits: int

    def entry(self, e: Emitter, row: Point, position: Index) -> Value:
        b, key = e.b, self.key(e, row, position)
        unsigned = b.resize(key ^ 1 << key.type.bits - 1, I64, signed=False)
        return b.op("lshr", unsigned, self.shift) << HALF_BITS | b.resize(e.value(position), I64, signed=False)

    def reload(
        self, e: Emitter, row: Point, length: int, entries: Value, start: Value | int, stop: Value | int
    ) -> None:
        """Put this slice in the upper halves of some entries."""
        b = e.b
        with b.loop(start, stop) as i:
            position = e.variable(position_at(b, entries, i), length)
            b.store(b.offset(entries, i, I64), self.entry(e, row, position))


def slice_bits(type: ElementType) -> list[int]:
    """The width of each slice of a key of this type."""
    bits = key_bits(type)
    return [min(bits, HALF_BITS)] * ceil_div(bits, HALF_BITS)


def key_slices(key: KeyReader, type: ElementType) -> list[KeySlice]:
    """The least significant first."""
    return [KeySlice(key, number * HALF_BITS, bits) for number, bits in enumerate(slice_bits(type))]


def position_at(b: LoopBuilder, entries: Value, number: Value | int) -> Value:
    return b.load(b.offset(entries, number, I64), I64) & (1 << HALF_BITS) - 1
