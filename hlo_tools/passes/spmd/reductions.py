"""Dots and reductions: each device works on its part of the reduced dimensions, and the results are combined."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.factor_rules import factors_of
from hlo_tools.analysis.reducers import Monoid, accumulator_type, monoid_of
from hlo_tools.ir import ops
from hlo_tools.ir.builder import scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.instruction import draft
from hlo_tools.ir.op import Op
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import PRED
from hlo_tools.passes.shorthands import parts_of, skipping_reducer
from hlo_tools.passes.spmd.resharding import adder, combine, on_first
from hlo_tools.passes.spmd.rules import compute, emit_like, local_op, reshard_operands, rule
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.passes.spmd.strategies import WITH_SUMS, ShardingStrategy, choose_strategy, split_dimensions
from hlo_tools.sharding.factors import Factors, Role
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling


@rule(ops.Dot, ops.ScaledDot, ops.RaggedDot)
def partition_contraction(
    b: ShardBuilder, instr: Instruction, operands: list[Shard], wanted: list[Tiling]
) -> list[Shard]:
    """Both sides get zeros in the padding that is summed, since zero times garbage may be NaN."""
    strategy = choose_strategy(instr, operands, wanted, WITH_SUMS)
    summed = {f for f, factor in enumerate(strategy.factors.factors) if factor.role is Role.REDUCED}
    masked = [
        b.masked(x, 0 if number < 2 else 1, [d for d, dim in enumerate(dimensions) if summed.intersection(dim)])
        for number, (x, dimensions) in enumerate(
            zip(reshard_operands(b, strategy, operands), strategy.factors.operands, strict=True)
        )
    ]
    return contract(b, instr, strategy, masked, wanted)


def contract(
    b: ShardBuilder,
    instr: Instruction,
    strategy: ShardingStrategy,
    operands: Sequence[Instruction],
    wanted: Sequence[Tiling],
    op: Op | None = None,
    along: Split | None = None,
) -> list[Shard]:
    """Apply a dot or convolution, and add up the results `along` a split. Narrow floats are rounded after that."""
    along, (tiling,) = along or strategy.along(Role.REDUCED), strategy.results
    if along.is_whole:
        return compute(b, instr, strategy, operands, op)
    partial = emit_like(b, instr, operands, strategy.results, op or local_op(instr, strategy))
    if not along.common(wanted[0].unreduced).is_whole:
        return [Shard(partial, instr.shape, Tiling(tiling.splits, tiling.manual, along))]
    wide = accumulator_type(instr.array.type)
    b.computation.update(partial, shape=partial.array.with_type(wide))
    total = combine(b, Shard(partial, instr.array.with_type(wide), tiling), along, adder(wide), wanted[0])
    return [Shard(b.convert(total.local, instr.array.type), instr.shape, total.tiling)]


@rule(ops.Reduce)
def _reduce(
    b: ShardBuilder, instr: Instruction[ops.Reduce], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard]:
    monoid, factors = monoid_of(instr.op.to_apply), factors_of(instr)
    strategy = choose_strategy(instr, operands, wanted, WITH_SUMS, factors if monoid else _in_order(factors))
    operands = reshard_operands(b, strategy, operands)
    if strategy.along(Role.REDUCED).is_whole:
        return compute(b, instr, strategy, [x.local for x in operands])
    if monoid is None:
        return _reduce_in_order(b, instr, strategy, operands)
    return [_reduce_in_any_order(b, instr, strategy, operands, monoid, wanted[0])]


def _reduce_in_any_order(
    b: ShardBuilder,
    instr: Instruction[ops.Reduce],
    strategy: ShardingStrategy,
    operands: list[Shard],
    monoid: Monoid,
    wanted: Tiling,
) -> Shard:
    x, initial = operands
    reducer, start = scalar_computation(monoid.op, monoid.type), b.convert(initial.local, monoid.type)
    is_neutral = monoid.may_repeat(initial.local)  # then every device may start from it
    neutral = start if is_neutral else b.constant(monoid.type, monoid.identity)
    masked = b.masked(b.converted(x, monoid.type), neutral, instr.op.dimensions)
    partial = b.emit(ops.Reduce(instr.op.dimensions, reducer), masked, neutral, name=instr.name)
    along, (tiling,) = strategy.along(Role.REDUCED), strategy.results
    if isinstance(monoid.op, ops.Add) and not along.common(wanted.unreduced).is_whole:
        term = partial if is_neutral else b.adopt(draft(monoid.op, on_first(b, start, along), partial))
        return Shard(b.convert(term, instr.array.type), instr.shape, Tiling(tiling.splits, tiling.manual, along))
    total = combine(b, Shard(partial, instr.array.with_type(monoid.type), tiling), along, reducer, wanted)
    local = total.local if is_neutral else b.adopt(draft(monoid.op, start, total.local))
    return Shard(b.convert(local, instr.array.type), instr.shape, total.tiling)


def _in_order(factors: Factors) -> Factors:
    """Only pieces of the most major reduced dimension can be joined in the order of their elements."""
    sizes = {f: factor.size for f, factor in enumerate(factors.factors) if factor.role is Role.REDUCED}
    major = next((f for f, size in sizes.items() if size > 1), None) if all(sizes.values()) else None
    return factors.kept_whole([f for f in sizes if f != major])


def _reduce_in_order(
    b: ShardBuilder, instr: Instruction[ops.Reduce], strategy: ShardingStrategy, operands: list[Shard]
) -> list[Shard]:
    """For reducers such as argmax's: gather the partial results, and reduce those.

    The initial values may count only once, so they join in at the end. Until then, a flag tells real elements from
    the start of a shard's reduction and from its padding.
    """
    inputs, initial = operands[: len(strategy.results)], [x.local for x in operands[len(strategy.results) :]]
    x, reduced = inputs[0], instr.op.dimensions
    flags = Shard(b.full(x.local.array.with_type(PRED), True), x.array.with_type(PRED), x.tiling)
    no = b.constant(PRED, False)
    op = ops.Reduce(reduced, skipping_reducer(b, instr.op.to_apply))
    *partial, _ = parts_of(b, b.emit(op, *(y.local for y in inputs), b.masked(flags, no, reduced), *initial, no))
    (d,) = split_dimensions(x.tiling, reduced)
    groups, real = x.tiling.groups(x.tiling.splits[d]), ceil_div(x.dims[d], x.local.array.dims[d])
    gathered = [b.slice(b.all_gather(b.reshape(y, (1, *y.array.dims)), 0, groups), 0, 0, real) for y in partial]
    return compute(b, instr, strategy, [*gathered, *initial], instr.op.replace(dimensions=(0,)))
