"""Gather and scatter in one plain form, with transposes and reshapes around them.

The indices are a matrix with one index vector in each row, and they index the leading dimensions of the operand in
order. The windows are an array with one window for each row, and a window has the rank of the operand.
"""

from __future__ import annotations

from hlo_tools.analysis.dimensions import inverse, others
from hlo_tools.analysis.lookups import Indexing, indexing_of, scatter_operands
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import S64
from hlo_tools.passes.rewriting import rule_pass
from hlo_tools.passes.shorthands import parts_of

GATHER_RULES = rule_pass(
    "gather_simplifier",
    "Give each `gather` a matrix of indices into its leading dimensions, and no collapsed or batching dimension.",
)
SCATTER_RULES = rule_pass(
    "scatter_simplifier",
    "Give each `scatter` a matrix of indices into its leading dimensions, and no inserted or batching dimension.",
)


def _is_plain(indexing: Indexing) -> bool:
    return (
        (indexing.indices.rank, indexing.vector_dim) == (2, 1)
        and indexing.index_map == tuple(range(len(indexing.index_map)))
        and indexing.window_dims == tuple(range(1, indexing.operand.rank + 1))
    )


def _indexed_first(indexing: Indexing) -> list[int]:
    """The dimensions of the operand, in the order of the plain form."""
    indexed = indexing.operand_batching + indexing.index_map
    return [*indexed, *others(indexing.operand.rank, *indexed)]


def _matrix(b: Builder, x: Instruction, indexing: Indexing) -> Instruction:
    """The indices in the plain form. A batching dimension becomes one more column, which counts along it."""
    if any(x.array.dims[d] - 1 > x.array.type.limits[1] for d in indexing.indices_batching):
        x = b.convert(x, S64)
    counters = [b.iota(x.array.with_dims(indexing.batch), d) for d in indexing.batch_places().values()]
    vectors = b.reshape(b.transpose(x, indexing.vectors_last()), (indexing.total, len(indexing.index_map)))
    return b.concatenate([*(b.reshape(counter, (indexing.total, 1)) for counter in counters), vectors], 1)


@GATHER_RULES.rule(ops.Gather, static_only=True)
def plain_gather(instr: Instruction[ops.Gather], b: Builder) -> Instruction | None:
    """A gather -> one by a matrix of indices into the leading dimensions, between transposes and reshapes"""
    op, (x, indices), indexing = instr.op, instr.operands, indexing_of(instr)
    if _is_plain(indexing) or 0 in op.slice_sizes:
        return None
    order, matrix = _indexed_first(indexing), _matrix(b, indices, indexing)
    plain = ops.Gather(
        offset_dims=tuple(range(1, len(order) + 1)),
        collapsed_slice_dims=(),
        start_index_map=tuple(range(matrix.array.dims[1])),
        index_vector_dim=1,
        slice_sizes=tuple(op.slice_sizes[d] for d in order),
        indices_are_sorted=op.indices_are_sorted and not op.operand_batching_dims,
    )
    windows = _like(instr, plain, b.transpose(x, order), matrix)
    windows = b.transpose(windows, [0, *(d + 1 for d in inverse(order))])
    result_order = indexing.windows_last()
    return b.transpose(b.reshape(windows, instr.array.permuted(result_order).dims), inverse(result_order))


@SCATTER_RULES.rule(ops.Scatter, static_only=True)
def plain_scatter(instr: Instruction[ops.Scatter], b: Builder) -> Instruction | None:
    """A scatter -> one by a matrix of indices. Its rows keep their order, and so do updates to one place."""
    op, (inputs, indices, updates), indexing = instr.op, scatter_operands(instr.operands), indexing_of(instr)
    if _is_plain(indexing) or not inputs[0].array.size:
        return None
    order, matrix = _indexed_first(indexing), _matrix(b, indices, indexing)
    windows = [b.reshape(b.transpose(x, indexing.windows_last()), (indexing.total, *indexing.sizes)) for x in updates]
    plain = ops.Scatter(
        update_window_dims=tuple(range(1, len(order) + 1)),
        inserted_window_dims=(),
        scatter_dims_to_operand_dims=tuple(range(matrix.array.dims[1])),
        index_vector_dim=1,
        indices_are_sorted=op.indices_are_sorted and not op.input_batching_dims,
        unique_indices=op.unique_indices,
        to_apply=op.to_apply,
    )
    windows = [b.transpose(x, [0, *(d + 1 for d in order)]) for x in windows]
    result = _like(instr, plain, *(b.transpose(x, order) for x in inputs), matrix, *windows)
    if order == sorted(order):
        return result
    return b.one_or_tuple([b.transpose(x, inverse(order)) for x in parts_of(b, result)])


def _like(instr: Instruction, op: ops.Gather | ops.Scatter, *operands: Instruction) -> Instruction:
    new = instr.copy(operands, op)
    new.shape, new.sharding = op.infer(*(x.array for x in operands)), None
    return new
