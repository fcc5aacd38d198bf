"""Proving that one step of a compilation keeps a module's results."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from hlo_tools.analysis.fingerprint import fingerprint
from hlo_tools.debug.bisection.findings import CompilationStep
from hlo_tools.debug.bisection.search import ModulePair
from hlo_tools.debug.differential.compare import Bounds, compare
from hlo_tools.debug.proof.cones import narrow_cones, wide_cones
from hlo_tools.debug.proof.nan_bits import defines_nan_bits, observes_nan_bits, with_bits_as_results
from hlo_tools.debug.proof.prove import prove, require_solver
from hlo_tools.debug.proof.signatures import with_one_signature
from hlo_tools.debug.proof.time_limit import OutOfTimeError, TimeLimit
from hlo_tools.debug.proof.verdicts import Counterexample, Outcome, Verdict
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.rewriting import Licence

_SEARCH_SECONDS = 3


class StepProof(NamedTuple):
    step: CompilationStep
    verdict: Verdict
    change: ModulePair | None = None  # if it is refuted: the modules that the counterexample tells apart
    where: str = ""  # the instruction that a rule replaced, with its place
    local: Verdict | None = None  # a counterexample to the rewrite alone, if it has one


def overall(proofs: Iterable[StepProof]) -> Outcome:
    outcomes = {proof.verdict.outcome for proof in proofs}
    return next((x for x in (Outcome.REFUTED, Outcome.UNKNOWN) if x in outcomes), Outcome.PROVED)


@dataclass
class StepProver:
    """`seconds` is the limit for each question."""

    seconds: float
    assume: frozenset[Licence] = frozenset()
    bounds: Bounds | None = None  # a counterexample to a whole module is past these, if a short search finds one
    _answers: dict[Hashable, Verdict] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_solver()

    def of_modules(self, before: Module, after: Module) -> Verdict:
        if (pair := with_one_signature(before, after)) is None:
            return Verdict(Outcome.UNKNOWN, "the step changes the module's signature")
        verdict = prove(*pair, timeout=self.seconds, assume=self.assume)
        example = verdict.counterexample
        if example and self.bounds and not compare([example.first], [example.second], self.bounds):
            return replace(verdict, counterexample=self._past_bounds(*pair) or example)
        return verdict

    def _past_bounds(self, a: Module, b: Module) -> Counterexample | None:
        from hlo_tools.debug.proof.counterexamples import Search

        try:
            return Search(a, b, self.assume, TimeLimit(self.seconds), self.bounds).run([], _SEARCH_SECONDS)
        except OutOfTimeError:
            return None

    def of_cones(self, a: Module, b: Module, seconds: float) -> Verdict:
        """The answer is remembered."""
        key = fingerprint(a.entry), fingerprint(b.entry), a.replica_count, a.num_partitions
        if key not in self._answers:
            self._answers[key] = prove(a, b, timeout=seconds, assume=self.assume)
        return self._answers[key]


@dataclass
class RewriteProver:
    """For the rewrites of one pass over a module."""

    prover: StepProver
    module: Module

    def verdict(self, old: Instruction, new: Instruction) -> Verdict:
        """For any values of what lies below the two, so a counterexample need not be one to the module."""
        start, half = time.monotonic(), self.prover.seconds / 2
        narrow = self._of_cones(old, narrow_cones(self.module, old, new), half)
        if narrow.outcome is Outcome.PROVED:
            return narrow
        spare = max(half - (time.monotonic() - start), 0)
        return self._of_cones(old, wide_cones(self.module, old, new), half + spare)

    def _of_cones(self, old: Instruction, cones: tuple[Module, Module], seconds: float) -> Verdict:
        if Licence.FINITE not in self.prover.assume and defines_nan_bits(old) and self._observes_nan_bits:
            cones = with_bits_as_results(cones[0]), with_bits_as_results(cones[1])
        return self.prover.of_cones(*cones, seconds)

    @cached_property
    def _observes_nan_bits(self) -> bool:
        return observes_nan_bits(self.module)
