"""Tiled transposes. A tile enters shared memory along the operand's rows, and leaves along the result's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hlo_tools.analysis.accesses import Access, Trace
from hlo_tools.analysis.affine import Point, Var, fresh_point
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import MAX_SHUFFLED_STRIDE, Array
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopBody
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.spaces import digits, size_of
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops
from hlo_tools.ir.sizes import ceil_div

_TILE = (WARP, WARP + 1)  # the spare column puts the elements of a column in different banks
_LEAST_SIDE = 8
_LEAST_ELEMENTS = 2048  # a smaller array stays in the cache, in whatever order it is read
_SHARED_BYTES = 40 * 1024


class Tiling(NamedTuple):
    """Tiles span the axis `across` and the last one. `point` and `crossing` are written in `variables`, one an axis."""

    across: int
    variables: tuple[Var, ...]
    point: Point
    crossing: list[Access]


def tiling_for(plan: IterationSpace, body: Callable[[Point], LoopBody], e: Emitter) -> Tiling | None:
    """None unless some reads would be far apart in adjacent threads, and are adjacent along another axis."""
    if (
        len(plan.axes) < 2
        or plan.trace.outer
        or plan.axes[-1].size < _LEAST_SIDE
        or size_of(plan.axes) < _LEAST_ELEMENTS
    ):
        return None
    indices, variables = fresh_point([axis.size for axis in plan.axes])
    point = plan.point(indices)
    accesses = Trace(body(point).roots, e.is_known).accesses
    choices = [
        Tiling(n, variables, point, _fitting([access for access in accesses if _crosses(access, var, variables[-1])]))
        for n, var in enumerate(variables[:-1])
        if var.size >= _LEAST_SIDE
    ]
    return max((tiling for tiling in choices if tiling.crossing), key=lambda tiling: len(tiling.crossing), default=None)


def _crosses(access: Access, across: Var, last: Var) -> bool:
    is_far = abs(access.offset.stride(last) or 0) > MAX_SHUFFLED_STRIDE
    return isinstance(access.instr.op, ops.Parameter) and is_far and access.offset.stride(across) in (1, -1)


def _fitting(accesses: Sequence[Access]) -> list[Access]:
    widest = max((access.instr.array.type.itemsize for access in accesses), default=1)
    return list(accesses[: _SHARED_BYTES // (_TILE[0] * _TILE[1] * widest)])


@contextmanager
def tiled_points(b: GridBuilder, tiling: Tiling) -> Iterator[Emitter]:
    """Run the body at each point, with an emitter that finds the crossing reads in the tiles; then launch."""
    across, last = tiling.variables[tiling.across], tiling.variables[-1]
    sides = [WARP if var in (across, last) else 1 for var in tiling.variables]
    counts = [ceil_div(var.size, side) for var, side in zip(tiling.variables, sides, strict=True)]
    corner = {var: n * side for var, n, side in zip(tiling.variables, digits(b, b.block, counts), sides, strict=True)}
    types = [access.instr.array.type for access in tiling.crossing]
    tiles = [Array(b.shared(_TILE[0] * _TILE[1] * type.itemsize), type, _TILE) for type in types]

    with _sweep(b, corner, last, across) as (e, (row, column)):
        for access, tile in zip(tiling.crossing, tiles, strict=True):
            e.store(tile, (row, column), e.read(access.instr, access.point))
    b.barrier()
    with _sweep(b, corner, across, last) as (e, (column, row)):
        for access, tile in zip(tiling.crossing, tiles, strict=True):
            e.remember(access.instr, access.point, e.load(tile, (row, column)))
        yield e
    b.launch(math.prod(counts))


@contextmanager
def _sweep(b: GridBuilder, corner: dict[Var, Value], by_warp: Var, by_lane: Var) -> Iterator[tuple[Emitter, Point]]:
    """Visit the part of a tile that lies in the array. The variables get new values, and so a new emitter."""
    e, lines = Emitter(b), b.op("smin", by_warp.size - corner[by_warp], WARP)
    with (
        b.when(b.compare("slt", corner[by_lane] + b.lane, by_lane.size)),
        b.loop(b.warp, lines, b.threads // WARP) as line,
    ):
        for var, start in corner.items():
            e.assign(var, start + {by_warp: line, by_lane: b.lane}.get(var, 0))
        yield e, (e.variable(line, WARP), e.variable(b.lane, WARP))
