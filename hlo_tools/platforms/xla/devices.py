"""Modules for several devices on XLA: one that is partitioned already, and one for XLA to partition."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from hlo_tools.analysis.annotations import target
from hlo_tools.formats.jax_version import has_jaxlib
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.ops.collectives import Collective, GroupCollective, Permuting
from hlo_tools.ir.shapes import braces
from hlo_tools.ir.sharded_shapes import leaf_tilings, sharding_from, tiling_of
from hlo_tools.ir.sharding_annotations import ENTER, LEAVE
from hlo_tools.ir.types import U32, Array
from hlo_tools.options import Options
from hlo_tools.passes.driver import run_pipeline
from hlo_tools.platforms.xla.unreduced import is_unreduced
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.runtime.distributed.groups import device_groups, global_ids, mode_of
from hlo_tools.sharding.sharding import REPLICATED, Sharding
from hlo_tools.sharding.tiling import Tiling


def as_replicas(module: Module, grid: Grid) -> Grid:
    """Make each device of a per-device module a replica, since jaxlib would partition its partitions again."""
    run_pipeline(module, ["convert-async-to-sync"], Options())
    for computation in module.computations():
        for instr in list(computation):
            instr.sharding = None
            if isinstance(instr.op, Collective):
                computation.update(instr, op=_across_replicas(instr.op, grid))
            elif isinstance(instr.op, ops.ReplicaId | ops.PartitionId):
                computation.replace(instr, _old_id(Builder(computation, instr), instr, grid))
    module.replica_count, module.num_partitions, module.is_scheduled = grid.size, 1, False
    module.name_uniquely()
    return Grid(grid.size, 1)


def _across_replicas(op: Collective, grid: Grid) -> Collective:
    changes: dict[str, Any] = {"channel_id": None, "use_global_device_ids": False, "mode": None}
    if isinstance(op, GroupCollective):
        changes["replica_groups"] = ReplicaGroups(device_groups(op, grid))
    elif isinstance(op, Permuting):
        changes["source_target_pairs"] = global_ids(op.source_target_pairs, mode_of(op, grid), grid)
    return dataclasses.replace(op, **{name: value for name, value in changes.items() if hasattr(op, name)})


def _old_id(b: Builder, instr: Instruction, grid: Grid) -> Instruction:
    op = ops.Divide() if isinstance(instr.op, ops.ReplicaId) else ops.Remainder()
    return b.emit(op, b.emit(ops.ReplicaId()), b.constant(U32, grid.partitions))


def leave_to_shardy(module: Module) -> bool:
    """Whether the module has Shardy's annotations. GSPMD's beside them go, or jaxlib would use that partitioner."""
    if not _is_for_shardy(module):
        return _leave_named_shardings(module)
    for instr in module.instructions():
        if instr is module.entry.root or "xla.sdy.sharding" in str(instr.frontend_attributes):
            instr.sharding = None
    return True


def _leave_named_shardings(module: Module) -> bool:
    """Newer JAX tells Shardy everything in named shardings. GSPMD and older jaxlibs crash on those, and get tiles."""
    if not any(map(_has_named_sharding, module.instructions())):
        return False
    if has_jaxlib("0.12") and not any(target(x) in (ENTER, LEAVE) or is_unreduced(x) for x in module.instructions()):
        if isinstance(module.entry.root.op, ops.Tuple):
            module.entry.root.sharding = None
        return True
    run_pipeline(module, ["shardy-import"], Options())
    for instr in module.instructions():
        if instr.sharding and _has_named_sharding(instr):
            instr.sharding = sharding_from(
                leaf_tilings(instr.sharding, instr.shape, module.num_partitions), instr.shape
            )
    return False


def _has_named_sharding(instr: Instruction) -> bool:
    return instr.sharding is not None and instr.sharding.has_mesh


def _is_for_shardy(module: Module) -> bool:
    return any("xla.sdy." in text for _, text in module.extras)


def splits_signature(module: Module, partitions: int) -> bool:
    """Whether XLA will split an argument or a result."""
    if _is_for_shardy(module):
        module = _as_shardy_propagates(module.clone())
    ends = (*module.entry.parameters, module.entry.root)
    tilings = (tiling for x in ends if x.sharding for tiling in leaf_tilings(x.sharding, x.shape, partitions))
    return any(tiling and not tiling.tiles.is_whole for tiling in tilings)


def _as_shardy_propagates(module: Module) -> Module:
    """Whatever the header says, Shardy spreads splits to each argument and result that states no sharding."""
    run_pipeline(module, ["shardy-import"], Options())
    extras = dict(module.extras)
    for side, ends in (("parameters", module.entry.parameters), ("output", [module.entry.root])):
        extras[f"allow_spmd_sharding_propagation_to_{side}"] = braces("false" if x.sharding else "true" for x in ends)
    module.extras = tuple(extras.items())
    run_pipeline(module, ["sharding-propagation"], Options())
    return module


class Shards:
    """Between the global arrays of each replica and those of each device, as XLA has chosen to split them."""

    def __init__(self, module: Module, grid: Grid, arguments: Sequence[Sharding], results: Sequence[Sharding]) -> None:
        self._partitions, self._shapes = grid.partitions, module.entry.root.shape.arrays()
        parameters = [leaf for x in module.entry.parameters for leaf in x.shape.arrays()]
        self._arguments, self._results = (
            [
                tiling_of(sharding, shape, grid.partitions) or Tiling.replicated(shape.rank, grid.partitions)
                for sharding, shape in zip(shardings or [REPLICATED] * len(shapes), shapes, strict=False)
            ]
            for shardings, shapes in ((arguments, parameters), (results, self._shapes))
        )

    def split(self, replicas: Sequence[list[Array]]) -> list[list[Array]]:
        return [
            [tiling.shard_of(x, partition) for tiling, x in zip(self._arguments, args, strict=True)]
            for args in replicas
            for partition in range(self._partitions)
        ]

    def assemble(self, devices: Sequence[list[Array]]) -> list[list[Array]]:
        return [
            [
                tiling.assemble([own[k] for own in devices[first : first + self._partitions]], shape.dims)
                for k, (tiling, shape) in enumerate(zip(self._results, self._shapes, strict=True))
            ]
            for first in range(0, len(devices), self._partitions)
        ]
