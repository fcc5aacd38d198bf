"""Matrices whose elements are vectors, and the loops that the algorithms share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hlo_tools.backend.cpu.linalg.numbers import Number, greatest_bits
from hlo_tools.backend.emit.elements import part_count, stored_type
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I32, Value
from hlo_tools.ir.types import ElementType

Position = Value | int


class Matrix(NamedTuple):
    """A view of an operand, a result or scratch memory. A vector is one column, and a scalar has one row as well."""

    rows: int
    columns: int
    read: Callable[[Position, Position], Number]
    write: Callable[[Position, Position, Number], None]

    def at(self, i: Position = 0, j: Position = 0) -> Number:
        return self.read(i, j)

    def transposed(self, applies: bool = True) -> Matrix:
        if not applies:
            return self
        return Matrix(self.columns, self.rows, lambda i, j: self.read(j, i), lambda i, j, x: self.write(j, i, x))

    def upside_down(self) -> Matrix:
        last = self.rows - 1
        return self._replace(read=lambda i, j: self.read(last - i, j), write=lambda i, j, x: self.write(last - i, j, x))

    def conjugated(self, applies: bool = True) -> Matrix:
        """For reading only."""
        return self._replace(read=lambda i, j: self.read(i, j).conjugate()) if applies else self


class Workspace:
    """Scratch memory and loops for one work item. A row index may be a vector, with a row for each lane."""

    def __init__(self, b: PhaseBuilder, type: ElementType, lanes: int) -> None:
        self.b, self.lanes = b, lanes
        self.real, self.integer = stored_type(type).vector(lanes), I32.vector(lanes)
        self.zero = Number(*[b.constant(self.real, 0)] * part_count(type))

    def matrix(self, rows: int, columns: int, *, is_real: bool = False) -> Matrix:
        b, lanes, parts = self.b, self.lanes, 1 if is_real else len(self.zero.parts)
        stride = (columns | 1) * parts * lanes  # with a power of two, a column would crowd a few sets of the cache
        base = b.scratch(rows * stride * self.real.bits // 8)

        def addresses(i: Position, j: Position) -> tuple[list[Value], Value | None]:
            row, pointer, offsets = b.index(i), base, None
            terms = [b.index(j) * (parts * lanes)]
            if row.lanes > 1:
                offsets = row * stride + b.lane_numbers(row.type)
            else:
                terms.append(row * stride)
            for term in sorted(terms, key=lambda term: term.block.depth):  # so that the outer one is hoisted
                pointer = b.offset(pointer, term, self.real)
            return [b.offset(pointer, part * lanes, self.real) for part in range(parts)], offsets

        def read(i: Position, j: Position) -> Number:
            pointers, offsets = addresses(i, j)
            return Number(
                *(b.gather(x, offsets, self.real.scalar) if offsets else b.load(x, self.real) for x in pointers)
            )

        def write(i: Position, j: Position, x: Number) -> None:
            pointers, offsets = addresses(i, j)
            for pointer, part in zip(pointers, x.parts, strict=True):
                if offsets:
                    b.scatter(pointer, offsets, part)
                else:
                    b.store(pointer, b.splat(part, lanes))

        return Matrix(rows, columns, read, write)

    @contextmanager
    def elements(self, a: Matrix) -> Iterator[tuple[Value, Value]]:
        with self.b.loop(0, a.rows) as i, self.b.loop(0, a.columns) as j:
            yield i, j

    def copy(self, to: Matrix, source: Matrix) -> None:
        with self.elements(to) as (i, j):
            to.write(i, j, source.at(i, j))

    def copy_of(self, source: Matrix) -> Matrix:
        self.copy(to := self.matrix(source.rows, source.columns), source)
        return to

    def fold(self, start: Position, stop: Position, first: Value, step: Callable[[Value, Value], Value]) -> Value:
        """`step` takes the counter and the value so far."""
        return self.b.for_loop(start, stop, 1, [first], lambda k, so_far: [step(k, so_far[0])])[0]

    def dot(self, start: Position, stop: Position, factors: Callable[[Value], tuple[Number, Number]]) -> Number:
        loop = self.b.for_loop
        return Number(*loop(start, stop, 1, self.zero.parts, lambda k, x: Number(*x).plus_product(*factors(k)).parts))

    def greatest(self, start: Position, stop: Position, element: Callable[[Value], Number]) -> Value:
        """As `greatest_bits`."""
        least = self.b.constant(self.real.as_integer, 0)
        return self.fold(start, stop, least, lambda k, so_far: greatest_bits(element(k).parts, so_far))

    def counted(self, i: Position) -> Value:
        """An index as LAPACK reports it: in 32 bits, and counted from 1."""
        i = self.b.index(i)
        return self.b.splat(self.b.resize(i, I32, signed=True) + 1, self.lanes)

    def first_failure(self, info: Value, fails: Value, i: Position) -> Value:
        return self.b.select(self.b.compare("eq", info, 0) & fails, self.counted(i), info)

    @property
    def success(self) -> Value:
        return self.b.constant(self.integer, 0)
