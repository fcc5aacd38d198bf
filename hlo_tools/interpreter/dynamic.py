"""Dynamic shapes. A value here has its run-time size, so most rules need not know about them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.interpreter.rules import PreparedRule, Run, Value, evaluates, executes
from hlo_tools.ir import ops
from hlo_tools.ir.arrays import resized
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.reshapes import regroupings
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape
from hlo_tools.ir.types import Array

_Tie = Sequence[tuple[int, int]]  # operands, each with one of its dimensions, that must agree in size


def is_dynamic(shape: Shape) -> bool:
    return any(array.dynamic or UNBOUNDED in array.dims for array in shape.arrays())


def has_run_time_size(instr: Instruction) -> bool:
    """An op that sets a size does so even if its shape is not marked as dynamic."""
    return is_dynamic(instr.shape) or isinstance(instr.op, ops.SetDimensionSize | ops.DynamicReshape)


def bounded(dims: Sequence[int]) -> Sequence[int]:
    if UNBOUNDED in dims:
        raise UnsupportedError("nothing gives the size of the result's unbounded dimension")
    return dims


def fill_static(x: Array, shape: ArrayShape) -> Array:
    """The array with its full size in each dimension that `shape` declares as static."""
    return resized(x, (x.shape[d] if shape.is_dynamic(d) or n == UNBOUNDED else n for d, n in enumerate(shape.dims)))


@evaluates(ops.GetDimensionSize)
def get_dimension_size(op: ops.GetDimensionSize, x: Array) -> Array:
    return np.array(x.shape[op.dimensions[0]], np.int32)


@executes(ops.SetDimensionSize)
def set_dimension_size(instr: Instruction[ops.SetDimensionSize], run: Run, x: Array, size: Array) -> Array:
    (along,) = instr.op.dimensions
    return resized(x, (*x.shape[:along], within(size, instr.array.dims[along]), *x.shape[along + 1 :]))


@executes(ops.DynamicReshape)
def dynamic_reshape(instr: Instruction[ops.DynamicReshape], run: Run, x: Array, *sizes: Array) -> Array:
    dims = list(map(within, sizes, instr.array.dims))
    return resized(x.reshape(-1), [math.prod(dims)]).reshape(dims)


def within(size: Array, bound: int) -> int:
    return max(int(size) if bound == UNBOUNDED else min(int(size), bound), 0)


def reshaped_sizes(instr: Instruction[ops.Reshape], sizes: tuple[int, ...]) -> Sequence[int]:
    """In each run of dimensions that the reshape regroups, one result dimension takes up the change in size."""
    before, result = instr.operands[0].array.dims, instr.array
    if sizes == before and UNBOUNDED not in result.dims:
        return result.dims
    dims = list(result.dims)
    for sources, targets in regroupings(before, result.dims):
        count = math.prod(sizes[d] for d in sources)
        if targets and count != math.prod(dims[d] for d in targets):
            chosen = max(targets, key=partial(_readiness_to_change, instr))
            dims[chosen] = count // max(math.prod(bounded([dims[d] for d in targets if d != chosen])), 1)
    if math.prod(dims) != math.prod(sizes):
        raise HloError(f"an array of the sizes {list(sizes)} cannot be reshaped to {result}")
    return dims


def _readiness_to_change(instr: Instruction[ops.Reshape], d: int) -> tuple[bool, ...]:
    size = instr.array.dims[d]
    return size == UNBOUNDED, d == instr.op.inferred_dimension, instr.array.is_dynamic(d), size > 1


def on_common_sizes(instr: Instruction, step: PreparedRule) -> PreparedRule:
    """A static operand may meet a dynamic one, so the step first cuts dimensions that go together to the least."""
    ties = _ties(instr)

    def cut_then_step(run: Run, *operands: Value) -> Value:
        values = list(operands)
        for tie in ties:
            least = min(values[number].shape[d] for number, d in tie)
            for number, d in tie:
                if values[number].shape[d] > least:  # or it stays the same object, by which a log of values knows it
                    values[number] = values[number][(*[slice(None)] * d, slice(least))]
        return step(run, *values)

    return cut_then_step if ties else step


def _ties(instr: Instruction) -> list[_Tie]:
    op, ranks = instr.op, [x.shape.rank if isinstance(x.shape, ArrayShape) else 0 for x in instr.operands]
    arrays = [number for number, rank in enumerate(ranks) if rank]

    def alike(numbers: Sequence[int], but: Sequence[int] = ()) -> list[_Tie]:
        dimensions = range(ranks[numbers[0]]) if len(numbers) > 1 else ()
        return [[(number, d) for number in numbers] for d in dimensions if d not in but]

    def paired(left: int, ours: Iterable[int], right: int, theirs: Iterable[int]) -> list[_Tie]:
        return [[(left, i), (right, j)] for i, j in zip(ours, theirs, strict=True)]

    match op:
        case ops.Concatenate():
            return alike(arrays, but=op.dimensions)
        case ops.Dot() | ops.RaggedDot():
            return paired(
                0, op.lhs_batch_dims + op.lhs_contracting_dims, 1, op.rhs_batch_dims + op.rhs_contracting_dims
            )
        case ops.Convolution(feature_group_count=1, dim_labels=labels):
            return paired(0, [labels.input_feature], 1, [labels.kernel_input])
        case ops.Gather():
            return paired(0, op.operand_batching_dims, 1, op.start_indices_batching_dims)
        case ops.Scatter():
            count = len(ranks) // 2
            batch = [d for d in range(ranks[count]) if d != op.index_vector_dim]
            outside = [d for d in range(ranks[-1]) if d not in op.update_window_dims]
            ties = paired(0, op.input_batching_dims, count, op.scatter_indices_batching_dims)
            ties += paired(count, batch, count + 1, outside)
            return alike(range(count)) + ties + alike(range(count + 1, len(ranks)))
        case ops.Scan():
            return [[(number, op.dimensions[0]) for number in range(len(ranks) - op.num_carries)]]
        case ops.Reduce() | ops.ReduceWindow() | ops.Sort():
            return alike(arrays)
    return alike(arrays) if op.traits & Trait.ELEMENTWISE else []
