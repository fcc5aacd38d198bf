"""The measurements of speed that can be asked for along with a differential run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hlo_tools.debug.differential.run import DifferentialSettings
    from hlo_tools.debug.measuring.ablation import Ablation
    from hlo_tools.debug.measuring.benchmark import Benchmark
    from hlo_tools.debug.measuring.profile import Profile
    from hlo_tools.debug.measuring.traffic import KernelTraffic
    from hlo_tools.ir.module import Module
    from hlo_tools.ir.types import Array


class MeasurementSettings(NamedTuple):
    benchmark: bool
    profile: bool
    ablate: bool
    seconds: float  # spent running, for each figure


class Measurements(NamedTuple):
    benchmarks: list[Benchmark]  # the platform under test, and then any reference
    profile: Profile | None
    ablation: Ablation | None
    traffic: list[KernelTraffic] | None  # the profile of cuda-sim, whose times mean nothing


def measure(
    module: Module, arguments: Sequence[Array], settings: DifferentialSettings, measuring: MeasurementSettings
) -> Measurements:
    from hlo_tools.debug.arguments.fake import fill_elided_constants
    from hlo_tools.debug.measuring.ablation import ablate
    from hlo_tools.debug.measuring.benchmark import Workload, benchmark
    from hlo_tools.debug.measuring.profile import profile
    from hlo_tools.debug.measuring.traffic import count_traffic

    module = module.clone()
    fill_elided_constants(module)
    workload = Workload(module, arguments, settings.test.options)
    counts = measuring.profile and settings.test.platform == "cuda-sim"
    times = measuring.profile and not counts
    return Measurements(
        [benchmark(module, arguments, side, measuring.seconds) for side in settings.sides if measuring.benchmark],
        profile(workload, settings.test.options, measuring.seconds, settings.test.platform) if times else None,
        ablate(workload, settings.test, measuring.seconds) if measuring.ablate else None,
        count_traffic(workload, settings.test.options) if counts else None,
    )
