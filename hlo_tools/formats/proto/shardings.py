"""Shardings, to and from OpSharding."""

from __future__ import annotations

from hlo_tools.formats.proto.annotations import metadata_fields, read_metadata
from hlo_tools.formats.proto.meshes import axes_fields, iota_fields, mesh_fields, read_axis_refs, read_iota, read_mesh
from hlo_tools.formats.proto.schema import Fields, Message, enum_name
from hlo_tools.sharding.forms import KINDS, Maximal, NamedSharding, ShardingForm, TileAssignment, Uniform
from hlo_tools.sharding.sharding import REDUCTION_OP_TYPE, ShardGroup, Sharding


def read_sharding(message: Message) -> Sharding:
    if not message.HasField("named_sharding") and _type_name(message.type) == "tuple":
        return Sharding.tuple_of(map(_leaf, message.tuple_shardings))
    return _leaf(message)


def _leaf(message: Message) -> Sharding:
    if message.HasField("named_sharding"):
        named = message.named_sharding
        return Sharding(_with_mesh(named), None, tuple(map(read_metadata, named.metadata)))
    group = None
    if message.is_shard_group:
        group = ShardGroup(enum_name("ShardGroupType", message.shard_group_type).lower(), message.shard_group_id)
    return Sharding(_without_mesh(message), group, tuple(map(read_metadata, message.metadata)))


def _type_name(number: int) -> str:
    return enum_name("ShardingType", number).lower()


def _without_mesh(message: Message) -> ShardingForm:
    kind, ids = _type_name(message.type), tuple(message.tile_assignment_devices)
    if kind in KINDS:
        return Uniform(kind)
    if kind == "tuple":
        raise ValueError("a tuple's sharding must list the leaves, but holds another tuple")
    if len(ids) == 1:
        return Maximal(ids[0])
    if kind == "maximal":
        raise ValueError(f"a maximal sharding must name one device, but names {len(ids)}")
    last = tuple(map(_type_name, message.last_tile_dims)) or ("replicated",) * message.replicate_on_last_tile_dim
    if wrong := [kind for kind in last if kind not in KINDS]:
        raise ValueError(f"a sharding's last_tile_dims cannot be {wrong[0].upper()}")
    tiles = TileAssignment(tuple(message.tile_assignment_dimensions), ids or read_iota(message), last)
    tiles.check()
    return tiles.canonical()


def _with_mesh(named: Message) -> ShardingForm:
    if not named.mesh.axes and len(named.mesh.device_ids) == 1:
        return Maximal(named.mesh.device_ids[0], "maximal_mesh")
    mesh = read_mesh(named.mesh)
    dimensions = tuple(read_axis_refs(dim.axes, mesh) for dim in named.dim_shardings)
    is_open = tuple(d for d, dim in enumerate(named.dim_shardings) if not dim.is_closed)
    replicated, unreduced, manual = sets = [
        read_axis_refs(axes, mesh) for axes in (named.replicated_axes, named.unreduced_axes, named.manual_axes)
    ]
    listed = [axis for axes in sets for axis in axes]
    is_uniform = not (dimensions or replicated or (unreduced and manual))
    if is_uniform and len(listed) == len(mesh.axes) and set(listed) == set(mesh.whole_axes):
        unreduced, manual = unreduced and mesh.whole_axes, manual and mesh.whole_axes  # the text gives no order
    reduction = enum_name("ReductionOp", named.reduction_op).lower() if named.reduction_op else ""
    return NamedSharding(mesh, dimensions, is_open, replicated, unreduced, manual, reduction if unreduced else "")


def sharding_fields(sharding: Sharding) -> Fields:
    if (form := sharding.form) is None:
        return {"type": "TUPLE", "tuple_shardings": list(map(sharding_fields, sharding.elements))}
    metadata = list(map(metadata_fields, sharding.metadata))
    fields: Fields
    match form:
        case NamedSharding():
            return {"named_sharding": _named_fields(form) | {"metadata": metadata}}
        case Maximal(device, mesh_keyword) if mesh_keyword:
            return {"named_sharding": {"mesh": {"device_ids": [device]}, "metadata": metadata}}
        case Maximal(device):
            fields = {"type": "MAXIMAL", "tile_assignment_devices": [device]}
        case TileAssignment():
            fields = _tile_fields(form)
        case Uniform(kind, reduction):
            fields = {"type": kind.upper()}
            if reduction:
                metadata.append({"op_type": REDUCTION_OP_TYPE, "op_name": reduction.upper()})
    if group := sharding.group:
        fields |= {"is_shard_group": True, "shard_group_type": group.kind.upper(), "shard_group_id": group.id}
    return fields | {"metadata": metadata}


def _tile_fields(tiles: TileAssignment) -> Fields:
    sizes, devices, last = tiles
    fields: Fields = {"type": "OTHER", "tile_assignment_dimensions": sizes}
    fields |= {"tile_assignment_devices": devices} if isinstance(devices, tuple) else iota_fields(devices)
    if last == ("replicated",):
        return fields | {"replicate_on_last_tile_dim": True}
    return fields | {"last_tile_dims": [kind.upper() for kind in last]}


def _named_fields(named: NamedSharding) -> Fields:
    dimensions = [
        {"axes": axes_fields(axes, named.mesh), "is_closed": d not in named.open_dimensions}
        for d, axes in enumerate(named.dimensions)
    ]
    return {
        "mesh": mesh_fields(named.mesh),
        "dim_shardings": dimensions,
        "reduction_op": named.reduction.upper() or None,
        **{f"{kind}_axes": axes_fields(axes, named.mesh) for kind, axes in named.axis_sets.items()},
    }
