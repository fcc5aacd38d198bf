"""No planted difference is ever proved, even among the rewrites of a pipeline.

`python -m tests.debug.proof.test_mutations FIRST LAST` tries each seed on each kind of program.
"""

import random
import sys
from collections import Counter

import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.proof.evaluation import mismatches
from hlo_tools.debug.proof.prove import prove
from hlo_tools.debug.proof.verdicts import Outcome
from hlo_tools.errors import HloError
from hlo_tools.interpreter.evaluator import evaluate_module
from hlo_tools.ir.shapes import TupleShape, compatible
from hlo_tools.ir.types import F32, S32
from hlo_tools.options import Options
from hlo_tools.passes.driver import run_pipeline
from tests.generators.annotated import annotated_module
from tests.generators.chains import Chain
from tests.generators.indexed_chains import IndexedChain
from tests.generators.instructions import random_instruction, random_values
from tests.generators.loops import random_loops
from tests.generators.mutations import mutant
from tests.generators.programs import random_module

FOLDS = ["reduce", "reduce-window", "dot", "convolution", "scatter", "gather", "sort", "bitcast", "conditional", "map"]
PROGRAMS = {
    "chain": lambda seed: Chain(seed).module(steps=10),
    "indexed": lambda seed: IndexedChain(seed).module(steps=8),
    "program": random_module,
    "annotated": annotated_module,
    "loops": lambda seed: hlo_tools.parse(random_loops(random.Random(seed))),
    "instruction": lambda seed: random_instruction(FOLDS[seed // 2 % len(FOLDS)], (F32, S32)[seed % 2], seed)[0],
}
MAX_STEPS = 2000  # an edit may make a loop endless


def results(module, arguments):
    steps = iter(range(MAX_STEPS))

    def watch(instr, value):
        if next(steps, None) is None:
            raise HloError("it does not end")

    return evaluate_module(module, arguments, watch=watch)


def differ(a, b, arguments):
    return any(mismatches(x, y).any() for x, y in zip(results(a, arguments), results(b, arguments), strict=True))


def planted(kind, seed):
    """A program, a mutant that the interpreter tells from it, and the edit. None if no edit made a difference."""
    rng, numbers, module = random.Random(seed), np.random.default_rng(seed), PROGRAMS[kind](seed)
    shapes = TupleShape(module.entry.signature.parameters).arrays()
    for _ in range(4):
        if not (found := mutant(module, rng)) or not compatible(found[0].entry.root.shape, module.entry.root.shape):
            continue
        with np.errstate(all="ignore"):
            draws = [[random_values(numbers, shape, small=n % 2) for shape in shapes] for n in range(4)]
        try:
            if any(differ(module, found[0], arguments) for arguments in draws):
                return module, *found
        except HloError:
            continue
    return None


def outcome(kind, seed, timeout, prover=prove):
    if (found := planted(kind, seed)) is None:
        return None
    module, changed, edit = found
    if seed % 3:  # so that the edit hides among rewrites
        run_pipeline(changed, ["simplification"], Options())
    verdict = prover(*random.Random(seed).sample([module, changed], 2), timeout=timeout)
    assert verdict.outcome is not Outcome.PROVED, f"{kind} {seed}: {edit}"
    assert verdict.outcome is Outcome.UNKNOWN or differ(module, changed, list(verdict.counterexample.arguments))
    return verdict.outcome


def prove_without_searching(a, b, *, timeout):
    """A counterexample would end the attempt before the larger questions are asked."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hlo_tools.debug.proof.counterexamples.Search.run", lambda *_: None)
        return prove(a, b, timeout=timeout)


@pytest.mark.parametrize("kind", PROGRAMS)
def test_planted_differences_are_refuted(kind):
    outcomes = Counter(outcome(kind, seed, timeout=60) for seed in range(6))
    assert outcomes[Outcome.REFUTED] >= 3
    assert not outcomes[Outcome.UNKNOWN]


@pytest.mark.parametrize("kind", PROGRAMS)
def test_no_effort_proves_a_planted_difference(kind):
    assert Outcome.UNKNOWN in [outcome(kind, seed, 0.2, prove_without_searching) for seed in range(6, 9)]


if __name__ == "__main__":
    totals = Counter()
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        for name in PROGRAMS:
            outcome(name, number, 2, prove_without_searching)
            totals[result := outcome(name, number, 10)] += 1
            if result is Outcome.UNKNOWN:
                print(f"{name} {number} is not refuted", flush=True)
    print(f"{totals[Outcome.REFUTED]} planted differences are refuted, {totals[Outcome.UNKNOWN]} unknown, none proved")
