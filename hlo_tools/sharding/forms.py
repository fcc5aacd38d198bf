"""The parts of one array's sharding, from its text in the usual form that every reader brings it into.

`tiling_text` gives the parts their meaning, and protos store them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.ir.shapes import commas
from hlo_tools.sharding.device_order import DeviceOrder, IotaOrder, ids_of
from hlo_tools.sharding.mesh import Axis, Mesh

_MAXIMAL = re.compile(r"\{\s*(?:maximal device|(?:maximal_mesh|single_device)\[\s*device_id)\s*=\s*(-?\d+)")
_ORDER = r"(?:\[(?P<dims>[^\]]*)\](?:T\((?P<transposition>[^)]*)\))?|(?P<ids>[-\d,\s]*))"
_GRID = re.compile(
    rf"\{{devices=\[(?P<sizes>[\d,]+)\](?:<=)?{_ORDER}"
    r" ?(?:(?P<replicate>last_tile_dim_replicate)|last_tile_dims=\{(?P<kinds>[^}]*)\})?"
)
_NAME = r"""(?:'[^']*'|"[^"]*")"""
_MESH = re.compile(rf"\{{?\s*mesh\[(?P<axes>(?:{_NAME}|[^\]])*+)\](?:\s*,\s*device_ids=\({_ORDER}\))?")
_AXES = rf"\{{(?:{_NAME}|[^}}])*+\}}"
_DIMENSIONS = re.compile(rf"\s*,?\s*\[((?:[\s,]|{_AXES})*+)\]")
_AXIS = re.compile(rf"({_NAME})(?:\s*:\s*\((\d+)\)(\d+))?")
_AXIS_SET = re.compile(rf"\s*,\s*(replicated|unreduced|manual)\b(?:\s*=\s*(sum|max|min|(?=\{{))\s*({_AXES})?)?")
_DIMENSION = re.compile(rf"\{{\s*(?:{_AXIS.pattern}\s*(?:,\s*|(?=\}})))*\??\s*\}}")
_REDUCTION = re.compile(r'^\{unreduced=(\w+)|op_type="sdy::reduction_op" op_name="(\w+)"')
_GROUP = re.compile(r'[^"]*? shard_(as|like) (-?\d+)')


class Grid(NamedTuple):
    """`{devices=[2,1,2]<=[4] last_tile_dims={manual}}`. `purposes` are those of the last axes, which split no data."""

    sizes: tuple[int, ...]
    devices: DeviceOrder
    purposes: tuple[str, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.sizes) - len(self.purposes)

    def __str__(self) -> str:
        """As XLA spells it, without the braces. Last axes of size 1 go, and a grid that splits nothing is one word."""
        counts = self.sizes[: self.rank]
        others = [(kind, n) for kind, n in zip(self.purposes, self.sizes[self.rank :], strict=True) if n > 1]
        purposes = ", ".join(kind for kind, _ in others)
        if (len(others) == 1 and math.prod(counts) == 1) or not (counts or others):
            return purposes or "replicated"
        ids = commas(self.devices) if isinstance(self.devices, tuple) else f"<={self.devices.shortest()}"
        suffix = {"": "", "replicated": " last_tile_dim_replicate"}.get(purposes, f" last_tile_dims={{{purposes}}}")
        return f"devices=[{commas([*counts, *(n for _, n in others)])}]{ids}{suffix}"


class WrittenMesh(NamedTuple):
    """`mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0))`"""

    sizes: dict[str, int]
    devices: DeviceOrder = ()

    def expanded(self) -> Mesh:
        return Mesh(self.sizes, ids_of(self.devices))


class NamedSharding(NamedTuple):
    """`{mesh['a'=2,'b'=2], [{'a'}, {?}], manual={'b'}}`. No dimensions means that none is split."""

    mesh: WrittenMesh
    dimensions: Sequence[Sequence[Axis]]
    open_dimensions: list[int]
    sets: dict[str, list[Axis]]  # the axes that are "replicated", "unreduced" or "manual"
    reduction: str  # the one that is left to do over the unreduced axes, if it is written
    rest: str = ""  # the text after all that, such as metadata and the closing brace


def maximal_device(text: str) -> int | None:
    return int(found[1]) if (found := _MAXIMAL.match(text)) else None


def unreduced_reduction(text: str) -> str:
    """What is left to do over the unreduced axes: "sum", "max" or "min". Forms with no mesh have it in metadata."""
    if named := named_sharding(text):
        return named.reduction or "sum"
    return (found[1] or found[2]).lower() if (found := _REDUCTION.search(text)) else "sum"


def shard_group(text: str) -> tuple[str, int] | None:
    """From `shard_as 3` or `shard_like 3`: "as" or "like", and the number of the group."""
    return (found[1], int(found[2])) if (found := _GROUP.match(text)) else None


def grid_of(text: str) -> Grid | None:
    if not (found := _GRID.match(text)):
        return None
    purposes = ["replicated"] if found["replicate"] else re.findall(r"\w+", found["kinds"] or "")
    return Grid(_integers(found["sizes"]), _order(found), tuple(purposes))


def named_sharding(text: str) -> NamedSharding | None:
    mesh, rest = leading_mesh(text)
    if mesh is None:
        return None
    listed = _DIMENSIONS.match(rest)
    dimensions = re.findall(_AXES, listed[1]) if listed else []
    if not all(map(_DIMENSION.fullmatch, dimensions)):
        return None
    sets, reduction, position = dict[str, list[Axis]](), "", listed.end() if listed else 0
    while entry := _AXIS_SET.match(rest, position):
        every = [] if entry[1] == "replicated" else [Axis(name) for name in mesh.sizes]
        sets[entry[1]] = _axes_of(mesh, entry[3]) if entry[3] else every
        reduction, position = entry[2] or reduction, entry.end()
    open_dimensions = [d for d, axes in enumerate(dimensions) if "?" in _AXIS.sub("", axes)]
    splits = [_axes_of(mesh, axes) for axes in dimensions]
    return NamedSharding(mesh, splits, open_dimensions, sets, reduction, rest[position:])


def _axes_of(mesh: WrittenMesh, text: str) -> list[Axis]:
    """An axis may go by its number."""
    names = {str(number): name for number, name in enumerate(mesh.sizes) if str(number) not in mesh.sizes}
    return [axis._replace(name=names.get(axis.name, axis.name)) for axis in read_axes(text)]


def leading_mesh(text: str) -> tuple[WrittenMesh | None, str]:
    """The mesh that a sharding or some replica groups start with, and the text after it."""
    if not (found := _MESH.match(text)):
        return None, text
    sizes = {name[1:-1]: int(size) for name, size in re.findall(rf"({_NAME})\s*=\s*(\d+)", found["axes"])}
    return WrittenMesh(sizes, _order(found)), text[found.end() :]


def read_axes(text: str) -> list[Axis]:
    return [Axis(name[1:-1], int(before or 1), int(n) if n else None) for name, before, n in _AXIS.findall(text)]


def _order(found: re.Match[str]) -> DeviceOrder:
    dims = _integers(found["dims"])
    return IotaOrder.of(dims, _integers(found["transposition"])) if dims else _integers(found["ids"])


def _integers(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text or "")))
