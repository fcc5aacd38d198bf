"""Ragged, scaled and sparse dots in terms of the plain one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.analysis.dimensions import others
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.compression import Blocks, Compression, Sparsity, equal_blocks
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import C128, F8E8M0FNU, F32, F64, S32, S64, ElementType
from hlo_tools.passes.rewriting import rule_pass
from hlo_tools.passes.shorthands import clamped_index, counted_loop, put, take, within

RAGGED_RULES = rule_pass(
    "ragged_dot_rewriter",
    "Rewrite each `ragged-dot` as a loop of masked dots, one for each group.",
    forced=True,
    required=True,
)
SCALED_RULES = rule_pass(
    "scaled-dot-rewriter",
    "Rewrite each `scaled-dot`, and each dot of block-scaled or sparse operands, as elementwise ops and a plain dot.",
    forced=True,
    required=True,
)


@RAGGED_RULES.rule(ops.RaggedDot, static_only=True)
def expand_ragged_dot(instr: Instruction[ops.RaggedDot], b: Builder) -> Instruction | None:
    """Masks select and never multiply, so a NaN in one group cannot reach another."""
    op, (lhs, rhs, sizes) = instr.op, instr.operands
    (ragged,) = op.lhs_ragged_dims
    if ragged in op.lhs_batch_dims:  # the groups do not change which products are summed
        return b.emit(_plain_dot(op), lhs, rhs, shape=instr.shape)
    add_group = _Group.sum_terms if ragged in op.lhs_contracting_dims else _Group.select_rows

    def step(b: Builder, n: Instruction, changing: list[Instruction], fixed: list[Instruction]) -> list[Instruction]:
        (result, start), (lhs, rhs, sizes) = changing, fixed
        size = clamped_index(b, take(b, sizes, sizes.array.rank - 1, n), lhs.array.dims[ragged])
        end = b.emit(ops.Add(), start, size)
        return [add_group(_Group(op, n, start, end), b, result, lhs, rhs), end]

    starts = b.zeros(ArrayShape(S64, sizes.array.dims[:-1]))
    return counted_loop(b, "ragged_dot", sizes.array.dims[-1], [b.zeros(instr.array), starts], instr.operands, step)[0]


class _Group(NamedTuple):
    """One trip's group. It takes the indices from `start` up to `end` of the ragged dimension."""

    op: ops.RaggedDot
    number: Instruction
    start: Instruction
    end: Instruction

    def select_rows(self, b: Builder, result: Instruction, lhs: Instruction, rhs: Instruction) -> Instruction:
        """A free dimension is ragged: the group's rows of the result come from the group's slice of `rhs`."""
        op = self.op
        (dropped,), used = op.rhs_group_dims, op.lhs_batch_dims + op.lhs_contracting_dims
        dot = _plain_dot(op).replace(
            rhs_batch_dims=tuple(d - (d > dropped) for d in op.rhs_batch_dims),
            rhs_contracting_dims=tuple(d - (d > dropped) for d in op.rhs_contracting_dims),
        )
        product = b.emit(dot, lhs, take(b, rhs, dropped, self.number), shape=result.shape)
        position = len(op.lhs_batch_dims) + len(others(op.lhs_ragged_dims[0], *used))
        return b.emit(ops.Select(), self._mask(b, result, range(position + 1)), product, result)

    def sum_terms(self, b: Builder, result: Instruction, lhs: Instruction, rhs: Instruction) -> Instruction:
        """A contracting dimension is ragged: the group's slice of the result sums the group's terms."""
        op = self.op
        count = op.lhs_contracting_dims.index(op.lhs_ragged_dims[0]) + 1
        left = self._mask(b, lhs, op.lhs_batch_dims + op.lhs_contracting_dims[:count])
        right = self._mask(b, rhs, op.rhs_batch_dims + op.rhs_contracting_dims[:count])
        lhs, rhs = (b.convert(x, F32) if x.array.type is F8E8M0FNU else x for x in (lhs, rhs))  # it has no 0
        masked = select(left, lhs, 0), select(right, rhs, 0)
        sums = b.emit(_plain_dot(op), *masked, shape=result.array.with_dims(result.array.dims[1:]))
        return put(b, result, 0, self.number, sums)

    def _mask(self, b: Builder, x: Instruction, dimensions: Sequence[int]) -> Instruction:
        """Where the index in the last of `dimensions` is in the group, whose limits may vary along the others."""
        start, end = (b.broadcast(y, x.array.dims, dimensions[: y.array.rank]) for y in (self.start, self.end))
        return within(b, b.iota(x.array.with_type(S64), dimensions[-1]), start, end)


@SCALED_RULES.rule(ops.ScaledDot, static_only=True)
def expand_scaled_dot(instr: Instruction[ops.ScaledDot], b: Builder) -> Instruction | None:
    """scaled-dot(x, y, s, t) -> dot(x * s, y * t), in f32 or wider"""
    lhs, rhs, lhs_scale, rhs_scale = instr.operands
    type = _scaling_type([x.array.type for x in instr.operands], instr.array.type)
    operands = _scaled(b, lhs, lhs_scale, type), _scaled(b, rhs, rhs_scale, type)
    return b.convert(b.emit(_plain_dot(instr.op), *operands), instr.array.type)


def _scaling_type(operands: Sequence[ElementType], result: ElementType) -> ElementType:
    """A float type that holds the operands' values."""
    if any(type.is_complex for type in (*operands, result)):
        return C128
    fits = all(type.bits <= (32 if type.is_float else 16) for type in operands)
    return F32 if fits and result.is_float and result is not F64 else F64


def _scaled(b: Builder, x: Instruction, scale: Instruction, type: ElementType) -> Instruction:
    blocks = equal_blocks(x.array.dims, scale.array.dims)
    scale = _for_each_element(b, b.convert(scale, type), x.array.dims, blocks)
    return b.convert(x, type) * scale


def _for_each_element(b: Builder, values: Instruction, dims: Sequence[int], blocks: Sequence[Blocks]) -> Instruction:
    """From one value for each block. Broadcasts and reshapes do it, which fuse into index arithmetic."""
    for d, each in enumerate(blocks):
        before, after, count = values.array.dims[:d], values.array.dims[d + 1 :], -(-dims[d] // each.superblock)
        values = b.slice(values, d, 0, count * each.interleaved)
        if each.superblock > each.interleaved:
            spread = (*before, count, each.runs, each.interleaved, each.step, *after)
            values = b.reshape(values, (*before, count, each.interleaved, *after))
            values = b.broadcast(values, spread, others(len(spread), d + 1, d + 3))
            values = b.slice(b.reshape(values, (*before, count * each.superblock, *after)), d, 0, dims[d])
    return values


@SCALED_RULES.rule(ops.DotGeneral, ops.CompressedDot, static_only=True)
def expand_compressed_dot(instr: Instruction[ops.DotGeneral], b: Builder) -> Instruction | None:
    """dot-general(x, y, ...) -> dot(the arrays that x and y stand for)"""
    try:
        forms = instr.op.compressions([x.array for x in instr.operands])
    except UnsupportedError:
        return None  # the platform that is to run it says why it cannot
    type = _decompressed_type(instr, forms)
    lhs, rhs = (
        _decompressed(b, b.convert(x, type or x.array.type), form, instr.operands)
        for x, form in zip(instr.operands, forms, strict=False)
    )
    product = b.emit(_plain_dot(instr.op), lhs, rhs, shape=instr.array.with_type(type or instr.array.type))
    return b.convert(product, instr.array.type)


def _decompressed_type(instr: Instruction, forms: Sequence[Compression]) -> ElementType | None:
    """None if the operands can keep their types. Integer products wrap, so the result's type is wide enough."""
    indices = {form.sparsity.indices for form in forms if form.sparsity}
    types, result = [x.array.type for n, x in enumerate(instr.operands) if n not in indices], instr.array.type
    if not any(form.scaling for form in forms) and F8E8M0FNU not in types:  # which has no 0
        return None
    return result if result.is_integer and not any(x.is_inexact for x in types) else _scaling_type(types, result)


def _decompressed(b: Builder, x: Instruction, form: Compression, operands: Sequence[Instruction]) -> Instruction:
    if scaling := form.scaling:
        for number, op in (scaling.zero_points, ops.Subtract()), (scaling.scales, ops.Multiply()):
            if number is not None:
                values = b.convert(operands[number], x.array.type)
                x = b.emit(op, x, _for_each_element(b, values, x.array.dims, scaling.blocks))
    return _densified(b, x, operands[form.sparsity.indices], form.sparsity) if form.sparsity else x


def _densified(b: Builder, x: Instruction, indices: Instruction, sparsity: Sparsity) -> Instruction:
    """Each element is copied to every place of its group, and kept in the one that its index names."""
    _, d, size, stride = sparsity
    before, count, after = x.array.dims[:d], x.array.dims[d] // stride, x.array.dims[d + 1 :]
    spread = (*before, count, size, stride, *after)
    x, indices = (
        b.broadcast(b.reshape(y, (*before, count, stride, *after)), spread, others(len(spread), d + 1))
        for y in (x, b.convert(indices, S32 if indices.array.type.bits <= 32 else S64))
    )
    kept = b.adopt(select(equal(indices, b.iota(indices.array, d + 1)), x, b.zeros(x.array)))
    return b.reshape(kept, (*before, count * size * stride, *after))


def _plain_dot(op: ops.DotGeneral | ops.RaggedDot | ops.ScaledDot) -> ops.Dot:
    return ops.Dot(
        lhs_batch_dims=op.lhs_batch_dims,
        lhs_contracting_dims=op.lhs_contracting_dims,
        rhs_batch_dims=op.rhs_batch_dims,
        rhs_contracting_dims=op.rhs_contracting_dims,
        operand_precision=op.operand_precision[:2],
    )
