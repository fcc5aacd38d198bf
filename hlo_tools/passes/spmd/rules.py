"""The table of partitioning rules, and the general rule, which needs only an instruction's factors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import SliceDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op, OpTable, Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sharded_shapes import shard_shape
from hlo_tools.passes.spmd.resharding import reshard
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder, local_shape
from hlo_tools.passes.spmd.strategies import ShardingStrategy, choose_strategy
from hlo_tools.sharding.tiling import Tiling

# Takes the global instruction, its operands, and the tiling that is wanted of each result. Gives the results in any
# tiling, or None to leave the instruction to `by_factors`.
Rule = Callable[[ShardBuilder, Instruction[Any], list[Shard], list[Tiling]], list[Shard] | None]

RULES = OpTable[Rule]()
rule = RULES.handles


def by_factors(b: ShardBuilder, instr: Instruction, operands: list[Shard], wanted: list[Tiling]) -> list[Shard]:
    """Split the parallel factors, gather the operands along the others, and apply the op to the shards."""
    strategy = choose_strategy(instr, operands, wanted)
    return compute(b, instr, strategy, [x.local for x in reshard_operands(b, strategy, operands)])


def has_elements(instr: Instruction) -> bool:
    """Whether the first operand and the results all have at least one element."""
    return all(x.size for x in (*instr.shape.arrays(), instr.operands[0].array))


def reshard_operands(b: ShardBuilder, strategy: ShardingStrategy, operands: Sequence[Shard]) -> list[Shard]:
    """The operands, in the tilings that the strategy needs."""
    if strategy.repeats_work and b.origin:
        b.context.fallbacks.append(b.origin)
    return [reshard(b, x, tiling) for x, tiling in zip(operands, strategy.operands, strict=True)]


def compute(
    b: ShardBuilder,
    instr: Instruction,
    strategy: ShardingStrategy,
    operands: Sequence[Instruction],
    op: Op | None = None,
) -> list[Shard]:
    local = emit_like(b, instr, operands, strategy.results, op or local_op(instr, strategy))
    return b.shards(local, instr.shape, strategy.results)


def emit_like(
    b: ShardBuilder, instr: Instruction, operands: Sequence[Instruction], results: Sequence[Tiling], op: Op
) -> Instruction:
    """A copy of `instr` that works on shards."""
    if op.traits & Trait.OBSERVES_LAYOUT:
        operands = [_laid_out(b, x, like) for x, like in zip(operands, instr.operands, strict=True)]
    local = instr.copy(operands, op)
    local.shape, local.sharding = local_shape(instr.shape, results), None
    b.copies.append(local)
    return b.computation.add(local)


def _laid_out(b: ShardBuilder, x: Instruction, like: Instruction) -> Instruction:
    if not isinstance(x.shape, ArrayShape) or x.shape.layout == like.array.layout:
        return x
    return b.emit(ops.Copy(), x, shape=ArrayShape(x.shape.type, x.shape.dims, like.array.layout, x.shape.dynamic))


def local_op(instr: Instruction, strategy: ShardingStrategy) -> Op:
    """The op, with the sizes among its attributes fitted to the split parallel factors."""
    op: Op = instr.op
    if all(split.is_whole for split in strategy.splits):
        return op
    match op:
        case ops.Slice():
            whole, sizes = instr.operands[0].array.dims, strategy.operands[0].shard_dims(instr.operands[0].array.dims)
            cuts = zip(op.slice, whole, sizes, strict=True)
            return ops.Slice(tuple(cut if size == full else SliceDim(0, size) for cut, full, size in cuts))
        case ops.DynamicSlice():
            return ops.DynamicSlice(strategy.results[0].shard_dims(instr.array.dims))
        case ops.Gather():
            sizes = strategy.operands[0].shard_dims(instr.operands[0].array.dims)
            return op.replace(slice_sizes=tuple(map(min, op.slice_sizes, sizes)))
        case ops.Convolution() if op.feature_group_count > 1:  # the groups are the first factor
            return op.replace(feature_group_count=op.feature_group_count // strategy.splits[0].count)
        case ops.Convolution() if op.batch_group_count > 1:
            return op.replace(batch_group_count=op.batch_group_count // strategy.splits[0].count)
        case ops.CustomCall() if op.operand_layout_constraints:
            shapes = zip(op.operand_layout_constraints, strategy.operands, strict=True)
            return op.replace(operand_layout_constraints=tuple(local_shape(x, [tiling]) for x, tiling in shapes))
    return op


@rule(ops.Iota)
def _iota(b: ShardBuilder, instr: Instruction[ops.Iota], operands: list[Shard], wanted: list[Tiling]) -> list[Shard]:
    def make(tiling: Tiling) -> Instruction:
        shape, d = shard_shape(tiling, instr.array), instr.op.iota_dimension
        if tiling.splits[d].is_whole:
            return b.iota(shape, d)
        return b.broadcast(b.convert(b.indices([shape.dims[d]], 0, tiling.splits[d]), shape.type), shape.dims, [d])

    return [_recomputable(instr, wanted[0], make)]


@rule(ops.Broadcast)
def _broadcast(
    b: ShardBuilder, instr: Instruction[ops.Broadcast], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard]:
    """It is recomputed in each tiling that a user needs, so that only the small operand is communicated."""

    def make(tiling: Tiling) -> Instruction:
        x = reshard(b, operands[0], tiling.with_splits(tiling.splits[d] for d in instr.op.dimensions))
        return emit_like(b, instr, [x.local], [tiling], instr.op)

    shard = _recomputable(instr, wanted[0], make)
    if instr.array.size == operands[0].array.size:  # nothing to gain, and a long chain would overflow Python's stack
        shard.recompute = None
    return [shard]


def _recomputable(instr: Instruction, wanted: Tiling, make: Callable[[Tiling], Instruction]) -> Shard:
    tiling = Tiling(wanted.splits, wanted.manual)
    return Shard(make(tiling), instr.shape, tiling, recompute=make)
