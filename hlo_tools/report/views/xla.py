"""What the views show of a module that real XLA compiles: the result, its steps, and XLA's figures for memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hlo_tools.debug.arguments.fake import fill_elided_constants
from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.xla.compilation import Compilation
from hlo_tools.platforms.xla.gpu_targets import GpuTarget
from hlo_tools.platforms.xla.passes import recorded_steps
from hlo_tools.platforms.xla.platform import XlaPlatform
from hlo_tools.report.steps import PrintedStep, Recording
from hlo_tools.report.tables import heading, note, size_text

if TYPE_CHECKING:
    from rich.console import RenderableType

_JAX_POOL = 0.75  # the share of a GPU's memory that JAX takes by default


class CompiledByXla:
    """XLA dumps its steps only if they are asked for, since that takes longer than compiling."""

    def __init__(self, platform: Platform, module: Module, options: Options, warn: Callable[[str], None]) -> None:
        if not isinstance(platform, XlaPlatform):
            raise HloError(f"the passes of {platform.name} are not ours to show", hint="use hlo-dump --capture")
        self._platform, self._options, self._warn = platform, options, warn
        self._input = platform.optimize(module, options)
        self._remarks = [*self._input.remarks[len(module.remarks) :], *fill_elided_constants(self._input)]
        self._made: Compilation | None = None

    @property
    def compilation(self) -> Compilation:
        return self._made or self._compile(self._options)

    @cached_property
    def recording(self) -> Recording:
        with recorded_steps(self._options) as (dumping, steps):
            result = self._compile(dumping).module()
        return Recording([PrintedStep(x.name, x.pipeline or None, x.text) for x in steps], result)

    def _compile(self, options: Options) -> Compilation:
        made = self._platform.compilation(self._input, options)
        for remark in () if self._made else (*self._remarks, *made.remarks):
            self._warn(remark)
        self._made = made
        return made

    def memory_figures(self, constant_bytes: int) -> dict[str, Any]:
        """They replace the estimates of the memory view. XLA leaves constants out of its count."""
        backend, stats = self.compilation.backend, self.compilation.memory
        if stats is None:
            return {}
        peak = stats.total_bytes + constant_bytes
        figures: dict[str, Any] = {
            "basis": "xla",
            "peak_bytes": peak,
            "argument_bytes": stats.argument_bytes,
            "result_bytes": stats.result_bytes - stats.alias_bytes,
            "temp_bytes": stats.temp_bytes,
        }
        if isinstance(backend, GpuTarget):
            capacity = backend.memory_bytes
            figures["device"] = {"name": backend.name, "memory_bytes": capacity, "fits": peak <= capacity}
        return figures


def fit_verdict(data: dict[str, Any]) -> Iterator[RenderableType]:
    """For the memory view's data, if it has a `device`."""
    device, peak = data["device"], data["peak_bytes"]
    capacity = device["memory_bytes"]
    verdict = "It fits" if device["fits"] else "It does not fit"
    yield heading(f"{verdict} on the {device['name']}", f"{peak / capacity:.1%} of its {size_text(capacity)}")
    if device["fits"] and peak > _JAX_POOL * capacity:
        yield note(f"JAX takes {_JAX_POOL:.0%} of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION gives it more.")
