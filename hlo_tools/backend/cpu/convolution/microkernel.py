"""The innermost loops of a direct convolution. They know no array's shape, so a process compiles each once."""

from __future__ import annotations

from array import array as c_array
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hlo_tools.backend.cpu.contraction.prefetching import Stream, list_lines, within
from hlo_tools.backend.cpu.outer_products import along_k
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, I64, PTR, Function, Type, Value
from hlo_tools.backend.target import Target
from hlo_tools.ir.sizes import ceil_div


class Rows(NamedTuple):
    """Of weights or of sums, one for each feature. `offsets` is a table of I64.

    Given a stride instead, LLVM would compute each row's address from the one before in every iteration.
    """

    pointer: Value
    offsets: Value

    @staticmethod
    def strided(b: LoopBuilder, pointer: Value, count: int, stride: int) -> Rows:
        return Rows(pointer, b.table(c_array("q", [row * stride for row in range(count)]).tobytes()))

    def advanced(self, b: LoopBuilder, count: Value | int, element: Type) -> Rows:
        return self._replace(pointer=b.offset(self.pointer, count, element))

    def pointers(self, b: LoopBuilder, count: int, element: Type) -> list[Value]:
        return [b.offset(self.pointer, b.load(b.offset(self.offsets, row, I64), I64), element) for row in range(count)]


class Products(NamedTuple):
    """`k` products of each sum. They are added to what is there if `accumulate` is not 0."""

    weights: Rows
    sums: Rows
    k: Value
    accumulate: Value

    @staticmethod
    def of(values: Sequence[Value]) -> Products:
        return Products(Rows(*values[:2]), Rows(*values[2:4]), *values[4:6])

    def at(self, b: LoopBuilder, position: Value | int, element: Type) -> Products:
        return self._replace(sums=self.sums.advanced(b, position, element))

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.weights, *self.sums, self.k, self.accumulate)


class Prefetches(NamedTuple):
    """Iteration `i` of the microkernels prefetches the address `addresses[i >> shift]`."""

    addresses: Value
    shift: Value

    @staticmethod
    def spread(e: Emitter, streams: Sequence[Stream], iterations: int) -> Prefetches:
        kept = within(streams, iterations)
        shift = max(iterations // max(sum(stream.lines for stream in kept), 1), 1).bit_length() - 1
        return Prefetches(list_lines(e, kept, (iterations >> shift) + 1).addresses, e.b.index(shift))

    def after(self, b: LoopBuilder, iterations: Value) -> Prefetches:
        return self._replace(addresses=b.offset(self.addresses, b.op("lshr", iterations, self.shift), I64))


_PRODUCTS = (PTR, PTR, PTR, PTR, I64, I64)


def tile_runs(vectors: int, widest: int) -> list[tuple[int, int]]:
    """The width and the number of the tiles that cover a row. Their widths differ by at most one vector."""
    count = ceil_div(vectors, widest)
    width, wider = divmod(vectors, count) if count else (0, 0)
    return [run for run in ((width + 1, wider), (width, count - wider)) if run[1]]


def multiply_tiles(
    b: PhaseBuilder,
    vector: Type,
    tile: tuple[int, int],
    count: int,
    products: Products,
    patch: Value,
    offsets: Value,
    ahead: Prefetches,
) -> None:
    """`count` tiles side by side, each of `tile` rows and vectors. `offsets` is a table of I32 into the patch."""
    name = f"convolve.{vector}.{tile[0]}x{tile[1]}"
    b.kernel.add_routine(name, partial(_tiles_function, b.target, vector, *tile))
    b.call(name, *products.values, patch, offsets, b.index(count), *ahead)


def multiply_column(b: PhaseBuilder, vector: Type, rows: int, products: Products, column: Value) -> None:
    """The sums of one pixel, whose elements of the patch are contiguous at `column`. `k` is whole vectors."""
    name = f"convolve.column.{vector}.{rows}"
    b.kernel.add_routine(name, partial(_column_function, b.target, vector, rows))
    b.call(name, *products.values, column)


def _tiles_function(target: Target, vector: Type, rows: int, vectors: int) -> Function:
    b = LoopBuilder(target, (*_PRODUCTS, PTR, PTR, I64, PTR, I64))
    weights, sums, k, accumulate = Products.of(b.parameters)
    patch, offsets, count, addresses, shift = b.parameters[len(_PRODUCTS) :]
    weight_rows, columns = weights.pointers(b, rows, vector), range(0, vectors * vector.lanes, vector.lanes)
    with b.loop(0, count) as tile:
        first, wanted = tile * columns.stop, b.offset(addresses, b.op("lshr", tile * k, shift), PTR)

        def iteration(number: Value, weight_of: Callable[[int], Value], before: Sequence[Value]) -> list[Value]:
            b.prefetch(b.load(b.offset(wanted, b.op("lshr", number, shift), PTR), PTR), level=2)
            offset = b.resize(b.load(b.offset(offsets, number, I32), I32), I64, signed=True)
            pixels = b.offset(b.offset(patch, first, vector), offset, vector)
            xs = [b.load(b.offset(pixels, column, vector), vector) for column in columns]
            after: list[Value] = []
            for weight in map(weight_of, range(rows)):
                for x in xs:
                    after.append(b.fma(weight, x, before[len(after)]))
            return after

        zeros = [b.constant(vector, 0)] * (rows * vectors)
        totals = along_k(b, vector, vectors, weight_rows, (b.index(0), k), zeros, iteration, may_be_empty=True)
        sum_rows = sums.advanced(b, first, vector).pointers(b, rows, vector)
        _store(b, [b.offset(row, column, vector) for row in sum_rows for column in columns], totals, accumulate)
    return b.finish()


def _column_function(target: Target, vector: Type, rows: int) -> Function:
    b = LoopBuilder(target, (*_PRODUCTS, PTR))
    weights, sums, k, accumulate = Products.of(b.parameters)
    weight_rows = weights.pointers(b, rows, vector)

    def iteration(number: Value, before: Sequence[Value]) -> list[Value]:
        x = b.load(b.offset(b.parameters[-1], number, vector), vector)
        ys = [b.load(b.offset(row, number, vector), vector) for row in weight_rows]
        return [b.fma(y, x, total) for y, total in zip(ys, before, strict=True)]

    totals = b.for_loop(0, k, vector.lanes, [b.constant(vector, 0)] * rows, iteration)
    _store(b, sums.pointers(b, rows, vector), [_horizontal_sum(b, x) for x in totals], accumulate)
    return b.finish()


def _horizontal_sum(b: LoopBuilder, x: Value) -> Value:
    while x.lanes > 1:
        x = b.shuffle(x, x, range(x.lanes // 2)) + b.shuffle(x, x, range(x.lanes // 2, x.lanes))
    return x


def _store(b: LoopBuilder, pointers: Sequence[Value], sums: Sequence[Value], accumulate: Value) -> None:
    """Each block of K is summed from zero and then added to the earlier ones, which keeps long sums accurate."""

    def added() -> list[Value]:
        return [b.load(pointer, x.type) + x for pointer, x in zip(pointers, sums, strict=True)]

    for pointer, x in zip(pointers, b.choose(b.compare("ne", accumulate, 0), added, lambda: sums), strict=True):
        b.store(pointer, x)
