"""One task of `multihost-hlo-runner`: running its local devices of each module, and reporting the results."""

from __future__ import annotations

import csv
import datetime
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hlo_tools import formats
from hlo_tools.cli import streams
from hlo_tools.debug.multihost.runner import LocalRunner, MultihostSettings
from hlo_tools.errors import HloError
from hlo_tools.formats.output_files import write_error
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array
from hlo_tools.report.literals import literal_text
from hlo_tools.report.terminal import printable
from hlo_tools.runtime.distributed.mpi import ProcessGroup


@dataclass(frozen=True)
class RunSettings:
    """How often to run, and what to show of it."""

    repeats: int
    output_mode: str
    literals_path: str | None
    logs: bool
    profiles: bool
    as_json: bool
    csv_path: str | None


def run_files(
    paths: Sequence[str],
    settings: MultihostSettings,
    run_settings: RunSettings,
    job: ProcessGroup,
    selection: formats.Selection,
) -> None:
    """Task 0 reads each file for all, so the hosts need no shared disk, and cannot run different modules."""
    runs: list[tuple[str, list[float]]] = []
    for path in paths:
        held = formats.load_bytes(*job.from_first(partial(formats.read_bytes, path)), selection)
        if run_settings.literals_path and len(paths) * len(held) > 1:
            raise HloError("--dump_output_literal_to takes the results of one module")
        for number, loaded in enumerate(held, 1):
            name = path if len(held) == 1 else f"{path}:{number}:{loaded.module.name}"
            if job.is_lead:
                streams.say(f"** {'Running' if run_settings.repeats else 'Compiling'} {name} **")
            runner = LocalRunner(loaded, settings, job)
            for warning in runner.warnings if job.is_lead else ():
                streams.warn(warning)
            runs.append((name, _run(runner, name, run_settings, job) if run_settings.repeats else []))
    job.gather(None)  # a task that has left MPI might not be ended by another's failure
    if run_settings.as_json and job.is_lead:
        streams.write_json({"runs": [{"file": name, "run_seconds": times} for name, times in runs]})
    if run_settings.csv_path and run_settings.repeats and job.is_lead:
        means = [(name, statistics.fmean(times[1:] or times)) for name, times in runs]  # the first run warms up
        _append_profile(Path(run_settings.csv_path.removesuffix(".csv") + ".csv"), means)


def _run(runner: LocalRunner, name: str, run_settings: RunSettings, job: ProcessGroup) -> list[float]:
    entry, arguments, times = runner.local.entry, runner.arguments(), []
    if run_settings.logs:
        _log("argument", [shape for x in entry.parameters for shape in x.shape.arrays()], arguments)
    results: dict[int, list[Array]] = {}
    for repeat in range(run_settings.repeats):
        results.clear()  # so that their memory serves again
        results, seconds = runner.run(arguments)
        times.append(seconds)
        if run_settings.profiles and job.is_lead and not run_settings.as_json:
            streams.write(f"## Execution time, file={printable(name)} repeat={repeat} duration={seconds * 1e9:.0f}ns\n")
    if run_settings.output_mode != "return_outputs":
        results = {0: results[0]} if run_settings.output_mode == "return_device_0_outputs" and 0 in results else {}
    if run_settings.logs:
        _log("result", entry.root.shape.arrays(), results)
    if run_settings.literals_path:
        _save(f"{run_settings.literals_path.removesuffix('.txt')}.task_{job.task}", entry.root.shape.arrays(), results)
    return times


def _log(role: str, shapes: Sequence[ArrayShape], values: Mapping[int, list[Array]]) -> None:
    for device, arrays in values.items():
        for position, shape in enumerate(shapes):
            streams.say(f"device {device}, {role} {position}: {literal_text(shape, iter([arrays[position]]))}")


def _save(stem: str, shapes: Sequence[ArrayShape], results: Mapping[int, list[Array]]) -> None:
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    for device, arrays in results.items():
        for position, shape in enumerate(shapes):
            text = literal_text(shape, iter([arrays[position]]))
            streams.write(text, f"{stem}.device_{device}.literal_{position}.txt")


def _append_profile(path: Path, means: Sequence[tuple[str, float]]) -> None:
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("a", newline="", encoding="utf-8") as file:
            rows = csv.writer(file, lineterminator="\n")
            if not file.tell():
                rows.writerow(["time", "file", "mean_ms"])
            rows.writerows([now, _inert(printable(name)), f"{seconds * 1e3:.6g}"] for name, seconds in means)
    except OSError as error:
        raise write_error(f"cannot write {path}", error) from None


def _inert(path: str) -> str:
    """The same file, under a name that no spreadsheet takes for a formula."""
    return f"./{path}" if path != streams.STANDARD and path.startswith(("=", "+", "-", "@")) else path
