"""Stable sorts of entries by their upper halves. These routines know no shape, so each is compiled once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from hlo_tools.backend.cpu.sort.entries import HALF_BITS
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I8, I32, I64, PTR, Function, Value
from hlo_tools.backend.schedules import require
from hlo_tools.backend.target import Target

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
TABLE_BYTES = 4 * DIGITS  # of a count for each digit
_RANK_LANES = 16
_RANKED_PER_BIT = 6  # up to this many entries for each bit of the key, comparing all pairs beats a radix sort
_MAX_RANKED = 4096  # entries; a rank sort takes quadratic time

SliceSort = Literal["rank", "radix"]  # how the entries are sorted by one slice of the key


def buffer_bytes(count: int) -> int:
    """Ranking reads whole vectors, beyond the last entry."""
    return 8 * (count + _RANK_LANES)


def choose_slice_sorts(count: int, slice_bits: Sequence[int]) -> tuple[SliceSort, ...]:
    """For up to `count` entries."""
    return tuple("rank" if count <= _RANKED_PER_BIT * bits else "radix" for bits in slice_bits)


def check_slice_sorts(sorts: Sequence[SliceSort], count: int, slices: int) -> None:
    require(len(sorts) == slices, f"slice_sorts must have {slices} items, but has {len(sorts)}")
    require(
        count <= _MAX_RANKED or "rank" not in sorts, f"a rank sort takes at most {_MAX_RANKED} entries, not {count}"
    )


def sort_entries(b: PhaseBuilder, how: SliceSort, entries: Value, spare: Value, count: Value | int, bits: int) -> None:
    """Sort in place. Only the lowest `bits` of the upper halves may differ."""
    if how == "rank":
        call_routine(b, rank_sort, entries, spare, count)
    else:
        call_routine(b, radix_sort, entries, spare, count, bits)


def call_routine(b: PhaseBuilder, build: Callable[[Target], Function], *arguments: Value | int) -> None:
    name = f"sort.{build.__name__}"
    b.kernel.add_routine(name, partial(build, b.target))
    b.call(name, *map(b.index, arguments))


def rank_sort(target: Target) -> Function:
    """The rank of an entry is the number of entries that precede it. Counting those takes no branch."""
    b = LoopBuilder(target, (PTR, PTR, I64))
    entries, spare, count = b.parameters
    vector, places = I64.vector(_RANK_LANES), b.stack(8 * _RANK_LANES)

    def without_ties(entry: Value, number: Value) -> Value:
        """With its number for a lower half, and such that a signed comparison orders it."""
        return (entry & -(1 << HALF_BITS) | number) ^ 1 << 63

    b.copy(spare, entries, count * 8)
    with b.loop(0, count, _RANK_LANES) as first:
        ours = without_ties(b.load(b.offset(spare, first, I64), vector), b.lane_numbers(vector) + first)

        def count_smaller(j: Value, ranks: Sequence[Value]) -> list[Value]:
            other = without_ties(b.load(b.offset(spare, j, I64), I64), j)
            return [ranks[0] - b.cast("sext", b.compare("slt", other, ours), I64)]

        b.store(places, b.for_loop(0, count, 1, [b.constant(vector, 0)], count_smaller)[0])
        with b.loop(0, b.op("smin", count - first, _RANK_LANES)) as lane:
            place = b.load(b.offset(places, lane, I64), I64)
            b.store(b.offset(entries, place, I64), b.load(b.offset(spare, first + lane, I64), I64))
    return b.finish()


def radix_sort(target: Target) -> Function:
    """One pass for each digit, the least significant first. A digit that all entries share needs none."""
    b = LoopBuilder(target, (PTR, PTR, I64, I64))
    entries, spare, count, bits = b.parameters
    counts, places = b.stack(TABLE_BYTES), b.stack(TABLE_BYTES)

    def by_digit(shift: Value, arrays: Sequence[Value]) -> Sequence[Value]:
        source, to = arrays

        def distribute() -> list[Value]:
            _find_places(b, counts, b.index(1), b.index(0), places)
            _distribute(b, source, count, shift, places, to)
            return [to, source]

        _count(b, source, count, shift, counts)
        like_first = b.load(_entry(b, counts, source, b.index(0), shift), I32)
        return b.choose(b.compare("eq", like_first, b.cast("trunc", count, I32)), lambda: arrays, distribute)

    result, _ = b.for_loop(HALF_BITS, bits + HALF_BITS, DIGIT_BITS, [entries, spare], by_digit)
    with b.when(b.compare("ne", result, entries)):
        b.copy(entries, spare, count * 8)
    return b.finish()


def count_part(target: Target) -> Function:
    """The first half of a pass that several tasks share: count the digits of one segment of the entries."""
    b = LoopBuilder(target, (PTR, I64, I64, PTR))
    _count(b, *b.parameters)
    return b.finish()


def distribute_part(target: Target) -> Function:
    """The second half, once all the segments are counted."""
    b = LoopBuilder(target, (PTR, I64, I64, PTR, I64, I64, PTR))
    source, count, shift, tables, segments, segment, to = b.parameters
    places = b.stack(TABLE_BYTES)
    _find_places(b, tables, segments, segment, places)
    _distribute(b, source, count, shift, places, to)
    return b.finish()


def _entry(b: LoopBuilder, table: Value, entries: Value, number: Value, shift: Value) -> Value:
    """The address of the table's entry for the digit of an entry."""
    byte = b.offset(entries, b.op("lshr", shift, 3))  # every target is little-endian
    return b.offset(table, b.cast("zext", b.load(b.offset(byte, number, I64), I8), I64), I32)


def _count(b: LoopBuilder, entries: Value, count: Value, shift: Value, counts: Value) -> None:
    with b.loop(0, DIGITS, 16) as digit:
        b.store(b.offset(counts, digit, I32), b.constant(I32.vector(16), 0))
    with b.loop(0, count) as i:
        entry = _entry(b, counts, entries, i, shift)
        b.store(entry, b.load(entry, I32) + 1)


def _find_places(b: LoopBuilder, tables: Value, segments: Value, segment: Value, places: Value) -> None:
    """A segment's entries go after all those with smaller digits, and after those of earlier segments with the same."""
    zero = b.constant(I32, 0)

    def next_digit(digit: Value, smaller: Sequence[Value]) -> Sequence[Value]:
        def add_segment(number: Value, sums: Sequence[Value]) -> list[Value]:
            count = b.load(b.offset(tables, number * DIGITS + digit, I32), I32)
            return [sums[0] + count, sums[1] + b.select(b.compare("slt", number, segment), count, 0)]

        total, place = b.for_loop(0, segments, 1, [smaller[0], smaller[0]], add_segment)
        b.store(b.offset(places, digit, I32), place)
        return [total]

    b.for_loop(0, DIGITS, 1, [zero], next_digit)


def _distribute(b: LoopBuilder, source: Value, count: Value, shift: Value, places: Value, to: Value) -> None:
    with b.loop(0, count) as i:
        entry = _entry(b, places, source, i, shift)
        place = b.load(entry, I32)
        b.store(entry, place + 1)
        b.store(b.offset(to, b.cast("zext", place, I64), I64), b.load(b.offset(source, i, I64), I64))
