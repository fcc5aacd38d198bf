"""The printed module after each step of a compilation: recorded from one of our pipelines, or read from XLA's dump."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from hlo_tools import formats
from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.ir.verifier import verify
from hlo_tools.passes.driver import Observer

if TYPE_CHECKING:
    from hlo_tools.formats.dump_folder import DumpedModule, DumpedStep
    from hlo_tools.ir.module import Module
    from hlo_tools.options import Options
    from hlo_tools.passes.registry import Pass
    from hlo_tools.platforms.platform import Platform


class PrintedStep(NamedTuple):
    """The module after the pass `name`."""

    name: str
    pipeline: str | None
    text: str


class Recording(NamedTuple):
    """One run of a pipeline."""

    steps: list[PrintedStep]  # the input, and then the module after each pass that changed it
    result: Module


def record(module: Module, platform: Platform, options: Options) -> Recording:
    verify(module)
    steps = [PrintedStep("input", None, module.to_text(large_constants=False))]

    class Recorder(Observer):
        def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
            if changed:
                steps.append(PrintedStep(pass_.name, platform.pipeline_name, module.to_text(large_constants=False)))

    return Recording(steps, platform.optimize(module, options, [Recorder()]))


def dumped_steps(dumped: DumpedModule) -> Iterator[PrintedStep]:
    """XLA also dumps at the start of each pipeline. Such repeats of the step before are left out."""
    if not dumped.steps:
        raise HloError(f"{dumped.title} was dumped only as snapshots", hint="hlo-dump --capture --each_pass has steps")
    last = None
    for step in dumped.steps:
        if (text := _dumped_text(step)) != last:
            name = "input" if last is None and step.number is None else step.after or step.pipeline or step.label
            yield PrintedStep(name, step.pipeline, last := text)


def _dumped_text(step: DumpedStep) -> str:
    return formats.read_source(step.text).text if step.text else formats.load(step.path).to_text(large_constants=False)


def find_step(steps: Iterable[PrintedStep], wanted: str) -> tuple[PrintedStep, PrintedStep]:
    """The step before, and the first step with that number or name."""
    names, before = [], None
    for number, step in enumerate(steps):
        if wanted.replace("_", "-") in (str(number), step.name.replace("_", "-")):
            return before or step, step
        names.append(step.name)
        before = step
    hint = nearest_hint(wanted, names) or f"--view=passes lists the steps, 0 to {len(names) - 1}"
    raise HloError(f"no step is called {wanted!r}", hint=hint)
