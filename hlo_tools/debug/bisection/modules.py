"""Bisecting one module on a platform: check its results, find the step to blame, and reduce the case."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hlo_tools.debug.bisection.backend import first_wrong_instruction
from hlo_tools.debug.bisection.compilers import CompilerUnderTest
from hlo_tools.debug.bisection.divergence import diverging
from hlo_tools.debug.bisection.failures import CompileCrash
from hlo_tools.debug.bisection.findings import Blame, Finding
from hlo_tools.debug.bisection.oracle import Oracle, draws_numbers
from hlo_tools.debug.bisection.search import ModulePair, place_blame
from hlo_tools.debug.bisection.translation import check_translation
from hlo_tools.debug.differential.compare import Bounds, blind_spot, compare
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.debug.reduction.shardings import with_all_shardings
from hlo_tools.errors import HloError, InternalError, PlatformCrash
from hlo_tools.ir import ops
from hlo_tools.ir.types import Array

# From a case that fails, a test for the same fault, and the names of suspect instructions, to a smaller case.
Reducer = Callable[[Case, Callable[[Case], bool], list[str]], Case]

_HANG_SECONDS = 5.0  # what counts as a hang during a reduction, whose outcome is then confirmed with the full limit
_QUOTED_WORDS = 40
_ONLY_TRANSLATED = (
    "XLA is right on this StableHLO as it stands, and fails only on our translation of it to HLO, which "
    "run-hlo-module uses; hlo-opt writes that HLO, and it can be bisected too"
)


@dataclass
class ModuleBisector:
    compiler: CompilerUnderTest
    bounds: Bounds
    reference: CompilerUnderTest | None = None  # None for the interpreter
    reduce: Reducer | None = None
    progress: Callable[[str], None] = lambda _: None

    def bisect(self, case: Case, stablehlo: str | None = None) -> Finding:
        """`stablehlo` is the text that the module was read from, if XLA can compile that as it stands."""
        oracle = self._first_oracle(case)
        finding = self._try(oracle, explain=True)
        if self.reference and not finding.crash:
            if not self._differs_from_reference(oracle, self.reference):
                return Finding(case.module.name, Blame.CLEAN, remarks=finding.remarks)
            if not finding.blame.is_fault:
                return self._bisect_reference(case, self.reference)
        if stablehlo and self.compiler.platform.foreign and self.compiler.passes is None:
            as_given = dataclasses.replace(self, compiler=self.compiler.for_text(stablehlo))
            if other := as_given._overrule(finding, oracle):
                other.stablehlo = stablehlo
                return other
        if not finding.blame.is_fault:
            return finding
        self.progress(f"{'no result' if finding.crash else 'the results differ'}; looking for the first wrong step")
        if change := self._place(finding, oracle):
            finding.divergence = diverging(change, oracle)
        self._narrow(case, finding)
        if draws_numbers(case.module):
            finding.remarks.append("the module has rng instructions, which may rightly differ between platforms")
        return finding

    def replay(self, finding: Finding) -> None:
        """Reduce a fault that was found in another compiler's dumps, if this one has it too."""
        name = self.compiler.platform.name
        try:
            if finding.case and self._has_fault(finding.case, finding):
                finding.reduced = finding.case
                self._reduce(finding.case, finding)
            else:
                finding.remarks.append(f"{name} does not have this fault, so it cannot be reduced there")
        except HloError as error:
            finding.remarks.append(f"the fault cannot be reduced on {name}: {error.message}")

    def _overrule(self, translated: Finding, oracle: Oracle) -> Finding | None:
        """What XLA does with the user's own text, if that is not what it does with our HLO, which lacks Shardy."""
        try:
            direct = self._try(oracle, explain=True)
        except HloError as error:
            if translated.blame.is_fault:
                translated.remarks.append(f"the fault is not confirmed on the StableHLO as it stands: {error.message}")
            return None
        if translated.blame.is_fault and direct.blame is Blame.CLEAN:
            direct.remarks.append(_ONLY_TRANSLATED)
            return direct
        if not direct.blame.is_fault or translated.fails_like(direct):
            return None
        if not translated.blame.is_fault and self._place_in_compilation(direct, oracle):
            direct.remarks.append("our translation to HLO does not show this fault, so it is not reduced")
            return direct
        how = " ".join(direct.crash.split()[:_QUOTED_WORDS]) if direct.crash else "its results are wrong"
        translated.remarks.append(f"on the StableHLO as it stands, XLA fails in another way: {how}")
        return None

    def _place_in_compilation(self, finding: Finding, oracle: Oracle) -> bool:
        """Whether a step is wrong, or XLA fails on text that it accepted. Any other fault may be in how we run it."""
        if isinstance(finding.failure, CompileCrash):
            self.compiler.place_failure(finding, oracle.case.module)
            return finding.last_right is not None
        if change := self._place(finding, oracle) if finding.mismatches else None:
            finding.divergence = diverging(change, oracle)
        return change is not None

    def _narrow(self, case: Case, finding: Finding) -> None:
        """Reduce the case, and find the instruction if that is still unknown."""
        is_slow = finding.failure is not None and finding.failure.timed_out and self.compiler.seconds > _HANG_SECONDS
        quick = self._with_time_limit(_HANG_SECONDS) if is_slow else self
        quick._reduce(case, finding)
        if is_slow and finding.reduced not in (None, case) and not self._fails_like(finding, finding.reduced or case):
            finding.reduced = None
            finding.remarks.append("it is not reduced: smaller modules are slow, but end within --timeout")
        # The walk ends at a tuple if a step has renamed and rearranged all before it, as XLA's import may.
        if not finding.divergence or isinstance(finding.divergence.instr.op, ops.Tuple):
            # On the reduced case this takes few runs, and calls no longer hide the instructions in them.
            finding.divergence = first_wrong_instruction(finding.reduced or case, partial(quick._fails_like, finding))

    def _with_time_limit(self, seconds: float) -> ModuleBisector:
        return dataclasses.replace(self, compiler=dataclasses.replace(self.compiler, seconds=seconds))

    def _reduce(self, case: Case, finding: Finding) -> None:
        if not self.reduce:
            return
        suspects = [finding.divergence.instr.name] if finding.divergence else []
        with contextlib.suppress(HloError, InternalError):
            if (annotated := with_all_shardings(case)) and self._has_fault(annotated, finding):
                case = annotated
        finding.reduced = self.reduce(case, lambda smaller: self._has_fault(smaller, finding), suspects)

    def _changes_devices(self, case: Case) -> bool:
        """True of a part of a global module that was taken from a manual region: each device would need arguments."""
        return Devices.of(case.module, self.compiler.options).grid != case.grid

    def _oracle(self, case: Case) -> Oracle:
        return Oracle(case, self.bounds, self.compiler.seconds, self.compiler.options)

    def _first_oracle(self, case: Case) -> Oracle:
        """A module that never ends on its arguments is a hang, as it is for `run-hlo-module`."""
        start = time.monotonic()
        try:
            return self._oracle(case)
        except HloError as error:
            if time.monotonic() - start < self.compiler.seconds:
                raise
            hint = "--inputs gives real arguments, and --timeout more time"
            raise PlatformCrash(f"{error.message}; {hint}", timed_out=True) from None

    def _try(self, oracle: Oracle, explain: bool = False) -> Finding:
        """One run, against the interpreter."""
        finding = Finding(oracle.case.module.name, Blame.UNPLACED, oracle.case)
        try:
            results = self.compiler.run(oracle.case, oracle.feeds(), finding.remarks)
        except (PlatformCrash, InternalError) as error:
            finding.record(error)
            return finding
        finding.mismatches = oracle.mismatches(results)
        if not finding.mismatches:
            finding.blame = Blame.CLEAN if any(x.size for x in results) else Blame.INCONCLUSIVE
        if explain and (remark := _caveat(oracle, results)):
            finding.remarks.append(remark)
        return finding

    def _place(self, finding: Finding, oracle: Oracle) -> ModulePair | None:
        module, change = oracle.case.module, None
        if isinstance(finding.failure, CompileCrash):
            self.compiler.place_failure(finding, module)
        else:
            change = place_blame(finding, self.compiler.checkpoints(module), oracle)
        if not self.compiler.platform.foreign or finding.pass_name or finding.blame is Blame.BACKEND:
            return change
        if translated := check_translation(finding, self.compiler, oracle):
            return ModulePair(module, translated)
        refusal = finding.failure and finding.failure.__cause__
        if isinstance(refusal, HloError) and finding.blame is Blame.PASS and finding.last_right is None:
            raise refusal  # XLA did not accept the module in the first place
        return change

    def _differs_from_reference(self, oracle: Oracle, reference: CompilerUnderTest) -> bool:
        sides = (side.run(oracle.case, oracle.feeds(), []) for side in (self.compiler, reference))
        return bool(compare(next(sides), next(sides), self.bounds))

    def _bisect_reference(self, case: Case, reference: CompilerUnderTest) -> Finding:
        finding = dataclasses.replace(self, compiler=reference, reference=None).bisect(case)
        finding.in_reference = True
        names = self.compiler.platform.name, reference.platform.name
        finding.remarks.append("{} and {} differ, but {} agrees with the interpreter".format(*names, names[0]))
        return finding

    def _fails_like(self, sought: Finding, case: Case) -> bool:
        try:
            return not self._changes_devices(case) and self._try(self._oracle(case)).fails_like(sought)
        except HloError:
            return False

    def _has_fault(self, case: Case, sought: Finding) -> bool:
        """A smaller module may well fail for another reason, and its reproducer would then point to the wrong pass."""
        if self._changes_devices(case):
            return False
        oracle = self._oracle(case)
        finding = self._try(oracle)
        if not finding.fails_like(sought):
            return False
        self._place(finding, oracle)
        return finding.is_same_fault(sought)


def _caveat(oracle: Oracle, results: list[Array]) -> str | None:
    if oracle.mismatches(results):
        return "rounding explains this difference, so it need not be a bug" if oracle.is_rounding(results) else None
    if compare(results, oracle.expected, oracle.bounds):
        return "the results differ, but rounding explains it"
    if compare(results, oracle.expected, Bounds()):
        return "the results do differ by run-hlo-module's bounds; to bisect that, add --abs_error=1e-3 --rel_error=1e-3"
    return blind_spot(results, oracle.bounds)
