"""Ops that combine the elements of padded arrays, and so must leave the padding out."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.reducers import commutative_op, identity_of
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import maximum, minimum
from hlo_tools.ir.attributes import Direction, WindowDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import F8E8M0FNU, F32, PRED, Specials
from hlo_tools.passes.expand.dynamic.movement import dilated
from hlo_tools.passes.expand.dynamic.values import (
    Padded,
    Size,
    Value,
    filled,
    in_use,
    least,
    on_padded,
    only,
    pads,
    positions,
    shared_sizes,
    unsupported,
)
from hlo_tools.passes.expand.select_and_scatter import NOWHERE, numbered, scattered, selected
from hlo_tools.passes.expand.top_k import last_in_order
from hlo_tools.passes.shorthands import nested, parts_of, skipping_reducer


@pads(ops.Reduce)
def _reduce(b: Builder, instr: Instruction[ops.Reduce], *operands: Padded) -> Value:
    """The padding is filled with the reducer's identity if that is known. The initial value may not be one."""
    op, count = instr.op, len(operands) // 2
    data, sizes = [x.data for x in operands], shared_sizes(b, operands)
    kept, reduced = [size for d, size in enumerate(sizes) if d not in op.dimensions], only(sizes, op.dimensions)
    type, combine = data[0].array.type, commutative_op(op.to_apply)
    has_identities = not type.format or type.format.specials is Specials.IEEE  # such as -0 and the infinities
    identity = identity_of(combine, type) if combine and has_identities else None
    if not any(reduced):
        return on_padded(b, instr, data, kept)
    if identity is not None:
        return on_padded(b, instr, [filled(b, data[0], reduced, identity), data[1]], kept)
    flags = in_use(b, data[0].array.dims, reduced), b.constant(PRED, True)
    skipping = op.replace(to_apply=skipping_reducer(b, op.to_apply))
    result = b.emit(skipping, *data[:count], flags[0], *data[count:], flags[1])
    return _without_flag(b, result, kept)


@pads(ops.Sort)
def _sort(b: Builder, instr: Instruction[ops.Sort], *operands: Padded) -> Value:
    """A flag is sorted along, which puts the padding last."""
    op, data, sizes = instr.op, [x.data for x in operands], shared_sizes(b, operands)
    if sizes[op.dimensions[0]] is None:
        return on_padded(b, instr, data, sizes)
    test = nested(b, f"{op.to_apply.name}_padded")
    before = test.emit(ops.Call(op.to_apply), *(test.parameter(p.shape) for p in op.to_apply.parameters))
    has_left, has_right = test.parameter(ArrayShape(PRED)), test.parameter(ArrayShape(PRED))
    test.finish(test.emit(ops.And(), has_left, test.emit(ops.Or(), before, test.emit(ops.Not(), has_right))))
    flags = in_use(b, data[0].array.dims, only(sizes, op.dimensions))
    return _without_flag(b, b.emit(op.replace(to_apply=test.computation), *data, flags), sizes)


def _without_flag(b: Builder, result: Instruction, sizes: Sequence[Size]) -> Value:
    parts: list[Value] = [Padded(part, tuple(sizes)) for part in parts_of(b, result)[:-1]]
    return parts[0] if len(parts) == 1 else parts


@pads(ops.TopK)
def _top_k(b: Builder, instr: Instruction[ops.TopK], x: Padded) -> Value:
    """The padding gets the last value of the total order. It loses ties too, by its higher indices."""
    last = last_in_order(b, x.data.array.type, instr.op.largest)
    found = x.sizes[-1] and b.adopt(minimum(x.sizes[-1], instr.op.k))
    return on_padded(b, instr, [filled(b, x.data, x.sizes, last)], (*x.sizes[:-1], found))


@pads(ops.ReduceWindow)
def _reduce_window(b: Builder, instr: Instruction[ops.ReduceWindow], *operands: Padded) -> Value:
    """A window's own padding holds the initial value, and so does ours."""
    count, sizes = len(operands) // 2, shared_sizes(b, operands)
    initial = [x.data for x in operands[count:]]
    inputs = [filled(b, x.data, sizes, value) for x, value in zip(operands, initial, strict=False)]
    places = [size and _places(b, size, w) for size, w in zip(sizes, instr.op.window, strict=True)]
    return on_padded(b, instr, inputs + initial, places)


def _places(b: Builder, size: Instruction, w: WindowDim) -> Instruction:
    slack = w.low + w.high - (w.size - 1) * w.rhs_dilate - 1
    reach = dilated(b, size, w.lhs_dilate) + (slack + w.stride)
    return b.adopt(maximum(reach, 0) / w.stride)


@pads(ops.SelectAndScatter)
def _select_and_scatter(b: Builder, instr: Instruction, x: Padded, source: Padded, initial: Padded) -> Value:
    """Our padding is never selected, like the window's own, and a window that is not in use selects nothing."""
    op, shape = instr.op, x.data.array
    chosen = selected(b, op, x.data, filled(b, numbered(b, shape), x.sizes, NOWHERE), initial.data)
    places = [size and _places(b, size, w) for size, w in zip(x.sizes, op.window, strict=True)]
    values = filled(b, source.data, source.sizes, 0)
    return Padded(scattered(b, op, shape, filled(b, chosen, places, NOWHERE), values, initial.data), x.sizes)


@pads(ops.Dot)
def _dot(b: Builder, instr: Instruction[ops.Dot], lhs: Padded, rhs: Padded) -> Value:
    op, left, right = instr.op, list(lhs.sizes), list(rhs.sizes)
    lhs_used, rhs_used = op.lhs_batch_dims + op.lhs_contracting_dims, op.rhs_batch_dims + op.rhs_contracting_dims
    for i, j in zip(lhs_used, rhs_used, strict=True):
        left[i] = right[j] = least(b, left[i], right[j])
    sizes = [
        *(left[d] for d in op.lhs_batch_dims),
        *(size for d, size in enumerate(left) if d not in lhs_used),
        *(size for d, size in enumerate(right) if d not in rhs_used),
    ]
    x = _contracted_operand(b, lhs, only(left, op.lhs_contracting_dims))
    return on_padded(b, instr, [x, _contracted_operand(b, rhs, only(right, op.rhs_contracting_dims))], sizes)


def _contracted_operand(b: Builder, x: Padded, sizes: Sequence[Size]) -> Instruction:
    """Zeros beyond the sizes, in a type that has a zero."""
    return filled(b, b.convert(x.data, F32) if x.data.array.type is F8E8M0FNU else x.data, sizes, 0)


@pads(ops.Convolution)
def _convolution(b: Builder, instr: Instruction[ops.Convolution], x: Padded, kernel: Padded, *sparsity: Value) -> Value:
    op, labels = instr.op, instr.op.dim_labels
    features = least(b, x.sizes[labels.input_feature], kernel.sizes[labels.kernel_input])
    batch, outputs = x.sizes[labels.input_batch], kernel.sizes[labels.kernel_output]
    if sparsity or any(kernel.sizes[d] for d in labels.kernel_spatial):
        raise unsupported(instr, "a dynamic window or a sparse kernel")
    if (op.feature_group_count > 1 and (features or outputs)) or (op.batch_group_count > 1 and (batch or outputs)):
        raise unsupported(instr, "groups along a dynamic dimension")
    sizes = {labels.output_batch: batch, labels.output_feature: outputs}
    for source, target, w in zip(labels.input_spatial, labels.output_spatial, op.window, strict=True):
        sizes[target] = (size := x.sizes[source]) and _places(b, size, w)
    rank = len(x.sizes)
    image = _contracted_operand(b, x, [features if d == labels.input_feature else x.sizes[d] for d in range(rank)])
    weights = _contracted_operand(b, kernel, only([features] * rank, [labels.kernel_input]))
    return on_padded(b, instr, [image, weights], (sizes[d] for d in range(rank)))


@pads(ops.Cholesky)
def _cholesky(b: Builder, instr: Instruction, a: Padded) -> Value:
    size = least(b, *a.sizes[-2:])
    return on_padded(b, instr, [_with_identity(b, a.data, size)], (*a.sizes[:-2], size, size))


@pads(ops.TriangularSolve)
def _triangular_solve(b: Builder, instr: Instruction[ops.TriangularSolve], a: Padded, y: Padded) -> Value:
    along = len(y.sizes) - (2 if instr.op.left_side else 1)
    sizes = [*shared_sizes(b, [a, y])[:-2], *y.sizes[-2:]]
    size = sizes[along] = least(b, *a.sizes[-2:], y.sizes[along])
    return on_padded(b, instr, [_with_identity(b, a.data, size), filled(b, y.data, only(sizes, [along]), 0)], sizes)


def _with_identity(b: Builder, a: Instruction, size: Size) -> Instruction:
    """Square matrices that go on as the identity beyond a size. Their two blocks then have no effect on each other."""
    if size is None:
        return a
    dims, rank = a.array.dims, a.array.rank
    diagonal = b.compare(Direction.EQ, positions(b, dims, rank - 2), positions(b, dims, rank - 1))
    return filled(b, a, [*[None] * (rank - 2), size, size], b.convert(diagonal, a.array.type))


@pads(ops.BitcastConvert, ops.Fft)
def _batched(b: Builder, instr: Instruction, x: Padded) -> Value:
    """These work on the last dimensions, once for each position in the others, and only those may be dynamic."""
    rank = instr.array.rank
    batch = rank - len(instr.op.fft_length) if isinstance(instr.op, ops.Fft) else min(rank, len(x.sizes))
    if any(x.sizes[batch:]):
        raise unsupported(instr, "a dynamic dimension that is not a batch")
    return on_padded(b, instr, [x.data], [*x.sizes[:batch], *[None] * (rank - batch)])
