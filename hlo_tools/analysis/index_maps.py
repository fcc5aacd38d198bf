"""Which elements of its operands an instruction needs for one element of its result.

An index map takes the affine indices of a result element to those of the operands. Fusion, scheduling and code
generation all use these maps, so they cannot disagree.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hlo_tools.analysis.affine import ZERO, Index, Lookup, Point, fixed, index_of, reshaped
from hlo_tools.analysis.dimensions import dot_dimensions, others
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import OpTable, Trait
from hlo_tools.ir.shapes import ArrayShape


class Read(NamedTuple):
    """An element of an operand. It is used only where no guard is negative; elsewhere `point` may be out of range."""

    operand: Instruction
    point: Point
    guards: tuple[Index, ...] = ()


_MAPS = OpTable[Callable[[Any, Point, Point], list[Read]]]()
_maps = _MAPS.handles
REDUCTIONS = (ops.Reduce, ops.ReduceWindow, ops.Dot, ops.Convolution)


def has_index_map(instr: Instruction) -> bool:
    op = instr.op
    if op.traits & Trait.ELEMENTWISE and type(op) not in _MAPS:
        return isinstance(instr.shape, ArrayShape)
    if isinstance(op, ops.GetTupleElement):
        return isinstance(instr.operands[0].op, REDUCTIONS)
    if isinstance(op, ops.BitcastConvert):
        return instr.array.rank == instr.operands[0].array.rank
    if isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice):
        return instr.operands[-1].array.rank == 0  # and not one vector of all the starts
    return type(op) in _MAPS


def dims_of(instr: Instruction) -> tuple[int, ...]:
    """The dimensions of the result, which the parts of a reduction's tuple share."""
    shape = instr.shape
    return shape.dims if type(shape) is ArrayShape else shape.arrays()[0].dims


def reduction_sizes(instr: Instruction) -> tuple[int, ...]:
    """The sizes of the loops that one element of a reduce, a reduce-window, a dot or a convolution takes."""
    if not isinstance(instr.op, REDUCTIONS):
        return ()
    match op := instr.op:
        case ops.Reduce():
            return tuple(instr.operands[0].array.dims[d] for d in sorted(op.dimensions))
        case ops.ReduceWindow():
            return tuple(window.size for window in op.window)
        case ops.Dot():
            return tuple(instr.operands[0].array.dims[d] for d in op.lhs_contracting_dims)
        case ops.Convolution():
            return (*(window.size for window in op.window), instr.operands[1].array.dims[op.dim_labels.kernel_input])
    return ()


def operand_reads(instr: Instruction, point: Point, inner: Point = ()) -> list[Read]:
    """One read for each operand, in order, with `inner` running over `reduction_sizes`.

    A concatenate lists only the operands that `point` can reach. An operand that holds indices may be read several
    times, and these reads come last.
    """
    if index_map := _MAPS.get(type(instr.op)):
        return index_map(instr, point, inner)
    return [Read(x, point if dims_of(x) else ()) for x in instr.operands]


def _placed(rank: int, *parts: tuple[Iterable[int], Iterable[Index]]) -> Point:
    """A point with these indices at these dimensions, and 0 elsewhere."""
    point = [ZERO] * rank
    for dimensions, indices in parts:
        for d, index in zip(dimensions, indices, strict=True):
            point[d] = index
    return tuple(point)


def _in_range(index: Index, size: int) -> list[Index]:
    """The guards that keep an index in `range(size)`, except those that its bounds already prove."""
    return [*([index] if index.low < 0 else []), *([size - 1 - index] if index.high >= size else [])]


def _read_dilated(operand: Instruction, positions: Iterable[Index], steps: Iterable[int]) -> Read:
    """Read an operand whose elements lie `steps` apart, from position 0 on."""
    point, guards = [], []
    for position, step, size in zip(positions, steps, operand.array.dims, strict=True):
        point.append(position // step)
        guards += _in_range(point[-1], size)
        if step > 1 and (gap := position % step).high > 0:
            guards.append(gap * -1)
    return Read(operand, tuple(point), tuple(guards))


@_maps(ops.Iota)
def _nothing(instr: Instruction, point: Point, inner: Point) -> list[Read]:
    return []


@_maps(ops.Broadcast)
def _broadcast(instr: Instruction[ops.Broadcast], point: Point, inner: Point) -> list[Read]:
    (x,) = instr.operands
    sizes = zip(instr.op.dimensions, x.array.dims, strict=True)
    return [Read(x, tuple(point[d] if size != 1 else ZERO for d, size in sizes))]


@_maps(ops.BitcastConvert)
def _same_width(instr: Instruction, point: Point, inner: Point) -> list[Read]:
    return [Read(instr.operands[0], point)]


@_maps(ops.Reshape)
def _reshape(instr: Instruction, point: Point, inner: Point) -> list[Read]:
    (x,) = instr.operands
    return [Read(x, reshaped(point, instr.array.dims, x.array.dims))]


@_maps(ops.Transpose)
def _transpose(instr: Instruction[ops.Transpose], point: Point, inner: Point) -> list[Read]:
    return [Read(instr.operands[0], _placed(len(point), (instr.op.dimensions, point)))]


@_maps(ops.Reverse)
def _reverse(instr: Instruction[ops.Reverse], point: Point, inner: Point) -> list[Read]:
    dims, flipped = instr.array.dims, instr.op.dimensions
    return [Read(instr.operands[0], tuple(dims[d] - 1 - i if d in flipped else i for d, i in enumerate(point)))]


@_maps(ops.Slice)
def _slice(instr: Instruction[ops.Slice], point: Point, inner: Point) -> list[Read]:
    cuts = zip(point, instr.op.slice, strict=True)
    return [Read(instr.operands[0], tuple(i * cut.stride + cut.start for i, cut in cuts))]


@_maps(ops.Pad)
def _pad(instr: Instruction[ops.Pad], point: Point, inner: Point) -> list[Read]:
    (x, value), padding = instr.operands, instr.op.padding
    positions = (i - pad.low for i, pad in zip(point, padding, strict=True))
    return [_read_dilated(x, positions, (pad.interior + 1 for pad in padding)), Read(value, ())]


@functools.lru_cache(maxsize=4)  # a concatenate of thousands of operands is asked once for each
def _operand_starts(concatenate: Instruction[ops.Concatenate], version: int | None) -> list[int]:
    """`version` is that of its computation, which stands for its operands and is quicker to hash."""
    return [0, *itertools.accumulate(x.array.dims[concatenate.op.dimensions[0]] for x in concatenate.operands)]


@_maps(ops.Concatenate)
def _concatenate(instr: Instruction[ops.Concatenate], point: Point, inner: Point) -> list[Read]:
    (d,), reads = instr.op.dimensions, []
    starts = _operand_starts(instr, None if instr.parent is None else instr.parent.version)
    first, last = (
        bisect.bisect_right(starts, bound, hi=len(instr.operands)) for bound in (point[d].low, point[d].high)
    )
    for n in range(max(first - 1, 0), last):
        index, size = point[d] - starts[n], starts[n + 1] - starts[n]
        if size and index.low < size:
            reads.append(Read(instr.operands[n], (*point[:d], index, *point[d + 1 :]), tuple(_in_range(index, size))))
    return reads or [Read(instr.operands[0], point)]  # under a pad, where the value is not used


def slice_starts(starts: Sequence[Instruction], dims: Sequence[int], sizes: Sequence[int]) -> Point:
    """Where a dynamic slice begins, clamped so that all of it lies in the array."""
    return tuple(_start(x, (), dim - size) for x, dim, size in zip(starts, dims, sizes, strict=True))


def _start(indices: Instruction, point: Point, high: int) -> Index:
    if isinstance(indices.op, ops.Constant) and indices.op.literal.is_known and not point:
        return fixed(min(max(int(indices.op.literal.values()), 0), high))
    return index_of(Lookup(indices, point, 0, high))


@_maps(ops.DynamicSlice)
def _dynamic_slice(instr: Instruction, point: Point, inner: Point) -> list[Read]:
    x, *starts = instr.operands
    first = slice_starts(starts, x.array.dims, instr.array.dims)
    return [Read(x, tuple(map(Index.__add__, point, first))), *(Read(start, ()) for start in starts)]


@_maps(ops.DynamicUpdateSlice)
def _dynamic_update_slice(instr: Instruction, point: Point, inner: Point) -> list[Read]:
    x, update, *starts = instr.operands
    positions = map(Index.__sub__, point, slice_starts(starts, x.array.dims, update.array.dims))
    return [Read(x, point), _read_dilated(update, positions, [1] * len(point)), *(Read(start, ()) for start in starts)]


@_maps(ops.Gather)
def _gather(instr: Instruction[ops.Gather], point: Point, inner: Point) -> list[Read]:
    (x, indices), op = instr.operands, instr.op
    batch = [point[d] for d in others(len(point), *op.offset_dims)]
    entries = [tuple(batch)] * len(op.start_index_map)
    if (at := op.index_vector_dim) < indices.array.rank:
        entries = [(*batch[:at], fixed(k), *batch[at:]) for k in range(len(entries))]
    window_dims = others(x.array.rank, *op.collapsed_slice_dims, *op.operand_batching_dims)
    shared = (batch[d - (d > at)] for d in op.start_indices_batching_dims)
    source = list(
        _placed(x.array.rank, (window_dims, (point[d] for d in op.offset_dims)), (op.operand_batching_dims, shared))
    )
    for d, entry in zip(op.start_index_map, entries, strict=True):
        source[d] += _start(indices, entry, x.array.dims[d] - max(op.slice_sizes[d], 1))
    return [Read(x, tuple(source)), *(Read(indices, entry) for entry in entries)]


def _with_initial_values(instr: Instruction, read: Read) -> list[Read]:
    count = len(instr.operands) // 2
    return [read._replace(operand=x) if n < count else Read(x, ()) for n, x in enumerate(instr.operands)]


@_maps(ops.Reduce)
def _reduce(instr: Instruction[ops.Reduce], point: Point, inner: Point) -> list[Read]:
    x, reduced = instr.operands[0], sorted(instr.op.dimensions)
    source = _placed(x.array.rank, (others(x.array.rank, *reduced), point), (reduced, inner))
    return _with_initial_values(instr, Read(x, source))


def window_position(window: WindowDim, index: Index, offset: Index) -> Index:
    """Where an element of the window at `index` lies in the dilated operand."""
    return index * window.stride + offset * window.rhs_dilate - window.low


@_maps(ops.ReduceWindow)
def _reduce_window(instr: Instruction[ops.ReduceWindow], point: Point, inner: Point) -> list[Read]:
    windows = instr.op.window
    positions = map(window_position, windows, point, inner)
    return _with_initial_values(instr, _read_dilated(instr.operands[0], positions, (w.lhs_dilate for w in windows)))


@_maps(ops.Dot)
def _dot(instr: Instruction[ops.Dot], point: Point, inner: Point) -> list[Read]:
    batch, rest, reads = point[: len(instr.op.lhs_batch_dims)], point[len(instr.op.lhs_batch_dims) :], []
    for side, x in enumerate(instr.operands):
        dims = dot_dimensions(instr, side)
        own, rest = rest[: len(dims.free)], rest[len(dims.free) :]
        reads.append(Read(x, _placed(x.array.rank, (dims.batch, batch), (dims.summed, inner), (dims.free, own))))
    return reads


@_maps(ops.Convolution)
def _convolution(instr: Instruction[ops.Convolution], point: Point, inner: Point) -> list[Read]:
    (image, kernel), op, labels = instr.operands, instr.op, instr.op.dim_labels
    *offsets, channel = inner
    batch, feature, dims = point[labels.output_batch], point[labels.output_feature], instr.array.dims
    group = feature // (dims[labels.output_feature] // (op.feature_group_count * op.batch_group_count))
    image_batch = batch + group * dims[labels.output_batch] if op.batch_group_count > 1 else batch
    image_channel = channel + group * kernel.array.dims[labels.kernel_input] if op.feature_group_count > 1 else channel
    positions = _placed(
        len(point),
        ((labels.input_batch, labels.input_feature), (image_batch, image_channel)),
        (labels.input_spatial, map(window_position, op.window, (point[d] for d in labels.output_spatial), offsets)),
    )
    steps = dict(zip(labels.input_spatial, (window.lhs_dilate for window in op.window), strict=True))
    taps = (w.size - 1 - offset if w.reversal else offset for w, offset in zip(op.window, offsets, strict=True))
    weights = _placed(
        len(point), ((labels.kernel_input, labels.kernel_output), (channel, feature)), (labels.kernel_spatial, taps)
    )
    return [_read_dilated(image, positions, (steps.get(d, 1) for d in range(len(point)))), Read(kernel, weights)]
