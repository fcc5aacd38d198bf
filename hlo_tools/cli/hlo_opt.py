"""The command `hlo-opt`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import click

import hlo_tools
from hlo_tools.cli import module_output, streams
from hlo_tools.cli.command import Status, command
from hlo_tools.cli.flags import (
    BoolOrWord,
    accept_rounding,
    debug_options,
    input_format,
    json_report,
    output_file,
    output_format,
    proof_seconds,
    selection,
    selection_flags,
    switch,
    time_limit,
)
from hlo_tools.errors import HloError
from hlo_tools.options import Options

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module
    from hlo_tools.passes.driver import Observer
    from hlo_tools.platforms.platform import Platform

_SEPARATOR = "// -----"
_HLO_STAGES = ("hlo", "hlo-backend")
_PAGE_STAGE = "html"  # every platform has it
_PROVE, _PROOF_SECONDS = "prove", 10
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}

_NOTES = """
With --json, the lists are under `passes` or `stages`, and --time_passes gives `modules`, each with its `passes`. A
pass's time includes that of verifying its edits.

--verify_passes uses one set of fake arguments, and three with special values unless fast math is on. Results and
outfeeds count. Integers, NaN, infinities and the signs of real zeros must agree. Other floats have the bounds of
run-hlo-module, with the absolute one scaled by the array's largest finite value. So a smaller fault is missed, and a
reordered sum that cancels badly may be reported. A pass that changes the signature gets a warning and no check.

A binary format or a page holds one module, and binary is never written to a terminal. A snapshot is written with no
arguments, and a graph with its fusions open.
"""


@command(
    "hlo-opt",
    example="hlo-opt --passes=call-inliner,algsimp,cse model.hlo -o simpler.hlo\n"
    "hlo-opt --platform=cpu --stage=loops model.hlo\n"
    "hlo-opt --platform=cuda --arch=9.0 --stage=ptx model.hlo",
    notes=_NOTES,
)
@click.argument("file", required=False)
@click.option(
    "--passes",
    metavar="A,B{option=value}",
    help="Run these passes once each, in order. Overrides any --stage but html.",
)
@click.option(
    "--platform",
    "platform_name",
    default="transforms",
    metavar="NAME",
    help="Whose pipeline to run: cpu, cuda (or gpu), xla, xla:gpu, or transforms (the default), which has none.",
)
@click.option("--stage", default="hlo", metavar="NAME", help="How far to compile. Default: hlo.")
@output_file
@output_format
@switch("--emit-proto", help="Print the input as an HloProto in protobuf text. No pass runs.")
@switch("--time_passes", help="Show on stderr how long each pass took.")
@switch("--print_changed", help="Show on stderr a diff for each pass that changed the module.")
@switch(
    "--verify_passes",
    type=BoolOrWord(_PROVE),
    help="Interpret the module after each pass, and name the one that changed a result. With =prove, prove each "
    "rewrite for all arguments instead.",
)
@time_limit("each proof of --verify_passes=prove", _PROOF_SECONDS)
@accept_rounding()
@switch("--list-passes", help="Name every pass: on a terminal with what it does, otherwise on one line.")
@switch("--describe-passes", help="Say what each pass does, and which options it takes.")
@switch("--list-stages", help="Name the platform's stages.")
@json_report("Print these lists as JSON, or the times of --time_passes, or proofs; a module then goes only to -o.")
@switch("--split-input-file", help=f"The file holds several modules, with '{_SEPARATOR}' between them.")
@selection_flags
@input_format
@debug_options
def main(file: str | None, platform_name: str, output: str, options: Options, **flags: Any) -> Status:
    """Run passes on a module, or compile it as far as a stage, and print the result.

    Exit status: 0 fine; 1 --verify_passes found a change; 2 bad usage or input; 3 the bug is ours; 4 the module
    is written, but a step could not be proved.
    """
    from hlo_tools.platforms import registry

    platform, stage, format = registry.find(platform_name), flags["stage"], flags["output_format"]
    if flags["list_passes"] or flags["describe_passes"]:
        _list_passes(output, briefly=flags["list_passes"], as_json=flags["as_json"])
        return Status.FINE
    if flags["list_stages"]:
        _list_stages(platform, output, as_json=flags["as_json"])
        return Status.FINE
    if flags["emit_proto"]:
        platform, stage, format = registry.transforms(), "hlo", "pbtxt"
    elif flags["passes"]:
        if stage not in ("hlo", _PAGE_STAGE):
            streams.warn(f"--passes overrides --stage={stage}; to have both, pipe the result into a second hlo-opt")
        platform, stage = registry.transforms([flags["passes"]]), stage if stage == _PAGE_STAGE else "hlo"
    if stage != _PAGE_STAGE:
        platform.stage(stage)  # a mistyped name is found before a large module is read
    if stage not in _HLO_STAGES and format != "long_txt":
        raise click.UsageError(f"--output_format is for HLO, which the stage {stage} is not")
    proves = flags["verify_passes"] == _PROVE
    if flags["as_json"] and not (flags["time_passes"] or proves):
        raise click.UsageError("--json is for --time_passes, proofs and the lists; a module as JSON is hlo-dump --json")
    if proves and flags["accept_rounding"]:
        raise click.UsageError("--accept_rounding does not go with --verify_passes=prove")
    platform.check_options(options)
    if options.schedules and stage in _HLO_STAGES:
        streams.warn(f"--schedules has no effect on the stage {stage}")
    modules = _load(file, flags["split_input_file"])
    status, data = _check_passes(modules, platform, stage, options, flags)
    reports = _PassReports(flags["time_passes"], flags["print_changed"], flags["as_json"])
    if status is not Status.DIFFERENT:
        path = os.devnull if reports.as_json and output == streams.STANDARD else output
        _write(modules, platform, stage, format, options, reports, path)
    if reports.as_json and (data or status is not Status.DIFFERENT):
        streams.write_json(data | ({"modules": reports.times} if reports.timed else {}))
    return status


def _write(
    modules: list[Module],
    platform: Platform,
    stage: str,
    format: str,
    options: Options,
    reports: _PassReports,
    output: str,
) -> None:
    if stage == _PAGE_STAGE:
        streams.write(_page(modules, platform, options, reports), output)
    elif stage in _HLO_STAGES:
        modules = [_optimize(x, platform, stage, options, reports) for x in modules]
        module_output.write_modules(modules, format, options, output)
    else:
        modules = [_optimize(x, platform, stage, options, reports) for x in modules]
        streams.write_texts([_code_text(x, platform, stage, options) for x in modules], output)


def _list_passes(output: str, *, briefly: bool, as_json: bool) -> None:
    from hlo_tools.report.passes import passes_data, passes_table, passes_text

    if as_json:
        streams.write_json({"passes": passes_data()}, output)
    elif not briefly:
        streams.write(passes_text(), output)
    elif output == streams.STANDARD and sys.stdout.isatty():
        streams.write_tables([passes_table()])
    else:
        streams.write(",".join(hlo_tools.pass_names()) + "\n", output)


def _list_stages(platform: Platform, output: str, *, as_json: bool) -> None:
    names = sorted([*platform.stage_names, _PAGE_STAGE])
    if as_json:
        streams.write_json({"stages": names}, output)
    else:
        streams.write("".join(f"{name}\n" for name in names), output)


def _load(file: str | None, split: bool) -> list[Module]:
    from hlo_tools import formats

    path = streams.input_path(file)
    if not split:
        return [loaded.module for loaded in formats.load_all(path, selection())]
    source = formats.read_source(path)
    modules, lines_before = [], 0
    for piece in source.text.split(_SEPARATOR):
        text = "\n" * lines_before + piece.lstrip("-")  # errors keep their lines
        modules += [loaded.module for loaded in formats.parse_all(text, source.name, selection())]
        lines_before += piece.count("\n")
    return modules


def _pipeline(module: Module, platform: Platform, stage: str) -> Platform:
    """The platform with just those passes that lead to the stage."""
    from hlo_tools.platforms.registry import transforms

    if stage != "hlo" or not platform.compiles or platform.foreign:
        return platform
    return transforms() if module.is_scheduled else platform.before_scheduling()


def _check_passes(
    modules: list[Module], platform: Platform, stage: str, options: Options, flags: dict[str, Any]
) -> tuple[Status, dict[str, Any]]:
    """What `--verify_passes` asks for. The data is for `--json`."""
    if not flags["verify_passes"]:
        return Status.FINE, {}
    checked = ((x, _pipeline_to_check(x, platform, stage)) for x in modules)
    if flags["verify_passes"] != _PROVE:
        are_kept = all(_keeps_results(*x, options, flags["accept_rounding"]) for x in checked)
        return Status.FINE if are_kept else Status.DIFFERENT, {}
    from hlo_tools.cli.proofs import STATUSES, prove_passes, worst_outcome
    from hlo_tools.debug.bisection.pipeline_proofs import licences
    from hlo_tools.debug.bisection.step_proofs import StepProver

    prover = StepProver(proof_seconds(flags["timeout"], _PROOF_SECONDS), licences(options))
    proofs = [prove_passes(*x, options, prover) for x in checked]
    return STATUSES[worst_outcome(proofs)], {"verdict": worst_outcome(proofs).value, "proofs": proofs}


def _pipeline_to_check(module: Module, platform: Platform, stage: str) -> Platform:
    if not (pipeline := _pipeline(module, platform, stage)).pipeline:
        raise click.UsageError(
            "--verify_passes has no pass to check: give --passes, or --platform=cpu --stage=hlo-backend"
        )
    hlo_tools.verify(module)
    return pipeline


def _keeps_results(module: Module, platform: Platform, options: Options, accepts_rounding: bool) -> bool:
    from hlo_tools.debug.bisection.verify_passes import first_change

    if change := first_change(module, platform, options, streams.warn, accepts_rounding):
        streams.say(f"{module.name}: {change}", "red")
    else:
        streams.say(f"{module.name}: no pass changed a result", "green")
    return change is None


def _optimize(module: Module, platform: Platform, stage: str, options: Options, reports: _PassReports) -> Module:
    pipeline = _pipeline(module, platform, stage)
    if platform.pipeline and not pipeline.pipeline:
        hlo_tools.verify(module)
        streams.warn(
            f"{module.name} is already scheduled, so it is left as it is; --stage=hlo-backend compiles it again"
        )
        return module
    with reports.over(module) as observers:
        module = pipeline.optimize(module, options, observers)
    for remark in module.remarks:
        streams.warn(remark)
    if platform.foreign and stage == "hlo":
        return hlo_tools.parse(_code_text(module, platform, stage, options))
    return module


def _page(modules: list[Module], platform: Platform, options: Options, reports: _PassReports) -> str:
    """The HTML report of the module after the whole pipeline, with each step on the way."""
    from hlo_tools.report.html.page import html_page
    from hlo_tools.report.steps import record

    if len(modules) > 1:
        raise HloError(f"the stage html shows one module, but there are {len(modules)}")
    (module,) = modules
    if platform.foreign or (platform.compiles and module.is_scheduled):  # none of our passes is to run
        return html_page(_optimize(module, platform, "hlo", options, reports))
    if reports.timed or reports.diffs:  # in a run of their own, since recording the steps takes longer than many passes
        _optimize(module, platform, _PAGE_STAGE, options.without_dumps(), reports)
    steps, result = record(module, platform, options)
    return html_page(result, steps, options, platform.name)


@dataclass
class _PassReports:
    """What is to be shown of the passes as they run."""

    timed: bool
    diffs: bool
    as_json: bool
    times: list[dict[str, Any]] = field(default_factory=list)  # of each module, for JSON

    @contextlib.contextmanager
    def over(self, module: Module) -> Iterator[Sequence[Observer]]:
        if not (self.timed or self.diffs):
            yield ()
            return
        from hlo_tools.report.passes import ChangePrinter, PassTimer
        from hlo_tools.report.tables import render

        timer = PassTimer()
        observers: list[Observer] = [timer] if self.timed else []
        if self.diffs:
            hlo_tools.verify(module)
            observers.append(ChangePrinter(module, lambda line: streams.say(line, _DIFF_COLOURS.get(line[:1]))))
        yield observers
        if self.as_json and self.timed:
            self.times.append({"name": module.name, "passes": timer.data()})
        elif self.timed:
            streams.say(render([timer.table()]).rstrip())


def _code_text(module: Module, platform: Platform, stage: str, options: Options) -> str:
    from hlo_tools.debug.arguments.fake import fill_elided_constants

    for warning in fill_elided_constants(module):  # code cannot be made of unknown values
        streams.warn(warning)
    said = len(module.remarks)
    text = platform.stage(stage)(module, options)
    for remark in module.remarks[said:]:
        streams.warn(remark)
    return text
