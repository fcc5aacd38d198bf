"""The rule for top-k along a split dimension: the global top k are among the top k of each shard."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import S32
from hlo_tools.passes.expand.top_k import last_in_order, top_k_of
from hlo_tools.passes.shorthands import parts_of
from hlo_tools.passes.spmd.resharding import reshard
from hlo_tools.passes.spmd.rules import has_elements, rule
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.sharding.tiling import Tiling


@rule(ops.TopK, ops.CustomCall)
def _top_k(b: ShardBuilder, instr: Instruction, operands: list[Shard], wanted: list[Tiling]) -> list[Shard] | None:
    """Candidates are gathered in the order of their shards, so ties go to the lower index, and never to padding."""
    op = top_k_of(instr)
    if op is None or op.infer(operands[0].array) != instr.shape.without_layout():
        return None
    (x,) = operands
    d, split = len(x.dims) - 1, x.tiling.splits[-1]
    if split.is_whole or op.k * split.count >= x.dims[d] or not has_elements(instr):
        return None
    x = reshard(b, x, Tiling(x.tiling.splits, x.tiling.manual))
    values, indices = parts_of(b, b.emit(op, b.masked(x, last_in_order(b, x.array.type, op.largest), [d])))
    indices = b.adopt(indices + b.convert(b.offset(split, x.local.array.dims[d]), S32))
    values, indices = (b.all_gather(y, d, x.tiling.groups(split)) for y in (values, indices))
    values, chosen = parts_of(b, b.emit(op, values))
    along_last = ops.Gather(
        offset_dims=(),
        collapsed_slice_dims=(d,),
        start_index_map=(d,),
        operand_batching_dims=tuple(range(d)),
        start_indices_batching_dims=tuple(range(d)),
        index_vector_dim=d + 1,
        slice_sizes=(1,) * (d + 1),
    )
    results, tiling = (values, b.emit(along_last, indices, chosen)), x.tiling.with_split(d, split.major(1))
    return [Shard(local, shape, tiling) for local, shape in zip(results, instr.shape.arrays(), strict=True)]
