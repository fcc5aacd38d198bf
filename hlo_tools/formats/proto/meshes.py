"""Meshes of devices, and the replica groups of collectives, to and from their messages."""

from __future__ import annotations

from collections.abc import Iterable

from hlo_tools.formats.proto.schema import Fields, Message
from hlo_tools.formats.text.grammar import parse_piece
from hlo_tools.formats.text.groups import read_replica_groups
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.shapes import commas
from hlo_tools.sharding.device_order import IotaOrder
from hlo_tools.sharding.forms import WrittenMesh, leading_mesh, read_axes
from hlo_tools.sharding.mesh import Axis

GROUP_FIELDS = (
    "iota_collective_device_list",
    "mesh_axes_replica_group_list",
    "collective_device_list",
    "replica_groups",
)


def mesh_text(mesh: Message) -> str:
    text = "mesh[" + commas(f"'{axis.name}'={axis.size}" for axis in mesh.axes) + "]"
    if mesh.device_ids:
        return f"{text}, device_ids=({commas(mesh.device_ids)})"
    order = IotaOrder.of(mesh.iota_transform.reshape_dims, mesh.iota_transform.transpose_perm)
    return f"{text}, device_ids=({order})" if len(order.dims) > 1 else text


def mesh_fields(mesh: WrittenMesh) -> Fields:
    axes, order = [{"name": name, "size": size} for name, size in mesh.sizes.items()], mesh.devices
    if isinstance(order, tuple):
        return {"axes": axes, "device_ids": order}
    return {"axes": axes, "iota_transform": {"reshape_dims": order.dims, "transpose_perm": order.transposition}}


def iota_fields(order: IotaOrder) -> Fields:
    """Shardings and replica groups have the same two."""
    return {"iota_reshape_dims": order.dims, "iota_transpose_perm": order.transposition}


def read_iota(message: Message) -> IotaOrder:
    return IotaOrder.of(message.iota_reshape_dims, message.iota_transpose_perm)


def axis_texts(axes: Iterable[Message], mesh: Message) -> list[str]:
    texts = []
    for axis in axes:
        if not 0 <= axis.mesh_axis_index < len(mesh.axes):
            raise ValueError(f"a mesh has no axis {axis.mesh_axis_index}")
        part = f":({axis.sub_axis_info.pre_size}){axis.sub_axis_info.size}" if axis.HasField("sub_axis_info") else ""
        texts.append(f"'{mesh.axes[axis.mesh_axis_index].name}'{part}")
    return texts


def axes_fields(axes: Iterable[Axis], mesh: WrittenMesh) -> list[Fields]:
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
        mesh, axes = instr.mesh_axes_replica_group_list.mesh, instr.mesh_axes_replica_group_list.axes
        return read_replica_groups(f"{mesh_text(mesh)} {{{commas(axis_texts(axes, mesh))}}}")
    listed = instr.collective_device_list.replica_groups or instr.replica_groups  # the second is the older field
    return ReplicaGroups(tuple(tuple(group.replica_ids) for group in listed))


def groups_fields(groups: ReplicaGroups) -> Fields:
    """Fields of the instruction."""
    if not groups.compact:
        listed = {"replica_groups": [{"replica_ids": ids} for ids in groups.groups]}
        return {"collective_device_list": listed, **listed}  # an older XLA would skip the first without a word
    mesh, rest = leading_mesh(groups.compact)
    if mesh:
        return {"mesh_axes_replica_group_list": {"mesh": mesh_fields(mesh), "axes": axes_fields(read_axes(rest), mesh)}}
    (count, size), *iota = parse_piece("iota", groups.compact)
    grid = {"num_replica_groups": count, "num_devices_per_group": size}
    return {"iota_collective_device_list": grid | iota_fields(IotaOrder.of(*iota))}
