"""Tiled transposes. A block loads a shared-memory tile along the operand's rows, and reads it along the result's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hlo_tools.analysis.accesses import Access
from hlo_tools.analysis.affine import Point, Var
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import MAX_SHUFFLED_STRIDE, Array
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest
from hlo_tools.backend.gpu.spaces import delinearized
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import Schedule, require, require_range
from hlo_tools.ir import ops
from hlo_tools.ir.sizes import ceil_div

_TILE = (WARP, WARP + 1)  # the padding puts the elements of a column in different banks
_MIN_SIDE = 8
_MIN_ELEMENTS = 2048  # a smaller array stays in the cache, in whatever order it is read
_SHARED_BYTES = 40 * 1024


@dataclass(frozen=True)
class TransposeSchedule(Schedule):
    kind = "transpose"

    axis: int  # of the iteration space; a tile spans this axis and the last one
    tiles: int  # how many of the transposed reads go through shared memory
    block_size: int


def choose_transpose(nest: FusionNest) -> TransposeSchedule | None:
    """None unless tiles would coalesce some reads."""
    axes = nest.space.axes
    if len(axes) < 2 or nest.space.trace.outer or axes[-1].size < _MIN_SIDE or nest.size < _MIN_ELEMENTS:
        return None
    candidates = [
        TransposeSchedule(number, _tiles_that_fit(reads), BLOCK_SIZE)
        for number, axis in enumerate(axes[:-1])
        if axis.size >= _MIN_SIDE and (reads := _transposed_reads(nest, number))
    ]
    return max(candidates, key=lambda schedule: schedule.tiles, default=None)


def _tiles_that_fit(reads: list[Access]) -> int:
    widest = max(read.instr.array.type.itemsize for read in reads)
    return min(len(reads), _SHARED_BYTES // (math.prod(_TILE) * widest))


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
    reads, b = _tiled_reads(nest, schedule), GridBuilder(kernel, schedule.block_size)
    variables, point, _ = nest.by_axis
    across, last = variables[schedule.axis], variables[-1]
    sides = [WARP if var in (across, last) else 1 for var in variables]
    counts = [ceil_div(var.size, side) for var, side in zip(variables, sides, strict=True)]
    origin = {var: n * side for var, n, side in zip(variables, delinearized(b, b.block, counts), sides, strict=True)}
    types = [read.instr.array.type for read in reads]
    tiles = [Array(b.shared(math.prod(_TILE) * type.itemsize), type, _TILE) for type in types]

    with _tile_points(b, origin, last, across) as (e, (row, column)):
        for read, tile in zip(reads, tiles, strict=True):
            e.store(tile, (row, column), e.read(read.instr, read.point))
    b.barrier()
    with _tile_points(b, origin, across, last) as (e, (column, row)):
        for read, tile in zip(reads, tiles, strict=True):
            e.remember(read.instr, read.point, e.load(tile, (row, column)))
        nest.store(e, point)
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
    return reads[: schedule.tiles]


@contextmanager
def _tile_points(
    b: GridBuilder, origin: dict[Var, Value], by_warp: Var, by_lane: Var
) -> Iterator[tuple[Emitter, Point]]:
    """Visit the part of a tile that lies in the array. The variables get new values, so there is a new emitter."""
    e, lines = Emitter(b), b.op("smin", by_warp.size - origin[by_warp], WARP)
    with (
        b.when(b.compare("slt", origin[by_lane] + b.lane, by_lane.size)),
        b.loop(b.warp, lines, b.threads // WARP) as line,
    ):
        for var, start in origin.items():
            e.assign(var, start + {by_warp: line, by_lane: b.lane}.get(var, 0))
        yield e, (e.variable(line, WARP), e.variable(b.lane, WARP))
