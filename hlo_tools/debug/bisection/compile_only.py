"""Bisecting XLA for a device that is only described. The interpreter runs XLA's last step in the device's place."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.bisection.findings import Blame, Finding, Skipped
from hlo_tools.debug.bisection.modules import ModuleBisector
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.debug.bisection.search import Checkpoint, place_blame
from hlo_tools.debug.differential.compare import Bounds, blind_spot, compare
from hlo_tools.debug.differential.liberties import Liberties
from hlo_tools.debug.execution.case import Case
from hlo_tools.errors import HloError, InternalError, PlatformCrash
from hlo_tools.ir.types import Array

_EXCESS_PRECISION = "xla_allow_excess_precision"
_STRAY_DRAWS = 3
_NOT_RUN = "XLA's passes were checked by interpreting their output; no kernel ran, so one may still be wrong"


class CompileOnlyBisector(ModuleBisector):
    """XLA may round in its own way and keep excess precision, so neither counts as a fault."""

    def bisect(self, case: Case, stablehlo: str | None = None) -> Finding:
        if self.reference:
            hint = "leave out --reference_platform"
            raise HloError("where XLA only compiles, its steps are compared with the interpreter", hint=hint)
        oracle = self._first_oracle(case)
        first = self._try(oracle, explain=True)
        if not first.blame.is_fault:
            return first
        if first.crash:
            return super().bisect(case, stablehlo)
        finding = ModuleBisector.bisect(self._without_excess_precision(), case, stablehlo)
        if not finding.blame.is_fault:
            step = self._first_change(oracle)
            finding.remarks.append(f"the results change at {step}, but not with --{_EXCESS_PRECISION}=false")
        return finding

    def search(self, case: Case, stablehlo: str | None = None) -> Finding:
        """With no run that went wrong, the arguments are a guess. If they show nothing, indices stray out of range."""
        finding, fake = self.bisect(case, stablehlo), FakeData(case.module).with_stray_indices()
        for _ in range(_STRAY_DRAWS if finding.blame is Blame.CLEAN and any(fake.indices()) else 0):
            choices = zip(fake.indices(), case.devices.fake_arguments(fake), case.arguments, strict=True)
            strayed = dataclasses.replace(case, arguments=[new if is_index else old for is_index, new, old in choices])
            with contextlib.suppress(HloError, PlatformCrash):  # on these arguments a loop may never end
                if (other := self.bisect(strayed, stablehlo)).blame.is_fault:
                    other.remarks.append("the fault shows only once some fake indices are out of range")
                    return other
        return finding

    def _without_excess_precision(self) -> CompileOnlyBisector:
        others = dict(self.compiler.options.others) | {_EXCESS_PRECISION: "false"}
        options = dataclasses.replace(self.compiler.options, others=tuple(others.items()))
        return dataclasses.replace(self, compiler=dataclasses.replace(self.compiler, options=options))

    def _oracle(self, case: Case) -> Oracle:
        oracle = super()._oracle(case)
        oracle.bounds = oracle.bounds._replace(rounding=Liberties.of("xla"))  # not a GPU's: nothing is run in TF32
        return oracle

    def _try(self, oracle: Oracle, explain: bool = False) -> Finding:
        finding = Finding(oracle.case.module.name, Blame.UNPLACED, oracle.case)
        try:
            checkpoints = self.compiler.compiled_steps(oracle.case.module, finding.remarks)
        except (PlatformCrash, InternalError) as error:
            finding.record(error)
            return finding
        results = _last_results(checkpoints, oracle, finding)
        finding.mismatches = oracle.mismatches(results) if results else []
        if finding.mismatches:
            finding.skipped, finding.steps_compared = [], 0  # the search gives its own account
            return finding
        finding.blame = Blame.CLEAN if any(x.size for x in results) and not finding.skipped else Blame.INCONCLUSIVE
        if explain and results:
            finding.remarks += filter(None, [self._caveat(oracle, results), _NOT_RUN])
        return finding

    def _caveat(self, oracle: Oracle, results: list[Array]) -> str | None:
        if compare(results, oracle.expected, oracle.bounds):
            literal = super()._oracle(oracle.case)
            literal.bounds = literal.bounds._replace(rounding=None)
            return f"the results are past the bounds at {self._first_change(literal)}, but rounding explains it"
        if compare(results, oracle.expected, Bounds()):
            return "the results differ within the bounds; to bisect that, add --abs_error=1e-3 --rel_error=1e-3"
        return blind_spot(results, oracle.bounds)

    def _first_change(self, oracle: Oracle) -> str:
        finding = Finding(oracle.case.module.name, Blame.UNPLACED)
        place_blame(finding, self.compiler.checkpoints(oracle.case.module), oracle)
        return finding.step.label if finding.step else "some step"


def _last_results(checkpoints: list[Checkpoint], oracle: Oracle, finding: Finding) -> list[Array]:
    """Those of the last step that can be interpreted. The finding is told which could not."""
    start = time.monotonic()
    for checkpoint in reversed(checkpoints):
        try:
            results = oracle.outputs_of(checkpoint.module())
        except HloError as error:
            finding.skipped.insert(0, Skipped(checkpoint.step, error.message))
            if time.monotonic() - start > oracle.seconds:  # each of dozens of steps might take as long
                break
        else:
            if finding.skipped:  # the report says how far the verdict reaches
                finding.last_right, finding.steps_compared = checkpoint.step, 1
            return results
    return []
