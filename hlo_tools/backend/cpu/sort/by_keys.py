"""A sort whose comparator only compares keys. Tasks take whole rows, or share each pass over a few long ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from hlo_tools.analysis.affine import Point, flattened
from hlo_tools.analysis.orders import Key
from hlo_tools.backend.cpu.sort import routines
from hlo_tools.backend.cpu.sort.entries import HALF_BITS, KeySlice, key_slices, position_at
from hlo_tools.backend.cpu.sort.routines import (
    DIGIT_BITS,
    DIGITS,
    TABLE_BYTES,
    buffer_bytes,
    call_routine,
    check_slice_sorts,
    sort_entries,
)
from hlo_tools.backend.cpu.sort.schedule import SortSchedule
from hlo_tools.backend.cpu.tasks import MAX_LANES, ParallelLoop
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import SortRows, read_key
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.backend.schedules import require, require_range


def sort_by_keys(kernel: Kernel, rows: SortRows, keys: Sequence[Key], schedule: SortSchedule) -> None:
    slices = [x for key in reversed(keys) for x in key_slices(partial(read_key, rows, key), key.value.array.type)]
    check_slice_sorts(schedule.slice_sorts, rows.length, len(slices))
    require_range("segments", schedule.segments, 1, max(1, rows.length // DIGITS))
    require_range("lanes", schedule.lanes, 1, min(rows.length // schedule.segments, MAX_LANES))
    if schedule.segments == 1:
        _sort_whole_rows(kernel, rows, slices, schedule)
    else:
        require("rank" not in schedule.slice_sorts, "only a radix sort can divide a row into segments")
        _ParallelRadixSort(kernel, rows, schedule).sort(slices)


def _make_entries(
    e: Emitter, length: int, key: KeySlice, row: Point, entries: Value, start: Value, stop: Value, lanes: int
) -> None:
    """Those of some positions. The last vector overlaps the one before, so that there is no remainder loop."""
    b = e.b
    with b.loop(start, stop, lanes) as i:
        first = b.op("smin", i, stop - lanes)
        position = e.variable(first, length - lanes + 1) + e.lanes(lanes)
        b.store(b.offset(entries, first, I64), b.splat(key.entry(e, row, position), lanes))


def _sort_whole_rows(kernel: Kernel, rows: SortRows, slices: Sequence[KeySlice], schedule: SortSchedule) -> None:
    e = Emitter(b := PhaseBuilder(kernel))
    length, parallel = rows.length, ParallelLoop(rows.dims, schedule.task_size)
    entries, spare = b.scratch(buffer_bytes(length)), b.scratch(buffer_bytes(length))
    with parallel.points(e) as row:
        for number, (key, how) in enumerate(zip(slices, schedule.slice_sorts, strict=True)):
            if number == 0:
                _make_entries(e, length, key, row, entries, b.index(0), b.index(length), schedule.lanes)
            else:
                key.reload(e, row, length, entries, 0, length)
            sort_entries(b, how, entries, spare, length, key.bits)
        with b.loop(0, length) as i:
            rows.move(e, row, position_at(b, entries, i), i)
    b.add_phase(parallel.tasks)


class _Segment(NamedTuple):
    """One work item: a range of a long row. The addresses are those of the whole row."""

    e: Emitter
    row: Point
    number: Value
    start: Value
    stop: Value
    entries: Value
    spare: Value
    tables: Value


class _ParallelRadixSort:
    """For each digit, one phase builds a histogram of each segment, and the next moves the entries."""

    def __init__(self, kernel: Kernel, rows: SortRows, schedule: SortSchedule) -> None:
        self.kernel, self.rows, self.segments, self.lanes = kernel, rows, schedule.segments, schedule.lanes
        self.parallel = ParallelLoop([*rows.dims, self.segments], schedule.task_size)
        count = math.prod(rows.dims)
        self.entries, self.spare = (kernel.reserve_workspace(8 * count * rows.length) for _ in range(2))
        self.tables = kernel.reserve_workspace(count * self.segments * TABLE_BYTES)

    def sort(self, slices: Sequence[KeySlice]) -> None:
        for number, key in enumerate(slices):
            for shift in range(HALF_BITS, HALF_BITS + key.bits, DIGIT_BITS):
                with self._phase() as segment:
                    if shift == HALF_BITS:
                        self._read_keys(segment, key, is_first=number == 0)
                    table = segment.e.b.offset(segment.tables, segment.number * TABLE_BYTES)
                    call_routine(segment.e.b, routines.count_part, *self._own_entries(segment), shift, table)
                with self._phase() as segment:
                    places = (segment.tables, self.segments, segment.number, segment.spare)
                    call_routine(segment.e.b, routines.distribute_part, *self._own_entries(segment), shift, *places)
                self.entries, self.spare = self.spare, self.entries
        with self._phase() as segment, segment.e.b.loop(segment.start, segment.stop) as i:
            self.rows.move(segment.e, segment.row, position_at(segment.e.b, segment.entries, i), i)

    def _read_keys(self, segment: _Segment, key: KeySlice, *, is_first: bool) -> None:
        e, length, row = segment.e, self.rows.length, segment.row
        if is_first:
            _make_entries(e, length, key, row, segment.entries, segment.start, segment.stop, self.lanes)
        else:
            key.reload(e, row, length, segment.entries, segment.start, segment.stop)

    @staticmethod
    def _own_entries(segment: _Segment) -> tuple[Value, Value]:
        return segment.e.b.offset(segment.entries, segment.start, I64), segment.stop - segment.start

    @contextmanager
    def _phase(self) -> Iterator[_Segment]:
        e = Emitter(b := PhaseBuilder(self.kernel))
        dims, length = self.rows.dims, self.rows.length
        with self.parallel.points(e) as point:
            row, number = point[:-1], e.value(point[-1])
            start, stop = (b.op("udiv", n * length, self.segments) for n in (number, number + 1))
            before = e.value(flattened(row, dims))
            entries, spare = (
                b.offset(b.workspace(offset), before * length, I64) for offset in (self.entries, self.spare)
            )
            tables = b.offset(b.workspace(self.tables), before * (self.segments * TABLE_BYTES))
            yield _Segment(e, row, number, start, stop, entries, spare, tables)
        b.add_phase(self.parallel.tasks)
