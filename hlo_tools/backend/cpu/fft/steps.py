"""The steps of an FFT. Each reads one array and writes another, and emits only calls of the shared routines."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hlo_tools.backend.cpu.fft import moves, passes, tables
from hlo_tools.backend.cpu.fft.vectors import ComplexVector, routine
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Type, Value
from hlo_tools.ir.types import Array

_PART = 4096  # elements of an elementwise step that make a work item


class Extent(NamedTuple):
    """A count that may be known only at run time, with its bounds."""

    value: Value
    least: int
    most: int


class Partition(NamedTuple):
    """A range in parts of one size, but for the last, which takes in a remainder of less than a vector."""

    total: int
    size: int
    lanes: int

    @property
    def parts(self) -> int:
        whole, remainder = divmod(self.total, self.size)
        return max(1, whole + (remainder >= min(self.size, self.lanes)))

    def part(self, b: PhaseBuilder, number: Value) -> tuple[Value, Extent]:
        """Its start and its size."""
        if self.parts == 1:
            return b.index(0), Extent(b.index(self.total), self.total, self.total)
        last = self.total - (self.parts - 1) * self.size
        size = b.select(b.compare("eq", number, self.parts - 1), b.index(last), b.index(self.size))
        return number * self.size, Extent(size, min(last, self.size), max(last, self.size))


class Work(NamedTuple):
    """One part of a step, for a chunk of consecutive outer indices, at the first of which the two addresses are."""

    b: PhaseBuilder
    source: Value
    to: Value
    chunk: Extent
    part: Value
    is_in_place: bool


@dataclass
class Step(abc.ABC):
    real: Type
    lanes: int

    @property
    def itemsize(self) -> int:
        return self.real.bits // 4

    @property
    @abc.abstractmethod
    def nbytes(self) -> tuple[int, int]:
        """What it reads and what it writes, for each outer index."""

    @property
    def parts(self) -> int:
        return 1

    @property
    def works_in_place(self) -> bool:
        """Whether that costs nothing. A step that is a whole plan must be able to in any case."""
        return False

    @abc.abstractmethod
    def emit(self, work: Work) -> None: ...

    def _vector(self, b: PhaseBuilder, *counts: int) -> ComplexVector:
        return ComplexVector.widest(b.target, self.real, min(counts))

    def _table(self, b: PhaseBuilder, values: Array) -> Value:
        return b.kernel_constant(values.astype(f"c{self.itemsize}").tobytes())

    def _copy(self, b: PhaseBuilder, blocks: Sequence[Value | int], columns: Extent, scale: float = 1) -> None:
        routine(b, moves.copy, self._vector(b, columns.least), "complex")(
            *blocks, columns.value, b.constant(self.real, scale)
        )


@dataclass
class _Stockham(Step):
    """Transforms down the columns of a block. The passes go back and forth between two blocks of scratch memory."""

    radices: tuple[int, ...]
    sign: int
    scale: float

    @property
    def length(self) -> int:
        return math.prod(self.radices)

    def _blocks(self, b: PhaseBuilder, width: Extent) -> list[Value]:
        return [b.scratch(self.length * width.most * self.itemsize) for _ in range(2)]

    def _transform(self, b: PhaseBuilder, source: Value, width: Extent, blocks: list[Value], to: Value | None) -> Value:
        """Gives where the result is: at `to`, or else in one of the blocks."""
        done = 1
        for number, radix in enumerate(self.radices, 1):
            result = to if to and number == len(self.radices) else _other(blocks, source)
            vector, groups = self._vector(b, done * width.least), self.length // done // radix
            table = self._table(b, tables.pass_table(radix, groups, self.sign))
            arguments = source, result, table, groups, width.value * (done * self.itemsize)
            if radix in passes.UNROLLED_RADICES:
                routine(b, passes.unrolled_pass, vector, radix)(*arguments)
            else:
                roots, spare = self._table(b, tables.odd_roots(radix)), b.scratch(radix * vector.nbytes)
                routine(b, passes.odd_pass, vector)(*arguments, radix, roots, spare)
            source, done = result, done * radix
        return source


def _other(blocks: list[Value], used: Value) -> Value:
    return blocks[used is blocks[0]]


@dataclass
class Rows(_Stockham):
    """Contiguous transforms. They are transposed, so that each has a lane."""

    @property
    def nbytes(self) -> tuple[int, int]:
        return (self.length * self.itemsize,) * 2

    @property
    def works_in_place(self) -> bool:
        return True

    def emit(self, work: Work) -> None:
        b, count, row_bytes = work.b, work.chunk, self.nbytes[0]
        blocks, stride = self._blocks(b, count), count.value * self.itemsize
        transpose = routine(b, moves.transpose, self._vector(b, count.least, self.length))
        transpose(work.source, row_bytes, blocks[0], stride, count.value, self.length)
        result = self._transform(b, blocks[0], count, blocks, None)
        if self.scale != 1:
            whole = Extent(count.value * self.length, count.least * self.length, count.most * self.length)
            self._copy(b, (result, 0, result := _other(blocks, result), 0, 1), whole, self.scale)
        transpose(result, stride, work.to, row_bytes, self.length, count.value)


@dataclass
class Columns(_Stockham):
    """Transforms down the columns of a matrix, a block of `width` columns at a time."""

    columns: int
    width: int

    @property
    def nbytes(self) -> tuple[int, int]:
        return (self.length * self.columns * self.itemsize,) * 2

    @property
    def _partition(self) -> Partition:
        return Partition(self.columns, self.width, self.lanes)

    @property
    def parts(self) -> int:
        return self._partition.parts

    @property
    def works_in_place(self) -> bool:
        """A lone pass on the whole matrix would have to go through scratch memory."""
        return self.parts > 1 or len(self.radices) > 1

    def emit(self, work: Work) -> None:
        b = work.b
        start, width = self._partition.part(b, work.part)
        blocks = self._blocks(b, width)
        with b.loop(0, work.chunk.value) as outer:
            source, to = (b.offset(pointer, outer * self.nbytes[0]) for pointer in (work.source, work.to))
            self._emit_block(work._replace(source=source, to=to), start, width, blocks)

    def _emit_block(self, work: Work, start: Value, width: Extent, blocks: list[Value]) -> None:
        if self.parts > 1 or not self.radices:
            columns, stride = work.b.offset(work.source, start * self.itemsize), self.columns * self.itemsize
            self._copy(work.b, (columns, stride, blocks[0], width.value * self.itemsize, self.length), width)
            work = work._replace(source=blocks[0])
        self._finish(work, start, width, blocks)

    def _finish(self, work: Work, start: Value, width: Extent, blocks: list[Value]) -> None:
        """From a contiguous block, which is in scratch memory unless it is the whole matrix."""
        b = work.b
        is_direct = self.parts == 1 and self.scale == 1 and len(self.radices) > work.is_in_place
        result = self._transform(b, work.source, width, blocks, work.to if is_direct else None)
        if self.parts > 1:
            to, stride = b.offset(work.to, start * self.itemsize), self.columns * self.itemsize
            self._copy(b, (result, width.value * self.itemsize, to, stride, self.length), width, self.scale)
        elif not is_direct:
            size = self.length * self.columns
            self._copy(b, (result, 0, work.to, 0, 1), Extent(b.index(size), size, size), self.scale)


@dataclass
class TwiddledColumns(Columns):
    """The first half of the four-step algorithm: the transformed columns are twiddled, scaled, and stored as rows."""

    @property
    def works_in_place(self) -> bool:
        return False

    def _finish(self, work: Work, start: Value, width: Extent, blocks: list[Value]) -> None:
        b, length, stride = work.b, self.length, width.value * self.itemsize
        result = self._transform(b, work.source, width, blocks, None)
        twiddled = _other(blocks, result)
        # A table of every factor would be as large as the array. Each is that of the first block times one for its row.
        rows, order = np.arange(length), length * self.columns
        table = self._table(b, tables.twiddle_matrix(rows, np.arange(width.most), order, self.sign) * self.scale)
        of_rows = self._table(b, tables.twiddle_matrix(np.arange(self.parts) * self.width, rows, order, self.sign))
        multiply = routine(b, moves.multiply, self._vector(b, width.least), "both" if self.parts > 1 else "columns")
        factors = table, width.most * self.itemsize, b.offset(of_rows, work.part * (length * self.itemsize))
        multiply(result, stride, twiddled, stride, length, width.value, *factors)
        to, row_bytes = b.offset(work.to, start * (length * self.itemsize)), length * self.itemsize
        transpose = routine(b, moves.transpose, self._vector(b, width.least, length))
        transpose(twiddled, stride, to, row_bytes, length, width.value)


@dataclass
class ChirpColumns(Columns):
    """Bluestein's algorithm down the columns of a matrix, which are shorter than the radices' transform."""

    chirp: Array

    @property
    def nbytes(self) -> tuple[int, int]:
        return (len(self.chirp) * self.columns * self.itemsize,) * 2

    def _emit_block(self, work: Work, start: Value, width: Extent, blocks: list[Value]) -> None:
        b, vector, rows = work.b, self._vector(work.b, width.least), len(self.chirp)
        wide, stride = self.columns * self.itemsize, width.value * self.itemsize

        def multiply(ends: Sequence[Value | int], factors: Array) -> None:
            table = self._table(b, factors)
            routine(b, moves.multiply, vector, "rows")(*ends, len(factors), width.value, table, 0, table)

        multiply((b.offset(work.source, start * self.itemsize), wide, blocks[0], stride), self.chirp)
        routine(b, moves.clear, vector)(b.offset(blocks[0], stride * rows), stride, self.length - rows, width.value)
        spectrum = self._transform(b, blocks[0], width, blocks, None)
        filtered = _other(blocks, spectrum)
        multiply((spectrum, stride, filtered, stride), tables.chirp_spectrum(self.chirp, self.length))
        result = replace(self, sign=-self.sign)._transform(b, filtered, width, blocks, None)
        multiply((result, stride, b.offset(work.to, start * self.itemsize), wide), self.chirp * self.scale)


@dataclass
class _Resizing(Step):
    """From rows of `source_length` to rows of `length`. It drops the elements that are too many, or adds zeros."""

    source_length: int
    length: int

    @property
    def nbytes(self) -> tuple[int, int]:
        return self.source_length * self.itemsize, self.length * self.itemsize

    @property
    def _kept(self) -> Partition:
        return Partition(min(self.source_length, self.length), _PART, self.lanes)

    @property
    def _added(self) -> Partition:
        return Partition(max(0, self.length - self.source_length), _PART, self.lanes)

    @property
    def parts(self) -> int:
        return max(self._kept.parts, self._added.parts)

    def emit(self, work: Work) -> None:
        b = work.b
        with b.when(b.compare("slt", work.part, self._kept.parts)):
            self._emit_kept(work, *self._kept.part(b, work.part))
        if self._added.total:
            with b.when(b.compare("slt", work.part, self._added.parts)):
                start, size = self._added.part(b, work.part)
                to = b.offset(work.to, start * self.itemsize + self.nbytes[0])
                routine(b, moves.clear, self._vector(b, size.least))(to, self.nbytes[1], work.chunk.value, size.value)

    @abc.abstractmethod
    def _emit_kept(self, work: Work, start: Value, size: Extent) -> None: ...


@dataclass
class Multiply(_Resizing):
    """Each row by the same factors."""

    factors: Array

    def _emit_kept(self, work: Work, start: Value, size: Extent) -> None:
        b = work.b
        source, to, table = (
            b.offset(x, start * self.itemsize) for x in (work.source, work.to, self._table(b, self.factors))
        )
        multiply = routine(b, moves.multiply, self._vector(b, size.least), "columns")
        multiply(source, self.nbytes[0], to, self.nbytes[1], work.chunk.value, size.value, table, 0, table)


@dataclass
class Convert(_Resizing):
    """Between real and complex elements."""

    conversion: moves.Conversion

    @property
    def nbytes(self) -> tuple[int, int]:
        source, to = self._itemsizes
        return self.source_length * source, self.length * to

    @property
    def _itemsizes(self) -> tuple[int, int]:
        return self.itemsize >> (self.conversion == "from_real"), self.itemsize >> (self.conversion == "to_real")

    def _emit_kept(self, work: Work, start: Value, size: Extent) -> None:
        b = work.b
        source, to = b.offset(work.source, start * self._itemsizes[0]), b.offset(work.to, start * self._itemsizes[1])
        copy = routine(b, moves.copy, self._vector(b, size.least), self.conversion)
        copy(source, self.nbytes[0], to, self.nbytes[1], work.chunk.value, size.value, b.constant(self.real, 1))


@dataclass
class HalfSpectrum(_Resizing):
    """To or from the first half of the spectrum of real numbers of odd length. Its mean loses any imaginary part."""

    mean_scale: float

    def _emit_kept(self, work: Work, start: Value, size: Extent) -> None:
        b = work.b
        source, to = b.offset(work.source, start * self.itemsize), b.offset(work.to, start * self.itemsize)
        self._copy(b, (source, self.nbytes[0], to, self.nbytes[1], work.chunk.value), size)
        with b.when(b.compare("eq", start, 0)), b.loop(0, work.chunk.value) as outer:
            mean = b.offset(to, outer * self.nbytes[1])
            _store_parts(b, mean, b.load(mean, self.real) * self.mean_scale, b.constant(self.real, 0))


@dataclass
class Untangle(Step):
    """Between the half + 1 coefficients of 2 * half real numbers, and the spectrum of those as `half` complex ones."""

    half: int
    sign: int

    @property
    def nbytes(self) -> tuple[int, int]:
        return (self.half + (self.sign > 0)) * self.itemsize, (self.half + (self.sign < 0)) * self.itemsize

    @property
    def _partition(self) -> Partition:
        return Partition(self.half // 2, _PART // 2, self.lanes)

    @property
    def parts(self) -> int:
        return self._partition.parts

    def emit(self, work: Work) -> None:
        b = work.b
        if self.half > 1:
            start, size = self._partition.part(b, work.part)
            table = self._table(b, tables.untangling_factors(2 * self.half, self.sign))
            blocks = work.source, self.nbytes[0], work.to, self.nbytes[1], work.chunk.value, self.half
            scale = b.constant(self.real, 1 if self.sign > 0 else 0.5)
            untangle = routine(b, moves.untangle, self._vector(b, size.least))
            untangle(*blocks, start + 1, start + 1 + size.value, table, scale)
        with b.when(b.compare("eq", work.part, 0)), b.loop(0, work.chunk.value) as outer:
            self._emit_ends(b, b.offset(work.source, outer * self.nbytes[0]), b.offset(work.to, outer * self.nbytes[1]))

    def _emit_ends(self, b: PhaseBuilder, source: Value, to: Value) -> None:
        """The first and the last coefficient are real, and make one complex number."""
        x, y = (b.load(b.offset(source, n, self.real), self.real) for n in (0, 2 * self.half if self.sign > 0 else 1))
        if self.sign > 0:
            _store_parts(b, to, x + y, x - y)
        else:
            _store_parts(b, to, x + y, b.constant(self.real, 0))
            _store_parts(b, b.offset(to, self.half * self.itemsize), x - y, b.constant(self.real, 0))


def _store_parts(b: PhaseBuilder, pointer: Value, real: Value, imaginary: Value) -> None:
    b.store(pointer, real)
    b.store(b.offset(pointer, 1, real.type), imaginary)
