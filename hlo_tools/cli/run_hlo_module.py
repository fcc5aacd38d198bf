"""The command `run-hlo-module`."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import click

from hlo_tools.cli import streams
from hlo_tools.cli.command import Status, command
from hlo_tools.cli.flags import (
    AMOUNT,
    accept_rounding,
    array_files,
    debug_options,
    input_format,
    json_report,
    selection,
    selection_flags,
    switch,
    time_limit,
)
from hlo_tools.options import Options

if TYPE_CHECKING:
    from hlo_tools.debug.differential.run import Side
    from hlo_tools.debug.measuring.measurements import MeasurementSettings
    from hlo_tools.report.differential import Outcome

_NOTES = """
A folder stands for the .hlo, .mlir, .mlirbc, .pb and .pbtxt files in and under it, compressed or not, and for .txt
files with HloModule near the start. Of a dump, only the before_optimizations.txt files and the snapshots run. With
several modules or a --timeout, they run in worker processes, so a crash or a hang ends only its own module.

Snapshots run first, in the order of their calls, and are numbered from 1 (`call` in JSON). Between modules that order
comes from the times of the files, so copy a dump with cp -p. A module that has snapshots gets no run on fake arguments.
--inputs, --input_literals_file and --isolate_instructions set a snapshot's arguments and result aside.

Each module gets a verdict, and the worst gives the exit status. 0: MATCHED; ACCEPTED, by --accept_rounding; RAN, with
nothing compared. 1, a failure in JUnit: MISMATCH; NOT_FINITE, from --trace_nan. 2 and 3, errors in JUnit: ERROR;
TIMEOUT and CRASH.

--input_literals_file may be text or binary, and may hold a single iteration. Iterations past its end get fake
arguments. Each module overwrites --output_literals_file. --inputs and --expected_outputs may be repeated.

On cuda-sim, --profile --json gives `profile.kernels`, each with `name`, `fusions`, `shape`, `source` and `launches`;
`global_loads` and `global_stores`, each with `requests`, `sectors` and `bytes_used`; and `shared_loads` and
`shared_stores`, each with `requests`, `wavefronts` and `bank_conflicts`.
"""


@command(
    "run-hlo-module",
    example="run-hlo-module --platform=cpu --reference_platform=interpreter model.hlo\n"
    "run-hlo-module --platform=cpu --inputs=batch.npz --outputs=results.npz model.hlo\n"
    "run-hlo-module --trace_nan --inputs=batch.npz model.hlo\n"
    "run-hlo-module --platform=cpu --reference_platform=xla --benchmark --profile model.hlo\n"
    "run-hlo-module --platform=cpu --jobs=4 --timeout=60 --junit=report.xml modules/",
    notes=_NOTES,
)
@click.argument("files", nargs=-1)
@click.option(
    "--platform", "--test_platform", metavar="NAME", help="cpu, cuda, cuda-sim, interpreter, xla or xla:DEVICE."
)
@click.option(
    "--reference_platform",
    default="default",
    metavar="NAME",
    help="What to compare with. Default: interpreter. Empty: run only.",
)
@click.option("--abs_error_bound", type=AMOUNT, metavar="X", help="Default: 1e-3, and more for narrow floats.")
@click.option("--rel_error_bound", type=AMOUNT, metavar="X", help="Likewise. A mismatch is past both bounds.")
@click.option("--iterations", type=click.IntRange(1), default=1, metavar="N", help="Runs, each on new fake arguments.")
@switch("--different_random_seeds", help="rng instructions draw other numbers in each iteration.")
@array_files("--inputs", "Real arguments: one .npz, or one .npy for each array.")
@click.option("--outputs", metavar="FILE", help="Save the results as .npz.")
@array_files("--expected_outputs", "Saved results to compare with, too.")
@click.option("--input_literals_file", metavar="FILE", help="Real arguments for each iteration: RunHloModuleLiterals.")
@click.option("--output_literals_file", metavar="FILE", help="Save arguments and results as RunHloModuleLiterals.")
@switch("--random_init_input_literals", default=True, help="Fake arguments are zeros.")
@switch("--use_large_float_range", help="Fake floats span all exponents, not [-0.1, 0.2).")
@switch("--special_values", help="Fake arguments hold a few NaNs, infinities, -0s and indices out of range.")
@switch("--explain_mismatches", default=True, help="Do not look at a mismatch in wider precision.")
@accept_rounding()
@switch("--trace_nan", help="Find what made each NaN or infinity in the outputs. It needs no --platform.")
@switch("--run_test_hlo_passes", default=True, help="The platform runs only the passes that it cannot do without.")
@switch("--run_reference_hlo_passes", default=True, help="The same for the reference.")
@switch("--isolate_instructions", help="Run each different instruction as a module of its own.")
@switch("--benchmark", help="Measure run time, compile time and memory, beside the reference's.")
@switch("--profile", help="Measure each kernel: its time on cpu or cuda, or its memory traffic on cuda-sim.")
@switch("--ablate", help="Measure run time with each optional pass left out in turn.")
@click.option(
    "--benchmark_seconds",
    type=AMOUNT,
    default=0.5,
    metavar="SECONDS",
    help="How long these three keep running for each figure. Default: 0.5.",
)
@switch("--print_literals", help="Print the arguments and results.")
@json_report()
@click.option("--junit", metavar="FILE", help="Write a JUnit XML report.")
@click.option("--jobs", "-j", type=click.IntRange(1), default=1, metavar="N", help="Modules to run at the same time.")
@time_limit("all the work on one module", 0)
@selection_flags
@input_format
@debug_options
def main(files: tuple[str, ...], options: Options, **flags: Any) -> Status:
    """Run modules on one platform, and compare the results with those of another. A folder stands for its modules.

    Exit status: 0 fine; 1 results differ, or --trace_nan found something; 2 bad usage or input; 3 a platform crashed
    or timed out.
    """
    from hlo_tools.cli.batch import run_batch
    from hlo_tools.cli.folders import module_files
    from hlo_tools.cli.runs import Runner
    from hlo_tools.debug.differential.compare import Bounds
    from hlo_tools.debug.differential.run import DifferentialSettings

    platform, reference = _platform_names(flags)
    replays = not (flags["inputs"] or flags["input_literals_file"] or flags["isolate_instructions"])
    modules = module_files(files or (streams.input_path(None),), replays=replays)
    paths = [x.path for x in modules]
    _refuse_conflicts(flags, options, len(paths))
    streams.refuse_overwriting(_output_files(flags), paths)
    if not options.dumps:  # which may yet make their folder
        for path in filter(None, _output_files(flags)):
            streams.check_writable(path)
    reference_options = options.without_schedules()
    settings = DifferentialSettings(
        test=_side(platform, options, flags["run_test_hlo_passes"]),
        reference=_side(reference, reference_options, flags["run_reference_hlo_passes"]) if reference else None,
        bounds=Bounds(flags["abs_error_bound"], flags["rel_error_bound"]),
        iterations=flags["iterations"],
        zeros=not flags["random_init_input_literals"],
        large_float_range=flags["use_large_float_range"],
        special_values=flags["special_values"],
        explain_mismatches=flags["explain_mismatches"],
        accept_rounding=flags["accept_rounding"],
        trace_nan=flags["trace_nan"],
        different_random_seeds=flags["different_random_seeds"],
        input_literals_file=flags["input_literals_file"],
        inputs=flags["inputs"],
        expected_outputs=flags["expected_outputs"],
    )
    runner = Runner(
        settings,
        flags["isolate_instructions"],
        flags["print_literals"],
        flags["outputs"],
        flags["output_literals_file"],
        _measurement_settings(flags, settings.test),
        selection(settings.inputs, settings.input_literals_file),
    )
    return _report(run_batch(runner, modules, flags["jobs"], flags["timeout"]), platform, flags)


def _report(outcomes: list[Outcome], platform: str, flags: dict[str, Any]) -> Status:
    from hlo_tools.debug.differential.run import Verdict
    from hlo_tools.report.differential import outcomes_table

    if flags["as_json"]:
        streams.write_json({"runs": [outcome.as_json() for outcome in outcomes]})
    elif len(outcomes) > 1 and streams.STANDARD not in _output_files(flags):
        streams.write_tables([outcomes_table(outcomes)])
    if not flags["as_json"] and (measured := [(x.name, x.measurements) for x in outcomes if x.measurements]):
        from hlo_tools.report.measurements import measurement_tables

        streams.write_tables(measurement_tables(measured))
    if flags["junit"]:
        from hlo_tools.report.junit import junit_text

        streams.write(junit_text(outcomes, f"run-hlo-module.{platform}"), flags["junit"])
    first = next((x for x in outcomes if x.verdict.is_failure), None)
    if first and first.call:
        streams.say(f"The first to fail is {first.name}: {first.remark}")
    streams.say(f"{sum(outcome.verdict.is_failure for outcome in outcomes)}/{len(outcomes)} runs failed.")
    match max(outcome.verdict for outcome in outcomes):
        case Verdict.CRASH | Verdict.TIMEOUT:
            return Status.CRASH
        case Verdict.ERROR:
            return Status.BAD_INPUT
        case worst:
            return Status.DIFFERENT if worst.is_failure else Status.FINE


def _platform_names(flags: dict[str, Any]) -> tuple[str, str]:
    """The platform under test, and the reference or nothing."""
    platform, reference = flags["platform"], flags["reference_platform"]
    if platform is None and not flags["trace_nan"]:
        raise click.UsageError("--platform=NAME is required: cpu, cuda, cuda-sim, interpreter or xla")
    if reference.lower() == "default":
        reference = "" if platform is None else "interpreter"
    return "interpreter" if platform is None else platform, reference


def _measurement_settings(flags: dict[str, Any], test: Side) -> MeasurementSettings | None:
    if not (flags["benchmark"] or flags["profile"] or flags["ablate"]):
        return None
    from hlo_tools.debug.measuring.measurements import MeasurementSettings
    from hlo_tools.platforms.registry import find

    measuring = MeasurementSettings(flags["benchmark"], flags["profile"], flags["ablate"], flags["benchmark_seconds"])
    if measuring.profile and test.platform not in ("cpu", "cuda", "cuda-sim"):
        raise click.UsageError(
            f"--profile measures the kernels of the cpu platform, cuda or cuda-sim, not of {test.platform}"
        )
    if measuring.ablate and not find(test.platform).pipeline:
        raise click.UsageError(f"--ablate leaves out passes of ours, and {test.platform} runs none")
    if math.isinf(measuring.seconds):
        raise click.UsageError("--benchmark_seconds must be finite")
    if flags["jobs"] > 1:
        raise click.UsageError("modules that run at the same time slow each other, so measure without --jobs")
    if streams.STANDARD in _output_files(flags):
        raise click.UsageError("the measurements go to stdout, so no output file can be named -")
    return measuring


def _output_files(flags: dict[str, Any]) -> list[str | None]:
    return [flags["outputs"], flags["output_literals_file"], flags["junit"]]


def _side(name: str, options: Options, run_passes: bool) -> Side:
    from hlo_tools.debug.differential.run import Side
    from hlo_tools.platforms.registry import find

    options = options if run_passes else dataclasses.replace(options, xla_disable_all_hlo_passes=True)
    platform = find(name)
    platform.check_options(options)
    return Side(platform.name, platform.for_running(options))


def _refuse_conflicts(flags: dict[str, Any], options: Options, file_count: int) -> None:
    for name in ("isolate_instructions", "ablate"):
        if flags[name] and options.schedules:
            raise click.UsageError(f"--{name} makes other fusions, so it cannot go with --schedules")
    for name in ("inputs", "outputs", "expected_outputs", "input_literals_file", "output_literals_file"):
        if flags[name] and flags["isolate_instructions"]:
            raise click.UsageError(f"--{name} is for a whole module, so it cannot go with --isolate_instructions")
    if flags["accept_rounding"] and not flags["explain_mismatches"]:
        raise click.UsageError("--accept_rounding needs the runs that --explain_mismatches=false leaves out")
    if flags["inputs"] and flags["input_literals_file"]:
        raise click.UsageError("give the arguments by --inputs or by --input_literals_file, not both")
    if flags["outputs"] and file_count > 1:
        raise click.UsageError("--outputs takes the results of one module")
    if flags["expected_outputs"] and flags["iterations"] > 1 and not flags["inputs"]:
        raise click.UsageError("--expected_outputs fits one set of arguments, but each iteration makes up another")
    if flags["special_values"] and flags["inputs"]:
        raise click.UsageError("--special_values is for fake arguments, so it cannot go with --inputs")
    if flags["as_json"] + flags["print_literals"] + _output_files(flags).count(streams.STANDARD) > 1:
        raise click.UsageError("only one of --json, --print_literals and an output file named - can have stdout")
