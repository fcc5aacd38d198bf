"""Proving each step of one of our own pipelines while it runs: each rewrite by a rule, and any other pass whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from hlo_tools.debug.bisection.findings import CompilationStep
from hlo_tools.debug.bisection.rewrites import Recorder, replay
from hlo_tools.debug.bisection.search import ModulePair
from hlo_tools.debug.bisection.step_proofs import RewriteProver, StepProof, StepProver
from hlo_tools.debug.execution.devices import pin_partitioning
from hlo_tools.debug.proof.verdicts import Outcome, Verdict
from hlo_tools.errors import InternalError
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.passes.registry import Pass, Replacement
from hlo_tools.passes.rewriting import Licence
from hlo_tools.platforms.platform import Platform

# Each spells out a composite operation and rounds its own steps, so other bits than the interpreter's are no fault.
ROUNDING_PASSES = frozenset(
    {
        "batchnorm_expander",
        "cholesky_expander",
        "logistic-expander",
        "math-function-expander",
        "scaled-dot-rewriter",
        "triangular_solve_expander",
    }
)
_ROUNDS = "the pass rounds its own steps, as an expander may"
_UNREACHED = "it is wrong for some operands, but no arguments were found on which a result changes"


def licences(options: Options) -> frozenset[Licence]:
    return frozenset(Licence if options.xla_cpu_enable_fast_math else ())


def prove_pipeline(
    module: Module,
    platform: Platform,
    options: Options,
    prover: StepProver,
    is_last: Callable[[StepProof], bool] = lambda proof: proof.verdict.outcome is Outcome.REFUTED,
) -> list[StepProof]:
    """A proof for each step that changes a copy of the module, up to the first that `is_last` accepts."""
    options = pin_partitioning(module, options.without_dumps())
    observer = _Prover(prover, partial(replay, platform, module, options), is_last)
    with contextlib.suppress(_Stop):
        platform.optimize(module, options, [observer])
    return observer.proofs


class _Stop(Exception):
    """Ends the pipeline early."""


class _Prover(Recorder):
    def __init__(
        self, prover: StepProver, replay: Callable[[int], Module], is_last: Callable[[StepProof], bool]
    ) -> None:
        super().__init__()
        self.proofs: list[StepProof] = []
        self._prover, self._replay, self._is_last = prover, replay, is_last
        self._rewrites: RewriteProver | None = None
        self._before: Module | None = None  # a copy from before this pass
        self._versions: dict[Computation, int] = {}
        self._replacements: list[Replacement] = []

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        self._rewrites, self._before = RewriteProver(self._prover, module), self._before or module.clone()
        self._versions = {computation: computation.version for computation in module.computations()}
        self._replacements = []
        return super().before_pass(pass_, module)

    def before_replacement(self, rule: str, instr: Instruction, replacement: Replacement) -> None:
        assert self._rewrites is not None
        self._replacements.append(replacement)
        where = f"{instr!r}, at {instr.place}" if instr.place else repr(instr)
        verdict = self._rewrites.verdict(instr, replacement.new)
        proof = StepProof(self.running[-1], _excused(self.running[-1], verdict), where=where)
        self._add(self._in_module(proof) if proof.verdict.outcome is Outcome.REFUTED else proof)

    def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
        assert self._before is not None
        if changed:
            change = ModulePair(self._before, module.clone())
            self._before = change.wrong
            edits = sum(computation.version - version for computation, version in self._versions.items())
            if not self._replacements or edits != sum(x.edits for x in self._replacements):
                step = self.running[0] if len(self.running) == 1 else self.running[0]._replace(limit=None)
                self._add(self._whole(step, change))
        super().after_pass(pass_, module, changed)

    def _in_module(self, local: StepProof) -> StepProof:
        """Only arguments of the whole module can refute a rewrite. They may never give it the bad operands."""
        try:
            proof = self._whole(local.step, ModulePair(self._replay(self.count - 1), self._replay(self.count)))
        except InternalError:  # a pass that is cut short may leave what is not valid
            proof = StepProof(local.step, Verdict(Outcome.UNKNOWN))
        if proof.verdict.outcome is Outcome.UNKNOWN:
            proof = proof._replace(verdict=Verdict(Outcome.UNKNOWN, _UNREACHED))
        return proof._replace(where=local.where, local=local.verdict)

    def _whole(self, step: CompilationStep, change: ModulePair) -> StepProof:
        verdict = _excused(step, self._prover.of_modules(*change))
        return StepProof(step, verdict, change if verdict.outcome is Outcome.REFUTED else None)

    def _add(self, proof: StepProof) -> None:
        self.proofs.append(proof)
        if self._is_last(proof):
            raise _Stop


def _excused(step: CompilationStep, verdict: Verdict) -> Verdict:
    is_excused = verdict.outcome is Outcome.REFUTED and step.pass_name in ROUNDING_PASSES
    return Verdict(Outcome.UNKNOWN, _ROUNDS) if is_excused else verdict
