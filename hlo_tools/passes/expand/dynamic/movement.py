"""Moving the elements of padded arrays. The elements in use must end up at the start of each dimension."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from hlo_tools.analysis.lookups import scatter_operands
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import clamp, maximum, select
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.reshapes import regroupings
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import PRED, S32, S64
from hlo_tools.passes.expand.dynamic.boundary import padded_shape
from hlo_tools.passes.expand.dynamic.values import (
    Padded,
    Size,
    Value,
    filled,
    least,
    on_padded,
    pads,
    positions,
    shared_sizes,
    unsupported,
)
from hlo_tools.passes.patterns import uniform_value
from hlo_tools.passes.shorthands import blank, clamped_index, picked, stack, within


@pads(ops.Broadcast)
def _broadcast(b: Builder, instr: Instruction, x: Padded) -> Value:
    sizes = dict(zip(instr.op.dimensions, x.sizes, strict=True))
    return on_padded(b, instr, [x.data], map(sizes.get, range(instr.array.rank)))


@pads(ops.Transpose)
def _transpose(b: Builder, instr: Instruction, x: Padded) -> Value:
    return on_padded(b, instr, [x.data], (x.sizes[d] for d in instr.op.dimensions))


@pads(ops.Reverse)
def _reverse(b: Builder, instr: Instruction, x: Padded) -> Value:
    data = x.data
    for d in instr.op.dimensions:
        last = x.size(b, d) - 1
        data = picked(b, data, d, last - positions(b, [x.bounds[d]], 0))
    return Padded(data, x.sizes)


@pads(ops.Slice)
def _slice(b: Builder, instr: Instruction, x: Padded) -> Value:
    sizes: list[Size] = []
    for size, (start, limit, stride), bound in zip(x.sizes, instr.op.slice, instr.array.dims, strict=True):
        if size is None or (bound == 1 and not instr.array.is_dynamic(len(sizes))):
            sizes.append(None)
        else:
            span = clamp(start, size, limit) - start
            step = min(stride, max(limit, 1))
            sizes.append(b.adopt((span + (step - 1)) / step))
    return on_padded(b, instr, [filled(b, x.data, x.sizes, 0)], sizes)


@pads(ops.Pad)
def _pad(b: Builder, instr: Instruction, x: Padded, value: Padded) -> Value:
    sizes = [
        size and b.adopt(maximum(dilated(b, size, interior + 1) + (low + high), 0))
        for size, (low, high, interior) in zip(x.sizes, instr.op.padding, strict=True)
    ]
    return on_padded(b, instr, [filled(b, x.data, x.sizes, value.data), value.data], sizes)


def dilated(b: Builder, size: Instruction, factor: int) -> Instruction:
    return b.adopt(maximum(size * factor - (factor - 1), 0))


@pads(ops.Concatenate)
def _concatenate(b: Builder, instr: Instruction, *parts: Padded) -> Value:
    """Each part is written over the padding of the one before."""
    (along,), sizes = instr.op.dimensions, list(shared_sizes(b, parts))
    if sizes[along] is None:
        return on_padded(b, instr, (x.data for x in parts), sizes)
    data = b.zeros(padded_shape(instr.array))
    zero = offset = b.constant(S32, 0)
    for x in parts:
        data = b.emit(
            ops.DynamicUpdateSlice(), data, x.data, *(offset if d == along else zero for d in range(len(sizes)))
        )
        offset = b.emit(ops.Add(), offset, x.size(b, along))
    sizes[along] = offset
    return Padded(data, tuple(sizes))


@pads(ops.Reshape)
def _reshape(b: Builder, instr: Instruction, x: Padded) -> Value:
    """In each run of dimensions that is regrouped, one dimension of the result takes up the change in size."""
    result = instr.array
    sizes: list[Size] = [None] * result.rank
    for before, after in regroupings(x.bounds, result.dims):
        if after and any(x.sizes[d] for d in before):
            free = max(
                after, key=lambda d: (d == instr.op.inferred_dimension, result.is_dynamic(d), result.dims[d] > 1)
            )
            others = math.prod(result.dims[d] for d in after if d != free)
            sizes[free] = b.adopt(_product(b, [x.size(b, d) for d in before]) / max(others, 1))
    return _regroup(b, x, result.dims, sizes)


@pads(ops.DynamicReshape)
def _dynamic_reshape(b: Builder, instr: Instruction, x: Padded, *wanted: Padded) -> Value:
    dims = instr.array.dims
    sizes = [given_size(b, size, bound) for size, bound in zip(wanted, dims, strict=True)]
    result = _regroup(b, x, dims, sizes)
    if not dims or not any(x.sizes):
        return result
    count = _product(b, [x.size(b, d) for d in range(len(x.sizes))])  # any further elements are zeros
    exists = within(b, _numbers(b, dims, sizes), 0, count)
    return Padded(b.emit(ops.Select(), exists, result.data, blank(b, result.data.shape)), result.sizes)


def given_size(b: Builder, size: Padded, bound: int) -> Size:
    return None if uniform_value(size.data) == bound else b.adopt(clamp(0, size.data, bound))


def _regroup(b: Builder, x: Padded, dims: Sequence[int], sizes: Sequence[Size]) -> Padded:
    """Element n of the result, counting those in use, is element n of the operand."""
    count = math.prod(dims)
    if not count or not any([*x.sizes[1:], *sizes[1:]]):  # all padding is at the end
        return Padded(b.reshape(x.data, dims), tuple(sizes))
    number, source = _numbers(b, dims, sizes), b.zeros(ArrayShape(S32, dims))
    for d in reversed(range(len(x.sizes))):
        index = number % x.size(b, d)
        source = b.adopt(source + index * math.prod(x.bounds[d + 1 :]))
        number = b.adopt(number / x.size(b, d))
    return Padded(b.reshape(picked(b, b.reshape(x.data, [count]), 0, b.reshape(source, [count])), dims), tuple(sizes))


def _numbers(b: Builder, dims: Sequence[int], sizes: Sequence[Size]) -> Instruction:
    """For each element in use, how many of those come before it."""
    number = b.zeros(ArrayShape(S32, dims))
    for d, size in enumerate(sizes):
        number = b.adopt(number * (size or dims[d]) + positions(b, dims, d))
    return number


def _product(b: Builder, factors: Sequence[Instruction]) -> Instruction:
    return functools.reduce(lambda x, y: b.emit(ops.Multiply(), x, y), factors)


@pads(ops.DynamicSlice)
def _dynamic_slice(b: Builder, instr: Instruction, x: Padded, *starts: Padded) -> Value:
    window = _window(x, instr.array.dims)
    clamped = [
        _clamp(b, start.data, _last_start(b, x, d, window[d] or instr.array.dims[d])) for d, start in enumerate(starts)
    ]
    return on_padded(b, instr, [filled(b, x.data, x.sizes, 0), *clamped], window)


@pads(ops.DynamicUpdateSlice)
def _dynamic_update_slice(b: Builder, instr: Instruction, x: Padded, update: Padded, *starts: Padded) -> Value:
    """The padding of the update must not be written, and may reach beyond the bounds, so it takes a select."""
    clamped = [_clamp(b, start.data, _last_start(b, x, d, update.size(b, d))) for d, start in enumerate(starts)]
    if not any(update.sizes):
        return on_padded(b, instr, [x.data, update.data, *clamped], x.sizes)
    moved, covered = update.data, b.full(ArrayShape(PRED, x.bounds), True)
    for d, start in enumerate(clamped):
        offset = positions(b, [x.bounds[d]], 0) - start
        moved = picked(b, moved, d, offset)
        covered = b.emit(ops.And(), covered, b.broadcast(within(b, offset, 0, update.size(b, d)), x.bounds, [d]))
    return Padded(b.emit(ops.Select(), covered, moved, x.data), x.sizes)


@pads(ops.Gather)
def _gather(b: Builder, instr: Instruction[ops.Gather], x: Padded, indices: Padded) -> Value:
    op, starts, window = instr.op, indices.data, _window(x, instr.op.slice_sizes)
    if any(x.sizes[d] for d in op.start_index_map):
        limits = [_last_start(b, x, d, window[d] or op.slice_sizes[d]) for d in op.start_index_map]
        starts = _clamp(b, starts, _along_index_vectors(b, limits, starts, op.index_vector_dim))
    tied = {j: x.sizes[i] for i, j in zip(op.operand_batching_dims, op.start_indices_batching_dims, strict=True)}
    sizes = [least(b, size, tied.get(d)) for d, size in enumerate(indices.sizes) if d != op.index_vector_dim]
    kept = [d for d in range(len(window)) if d not in op.collapsed_slice_dims + op.operand_batching_dims]
    for position, d in zip(op.offset_dims, kept, strict=True):
        sizes.insert(position, window[d])
    return on_padded(b, instr, [filled(b, x.data, x.sizes, 0), starts], sizes)


@pads(ops.Scatter)
def _scatter(b: Builder, instr: Instruction[ops.Scatter], *operands: Padded) -> Value:
    """An index that is padding, or whose window passes the run-time size, becomes -1, which scatter skips."""
    op, (inputs, indices, updates) = instr.op, scatter_operands(operands)
    x, update = Padded(inputs[0].data, shared_sizes(b, inputs)), Padded(updates[0].data, shared_sizes(b, updates))
    kept = [d for d in range(len(x.sizes)) if d not in op.inserted_window_dims + op.input_batching_dims]
    window = dict(zip(kept, op.update_window_dims, strict=True))
    for d, position in window.items():
        if update.sizes[position] and (x.sizes[d] is None or update.bounds[position] < x.bounds[d]):
            raise unsupported(instr, "a dynamic window that covers only a part of its dimension")
    if not op.scatter_dims_to_operand_dims:
        raise unsupported(instr, "dynamic operands and empty index vectors")
    last = [
        b.adopt(x.size(b, d) - (update.size(b, window[d]) if d in window else 1))
        for d in op.scatter_dims_to_operand_dims
    ]
    starts = b.convert(indices.data, S64)
    limits = b.convert(_along_index_vectors(b, last, starts, op.index_vector_dim), S64)
    starts = b.adopt(select(within(b, starts, 0, limits + 1), starts, -1))
    for d, position in window.items():  # a window that is too long is out of bounds wherever it starts
        if (size := x.sizes[d]) and update.sizes[position] is None:
            starts = b.adopt(select(size >= update.bounds[position], starts, -1))
    in_updates = iter(size for d, size in enumerate(update.sizes) if d not in op.update_window_dims)
    sizes = [
        None if d == op.index_vector_dim else least(b, next(in_updates), size) for d, size in enumerate(indices.sizes)
    ]
    unordered = instr.copy((), op.replace(indices_are_sorted=False, unique_indices=False))
    arrays = [*(y.data for y in inputs), filled(b, starts, sizes, -1), *(y.data for y in updates)]
    return on_padded(b, unordered, arrays, x.sizes)


def _window(x: Padded, lengths: Sequence[int]) -> list[Size]:
    """A slice that takes a dimension whole has its run-time size."""
    return [
        size if length == bound != 1 else None for size, length, bound in zip(x.sizes, lengths, x.bounds, strict=True)
    ]


def _last_start(b: Builder, x: Padded, dimension: int, length: Instruction | int) -> Instruction:
    return b.adopt(maximum(x.size(b, dimension) - length, 0))


def _clamp(b: Builder, starts: Instruction, last: Instruction) -> Instruction:
    return b.emit(ops.Minimum(), b.convert(clamped_index(b, starts, S32.limits[1]), S32), last)


def _along_index_vectors(
    b: Builder, values: Sequence[Instruction], indices: Instruction, dimension: int
) -> Instruction:
    """One scalar for each component of an index vector, in the shape of the indices."""
    dims = indices.array.dims
    return (
        b.broadcast(stack(b, values, 0), dims, [dimension]) if dimension < len(dims) else b.broadcast(values[0], dims)
    )
