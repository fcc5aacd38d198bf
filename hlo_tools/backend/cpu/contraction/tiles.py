"""The register tile: the innermost loops of every dot and convolution.

A tile keeps `rows` by `vectors` registers of sums. Each step loads one row of the right factor, and multiplies it by
one broadcast element of the left factor for each row of sums. The routine for a tile knows no shape, so a process
compiles it once. It finds the left factor's elements through two tables of offsets, which is all that tells a
convolution from a dot.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hlo_tools.backend.cpu.contraction.pairs import multiply_pairs
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Function, Type, Value
from hlo_tools.backend.target import Target

_ROWS = 6
_THIN_ROWS = 8  # of one vector each: two units with a latency of four cycles need eight sums under way
_LEAST_ROWS = 4  # fewer take as long, since each step waits for the one before
_TOLERATED_WASTE = 0.02


class Left(NamedTuple):
    """Element (m, k) lies `rows[m] + steps[k]` elements after `pointer`. Both tables hold I64."""

    pointer: Value
    rows: Value
    steps: Value


class Right(NamedTuple):
    """Element (k, n) of the tile at column j lies `j * spread + k * pitch + n` elements after `pointer`."""

    pointer: Value
    pitch: Value
    spread: Value


class Matrix(NamedTuple):
    """Element (i, j) lies `i * pitch + j` elements after `pointer`."""

    pointer: Value
    pitch: Value


class Lane(NamedTuple):
    """What a lane of a factor holds."""

    type: Type
    is_paired: bool


class Tile(NamedTuple):
    rows: int
    vectors: int

    @property
    def cycles(self) -> float:
        """For one step, on a core that starts two multiply-adds and two loads in a cycle."""
        return max(self.rows * self.vectors / 2, (self.rows + self.vectors + 1) / 2, 4)


class Region(NamedTuple):
    """A part of a block that tiles of one shape cover. Columns are counted in vectors."""

    tile: Tile
    rows: range
    vectors: range


def tile_vectors(target: Target) -> int:
    """As many as leave registers for a row of the right factor and one broadcast."""
    return (target.vector_registers - 1) // (_ROWS + 1)


def regions(rows: int, vectors: int, widest: int) -> list[Region]:
    """Full tiles of `widest` vectors, and smaller ones along the two far edges."""
    return [
        Region(Tile(down.step, across.step), down, across)
        for across in _whole_and_rest(vectors, widest)
        for down in _row_ranges(rows, _ROWS if across.step > 1 else _THIN_ROWS)
    ]


def _row_ranges(rows: int, size: int) -> Iterable[range]:
    """A tile that hangs over the edge repeats the last row. A smaller tile is quicker, but is one more to compile."""
    rest = rows % size
    if rest == 0 or rows * _TOLERATED_WASTE >= size - max(rest, _LEAST_ROWS):
        return [range(0, rows, size)]
    last = max(rest + rest % 2, _LEAST_ROWS)
    if last == size:
        return [range(0, rows, size)]
    if rows > size and size + rest <= 2 * last:  # two small tiles do for a full one and a small one
        rest += size
    return [*_whole_and_rest(rows - rest, size), range(rows - rest, rows, last)]


def _whole_and_rest(count: int, size: int) -> Iterator[range]:
    rest = count % size
    if count >= size:
        yield range(0, count - rest, size)
    if rest:
        yield range(count - rest, count, rest)


def multiply(
    b: PhaseBuilder, lane: Lane, region: Region, left: Left, right: Right, sums: Matrix, depth: Value, add: Value
) -> None:
    """Write a region of the product to `sums`, or add it to them if `add` is not 0."""
    tile, scalar = region.tile, lane.type
    vector = scalar.vector(b.target.lanes(scalar.bits // 8))
    name = f"multiply{'.pairs' * lane.is_paired}.{vector}.{tile.rows}x{tile.vectors}"
    b.kernel.routines[name] = partial(_routine, b.target, vector, tile, lane.is_paired)
    first_row, first_column = region.rows.start, region.vectors.start * vector.lanes
    left = left._replace(rows=b.offset(left.rows, first_row, I64))
    right = right._replace(pointer=b.offset(right.pointer, right.spread * first_column, scalar))
    sums = sums._replace(pointer=b.offset(sums.pointer, sums.pitch * first_row + first_column, scalar))
    rows, columns = region.rows.stop - first_row, region.vectors.stop * vector.lanes - first_column
    b.call(name, *left, *right, *sums, b.index(rows), b.index(columns), depth, add)


def _routine(target: Target, vector: Type, tile: Tile, is_paired: bool) -> Function:
    """A few rows of the left factor stay in the first cache level, while the right one streams from the second."""
    b = LoopBuilder(target, (PTR, PTR, PTR, PTR, I64, I64, PTR, I64, I64, I64, I64, I64))
    left, right, sums = Left(*b.parameters[:3]), Right(*b.parameters[3:6]), Matrix(*b.parameters[6:8])
    rows, columns, depth, add = b.parameters[8:]
    with b.loop(0, rows, tile.rows) as row, b.loop(0, columns, tile.vectors * vector.lanes) as column:
        numbers = [row, *(b.op("smin", row + i, rows - 1) for i in range(1, tile.rows))]
        offsets = [b.load(b.offset(left.rows, number, I64), I64, invariant=True) for number in numbers]
        starts = [b.offset(left.pointer, offset, vector) for offset in offsets]
        panel = right._replace(pointer=b.offset(right.pointer, right.spread * column, vector))
        ends = [b.offset(b.offset(sums.pointer, sums.pitch * number, vector), column, vector) for number in numbers]
        for end in ends:
            b.prefetch(end)
        totals = _sum_products(b, vector, tile, starts, left.steps, panel, depth, is_paired)
        places = [b.offset(end, j * vector.lanes, vector) for end in ends for j in range(tile.vectors)]
        _write(b, places, totals, add)
    return b.finish()


def _sum_products(
    b: LoopBuilder,
    vector: Type,
    tile: Tile,
    starts: Sequence[Value],
    steps: Value,
    panel: Right,
    depth: Value,
    is_paired: bool,
) -> Sequence[Value]:
    def step(k: Value, carried: Sequence[Value]) -> list[Value]:
        row, *before = carried
        offset = b.load(b.offset(steps, k, I64), I64)
        ys = [b.load(b.offset(row, j * vector.lanes, vector), vector) for j in range(tile.vectors)]
        after: list[Value] = []
        for start in starts:
            x = b.load(b.offset(start, offset, vector), vector.scalar)
            for y in ys:
                total = before[len(after)]
                after.append(total + multiply_pairs(b, x, y) if is_paired else b.fma(x, y, total))
        return [b.offset(row, panel.pitch, vector), *after]

    zeros = [b.constant(vector, 0)] * (tile.rows * tile.vectors)
    return b.for_loop(0, depth, 1, [panel.pointer, *zeros], step)[1:]


def _write(b: LoopBuilder, places: Sequence[Value], totals: Sequence[Value], add: Value) -> None:
    """Adding a finished partial sum, rather than going on from the earlier one, keeps long sums accurate."""

    def added() -> list[Value]:
        return [b.load(place, total.type) + total for place, total in zip(places, totals, strict=True)]

    for place, total in zip(places, b.choose(b.compare("ne", add, 0), added, lambda: totals), strict=True):
        b.store(place, total)
