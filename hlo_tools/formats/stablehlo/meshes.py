"""Reading Shardy's meshes and shardings. Each distinct text in a file is parsed once."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

from hlo_tools.errors import HloError, Source
from hlo_tools.formats.stablehlo.attributes import integers
from hlo_tools.formats.stablehlo.grammar import parse_inside
from hlo_tools.formats.stablehlo.lexer import File, Token, unquoted
from hlo_tools.ir.strings import unquote
from hlo_tools.sharding.forms import NamedSharding
from hlo_tools.sharding.mesh import Axes, Axis, Mesh
from hlo_tools.sharding.shardy import AxisNames

T = TypeVar("T")
MeshLookup = Callable[[str], Any]  # from the name of a mesh to the attribute that declares it


def _once_per_text(read: Callable[[Token], T]) -> Callable[[Token], T]:
    @wraps(read)
    def cached(token: Token) -> T:
        known, key = token.file.meanings, f"{read.__name__} {token.text}"
        if key not in known:
            known[key] = read(token)
        found: T = known[key]
        return found

    return cached


@lru_cache(1 << 12)
def parse_attribute(text: str) -> Any:
    """An MLIR attribute that HLO carries as the value of a frontend attribute. Callers share the result."""
    if '\\"' in text and '"' not in text.replace('\\"', ""):  # older versions of JAX escape it twice
        text = unquote(f'"{text}"')
    file = File(Source("attribute", f"<{text}>"))
    values = parse_inside("clauses", Token("ANGLED", file, 0, len(text) + 2, inside=1))
    if len(values) != 1:
        raise HloError(f"cannot read {text!r}")
    return values[0]


def read_shardings(meshes: MeshLookup, value: Any) -> list[NamedSharding]:
    """Those of one value, of a list, or of #sdy.sharding_per_value<[...]>."""
    if isinstance(value, Token) and value.inside and value.head == "#sdy.sharding_per_value":
        value = next(iter(_clauses(value)), [])
    return [_sharding(meshes, _angled(token)) for token in (value if isinstance(value, list) else [value])]


def manual_axes(value: Any) -> AxisNames:
    if isinstance(value, Token) and value.type == "ANGLED" and value.inside:  # #sdy<manual_axes{"x"}>
        value = next(reversed(_clauses(value)), None)
    if not isinstance(value, dict):
        raise HloError('manual_axes must look like {"x", "y"}')
    return frozenset(value)


@_once_per_text
def _clauses(token: Token) -> Any:
    return parse_inside("clauses", token)


def _angled(value: Any) -> Token:
    if not isinstance(value, Token) or value.type != "ANGLED":
        raise HloError('expected a sharding like <@mesh, [{"x"}, {}]>, on a mesh like <["x"=2]>')
    return value


def _sharding(meshes: MeshLookup, token: Token) -> NamedSharding:
    """The mesh is looked up each time, since the modules of one file may give a name to different meshes."""
    mesh, sharding = _mesh_and_axes(token)
    if mesh.type == "SYMBOL":
        mesh = meshes(unquoted(mesh.text[1:]))
    return sharding._replace(mesh=read_mesh(_angled(mesh)))


@_once_per_text
def _mesh_and_axes(token: Token) -> tuple[Token, NamedSharding]:
    """The mesh or its name, still unread, and the rest of the sharding."""
    mesh, dimensions, *sets = parse_inside("sharding", token)
    reduction, unreduced = dict(sets).get("unreduced", ("", []))
    return mesh, NamedSharding(
        Mesh(()),
        dimensions=tuple(_axes(axes) for axes, _ in dimensions),
        open_dimensions=tuple(d for d, (axes, _) in enumerate(dimensions) if None in axes),
        unreduced=_axes(unreduced),
        reduction=reduction,
        priorities=tuple(_priority(word) for _, word in dimensions),
    )


def _priority(word: Token | None) -> int:
    if word is not None and not re.fullmatch(r"p[0-9]{1,18}", word.text):
        raise word.error("a dimension's priority must look like p1")
    return 0 if word is None else int(word.text[1:])


def _axes(listed: list[Axis | None]) -> Axes:
    """Without the None that stands for the `?` of an open dimension."""
    axes = tuple(axis for axis in listed if axis)
    integers("a part of an axis", [n for axis in axes for n in axis[1:] if n is not None])
    return axes


@_once_per_text
def read_mesh(token: Token) -> Mesh:
    axes, ids = parse_inside("mesh", token)
    mesh = Mesh.of(dict(axes or []), integers("device_ids", ids.value) if ids else ())
    if not all(isinstance(size, int) and size > 0 for _, size in mesh.axes):
        raise token.error("the sizes of a mesh's axes must be positive integers")
    if len(mesh.device_ids) not in (0, mesh.devices):
        raise token.error(f"the mesh has {mesh.devices} devices, but lists {len(mesh.device_ids)}")
    return mesh
