"""Packing: putting one cache block of an operand where the microkernel can read it.

An operand that is only a view of an array in memory may be read in place. Any operand can be computed into scratch
memory by an ordinary loop nest, which also pads, widens and transposes it.
"""

from __future__ import annotations

import math
from array import array as c_array
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Index, Point, Var, strides_of
from hlo_tools.analysis.contractions import GemmOperand, loops_in, substituted
from hlo_tools.backend.cpu.contraction import layouts
from hlo_tools.backend.cpu.contraction.blocks import BlockedGemm, LoopValues, Strides, advanced
from hlo_tools.backend.cpu.contraction.microkernel import K_GROUP, LhsBlock, RhsBlock
from hlo_tools.backend.cpu.contraction.schedule import GemmSchedule
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.emit.elements import number_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import ScheduleError, require
from hlo_tools.backend.target import CACHE_LINE_BYTES
from hlo_tools.ir.sizes import ceil_div, round_up
from hlo_tools.ir.types import ElementType

CONFLICT_STRIDE_BYTES = 512  # rows further apart than this crowd into a few cache sets, and outrun the prefetcher


class Slot(NamedTuple):
    """Where a packed block goes: into one of so many places. It is there already unless `is_stale`."""

    number: Index
    places: int
    is_stale: Value

    def array(self, e: Emitter, type: ElementType, dims: tuple[int, ...]) -> Array:
        nbytes = round_up(math.prod(dims) * type.itemsize, CACHE_LINE_BYTES)
        return Array(e.b.offset(e.b.scratch(self.places * nbytes), e.value(self.number * nbytes)), type, dims)

    def filling(self, e: Emitter) -> AbstractContextManager[None]:
        return nullcontext() if self.is_stale.constant else e.b.when(self.is_stale)


def scratch_matrix(e: Emitter, type: ElementType, rows: int, columns: int) -> Array:
    stride = padded_row_stride(e, type, columns)
    return Array(e.b.scratch(rows * stride * type.itemsize), type, (rows, stride))


def padded_row_stride(e: Emitter, type: ElementType, columns: int) -> int:
    """Rows are whole vectors. Long ones lie an odd number of cache lines apart, so that they use every cache set."""
    line = CACHE_LINE_BYTES // type.itemsize
    if columns * type.itemsize <= CONFLICT_STRIDE_BYTES // 2:
        return round_up(columns, e.b.target.lanes(type.itemsize))
    return (ceil_div(columns, line) | 1) * line


def lhs_block(e: Emitter, gemm: BlockedGemm, schedule: GemmSchedule, origin: LoopValues, slot: Slot) -> LhsBlock:
    lhs, strides = gemm.contraction.lhs, _lhs_strides(e, gemm, schedule)
    pointer = _pack_lhs(e, gemm, origin, slot) if schedule.lhs == "packed" else _address_in_place(e, lhs, origin)
    return LhsBlock(pointer, *(e.b.table(c_array("q", x.offsets(strides)).tobytes()) for x in (gemm.m, gemm.k)))


def is_lhs_contiguous(e: Emitter, gemm: BlockedGemm, schedule: GemmSchedule) -> bool:
    """Within each of the microkernel's groups along K."""
    run = gemm.k.contiguous_run(_lhs_strides(e, gemm, schedule))
    # A block that overlaps begins at a multiple of its inner loops, and so of any run that is shorter than it.
    return run == gemm.k.size or run % K_GROUP == 0


def _lhs_strides(e: Emitter, gemm: BlockedGemm, schedule: GemmSchedule) -> Strides:
    if schedule.lhs == "packed":
        strides, (dims, padded) = dict.fromkeys(gemm.m.extents | gemm.k.extents, 0), _packed_layout(e, gemm)
        for dim, stride in zip(dims, strides_of(padded), strict=True):
            strides |= {loop: step * stride for loop, step in dim.loops.items()}
        return strides
    if (found := layouts.strides_in_place(gemm, gemm.contraction.lhs, gemm.m, gemm.k)) is None:
        raise ScheduleError("the lhs must be packed: its cache blocks are not strided views of a parameter")
    return found


def rhs_block(e: Emitter, gemm: BlockedGemm, schedule: GemmSchedule, origin: LoopValues, slot: Slot) -> RhsBlock:
    lanes = e.b.target.lanes(gemm.contraction.accumulator.itemsize)
    tile_width = schedule.tiles[0].vectors * lanes
    match schedule.rhs:
        case "packed_matrix":
            return _pack_rhs_matrix(e, gemm, origin, slot)
        case "packed_panels":
            require(gemm.n.innermost_extent % tile_width == 0, f"n_block must be whole panels of {tile_width} columns")
            return _pack_rhs_panels(e, gemm, origin, slot, tile_width)
        case "prepacked_panels":
            is_whole = all(tile.vectors * lanes % gemm.n.innermost_extent == 0 for tile in schedule.tiles)
            require(is_whole, "each tile must span whole prepacked panels")
            layout_of = layouts.rhs_as_panels
        case "in_place":
            layout_of = layouts.rhs_as_matrix
    strides = layouts.strides_in_place(gemm, gemm.contraction.rhs, gemm.k, gemm.n)
    if strides is None or (layout := layout_of(gemm, strides, lanes)) is None:
        raise ScheduleError(f"the rhs must be packed: its cache blocks do not have the layout {schedule.rhs}")
    return RhsBlock(_address_in_place(e, gemm.contraction.rhs, origin), *map(e.b.index, layout))


def _address_in_place(e: Emitter, operand: GemmOperand, origin: LoopValues) -> Value:
    parameter = layouts.viewed_parameter(operand)
    assert parameter is not None
    return e.address(e.operand(parameter), layouts.offsets_in(parameter, operand, origin)[0])[0]


# The rhs


def _pack_rhs_panels(e: Emitter, gemm: BlockedGemm, origin: LoopValues, slot: Slot, width: int) -> RhsBlock:
    """A panel for each tile's columns, which the microkernel then reads as one stream."""
    type, height = gemm.contraction.accumulator, gemm.k.size | 1  # odd, so that panels begin in different cache sets
    array = slot.array(e, type, (gemm.n.size // width, height, width))
    with slot.filling(e):
        _copy_rhs(e, gemm, origin, array, lambda k, n: (n // width, k, n % width))
    return RhsBlock(array.pointer, e.b.index(width), e.b.index(height))


def _pack_rhs_matrix(e: Emitter, gemm: BlockedGemm, origin: LoopValues, slot: Slot) -> RhsBlock:
    type = gemm.contraction.accumulator
    array = slot.array(e, type, (gemm.k.size, padded_row_stride(e, type, gemm.n.size)))
    lanes = e.b.target.lanes(type.itemsize)
    with slot.filling(e):
        if rest := gemm.n.size % lanes:
            # Nothing uses the sums of the last lanes, but a subnormal that was left in one could slow the whole vector.
            with e.loop(gemm.k.size) as row:
                e.store(array, (row, e.lanes(lanes) + (gemm.n.size - rest)), number_element(e.b, type, 0))
        _copy_rhs(e, gemm, origin, array, lambda k, n: (k, n))
    return RhsBlock(array.pointer, e.b.index(array.dims[1]), e.b.index(1))


def _copy_rhs(
    e: Emitter, gemm: BlockedGemm, origin: LoopValues, to: Array, at: Callable[[Index, Index], Point]
) -> None:
    """`at` says where element (k, n) of the block goes."""
    rhs, extents = gemm.contraction.rhs, gemm.k.extents | gemm.n.extents

    def stores(point: Point) -> list[ElementStore]:
        steps = dict(zip(extents, point, strict=True))
        source = substituted(rhs.point, advanced(origin, steps))
        return [ElementStore(rhs.instr, source, to, at(gemm.k.position(steps), gemm.n.position(steps)))]

    emit_default_nest(e, list(extents.values()), stores)


# The lhs


class _PackedDim(NamedTuple):
    """A dimension of the packed lhs. It runs along dimension `d` of the operand, in steps of `stride`."""

    d: int
    stride: int
    size: int
    loops: dict[Var, int]  # by how much an iteration of each advances along it


def _packed_layout(e: Emitter, gemm: BlockedGemm) -> tuple[list[_PackedDim], tuple[int, ...]]:
    """The dimensions of the packed lhs, and their sizes with padding."""
    lhs, extents = gemm.contraction.lhs, gemm.m.extents | gemm.k.extents
    type = lhs.instr.array.type
    dims = [dim for d, index in enumerate(lhs.point) for dim in _packed_dims(d, index, extents)]
    offsets = [access.offset for access in Trace([(lhs.instr, lhs.point)], e.is_known).accesses]
    # What is contiguous in the source stays innermost.
    dims.sort(key=lambda dim: sum(offset.stride(loop) == 1 for offset in offsets for loop in dim.loops))
    sizes = [dim.size for dim in dims]
    is_long = len(sizes) > 1 and sizes[-1] * type.itemsize >= CONFLICT_STRIDE_BYTES
    return dims, (*sizes[:-1], padded_row_stride(e, type, sizes[-1])) if is_long else tuple(sizes)


def _pack_lhs(e: Emitter, gemm: BlockedGemm, origin: LoopValues, slot: Slot) -> Value:
    """Copy the elements that the block reads, without transposing them. Unlike im2col, this copies each only once."""
    lhs, (dims, padded) = gemm.contraction.lhs, _packed_layout(e, gemm)
    type = lhs.instr.array.type
    array = slot.array(e, type, padded)
    corner = substituted(lhs.point, origin)

    def stores(point: Point) -> list[ElementStore]:
        source = list(corner)
        for dim, index in zip(dims, point, strict=True):
            source[dim.d] += index * dim.stride
        return [ElementStore(lhs.instr, tuple(source), array, point)]

    with slot.filling(e):
        emit_default_nest(e, [dim.size for dim in dims], stores)
    return array.pointer


def _packed_dims(d: int, index: Index, extents: dict[Var, int]) -> list[_PackedDim]:
    """One for each loop in the index, or one for all of them where a convolution's windows overlap."""
    steps = {loop: index.terms[loop] for loop in loops_in((index,)) if extents.get(loop, 1) > 1}
    separate = [_PackedDim(d, step, extents[loop], {loop: 1}) for loop, step in steps.items()]
    if len(steps) < 2:
        return separate
    stride = math.gcd(*steps.values())
    span = 1 + sum((extents[loop] - 1) * step // stride for loop, step in steps.items())
    shared = _PackedDim(d, stride, span, {loop: step // stride for loop, step in steps.items()})
    return [shared] if span <= math.prod(dim.size for dim in separate) else separate
