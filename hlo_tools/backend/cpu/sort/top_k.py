"""Top-k, by one of two algorithms.

filter     One pass over the row. An element is a candidate only if it beats the worst of the best k so far, which soon
           becomes rare, so most vectors cost one comparison. A full buffer of candidates is sorted and cut back to k.
selection  A short row stays in registers, and its best element is removed k times.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hlo_tools.analysis.affine import Point
from hlo_tools.backend.cpu.sort.entries import key_slices, position_at, slice_bits
from hlo_tools.backend.cpu.sort.routines import (
    SliceSort,
    buffer_bytes,
    check_slice_sorts,
    choose_slice_sorts,
    sort_entries,
)
from hlo_tools.backend.cpu.tasks import ParallelLoop, choose_task_size
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import TopKRows, key_bits
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Type, Value
from hlo_tools.backend.schedules import Schedule, require, require_range
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction

_BLOCK = 32
_MAX_BLOCK = 64  # one bit for each element must fit in an integer
_CANDIDATE_COST = 200  # simple operations for each of the k results, over all the sorts


@dataclass(frozen=True)
class TopKSchedule(Schedule):
    """A work item is one row. For `selection`, the block is the whole row, which gives k candidates and no sort."""

    kind = "top-k"
    # `filter` collects candidates in one pass. `selection` keeps a row of up to 64 in registers.
    algorithm: Literal["filter", "selection"]
    block: int  # how many elements are compared at a time
    candidates: int  # how many are collected before they are sorted
    slice_sorts: tuple[SliceSort, ...]  # for each slice of the key, the least significant first
    task_size: int


def choose_top_k(body: Computation, hero: Instruction, target: Target) -> TopKSchedule:
    rows, k = TopKRows(body, hero), hero.op.k
    task_size = choose_task_size(math.prod(rows.dims), rows.length + _CANDIDATE_COST * k, target)
    if rows.length <= _MAX_BLOCK:
        return TopKSchedule("selection", rows.length, k, (), task_size)
    sorts = choose_slice_sorts(_capacity(rows, _BLOCK, 2 * k), slice_bits(hero.operands[0].array.type))
    return TopKSchedule("filter", _BLOCK, 2 * k, sorts, task_size)


def _capacity(rows: TopKRows, block: int, candidates: int) -> int:
    """Of the buffer: a whole block may be added when just one more candidate is wanted."""
    return min(candidates + block - 1, rows.length)


def _check(rows: TopKRows, schedule: TopKSchedule) -> None:
    k, length = rows.hero.op.k, rows.length
    require_range("block", schedule.block, 1, min(length, _MAX_BLOCK))
    if schedule.algorithm == "selection":
        is_plain = (schedule.block, schedule.candidates, schedule.slice_sorts) == (length, k, ())
        require(is_plain, f"selection has a block of {length}, {k} candidates and no slice_sorts")
    else:
        require_range("candidates", schedule.candidates, k + 1, 2 * length)
        slices = len(slice_bits(rows.hero.operands[0].array.type))
        check_slice_sorts(schedule.slice_sorts, _capacity(rows, schedule.block, schedule.candidates), slices)


class _TopK:
    """The buffer of candidates holds entries. `seen` counts the elements read, and `count` those in the buffer."""

    def __init__(self, e: Emitter, rows: TopKRows, schedule: TopKSchedule) -> None:
        self.e, self.b, self.rows, self.schedule, self.key = e, e.b, rows, schedule, rows.key
        self.k, self.type = rows.hero.op.k, rows.hero.operands[0].array.type
        capacity = _capacity(rows, schedule.block, schedule.candidates)
        self.entries, self.spare = (e.b.scratch(buffer_bytes(capacity)) for _ in range(2))

    def select(self, row: Point) -> None:
        """Leave the positions of the best k at the front of the buffer, in order."""
        if self.schedule.algorithm == "selection":
            self._remove_best(row)
        else:
            self._filter(row)

    def _remove_best(self, row: Point) -> None:
        b, length = self.b, self.rows.length
        keys = b.splat(self.key(self.e, row, self.e.lanes(length)), length)
        greatest = (1 << keys.type.bits - 1) - 1

        def take(place: Value, state: Sequence[Value]) -> list[Value]:
            keys, left = state  # a key that is taken becomes the greatest, which others may be too
            position = _lowest_bit(b, _as_bits(b, b.compare("eq", keys, _least_lane(b, keys))) & left)
            b.store(b.offset(self.entries, place, I64), position)
            is_taken = b.compare("eq", b.lane_numbers(keys.type), b.cast("trunc", position, keys.type.scalar))
            return [b.select(is_taken, greatest, keys), left ^ b.index(1) << position]

        b.for_loop(0, self.k, 1, [keys, b.index(-1)], take)

    def _filter(self, row: Point) -> None:
        b, length = self.b, self.rows.length

        def fill_and_cut(state: Sequence[Value]) -> list[Value]:
            seen, count, threshold, worst = state
            is_cut = b.compare("ne", seen, 0)
            at_first = b.select(is_cut, b.index(0), (1 << self.schedule.block) - 1)
            seen, count = b.while_loop(
                [seen, count],
                lambda now: b.compare("slt", now[0], length) & b.compare("slt", now[1], self.schedule.candidates),
                lambda now: self._filter_block(
                    row, self._skip(row, now[0], worst, is_cut), now[1], threshold, at_first
                ),
            )
            for key, how in zip(key_slices(self.key, self.type), self.schedule.slice_sorts, strict=True):
                key.reload(self.e, row, length, self.entries, 0, count)
                sort_entries(b, how, self.entries, self.spare, count, key.bits)
            worst = position_at(b, self.entries, self.k - 1)
            return [seen, b.index(self.k), self.key(self.e, row, self.e.variable(worst, length)), worst]

        unknown = b.constant(Type("i", key_bits(self.type)), 0)
        initial = [b.index(0), b.index(0), unknown, b.index(0)]
        b.while_loop(initial, lambda now: b.compare("slt", now[0], length), fill_and_cut)

    def _skip(self, row: Point, seen: Value, worst: Value, has_threshold: Value) -> Value:
        """Pass over blocks in which every float is worse than the one at `worst`, without computing their keys."""
        b, e, length, block = self.b, self.e, self.rows.length, self.schedule.block
        if not self.type.is_float or self.type.bits < 32:
            return seen
        (limit,) = self.rows.read(e, 0, row, e.variable(worst, length))
        last = length - block

        def is_worse(state: Sequence[Value]) -> Value:
            first = b.op("smin", state[0], last)
            (x,) = self.rows.read(e, 0, row, e.variable(first, last + 1) + e.lanes(block))
            pair = (b.splat(x, block), limit) if self.rows.hero.op.largest else (limit, b.splat(x, block))
            return ~b.any_lane(~b.compare("olt", *pair)) & b.compare("slt", state[0], last) & has_threshold

        return b.while_loop([seen], is_worse, lambda state: [state[0] + block])[0]

    def _filter_block(self, row: Point, seen: Value, count: Value, threshold: Value, forced: Value) -> list[Value]:
        """`forced` has a bit set for each lane as long as there is no threshold."""
        b, block = self.b, self.schedule.block
        last = self.rows.length - block
        first = b.op("smin", seen, last)  # the last block overlaps the one before
        keys = b.splat(self.key(self.e, row, self.e.variable(first, last + 1) + self.e.lanes(block)), block)
        hits = b.op("lshr", _as_bits(b, b.compare("slt", keys, threshold)) | forced, seen - first)

        def append_lowest(state: Sequence[Value]) -> list[Value]:
            hits, count = state
            b.store(b.offset(self.entries, count, I64), seen + _lowest_bit(b, hits))
            return [hits & hits - 1, count + 1]

        return [seen + block, b.while_loop([hits, count], lambda now: b.compare("ne", now[0], 0), append_lowest)[1]]


def _as_bits(b: LoopBuilder, mask: Value) -> Value:
    return b.cast("zext", b.reinterpret(mask, Type("i", mask.lanes)), I64)


def _lowest_bit(b: LoopBuilder, bits: Value) -> Value:
    return b.op("popcount", ~bits & bits - 1)


def _least_lane(b: LoopBuilder, x: Value) -> Value:
    """With an odd number of lanes the halves overlap, which does not change a minimum."""
    while x.lanes > 1:
        half = (x.lanes + 1) // 2
        x = b.op("smin", b.shuffle(x, x, range(half)), b.shuffle(x, x, range(x.lanes - half, x.lanes)))
    return x


def emit_top_k(kernel: Kernel, body: Computation, hero: Instruction, schedule: TopKSchedule) -> None:
    if hero.shape.arrays()[0].size == 0:
        return
    e, rows = Emitter(b := PhaseBuilder(kernel)), TopKRows(body, hero)
    _check(rows, schedule)
    top, parallel = _TopK(e, rows, schedule), ParallelLoop(rows.dims, schedule.task_size)
    with parallel.points(e) as row:
        top.select(row)
        with b.loop(0, top.k) as place:
            rows.move(e, row, position_at(b, top.entries, place), place)
    b.add_phase(parallel.tasks)
