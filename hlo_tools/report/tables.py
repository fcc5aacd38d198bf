"""Tables for the terminal. Cells are always plain text, never rich's markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from hlo_tools.report.terminal import printable

_UNLIMITED_WIDTH = 10_000
_LONGEST_PATH = 26
_LONGEST_ARGUMENT = 60


def plain(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(str(value)), style=style)


def heading(answer: str, details: str) -> Text:
    return Text.assemble(plain(answer, "bold"), "\n" * bool(details), plain(details))


def note(text: str) -> Text:
    return plain(text, "dim")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Sequence[str] = ()) -> Table:
    """The columns whose headings are in `numeric` align to the right."""
    columns = [Column(x, justify="right" if x in numeric else "left", overflow="fold") for x in headings]
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def render(parts: Iterable[RenderableType], *, width: int | None = None, colour: bool = False) -> str:
    """The parts, with an empty line between them. With no width, no line is wrapped."""
    out = io.StringIO()
    console = Console(file=out, width=width or _UNLIMITED_WIDTH, height=1, color_system="standard" if colour else None)
    for part in parts:
        console.print(part)
        console.print()
    return "\n".join(line.rstrip() for line in out.getvalue().split("\n")).rstrip() + "\n"


def size_text(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power else f"{nbytes} B"


def count_text(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 6)
    return f"{count / 1000**power:.1f} {'kMGTPE'[power - 1]}" if power else str(count)


def source_text(source: str | None) -> str:
    """A path loses the working folder, and a long one its first folders. A line end in it starts no row."""
    with suppress(OSError):  # the working folder may be gone
        source = source and source.removeprefix(f"{Path.cwd()}/")
    if source and "[" in source and not source.rpartition(":")[2].isdigit():  # an argument, such as params['a/b']
        name, half = source.replace("\n", "\\n"), _LONGEST_ARGUMENT // 2
        return name if len(name) <= _LONGEST_ARGUMENT else f"{name[: half - 1]}…{name[-half:]}"
    parts = (source or "").replace("\n", "\\n").split("/")
    kept = len(parts)
    while kept > 1 and len("/".join(parts[-kept:])) > _LONGEST_PATH:
        kept -= 1
    return "…/" * (kept < len(parts)) + "/".join(parts[-kept:])
