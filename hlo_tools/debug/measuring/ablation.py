"""Pass ablation: the run time of a module that is compiled without each optional pass."""

from __future__ import annotations

import dataclasses
import statistics
from typing import NamedTuple

from hlo_tools.debug.differential.run import Side
from hlo_tools.debug.measuring.benchmark import Timer, Workload, samples
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer
from hlo_tools.passes.registry import Pass
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.registry import find
from hlo_tools.platforms.selection import selected

_ROUNDS = 3


class Omission(NamedTuple):
    """The module without one pass."""

    name: str
    run_seconds: float
    baseline_seconds: float  # with every pass; the two timings are interleaved, so both see the same load
    temp_bytes: int

    @property
    def slowdown(self) -> float:
        return self.run_seconds / self.baseline_seconds


class Ablation(NamedTuple):
    temp_bytes: int  # with every pass
    omissions: list[Omission]  # the greatest slowdown first
    idle: list[str]  # the optional passes that change nothing in this module


class _Changes(Observer):
    def __init__(self) -> None:
        self.changed: dict[Pass, bool] = {}

    def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
        self.changed[pass_] = changed or self.changed.get(pass_, False)


def ablate(workload: Workload, side: Side, seconds: float) -> Ablation:
    platform, options, changes = find(side.platform), side.options.without_dumps(), _Changes()
    whole = platform.build(workload.module, options, [changes])
    baseline, omissions, idle = workload.timer(whole), [], []
    for pass_, changed in changes.changed.items():
        without = _without(pass_, platform, options)
        if without and changed:
            executable = platform.build(workload.module, without)
            run_seconds, baseline_seconds = _interleaved([workload.timer(executable), baseline], seconds)
            omissions.append(Omission(pass_.name, run_seconds, baseline_seconds, executable.temp_bytes))
        elif without:
            idle.append(pass_.name)
    return Ablation(whole.temp_bytes, sorted(omissions, key=lambda x: -x.slowdown), idle)


def _without(pass_: Pass, platform: Platform, options: Options) -> Options | None:
    """None if the platform cannot do without the pass."""
    without = dataclasses.replace(options, xla_disable_hlo_passes=(*options.xla_disable_hlo_passes, pass_.name))
    disabled = selected(platform.passes, without)[0].xla_disable_hlo_passes
    is_optional = not pass_.required and pass_.name in disabled
    return without if is_optional else None


def _interleaved(timers: list[Timer], seconds: float) -> list[float]:
    """For each timer, the median of its best round."""
    each = seconds / _ROUNDS / len(timers)
    rounds = [[statistics.median(samples(timer, each)) for timer in timers] for _ in range(_ROUNDS)]
    return [min(medians) for medians in zip(*rounds, strict=True)]
