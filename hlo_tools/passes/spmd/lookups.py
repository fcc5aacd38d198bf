"""Rules for gather and scatter: each device serves the indices that fall in its shard."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from hlo_tools.analysis.dimensions import others
from hlo_tools.analysis.lookups import scatter_operands
from hlo_tools.analysis.reducers import monoid_of
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.shorthands import blank, clamped_index, index_type, parts_of, stack, within
from hlo_tools.passes.spmd.halo_transfers import shares
from hlo_tools.passes.spmd.halos import HaloExchange
from hlo_tools.passes.spmd.resharding import additive_identity, can_be_collected, collected, combine, reshard
from hlo_tools.passes.spmd.rules import compute, has_elements, reshard_operands, rule
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.passes.spmd.strategies import BY_INDEX, ShardingStrategy, choose_strategy, dimensions_with
from hlo_tools.sharding.factors import Role
from hlo_tools.sharding.tiling import Tiling


@rule(ops.Gather)
def _gather(
    b: ShardBuilder, instr: Instruction[ops.Gather], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    """A slice is read by the device that holds its start, with a halo if it is longer than one element."""
    if not has_elements(instr) or not can_be_collected(instr.array.type):
        return None
    op, strategy = instr.op, choose_strategy(instr, operands, wanted, BY_INDEX)
    x, indices = reshard_operands(b, strategy, operands)
    if not (cut := dimensions_with(Role.INDEXED, strategy)):
        return compute(b, instr, strategy, [x.local, indices.local])
    halos, starts, owned = HaloExchange(b, x, x.tiling), [], []
    for d, given in zip(op.start_index_map, _components(b, indices.local, op.index_vector_dim), strict=True):
        size, step = max(op.slice_sizes[d], 1), x.local.array.dims[d]
        start = b.convert(clamped_index(b, given, x.dims[d] - size), index_type(2 * max(x.dims)))
        if d in cut:
            parts = shares(x.dims[d], x.tiling.splits[d])
            halos.fetch(d, [part and range(part.start, part.stop + size - 1) for part in parts])
            start = b.adopt(start - b.convert(b.offset(x.tiling.splits[d], step), start.array.type))
            owned.append(within(b, start, 0, step))
        starts.append(start)
    op = op.replace(slice_sizes=tuple(map(min, op.slice_sizes, halos.local.array.dims)), indices_are_sorted=False)
    found = b.emit(op, halos.local, stack(b, starts, op.index_vector_dim))
    batch = others(found.array.rank, *op.offset_dims)
    is_owned = b.broadcast(reduce(lambda p, q: b.emit(ops.And(), p, q), owned), found.array.dims, batch)
    local = b.adopt(select(is_owned, found, additive_identity(b, x.array.type)))
    return [collected(b, Shard(local, instr.shape, strategy.results[0]), strategy.along(Role.INDEXED), wanted[0])]


@rule(ops.Scatter)
def _scatter(
    b: ShardBuilder, instr: Instruction[ops.Scatter], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    """Where their order does not matter, the updates may be divided too, and the devices' results combined."""
    if not has_elements(instr) or not operands[-1].array.size:
        return None
    monoid = monoid_of(instr.op.to_apply)
    strategy = choose_strategy(instr, operands, wanted, BY_INDEX if monoid is None else (*BY_INDEX, Role.REDUCED))
    along = strategy.along(Role.REDUCED)
    if monoid is None or along.is_whole:
        results = _scattered(b, instr.op, strategy, reshard_operands(b, strategy, operands))
        return list(map(Shard, results, instr.shape.arrays(), strategy.results))

    # The input is combined in at the end, so no device needs more of it than of the result.
    x, indices, updates = reshard_operands(
        b, strategy._replace(operands=(operands[0].tiling, *strategy.operands[1:])), operands
    )
    (tiling,), shape = strategy.results, x.array.with_type(monoid.type)
    reducer, identity = scalar_computation(monoid.op, monoid.type), b.constant(monoid.type, monoid.identity)
    empty = Shard(b.broadcast(identity, tiling.shard_dims(x.dims)), shape, tiling)
    wide = b.converted(updates, monoid.type)
    wide = Shard(b.masked(wide, identity, dimensions_with(Role.REDUCED, strategy, 2)), wide.shape, wide.tiling)
    (partial,) = _scattered(b, instr.op.replace(to_apply=reducer), strategy, [empty, indices, wide])
    if isinstance(monoid.op, ops.Add) and not along.common(wanted[0].unreduced).is_whole:
        total = Shard(partial, shape, Tiling(tiling.splits, tiling.manual, along))
    else:
        total = combine(b, Shard(partial, shape, tiling), along, reducer, wanted[0])
    local = b.emit(monoid.op, b.convert(reshard(b, x, total.tiling).local, monoid.type), total.local)
    return [Shard(b.convert(local, x.array.type), instr.shape, total.tiling)]


def _scattered(
    b: ShardBuilder, op: ops.Scatter, strategy: ShardingStrategy, operands: Sequence[Shard]
) -> list[Instruction]:
    """A window that is partly outside is skipped whole, so a shard gets margins for those that cross its border."""
    targets, indices, updates = scatter_operands(operands)
    x, cut, inputs = targets[0], dimensions_with(Role.INDEXED, strategy), [y.local for y in targets]
    if cut or indices.local.array.size * indices.tiling.tiles.count != indices.array.size:
        op = op.replace(indices_are_sorted=False, unique_indices=False)  # skipped or padded indices are neither
    if not cut:
        return parts_of(b, b.emit(op, *inputs, indices.local, *(y.local for y in updates)))
    kept = others(len(x.dims), *op.inserted_window_dims, *op.input_batching_dims)
    sizes = dict.fromkeys(range(len(x.dims)), 1)
    sizes.update((d, updates[0].dims[at]) for d, at in zip(kept, op.update_window_dims, strict=True))
    components = zip(op.scatter_dims_to_operand_dims, _components(b, indices.local, op.index_vector_dim), strict=True)
    starts = [_scatter_start(b, x, d, given, sizes[d]) for d, given in components]
    margins = [size - 1 if d in cut else 0 for d, size in sizes.items()]

    def with_margins(y: Instruction, sign: int) -> Instruction:
        return b.pad(y, blank(b, y.array.with_dims(())), [PadDim(sign * n, sign * n) for n in margins])

    inputs = [with_margins(y, 1) for y in inputs]
    results = b.emit(op, *inputs, stack(b, starts, op.index_vector_dim), *(y.local for y in updates))
    return [with_margins(y, -1) for y in parts_of(b, results)]


def _scatter_start(b: ShardBuilder, x: Shard, d: int, given: Instruction, size: int) -> Instruction:
    """Where a window starts in a shard with margins. One that does not fit in the whole array starts at -1."""
    last, split, type = x.dims[d] - size, x.tiling.splits[d], index_type(4 * max(x.dims))
    start = b.convert(clamped_index(b, given, last + 1), type)
    fits = (given >= 0) & (start <= last)
    if not split.is_whole:
        origins = (position * x.local.array.dims[d] - (size - 1) for position in split.positions)
        start = b.adopt(start - b.convert(b.per_device(origins), type))
    return b.adopt(select(fits, start, -1))


def _components(b: ShardBuilder, indices: Instruction, vector: int) -> list[Instruction]:
    dims = indices.array.dims
    if vector == len(dims):
        return [indices]
    rest = dims[:vector] + dims[vector + 1 :]
    return [b.reshape(b.slice(indices, vector, i, i + 1), rest) for i in range(dims[vector])]
