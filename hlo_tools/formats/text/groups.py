"""Reading replica groups, whose compact forms are worked out into lists of ids."""

from __future__ import annotations

import math
import re

from hlo_tools.formats.text.grammar import parse_piece
from hlo_tools.formats.text.lexer import TextError
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.shapes import braces
from hlo_tools.sharding.device_order import IotaOrder, ids_of
from hlo_tools.sharding.mesh import Axis, Mesh
from hlo_tools.sharding.splits import Groups


def read_replica_groups(text: str) -> ReplicaGroups:
    if text.startswith("{"):
        return ReplicaGroups(parse_piece("integer_lists", text))
    if text.startswith("mesh"):
        compact = re.sub(r"\s+", "", text).replace(",device_ids", ", device_ids").replace("{", " {")
        return ReplicaGroups(_mesh_groups(text), compact)
    return _iota_groups(text)


def _iota_groups(text: str) -> ReplicaGroups:
    grid, *iota = parse_piece("iota", text)
    ids = ids_of(order := IotaOrder.of(*iota))
    if len(grid) != 2 or min(grid) < 1 or math.prod(grid) != len(ids):
        raise TextError(f"{len(ids)} devices do not make {braces(grid)} groups by members", 0, len(text))
    count, size = grid
    groups = tuple(ids[start : start + size] for start in range(0, len(ids), size))
    return ReplicaGroups(groups, f"[{count},{size}]<={order.shortest()}")


def _mesh_groups(text: str) -> Groups:
    sizes, devices, listed = parse_piece("mesh_groups", text)
    in_order = IotaOrder.of(size for _, size in sizes)
    places, ids = in_order.count(), ids_of(in_order if devices is None else devices)
    mesh = Mesh.of({name[1:-1]: size for name, size in sizes}, ids)
    if not len(ids) == places == mesh.devices:
        raise TextError(f"the mesh has {mesh.devices} places, but {len(ids)} devices", 0, len(text))
    return mesh.groups(Axis(name[1:-1], 1 if before is None else before, size) for name, before, size in listed)
