"""Reading shardings: each is checked, and brought into the form that XLA prints."""

from __future__ import annotations

import math
import re

from hlo_tools.errors import nearest_hint
from hlo_tools.formats.text import lexer
from hlo_tools.formats.text.grammar import parse_piece
from hlo_tools.formats.text.lexer import TextError
from hlo_tools.ir.shapes import braces
from hlo_tools.sharding.forms import Grid, maximal_device, named_sharding
from hlo_tools.sharding.sharding import Sharding

_COMMENT = lexer.pattern(rf"({lexer.STRING})|{lexer.COMMENT}")
_NAMED = re.compile(r"\{\s*(mesh|maximal_mesh|single_device)\[")
# XLA has printed a named sharding that is replicated or unreduced all over without its mesh.
_MESHLESS = re.compile(r"\{(unreduced=(?:max|min)|(?:replicated|unreduced)(?=,))")
_METADATA = re.compile(r"\bmetadata=\s*(?=\{)")
_MAXIMAL_MESH = re.compile(r"^\{\s*(?:maximal_mesh|single_device)\[\s*device_id\s*=\s*-?\d+\s*\]")
_LAST_METADATA = re.compile(r"\s*,?\s*metadata=\s*(?=\{)")
_WHOLE = ("replicated", "manual", "unknown", "unreduced")


def read_sharding(text: str) -> Sharding:
    if not text.startswith("{"):
        raise TextError("a sharding must be in braces", 0, len(text), hint="write it like {devices=[2,1]0,1}")
    text = _COMMENT.sub(lambda found: found[1] or " " * len(found[0]), text)
    position = lexer.after_space(text, 1)
    if text[position] not in "{}":
        return Sharding(_leaf(text))
    leaves = []
    while text[position] == "{":
        end = lexer.group_end(text, position)
        try:
            leaves.append(Sharding(_leaf(text[position:end])))
        except TextError as error:
            raise error.shifted(position) from None
        position = lexer.after_space(text, end)
        position = lexer.after_space(text, position + (text[position] == ","))
    if position != len(text) - 1:
        raise TextError("expected the sharding of a tuple's element, in braces", position)
    return Sharding.tuple_of(leaves)


def _leaf(text: str) -> str:
    if _NAMED.match(text):
        _check_named(text)
        return text
    if found := _MESHLESS.match(text):
        _check_end(text[found.end() :], len(text))
        return text
    metadata = ""
    if found := _METADATA.search(text):
        end = lexer.group_end(text, found.end())
        metadata = f" metadata={text[found.end() : end]}"
        text = text[: found.start()] + " " * (end - found.start()) + text[end:]
    form, group = parse_piece("sharding", text)
    if isinstance(form, int):
        spelled = f"maximal device={form}"
    else:
        spelled = _tiled(form) if isinstance(form, Grid) else _whole(form)
    return f"{{{spelled}{f' {group[0]} {group[1]}' if group else ''}{metadata}}}"


def _check_named(text: str) -> None:
    """This form is kept as written."""
    try:
        named, device = named_sharding(text), maximal_device(text)
    except ValueError:  # an integer of thousands of digits
        named = device = None
    if named is None and device is None:
        example = "write it like {mesh['a'=2,'b'=2], [{'a', ?}, {}]}"
        raise TextError("cannot read this mesh or its axes", 0, len(text), hint=example)
    _check_end(named.rest if named else _MAXIMAL_MESH.sub("", text, count=1), len(text))
    if named is not None:
        for axes in (*named.dimensions, *named.sets.values()):
            if unknown := [axis.name for axis in axes if axis.name not in named.mesh.sizes]:
                hint = nearest_hint(unknown[0], named.mesh.sizes)
                raise TextError(f"the mesh has no axis {unknown[0]!r}", 0, len(text), hint=hint)


def _check_end(rest: str, length: int) -> None:
    """Only metadata may follow the parts of a named sharding, whose whole text has this length."""
    found = _LAST_METADATA.match(rest)
    position = lexer.after_space(rest, lexer.group_end(rest, found.end()) if found else 0)
    if rest[position:] != "}":
        hint = "after the mesh come [dimensions], then replicated=, unreduced=, manual= and metadata=, with commas"
        raise TextError("expected the end of the sharding", length - len(rest) + position, length - 1, hint=hint)


def _whole(word: str) -> str:
    if word not in _WHOLE:
        raise TextError(f"'{word}' is not a kind of sharding", hint=f"use one of {', '.join(_WHOLE)}")
    return str(word)


def _tiled(grid: Grid) -> str:
    count = len(grid.devices) if isinstance(grid.devices, tuple) else grid.devices.count()
    for purpose in grid.purposes:
        _whole(purpose)
    if min(grid.sizes, default=0) < 1 or math.prod(grid.sizes) != count or grid.rank < 0:
        raise TextError(f"{count} devices do not fill a grid of {braces(grid.sizes)}")
    return str(grid)
