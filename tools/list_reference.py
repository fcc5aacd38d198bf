"""Rewrite docs/flags.md from `--help`, and docs/schedules.md from the dataclasses: `python -m tools.list_reference`.

A field's meaning is the comment above it or at the end of its line.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import itertools
import json
import pkgutil
import re
import tomllib
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from hlo_tools.backend.cpu import kernels as cpu_kernels
from hlo_tools.backend.gpu import kernels as gpu_kernels
from hlo_tools.backend.schedules import Schedule
from hlo_tools.cli.command import usage
from hlo_tools.options import Options
from tools.pages import DOCS, filled, table


def _paragraphs(text: str) -> str:
    """Each on one line, with flags marked as code, since Markdown would take their `_` and `*` for emphasis."""
    joined = "\n\n".join(" ".join(part.split()) for part in text.strip().split("\n\n"))
    pieces = joined.split("`")
    pieces[::2] = [re.sub(r"(?<![\w-])--[a-z][\w*-]*(?:=\w+)?", r"`\g<0>`", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def _flag_rows(command: click.Command) -> list[tuple[str, str]]:
    shown = [x for x in command.params if isinstance(x, click.Option) and not x.hidden]
    return [(f"`{usage(flag)}`", _paragraphs(flag.help or "")) for flag in shown]


def _commands() -> str:
    scripts = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["project"]["scripts"]
    commands = [pkgutil.resolve_name(target) for target in dict.fromkeys(scripts.values())]
    rows = {command: _flag_rows(command) for command in commands}
    most = [row for row in rows[commands[0]] if sum(row in others for others in rows.values()) > len(commands) / 2]
    sections = ["## Most commands", table(["Flag", "Meaning"], most).rstrip()]
    for command in commands:
        own = table(["Flag", "Meaning"], [row for row in rows[command] if row not in most]).rstrip()
        notes = command.epilog.partition("\b")[0]
        sections += [f"## {command.name}", own, _paragraphs(notes)]
    return "\n\n".join(filter(None, sections)) + "\n"


def _comments(cls: type) -> dict[str, str]:
    """By field, for the class and those that it derives from."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        lines = inspect.getsource(base).splitlines()
        for node in ast.walk(ast.parse("\n".join(lines))):
            if isinstance(node, ast.AnnAssign):
                above = itertools.takewhile(lambda line: line.startswith("    # "), reversed(lines[: node.lineno - 1]))
                commented = [*reversed(list(above)), lines[node.lineno - 1]]
                comment = " ".join(line.partition("  # ")[2] for line in commented).strip(" .")
                found[ast.unparse(node.target)] = comment and f"{comment[0].upper()}{comment[1:]}."
    return found


def _debug_options() -> str:
    comments = _comments(Options)
    flags = [x for x in dataclasses.fields(Options) if x.name.startswith("xla_")]
    return table(["Flag", "Default", "Meaning"], [(f"`--{x.name}`", _default(x), comments[x.name]) for x in flags])


def _default(field: dataclasses.Field[Any]) -> str:
    return "" if field.default in (dataclasses.MISSING, "") else f"`{json.dumps(field.default)}`"


def _type(hint: Any) -> str:
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is typing.Literal:
        return " or ".join(f"`{word}`" for word in parts)
    if typing.get_origin(hint) is tuple:
        return f"list of {_type(parts[0])}"
    return " or ".join(map(_type, parts)) or ("null" if hint is type(None) else _name(hint))


def _name(cls: type) -> str:
    return f"`{cls.kind}`" if issubclass(cls, Schedule) else cls.__name__


def _classes_in(hints: Iterable[Any]) -> Iterator[type]:
    """The dataclasses among these types, each followed by those in its fields."""
    for hint in hints:
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield hint
            yield from _classes_in(typing.get_type_hints(hint).values())
        yield from _classes_in(typing.get_args(hint))


def _schedules(kinds: Iterable[type[Schedule]]) -> str:
    sections = []
    for cls in dict.fromkeys(_classes_in(kinds)):
        hints, comments = typing.get_type_hints(cls), _comments(cls)
        rows = [(f"`{x.name}`", _type(hints[x.name]), _default(x), comments[x.name]) for x in dataclasses.fields(cls)]
        is_written = not (about := inspect.getdoc(cls) or "").startswith(f"{cls.__name__}(")  # else it is a signature
        heading = f"{'###' if issubclass(cls, Schedule) else '####'} {_name(cls)}"
        sections += [heading, about * is_written, table(["Field", "Type", "Default", "Meaning"], rows).rstrip()]
    return "\n\n".join(filter(None, sections)) + "\n"


def pages() -> dict[Path, str]:
    """The pages as they should be."""
    parts = {
        "commands": _commands(),
        "options": _debug_options(),
        "cpu": _schedules(cpu_kernels.schedule_kinds()),
        "gpu": _schedules(gpu_kernels.SCHEDULE_KINDS),
    }
    return {page: filled(page, parts) for page in (DOCS / "flags.md", DOCS / "schedules.md")}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
