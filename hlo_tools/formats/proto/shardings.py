"""Shardings, which the IR keeps as text, to and from OpSharding."""

from __future__ import annotations

import re

from hlo_tools.formats.proto.annotations import metadata_fields, read_metadata
from hlo_tools.formats.proto.meshes import axes_fields, axis_texts, iota_fields, mesh_fields, mesh_text, read_iota
from hlo_tools.formats.proto.schema import Fields, Message, enum_name
from hlo_tools.formats.text import lexer, shardings
from hlo_tools.ir.attribute_text import spaced
from hlo_tools.ir.shapes import commas
from hlo_tools.ir.strings import inner_groups
from hlo_tools.sharding.forms import (
    Grid,
    NamedSharding,
    grid_of,
    maximal_device,
    named_sharding,
    shard_group,
    unreduced_reduction,
)
from hlo_tools.sharding.sharding import Sharding

_METADATA = re.compile(r",?\s*\bmetadata=\s*(?=\{)")


def read_sharding(message: Message) -> Sharding:
    """The text reader checks it, and brings it into its usual form."""
    return shardings.read_sharding(_text(message))


def _text(message: Message) -> str:
    if message.HasField("named_sharding"):
        return _named_text(message.named_sharding)
    text = enum_name("ShardingType", message.type).lower()
    if text == "tuple":
        return spaced(map(_text, message.tuple_shardings))
    if text == "maximal" or (text == "other" and len(message.tile_assignment_devices) == 1):
        text = f"maximal device={commas(message.tile_assignment_devices)}"
    elif text == "other":
        text = _tiled_text(message)
    if message.is_shard_group:
        text += f" shard_{enum_name('ShardGroupType', message.shard_group_type).lower()} {message.shard_group_id}"
    if notes := _notes(message):
        text += f" metadata={notes[0] if len(notes) == 1 else spaced(notes)}"
    return f"{{{text}}}"


def _notes(message: Message) -> list[str]:
    return [f"{{{read_metadata(metadata)}}}" for metadata in message.metadata]


def _tiled_text(message: Message) -> str:
    devices = commas(message.tile_assignment_devices) or f"<={read_iota(message)}"
    text = f"devices=[{commas(message.tile_assignment_dimensions)}]{devices}"
    if kinds := [enum_name("ShardingType", kind).lower() for kind in message.last_tile_dims]:
        return f"{text} last_tile_dims={spaced(kinds)}"
    return text + " last_tile_dim_replicate" * bool(message.replicate_on_last_tile_dim)


def _named_text(named: Message) -> str:
    mesh = named.mesh
    if not mesh.axes and len(mesh.device_ids) == 1:
        parts = [f"maximal_mesh[device_id={mesh.device_ids[0]}]"]
    else:
        parts = [mesh_text(mesh), *_placement(named)]
    return spaced([*parts, f"metadata={spaced(_notes(named))}"] if named.metadata else parts)


def _placement(named: Message) -> list[str]:
    """What a named sharding does with the axes of its mesh."""
    mesh = named.mesh
    sets = {kind: axis_texts(getattr(named, f"{kind}_axes"), mesh) for kind in ("replicated", "unreduced", "manual")}
    sets = {kind: axes for kind, axes in sets.items() if axes}
    reduction = enum_name("ReductionOp", named.reduction_op).lower() if named.reduction_op else ""
    dims = [spaced(axis_texts(dim.axes, mesh) + ["?"] * (not dim.is_closed)) for dim in named.dim_shardings]
    if not dims and not sets:
        return ["replicated"]
    whole = sorted(f"'{axis.name}'" for axis in mesh.axes)
    if not dims and "replicated" not in sets and list(map(sorted, sets.values())) == [whole]:
        return [f"{kind}={reduction}" if reduction and kind == "unreduced" else kind for kind in sets]
    listed = [f"{kind}={reduction * (kind == 'unreduced')}{spaced(axes)}" for kind, axes in sets.items()]
    return [f"[{', '.join(dims)}]", *listed]


def sharding_fields(sharding: Sharding) -> Fields:
    if sharding.is_tuple:
        return {"type": "TUPLE", "tuple_shardings": list(map(sharding_fields, sharding.parts()))}
    text, metadata = _without_metadata(sharding.text)
    if named := named_sharding(text):
        return {"named_sharding": _named_fields(named) | {"metadata": metadata}}
    if "maximal_mesh[" in text or "single_device[" in text:
        return {"named_sharding": {"mesh": {"device_ids": [maximal_device(text)]}, "metadata": metadata}}
    if text.startswith("{unreduced="):
        metadata.append({"op_type": "sdy::reduction_op", "op_name": unreduced_reduction(text).upper()})
    fields = _placement_fields(text) | {"metadata": metadata}
    if group := shard_group(text):
        fields |= {"is_shard_group": True, "shard_group_type": group[0].upper(), "shard_group_id": group[1]}
    return fields


def _without_metadata(text: str) -> tuple[str, list[Fields]]:
    """The rest of the text, and the fields of each note. Several notes stand in a further pair of braces."""
    if not (found := _METADATA.search(text)):
        return text, []
    end = lexer.group_end(text, found.end())
    group = text[found.end() : end]
    notes = inner_groups(group) if group[1:].lstrip().startswith("{") else [group]
    return text[: found.start()] + text[end:], [metadata_fields(note[1:-1]) for note in notes]


def _placement_fields(text: str) -> Fields:
    if (device := maximal_device(text)) is not None:
        return {"type": "MAXIMAL", "tile_assignment_devices": [device]}
    if grid := grid_of(text):
        return _grid_fields(grid)
    return {"type": re.split("[ =]", text[1:-1])[0].upper()}


def _grid_fields(grid: Grid) -> Fields:
    sizes, devices, purposes = grid
    fields: Fields = {"type": "OTHER", "tile_assignment_dimensions": sizes}
    fields |= {"tile_assignment_devices": devices} if isinstance(devices, tuple) else iota_fields(devices)
    if purposes == ("replicated",):
        return fields | {"replicate_on_last_tile_dim": True}
    return fields | {"last_tile_dims": [purpose.upper() for purpose in purposes]}


def _named_fields(named: NamedSharding) -> Fields:
    dimensions = [
        {"axes": axes_fields(axes, named.mesh), "is_closed": d not in named.open_dimensions}
        for d, axes in enumerate(named.dimensions)
    ]
    return {
        "mesh": mesh_fields(named.mesh),
        "dim_shardings": dimensions,
        "reduction_op": named.reduction.upper() or None,
        **{f"{kind}_axes": axes_fields(axes, named.mesh) for kind, axes in named.sets.items()},
    }
