"""Rules for slices whose start is known only at run time: each device handles the part that falls in its shard."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.factor_rules import FactorsBuilder
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import clamp
from hlo_tools.ir.attributes import SliceDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.patterns import uniform_value
from hlo_tools.passes.shorthands import clamped_index, index_type, scalars, within
from hlo_tools.passes.spmd.halo_transfers import moved_by, overlap, shares
from hlo_tools.passes.spmd.halos import HaloExchange, reshard_for_halos
from hlo_tools.passes.spmd.local_dimension import LocalDimension
from hlo_tools.passes.spmd.movement import sliced
from hlo_tools.passes.spmd.resharding import (
    additive_identity,
    can_be_collected,
    collected,
    reshard,
    resharding_cost,
)
from hlo_tools.passes.spmd.rules import compute, has_elements, reshard_operands, rule
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.passes.spmd.strategies import BY_INDEX, WITH_HALOS, choose_strategy, dimensions_with
from hlo_tools.sharding.factors import Factors, Role
from hlo_tools.sharding.tiling import Tiling


@rule(ops.DynamicSlice)
def _dynamic_slice(
    b: ShardBuilder, instr: Instruction[ops.DynamicSlice], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    if not has_elements(instr):
        return None
    dims, sizes = operands[0].dims, instr.array.dims
    if (fixed := _fixed_starts(operands[1:], dims, sizes)) is not None:
        strategy = choose_strategy(instr, operands, wanted, WITH_HALOS, _as_shifted(instr, 1, sizes))
        return [
            sliced(b, instr, strategy, operands, [SliceDim(at, at + n) for at, n in zip(fixed, sizes, strict=True)])
        ]
    if own := _own_part(b, instr, operands, Tiling(wanted[0].splits, wanted[0].manual)):
        return [own]
    if not can_be_collected(instr.array.type):
        return None
    strategy = choose_strategy(instr, operands, wanted, BY_INDEX)
    x, *given = reshard_operands(b, strategy, operands)
    if not (cut := dimensions_with(Role.INDEXED, strategy)):
        return compute(b, instr, strategy, [x.local, *(start.local for start in given)])
    starts, lags = _local_starts(b, x, given, sizes, cut)
    local = b.emit(ops.DynamicSlice(tuple(map(min, sizes, x.local.array.dims))), x.local, *starts)
    for d, lag in lags.items():
        wide = LocalDimension(b, local, d, x.tiling.splits[d]).padded(
            additive_identity(b, x.array.type), sizes[d], sizes[d]
        )
        local = wide.cut(b.adopt(sizes[d] - lag), sizes[d]).local
    return [collected(b, Shard(local, instr.shape, strategy.results[0]), strategy.along(Role.INDEXED), wanted[0])]


def _own_part(b: ShardBuilder, instr: Instruction, operands: list[Shard], tiling: Tiling) -> Shard | None:
    """Where the slice is split but the operand is not, each device cuts out its part. None if it needs other shards."""
    (x, *given), sizes, steps = operands, instr.array.dims, tiling.shard_dims(instr.array.dims)
    cut = [d for d in range(tiling.rank) if sizes[d] < x.dims[d] and tiling.counts[d] > 1]
    source = tiling.with_splits(split.major(1) if d in cut else split for d, split in enumerate(tiling.splits))
    if not cut or resharding_cost(x, source):
        return None
    x = reshard(b, x, source)
    starts, _ = _local_starts(b, x, [reshard(b, at, tiling.unsplit(len(at.dims))) for at in given], sizes, ())
    local = x.local
    for d in cut:  # with room for the padding of the last shards, so that their starts are not clamped
        local = b.resized(local, d, x.dims[d] + steps[d] * tiling.counts[d] - sizes[d])
        starts[d] = b.emit(ops.Add(), starts[d], b.convert(b.offset(tiling.splits[d], steps[d]), starts[d].array.type))
    return Shard(b.emit(ops.DynamicSlice(steps), local, *starts), instr.shape, tiling)


@rule(ops.DynamicUpdateSlice)
def _dynamic_update_slice(
    b: ShardBuilder, instr: Instruction, operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    """Every device updates a piece of its shard in place, keeping the old values outside the update."""
    sizes = operands[1].dims
    if not has_elements(instr) or 0 in sizes:
        return None
    fixed = _fixed_starts(operands[2:], operands[0].dims, sizes)
    partly = [d for d, size in enumerate(sizes) if size < instr.array.dims[d]]
    if fixed is not None and any(operands[1].tiling.counts[d] > 1 for d in partly):
        return [_updated_at(b, instr, operands, wanted, fixed)]
    strategy = choose_strategy(instr, operands, wanted, BY_INDEX)
    x, update, *given = reshard_operands(b, strategy, operands)
    if not (cut := dimensions_with(Role.INDEXED, strategy)):
        return compute(b, instr, strategy, [x.local, update.local, *(start.local for start in given)])
    starts, lags = _local_starts(b, x, given, sizes, cut)
    old = b.emit(ops.DynamicSlice(tuple(map(min, sizes, x.local.array.dims))), x.local, *starts)
    new, reaches, dims = update.local, [], old.array.dims
    for d, lag in lags.items():
        wide = LocalDimension(b, new, d, x.tiling.splits[d]).padded(None, dims[d], dims[d])
        new = wide.cut(b.adopt(lag + dims[d]), dims[d]).local
        reaches.append(within(b, b.iota(lag.array.with_dims(dims), d) + lag, 0, sizes[d]))
    for inside in reaches:
        new = b.emit(ops.Select(), inside, new, old)
    return compute(b, instr, strategy, [x.local, new, *starts])


def _updated_at(
    b: ShardBuilder, instr: Instruction, operands: list[Shard], wanted: list[Tiling], starts: Sequence[int]
) -> Shard:
    """An update that is itself split, at a constant start: each device fetches the part that lands in its shard."""
    strategy = choose_strategy(instr, operands, wanted, WITH_HALOS, _as_shifted(instr, 2, operands[1].dims))
    x, update, *_ = reshard_for_halos(b, strategy, operands, [1])
    halos, landing = HaloExchange(b, update, x.tiling), {}
    for d, split in enumerate(x.tiling.splits):
        if update.dims[d] < x.dims[d]:
            needed = [moved_by(part, -starts[d]) for part in shares(x.dims[d], split)]
            halos.fetch(d, needed)
            landing[d] = [moved_by(overlap(part, range(update.dims[d])), -part.start) for part in needed]
    local = halos.local
    for d, parts in landing.items():
        local = LocalDimension(b, local, d, x.tiling.splits[d]).kept(parts, x.local)
    return Shard(local, instr.shape, x.tiling)


def _fixed_starts(starts: Sequence[Shard], dims: Sequence[int], sizes: Sequence[int]) -> list[int] | None:
    """The clamped starts, if they are constants wherever they matter."""
    if any(start.dims for start in starts):
        return None
    fixed = []
    for start, whole, size in zip(starts, dims, sizes, strict=True):
        value = 0 if size == whole else uniform_value(start.local)
        if value is None:
            return None
        fixed.append(max(min(value, whole - size), 0))
    return fixed


def _as_shifted(instr: Instruction, arrays: int, sizes: Sequence[int]) -> Factors:
    """The factors of a slice at a constant start. The first `arrays` operands are arrays; the rest are starts."""
    builder = FactorsBuilder(instr)
    for d, (whole, size) in enumerate(zip(builder.sizes[0], sizes, strict=True)):
        builder.align(Role.PARALLEL if size == whole else Role.SHIFTED, [*range(arrays), builder.result], d)
    return builder.finish()


def _local_starts(
    b: ShardBuilder, x: Shard, given: Sequence[Shard], sizes: Sequence[int], cut: Sequence[int]
) -> tuple[list[Instruction], dict[int, Instruction]]:
    """Where the piece of the shard nearest to the slice starts and, along each cut, how far after the slice that is."""
    type, lags = index_type(4 * max(x.dims)), {}
    listed = scalars(b, given[0].local) if given[0].dims else [start.local for start in given]
    starts = [b.convert(clamped_index(b, start, x.dims[d] - sizes[d]), type) for d, start in enumerate(listed)]
    for d in cut:
        step = x.local.array.dims[d]
        exact = b.emit(ops.Subtract(), starts[d], b.convert(b.offset(x.tiling.splits[d], step), type))
        starts[d] = b.adopt(clamp(0, exact, max(step - sizes[d], 0)))
        lags[d] = b.emit(ops.Subtract(), starts[d], exact)
    return starts, lags
