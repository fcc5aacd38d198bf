"""Bringing a value into another tiling, and combining partial results."""

from __future__ import annotations

import itertools
import math

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.builder import scalar_computation
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import PRED, ElementType
from hlo_tools.passes.spmd.routes import Dims, ReshardingRoute, further, nests, route
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.sharding.sharding import Sharding
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling


def reshard(b: ShardBuilder, x: Shard, target: Tiling) -> Shard:
    """The value in the target tiling, from whichever of its versions is cheapest to reshard."""
    if target in x.versions or not isinstance(x.shape, ArrayShape):
        return x.version(x.versions.get(target, x.local), target)
    if not target.tiles.independent_of(x.tiling.manual):
        raise HloError(
            f"a value that is {Sharding.of(x.tiling)} is needed as {Sharding.of(target)}, "
            "which splits it along a manual axis",
            place=b.origin.place if b.origin else None,
            hint="leave the manual region through SPMDShardToFullShape",
        )
    if not target.unreduced.is_whole:
        return x.version(_unreduced(b, x, target), target)
    plain = Tiling(target.splits, x.tiling.manual)
    if x.recompute:
        local = x.recompute(plain)
    else:
        x = _reduced_or_broadcast(b, x, plain)
        source, cheapest = _nearest(x, plain)
        x = x.version(x.versions[source], source)
        for step in cheapest.steps:
            x = x.version(_emit_step(b, x, step), step)
        local = x.local
    return x.version(local, target)


def _unreduced(b: ShardBuilder, x: Shard, target: Tiling) -> Instruction:
    """A device's term. Terms that the value has already stay apart, and so do shards, which become terms."""
    for d in range(target.rank):
        x = _shards_to_terms(b, x, d, target.unreduced)
    if (kept := x.tiling.unreduced.common(target.unreduced)).is_whole:
        return on_first(b, reshard(b, x, Tiling(target.splits, target.manual)).local, target.unreduced)
    goal = as_term(Tiling(target.splits, x.tiling.manual, target.unreduced), kept)
    return reshard(b, Shard(x.local, x.shape, as_term(x.tiling, kept)), goal).local


def _shards_to_terms(b: ShardBuilder, x: Shard, d: int, along: Split) -> Shard:
    """Undo the most minor split of a dimension that is among `along`, by putting zeros around each shard."""
    split, size = x.tiling.splits[d], x.local.array.dims[d]
    minors = (split.minor(count) for count in range(split.count, 0, -1) if split.count % count == 0)
    part = next(minor for minor in minors if along.common(minor).count == minor.count)
    if part.is_whole or size * split.count != x.dims[d] or not size:
        return x
    splits = x.tiling.with_split(d, split.major(split.count // part.count)).splits
    tiling = Tiling(splits, x.tiling.manual, x.tiling.unreduced * part)
    zeros = b.broadcast(additive_identity(b, x.array.type), tiling.shard_dims(x.dims))
    start = b.offset(part, size)
    starts = [start if k == d else b.zeros(start.array) for k in range(tiling.rank)]
    return Shard(b.emit(ops.DynamicUpdateSlice(), zeros, x.local, *starts), x.shape, tiling)


def on_first(b: ShardBuilder, local: Instruction, along: Split) -> Instruction:
    """Terms that add up to a value that all these devices have: the first keeps it, and the others hold -0."""
    return b.adopt(select(equal(b.offset(along, 1), 0), local, additive_identity(b, local.array.type)))


def as_term(tiling: Tiling, along: Split) -> Tiling:
    """The tiling of one term of a sum along some of the unreduced devices, as an array of its own."""
    return Tiling(tiling.splits, tiling.manual * along, tiling.unreduced.without(along))


def as_sum(term: Tiling, along: Split, manual: Split) -> Tiling:
    """The inverse of `as_term`."""
    return Tiling(term.splits, manual, term.unreduced * along)


def resharding_cost(x: Shard, target: Tiling) -> int:
    """The elements that `reshard` would pass through a device's collectives."""
    if target in x.versions or x.recompute or not target.tiles.independent_of(x.tiling.manual):
        return 0
    return _nearest(x, Tiling(target.splits, x.tiling.manual))[1].cost


def _nearest(x: Shard, target: Tiling) -> tuple[Tiling, ReshardingRoute]:
    plain = [tiling for tiling in x.versions if tiling is Tiling(tiling.splits, target.manual)]
    sources = plain or [Tiling(x.tiling.splits, target.manual)]
    routes = ((source, route(source, target, x.dims)) for source in sources)
    return min(routes, key=lambda found: (found[1].cost, len(found[1].steps)))


def _reduced_or_broadcast(b: ShardBuilder, x: Shard, wanted: Tiling) -> Shard:
    """The value with a version that is neither maximal nor unreduced."""
    plain = Tiling(x.tiling.splits, x.tiling.manual)
    if any(tiling is Tiling(tiling.splits, plain.manual) for tiling in x.versions):
        return x
    if x.tiling.device is not None:
        return x.version(b.from_device(x.local, max(x.tiling.device, 0)), plain)
    total = combine(b, Shard(x.local, x.shape, plain), x.tiling.unreduced, adder(x.array.type), wanted)
    return x.version(total.local, total.tiling)


def _emit_step(b: ShardBuilder, x: Shard, there: Tiling) -> Instruction:
    here, sizes = x.tiling, there.shard_dims(x.dims)
    finer = [d for d in range(here.rank) if there.counts[d] > here.counts[d]]
    coarser = [d for d in range(here.rank) if there.counts[d] < here.counts[d]]
    if not finer and not coarser:
        return b.permute(x.local, _pairs(here, there))
    if finer:
        (j,) = finer
        part = there.splits[j].minor(there.counts[j] // here.counts[j])
        padded = b.resized(x.local, j, sizes[j] * part.count)
        if not coarser:
            return b.dynamic_slice(padded, j, b.offset(part, sizes[j]), sizes[j])
    (i,) = coarser
    groups = here.groups(here.splits[i].minor(here.counts[i] // there.counts[i]))
    is_mostly_padding = 0 < sizes[i] == x.dims[i] <= len(groups[0]) // 2
    if not finer and is_mostly_padding and can_be_collected(x.array.type):
        return b.all_reduce(_in_place(b, x, i), groups, adder(x.array.type))
    if not finer:
        return b.resized(b.all_gather(x.local, i, groups), i, sizes[i])
    dims = padded.array.dims
    pieces = b.all_to_all(b.reshape(padded, (*dims[:j], part.count, sizes[j], *dims[j + 1 :])), j, groups)
    order = [d for d in range(here.rank + 1) if d != j]
    order.insert(i, j)
    joined = b.reshape(b.transpose(pieces, order), (*sizes[:i], dims[i] * part.count, *sizes[i + 1 :]))
    return b.resized(joined, i, sizes[i])


def _in_place(b: ShardBuilder, x: Shard, d: int) -> Instruction:
    """A shard that is one element long, at its place in the whole dimension, with zeros around it."""
    before, after = x.local.array.dims[:d], x.local.array.dims[d + 1 :]
    others = [k for k in range(x.array.rank) if k != d]
    spread = b.broadcast(b.reshape(x.local, before + after), (*before, x.dims[d], *after), others)
    position = b.offset(x.tiling.splits[d], 1)
    is_own = equal(b.iota(position.array.with_dims(spread.array.dims), d), position)
    return b.adopt(select(is_own, spread, additive_identity(b, x.array.type)))


def _pairs(here: Tiling, there: Tiling) -> list[tuple[int, int]]:
    """A source for each device. One that already has its tile keeps it."""
    held, needed = here.used.positions, there.used.positions
    spare: dict[int, list[int]] = {}
    for device in reversed(range(here.devices)):
        if held[device] != needed[device]:
            spare.setdefault(held[device], []).append(device)
    return sorted((d if held[d] == needed[d] else spare[needed[d]].pop(), d) for d in range(here.devices))


def can_be_collected(type: ElementType) -> bool:
    """Whether the type has a zero, so that a sum over devices can pick out the one that holds an element."""
    return type.format is None or type.format.has_zero


def additive_identity(b: ShardBuilder, type: ElementType) -> Instruction:
    """Zero, which for floats is -0: adding +0 would change the sign of a zero."""
    return b.constant(type, complex(-0.0, -0.0) if type.is_complex else -0.0 if type.is_float else 0)


def adder(type: ElementType) -> Computation:
    return scalar_computation(ops.Or() if type is PRED else ops.Add(), type)


def combine(b: ShardBuilder, partial: Shard, along: Split, reducer: Computation, wanted: Tiling) -> Shard:
    """Reduce the partial results of devices that differ on `along`. Each keeps its part of what `wanted` splits."""
    local, tiling = partial.local, partial.tiling
    steps, rest = _reduce_scatters(tiling, along, wanted, partial.dims)
    for d, there in steps:
        part = there.splits[d].minor(there.counts[d] // tiling.counts[d])
        padded = b.resized(local, d, there.shard_dims(partial.dims)[d] * part.count)
        local, tiling = b.reduce_scatter(padded, d, part.groups(along, partial.tiling.used), reducer), there
    return Shard(b.all_reduce(local, rest.groups(tiling.used), reducer), partial.shape, tiling)


def collected(b: ShardBuilder, part: Shard, along: Split, wanted: Tiling) -> Shard:
    """Each element from the one device that has it. The others have the additive identity there."""
    return combine(b, part, along, adder(part.array.type), wanted)


def combining_cost(tiling: Tiling, along: Split, wanted: Tiling, dims: Dims) -> int:
    """The elements that `combine`, and resharding its result, would pass through a device's collectives."""
    steps, rest = _reduce_scatters(tiling, along, wanted, dims)
    path = [tiling, *(there for _, there in steps)]
    reduced = itertools.islice(path, len(steps) + (not rest.is_whole))
    goal = Tiling(wanted.splits, tiling.manual)
    return sum(math.prod(step.shard_dims(dims)) for step in reduced) + route(path[-1], goal, dims).cost


def _reduce_scatters(
    tiling: Tiling, along: Split, wanted: Tiling, dims: Dims
) -> tuple[list[tuple[int, Tiling]], Split]:
    """Each dimension to reduce and scatter, with the tiling after that; and what is then left to all-reduce."""
    steps = []
    for d, size in enumerate(dims if not along.is_whole else ()):
        missing = further(size, tiling.splits[d], wanted.splits[d])
        parts = (missing.major(count) for count in range(missing.count, 0, -1) if missing.count % count == 0)
        part = next(part for part in parts if along.refines(part))
        count = tiling.counts[d] * part.count
        fits = nests(size, tiling.counts[d], count) and nests(size, count, wanted.counts[d])
        if not part.is_whole and fits and along.without(part).count * part.count == along.count:
            tiling, along = tiling.with_split(d, tiling.splits[d] * part), along.without(part)
            steps.append((d, tiling))
    return steps, along
