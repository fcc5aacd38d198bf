"""Replica groups that are given as axes of a mesh: #stablehlo.replica_group_mesh_axes<mesh = @m, axes = [...]>."""

from __future__ import annotations

from typing import Any

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.attributes import Attributes, struct
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.meshes import MeshLookup, read_mesh
from hlo_tools.formats.stablehlo.syntax import Symbol
from hlo_tools.sharding.mesh import Axis, Mesh
from hlo_tools.sharding.splits import Groups


def mesh_groups(meshes: MeshLookup, fields: Attributes) -> Groups:
    given = fields.raw("mesh")
    mesh = _mesh(meshes(given) if isinstance(given, Symbol) else given)
    mesh.split([])  # checks the sizes and the ids
    return mesh.groups(_axis(struct("an axis", value)) for value in fields.items("axes"))


def _mesh(value: Any) -> Mesh:
    if not isinstance(value, Token) or value.type != "ANGLED":
        raise HloError("the mesh of replica_groups must be a mesh or the name of one")
    if not value.head.startswith(("#stablehlo.", "#mhlo.")):
        return read_mesh(value)
    fields = struct("mesh", value)
    axes = [struct("an axis", axis) for axis in fields.items("axes")]
    return Mesh.of({axis.string("name"): axis.integer("size") for axis in axes}, fields.integers("device_ids", ()))


def _axis(fields: Attributes) -> Axis:
    part = fields.integers("sub_axis_info", ())
    return Axis(fields.string("name"), part[0], part[-1]) if part else Axis(fields.string("name"))
