"""The command `hlo-diff`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import hlo_tools
from hlo_tools.cli import streams
from hlo_tools.cli.command import Status, command
from hlo_tools.cli.flags import input_format, json_report, output_file, selection, selection_flags, switch, top_rows
from hlo_tools.errors import HloError

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module

_ROWS = 50
_FORMS = ("hlo_text", "hlo_proto", "hlo_module_proto", "hlo_snapshot")


def _module_flag(which: str) -> Callable[[Callable[..., Status]], Callable[..., Status]]:
    """XLA has a flag for each format. Here they are one, since a format is told by content."""
    names = [f"--{which}_{form}" for form in _FORMS]
    return click.option(*names, which, hidden=True)


@command("hlo-diff", example="hlo-diff before.hlo after.hlo\nhlo-opt --passes=algsimp model.hlo | hlo-diff model.hlo -")
@click.argument("files", nargs=-1, metavar="FIRST SECOND")
@_module_flag("first")
@_module_flag("second")
@switch("--ignore_shape", help="Shapes and layouts do not count.")
@top_rows(f"{_ROWS}")
@json_report("Print the report as JSON, with every entry.")
@output_file
@click.option("--text_output", metavar="FILE", help="Also write the tables, with every entry, to this file.")
@click.option("--html_output", metavar="FILE", help="Also write them as a page.")
@switch("--precompute_instruction_dependencies", help="XLA's, and of no effect here.", hidden=True)
@selection_flags
@input_format
def main(files: tuple[str, ...], top: int | None, output: str, **flags: Any) -> Status:
    """Compare two modules by structure, ignoring names, order and metadata.

    XLA's --first_hlo_text, --second_hlo_proto and so on name the two as well, in any format.

    Exit status: 0 they are the same; 1 they differ; 2 bad usage or input; 3 the bug is ours.
    """
    from hlo_tools.report.diff import diff_data, diff_page, diff_tables

    paths = [*filter(None, [flags["first"], *files, flags["second"]])]
    if len(paths) != 2:
        raise click.UsageError(f"give two modules, not {len(paths)}")
    if paths == [streams.STANDARD] * 2:
        raise click.UsageError("only one module can come from standard input")
    outputs = [output, flags["text_output"], flags["html_output"]]
    if flags["as_json"] and output == streams.STANDARD and outputs.count(output) > 1:
        raise click.UsageError("only one of --json and an output file named - can have stdout")
    streams.refuse_overwriting(outputs, paths)
    data = diff_data(_load(paths[0]), _load(paths[1]), ignore_shape=flags["ignore_shape"])
    if flags["text_output"]:
        streams.write_tables(diff_tables(data), flags["text_output"])
    if flags["html_output"]:
        streams.write(diff_page(data), flags["html_output"])
    if flags["as_json"]:
        streams.write_json(data, output)
    else:
        streams.write_tables(diff_tables(data, _ROWS if top is None else top or None), output)
    return Status.FINE if data["same"] else Status.DIFFERENT


def _load(path: str) -> Module:
    from hlo_tools import formats

    held = formats.load_all(path, selection())
    if len(held) != 1:
        raise HloError(f"{path} holds {len(held)} modules, and hlo-diff compares one with one")
    hlo_tools.verify(held[0].module)
    return held[0].module
