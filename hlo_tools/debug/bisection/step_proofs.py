"""Proving that one step of a compilation keeps a module's results."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo_tools.analysis.fingerprint import fingerprint
from hlo_tools.debug.bisection.findings import CompilationStep
from hlo_tools.debug.bisection.search import ModulePair
from hlo_tools.debug.proof.cones import narrow_cones, wide_cones
from hlo_tools.debug.proof.prove import prove
from hlo_tools.debug.proof.signatures import with_one_signature
from hlo_tools.debug.proof.verdicts import Outcome, Verdict
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.rewriting import Licence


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
    _answers: dict[Hashable, Verdict] = field(default_factory=dict)

    def of_rewrite(self, module: Module, old: Instruction, new: Instruction) -> Verdict:
        """For any values of what lies below the two, so a counterexample need not be one to the module."""
        start = time.monotonic()
        narrow = self._remembered(*narrow_cones(module, old, new), self.seconds / 2)
        if narrow.outcome is Outcome.PROVED:
            return narrow
        rest = max(self.seconds - (time.monotonic() - start), self.seconds / 2)
        return self._remembered(*wide_cones(module, old, new), rest)

    def of_modules(self, before: Module, after: Module) -> Verdict:
        if (pair := with_one_signature(before, after)) is None:
            return Verdict(Outcome.UNKNOWN, "the step changes the module's signature")
        return prove(*pair, timeout=self.seconds, assume=self.assume)

    def _remembered(self, a: Module, b: Module, seconds: float) -> Verdict:
        key = fingerprint(a.entry), fingerprint(b.entry), a.replica_count, a.num_partitions
        if key not in self._answers:
            self._answers[key] = prove(a, b, timeout=seconds, assume=self.assume)
        return self._answers[key]
