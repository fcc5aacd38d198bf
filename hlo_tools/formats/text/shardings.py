"""Reading shardings. One over a mesh prints as it was written, and any other as XLA would print it."""

from __future__ import annotations

import re
from functools import lru_cache

from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.formats.text import lexer
from hlo_tools.formats.text.grammar import parse_piece
from hlo_tools.formats.text.lexer import TextError
from hlo_tools.ir.strings import inner_groups
from hlo_tools.sharding.device_order import DeviceOrder, IotaOrder
from hlo_tools.sharding.forms import KINDS, Maximal, NamedSharding, ShardingForm, TileAssignment, Uniform
from hlo_tools.sharding.mesh import Axes, Axis, Mesh
from hlo_tools.sharding.sharding import ShardGroup, Sharding

_COMMENT = lexer.pattern(rf"({lexer.STRING})|{lexer.COMMENT}")
_HAS_MESH = re.compile(r"\{\s*(mesh|maximal_mesh|single_device)\[")
# XLA has printed a named sharding that is replicated or unreduced all over without its mesh.
_MESHLESS = re.compile(r"\{(?:(unreduced)=(max|min)|(replicated|unreduced)(?=,))")
_METADATA = re.compile(r"\bmetadata=\s*(?=\{)")

# The parts of a sharding over a mesh. Few modules have one, so `re` compiles them on first use.
_MAXIMAL_MESH = r"\{\s*(maximal_mesh|single_device)\[\s*device_id\s*=\s*(-?\d+)\s*\]"
_NAME = r"""(?:'[^']*'|"[^"]*")"""
_ORDER = r"(?:\[(?P<dims>[^\]]*)\](?:T\((?P<transposition>[^)]*)\))?|(?P<ids>[-\d,\s]*))"
_MESH = rf"\{{?\s*mesh\[(?P<axes>(?:{_NAME}|[^\]])*+)\](?:\s*,\s*device_ids=\({_ORDER}\))?"
_AXIS = rf"({_NAME})(?:\s*:\s*\((\d+)\)(\d+))?"
_AXES = rf"\{{(?:{_NAME}|[^}}])*+\}}"
_DIMENSION = rf"\{{\s*(?:{_AXIS}\s*(?:,\s*|(?=\}})))*\??\s*\}}"
_DIMENSIONS = rf"\s*,?\s*\[((?:[\s,]|{_AXES})*+)\]"
_AXIS_SET = rf"\s*,\s*(replicated|unreduced|manual)\b(?:\s*=\s*(sum|max|min|(?=\{{))\s*({_AXES})?)?"
_LAST_METADATA = r"\s*,?\s*metadata=\s*(?=\{)"


@lru_cache(1 << 12)
def read_sharding(text: str) -> Sharding:
    if not text.startswith("{"):
        raise TextError("a sharding must be in braces", 0, len(text), hint="write it like {devices=[2,1]0,1}")
    text = _COMMENT.sub(lambda found: found[1] or " " * len(found[0]), text)
    position = lexer.after_space(text, 1)
    if text[position] not in "{}":
        return _leaf(text)
    leaves = []
    while text[position] == "{":
        end = lexer.group_end(text, position)
        try:
            leaves.append(_leaf(text[position:end]))
        except TextError as error:
            raise error.shifted(position) from None
        position = lexer.after_space(text, end)
        position = lexer.after_space(text, position + (text[position] == ","))
    if position != len(text) - 1:
        raise TextError("expected the sharding of a tuple's element, in braces", position)
    return Sharding.tuple_of(leaves)


@lru_cache(1 << 12)
def _leaf(text: str) -> Sharding:
    if _HAS_MESH.match(text):
        return _with_mesh(text)
    if found := _MESHLESS.match(text):
        form = Uniform(found[1] or found[3], found[2] or "")
        return Sharding(form, None, _last_metadata(text, found.end()), spelling=text)
    return _without_mesh(text)


def _without_mesh(text: str) -> Sharding:
    written = ""  # the metadata, which the grammar does not read
    if found := _METADATA.search(text):
        end = lexer.group_end(text, found.end())
        written = text[found.end() : end]
        text = text[: found.start()] + " " * (end - found.start()) + text[end:]
    parsed, listed = parse_piece("sharding", text)
    form, group = _checked(parsed), listed and ShardGroup(listed[0].removeprefix("shard_"), listed[1])
    bare = Sharding(form, group)
    return Sharding(form, group, _notes(written), f"{bare.text[:-1]} metadata={written}}}") if written else bare


def _checked(parsed: int | str | TileAssignment) -> ShardingForm:
    if isinstance(parsed, int):
        return Maximal(parsed)
    if isinstance(parsed, str):
        return Uniform(_kind(parsed))
    tiles = parsed._replace(last_tile_dims=tuple(map(_kind, parsed.last_tile_dims)))
    try:
        tiles.check()
    except HloError as error:
        raise TextError(error.message) from None
    return tiles.canonical()


def _kind(word: str) -> str:
    if word not in KINDS:
        raise TextError(f"'{word}' is not a kind of sharding", hint=f"use one of {', '.join(KINDS)}")
    return str(word)


def _notes(written: str) -> tuple[str, ...]:
    """The content of `{op_name="a"}`, or of each element of `{{op_name="a"}, {op_name="b"}}`."""
    groups = inner_groups(written) if written[1:].lstrip().startswith("{") else [written]
    return tuple(group[1:-1] for group in groups)


def _with_mesh(text: str) -> Sharding:
    try:
        parsed = _maximal_mesh(text) or _named(text)
    except ValueError:  # an integer of thousands of digits
        parsed = None
    if parsed is None:
        example = "write it like {mesh['a'=2,'b'=2], [{'a', ?}, {}]}"
        raise TextError("cannot read this mesh or its axes", 0, len(text), hint=example)
    form, end = parsed
    metadata = _last_metadata(text, end)
    if isinstance(form, NamedSharding):
        sizes = form.mesh.sizes
        for axes in (*form.dimensions, *form.axis_sets.values()):
            if unknown := [axis.name for axis in axes if axis.name not in sizes]:
                hint = nearest_hint(unknown[0], sizes)
                raise TextError(f"the mesh has no axis {unknown[0]!r}", 0, len(text), hint=hint)
    return Sharding(form, None, metadata, spelling=text)


def _last_metadata(text: str, start: int) -> tuple[str, ...]:
    """Only metadata and the closing brace may follow a named sharding's parts, which end at `start`."""
    found = re.compile(_LAST_METADATA).match(text, start)
    end = lexer.group_end(text, found.end()) if found else start
    if text[(position := lexer.after_space(text, end)) :] != "}":
        hint = "after the mesh come [dimensions], then replicated=, unreduced=, manual= and metadata=, with commas"
        raise TextError("expected the end of the sharding", position, len(text) - 1, hint=hint)
    return _notes(text[found.end() : end]) if found else ()


def _maximal_mesh(text: str) -> tuple[ShardingForm, int] | None:
    """The form, and where its text ends."""
    found = re.match(_MAXIMAL_MESH, text)
    return (Maximal(int(found[2]), found[1]), found.end()) if found else None


def _named(text: str) -> tuple[ShardingForm, int] | None:
    """The form, and where its text ends."""
    mesh, position = leading_mesh(text)
    if mesh is None:
        return None
    dimensions = []
    if listed := re.compile(_DIMENSIONS).match(text, position):
        dimensions, position = re.findall(_AXES, listed[1]), listed.end()
    if not all(re.fullmatch(_DIMENSION, axes) for axes in dimensions):
        return None
    sets: dict[str, Axes] = dict.fromkeys(("replicated", "unreduced", "manual"), ())
    reduction = ""
    while entry := re.compile(_AXIS_SET).match(text, position):
        implied = () if entry[1] == "replicated" else mesh.whole_axes
        sets[entry[1]] = _axes_of(mesh, entry[3]) if entry[3] else implied
        reduction, position = entry[2] or reduction, entry.end()
    splits = tuple(_axes_of(mesh, axes) for axes in dimensions)
    is_open = tuple(d for d, axes in enumerate(dimensions) if "?" in re.sub(_AXIS, "", axes))
    replicated, unreduced, manual = sets.values()
    return NamedSharding(mesh, splits, is_open, replicated, unreduced, manual, reduction), position


def _axes_of(mesh: Mesh, text: str) -> Axes:
    """An axis may be given by its number in the mesh."""
    names = {str(number): name for number, name in enumerate(mesh.sizes) if str(number) not in mesh.sizes}
    return tuple(axis._replace(name=names.get(axis.name, axis.name)) for axis in read_axes(text))


def leading_mesh(text: str) -> tuple[Mesh | None, int]:
    """The mesh that a sharding or some replica groups start with, and where its text ends."""
    if not (found := re.match(_MESH, text)):
        return None, 0
    sizes = {name[1:-1]: int(size) for name, size in re.findall(rf"({_NAME})\s*=\s*(\d+)", found["axes"])}
    dims = _integers(found["dims"])
    order: DeviceOrder = IotaOrder.of(dims, _integers(found["transposition"])) if dims else _integers(found["ids"])
    return Mesh.of(sizes, order), found.end()


def read_axes(text: str) -> Axes:
    listed = re.findall(_AXIS, text)
    return tuple(Axis(name[1:-1], int(before or 1), int(size) if size else None) for name, before, size in listed)


def _integers(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text or "")))
