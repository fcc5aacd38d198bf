"""The command `hlo-tune`."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import hlo_tools
from hlo_tools.cli import streams
from hlo_tools.cli.command import Status, command
from hlo_tools.cli.flags import (
    AMOUNT,
    array_files,
    debug_options,
    input_format,
    json_report,
    selection,
    selection_flags,
    switch,
)
from hlo_tools.errors import HloError
from hlo_tools.options import Options, TextFile

if TYPE_CHECKING:
    from hlo_tools.debug.measuring.benchmark import Workload
    from hlo_tools.platforms.autotune.results import Results


@command(
    "hlo-tune",
    example="hlo-tune model.hlo --seconds=2 -o tuned.json\n"
    "run-hlo-module --platform=cpu --autotune_results=tuned.json model.hlo",
)
@click.argument("files", nargs=-1, metavar="MODULE...")
@click.option("--seconds", type=AMOUNT, default=60, metavar="N", help="The budget for each module. Default: 60.")
@click.option(
    "-o", "--output", default="tuned.json", metavar="FILE", help="The results to add to. Default: tuned.json."
)
@click.option("--platform", default="cpu", metavar="NAME", help="cpu (the default) or cuda.")
@switch("--allow_reordering", help="Also try other splits of sums, which change how results round.")
@array_files("--inputs", "Real arguments: one .npz, or one .npy for each array. Default: fake ones.")
@json_report()
@selection_flags
@input_format
@debug_options
def main(files: tuple[str, ...], output: str, options: Options, **flags: Any) -> Status:
    """Search for the schedules and passes with which each module runs quickest on this machine, and keep them.

    Give the file to any command as --autotune_results=FILE. A MODULE that is such a file is merged into the output.
    Ctrl-C keeps the best so far.

    Exit status: 0 fine, even if nothing was gained; 2 bad usage or input; 3 the bug is ours; 130 interrupted.
    """
    from hlo_tools.debug.tuning.search import Search
    from hlo_tools.debug.tuning.trials import Subject
    from hlo_tools.platforms.autotune.results import add_to_file, read_results, stored_results
    from hlo_tools.platforms.registry import find
    from hlo_tools.report.tuning import contents_text, progress_bar, tuning_data, tuning_tables

    _check_usage(output, options, flags)
    given, paths = _split(files or (streams.input_path(None),))
    streams.refuse_overwriting([output], [*paths, *flags["inputs"]])
    known, platform = stored_results(output), find(flags["platform"])
    subjects = [Subject(x, platform, options) for path in paths for x in _workloads(path, flags["inputs"], options)]
    if (given := read_results(options.autotune_results) | given).entries or not subjects:
        known = add_to_file(output, given)
    outcomes, interrupted = [], False
    try:
        for subject in subjects:
            with progress_bar(subject.workload.module.name, flags["seconds"], sys.stderr) as report:
                outcome = Search(subject, flags["seconds"], known, flags["allow_reordering"], report=report).run()
                known = add_to_file(output, outcome.results, outcome.dropped)
            outcomes.append(outcome)
            if interrupted := outcome.interrupted:
                break
    except KeyboardInterrupt:  # before a search had anything to keep
        interrupted = True
    if flags["as_json"]:
        streams.write_json(tuning_data(outcomes, interrupted=interrupted))
    elif outcomes:
        streams.write_tables(tuning_tables(outcomes))
    streams.say(contents_text(output, known))
    return Status.INTERRUPTED if interrupted else Status.FINE


def _check_usage(output: str, options: Options, flags: dict[str, Any]) -> None:
    if not 0 < flags["seconds"] < math.inf:
        raise click.UsageError("--seconds must be a finite number above 0")
    if output == streams.STANDARD:
        raise click.UsageError("the results are added to a file, so -o cannot be -")
    if options.schedules:
        raise click.UsageError("--schedules does not go with hlo-tune, which chooses them")
    if flags["platform"] == "cuda-sim":
        raise HloError("the simulator has no clock to tune by", hint="use --platform=cuda, on a GPU")
    streams.check_writable(output)


def _split(files: tuple[str, ...]) -> tuple[Results, list[str]]:
    """What the files of results hold, and the paths of the others."""
    from hlo_tools.platforms.autotune.results import Results, holds_results, read_results

    results, others = Results(), []
    for path in files:
        if path != streams.STANDARD and os.path.isfile(path) and holds_results(_start_of(path)):
            results |= read_results(TextFile.read(path))
        else:
            others.append(path)
    return results, others


def _start_of(path: str) -> str:
    with open(path, "rb") as stream:
        return stream.read(4096).decode("utf-8-sig", errors="replace")


def _workloads(path: str, inputs: tuple[str, ...], options: Options) -> Iterator[Workload]:
    from hlo_tools import formats
    from hlo_tools.debug.arguments.fake import fill_elided_constants
    from hlo_tools.debug.execution.devices import first_arguments
    from hlo_tools.debug.measuring.benchmark import Workload

    for loaded in formats.load_all(path, selection(inputs)):
        hlo_tools.verify(module := loaded.module)
        for remark in (*module.remarks, *fill_elided_constants(module)):  # only the time counts, even with real inputs
            streams.warn(remark)
        yield Workload(module, first_arguments(loaded, inputs, options, streams.warn), options)
