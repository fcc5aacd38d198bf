"""The command `multihost-hlo-runner`."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from hlo_tools.cli import streams, xla_flags
from hlo_tools.cli.command import Status, command, diagnose
from hlo_tools.cli.flags import debug_options, json_report, selection, selection_flags, switch
from hlo_tools.debug.arguments.modes import ArgumentMode
from hlo_tools.errors import HloError
from hlo_tools.options import Options
from hlo_tools.report.dumps import user_options

if TYPE_CHECKING:
    from hlo_tools.debug.multihost.runner import MultihostSettings
    from hlo_tools.runtime.distributed.mpi import ProcessGroup

_ARGUMENT_MODES = [mode.value for mode in ArgumentMode]
_DEVICE_TYPES = {"host": ("cpu", "interpreter", "cuda-sim"), "gpu": ("cuda", "cuda-sim")}  # the first is the default
_OUTPUT_MODES = ("return_outputs", "not_return_outputs", "return_device_0_outputs")
_FORMATS = (
    "text",
    "proto_text",
    "proto_binary",
    "snapshot_proto_binary",
    "unoptimized_snapshot_proto_binary",
    "unoptimized_snapshot_proto_text",
    "stablehlo",
)
_IGNORED_VALUES: dict[str, Any] = {
    "input_format": click.Choice(_FORMATS),
    "address": str,
    "xla_gpu_dump_xspace_to": str,
    "gpu_client_mem_fraction": click.FloatRange(0, 1, min_open=True, max_open=True),
    "gpu_client_initialization_timeout_sec": int,
}
_IGNORED_SWITCHES = (
    "use_shardy_partitioner",
    "compile_as_stablehlo",
    "use_layouts_from_hlo_module",
    "force_auto_layout",
)
_HEAD_START_SECONDS = 1.0


def _ignored_flags(function: Callable[..., Status]) -> Callable[..., Status]:
    """XLA's flags for what we see by ourselves, or leave to MPI, or have no use for."""
    for name, type in _IGNORED_VALUES.items():
        function = click.option(f"--{name}", type=type, expose_value=False, hidden=True)(function)
    for name in _IGNORED_SWITCHES:
        function = switch(f"--{name}", help="", expose_value=False, hidden=True)(function)
    return function


def _unless_negative(ctx: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
    if value is not None and value >= 2**63:
        raise click.BadParameter(f"{value} is too large")
    return None if value is None or value < 0 else value


def _number(name: str, help: str) -> Callable[[Callable[..., Status]], Callable[..., Status]]:
    """As in XLA, a negative value leaves it unset."""
    return click.option(name, type=int, metavar="N", callback=_unless_negative, help=help)


_NOTES = """
A negative count or seed means unset. --is_spmd_partitioned_module overrides --use_spmd_partitioning, and so does
--disable_all_hlo_passes. --dump_output_literal_to takes one module only. Only task 0 dumps.

Random arguments are those of run-hlo-module, seeded for each shard. Copies of a shard are equal, and so are the bounds
of loops. use_shared_random_inputs gives all devices the same, and uninitialized gives zeros. A snapshot brings its own
arguments. With mocked peers each collective gives back the device's own data, so only the times mean anything.

--profile_execution prints `## Execution time, file=F repeat=0 duration=123ns`, with the slowest task's time. The JSON
has `runs`, each with its `file` and the `run_seconds` of every repeat. A row of the CSV file is `time,file,mean_ms`,
and leaves out the first of several runs. Of an ExecutionOptions, `num_replicas`, `num_partitions` and `debug_options`
count.

These flags of XLA's are accepted and have no effect: input_format, use_shardy_partitioner, address,
xla_gpu_dump_xspace_to, gpu_client_mem_fraction, gpu_client_initialization_timeout_sec, compile_as_stablehlo,
use_layouts_from_hlo_module and force_auto_layout. A serialized PjRt executable cannot be read.
"""


@command(
    "multihost-hlo-runner",
    example="multihost-hlo-runner --dump_output_literal_to=out/step.txt model.hlo\n"
    "mpiexec -n 4 multihost-hlo-runner --num_repeats=10 --profile_execution model.hlo",
    notes=_NOTES,
)
@click.argument("files", nargs=-1)
@click.option(
    "--platform",
    "--test_platform",
    metavar="NAME",
    help="What runs each device: cpu (the default), cuda, cuda-sim or interpreter.",
)
@click.option("--device_type", type=click.Choice(list(_DEVICE_TYPES)), help="XLA's names for cpu and cuda.")
@_number("--num_replicas", "Default: the module's.")
@_number("--num_partitions", "Default: the module's.")
@switch("--use_spmd_partitioning", help="The module is global, even if it looks partitioned.")
@switch("--disable_all_hlo_passes", help="Run only the passes that the platform cannot do without.")
@switch("--run_xla_backend_only", help="The same.")
@switch("--run", default=True, help="Stop after compiling.")
@switch("--compile_only", help="The same.")
@click.option(
    "--hlo_argument_mode",
    type=click.Choice(_ARGUMENT_MODES),
    default=_ARGUMENT_MODES[0],
    metavar="MODE",
    help=f"{', '.join(_ARGUMENT_MODES)}. Default: the first.",
)
@_number("--random_seed", "For random arguments. Default: 0.")
@click.option(
    "--output_mode",
    type=click.Choice(_OUTPUT_MODES),
    default=_OUTPUT_MODES[0],
    metavar="MODE",
    help=f"{', '.join(_OUTPUT_MODES)}. Default: the first.",
)
@click.option("--dump_output_literal_to", metavar="P.txt", help="Write results to P.task_T.device_D.literal_I.txt.")
@switch("--log_output", help="Show the arguments and results on stderr.")
@_number("--while_execution_count", "Run every loop this often.")
@switch("--remove_infeed_outfeed", default=True, help="Keep the feeds. Infeeds get fake values, not zeros.")
@click.option("--num_repeats", type=click.IntRange(1), default=1, metavar="N", help="Runs, on the same arguments.")
@switch("--profile_execution", help="Print the time of each run.")
@json_report("Print the times of all runs as JSON.")
@click.option("--append_profile_to_csv_file", metavar="P", help="Add each module's mean time to P.csv.")
@click.option("--execution_options_path", metavar="FILE", help="An ExecutionOptions as text. Flags override it.")
@switch("--xla_dump_as_text", help="--xla_dump_hlo_as_text.")
@switch("--xla_dump_as_proto", help="--xla_dump_hlo_as_proto.")
@click.option("--num_nodes", type=click.IntRange(1), metavar="N", help="The number of tasks. MPI must agree.")
@click.option("--task_id", type=click.IntRange(0), metavar="N", help="This task. MPI must agree.")
@switch("--enable_mock_nccl", help="Run the devices of --task_id among --num_nodes, with mocked peers and no MPI.")
@_number("--run_single_shard_id", "Run this device alone, with mocked peers.")
@selection_flags
@_ignored_flags
@debug_options
def main(files: tuple[str, ...], options: Options, **flags: Any) -> Status:
    """Run modules on many devices: all in this process or, under mpiexec, some in each. Nothing is compared.

    Exit status: 0 fine; 2 bad usage or input; 3 the bug is ours. The first error in any task ends the whole job.
    """
    from hlo_tools.cli.multihost_task import RunSettings, run_files
    from hlo_tools.runtime.distributed.mpi import join

    job = join()
    try:
        _refuse_conflicts(flags, job)
        run_settings = RunSettings(
            repeats=flags["num_repeats"] if flags["run"] and not flags["compile_only"] else 0,
            output_mode=flags["output_mode"],
            literals_path=flags["dump_output_literal_to"],
            logs=flags["log_output"],
            profiles=flags["profile_execution"],
            as_json=flags["as_json"],
            csv_path=flags["append_profile_to_csv_file"],
        )
        paths = job.from_first(lambda: files or (streams.input_path(None),))
        run_files(paths, _settings(flags, options, job), run_settings, _mocked(flags) or job, selection())
    except BaseException as error:
        if job.tasks > 1:
            _end(job, error)
        raise
    return Status.FINE


def _end(job: ProcessGroup, error: BaseException) -> None:
    """Merely exiting would not do: MPI would wait at exit for the other tasks, which wait for this one."""
    status = Status.INTERRUPTED
    try:
        if isinstance(error, Exception):
            status, message = diagnose(error)
            if job.task:  # most faults are the same in every task, so let task 0 report first
                time.sleep(_HEAD_START_SECONDS)
            streams.say(f"task {job.task} of {job.tasks}: {message}")
    finally:
        job.abort(status)


def _mocked(flags: dict[str, Any]) -> ProcessGroup | None:
    from hlo_tools.runtime.distributed.mpi import ProcessGroup

    return ProcessGroup(flags["task_id"] or 0, flags["num_nodes"] or 1) if _mocks_peers(flags) else None


def _mocks_peers(flags: dict[str, Any]) -> bool:
    return bool(flags["enable_mock_nccl"]) or flags["run_single_shard_id"] is not None


def _refuse_conflicts(flags: dict[str, Any], job: ProcessGroup) -> None:
    tasks, task, literals = flags["num_nodes"], flags["task_id"], flags["dump_output_literal_to"]
    if literals and not literals.endswith(".txt"):
        raise HloError(f"--dump_output_literal_to writes text, so {literals} must end in .txt")
    if literals and flags["output_mode"] == "not_return_outputs":
        raise HloError("--output_mode=not_return_outputs leaves nothing for --dump_output_literal_to")
    if 0 in (flags["num_replicas"], flags["num_partitions"]):
        raise HloError("--num_replicas and --num_partitions cannot be 0")
    if _mocks_peers(flags):
        if job.tasks > 1:
            raise HloError("the peers cannot be both real and mocked", hint="start it without mpiexec")
        if (task or 0) >= (tasks or 1):
            raise HloError(f"--task_id is {task}, but must be below --num_nodes, which is {tasks or 1}")
    elif tasks not in (None, job.tasks) or task not in (None, job.task):
        given = " ".join(f"--{name}={flags[name]}" for name in ("task_id", "num_nodes") if flags[name] is not None)
        hint = f"MPI numbers the tasks: leave these flags out, and start the job with mpiexec -n {tasks or 'N'}"
        raise HloError(f"{given} does not fit this process, which is task {job.task} of {job.tasks}", hint=hint)


def _settings(flags: dict[str, Any], options: Options, job: ProcessGroup) -> MultihostSettings:
    from hlo_tools.debug.multihost.runner import MultihostSettings

    path = flags["execution_options_path"]
    execution = job.from_first(lambda: xla_flags.execution_options(path)) if path else {}
    no_passes = flags["disable_all_hlo_passes"] or flags["run_xla_backend_only"]
    switches = {
        "xla_disable_all_hlo_passes": no_passes,
        "xla_dump_hlo_as_text": flags["xla_dump_as_text"],
        "xla_dump_hlo_as_proto": flags["xla_dump_as_proto"],
    }
    debug = {name: value for name, value in execution.items() if name.startswith("xla_")}
    turned_on = {k: v for k, v in switches.items() if v}
    options = user_options(debug | dict(options.others) | options.changed() | turned_on)
    if flags["use_spmd_partitioning"] and not (no_passes or options.is_spmd_partitioned_module):
        options = dataclasses.replace(options, is_spmd_partitioned_module=False)
    return MultihostSettings(
        platform=_platform(flags["platform"], flags["device_type"]),
        options=options.without_dumps() if job.task else options,
        replicas=flags["num_replicas"] or _count_in(execution, "num_replicas", path),
        partitions=flags["num_partitions"] or _count_in(execution, "num_partitions", path),
        argument_mode=ArgumentMode(flags["hlo_argument_mode"]),
        seed=flags["random_seed"] or 0,
        trip_count=flags["while_execution_count"],
        removes_feeds=flags["remove_infeed_outfeed"],
        mocks_peers=_mocks_peers(flags),
        only_device=flags["run_single_shard_id"],
    )


def _platform(name: str | None, device_type: str | None) -> str:
    from hlo_tools.platforms.registry import find

    fitting = _DEVICE_TYPES[device_type or "host"]
    platform = find(name or fitting[0])
    if platform.foreign:
        raise HloError(f"{platform.name} runs all its devices itself", hint="use run-hlo-module")
    if device_type and platform.name not in fitting:
        raise HloError(f"--platform={name} contradicts --device_type={device_type}", hint="give one of the two")
    return platform.name


def _count_in(execution: dict[str, str], name: str, path: str) -> int | None:
    text = execution.get(name, "0")
    if not re.fullmatch("[0-9]{1,10}", text):
        raise HloError(f"{path}: {name} must be a count, but is {text!r}")
    return int(text) or None
