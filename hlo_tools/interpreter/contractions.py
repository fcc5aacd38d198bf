"""The dots and convolution. Each becomes a batch of matrix products, summed wider than its type and rounded once.

In a block-scaled operand, `scale_idx` and `zero_idx` name the operands with a scale and a zero point for each block,
and an element x stands for `(x - zero) * scale`. Without `block_sizes`, the scales' shape cuts the operand into equal
blocks; spare scales are not read. A block is made of runs of `step` adjacent elements that start `stride` apart, and 0
for both means one run. Scaling is done in f32 or wider, or wraps in the result's type if all types are integers.

With `sparsity=1xN`, one element is stored for each group of N that lie `stride` apart along `dimension`. The operand
`idx` has each element's place in its group, and one whose index is out of range is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter import windows
from hlo_tools.interpreter.numbers import convert, element_type, make_complex, widen, widest
from hlo_tools.interpreter.rules import PreparedRule, Run, executes, prepares
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.compression import Blocks, Compression, Sparsity, equal_blocks
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import PRED, Array, ElementType

_PATCH_ELEMENTS = 1 << 22  # how much of a convolution's unfolded input exists at a time
_Dot = ops.Dot | ops.DotGeneral | ops.RaggedDot | ops.ScaledDot


def _widened_operands(type: ElementType, lhs: Array, rhs: Array) -> tuple[Array, Array]:
    """The operands in the type in which their products are summed. Integer sums wrap, so any wider type will do."""
    if type.is_inexact or element_type(lhs).is_inexact or element_type(rhs).is_inexact:
        return widest(lhs), widest(rhs)
    lhs, rhs = (widen(convert(x, PRED) if type is PRED else x).astype(np.int64) for x in (lhs, rhs))
    largest = [max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in (lhs, rhs)]
    if math.prod(largest) * min(lhs.size, rhs.size) < 2**53:  # f64 is exact, and has BLAS
        return widest(lhs), widest(rhs)
    return lhs, rhs


def _rounded(sums: Array, type: ElementType, lhs: Array, rhs: Array) -> Array:
    wraps = type.is_integer and not element_type(lhs).is_inexact and not element_type(rhs).is_inexact
    return convert(sums.astype(np.int64) if wraps else sums, type)


def _grouped(x: Array, *groups: Sequence[int]) -> Array:
    """One dimension for each group of dimensions."""
    order = [d for group in groups for d in group]
    return x.transpose(order).reshape([math.prod(x.shape[d] for d in group) for group in groups])


def _matmul(left: Array, right: Array) -> Array:
    """BLAS multiplies a complex product by 1 + 0i, which would turn an infinite part into NaN."""
    if np.iscomplexobj(left) or np.iscomplexobj(right):
        a, b, c, d = left.real, left.imag, right.real, right.imag
        return make_complex(_matmul(a, c) - _matmul(b, d), _matmul(a, d) + _matmul(b, c))
    return np.asarray(np.ascontiguousarray(left) @ np.ascontiguousarray(right))


def _contract(op: _Dot, lhs: Array, rhs: Array) -> Array:
    lhs_free = [d for d in range(lhs.ndim) if d not in op.lhs_batch_dims + op.lhs_contracting_dims]
    rhs_free = [d for d in range(rhs.ndim) if d not in op.rhs_batch_dims + op.rhs_contracting_dims]
    left = _grouped(lhs, op.lhs_batch_dims, lhs_free, op.lhs_contracting_dims)
    right = _grouped(rhs, op.rhs_batch_dims, op.rhs_contracting_dims, rhs_free)
    dims = [lhs.shape[d] for d in (*op.lhs_batch_dims, *lhs_free)] + [rhs.shape[d] for d in rhs_free]
    return _matmul(left, right).reshape(dims)


@executes(ops.Dot)
def dot(instr: Instruction[ops.Dot], run: Run, lhs: Array, rhs: Array) -> Array:
    type = instr.array.type
    return _rounded(_contract(instr.op, *_widened_operands(type, lhs, rhs)), type, lhs, rhs)


@executes(ops.ScaledDot)
def scaled_dot(
    instr: Instruction[ops.ScaledDot], run: Run, lhs: Array, rhs: Array, lhs_scale: Array, rhs_scale: Array
) -> Array:
    _check_full(instr, lhs, rhs, lhs_scale, rhs_scale)
    return convert(_contract(instr.op, _scaled(lhs, lhs_scale), _scaled(rhs, rhs_scale)), instr.array.type)


def _check_full(instr: Instruction, *operands: Array) -> None:
    if any(x.shape != declared.array.dims for x, declared in zip(operands, instr.operands, strict=True)):
        raise UnsupportedError("its blocks or groups are not defined for dynamic operands")


def _scaled(x: Array, scales: Array) -> Array:
    return np.asarray(widest(x) * _for_each_element(widest(scales), x.shape, equal_blocks(x.shape, scales.shape)))


def _for_each_element(values: Array, dims: Sequence[int], blocks: Sequence[Blocks]) -> Array:
    """From one value for each block."""
    for d, each in enumerate(blocks):
        superblock, within = np.divmod(np.arange(dims[d]), each.superblock)
        values = values.take(superblock * each.interleaved + within // each.step % each.interleaved, axis=d)
    return values


@prepares(ops.DotGeneral, ops.CompressedDot)
def prepare_compressed_dot(instr: Instruction[ops.DotGeneral]) -> PreparedRule:
    type, forms = instr.array.type, instr.op.compressions([x.array for x in instr.operands])
    wraps = type.is_integer and not any(x.array.type.is_inexact for x in instr.operands)

    def multiply(run: Run, *operands: Array) -> Array:
        _check_full(instr, *operands)
        wide = [widen(x).astype(np.int64) if wraps else widest(x) for x in operands]
        lhs, rhs = (_decompressed(x, form, wide) for x, form in zip(wide, forms, strict=False))
        return convert(_contract(instr.op, lhs, rhs), type)

    return multiply


def _decompressed(x: Array, form: Compression, operands: Sequence[Array]) -> Array:
    if scaling := form.scaling:
        if scaling.zero_points is not None:
            x = x - _for_each_element(operands[scaling.zero_points], x.shape, scaling.blocks)
        x = np.asarray(x * _for_each_element(operands[scaling.scales], x.shape, scaling.blocks))
    return _densified(x, operands[form.sparsity.indices], form.sparsity) if form.sparsity else x


def _densified(x: Array, indices: Array, sparsity: Sparsity) -> Array:
    """An element whose index is outside its group is dropped."""
    _, d, size, stride = sparsity
    region, within = np.divmod(np.arange(x.shape[d] * size), size * stride)
    place, group = within // stride, region * stride + within % stride
    return np.where(indices.take(group, d) == _aligned(place, [d], x.ndim), x.take(group, d), 0)


@executes(ops.RaggedDot)
def ragged_dot(instr: Instruction[ops.RaggedDot], run: Run, lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    """One dot for each group. What belongs to no group gives zeros."""
    _check_full(instr, lhs, rhs, group_sizes)
    op, type, (ragged,) = instr.op, instr.array.type, instr.op.lhs_ragged_dims
    left, right = _widened_operands(type, lhs, rhs)
    if ragged in op.lhs_batch_dims:  # each batch element is a product of its own, whatever its group
        return _rounded(_contract(op, left, right), type, lhs, rhs)
    batch, contracting = op.lhs_batch_dims, op.lhs_contracting_dims
    sums = np.zeros(instr.array.dims, np.result_type(left, right))
    if ragged in contracting:
        members = _members(group_sizes, lhs.shape, ragged, batch + contracting)
        for group, member in enumerate(members):
            # Both sides are masked, since 0 times an infinity of another group would be NaN.
            left_mask = _aligned(member, batch + contracting, lhs.ndim)
            right_mask = _aligned(member, op.rhs_batch_dims + op.rhs_contracting_dims, rhs.ndim)
            sums[group] = _contract(op, np.where(left_mask, left, 0), np.where(right_mask, right, 0))
    else:
        order = batch + tuple(d for d in range(lhs.ndim) if d not in batch + contracting)
        for group, member in enumerate(_members(group_sizes, lhs.shape, ragged, order)):
            others = tuple(range(member.ndim - 1))
            rows = np.flatnonzero(member.any(axis=others))
            index: tuple[Any, ...] = (*[slice(None)] * len(others), rows)
            product = _contract(op, left.take(rows, ragged), right.take([group], op.rhs_group_dims[0]))
            mask = _aligned(member[index], range(member.ndim), sums.ndim)
            sums[index] = np.where(mask, product.reshape(sums[index].shape), sums[index])
    return _rounded(sums, type, lhs, rhs)


def _members(group_sizes: Array, dims: Sequence[int], ragged: int, order: Sequence[int]) -> Array:
    """For each group, a mask over the dimensions of `order` up to the ragged one, which comes last."""
    sizes = np.clip(widest(group_sizes), 0, dims[ragged])
    ends, positions = np.cumsum(sizes, axis=-1)[..., None], np.arange(dims[ragged])
    masks = (ends - sizes[..., None] <= positions) & (positions < ends)
    outer = [dims[d] for d in order[: order.index(ragged)]]
    return np.moveaxis(np.broadcast_to(masks, (*outer, *masks.shape[-2:])), -2, 0)


def _aligned(mask: Array, dimensions: Sequence[int], rank: int) -> Array:
    """The mask, with its dimension i as dimension `dimensions[i]` of `rank`, ready to broadcast."""
    return np.moveaxis(mask.reshape(mask.shape + (1,) * (rank - mask.ndim)), range(mask.ndim), dimensions[: mask.ndim])


@prepares(ops.Convolution)
def prepare_convolution(instr: Instruction[ops.Convolution]) -> PreparedRule:
    if instr.op.is_compressed:
        raise UnsupportedError("a sparse or block-scaled operand is stored in a form that belongs to its device")
    op, type, labels = instr.op, instr.array.type, instr.op.dim_labels
    cut = labels.input_batch if op.batch_group_count > 1 else labels.input_feature
    bounds = instr.operands[0].array.dims[cut], instr.operands[1].array.dims[labels.kernel_output]

    def convolve(run: Run, x: Array, kernel: Array) -> Array:
        is_grouped = op.feature_group_count * op.batch_group_count > 1
        if is_grouped and (x.shape[cut], kernel.shape[labels.kernel_output]) != bounds:
            raise UnsupportedError("its groups lie along a dynamic dimension")
        return _rounded(_convolve(op, *_widened_operands(type, x, kernel)), type, x, kernel)

    return convolve


def _convolve(op: ops.Convolution, x: Array, kernel: Array) -> Array:
    labels, groups = op.dim_labels, op.feature_group_count * op.batch_group_count
    if (sizes := [kernel.shape[d] for d in labels.kernel_spatial]) != (window := [w.size for w in op.window]):
        raise UnsupportedError(f"the kernel's dynamic sizes are {sizes}, but the window's are {window}")
    x = x.transpose(labels.input_batch, *labels.input_spatial, labels.input_feature)
    x = windows.under_window(x, np.zeros((), x.dtype), [WindowDim(1), *op.window, WindowDim(1)])
    # Both kinds of grouping cut the input into parts that each meet their own share of the output features.
    if op.batch_group_count > 1:
        x = x.reshape(groups, len(x) // groups, *x.shape[1:])
    else:
        x = np.moveaxis(x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups), -2, 0)
    kernel = np.flip(kernel, tuple(d for d, w in zip(labels.kernel_spatial, op.window, strict=True) if w.reversal))
    kernel = _grouped(kernel, (*labels.kernel_spatial, labels.kernel_input), [labels.kernel_output])
    weights = kernel.reshape(len(kernel), groups, kernel.shape[1] // groups).swapaxes(0, 1)
    sums = np.moveaxis(_correlate(x, np.ascontiguousarray(weights), op.window), 0, -2)
    result = sums.reshape(*sums.shape[:-2], kernel.shape[1])
    return result.transpose(np.argsort([labels.output_batch, *labels.output_spatial, labels.output_feature]))


def _correlate(x: Array, weights: Array, window: Sequence[WindowDim]) -> Array:
    """Unfold the window's patches into rows, a block at a time, and multiply.

    x is [group, batch, spatial..., feature], weights [group, patch, output], the sums [group, batch, place..., output].
    """
    groups, k, outputs = weights.shape
    dims = (x.shape[1], *windows.places(x.shape[2:-1], window))
    sums = np.zeros((groups, *dims, outputs), np.result_type(x, weights))
    if not sums.size or not k:
        return sums
    patches = sliding_window_view(x, [w.span for w in window], range(2, x.ndim - 1))  # type: ignore[call-overload]
    steps = [1, 1, *(w.stride for w in window), *(w.rhs_dilate for w in window), 1]
    patches = np.moveaxis(patches, x.ndim - 1, -1)[tuple(slice(None, None, step) for step in steps)]
    outer = next((d for d in range(len(dims)) if groups * k * math.prod(dims[d:]) <= _PATCH_ELEMENTS), len(dims))
    for index in np.ndindex(dims[:outer]):
        block = (slice(None), *index)
        sums[block] = _matmul(patches[block].reshape(groups, -1, k), weights).reshape(sums[block].shape)
    return sums
