"""A sort whose comparator only compares keys. Tasks take whole rows, or share each pass over a few long ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from hlo_tools.analysis.affine import Point, flattened
from hlo_tools.analysis.orders import Key
from hlo_tools.backend.cpu.sort import words as routines
from hlo_tools.backend.cpu.sort.pieces import HALF_BITS, Piece, pieces_of, position_at
from hlo_tools.backend.cpu.sort.words import DIGIT_BITS, TABLE_BYTES, buffer_bytes, call_routine, sort_words
from hlo_tools.backend.cpu.walks import Shares
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import SortRows, read_key
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value

_ELEMENT_COST = 40  # simple operations, for each piece of the key
_ROWS_FOR_THREADS = 8
_LEAST_PART = 32768
_MAX_PARTS = 32


def sort_by_keys(kernel: Kernel, rows: SortRows, keys: Sequence[Key]) -> None:
    pieces = [
        piece for key in reversed(keys) for piece in pieces_of(partial(read_key, rows, key), key.value.array.type)
    ]
    parts = min(_MAX_PARTS, rows.length // _LEAST_PART)
    if parts > 1 and math.prod(rows.dims) < _ROWS_FOR_THREADS:
        _LongRows(kernel, rows, parts).sort(pieces)
    else:
        _sort_whole_rows(kernel, rows, pieces)


def _load(e: Emitter, rows: SortRows, piece: Piece, row: Point, words: Value, start: Value, stop: Value) -> None:
    """Make the words of some positions. The last vector overlaps the one before, to spare a second copy of the code."""
    b, width = e.b, min(e.b.target.lanes(4), rows.length)
    with b.loop(start, stop, width) as i:
        first = b.op("smin", i, stop - width)
        position = e.variable(first, rows.length - width + 1) + e.lanes(width)
        b.store(b.offset(words, first, I64), piece.word(e, row, position))


def _sort_whole_rows(kernel: Kernel, rows: SortRows, pieces: Sequence[Piece]) -> None:
    e = Emitter(b := PhaseBuilder(kernel))
    length = rows.length
    shares = Shares(rows.dims, _ELEMENT_COST * len(pieces) * length)
    words, spare = b.scratch(buffer_bytes(length)), b.scratch(buffer_bytes(length))
    with shares.loop(e) as row:
        for number, piece in enumerate(pieces):
            if number == 0:
                _load(e, rows, piece, row, words, b.index(0), b.index(length))
            else:
                piece.reload(e, row, length, words, 0, length)
            sort_words(b, words, spare, length, most=length, bits=piece.bits)
        with b.loop(0, length) as i:
            rows.move(e, row, position_at(b, words, i), i)
    b.add_phase(shares.tasks)


class _Part(NamedTuple):
    """What one task has of a long row. The addresses are those of the whole row."""

    e: Emitter
    row: Point
    number: Value
    start: Value
    stop: Value
    words: Value
    spare: Value
    tables: Value


class _LongRows:
    """A radix sort in which each step is a phase."""

    def __init__(self, kernel: Kernel, rows: SortRows, parts: int) -> None:
        self.kernel, self.rows, self.parts = kernel, rows, parts
        count = math.prod(rows.dims)
        self.words, self.spare = (kernel.reserve_workspace(8 * count * rows.length) for _ in range(2))
        self.tables = kernel.reserve_workspace(count * parts * TABLE_BYTES)

    def sort(self, pieces: Sequence[Piece]) -> None:
        for number, piece in enumerate(pieces):
            for shift in range(HALF_BITS, HALF_BITS + piece.bits, DIGIT_BITS):
                with self._phase() as part:
                    if shift == HALF_BITS and number == 0:
                        _load(part.e, self.rows, piece, part.row, part.words, part.start, part.stop)
                    elif shift == HALF_BITS:
                        piece.reload(part.e, part.row, self.rows.length, part.words, part.start, part.stop)
                    table = part.e.b.offset(part.tables, part.number * TABLE_BYTES)
                    call_routine(part.e.b, routines.count_part, *self._own_words(part), shift, table)
                with self._phase() as part:
                    places = (part.tables, self.parts, part.number, part.spare)
                    call_routine(part.e.b, routines.distribute_part, *self._own_words(part), shift, *places)
                self.words, self.spare = self.spare, self.words
        with self._phase() as part, part.e.b.loop(part.start, part.stop) as i:
            self.rows.move(part.e, part.row, position_at(part.e.b, part.words, i), i)

    @staticmethod
    def _own_words(part: _Part) -> tuple[Value, Value]:
        return part.e.b.offset(part.words, part.start, I64), part.stop - part.start

    @contextmanager
    def _phase(self) -> Iterator[_Part]:
        e = Emitter(b := PhaseBuilder(self.kernel))
        dims, length = self.rows.dims, self.rows.length
        shares = Shares([*dims, self.parts], _ELEMENT_COST * length / self.parts)
        with shares.loop(e) as point:
            row, number = point[:-1], e.value(point[-1])
            start, stop = (b.op("udiv", n * length, self.parts) for n in (number, number + 1))
            before = e.value(flattened(row, dims))
            words, spare = (b.offset(b.workspace(offset), before * length, I64) for offset in (self.words, self.spare))
            tables = b.offset(b.workspace(self.tables), before * (self.parts * TABLE_BYTES))
            yield _Part(e, row, number, start, stop, words, spare, tables)
        b.add_phase(shares.tasks)
