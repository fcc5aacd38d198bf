"""Partitioning the custom calls that go back to JAX: to see each shard, to see a sharding, or to be told how."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.annotations import target
from hlo_tools.analysis.leaves import leaves_of
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import Shape, TupleShape, compatible
from hlo_tools.ir.sharded_shapes import leaf_tilings, sharding_from
from hlo_tools.passes.foreign_partitioners import FOREIGN_PARTITIONERS, PerDevice
from hlo_tools.passes.spmd.resharding import reshard
from hlo_tools.passes.spmd.rules import emit_like
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder, local_shape, rank_of
from hlo_tools.sharding.sharding import Sharding
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling


def by_callback(
    b: ShardBuilder, instr: Instruction, operands: Sequence[Sequence[Shard]], wanted: Sequence[Tiling]
) -> list[Shard] | None:
    """None for any other instruction. `operands` has the leaves of each operand."""
    name = target(instr) or ""
    partitioner = FOREIGN_PARTITIONERS.get(name) if b.context.in_jax else None
    if not (partitioner or name.startswith("xla_ffi_partitioned_python_")) or any(len(x) != 1 for x in operands):
        return None
    leaves = [_on_all_devices(b, x) for (x,) in operands]
    if partitioner is None:
        return _on_each_shard(b, instr, leaves, wanted)
    shardings = [Sharding.of(x.tiling) for x in leaves]
    local = partitioner(instr, shardings, sharding_from(wanted, instr.shape))
    return leaves[: len(wanted)] if local is None else _call(b, instr, leaves, local, wanted)


def _on_all_devices(b: ShardBuilder, x: Shard) -> Shard:
    """With its partial sums added up, and not on one device alone."""
    return reshard(b, x, Tiling(x.tiling.splits, x.tiling.manual))


def _on_each_shard(
    b: ShardBuilder, instr: Instruction[ops.CustomCall], operands: Sequence[Shard], wanted: Sequence[Tiling]
) -> list[Shard]:
    """It gives tokens at most."""
    op, results = instr.op, [tiling.unsplit() for tiling in wanted]
    if constraints := op.operand_layout_constraints:
        shapes = zip(constraints, operands, strict=True)
        op = op.replace(operand_layout_constraints=tuple(local_shape(shape, [x.tiling]) for shape, x in shapes))
    return b.shards(emit_like(b, instr, [x.local for x in operands], results, op), instr.shape, results)


def _call(
    b: ShardBuilder, instr: Instruction, operands: Sequence[Shard], local: PerDevice, wanted: Sequence[Tiling]
) -> list[Shard]:
    manual = wanted[0].manual if wanted else Split.whole(b.devices)
    pairs = zip(operands, local.operands, strict=True)
    arguments = [reshard(b, x, *_tilings(sharding, x.shape, manual, b.devices)).local for x, sharding in pairs]
    results = _tilings(local.result, instr.shape, manual, b.devices)
    parameters, result = local.computation.signature
    needed = TupleShape([*(x.shape for x in arguments), local_shape(instr.shape, results)])
    if not compatible(found := TupleShape([*parameters, result]), needed):
        raise HloError(
            f"the partition rule of %{instr.name} gives a function of {found}, not {needed}", place=instr.place
        )
    b.copies.append(b.emit(ops.Call(local.computation), *arguments, shape=result))
    return b.shards(b.copies[-1], instr.shape, results)


def _tilings(sharding: Sharding, shape: Shape, manual: Split, devices: int) -> list[Tiling]:
    pairs = zip(leaf_tilings(sharding, shape, devices), leaves_of(shape), strict=True)
    return [Tiling((tiling or Tiling.replicated(rank_of(leaf), devices)).splits, manual) for tiling, leaf in pairs]
