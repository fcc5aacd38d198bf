"""What is under test: a platform, perhaps after passes that the user chose, and the steps that it takes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import partial

from hlo_tools.debug.bisection import rewrites
from hlo_tools.debug.bisection.findings import CompilationStep
from hlo_tools.debug.bisection.oracle import outputs
from hlo_tools.debug.bisection.search import Checkpoint
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import pin_partitioning
from hlo_tools.errors import InternalError
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.platforms.isolation.remote import guarded
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.registry import transforms
from hlo_tools.runtime.feeds import Feeds

# XLA's import goes through StableHLO, whose conversions have faults of their own.
_OUTSIDE_ANY_PASS = ("import", "pipeline-start", "optimizations")


@dataclass(frozen=True)
class CompilerUnderTest:
    platform: Platform
    options: Options
    seconds: float  # for each compilation and each run
    passes: tuple[str, ...] | None = None  # in the place of the platform's optional passes

    def run(self, case: Case, feeds: Feeds, remarks: list[str]) -> list[Array]:
        """Raises PlatformCrash on a crash or a hang, and InternalError if one of our passes fails."""
        options = pin_partitioning(case.module, self._own_options)
        executable = guarded(self.platform, self.seconds).build(self._after_passes(case.module), options)
        remarks += executable.remarks
        return outputs(partial(case.devices.run, executable, [x.copy() for x in case.arguments]), feeds)

    def checkpoints(self, module: Module) -> list[Checkpoint]:
        if self.passes is None:
            return self._own_checkpoints(module)
        chosen = rewrites.checkpoints_of(transforms(self.passes), module, self.options)
        try:
            own = self._own_checkpoints(self._after_passes(module))
        except InternalError:
            return chosen
        return chosen + [Checkpoint(step._replace(limit=None), load) for step, load in own]  # no flag stops at these

    @property
    def _own_options(self) -> Options:
        if self.passes is None:
            return self.options
        # XLA cannot tell the passes that it needs from the others, so all of them run.
        return dataclasses.replace(self.options, bisect_limit=-1, xla_disable_all_hlo_passes=not self.platform.foreign)

    def _after_passes(self, module: Module) -> Module:
        return module if self.passes is None else transforms(self.passes).optimize(module, self.options)

    def _own_checkpoints(self, module: Module) -> list[Checkpoint]:
        if not self.platform.foreign:
            return rewrites.checkpoints_of(self.platform, module, self._own_options)
        from hlo_tools.platforms.xla.passes import pass_steps

        checkpoints = []
        for number, step in enumerate(pass_steps(self.platform, module, self._own_options, self.seconds)):
            name = None if step.name in _OUTSIDE_ANY_PASS else step.name
            where = f"{step.pipeline}: " if step.pipeline else ""
            checkpoints.append(Checkpoint(CompilationStep(f"step {number} ({where}{step.name})", name), step.load))
        return checkpoints
