"""Collectives, transfers and feeds."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.annotations import frontend_attributes_of
from hlo_tools.formats.stablehlo.attributes import Attributes
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.mesh_groups import mesh_groups
from hlo_tools.formats.stablehlo.refinement import refined
from hlo_tools.formats.stablehlo.rules.reductions import promoted
from hlo_tools.formats.stablehlo.site import Site, reads
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.builder import scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import TOKEN, ArrayShape, TupleShape, braces
from hlo_tools.ir.types import U32


def _channel(attributes: Attributes) -> int | None:
    handle = attributes.struct("channel_id" if "channel_id" in attributes else "channel_handle").integer("handle", 0)
    return handle if handle > 0 else None


def _group(site: Site) -> dict[str, Any]:
    """The fields that all collectives over groups have. Groups of uneven sizes are filled up with -1."""
    attributes, given = site.attributes, site.attributes.raw("replica_groups", [])
    if isinstance(given, Token) and given.head.endswith(".replica_group_mesh_axes"):
        groups = mesh_groups(site.context.mesh, attributes.struct("replica_groups"))
    else:
        groups = tuple(tuple(id for id in row if id != -1) for row in attributes.rows("replica_groups"))
    return {"channel_id": _channel(attributes), "replica_groups": ReplicaGroups(groups)}


def _global_group(site: Site) -> dict[str, Any]:
    return _group(site) | {"use_global_device_ids": site.attributes.flag("use_global_device_ids")}


def _take_sizes(
    site: Site, op: ops.AllGather | ops.ReduceScatter, along: int, scale: Callable[[int, int], int]
) -> None:
    """Refine symbolic results, where the listed groups are all the members: the size along one dimension scales."""
    members = len(op.replica_groups.groups[0]) if op.replica_groups.groups else 0
    if members and (op.use_global_device_ids or not op.channel_id):
        for n, x in enumerate(site.arrays()[: len(site.shapes)]):
            dims = (scale(size, members) if d == along else size for d, size in enumerate(x.array.dims))
            site.shapes[n] = site.shapes[n] if x.array.dynamic else refined(site.shapes[n], x.array.with_dims(dims))


@reads("all_gather")
def all_gather(site: Site) -> Instruction:
    along = site.attributes.integer("all_gather_dim")
    op = ops.AllGather(dimensions=(along,), **_global_group(site))
    _take_sizes(site, op, along, operator.mul)
    return site.become(op)


@reads("all_reduce")
def all_reduce(site: Site) -> Instruction:
    op = ops.AllReduce(to_apply=site.applied(site.regions(1)[0]), **_global_group(site))
    return site.become(op, promoted(site, site.arrays(), op.to_apply))


@reads("cross-replica-sum")
def cross_replica_sum(site: Site) -> Instruction:
    return site.become(ops.AllReduce(to_apply=scalar_computation(ops.Add(), site.array.type), **_group(site)))


@reads("reduce_scatter")
def reduce_scatter(site: Site) -> Instruction:
    along, reducer = site.attributes.integer("scatter_dimension"), site.applied(site.regions(1)[0])
    op = ops.ReduceScatter(dimensions=(along,), to_apply=reducer, **_global_group(site))
    _take_sizes(site, op, along, operator.floordiv)
    return site.become(op, promoted(site, site.arrays(), reducer))


@reads("all_to_all")
def all_to_all(site: Site) -> list[Instruction]:
    if "split_dimension" not in site.attributes:  # MHLO also has HLO's form, with an operand for each member
        return site.elements(site.emit(ops.AllToAll(**_group(site)), *site.arrays(), shape=TupleShape(site.shapes)))
    return [_exchanged(site, x) for x in site.arrays()]


def _exchanged(site: Site, x: Instruction) -> Instruction:
    """HLO's all-to-all leaves the pieces where it cut them, so they are moved afterwards."""
    split, joined, count = map(site.attributes.integer, ("split_dimension", "concat_dimension", "split_count"))
    dims = list(x.array.dims)
    if not {split, joined} <= set(range(len(dims))) or count < 1 or dims[split] % count:
        raise HloError(f"{x.shape} cannot be cut into {count} along dimension {split} and joined along {joined}")
    x = site.emit(ops.AllToAll(dimensions=(split,), **_group(site)), x)
    if split == joined:
        return x
    dims[split] //= count
    order = [d for d in range(len(dims) + 1) if d != split]
    order.insert(joined, split)
    x = site.transpose(site.reshape(x, [*dims[:split], count, *dims[split:]]), order)
    dims[joined] *= count
    return site.reshape(x, dims)


@reads("collective_broadcast")
def collective_broadcast(site: Site) -> Instruction:
    return site.become(
        ops.CollectiveBroadcast(has_dynamic_root=site.attributes.flag("has_dynamic_root"), **_group(site))
    )


@reads("collective_reduce")
def collective_reduce(site: Site) -> Instruction:
    reducer, has_root = site.applied(site.regions(1)[0]), site.attributes.flag("has_dynamic_root")
    op, count = (
        ops.CollectiveReduce(to_apply=reducer, has_dynamic_root=has_root, **_global_group(site)),
        len(site.shapes),
    )
    return site.become(op, [*promoted(site, site.arrays()[:count], reducer), *site.operands[count:]])


@reads("collective_permute")
def collective_permute(site: Site) -> Instruction:
    pairs = tuple(site.attributes.rows("source_target_pairs"))
    return site.become(ops.CollectivePermute(channel_id=_channel(site.attributes), source_target_pairs=pairs))


def _transfer(attributes: Attributes) -> tuple[int | None, bool]:
    return _channel(attributes), attributes.flag("is_host_transfer")


def _between_pairs(site: Site, start: Instruction) -> Instruction:
    """The start of a transfer names its peers in a frontend attribute, which older producers write themselves."""
    entries = dict(site.attributes.struct("mhlo.frontend_attributes").values)
    if pairs := site.attributes.rows("source_target_pairs"):
        entries["_xla_send_recv_source_target_pairs"] = braces(map(braces, pairs))
    start.frontend_attributes = frontend_attributes_of(entries)
    return start


@reads("send")
def send(site: Site) -> Instruction:
    data, transfer = site.one_or_tuple(site.operands[:-1]), _transfer(site.attributes)
    start = site.emit(ops.Send(*transfer), data, *site.operands[-1:])
    return site.emit(ops.SendDone(*transfer), _between_pairs(site, start))


def _is_packed(site: Site) -> bool:
    """Until 2022 MHLO gave data and token as one tuple, as HLO does."""
    return len(site.shapes) == 1 and site.shape.is_tuple


@reads("recv")
def recv(site: Site) -> list[Instruction]:
    shapes, transfer = (site.shape.elements if _is_packed(site) else site.shapes)[:-1], _transfer(site.attributes)
    in_flight = TupleShape([shapes[0] if len(shapes) == 1 else TupleShape(shapes), ArrayShape(U32), TOKEN])
    start = site.emit(ops.Recv(*transfer), *site.operands, shape=in_flight)
    done = site.emit(ops.RecvDone(*transfer), _between_pairs(site, start))
    done.frontend_attributes = frontend_attributes_of(site.attributes.struct("mhlo.frontend_attributes").values)
    if _is_packed(site):
        return [done]
    data, token = site.elements(done)
    return [*([data] if len(shapes) == 1 else site.elements(data)), token]


@reads("infeed")
def infeed(site: Site) -> list[Instruction]:
    op, shape = ops.Infeed(site.attributes.string("infeed_config", "")), TupleShape(site.shapes[:-1])
    if _is_packed(site):
        return [site.become(op)]
    data, token = site.elements(site.emit(op, *site.operands, shape=TupleShape([shape, TOKEN])))
    return [*site.elements(data), token]


@reads("outfeed")
def outfeed(site: Site) -> Instruction:
    data = site.tuple_of(site.operands[:-1])
    return site.emit(ops.Outfeed(data.shape, site.attributes.string("outfeed_config", "")), data, *site.operands[-1:])
