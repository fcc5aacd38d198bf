"""Operations that rearrange elements by a fixed pattern. Most give views."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlo_tools.interpreter import dynamic
from hlo_tools.interpreter.numbers import convert
from hlo_tools.interpreter.rules import Run, evaluates, executes
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Array


@executes(ops.Iota)
def iota(instr: Instruction[ops.Iota], run: Run) -> Array:
    dims, along = dynamic.bounded(instr.array.dims), instr.op.iota_dimension
    return _spread(convert(np.arange(dims[along]), instr.array.type), [along], dims)


@executes(ops.Broadcast)
def broadcast(instr: Instruction[ops.Broadcast], run: Run, x: Array) -> Array:
    sizes = dict(zip(instr.op.dimensions, x.shape, strict=True))
    dims = dynamic.bounded([sizes.get(d, size) for d, size in enumerate(instr.array.dims)])
    return _spread(x, instr.op.dimensions, dims)


def _spread(x: Array, dimensions: Sequence[int], dims: Sequence[int]) -> Array:
    in_order = x.transpose(sorted(range(x.ndim), key=dimensions.__getitem__))
    return np.broadcast_to(in_order.reshape([size if d in dimensions else 1 for d, size in enumerate(dims)]), dims)


@executes(ops.Reshape)
def reshape(instr: Instruction[ops.Reshape], run: Run, x: Array) -> Array:
    return x.reshape(dynamic.reshaped_sizes(instr, x.shape))


@evaluates(ops.Transpose)
def transpose(op: ops.Transpose, x: Array) -> Array:
    return x.transpose(op.dimensions)


@evaluates(ops.Shuffle)
def shuffle(op: ops.Shuffle, x: Array) -> Array:
    return np.roll(
        x, [-shift % max(x.shape[d], 1) for d, shift in zip(op.dimensions, op.shifts, strict=True)], op.dimensions
    )


@evaluates(ops.Reverse)
def reverse(op: ops.Reverse, x: Array) -> Array:
    return np.flip(x, op.dimensions)


@evaluates(ops.Concatenate)
def concatenate(op: ops.Concatenate, *parts: Array) -> Array:
    return np.concatenate(parts, op.dimensions[0])


@evaluates(ops.Slice)
def take_slice(op: ops.Slice, x: Array) -> Array:
    return x[tuple(slice(*cut) for cut in op.slice)]


@evaluates(ops.Pad)
def pad(op: ops.Pad, x: Array, value: Array) -> Array:
    return padded(x, value, op.padding)


def padded(x: Array, value: Array, padding: Sequence[PadDim]) -> Array:
    """Element i goes to low + i * (interior + 1), if that is inside the result."""
    if not any(map(any, padding)):
        return x
    dims, sources, targets = [], [], []
    for size, (low, high, interior) in zip(x.shape, padding, strict=True):
        step = interior + 1
        dims.append(max(low + size + max(size - 1, 0) * interior + high, 0))
        first = max(-(low // step), 0)
        limit = max(min(size, -((low - dims[-1]) // step)), first)
        sources.append(slice(first, limit))
        targets.append(slice(low + first * step, low + limit * step, step))
    result = np.full(dims, value, x.dtype)
    result[tuple(targets)] = x[tuple(sources)]
    return result
