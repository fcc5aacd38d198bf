"""The module after each of XLA's own passes, from the dumps that XLA writes as it compiles."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from hlo_tools.errors import HloError, PlatformCrash, UnsupportedError
from hlo_tools.formats.dump_folder import DumpedStep, list_dump
from hlo_tools.formats.dump_nesting import responsible_passes, unfinished_passes
from hlo_tools.formats.text import parse_module
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.isolation.remote import isolated
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.xla.platform import XlaPlatform


class PassStep(NamedTuple):
    """The first step, "import", is what XLA's passes start from. "optimizations" is what changed outside any pass."""

    name: str
    pipeline: str
    text: str

    def load(self) -> Module:
        return parse_module(self.text, f"<after {self.name}>")


def pass_steps(platform: Platform, module: Module, options: Options, timeout: float | None = None) -> list[PassStep]:
    """Each step that changed the module, in order. If XLA gives up or crashes, they are those that it got through."""
    with recorded_steps(options) as (dumping, steps):
        _compile(platform, module, dumping, timeout)
    return steps


def steps_until_failure(
    platform: Platform, module: Module, options: Options, timeout: float | None = None
) -> tuple[list[PassStep], tuple[str, str] | None]:
    """The steps of a compilation that fails. If it stops within a pass, also the name of its pipeline and its own."""
    with tempfile.TemporaryDirectory(prefix="hlo_tools-") as folder:
        # Any pattern but `.*` has the passes that change nothing dumped too, so the last dump names the next pass.
        _compile(platform, module, _dumping_to(folder, options, ".+"), timeout)
        dumps = _dumps_in(folder)
        running = [(step.pipeline or "", step.before or "") for step in unfinished_passes(dumps)]
        return _changes(dumps), running[-1] if running else None


def _compile(platform: Platform, module: Module, options: Options, timeout: float | None) -> None:
    with contextlib.suppress(PlatformCrash, UnsupportedError):
        if isinstance(platform, XlaPlatform) and platform.only_compiles(options):
            platform.compilation(platform.optimize(module, options), options, timeout)
        else:
            isolated(platform, timeout).build(module, options)


@contextlib.contextmanager
def recorded_steps(options: Options) -> Iterator[tuple[Options, list[PassStep]]]:
    """The options for one compilation within the block, and a list that has its steps afterwards."""
    steps: list[PassStep] = []
    with tempfile.TemporaryDirectory(prefix="hlo_tools-") as folder:
        yield _dumping_to(folder, options), steps
        steps += _changes(_dumps_in(folder))


def _dumping_to(folder: str, options: Options, passes: str = ".*") -> Options:
    """The user's own choices about dumps could leave out steps or constants."""
    return dataclasses.replace(options.without_dumps(), xla_dump_to=folder, xla_dump_hlo_pass_re=passes)


def _dumps_in(folder: str) -> list[DumpedStep]:
    """Those between the passes of the first module. Any later module is one that XLA made."""
    try:
        first = next((x for x in list_dump(folder) if x.steps and x.steps[0].label == "before_optimizations"), None)
    except HloError:  # XLA did not get as far as its first dump
        return []
    return [step for step in first.steps if step.pipeline or step.number is None] if first else []


def _changes(dumps: list[DumpedStep]) -> list[PassStep]:
    steps: list[PassStep] = []
    for dump, name in zip(dumps, responsible_passes(dumps), strict=True):
        text = dump.path.read_text(errors="surrogateescape")
        if not steps or text != steps[-1].text:
            unnamed = "pipeline-start" if dump.pipeline else "optimizations" if steps else "import"
            steps.append(PassStep(name or unnamed, dump.pipeline or "", text))
    return steps
