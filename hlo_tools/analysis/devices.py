"""How many devices a module is for, and whether it is written for all partitions together or for each."""

from __future__ import annotations

from collections.abc import Iterator

from hlo_tools.analysis.annotations import BOUNDARIES, target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.ops.collectives import GroupCollective
from hlo_tools.ir.sharding_annotations import CONSTRAINT, ENTER, LEAVE
from hlo_tools.options import Options
from hlo_tools.runtime.distributed.devices import Grid

_IDS_AND_TRANSFERS = frozenset({ops.ReplicaId, ops.PartitionId, ops.Send, ops.Recv})


def _across_devices(module: Module) -> Iterator[Instruction]:
    classes = {x for x in module.op_classes() if x.traits & Trait.COLLECTIVE or x in _IDS_AND_TRANSFERS}
    return (x for x in module.instructions() if type(x.op) in classes) if classes else iter(())


def communicates(module: Module) -> bool:
    """Whether anything in it depends on which device it runs on, or on the others."""
    return any(_across_devices(module))


def grid_of(module: Module) -> Grid:
    """The counts in the header of a verified module. Where one is 1, the default, the body may need more."""
    header = Grid(module.replica_count, _partitions_of_regions(module))
    replicas, partitions = header
    for instr in _across_devices(module):
        if not isinstance(instr.op, ops.ReplicaId | ops.PartitionId):
            needed = _needed_grid(instr, header)
            replicas, partitions = max(replicas, needed.replicas), max(partitions, needed.partitions)
    return Grid(*(given if given > 1 else found for given, found in zip(header, (replicas, partitions), strict=True)))


def _partitions_of_regions(module: Module) -> int:
    """JAX's `compiler_ir("hlo")` leaves the count out, but the shapes in a manual region hold only for its mesh."""
    if module.num_partitions > 1 or ops.CustomCall not in module.op_classes():
        return module.num_partitions
    if not any(target(x) in BOUNDARIES for x in module.instructions()):
        return module.num_partitions
    from hlo_tools.analysis.shardy import ShardyAnnotations

    parts = [part for x in module.instructions() if x.sharding for part in x.sharding.parts()]
    return max(ShardyAnnotations(module).devices_in_meshes(), *(part.device_count or 1 for part in parts), 1)


def _needed_grid(instr: Instruction, header: Grid) -> Grid:
    from hlo_tools.runtime.distributed.collectives import implied_group_size
    from hlo_tools.runtime.distributed.groups import Mode, listed_pairs, mode_of

    op, mode = instr.op, mode_of(instr.op, header)
    listed = op.replica_groups.groups if isinstance(op, GroupCollective) else listed_pairs(instr)
    if listed:
        count = max(map(max, listed)) + 1
    else:
        count = (implied_group_size(instr) or 1) // (header.partitions if mode is Mode.WHOLE_REPLICAS else 1)
    if mode is Mode.DEVICES:
        return Grid(1, count // header.replicas)
    return Grid(1, count) if mode is Mode.PARTITIONS else Grid(count, 1)


def _is_annotation(instr: Instruction) -> bool:
    """Whether it is of a kind that no partitioner leaves behind."""
    return (target(instr) or "").startswith((CONSTRAINT, ENTER, LEAVE, "xla.sdy."))


def is_sharded(module: Module) -> bool:
    """Whether anything in it says how to divide it."""
    return any(
        x.sharding is not None or "xla.sdy." in x.frontend_attributes or _is_annotation(x)
        for x in module.instructions()
    )


def is_per_device(module: Module) -> bool:
    """Whether a module of several partitions, by its looks, has been partitioned or was written so."""
    if module.partitioning:
        return True
    if grid_of(module).partitions == 1 or any(map(_is_annotation, module.instructions())):
        return False
    if module.is_scheduled or module.entry.name.endswith("_spmd"):
        return True
    return any(
        (isinstance(x.op, ops.PartitionId) or getattr(x.op, "channel_id", None) is not None)
        and not getattr(x.op, "is_host_transfer", False)
        and not (x.sharding and x.sharding.is_partly("manual"))
        for x in _across_devices(module)
    )


def is_partitioned(module: Module, options: Options) -> bool:
    """Whether the module is the program of each device: as the user says, or else by its looks."""
    stated = options.is_spmd_partitioned_module
    return bool(module.partitioning) or (is_per_device(module) if stated is None else stated)
