"""One task of `run-hlo-module`: running one module, here or in a worker process, and reporting the outcome."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hlo_tools import formats
from hlo_tools.cli import streams
from hlo_tools.cli.command import Status, diagnose
from hlo_tools.debug.arguments.saved import saved_results
from hlo_tools.debug.differential.run import DifferentialRun, DifferentialSettings, Verdict, differential_runs
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.debug.reduction.reproducer import arguments_beside
from hlo_tools.errors import DiskFullError, HloError, PlatformCrash
from hlo_tools.formats.loaded import Loaded
from hlo_tools.formats.selection import DEFAULT, Selection
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Signature
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.report import differential
from hlo_tools.report.differential import Outcome
from hlo_tools.report.terminal import printable

if TYPE_CHECKING:
    from hlo_tools.debug.measuring.measurements import MeasurementSettings


class Output(Protocol):
    def say(self, message: str, colour: str | None = None) -> None:
        """To stderr."""

    def write(self, content: str | bytes) -> None:
        """To stdout."""


class Task(NamedTuple):
    """A file, one of its modules, or one instruction of that. It holds the bytes, as a pipe is read only once."""

    outcome: Outcome
    content: tuple[bytes, str]  # with the name under which errors show it
    module: int | None = None  # counted from 0, as is the next
    instruction: int | None = None


@dataclass(frozen=True)
class Runner:
    settings: DifferentialSettings
    isolate_instructions: bool
    print_literals: bool
    outputs: str | None
    output_literals_file: str | None
    measuring: MeasurementSettings | None = None
    selection: Selection = DEFAULT

    def perform(self, task: Task, out: Output) -> Outcome | list[Task]:
        """The task's outcome, or the tasks that it consists of."""
        try:
            if parts := self._parts(task):
                return parts
            loaded = _modules(task.content, self.selection)[task.module or 0]
            if task.instruction is not None:
                self._run(
                    Loaded(_instructions(loaded, self.settings.test.options)[task.instruction]), task.outcome, out
                )
            elif self.isolate_instructions:
                out.say("** Ran nothing: the module has no instruction that computes. **")
            else:
                self._run(loaded, task.outcome, out)
        except (BrokenPipeError, DiskFullError):
            raise
        except Exception as error:
            record_error(task.outcome, error, out)
        return task.outcome

    def _parts(self, task: Task) -> list[Task]:
        held, file = _modules(task.content, self.selection), task.outcome.file
        if task.module is None and len(held) > 1:
            if self.outputs:
                raise HloError(f"--outputs takes the results of one module, but {file} holds {len(held)}")
            return [Task(Outcome(file, f"{i + 1}:{x.module.name}"), task.content, i) for i, x in enumerate(held)]
        if self.isolate_instructions and task.instruction is None:
            number, name = task.module or 0, task.outcome.module
            alone = _instructions(held[number], self.settings.test.options)
            return [
                Task(Outcome(file, name, x.name, task.outcome.call), task.content, number, i)
                for i, x in enumerate(alone)
            ]
        return []

    def _run(self, loaded: Loaded, outcome: Outcome, out: Output) -> None:
        module, kept = loaded.module, []
        saved = self._unused_arguments(outcome.file)
        for run in differential_runs(loaded, self.settings):
            if saved and run.iteration == 1:
                run.warnings.append(f"this reproducer ran on fake arguments; for its own, give --inputs={saved}")
            outcome.add(module, run)
            if self.print_literals:
                literals = differential.literals_text(self._signature(module), run)
                out.write(f"\n ** Running {printable(outcome.name)}** \n{literals}")
            self._tell(module, run, out)
            if self.output_literals_file or run.iteration == self.settings.iterations:
                kept.append(run)
        if self.output_literals_file:
            from hlo_tools.formats.proto import Iteration, literals_bytes

            runs = [Iteration(x.arguments, x.test.results, x.reference.results if x.reference else None) for x in kept]
            _save(literals_bytes(self._signature(module), runs), self.output_literals_file, out)
        if self.outputs:
            _save(saved_results(kept[-1].test.results), self.outputs, out)
        if self.measuring:
            from hlo_tools.debug.measuring.measurements import measure

            outcome.measurements = measure(module, kept[-1].arguments, self.settings, self.measuring)

    def _unused_arguments(self, file: str) -> Path | None:
        """A reproducer seldom fails without its own, and would then seem to be mended."""
        has_real_ones = self.settings.inputs or self.settings.input_literals_file
        return None if has_real_ones or self.isolate_instructions else arguments_beside(Path(file))

    def _signature(self, module: Module) -> Signature:
        return Devices.of(module, self.settings.test.options).signature()

    def _tell(self, module: Module, run: DifferentialRun, out: Output) -> None:
        if self.settings.iterations > 1:
            out.say(f"=== Iteration {run.iteration}")
        for execution in filter(None, (run.test, run.reference)):
            out.say(differential.timing_text(execution))
        for warning in run.warnings:
            out.say(f"warning: {warning}", "yellow")
        for comparison in run.comparisons:
            subject = f"{comparison.of.capitalize()} on {run.test.platform} and {comparison.against}"
            if comparison.mismatches:
                is_accepted = run.accepts_rounding and comparison.is_explained
                out.say(
                    f"** {subject} differ{', which is accepted' * is_accepted}. **", "yellow" if is_accepted else "red"
                )
                out.say(differential.mismatch_text(module, run.test.platform, comparison))
            elif comparison.elements:
                out.say(f"** {subject} are close enough. **", "green")
        if run.nans:
            from hlo_tools.report import nans

            out.say("** The outputs are not all finite. **", "red")
            out.say(nans.findings_text(module, run.nans))
        elif run.nans is not None:
            out.say("** No NaN or infinity reaches the outputs on the interpreter. **", "green")
        elif run.verdict is Verdict.RAN:
            why = "the results hold no elements" if run.comparisons else "there is no reference"
            out.say(f"** Ran, but compared nothing: {why}. **")


def record_error(outcome: Outcome, error: Exception, out: Output) -> None:
    status, outcome.error = diagnose(error)
    outcome.verdict = Verdict.CRASH if status is Status.CRASH else Verdict.ERROR
    if isinstance(error, PlatformCrash) and error.timed_out:
        outcome.verdict = Verdict.TIMEOUT
    out.say(outcome.error)


def _save(data: bytes, path: str, out: Output) -> None:
    if path == streams.STANDARD:
        out.write(data)
    else:
        streams.write(data, path)


# The tasks of one file come in a row, so a process need not read it again for each.
@functools.lru_cache(maxsize=1)
def _modules(content: tuple[bytes, str], selection: Selection) -> list[Loaded]:
    return formats.load_bytes(*content, selection)


@functools.lru_cache(maxsize=1)
def _instructions(loaded: Loaded, options: Options) -> list[Module]:
    from hlo_tools.debug.reduction.isolate import isolate_each

    verify(loaded.module)
    return list(isolate_each(loaded.module, options))
