"""Putting one box of a factor where the register tile can read it.

A factor that is only a view of an array in memory may be read where it lies. Any other is computed into scratch
memory by an ordinary loop nest, which also pads, widens and turns it.
"""

from __future__ import annotations

import itertools
import math
from array import array as c_array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Index, Point, Var, flattened, index_of, strides_of
from hlo_tools.analysis.contractions import GemmOperand, loops_in, substituted
from hlo_tools.backend.cpu.contraction.boxes import Box
from hlo_tools.backend.cpu.contraction.tiles import Left, Right, tile_vectors
from hlo_tools.backend.cpu.nest import emit_nest
from hlo_tools.backend.emit.elements import number_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div, round_up
from hlo_tools.ir.types import ElementType

Starts = dict[Var, Index]  # where the current block begins in each loop

_LINE_BYTES = 64
_NEAR_BYTES = 512  # rows further apart than this crowd into a few sets of the cache, and outrun its prefetching
FEW_ROWS = 12  # so few that each element of the right factor is hardly used again
_FEW_COLUMNS = 16
_VIEWS = (ops.Reshape, ops.Transpose, ops.Slice, ops.DynamicSlice, ops.Reverse, ops.Broadcast)


class View(NamedTuple):
    """A box in memory: its first element, and the elements that a step of each loop passes."""

    pointer: Value
    strides: dict[Var, int]

    def offsets(self, box: Box) -> list[int]:
        offsets = [0]
        for loop, extent in box.extents.items():
            offsets = [offset + step * self.strides[loop] for offset in offsets for step in range(extent)]
        return offsets

    def pitch(self, box: Box) -> int | None:
        """The distance from each element of the box to the next, if that is constant."""
        moving = [(self.strides[loop], extent) for loop, extent in box.extents.items() if extent > 1]
        if any(outer != inner * extent for (outer, _), (inner, extent) in itertools.pairwise(moving)):
            return None
        return moving[-1][0] if moving else 0


def moved(starts: Starts, loops: Iterable[Var], steps: Iterable[Index]) -> Starts:
    return starts | {loop: starts[loop] + step for loop, step in zip(loops, steps, strict=True)}


def view_of(e: Emitter, array: Array, offset: Index, steps: dict[Var, Var]) -> View | None:
    """The view that an offset gives, if it is linear in `steps`, which has a variable for each loop of a box."""
    strides = {}
    for loop, step in steps.items():
        if (stride := offset.stride(step)) is None:
            return None
        strides[loop] = stride
        offset -= index_of(step) * stride
    return View(e.address(array, offset)[0], strides)


def steps_in(starts: Starts, *boxes: Box) -> tuple[dict[Var, Var], Starts]:
    """A variable for each loop of the boxes, and the loops' values in terms of those."""
    steps = {loop: Var(extent) for box in boxes for loop, extent in box.extents.items()}
    return steps, moved(starts, steps, map(index_of, steps.values()))


def scratch_matrix(e: Emitter, type: ElementType, rows: int, columns: int) -> Array:
    """Its rows are whole vectors. Long ones lie an odd number of cache lines apart, so that they use every set."""
    pitch = padded_pitch(e, type, columns)
    return Array(e.b.scratch(rows * pitch * type.itemsize), type, (rows, pitch))


def padded_pitch(e: Emitter, type: ElementType, columns: int) -> int:
    line = _LINE_BYTES // type.itemsize
    if columns * type.itemsize <= _NEAR_BYTES // 2:
        return round_up(columns, e.b.target.lanes(type.itemsize))
    return (ceil_div(columns, line) | 1) * line


def left_factor(e: Emitter, factor: GemmOperand, starts: Starts, rows: Box, depth: Box, columns: int) -> Left:
    view = _in_place(e, factor, starts, rows, depth)
    if view is None or not (columns <= _FEW_COLUMNS or _has_near_steps(view, depth, factor.instr.array.type)):
        view = _pack_patch(e, factor, starts, rows.extents | depth.extents)
    return Left(view.pointer, *(e.b.table(c_array("q", view.offsets(box)).tobytes()) for box in (rows, depth)))


def right_factor(
    e: Emitter, factor: GemmOperand, starts: Starts, depth: Box, columns: Box, rows: int
) -> tuple[Right, int]:
    """Also gives the number of vectors that a tile may span."""
    itemsize, widest = factor.instr.array.type.itemsize, tile_vectors(e.b.target)
    lanes, last = e.b.target.lanes(itemsize), [1, *columns.extents.values()][-1]
    view = _in_place(e, factor, starts, depth, columns)
    pitch = view.pitch(depth) if view else None
    if view and pitch is not None:
        is_near = rows <= FEW_ROWS or abs(pitch) * itemsize <= _NEAR_BYTES // 2
        if view.pitch(columns) == 1 and columns.size % lanes == 0 and is_near:
            return Right(view.pointer, e.b.index(pitch), e.b.index(1)), widest
        if pitch == last and last % lanes == 0 and last <= widest * lanes and (spread := _spread(view, columns)):
            return Right(view.pointer, e.b.index(pitch), e.b.index(spread)), last // lanes
    if last % (widest * lanes) == 0:
        return _pack_panels(e, factor, starts, depth, columns, widest * lanes), widest
    return _pack_matrix(e, factor, starts, depth, columns), widest


def _spread(view: View, columns: Box) -> int | None:
    """Where the last loop runs across a panel: the distance from one panel to the next, in rows of a panel."""
    *outer, (loop, width) = columns.extents.items()
    pitch = view.pitch(Box(dict(outer), columns.size // width, 1))
    return pitch // width if pitch and pitch % width == 0 and view.strides[loop] == 1 else None


def _in_place(e: Emitter, factor: GemmOperand, starts: Starts, *boxes: Box) -> View | None:
    if (source := viewed_parameter(factor.instr)) is None:
        return None
    steps, values = steps_in(starts, *boxes)
    trace = Trace([(factor.instr, substituted(factor.point, values))], e.is_known)
    accesses = [access for access in trace.accesses if access.instr is source]
    return view_of(e, e.operand(source), accesses[0].offset, steps) if len(accesses) == 1 else None


def viewed_parameter(x: Instruction) -> Instruction | None:
    while isinstance(x.op, _VIEWS):
        x = x.operands[0]
    return x if isinstance(x.op, ops.Parameter) else None


def _has_near_steps(view: View, depth: Box, type: ElementType) -> bool:
    strides = [abs(view.strides[loop]) for loop, extent in depth.extents.items() if extent > 1]
    return min(strides, default=0) * type.itemsize <= _NEAR_BYTES


def _pack_panels(e: Emitter, factor: GemmOperand, starts: Starts, depth: Box, columns: Box, width: int) -> Right:
    """A panel for each tile's columns, which the tile then reads as one stream."""
    type, steps = factor.instr.array.type, depth.size | 1  # odd, so that panels begin in different sets of the cache
    array = Array(e.b.scratch(steps * columns.size * type.itemsize), type, (columns.size // width, steps, width))
    _pack_right(e, factor, starts, depth, columns, array, lambda k, n: (n // width, k, n % width))
    return Right(array.pointer, e.b.index(width), e.b.index(steps))


def _pack_matrix(e: Emitter, factor: GemmOperand, starts: Starts, depth: Box, columns: Box) -> Right:
    type = factor.instr.array.type
    array, lanes = scratch_matrix(e, type, depth.size, columns.size), e.b.target.lanes(type.itemsize)
    if rest := columns.size % lanes:
        # Nothing uses the sums of these lanes, but a subnormal that was left in one could slow the whole vector.
        with e.loop(depth.size) as row:
            e.store(array, (row, e.lanes(lanes) + (columns.size - rest)), number_element(e.b, type, 0))
    _pack_right(e, factor, starts, depth, columns, array, lambda k, n: (k, n))
    return Right(array.pointer, e.b.index(array.dims[1]), e.b.index(1))


def _pack_right(
    e: Emitter,
    factor: GemmOperand,
    starts: Starts,
    depth: Box,
    columns: Box,
    array: Array,
    at: Callable[[Index, Index], Point],
) -> None:
    extents = depth.extents | columns.extents

    def stores(point: Point) -> list[ElementStore]:
        steps = dict(zip(extents, point, strict=True))
        source = substituted(factor.point, moved(starts, extents, point))
        return [ElementStore(factor.instr, source, array, at(position(depth, steps), position(columns, steps)))]

    emit_nest(e, list(extents.values()), stores, parallel=False)


def position(box: Box, steps: dict[Var, Index]) -> Index:
    """Which element of the box these steps into it lead to."""
    return flattened(tuple(steps[loop] for loop in box.extents), list(box.extents.values()))


class _Side(NamedTuple):
    """A dimension of a patch. It runs along dimension `d` of the factor, in steps of `stride`."""

    d: int
    stride: int
    size: int
    loops: dict[Var, int]  # by how much a step of each moves along it


def _pack_patch(e: Emitter, factor: GemmOperand, starts: Starts, extents: dict[Var, int]) -> View:
    """Copy the elements that the boxes touch, without turning them. Windows that overlap share their elements."""
    type = factor.instr.array.type
    sides = [side for d, index in enumerate(factor.point) for side in _sides(d, index, extents)]
    offsets = [access.offset for access in Trace([factor[:2]], e.is_known).accesses]
    sides.sort(key=lambda side: sum(offset.stride(loop) == 1 for offset in offsets for loop in side.loops))
    sizes = [side.size for side in sides]
    dims = _spaced(e, type, sizes)
    array = Array(e.b.scratch(math.prod(dims) * type.itemsize), type, dims)
    corner = substituted(factor.point, starts)

    def stores(point: Point) -> list[ElementStore]:
        source = list(corner)
        for side, index in zip(sides, point, strict=True):
            source[side.d] += index * side.stride
        return [ElementStore(factor.instr, tuple(source), array, point)]

    emit_nest(e, sizes, stores, parallel=False)
    strides = {
        loop: n * stride for side, stride in zip(sides, strides_of(dims), strict=True) for loop, n in side.loops.items()
    }
    return View(array.pointer, dict.fromkeys(extents, 0) | strides)


def _sides(d: int, index: Index, extents: dict[Var, int]) -> list[_Side]:
    moves = {loop: index.terms[loop] for loop in loops_in((index,)) if extents.get(loop, 1) > 1}
    apart = [_Side(d, stride, extents[loop], {loop: 1}) for loop, stride in moves.items()]
    if len(moves) < 2:
        return apart
    stride = math.gcd(*moves.values())
    span = 1 + sum((extents[loop] - 1) * move // stride for loop, move in moves.items())
    together = _Side(d, stride, span, {loop: move // stride for loop, move in moves.items()})
    return [together] if span <= math.prod(side.size for side in apart) else apart


def _spaced(e: Emitter, type: ElementType, sizes: Sequence[int]) -> tuple[int, ...]:
    is_long = len(sizes) > 1 and sizes[-1] * type.itemsize >= _NEAR_BYTES
    return (*sizes[:-1], padded_pitch(e, type, sizes[-1])) if is_long else tuple(sizes)
