"""What is under test: a platform, perhaps after passes that the user chose, and the steps that it takes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

from hlo_tools.debug.bisection import rewrites
from hlo_tools.debug.bisection.failures import CompileCrash, compiling
from hlo_tools.debug.bisection.findings import Blame, Finding
from hlo_tools.debug.bisection.oracle import outputs
from hlo_tools.debug.bisection.sandbox import PassCrash, try_passes
from hlo_tools.debug.bisection.search import Checkpoint, first_wrong_step
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import pin_partitioning
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.platforms.isolation.remote import guarded
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.registry import transforms
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.system import SYSTEM

if TYPE_CHECKING:
    from hlo_tools.platforms.xla.platform import XlaPlatform


@dataclass(frozen=True)
class CompilerUnderTest:
    platform: Platform
    options: Options
    seconds: float  # for each compilation and each run
    passes: tuple[str, ...] | None = None  # in the place of the platform's optional passes
    forks: bool = False  # whether our passes are tried in a fork first, so that their crash or hang can be reported

    def run(self, case: Case, feeds: Feeds, remarks: list[str]) -> list[Array]:
        """Raises PlatformCrash on a crash or a hang. It is a CompileCrash if the compilation fails in any way."""
        options = pin_partitioning(case.module, self._own_options)
        with compiling():
            self._try_passes(transforms(self.passes or ()), case.module, self.options)
            module = self._after_passes(case.module)
            self._try_passes(self.platform, module, options)
            executable = guarded(self.platform, self.seconds).build(module, options)
        remarks += executable.remarks
        return outputs(partial(case.devices.run, executable, [x.copy() for x in case.arguments]), feeds)

    def checkpoints(self, module: Module) -> list[Checkpoint]:
        if self.passes is None:
            return self._own_checkpoints(module)
        chosen = rewrites.checkpoints_of(transforms(self.passes), module, self.options)
        own = self._own_checkpoints(after_passes) if (after_passes := self._unless_passes_fail(module)) else []
        return chosen + [Checkpoint(step._replace(limit=None), load) for step, load in own]  # no flag stops at these

    def pipelines(self) -> list[tuple[Platform, Options]]:
        """Those of our own that a module goes through, in order."""
        chosen = [] if self.passes is None else [(transforms(self.passes), self.options)]
        return chosen if self.platform.foreign else [*chosen, (self.platform, self._own_options)]

    def foreign_steps(self, module: Module) -> tuple[list[Checkpoint], str | None]:
        """XLA's steps for a module that has been through any chosen passes, and the pass that it did not finish."""
        from hlo_tools.debug.bisection.xla_steps import checkpoints_in
        from hlo_tools.platforms.xla.passes import steps_until_failure

        options = pin_partitioning(module, self._own_options)
        steps, running = steps_until_failure(self.platform, module, options, self.seconds)
        return checkpoints_in(steps), running[1] if running else None if steps else "import"

    def compiled_steps(self, module: Module, remarks: list[str]) -> list[Checkpoint]:
        """XLA's own steps, where it only compiles. A compilation that fails raises CompileCrash, as in `run`."""
        from hlo_tools.debug.bisection.xla_steps import checkpoints_in
        from hlo_tools.platforms.xla.passes import recorded_steps

        with compiling(), recorded_steps(pin_partitioning(module, self._own_options)) as (options, steps):
            self._try_passes(transforms(self.passes or ()), module, self.options)
            module = self.platform.optimize(self._after_passes(module), options)
            remarks += (*module.remarks, *self._xla.compilation(module, options, self.seconds).remarks)
        return checkpoints_in(steps)

    def place_failure(self, finding: Finding, module: Module) -> None:
        """Fill in the step at which the compilation failed. Values play no part in that, so nothing is interpreted."""
        if isinstance(failure := finding.failure, PassCrash):
            finding.blame, finding.step, finding.last_right = Blame.PASS, failure.step, failure.last_right
        elif self.platform.foreign and (after_passes := self._unless_passes_fail(module)):
            from hlo_tools.debug.bisection import xla_steps
            from hlo_tools.platforms.xla.passes import steps_until_failure

            options = pin_partitioning(module, self._own_options)
            xla_steps.place_failure(finding, *steps_until_failure(self.platform, after_passes, options, self.seconds))
        else:
            first_wrong_step(finding, module, self.checkpoints(module), lambda _: False)

    def translated(self, module: Module) -> Module:
        """What XLA is handed for the module."""
        options = pin_partitioning(module, self._own_options)
        return self._xla.translation(self._after_passes(module), options, self.seconds)

    def for_text(self, stablehlo: str) -> CompilerUnderTest:
        """The same XLA, which compiles this text in the place of the module that we read from it."""
        return dataclasses.replace(self, platform=self._xla.for_text(stablehlo))

    @property
    def _xla(self) -> XlaPlatform:
        return cast("XlaPlatform", self.platform)  # no other platform is foreign

    def _unless_passes_fail(self, module: Module) -> Module | None:
        try:
            with compiling():
                return self._after_passes(module)
        except CompileCrash:
            return None

    @property
    def _own_options(self) -> Options:
        if self.passes is None:
            return self.options
        # XLA cannot tell the passes that it needs from the others, so all of them run.
        return dataclasses.replace(self.options, bisect_limit=-1, xla_disable_all_hlo_passes=not self.platform.foreign)

    def _after_passes(self, module: Module) -> Module:
        return module if self.passes is None else transforms(self.passes).optimize(module, self.options)

    def _try_passes(self, platform: Platform, module: Module, options: Options) -> None:
        if self.forks and SYSTEM.can_fork and platform.pipeline:
            try_passes(platform, module, options, self.seconds)

    def _own_checkpoints(self, module: Module) -> list[Checkpoint]:
        if not self.platform.foreign:
            return rewrites.checkpoints_of(self.platform, module, self._own_options)
        from hlo_tools.debug.bisection.xla_steps import checkpoints_in
        from hlo_tools.platforms.xla.passes import pass_steps

        return checkpoints_in(pass_steps(self.platform, module, self._own_options, self.seconds))
