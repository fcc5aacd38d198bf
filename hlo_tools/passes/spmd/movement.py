"""Rules for the operations that move elements by a fixed pattern, and so across the borders of shards."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.factor_rules import factors_of
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim, SliceDim, WindowDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.reshapes import Regrouping, tight_regroupings
from hlo_tools.passes.spmd.halo_transfers import held_ranges, moved_by, shares
from hlo_tools.passes.spmd.halos import HaloExchange, reshard_for_halos
from hlo_tools.passes.spmd.resharding import combining_cost, resharding_cost
from hlo_tools.passes.spmd.rules import compute, has_elements, reshard_operands, rule
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.passes.spmd.strategies import WITH_HALOS, ShardingStrategy, choose_strategy, dimensions_with
from hlo_tools.sharding.factors import Factor, Factors, Role
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling


@rule(ops.Slice)
def _slice(
    b: ShardBuilder, instr: Instruction[ops.Slice], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    if not has_elements(instr):
        return None
    result = sliced(b, instr, choose_strategy(instr, operands, wanted, WITH_HALOS), operands, instr.op.slice)
    result.sliced_from = operands[0]
    return [result]


def sliced(
    b: ShardBuilder, instr: Instruction, strategy: ShardingStrategy, operands: list[Shard], cuts: Sequence[SliceDim]
) -> Shard:
    """A slice is a window of one element, with negative padding."""
    x, shifted = reshard_for_halos(b, strategy, operands, [0])[0], dimensions_with(Role.SHIFTED, strategy)
    halos, left = HaloExchange(b, x, strategy.operands[0]), []
    for d, cut in enumerate(cuts):  # unsplit dimensions are sliced first, which makes the halos smaller
        if strategy.operands[0].splits[d].is_whole:
            halos.local = b.slice(halos.local, d, *cut)
    for d, cut in enumerate(cuts):
        if d in shifted:
            halos.slide(d, WindowDim(1, cut.stride, -cut.start), instr.array.dims[d], None)
        left.append(SliceDim(0, halos.local.array.dims[d], cut.stride if d in shifted else 1))
    local = b.emit(ops.Slice(tuple(left)), halos.local) if any(cut.stride > 1 for cut in left) else halos.local
    return Shard(local, instr.shape, strategy.results[0])


@rule(ops.Pad)
def _pad(
    b: ShardBuilder, instr: Instruction[ops.Pad], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    """A pad is a window of one element, over a dilated array."""
    if not has_elements(instr):
        return None
    strategy = choose_strategy(instr, operands, wanted, WITH_HALOS)
    x, value = reshard_for_halos(b, strategy, operands, [0])
    halos, padding = HaloExchange(b, x, strategy.operands[0]), list(instr.op.padding)
    for d in dimensions_with(Role.SHIFTED, strategy):
        low, high, interior = padding[d]
        left = halos.slide(d, WindowDim(1, 1, low, high, interior + 1), instr.array.dims[d], value.local)
        padding[d] = PadDim(left.low, left.high, left.lhs_dilate - 1)
    return [Shard(b.pad(halos.local, value.local, padding), instr.shape, strategy.results[0])]


@rule(ops.Reverse)
def _reverse(
    b: ShardBuilder, instr: Instruction[ops.Reverse], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    if not has_elements(instr):
        return None
    strategy = choose_strategy(instr, operands, wanted, WITH_HALOS)
    (x,) = reshard_for_halos(b, strategy, operands, [0])
    halos, steps = HaloExchange(b, x, strategy.operands[0]), strategy.operands[0].shard_dims(x.dims)
    for d in dimensions_with(Role.SHIFTED, strategy):
        last = range(x.dims[d] - steps[d], x.dims[d])
        halos.fetch(d, [moved_by(last, -p * steps[d]) for p in range(strategy.operands[0].counts[d])])
    return compute(b, instr, strategy, [halos.local])


@rule(ops.Concatenate)
def _concatenate(
    b: ShardBuilder, instr: Instruction[ops.Concatenate], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    """Each operand in turn is laid over the device's part of the result."""
    if not has_elements(instr):
        return None
    (d,), whole = instr.op.dimensions, operands[0].sliced_from
    if whole and _is_roll(instr) and (count := whole.tiling.counts[d]) > 1 and whole.dims[d] % count == 0:
        return [_rolled(b, whole, d, operands[1].dims[d])]
    strategy = choose_strategy(instr, operands, wanted, WITH_HALOS)
    (tiling,), operands = strategy.results, reshard_for_halos(b, strategy, operands, range(len(operands)))
    if tiling.splits[d].is_whole:
        return compute(b, instr, strategy, [x.local for x in operands])
    needed, joined = shares(instr.array.dims[d], tiling.splits[d]), None
    for x in operands:
        if x.dims[d]:
            halos = HaloExchange(b, x, tiling)
            halos.fetch(d, needed, joined)
            needed, joined = [moved_by(part, -x.dims[d]) for part in needed], halos.local
    assert joined is not None
    return [Shard(joined, instr.shape, tiling)]


def _is_roll(instr: Instruction[ops.Concatenate]) -> bool:
    """Whether it is concatenate(x[k:], x[:k])."""
    match instr.operands:
        case [Instruction(ops.Slice(tail), [x]), Instruction(ops.Slice(head), [y]) as last] if x is y:
            (d,), dims = instr.op.dimensions, x.array.dims
            cuts = (tail[d].start, head[d].start, {cut.stride for cut in (*tail, *head)})
            return instr.array.dims == dims and cuts == (last.array.dims[d], 0, {1})
    return False


def _rolled(b: ShardBuilder, x: Shard, d: int, start: int) -> Shard:
    """Even shards form a ring, so each new shard is the end of one old shard and the beginning of the next."""
    split, step = x.tiling.splits[d], x.local.array.dims[d]
    ahead, cut = divmod(start, step)
    pieces, groups = [], x.tiling.groups(split)
    for distance, part in ((ahead, range(cut, step)), (ahead + 1, range(cut))):
        if part:
            piece = b.slice(x.local, d, part.start, part.stop)
            pairs = [(ring[(p + distance) % split.count], ring[p]) for ring in groups for p in range(split.count)]
            pieces.append(b.permute(piece, sorted(pairs)) if distance % split.count else piece)
    return Shard(b.concatenate(pieces, d), x.shape, x.tiling)


@rule(ops.Reshape)
def _reshape(b: ShardBuilder, instr: Instruction, operands: list[Shard], wanted: list[Tiling]) -> list[Shard] | None:
    """Where the shards of the two sides hold different ranges of the same elements, they exchange halos.

    On four devices, the shards of [6,10] hold 20 elements each, and those of [60] hold 15.
    """
    if not has_elements(instr):
        return None
    (x,), dims = operands, instr.array.dims

    def cost(strategy: ShardingStrategy) -> int:
        after = combining_cost(strategy.results[0], Split.whole(b.devices), wanted[0], dims)
        return resharding_cost(x, strategy.operands[0]) + after

    groups = tight_regroupings(tuple(x.dims), tuple(dims))
    uneven = [group for group in groups if _is_uneven(group, x, dims, wanted[0])]
    if not uneven:
        return None
    strategy = choose_strategy(instr, operands, wanted, WITH_HALOS, _by_major_dimensions(factors_of(instr), uneven))
    if cost(strategy) + math.prod(strategy.results[0].shard_dims(dims)) > cost(
        choose_strategy(instr, operands, wanted)
    ):
        return None
    flat = _flattened(b, reshard_operands(b, strategy, operands)[0], [before for before, _ in groups])
    halos, sizes = HaloExchange(b, flat, flat.tiling), strategy.results[0].shard_dims(dims)
    for d, (before, after) in enumerate(groups):
        if (before, after) in uneven and flat.tiling.counts[d] > 1:
            step = math.prod(sizes[i] for i in after)
            halos.fetch(d, held_ranges(flat.dims[d], step, flat.tiling.counts[d]))
    return [Shard(b.reshape(halos.local, sizes), instr.shape, strategy.results[0])]


def _is_uneven(group: Regrouping, x: Shard, dims: Sequence[int], wanted: Tiling) -> bool:
    i, j = group[0][0], group[1][0]
    shared = math.gcd(x.dims[i], dims[j])
    return x.dims[i] != dims[j] and bool(shared % x.tiling.counts[i] or shared % wanted.counts[j])


def _by_major_dimensions(factors: Factors, groups: Sequence[Regrouping]) -> Factors:
    """In these groups only the first dimensions may be split, but by any count."""
    listed, sides = list(factors.factors), [list(factors.operands[0]), list(factors.results[0])]
    for group in groups:
        old = {f for d in group[0] for f in sides[0][d]}
        size = math.prod(listed[f].size for f in old)
        for side, dimensions in zip(sides, group, strict=True):
            for d in dimensions:
                old.update(side[d])
                side[d] = (len(listed),) if d == dimensions[0] else ()
        listed = [Factor(1, Role.WHOLE) if f in old else factor for f, factor in enumerate(listed)]
        listed.append(Factor(size, Role.SHIFTED))
    return Factors(tuple(listed), (tuple(sides[0]),), (tuple(sides[1]),))


def _flattened(b: ShardBuilder, x: Shard, groups: Sequence[range]) -> Shard:
    """One dimension for each group. Its shards may be longer than an even cut would make them."""
    whole, local = ([math.prod(dims[d] for d in group) for group in groups] for dims in (x.dims, x.local.array.dims))
    splits = (Split.product((x.tiling.splits[d] for d in group), b.devices) for group in groups)
    return Shard(b.reshape(x.local, local), x.array.with_dims(whole), x.tiling.with_splits(splits))
