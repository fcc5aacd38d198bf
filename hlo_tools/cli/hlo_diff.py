"""The command `hlo-diff`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

import hlo_tools
from hlo_tools.cli import streams
from hlo_tools.cli.command import Status, command
from hlo_tools.cli.flags import (
    AMOUNT,
    accept_rounding,
    array_files,
    debug_options,
    input_format,
    json_report,
    module_choice,
    output_file,
    proof_seconds,
    selection,
    selection_flags,
    switch,
    time_limit,
    top_rows,
)
from hlo_tools.errors import HloError
from hlo_tools.options import Options

if TYPE_CHECKING:
    from rich.console import RenderableType

    from hlo_tools.formats.loaded import Loaded

_ROWS, _ROWS_OF_RUNS = 50, 10
_FOR_RUNS = ("inputs", "abs_error_bound", "rel_error_bound", "accept_rounding")
_NOT_FOR_PROOFS = ("run", "ignore_shape", "html_output", "text_output", *_FOR_RUNS)
_PROOF_SECONDS = 60
_FORMS = ("hlo_text", "hlo_proto", "hlo_module_proto", "hlo_snapshot")


def _module_flag(which: str) -> Callable[[Callable[..., Status]], Callable[..., Status]]:
    """XLA has a flag for each format. Here they are one, since a format is told by content."""
    names = [f"--{which}_{form}" for form in _FORMS]
    return click.option(*names, which, hidden=True)


_NOTES = """
By structure, these count: opcodes, attributes, shapes, layouts and the bits of constants; operands, control edges,
roots and parameter numbers; shardings, frontend attributes and backend configs; the header. The values of two elided
constants do not. The JSON has `same`; the lists `added`, `removed` and `changed`; and the totals `first`, `second` and
`delta`.

With --run, results are the same if they are within the default bounds and rounding explains the difference. If a bound
is given, the bounds alone decide. The JSON has `same`, `is_exact`, `rounding_explains`, `mismatches` and
`first_difference`, with `instruction`, `source`, `operands` and the first module's side as `counterpart`.

A sharded module and its partitioned form are compared on whole arrays, and no first value is named. An elided constant
is taken to be the one that the other module uses in its place, or gets seeded values if both elide it. With no such
counterpart, or with a Python callback whose result is used, the status is 2.

The modules of two folders are paired by name, then by structure, by signature and by order. Each pair is compared
before optimisation and, if that agrees, after it; with --run, on the first snapshot if there is one. The JSON has
`pairs`, `only_in_first` and `only_in_second`. If nothing differs but a pair could not be compared, the status is 2.
"""


@command(
    "hlo-diff",
    example="hlo-diff before.hlo after.hlo\nhlo-opt --passes=algsimp model.hlo | hlo-diff model.hlo -\n"
    "hlo-diff --run before.hlo after.hlo --inputs=batch.npz\nhlo-diff --prove before.hlo after.hlo",
    notes=_NOTES,
)
@click.argument("files", nargs=-1, metavar="FIRST SECOND")
@_module_flag("first")
@_module_flag("second")
@switch("--ignore_shape", help="Shapes and layouts do not count.")
@switch("--run", help="Compare values: run both on the same arguments, and find where the second departs.")
@switch("--prove", help="Prove that the results are the same for all arguments, or find some where they are not.")
@click.option(
    "--dump_path",
    metavar="PATH",
    help="For --prove: the .npz file for a counterexample, or its folder. Default: hlo_diff in the temporary folder.",
)
@array_files("--inputs", "For --run, real arguments: one .npz, or one .npy for each array.")
@click.option("--abs_error_bound", type=AMOUNT, metavar="X", help="For --run. Default: as for run-hlo-module.")
@click.option("--rel_error_bound", type=AMOUNT, metavar="X", help="Likewise.")
@accept_rounding()
@time_limit("each run, or the proof", 300, _PROOF_SECONDS)
@module_choice("all")
@top_rows(f"{_ROWS}, or {_ROWS_OF_RUNS} with --run")
@json_report("Print the report as JSON, with every entry.")
@output_file
@click.option("--text_output", metavar="FILE", help="Also write the tables, with every entry, to this file.")
@click.option("--html_output", metavar="FILE", help="Also write them as a page.")
@switch("--precompute_instruction_dependencies", help="XLA's, and of no effect here.", hidden=True)
@selection_flags
@input_format
@debug_options
def main(files: tuple[str, ...], top: int | None, output: str, options: Options, **flags: Any) -> Status:
    """Compare two modules by structure, ignoring names, order and metadata; or by their values.

    --run compares values on one set of arguments, and --prove on all. Two dump folders are compared module by
    module. XLA's --first_hlo_text, --second_hlo_proto and so on name the two as well, in any format.

    Exit status: 0 they are the same; 1 they differ; 2 bad usage or input; 3 the bug is ours; 4 --prove cannot tell.
    """
    from hlo_tools.cli.comparisons import Comparisons
    from hlo_tools.debug.differential.compare import Bounds
    from hlo_tools.report.diff import diff_page

    paths = [*filter(None, [flags["first"], *files, flags["second"]])]
    are_folders = _check_usage(paths, output, flags)
    if flags["prove"]:
        return _prove(paths, output, options, flags)
    bounds = Bounds(flags["abs_error_bound"], flags["rel_error_bound"])
    comparisons = Comparisons(
        options,
        flags["run"],
        flags["ignore_shape"],
        flags["inputs"],
        bounds,
        flags["accept_rounding"],
        flags["timeout"],
    )
    if are_folders:
        data = comparisons.of_folders(paths[0], paths[1], flags["module"] or "")
    else:
        data = comparisons.of_modules(*(_load(path, flags["inputs"], flags["module"]) for path in paths))
    if flags["text_output"]:
        streams.write_tables(_tables(data, None), flags["text_output"])
    if flags["html_output"]:
        streams.write(diff_page(data), flags["html_output"])
    if flags["as_json"]:
        streams.write_json(data, output)
    else:
        rows = _ROWS_OF_RUNS if flags["run"] else _ROWS
        streams.write_tables(_tables(data, rows if top is None else top or None), output)
    if are_folders and not data["same"] and not _folders_differ(data):
        raise HloError("some modules could not be compared, so a difference is not ruled out")
    return Status.FINE if data["same"] else Status.DIFFERENT


def _prove(paths: list[str], output: str, options: Options, flags: dict[str, Any]) -> Status:
    from hlo_tools.cli.proofs import STATUSES, counterexample_path, prove_modules, worst_outcome
    from hlo_tools.report.proofs import verdict_lines

    saved = counterexample_path(flags["dump_path"])
    streams.refuse_overwriting([str(saved)], paths)
    first, second = (_load(path, (), flags["module"]).module for path in paths)
    data = prove_modules(first, second, options, proof_seconds(flags["timeout"], _PROOF_SECONDS), saved)
    if flags["as_json"]:
        streams.write_json(data, output)
    else:
        streams.write_texts(["\n".join(verdict_lines(data))], output)
    return STATUSES[worst_outcome([data])]


def _check_usage(paths: list[str], output: str, flags: dict[str, Any]) -> bool:
    """Whether the two are folders."""
    if len(paths) != 2:
        raise click.UsageError(f"give two modules or two dump folders, not {len(paths)}")
    if paths == [streams.STANDARD] * 2:
        raise click.UsageError("only one module can come from standard input")
    outputs = [output, flags["text_output"], flags["html_output"]]
    if flags["as_json"] and output == streams.STANDARD and outputs.count(output) > 1:
        raise click.UsageError("only one of --json and an output file named - can have stdout")
    folders = [path for path in paths if path != streams.STANDARD and os.path.isdir(path)]
    are_folders = bool(folders)
    if are_folders and (other := next((path for path in paths if path not in folders), None)):
        raise click.UsageError(f"{folders[0]} is a folder, but {other} is not")
    refusals = dict.fromkeys(["ignore_shape", "html_output"], "does not go with --run") if flags["run"] else {}
    refusals |= {} if flags["run"] else dict.fromkeys(_FOR_RUNS, "needs --run")
    refusals |= dict.fromkeys(_NOT_FOR_PROOFS, "does not go with --prove") if flags["prove"] else {}
    refusals |= {} if flags["prove"] else {"dump_path": "needs --prove"}
    refusals |= dict.fromkeys(["html_output", "prove"], "is not for folders") if are_folders else {}
    for name, reason in refusals.items():
        if flags[name] or isinstance(flags[name], float):  # a bound may be 0
            raise click.UsageError(f"--{name} {reason}")
    streams.refuse_overwriting(outputs, [*paths, *flags["inputs"]])
    return are_folders


def _tables(data: dict[str, Any], top: int | None) -> Iterable[RenderableType]:
    from hlo_tools.report.diff import diff_tables
    from hlo_tools.report.folder_diff import folder_tables
    from hlo_tools.report.run_diff import run_tables

    if "pairs" in data:
        return folder_tables(data, lambda pair: _tables(pair, top), top)
    return run_tables(data, top) if "mismatches" in data else diff_tables(data, top)


def _folders_differ(data: dict[str, Any]) -> bool:
    return bool(data["only_in_first"] or data["only_in_second"]) or any(x["same"] is False for x in data["pairs"])


def _load(path: str, inputs: tuple[str, ...], wanted: str | None) -> Loaded:
    from hlo_tools import formats
    from hlo_tools.formats.module_choice import choose_loaded

    held = choose_loaded(formats.load_all(path, selection(inputs)), wanted)
    if len(held) != 1:
        raise HloError(
            f"{path} holds {len(held)} modules, and hlo-diff compares one with one", hint="--module picks one"
        )
    hlo_tools.verify(held[0].module)
    return held[0]
