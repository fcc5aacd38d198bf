"""The command `hlo-dump`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from hlo_tools.cli import streams
from hlo_tools.cli.command import Status, command
from hlo_tools.cli.flags import (
    debug_options,
    input_format,
    json_report,
    module_choice,
    output_file,
    selection,
    selection_flags,
    switch,
    top_rows,
)
from hlo_tools.cli.quantities import BYTES, FLOPS
from hlo_tools.formats.selection import SizesNeeded
from hlo_tools.options import Options

if TYPE_CHECKING:
    from hlo_tools.report.views.request import Report, Request


class View(NamedTuple):
    """A function from a Request to a Report, or to the content of a file. It is imported on first use."""

    home: str
    function: str
    help: str

    def __call__(self, request: Request) -> Report | str | bytes:
        made: Report | str | bytes = getattr(importlib.import_module(self.home), self.function)(request)
        return made


_VIEWS = {
    "summary": View("hlo_tools.report.views.summary", "summary_view", "signature, opcode counts and sizes"),
    "passes": View("hlo_tools.report.views.passes", "passes_view", "what each pass changed"),
    "cost": View("hlo_tools.report.views.cost", "cost_view", "flops and bytes by source line, layer and instruction"),
    "memory": View(
        "hlo_tools.report.views.memory", "memory_view", "the peak, and what is live there by line and layer"
    ),
    "collectives": View("hlo_tools.report.views.collectives", "collectives_view", "groups and bytes moved"),
    "indexing": View("hlo_tools.report.views.indexing", "indexing_view", "which elements an instruction reads"),
    "graph": View("hlo_tools.report.views.graph", "graph_view", "DOT, or a picture with -o FILE.svg or FILE.png"),
    "html": View("hlo_tools.report.html.page", "html_view", "one page to browse, which works offline"),
}
_BUDGETS = ("max_peak_bytes", "max_flops", "max_collective_bytes")
_VIEW_BY_SUFFIX = {".html": "html", ".dot": "graph", ".svg": "graph", ".png": "graph"}

_VIEW_LIST = "\n".join(f"  {name:13}{view.help}" for name, view in _VIEWS.items())
_HELP = f"""Show a module or a dump folder, or capture a dump. With no view, a folder is listed and a file summarised.

\b
Views:
{_VIEW_LIST}

A budget holds for each module of a file or a folder. A figure that is not known, as with a loop of unknown length,
fails it.

Exit status: 0 fine; 1 a budget is not kept; 2 bad usage or input; 3 the program under --capture failed,
or the bug is ours.
"""

_NOTES = """
With no --module, each module of a file is shown, as a list in JSON. With no --step, a folder's module is shown at its
last step. The steps of a file are those of the cpu platform. --view=passes --step=N prints that step's diff. --platform
may be xla or xla:gpu too.

The keys of the JSON, by view. summary: `opcodes`, `largest`. passes: `steps`. cost: `flops`, `instructions`, `opcodes`,
`sources`, `layers`, `is_lower_bound`, and for custom calls of unknown arithmetic `unknown_calls` and `unknown_targets`.
memory: `basis`, `peak_bytes`, `peak_at`, `curve`, `live`, `sources`, `layers`, `arguments`, `padding`; on our platforms
`arena_bytes` and each thread's `scratch_bytes`; on xla:gpu `device`, with `name`, `memory_bytes` and `fits`.
collectives: `bytes`, `collectives`, `patterns`. indexing: `outputs`.

An entry of `layers` has only its own part, so that they add up. Each instruction or array has a `layer` and a `phase`;
what is outside a gradient has no phase. `is_guess` marks a line that is a neighbour's.

In a budget, k, M, G, T and P are powers of 1000, and Ki, Mi and so on of 1024. Budgets add the keys `within_budget` and
`budgets`, each with `module`, `budget`, `limit`, `value` and `verdict`: within, over, or unknown with a `reason`. A
figure is unknown if a size is unbounded, if it depends on a loop of unknown length or a custom call of unknown
arithmetic, or for collectives if the module is yet to be partitioned.

--capture keeps large constants, turns off JAX's compilation cache, and hands the --xla_* flags to the program. It works
with any version of XLA, and refuses a folder that holds a dump already. The program's output goes to stderr.

In a graph, parameters are orange; dots and convolutions blue; reductions, sorts and scatters purple; collectives red;
control flow and custom calls yellow; data movement green; tuples and constants grey. A root has a double outline. A
picture needs the graph extra and holds at most 3,000 nodes; DOT has no limit.
"""


@command(
    "hlo-dump",
    help=_HELP,
    example="hlo-dump --capture=dump -- python train.py\n"
    "hlo-dump dump --view=memory --module=jit_train_step\n"
    "hlo-dump model.hlo --view=cost --json\n"
    "hlo-dump dump --max_peak_bytes=16GiB --max_flops=1e12",
    notes=_NOTES,
)
@click.argument("words", nargs=-1, metavar="[FILE | FOLDER | -- PROGRAM...]")
@click.option(
    "--view",
    type=click.Choice(list(_VIEWS)),
    metavar="NAME",
    help="What to show: one of the views above. -o FILE.html, .dot, .svg or .png implies its view.",
)
@module_choice("the largest of a folder")
@click.option("--step", metavar="NAME", help="A step's number, or a pass, as the view passes lists them.")
@click.option("--instruction", "--around", metavar="NAME", help="The instruction to look at.")
@click.option("--radius", type=click.IntRange(0), default=3, metavar="N", help="Edges from --around. Default: 3.")
@click.option("--fusions", type=click.Choice(["folded", "open"]), default="folded", help="How a graph draws fusions.")
@click.option("--graph_format", type=click.Choice(["dot", "svg", "png"]), help="Default: by the name after -o.")
@click.option("--platform", metavar="NAME", help="Show the module as this platform compiles it.")
@click.option("--passes", metavar="A,B{option=value}", help="Show the module after these passes.")
@click.option("--max_peak_bytes", type=BYTES, metavar="SIZE", help="A budget for the peak of memory, such as 16GiB.")
@click.option("--max_flops", type=FLOPS, metavar="N", help="A budget for the flops of one run, such as 1e12.")
@click.option("--max_collective_bytes", type=BYTES, metavar="SIZE", help="A budget for what a device sends in one run.")
@top_rows("10 in most tables, and all in JSON")
@output_file
@json_report()
@click.option("--capture", metavar="FOLDER", help="Run the program after -- so that XLA dumps into this folder.")
@switch("--snapshots", help="With --capture: also record the arguments and results of each run.")
@switch("--each_pass", help="With --capture: also dump the module after each pass that changes it.")
@selection_flags
@input_format
@debug_options
def main(
    words: tuple[str, ...],
    view: str | None,
    output: str,
    as_json: bool,
    capture: str | None,
    snapshots: bool,
    each_pass: bool,
    options: Options,
    **flags: Any,
) -> Status:
    if view is None and not as_json:
        view = _VIEW_BY_SUFFIX.get(Path(output).suffix.lower())
    if flags["instruction"] and view not in ("graph", "indexing"):
        raise click.UsageError("--instruction and --around need --view=graph or --view=indexing")
    if flags["platform"]:
        from hlo_tools.platforms.registry import find

        find(flags["platform"]).check_options(options)  # before the program under --capture runs
    limits = {name: flags[name] for name in _BUDGETS if flags[name] is not None}
    if options.schedules and view not in ("memory", "html") and "max_peak_bytes" not in limits:
        streams.warn(f"--schedules has no effect on the view {view or 'summary'}")
    if flags["top"] == 0:
        flags["top"] = sys.maxsize
    status, path = Status.FINE, words[0] if words else None
    if capture is not None:
        status, path = _capture(capture, words, snapshots, each_pass), capture
    elif snapshots or each_pass:
        raise click.UsageError("--snapshots and --each_pass need --capture")
    elif len(words) > 1:
        raise click.UsageError("give one file or folder; to run a program, give --capture=FOLDER")
    elif path and path.endswith(".py"):
        raise click.UsageError(f"{path} is a program; to see its modules, give --capture=dump -- python {path}")
    path = streams.input_path(path)
    streams.refuse_overwriting([output], [path])
    if limits:
        return max(status, _hold_to_budgets(path, view, output, as_json, options, flags, limits))
    if view is None and path != streams.STANDARD and Path(path).is_dir() and not (flags["module"] or flags["step"]):
        from hlo_tools.report.views.folder import folder_view

        _write([folder_view(path, flags["top"])], output, as_json)
    else:
        _write(_shown(path, view or "summary", output, options, flags), output, as_json)
    return status


def _shown(path: str, view: str, output: str, options: Options, flags: dict[str, Any]) -> list[Report | str | bytes]:
    from hlo_tools.report.views.request import requests

    try:
        asked = requests(path, selection(), output, options, flags, streams.say)
    except SizesNeeded as error:
        if view != "summary" or flags["platform"] or flags["passes"]:
            raise
        from hlo_tools.report.views.summary import signature_view

        streams.say(f"{error.signature.name} has symbolic sizes; for more than its signature, {error.signature.advice}")
        return [signature_view(error.signature)]
    return [_VIEWS[view](request) for request in _with_remarks(asked)]


def _with_remarks(asked: list[Request]) -> Iterator[Request]:
    """It empties the list, so that a folder's modules are not all held at once."""
    while asked:
        request = asked.pop(0)
        for remark in getattr(request.origin, "remarks", ()):  # a dumped module is not read yet
            streams.warn(remark)
        yield request
        for remark in request.warnings():
            streams.warn(remark)


def _hold_to_budgets(
    path: str,
    view: str | None,
    output: str,
    as_json: bool,
    options: Options,
    flags: dict[str, Any],
    limits: dict[str, int],
) -> Status:
    """The verdicts are the output. Beside a view, they go into its JSON, and what fails goes to stderr."""
    from hlo_tools.report.views.budgets import budgets_report, failures
    from hlo_tools.report.views.request import Report, requests

    asked = requests(
        path, selection(), output, options, flags, streams.say if view else lambda _: None, whole_folder=True
    )
    made = [_VIEWS[view](request) for request in (asked[:1] if Path(path).is_dir() else asked)] if view else []
    top = asked[0].top
    verdicts = budgets_report(_with_remarks(asked), limits, top)
    made = [x._replace(data=x.data | verdicts.data) if isinstance(x, Report) else x for x in made]
    _write(made or [verdicts], output, as_json)
    if view or as_json or output != streams.STANDARD:
        for line in failures(verdicts.data["budgets"]):
            streams.say(line)
    return Status.FINE if verdicts.data["within_budget"] else Status.DIFFERENT


def _capture(folder: str, program: tuple[str, ...], snapshots: bool, each_pass: bool) -> Status:
    from hlo_tools.cli.capture import run_dumping

    if not program:
        raise click.UsageError("--capture needs a program to run, as in: --capture=dump -- python train.py")
    given = click.get_current_context().meta["xla_flags"]
    return run_dumping(program, Path(folder), given, snapshots=snapshots, each_pass=each_pass)


def _write(made: list[Report | str | bytes], output: str, as_json: bool) -> None:
    from hlo_tools.report.views.request import Report

    reports = [x for x in made if isinstance(x, Report)]
    if not isinstance(made[0], Report):
        if as_json:
            raise click.UsageError("this view has no JSON form")
        if len(made) > 1:
            raise click.UsageError(f"the file holds {len(made)} modules: choose one with --module")
        streams.write(made[0], output)
    elif as_json:
        streams.write_json([x.data for x in reports] if len(reports) > 1 else reports[0].data, output)
    else:
        streams.write_tables([part for report in reports for part in report.tables], output)
