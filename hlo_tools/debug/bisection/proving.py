"""Bisecting with no failing input: each step is put to the prover, and a counterexample becomes the failing case."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hlo_tools import formats
from hlo_tools.debug.bisection import constants
from hlo_tools.debug.bisection.compilers import CompilerUnderTest
from hlo_tools.debug.bisection.divergence import diverging
from hlo_tools.debug.bisection.findings import Blame, CompilationStep, Finding
from hlo_tools.debug.bisection.modules import ModuleBisector
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.debug.bisection.pipeline_proofs import ROUNDING_PASSES, prove_pipeline
from hlo_tools.debug.bisection.repair import repair_dump
from hlo_tools.debug.bisection.search import Checkpoint, ModulePair
from hlo_tools.debug.bisection.step_proofs import StepProof, StepProver, overall
from hlo_tools.debug.differential.compare import Bounds, compare
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.proof.verdicts import Outcome, Verdict
from hlo_tools.errors import HloError, InternalError
from hlo_tools.formats.dump_folder import DumpedModule, DumpedStep
from hlo_tools.formats.dump_nesting import responsible_passes
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.platforms.platform import elided_constants

_EXACT = Bounds(0, 0)
_NOT_DUMPED = "they were not dumped, as they are under --xla_dump_hlo_pass_re=.*"
_UNFINISHED = "XLA did not finish it; without --prove, hlo-bisect finds out why"
_WITHIN_BOUNDS = "the results change, but by no more than the bounds on the counterexample that was found"


class ProvedSteps(NamedTuple):
    finding: Finding
    proofs: list[StepProof]
    refutation: StepProof | None = None  # the one that is blamed


@dataclass
class ProvingBisector:
    """XLA takes small liberties in most modules, so a counterexample past the bounds is blamed before any other."""

    prover: StepProver
    bounds: Bounds
    seconds: float  # for each run
    options: Options
    is_lenient: bool = False  # whether a counterexample within the bounds is no fault at all
    progress: Callable[[str], None] = lambda _: None

    def of_compiler(self, module: Module, compiler: CompilerUnderTest, only_chosen: bool) -> ProvedSteps:
        """With `only_chosen`, the platform's own steps, which follow the chosen passes, are left out."""
        proofs: list[StepProof] = []
        current = module
        for platform, options in compiler.pipelines()[: 1 if only_chosen else None]:
            self.progress(f"proving the steps of {', '.join(compiler.passes or ()) or platform.name}")
            found = prove_pipeline(current, platform, options, self.prover, self._is_past_bounds)
            if current is not module:  # no flag stops at these
                found = [x._replace(step=x.step._replace(limit=None)) for x in found]
            proofs += found
            if proofs and self._is_past_bounds(proofs[-1]):
                return self._conclude(module.name, module, proofs)
            current = platform.optimize(current, options)
        if compiler.platform.foreign and not only_chosen:
            checkpoints, unfinished = compiler.foreign_steps(current)
            proofs += self._of_checkpoints(current, checkpoints)
            if unfinished:
                proofs.append(StepProof(CompilationStep(unfinished, unfinished), Verdict(Outcome.UNKNOWN, _UNFINISHED)))
        return self._conclude(module.name, module, proofs)

    def of_dump(self, dumped: DumpedModule) -> ProvedSteps:
        proofs = list(self._of_checkpoints(None, _dumped_checkpoints(dumped)))
        if len(dumped.steps) < 2:
            proofs.append(StepProof(CompilationStep("the passes"), Verdict(Outcome.UNKNOWN, _NOT_DUMPED)))
        return self._conclude(dumped.title, None, proofs)

    def _of_checkpoints(self, before: Module | None, checkpoints: list[Checkpoint]) -> Iterator[StepProof]:
        """Each is held against the last that could be read."""
        self.progress(f"proving XLA's {len(checkpoints)} steps")
        for step, load in checkpoints:
            try:
                verify(after := load())
            except HloError as error:
                yield StepProof(step, Verdict(Outcome.UNKNOWN, error.message))
                continue
            if before is not None:
                verdict = self.prover.of_modules(before, after)
                yield (proof := StepProof(step, verdict, ModulePair(before, after) if verdict.counterexample else None))
                if self._is_past_bounds(proof):
                    return
            before = after

    def _oracle(self, module: Module, arguments: Iterable[Array], bounds: Bounds) -> Oracle:
        return Oracle(Case.of(module, list(arguments), self.options), bounds, self.seconds, self.options)

    def _is_past_bounds(self, proof: StepProof) -> bool:
        if not (proof.change and proof.verdict.counterexample):
            return False
        try:
            oracle = self._oracle(proof.change.right, proof.verdict.counterexample.arguments, self.bounds)
            return bool(oracle.mismatches(oracle.outputs_of(proof.change.wrong)))
        except HloError:
            return False

    def _conclude(self, title: str, given: Module | None, proofs: list[StepProof]) -> ProvedSteps:
        blamed = next(filter(self._is_past_bounds, proofs), None)
        proofs = [x if x is blamed else self._within_bounds(x) for x in proofs]
        blamed = blamed or next((x for x in proofs if x.change), None)
        finding = Finding(title, Blame.CLEAN if overall(proofs) is Outcome.PROVED else Blame.INCONCLUSIVE)
        finding.steps_compared = sum(x.verdict.outcome is not Outcome.UNKNOWN for x in proofs)
        if blamed:
            earlier = proofs[: next(n for n, x in enumerate(proofs) if x is blamed)]
            finding.last_right = next((x.step for x in earlier[::-1] if x.verdict.outcome is Outcome.PROVED), None)
            self._blame(finding, blamed, given)
        return ProvedSteps(finding, proofs, blamed)

    def _within_bounds(self, proof: StepProof) -> StepProof:
        is_excused = proof.change and (self.is_lenient or proof.step.pass_name in ROUNDING_PASSES)
        return proof._replace(verdict=Verdict(Outcome.UNKNOWN, _WITHIN_BOUNDS), change=None) if is_excused else proof

    def _blame(self, finding: Finding, proof: StepProof, given: Module | None) -> None:
        """The case is the module as it was given, unless an earlier step has changed its arguments."""
        assert proof.change and proof.verdict.counterexample
        arguments, right = list(proof.verdict.counterexample.arguments), proof.change.right
        finding.blame, finding.step = Blame.PASS, proof.step
        module = given if given and _parameters(given) == _parameters(right) else right
        finding.case = Case.of(module, arguments, self.options)
        with contextlib.suppress(HloError):
            oracle = self._oracle(module, arguments, self.bounds if self._is_past_bounds(proof) else _EXACT)
            finding.mismatches = oracle.mismatches(oracle.outputs_of(proof.change.wrong))
            finding.divergence = diverging(proof.change, oracle) if finding.mismatches else None

    def reduce(self, finding: Finding, bisector: ModuleBisector) -> bool:
        """Whether a run on the platform shows the fault. If it does not, the case is reduced on the step alone."""
        assert finding.case and finding.step
        by_running = dataclasses.replace(finding, remarks=[])
        bisector.replay(by_running)
        finding.reduced = by_running.reduced
        still_fails = partial(self._step_changes_results, bisector.compiler, finding.step)
        if not by_running.reduced and bisector.reduce and still_fails(finding.case):
            finding.reduced = bisector.reduce(finding.case, still_fails, [finding.step.rewritten or ""])
        return by_running.reduced is not None

    def _step_changes_results(self, compiler: CompilerUnderTest, sought: CompilationStep, case: Case) -> bool:
        checkpoints = [Checkpoint(CompilationStep(""), lambda: case.module), *compiler.checkpoints(case.module)]
        for before, after in pairwise(checkpoints):
            if after.step.pass_name == sought.pass_name and sought.rule in (None, after.step.rule):
                with contextlib.suppress(HloError, InternalError):
                    oracle = self._oracle(before.module(), case.arguments, _EXACT)
                    if _differ(oracle.outputs_of(after.module()), oracle.expected):
                        return True
        return False


def _parameters(module: Module) -> list[object]:
    return [leaf.without_layout() for shape in module.entry.signature.parameters for leaf in shape.arrays()]


def _differ(actual: list[Array], expected: list[Array]) -> bool:
    """In any value, or in the sign of a zero."""

    def negative_zeros(array: Array) -> Array:
        values = Literal.from_array(array).values()
        return np.asarray((values == 0) & np.signbit(values.real.astype(np.float64)))

    if compare(actual, expected, _EXACT):
        return True
    return any((negative_zeros(x) != negative_zeros(y)).any() for x, y in zip(actual, expected, strict=True))


def _dumped_checkpoints(dumped: DumpedModule) -> list[Checkpoint]:
    """They must be loaded in order, since a step's elided constants are those of the one before, known or not."""
    earlier: Module | None = None

    def load(dump: DumpedStep) -> Module:
        nonlocal earlier
        module = formats.load(dump.path)
        repair_dump(module, earlier)
        if dump.proto and elided_constants(module):
            with contextlib.suppress(HloError):
                constants.copy_by_name(module, formats.load(dump.proto))
        if earlier:
            constants.copy_by_name(module, earlier)
        earlier = module
        return module

    steps = zip(dumped.steps, responsible_passes(dumped.steps), strict=True)
    return [Checkpoint(CompilationStep(dump.label, name), partial(load, dump)) for dump, name in steps]
