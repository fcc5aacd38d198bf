"""The microkernel: the innermost loops of every dot and convolution.

It keeps a register tile of accumulators. Each iteration along K loads one row of the rhs, and multiplies it by one
broadcast element of the lhs for each row of the tile. A microkernel knows no array's shape, so a process compiles it
once. It finds the elements of the lhs through two tables of offsets, as in XNNPACK's indirect convolution; those are
all that tells a convolution from a dot.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hlo_tools.backend.cpu.contraction import narrow_integers
from hlo_tools.backend.cpu.contraction.prefetching import Stream, list_lines, within
from hlo_tools.backend.cpu.contraction.schedule import RegisterTile
from hlo_tools.backend.cpu.outer_products import along_k
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Function, Type, Value
from hlo_tools.backend.schedules import require
from hlo_tools.backend.target import CACHE_LINE_BYTES, Target
from hlo_tools.ir.sizes import ceil_div

K_GROUP = 32  # iterations along K, between two looks at the table or two rounds of prefetches


class LhsBlock(NamedTuple):
    """Element (m, k) lies `m_offsets[m] + k_offsets[k]` elements after `pointer`. Both tables hold I64."""

    pointer: Value
    m_offsets: Value
    k_offsets: Value


class RhsBlock(NamedTuple):
    """Element (k, n) of the tile at column j lies `j * column_stride + k * row_stride + n` elements after `pointer`."""

    pointer: Value
    row_stride: Value
    column_stride: Value


class OutputBlock(NamedTuple):
    """The sum (m, n) lies `m * row_stride + n` elements after `pointer`."""

    pointer: Value
    row_stride: Value


class TiledRegion(NamedTuple):
    """A part of an output block that tiles of one shape cover. The steps of the ranges are the tile's sizes."""

    rows: range
    vectors: range

    @property
    def tiles(self) -> int:
        return len(self.rows) * len(self.vectors)


class Prefetches(NamedTuple):
    """A list of cache lines. Each group of iterations along K prefetches the next `per_group`."""

    addresses: Value
    lines: Value
    per_group: Value

    @staticmethod
    def spread(e: Emitter, streams: Sequence[Stream], tiles: int, k: int) -> Prefetches:
        """Evenly over that many tiles of `k` iterations. A core cannot fetch more than a line in each."""
        addresses, count = list_lines(e, within(streams, tiles * k))
        return Prefetches(addresses, e.b.index(count), e.b.index(ceil_div(count, tiles * ceil_div(k, K_GROUP))))


class Microkernel(NamedTuple):
    vector: Type
    rows: int
    vectors: int
    words: narrow_integers.Words | None = None  # if an element holds several narrow integers
    panel_vectors: int = 0  # if a tile spans several panels of the rhs, the vectors in each
    is_contiguous: bool = False  # within each group along K, the offsets of the lhs go up by one
    prefetches: bool = False  # from a list
    prefetches_rows: bool = False  # of the lhs, for the next tile

    @property
    def name(self) -> str:
        panels = self.panel_vectors and f"panels{self.panel_vectors}"
        parts = self.words, panels, self.is_contiguous and "contiguous", self.prefetches and "prefetching"
        variant = "".join(f".{part}" for part in (*parts, self.prefetches_rows and "rows") if part)
        return f"multiply{variant}.{self.vector}.{self.rows}x{self.vectors}"


class _Ahead(NamedTuple):
    """What one tile prefetches."""

    listed: Prefetches | None
    groups: Value  # of the tiles before it
    lhs_rows: Sequence[Value]


def tiled_regions(tiles: Sequence[RegisterTile], rows: int, vectors: int) -> list[TiledRegion]:
    """How the tiles cover an output block of this many rows, each of this many vectors."""
    regions, first = [], 0
    for tile in tiles:
        if end := (vectors - first) // tile.vectors * tile.vectors:
            regions += [TiledRegion(x, range(first, first + end, tile.vectors)) for x in _row_ranges(tile, rows) if x]
            first += end
    require(first == vectors, f"the tiles cover only {first} of the {vectors} vectors in a row of a cache block")
    return regions


def _row_ranges(tile: RegisterTile, rows: int) -> list[range]:
    rest = rows % tile.rows
    if not (rest and tile.edge_rows):
        return [range(0, rows, tile.rows)]
    if rows > tile.rows and tile.rows + rest <= 2 * tile.edge_rows:  # two edge tiles replace a full one and an edge one
        rest += tile.rows
    return [range(0, rows - rest, tile.rows), range(rows - rest, rows, tile.edge_rows)]


def add_microkernel(b: PhaseBuilder, microkernel: Microkernel) -> None:
    b.kernel.add_routine(microkernel.name, partial(_microkernel_function, b.target, microkernel))


def call_microkernel(
    b: PhaseBuilder,
    microkernel: Microkernel,
    region: TiledRegion,
    lhs: LhsBlock,
    rhs: RhsBlock,
    output: OutputBlock,
    k: Value,
    accumulate: Value,
    prefetches: Prefetches | None = None,
) -> None:
    """Write a region of the product to `output`, or add it to that if `accumulate` is not 0. `k` is above 0."""
    scalar, lanes = microkernel.vector.scalar, microkernel.vector.lanes
    add_microkernel(b, microkernel)
    first_row, first_column = region.rows.start, region.vectors.start * lanes
    lhs = lhs._replace(m_offsets=b.offset(lhs.m_offsets, first_row, I64))
    rhs = rhs._replace(pointer=b.offset(rhs.pointer, rhs.column_stride * first_column, scalar))
    output = output._replace(pointer=b.offset(output.pointer, output.row_stride * first_row + first_column, scalar))
    m, n = region.rows.stop - first_row, region.vectors.stop * lanes - first_column
    b.call(microkernel.name, *lhs, *rhs, *output, b.index(m), b.index(n), k, accumulate, *prefetches or ())


def _microkernel_function(target: Target, microkernel: Microkernel) -> Function:
    """It loops over the tiles of a region. A few rows of the lhs stay in L1, while the rhs streams from L2."""
    vector, width = microkernel.vector, microkernel.vectors * microkernel.vector.lanes
    types = (PTR, PTR, PTR, PTR, I64, I64, PTR, I64, I64, I64, I64, I64)
    b = LoopBuilder(target, types + (PTR, I64, I64) * microkernel.prefetches)
    lhs, rhs, output = LhsBlock(*b.parameters[:3]), RhsBlock(*b.parameters[3:6]), OutputBlock(*b.parameters[6:8])
    m, n, k, accumulate = b.parameters[8:12]

    def rows_from(top: Value) -> list[Value]:
        """A tile that overhangs the last row computes that row several times."""
        return [b.op("smin", top + i, m - 1) for i in range(microkernel.rows)]

    def addresses(rows: list[Value]) -> list[Value]:
        offsets = [b.load(b.offset(lhs.m_offsets, row, I64), I64, invariant=True) for row in rows]
        return [b.offset(lhs.pointer, offset, vector) for offset in offsets]

    def panel_at(column: Value) -> RhsBlock:
        return rhs._replace(pointer=b.offset(rhs.pointer, rhs.column_stride * column, vector))

    def multiply_tile(top: Value, column: Value, initial: Sequence[Value]) -> None:
        rows = rows_from(top)
        outputs = [b.offset(b.offset(output.pointer, output.row_stride * row, vector), column, vector) for row in rows]
        for pointer in () if microkernel.prefetches else outputs:
            b.prefetch(pointer)
        tile = b.op("udiv", top, microkernel.rows) * b.op("udiv", n, width) + b.op("udiv", column, width)
        listed = Prefetches(*b.parameters[12:]) if microkernel.prefetches else None
        next_rows = addresses(rows_from(top + microkernel.rows)) if microkernel.prefetches_rows else []
        ahead = _Ahead(listed, tile * b.op("udiv", k + (K_GROUP - 1), K_GROUP), next_rows)
        sums = _k_loop(b, microkernel, addresses(rows), lhs.k_offsets, panel_at(column), k, initial, ahead)
        pointers = [b.offset(row, j * vector.lanes, vector) for row in outputs for j in range(microkernel.vectors)]
        _store_tile(b, pointers, sums, accumulate)

    if narrow_integers.is_biased(microkernel.words):  # what the bias adds is the same for all rows
        with b.loop(0, n, width) as column:
            initial = [-x for x in _sums_of_bias(b, microkernel, panel_at(column), k)]
            with b.loop(0, m, microkernel.rows) as top:
                multiply_tile(top, column, initial)
    else:
        with b.loop(0, m, microkernel.rows) as top, b.loop(0, n, width) as column:
            multiply_tile(top, column, [b.constant(vector, 0)] * microkernel.vectors)
    return b.finish()


def _sums_of_bias(b: LoopBuilder, microkernel: Microkernel, panel: RhsBlock, k: Value) -> Sequence[Value]:
    """The row of a tile whose lhs is all bias."""
    vector, bias = microkernel.vector, b.constant(microkernel.vector, narrow_integers.BIAS)

    def iteration(position: Value, before: Sequence[Value]) -> list[Value]:
        ys = _rhs_row(b, microkernel, panel, b.offset(panel.pointer, position * panel.row_stride, vector))
        return [_multiply_add(b, microkernel, bias, y, total) for y, total in zip(ys, before, strict=True)]

    return b.for_loop(0, k, 1, [b.constant(vector, 0)] * microkernel.vectors, iteration)


def _rhs_row(b: LoopBuilder, microkernel: Microkernel, panel: RhsBlock, row: Value) -> list[Value]:
    vector = microkernel.vector
    width = (microkernel.panel_vectors or microkernel.vectors) * vector.lanes
    columns = [divmod(j * vector.lanes, width) for j in range(microkernel.vectors)]
    offsets = [panel.column_stride * (number * width) + within for number, within in columns]
    return [b.load(b.offset(row, offset, vector), vector) for offset in offsets]


def _multiply_add(b: LoopBuilder, microkernel: Microkernel, x: Value, y: Value, total: Value) -> Value:
    return narrow_integers.multiply_add(b, microkernel.words, x, y, total) if microkernel.words else b.fma(x, y, total)


def _k_loop(
    b: LoopBuilder,
    microkernel: Microkernel,
    lhs_rows: Sequence[Value],
    k_offsets: Value,
    panel: RhsBlock,
    k: Value,
    initial_row: Sequence[Value],
    ahead: _Ahead,
) -> Sequence[Value]:
    """The accumulators of one tile, row by row. Each iteration adds an outer product to them."""
    vector = microkernel.vector

    def iteration(_: Value, lhs_element: Callable[[int], Value], carried: Sequence[Value]) -> list[Value]:
        rhs_row, *before = carried
        ys = _rhs_row(b, microkernel, panel, rhs_row)
        after: list[Value] = []
        for x in map(lhs_element, range(microkernel.rows)):
            for y in ys:
                after.append(_multiply_add(b, microkernel, x, y, before[len(after)]))
        return [b.offset(rhs_row, panel.row_stride, vector), *after]

    def offset_at(position: Value) -> Value:
        return b.load(b.offset(k_offsets, position, I64), I64)

    def by_table(position: Value, carried: Sequence[Value]) -> list[Value]:
        offset = offset_at(position)
        return iteration(offset, lambda i: b.load(b.offset(lhs_rows[i], offset, vector), vector.scalar), carried)

    def group(first: Value, carried: Sequence[Value]) -> Sequence[Value]:
        offset, count = offset_at(first), b.op("smin", k - first, K_GROUP)
        _prefetch(b, microkernel, ahead, b.op("udiv", first, K_GROUP), offset)
        if not microkernel.is_contiguous:
            return b.for_loop(first, first + count, 1, carried, by_table, may_be_empty=False)
        span = offset, offset + count
        return along_k(b, vector, microkernel.vectors, lhs_rows, span, carried, iteration, may_be_empty=False)

    initial = [panel.pointer, *[*initial_row] * microkernel.rows]
    if ahead.listed or ahead.lhs_rows or microkernel.is_contiguous:
        return b.for_loop(0, k, K_GROUP, initial, group, may_be_empty=False)[1:]
    return b.for_loop(0, k, 1, initial, by_table, may_be_empty=False)[1:]


def _prefetch(b: LoopBuilder, microkernel: Microkernel, ahead: _Ahead, group: Value, offset: Value) -> None:
    """One group's part of what a tile prefetches. In one burst, all of it would fill the queue of misses."""
    vector = microkernel.vector
    for row in ahead.lhs_rows:
        for line in range(0, K_GROUP * vector.bits // 8, CACHE_LINE_BYTES):
            b.prefetch(b.offset(b.offset(row, offset, vector), line), level=2)
    if listed := ahead.listed:
        first = (ahead.groups + group) * listed.per_group
        with b.loop(first, b.op("smin", first + listed.per_group, listed.lines)) as number:
            b.prefetch(b.load(b.offset(listed.addresses, number, I64), PTR), level=2)


def _store_tile(b: LoopBuilder, pointers: Sequence[Value], sums: Sequence[Value], accumulate: Value) -> None:
    """Each block of K is summed from zero and then added to the earlier ones, which keeps long sums accurate."""

    def added() -> list[Value]:
        return [b.load(pointer, x.type) + x for pointer, x in zip(pointers, sums, strict=True)]

    for pointer, x in zip(pointers, b.choose(b.compare("ne", accumulate, 0), added, lambda: sums), strict=True):
        b.store(pointer, x)
