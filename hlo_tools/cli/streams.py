"""Where a command's input comes from and its output goes: data to stdout or a file, all else to stderr."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hlo_tools.errors import HloError
from hlo_tools.formats.output_files import STANDARD as STANDARD
from hlo_tools.formats.output_files import abandon as abandon
from hlo_tools.formats.output_files import check_folder, replace_file, writing_to_stdout
from hlo_tools.formats.output_files import check_writable as check_writable
from hlo_tools.report.terminal import printable

if TYPE_CHECKING:
    from rich.console import RenderableType


def replace_closed() -> None:
    """Python gives None for a stream that the parent closed. Such an input is empty, and such output is lost."""
    for name, mode in (("stdin", "r"), ("stdout", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115  (it stays open until the process ends)


def input_path(path: str | None) -> str:
    """With no file, the input is what is piped in."""
    if path is None and sys.stdin.isatty():
        raise click.UsageError("no input: name a file, or pipe a module in")
    return STANDARD if path is None else path


def say(message: str, colour: str | None = None) -> None:
    """Tell the user something. click drops the colour unless stderr is a terminal."""
    try:
        click.secho(printable(message), fg=None if os.environ.get("NO_COLOR") else colour, err=True)
    except OSError as error:
        abandon(sys.stderr)
        if isinstance(error, BrokenPipeError):  # otherwise the work goes on: a full log is no reason to lose it
            raise


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


def write(content: str | bytes, path: str = STANDARD) -> None:
    """Text is UTF-8 whatever the locale, so that a module reads back the same anywhere."""
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    if path != STANDARD:
        replace_file(path, data)
        return
    if sys.stdout.isatty() and isinstance(content, bytes):
        raise HloError("binary output would garble the terminal", hint="name a file, or use a pipe")
    rest = memoryview(data)
    with writing_to_stdout():
        while rest:  # an unbuffered stream may take only a part
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.buffer.flush()


def write_texts(texts: Iterable[str], path: str = STANDARD) -> None:
    """With an empty line between them."""
    write("\n".join(text.rstrip("\n") + "\n" for text in texts), path)


def write_json(data: object, path: str = STANDARD) -> None:
    import json

    write(json.dumps(data, indent=2, allow_nan=False) + "\n", path)


def write_tables(parts: Iterable[RenderableType], path: str = STANDARD) -> None:
    from hlo_tools.report.tables import render

    if path == STANDARD and sys.stdout.isatty():
        write(render(parts, width=os.get_terminal_size().columns, colour=not os.environ.get("NO_COLOR")))
    else:
        write(render(parts), path)


def refuse_overwriting(outputs: Iterable[str | None], inputs: Iterable[str]) -> None:
    """A report must not take the place of the module that it is about."""
    read = {os.path.realpath(path) for path in inputs if path != STANDARD and os.path.isfile(path)}
    for path in outputs:
        if path and path != STANDARD and os.path.realpath(path) in read:
            raise HloError(f"{path} is an input, and would be overwritten", hint="name another output")


def check_makeable(folder: Path) -> None:
    """Like `check_writable`, for a folder that is made, with its parents, once there is something for it."""
    check_folder(next(x for x in (folder, *folder.absolute().parents) if os.path.exists(x)), str(folder))
