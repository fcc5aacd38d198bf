"""Meshes of devices, and the replica groups of collectives, to and from their messages."""

from __future__ import annotations

from collections.abc import Iterable

from hlo_tools.formats.proto.schema import Fields, Message
from hlo_tools.formats.text.grammar import parse_piece
from hlo_tools.formats.text.groups import read_replica_groups
from hlo_tools.formats.text.shardings import leading_mesh, read_axes
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.shapes import commas
from hlo_tools.sharding.device_order import IotaOrder
from hlo_tools.sharding.mesh import Axes, Axis, Mesh

GROUP_FIELDS = (
    "iota_collective_device_list",
    "mesh_axes_replica_group_list",
    "collective_device_list",
    "replica_groups",
)


def read_mesh(message: Message) -> Mesh:
    sizes = {axis.name: axis.size for axis in message.axes}
    if len(sizes) != len(message.axes) or any(size < 0 or {"'", '"'} <= set(name) for name, size in sizes.items()):
        raise ValueError("the axes of a mesh need distinct names with one kind of quote at most, and no negative size")
    iota = IotaOrder.of(message.iota_transform.reshape_dims, message.iota_transform.transpose_perm)
    return Mesh.of(sizes, tuple(message.device_ids) or (iota if len(iota.dims) > 1 else ()))


def mesh_fields(mesh: Mesh) -> Fields:
    axes, order = [{"name": name, "size": size} for name, size in mesh.axes], mesh.order
    if isinstance(order, tuple):
        return {"axes": axes, "device_ids": order}
    return {"axes": axes, "iota_transform": {"reshape_dims": order.dims, "transpose_perm": order.transposition}}


def iota_fields(order: IotaOrder) -> Fields:
    """Shardings and replica groups have the same two."""
    return {"iota_reshape_dims": order.dims, "iota_transpose_perm": order.transposition}


def read_iota(message: Message) -> IotaOrder:
    return IotaOrder.of(message.iota_reshape_dims, message.iota_transpose_perm)


def read_axis_refs(refs: Iterable[Message], mesh: Mesh) -> Axes:
    axes = []
    for ref in refs:
        if not 0 <= ref.mesh_axis_index < len(mesh.axes):
            raise ValueError(f"a mesh has no axis {ref.mesh_axis_index}")
        name, part = mesh.axes[ref.mesh_axis_index][0], ref.sub_axis_info
        if min(part.pre_size, part.size) < 0:
            raise ValueError(f"({part.pre_size}){part.size} is no part of the axis {name!r}")
        axes.append(Axis(name, part.pre_size, part.size) if ref.HasField("sub_axis_info") else Axis(name))
    return tuple(axes)


def axes_fields(axes: Iterable[Axis], mesh: Mesh) -> list[Fields]:
    fields = []
    for name, before, size in axes:
        if name not in mesh.sizes:
            raise ValueError(f"a mesh has no axis {name!r}")
        part = None if size is None else {"pre_size": before, "size": size}
        fields.append({"mesh_axis_index": list(mesh.sizes).index(name), "sub_axis_info": part})
    return fields


def read_groups(instr: Message) -> ReplicaGroups:
    if instr.HasField("iota_collective_device_list"):
        iota = instr.iota_collective_device_list
        grid = f"[{iota.num_replica_groups},{iota.num_devices_per_group}]"
        return read_replica_groups(f"{grid}<={read_iota(iota)}")
    if instr.HasField("mesh_axes_replica_group_list"):
        mesh = read_mesh(instr.mesh_axes_replica_group_list.mesh)
        axes = read_axis_refs(instr.mesh_axes_replica_group_list.axes, mesh)
        return read_replica_groups(f"{mesh} {{{commas(axes)}}}")
    listed = instr.collective_device_list.replica_groups or instr.replica_groups  # the second is the older field
    return ReplicaGroups(tuple(tuple(group.replica_ids) for group in listed))


def groups_fields(groups: ReplicaGroups) -> Fields:
    """Fields of the instruction."""
    if not groups.compact:
        listed = {"replica_groups": [{"replica_ids": ids} for ids in groups.groups]}
        return {"collective_device_list": listed, **listed}  # an older XLA would skip the first without a word
    mesh, end = leading_mesh(groups.compact)
    if mesh:
        axes = axes_fields(read_axes(groups.compact[end:]), mesh)
        return {"mesh_axes_replica_group_list": {"mesh": mesh_fields(mesh), "axes": axes}}
    (count, size), *iota = parse_piece("iota", groups.compact)
    grid = {"num_replica_groups": count, "num_devices_per_group": size}
    return {"iota_collective_device_list": grid | iota_fields(IotaOrder.of(*iota))}
