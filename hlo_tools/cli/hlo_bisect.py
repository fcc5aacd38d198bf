"""The command `hlo-bisect`."""

from __future__ import annotations

import os
from typing import Any

import click

from hlo_tools.cli.command import Status, command
from hlo_tools.cli.flags import (
    AMOUNT,
    accept_rounding,
    array_files,
    debug_options,
    input_format,
    json_report,
    module_choice,
    one_input,
    proof_seconds,
    selection,
    selection_flags,
    switch,
    time_limit,
)
from hlo_tools.options import Options

_NOT_FOR_FOLDERS = ("passes", "script", "all_computations")
_PROOF_SECONDS = 10

_NOTES = """
The bounds default to those of XLA's hlo_bisect, and a warning says when the tighter ones of run-hlo-module would find a
difference. If it is --reference_platform that departs from the interpreter, that one is bisected. On xla, --passes come
before XLA's own. Of a file with several modules, the default is the first.

The reproducer is NAME_trimmed.hlo, with its arguments as .npz and its command as .sh. --script exits with a non-zero
status while the fault is there.

The JSON has `verdict`, `pass`, `rule`, `bisect_limit`, `instruction`, `source` (FILE:LINE), `stack`, `crash`,
`reproducer`, `arguments` and `command`. `pass` is null if the step is no single pass, such as XLA's import. Steps that
cannot be interpreted are under `skipped`, and those just before the first wrong one are `suspects` too. For a folder
the report is that of the first module with a fault, and `modules` holds them all.
"""


@command(
    "hlo-bisect",
    example="hlo-bisect model.hlo --platform=xla --inputs=batch.npz --dump_path=bug\n"
    "hlo-bisect model.hlo --passes=algsimp,cse\n"
    "hlo-bisect model.hlo --passes=simplification --prove\n"
    "hlo-bisect dump",
    notes=_NOTES,
)
@click.argument("file", required=False)
@click.option("--input", "named_file", metavar="FILE", help="The module or dump folder, if it is not the argument.")
@click.option(
    "--platform",
    "--test_platform",
    metavar="NAME",
    help="What to test: cpu (the default), cuda, cuda-sim, xla or xla:gpu. For a folder, where to reduce the fault.",
)
@click.option(
    "--reference_platform", default="interpreter", metavar="NAME", help="What to compare with. Default: interpreter."
)
@click.option(
    "--passes", metavar="A,B{option=value}", help="Test these in the place of the platform's optional passes."
)
@switch("--prove", help="Need no failing input: prove each step for all arguments, or find a counterexample.")
@array_files("--inputs", "Real arguments: one .npz, or one .npy for each array.")
@click.option("--abs_error", "--abs_error_bound", type=AMOUNT, metavar="X", help="Default: 0.01; for a folder, 1e-3.")
@click.option("--rel_error", "--rel_error_bound", type=AMOUNT, metavar="X", help="Default: 0.1; for a folder, 1e-3.")
@accept_rounding()
@module_choice("all of a folder")
@click.option("--script", metavar="FILE", help="Only reduce. 'SCRIPT MODULE' fails for as long as the fault is there.")
@click.option("--dump_path", metavar="FOLDER", help="For the reproducer. Default: hlo_bisect in the temporary folder.")
@click.option(
    "--output_format", type=click.Choice(["hlo", "pb", "stablehlo"]), default="hlo", help="Of the reproducer."
)
@switch("--all_computations", help="Try each computation as the reproducer's entry, too.")
@click.option(
    "--reduce_seconds",
    type=AMOUNT,
    default=60,
    metavar="SECONDS",
    help="How long to reduce for. Default: 60. With 0, the reproducer is the whole module.",
)
@time_limit("each compilation, run and proof", 300, _PROOF_SECONDS)
@json_report()
@selection_flags
@input_format
@debug_options
def main(file: str | None, named_file: str | None, as_json: bool, options: Options, **flags: Any) -> Status:
    """From a wrong result to the pass, the instruction, the source line and a minimal reproducer.

    FILE is a module, or a folder that XLA dumped with --xla_dump_hlo_pass_re=.*

    Exit status: 0 no fault; 1 a fault was found; 2 bad usage or input, or nothing could be compared; 3 the fault is a
    crash or a hang; 4 --prove found no fault, but could not prove every step.
    """
    from hlo_tools.cli.bisections import Bisections

    path = one_input(file, named_file)
    _refuse_conflicts(flags, os.path.isdir(path))
    if options.schedules:
        raise click.UsageError("bisection makes other fusions, so it cannot go with --schedules")
    if flags.pop("prove"):
        from hlo_tools.cli.proving_bisections import ProvingBisections

        seconds = proof_seconds(flags["timeout"], _PROOF_SECONDS)
        bisections: Bisections = ProvingBisections(options, proof_seconds=seconds, **flags)
    else:
        bisections = Bisections(options, **flags)
    if os.path.isdir(path):
        bisections.run_folder(path)
    else:
        bisections.run_file(path, selection(flags["inputs"]))
    return bisections.finish(as_json)


def _refuse_conflicts(flags: dict[str, Any], is_folder: bool) -> None:
    for name in _NOT_FOR_FOLDERS if is_folder else ():
        if flags[name]:
            raise click.UsageError(f"--{name} is not for a dump folder")
    for name in ("inputs", "script") if flags["prove"] else ():
        if flags[name]:
            raise click.UsageError(f"--{name} does not go with --prove")
    if flags["prove"] and flags["reference_platform"].lower() not in ("interpreter", "default"):
        raise click.UsageError("--prove holds each step against the one before, so it has no --reference_platform")
    if flags["script"] and flags["passes"]:
        raise click.UsageError("with --script, it is the script that runs any passes")
