"""Each rule has a near miss, and the rules for indices and windows are exact on seeded random shapes."""

from __future__ import annotations

from pathlib import Path

import pytest

import hlo_tools
from hlo_tools.options import Options
from hlo_tools.passes.simplify.algebraic.simplifier import RULES
from hlo_tools.platforms.registry import transforms
from tests.generators.indexed_chains import IndexedChain
from tests.passes.judging import Fired, assert_same_results

NEAR_MISSES = Path(__file__).parent / "cases" / "algsimp_near_misses.hlo"


def test_each_rule_has_a_near_miss() -> None:
    module = hlo_tools.load(NEAR_MISSES)
    named = {instr.name: instr.op for instr in module.instructions()}
    missing = {rule.name for rule in RULES.rules if not isinstance(named.get(rule.name), rule.op_classes)}
    assert missing == set()


def test_no_rule_fires_on_a_near_miss() -> None:
    fired = Fired()
    transforms(["algsimp"]).optimize(hlo_tools.load(NEAR_MISSES), Options(), [fired])
    assert fired.names == set()


@pytest.mark.parametrize("seed", range(150))
def test_algsimp_is_exact(seed: int) -> None:
    module = IndexedChain(seed).module(steps=16)
    assert_same_results(module, hlo_tools.run_passes(module, ["algsimp"]), seeds=2)
