"""Tiled transposes. A block loads a shared-memory tile along the operand's rows, and reads it along the result's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hlo_tools.analysis.accesses import Access
from hlo_tools.analysis.affine import Index, Var
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import MAX_SHUFFLED_STRIDE, Array
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridKernel
from hlo_tools.backend.gpu.nest.chunks import Workers, is_below
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest, NestBuilder
from hlo_tools.backend.gpu.nest.unrolling import check_unrolling, code_size, major
from hlo_tools.backend.gpu.spaces import delinearized
from hlo_tools.backend.gpu.transforms.vectorize import VECTOR_BYTES
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import Schedule, require, require_range
from hlo_tools.ir import ops
from hlo_tools.ir.sizes import ceil_div, power_below

_MIN_SIDE = 8
_MIN_ELEMENTS = 2048  # a smaller array stays in the cache, in whatever order it is read
_LARGE = 2**18  # elements; fewer make too few large tiles
_SHARED_BYTES = 40 * 1024
_BANK_BYTES = 4
_TILE_SIZES = (32, 64)
_ELEMENTS_PER_THREAD = 8  # of the smaller tile
_MOST_CODE = 2048


@dataclass(frozen=True)
class TransposeSchedule(Schedule):
    kind = "transpose"
    ordering = ()

    axis: int  # of the iteration space; a tile spans this axis and the last one
    tiles: int  # how many of the transposed reads go through shared memory
    block_size: int
    tile_size: int = 32  # 32 or 64
    vector_size: int = 1  # the adjacent elements of a chunk, in either direction; fewer where an axis is not a multiple


def choose_transpose(nest: FusionNest) -> TransposeSchedule | None:
    """None unless tiles would coalesce some reads."""
    axes = nest.space.axes
    if len(axes) < 2 or nest.space.trace.outer or axes[-1].size < _MIN_SIDE or nest.size < _MIN_ELEMENTS:
        return None
    candidates = [
        _schedule_for(nest, number, reads)
        for number, axis in enumerate(axes[:-1])
        if axis.size >= _MIN_SIDE and (reads := _transposed_reads(nest, number))
    ]
    return max(candidates, key=lambda schedule: schedule.tiles, default=None)


def _schedule_for(nest: FusionNest, axis: int, reads: list[Access]) -> TransposeSchedule:
    """Narrow elements get the larger tile, so that a line of it is still several sectors."""
    axes, widest = nest.space.axes, max(read.instr.array.type.itemsize for read in reads)
    is_large = nest.size >= _LARGE and min(axes[axis].size, axes[-1].size) >= _TILE_SIZES[1]
    side = _TILE_SIZES[is_large and widest < _BANK_BYTES]
    tiles = min(len(reads), _SHARED_BYTES // (math.prod(_padded(side, widest)) * widest))
    per_thread = min(
        _ELEMENTS_PER_THREAD * side // WARP, power_below(int(_MOST_CODE // code_size(nest.space.trace, 0)))
    )
    vector = min(per_thread, VECTOR_BYTES // max(x.itemsize for x in major(nest.streams)))
    return TransposeSchedule(axis, tiles, min(side * side // per_thread, 2 * BLOCK_SIZE), side, vector)


def _padded(side: int, itemsize: int) -> tuple[int, int]:
    """The dimensions of a tile. The padding puts the elements of a column in different banks."""
    return side, side + ceil_div(_BANK_BYTES, itemsize)


def _transposed_reads(nest: FusionNest, axis: int) -> list[Access]:
    """The reads of operands that have a long stride along the last axis, and unit stride along `axis`."""
    variables, _, accesses = nest.by_axis
    return [
        access
        for access in accesses
        if isinstance(access.instr.op, ops.Parameter)
        and abs(access.offset.stride(variables[-1]) or 0) > MAX_SHUFFLED_STRIDE
        and access.offset.stride(variables[axis]) in (1, -1)
    ]


def emit_transpose(kernel: GridKernel, nest: FusionNest, schedule: TransposeSchedule) -> None:
    reads, b, side = _tiled_reads(nest, schedule), NestBuilder(kernel, schedule.block_size), schedule.tile_size
    e, sizes, last = Emitter(b), [axis.size for axis in nest.space.axes], len(nest.space.axes) - 1
    sides = [side if n in (schedule.axis, last) else 1 for n in range(len(sizes))]
    counts = list(map(ceil_div, sizes, sides))
    corner = [at * n for at, n in zip(map(e.variable, delinearized(b, b.block, counts), counts), sides, strict=True)]
    types = [read.instr.array.type for read in reads]
    shapes = [_padded(side, type.itemsize) for type in types]
    tiles = [Array(b.shared(math.prod(dims) * x.itemsize), x, dims) for x, dims in zip(types, shapes, strict=True)]
    loading = _TileWalk(e, nest, corner, side, schedule.vector_size, last, schedule.axis)
    storing = _TileWalk(e, nest, corner, side, schedule.vector_size, schedule.axis, last)

    def load(numbers: list[Index]) -> None:
        """Beyond the array's edge it repeats the edge: without a branch, all the loads are in flight together."""
        elements = [x for number in numbers for x in loading.elements(number)]
        for read, tile in zip(reads, tiles, strict=True):
            for x, value in [(x, x.emitter.read(read.instr, read.point)) for x in elements]:
                e.store(tile, (x.line, x.position), value)

    def store(numbers: list[Index]) -> None:
        elements = [x for number in numbers for x in storing.elements(number)]
        for read, tile in zip(reads, tiles, strict=True):
            for x in elements:
                x.emitter.remember(read.instr, read.point, e.load(tile, (x.position, x.line)))
        nest.store_each([(x.emitter, nest.by_axis.point) for x in elements])

    def store_inside(numbers: list[Index]) -> None:
        for number in numbers:
            with b.when(storing.is_inside(number)):
                store([number])

    loading.visit(b, load)
    b.barrier()
    storing.visit(b, store_inside if sizes[schedule.axis] % side or sizes[last] % side else store)
    b.launch(math.prod(counts))


def _tiled_reads(nest: FusionNest, schedule: TransposeSchedule) -> list[Access]:
    axes = nest.space.axes
    require(
        len(axes) > 1 and not nest.space.trace.outer, "transpose is for a nest of two axes or more and no reduction"
    )
    require_range("axis", schedule.axis, 0, len(axes) - 2)
    reads = _transposed_reads(nest, schedule.axis)
    require(reads, f"no operand is transposed between axis {schedule.axis} and the last one")
    require_range("tiles", schedule.tiles, 1, len(reads))
    require(schedule.tile_size in _TILE_SIZES, f"tile_size must be one of {_TILE_SIZES}, but is {schedule.tile_size}")
    check_unrolling(nest.space.trace, schedule.vector_size, 1, 0)
    return reads[: schedule.tiles]


class _TileElement(NamedTuple):
    line: Index
    position: Index  # in the line
    emitter: Emitter  # in which the variables of the nest's axes have this element's indices


class _TileWalk:
    """The chunks of a block's tile. Lines follow one another along the axis `down`, and run along the axis `along`."""

    def __init__(
        self, e: Emitter, nest: FusionNest, corner: list[Index], side: int, vector_size: int, down: int, along: int
    ) -> None:
        self._e, self._corner, self._side, self._down, self._along = e, corner, side, down, along
        self._variables = nest.by_axis.variables
        self._size = math.gcd(vector_size, self._variables[along].size)

    def visit(self, b: NestBuilder, body: Callable[[list[Index]], None]) -> None:
        chunks = self._side * self._side // self._size
        unroll = max(1, min(chunks // b.threads, 2 * _ELEMENTS_PER_THREAD // self._size))
        Workers(self._e, b.thread, b.threads, unroll).visit(chunks, body)

    def is_inside(self, number: Index) -> Value:
        _, _, row, chunk = self._place(number)
        return is_below(self._e, *row) & is_below(self._e, *chunk)

    def elements(self, number: Index) -> list[_TileElement]:
        """Their indices are clamped to the array."""
        line, position, row, chunk = self._place(number)
        indices = dict(zip(self._variables, self._corner, strict=True))
        indices[self._variables[self._down]], first = self._e.capped(*row), self._e.capped(*chunk) * self._size
        along = self._variables[self._along]
        return [_TileElement(line, position + n, self._at(indices | {along: first + n})) for n in range(self._size)]

    def _at(self, indices: dict[Var, Index]) -> Emitter:
        e = Emitter(self._e.b)
        for var, index in indices.items():
            e.assign(var, self._e.value(index))
        return e

    def _place(self, number: Index) -> tuple[Index, Index, tuple[Index, int], tuple[Index, int]]:
        """Where the chunk starts in the tile; then its line and its number in the array, each with their count."""
        per_line, down, along = self._side // self._size, self._down, self._along
        line, chunk = number // per_line, number % per_line
        in_line = self._corner[along] // self._size + chunk, self._variables[along].size // self._size
        return line, chunk * self._size, (self._corner[down] + line, self._variables[down].size), in_line
