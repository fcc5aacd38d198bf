"""Ragged and scaled dots in terms of the plain one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.analysis.dimensions import others
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import C128, F8E8M0FNU, F32, F64, S64, ElementType
from hlo_tools.passes.rewriting import rule_pass
from hlo_tools.passes.shorthands import clamped_index, counted_loop, put, take, within

RAGGED_RULES = rule_pass(
    "ragged_dot_rewriter",
    "Rewrite each `ragged-dot` as a loop of masked dots, one for each group.",
    forced=True,
    required=True,
)
SCALED_RULES = rule_pass(
    "scaled-dot-rewriter", "Rewrite each `scaled-dot` as multiplications and a dot.", forced=True, required=True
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
    types = [x.array.type for x in (instr, *instr.operands)]
    type = C128 if any(t.is_complex for t in types) else F32 if all(t.is_float and t is not F64 for t in types) else F64
    operands = _scaled(b, lhs, lhs_scale, type), _scaled(b, rhs, rhs_scale, type)
    return b.convert(b.emit(_plain_dot(instr.op), *operands), instr.array.type)


def _scaled(b: Builder, x: Instruction, scale: Instruction, type: ElementType) -> Instruction:
    dims, scale = x.array.dims, b.convert(scale, type)
    if scale.array.rank:
        blocks = [n for size, count in zip(dims, scale.array.dims, strict=True) for n in (count, size // max(count, 1))]
        scale = b.reshape(b.broadcast(scale, blocks, range(0, len(blocks), 2)), dims)
    return b.convert(x, type) * scale


def _plain_dot(op: ops.RaggedDot | ops.ScaledDot) -> ops.Dot:
    return ops.Dot(
        lhs_batch_dims=op.lhs_batch_dims,
        lhs_contracting_dims=op.lhs_contracting_dims,
        rhs_batch_dims=op.rhs_batch_dims,
        rhs_contracting_dims=op.rhs_contracting_dims,
        operand_precision=op.operand_precision,
    )
