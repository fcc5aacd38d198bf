"""Operations across devices."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer.site import Site, Value, names, writes
from hlo_tools.formats.stablehlo_writer.syntax import UNIT, Attributes, dictionary, i64, matrix, type_text
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.op import Op
from hlo_tools.ir.ops.collectives import GroupCollective

BETWEEN_DEVICES, TO_HOST, FROM_HOST = 1, 2, 3  # the types of channel


def channel_handle(site: Site, id: int | None, type: int = BETWEEN_DEVICES) -> str:
    return f"#stablehlo.channel_handle<handle = {0 if id is None else site.writer.channel(id)}, type = {type}>"


def _groups(groups: Sequence[Sequence[int]]) -> str:
    """Groups of uneven sizes are filled up with -1."""
    size = max(map(len, groups), default=0)
    return matrix([[*group, *[-1] * (size - len(group))] for group in groups], size)


def _grouped(op: GroupCollective, site: Site) -> dict[str, str | None]:
    if op.constrain_layout:
        site.lose("constrain_layout")
    return {
        "channel_handle": None if op.channel_id is None else channel_handle(site, op.channel_id),
        "replica_groups": _groups(op.replica_groups.groups),
        "use_global_device_ids": UNIT if getattr(op, "use_global_device_ids", False) else None,
    }


def _one_by_one(site: Site, name: str, properties: Attributes, *reducers: Computation) -> list[Value]:
    """For the operations that take one operand, where HLO's take any number. StableHLO refuses some empty arrays."""
    results = []
    for n, (x, shape) in enumerate(zip(site.operands, site.shapes, strict=True)):
        if 0 in shape.dims:
            results.append(site.zeros(shape))
        else:
            results += site.narrowed([n]).generic(name, properties, [*map(site.applied, reducers)], operands=[x])
    return results


@writes(ops.ReplicaId, ops.PartitionId)
def device_id(op: Op, site: Site) -> list[Value]:
    return site.typed(f"stablehlo.{op.opcode.replace('-', '_')}", type_text(site.shapes[0]))


@writes(ops.AllReduce)
def all_reduce(op: ops.AllReduce, site: Site) -> list[Value]:
    return site.generic("all_reduce", _grouped(op, site), [site.applied(op.to_apply)])


@writes(ops.CollectiveReduce)
def collective_reduce(op: ops.CollectiveReduce, site: Site) -> list[Value]:
    properties = _grouped(op, site) | {"has_dynamic_root": UNIT if op.has_dynamic_root else None}
    return site.generic("collective_reduce", properties, [site.applied(op.to_apply)])


@writes(ops.ReduceScatter)
def reduce_scatter(op: ops.ReduceScatter, site: Site) -> list[Value]:
    properties = _grouped(op, site) | {"scatter_dimension": i64(op.dimensions[0])}
    return _one_by_one(site, "reduce_scatter", properties, op.to_apply)


@writes(ops.AllGather)
def all_gather(op: ops.AllGather, site: Site) -> list[Value]:
    properties = _grouped(op, site) | {"all_gather_dim": i64(op.dimensions[0])}
    if any(0 in shape.dims for shape in site.shapes):
        return _one_by_one(site, "all_gather", properties)
    return site.generic("all_gather", properties)


@writes(ops.AllToAll)
def all_to_all(op: ops.AllToAll, site: Site) -> list[Value]:
    if not op.dimensions or not op.replica_groups.groups:
        raise UnsupportedError("StableHLO's all_to_all cuts one array, for groups that are listed")
    along, count = i64(op.dimensions[0]), i64(len(op.replica_groups.groups[0]))
    cut = {"split_dimension": along, "concat_dimension": along, "split_count": count}
    return site.generic("all_to_all", _grouped(op, site) | cut)


@writes(ops.RaggedAllToAll)
def ragged_all_to_all(op: ops.RaggedAllToAll, site: Site) -> list[Value]:
    """The custom call by which JAX and XLA carry it through StableHLO."""
    channel = None if op.channel_id is None else i64(site.writer.channel(op.channel_id))
    config = dictionary({"channel_id": channel, "replica_groups": _groups(op.replica_groups.groups)})
    head = f"stablehlo.custom_call @ragged_all_to_all({names(site.operands)})"
    return site.custom(head, site.operands, {"api_version": "4 : i32", "backend_config": config})


@writes(ops.CollectiveBroadcast)
def collective_broadcast(op: ops.CollectiveBroadcast, site: Site) -> list[Value]:
    if op.has_dynamic_root:
        return site.generic("collective_broadcast", _grouped(op, site) | {"has_dynamic_root": UNIT})
    return _one_by_one(site, "collective_broadcast", _grouped(op, site))


@writes(ops.CollectivePermute)
def collective_permute(op: ops.CollectivePermute, site: Site) -> list[Value]:
    if op.slice_sizes:
        raise UnsupportedError("StableHLO's collective_permute cannot work in place")
    properties = {
        "channel_handle": None if op.channel_id is None else channel_handle(site, op.channel_id),
        "source_target_pairs": matrix(op.source_target_pairs, 2),
    }
    return _one_by_one(site, "collective_permute", properties)
