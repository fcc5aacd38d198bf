"""Each rule has a near miss, and the rules for indices and windows are exact on seeded random shapes."""

from __future__ import annotations

from pathlib import Path

import pytest

import hlo_tools
from hlo_tools.options import Options
from hlo_tools.passes.simplify.algebraic import comparisons, integers, limits, scatters
from hlo_tools.passes.simplify.algebraic.simplifier import RULES
from hlo_tools.platforms.registry import transforms
from tests.generators.bounded_chains import BoundedChain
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


def check_bounded(seed: int, fired: Fired) -> None:
    module = BoundedChain(seed).module(steps=16)
    assert_same_results(module, transforms(["algsimp"]).optimize(module, Options(), [fired]), seeds=2)


def test_the_rules_for_bounds_and_merging_are_reached_and_exact() -> None:
    fired = Fired()
    for seed in range(50):
        check_bounded(seed, fired)
    wanted = {rule.name for family in (comparisons, integers, limits, scatters) for rule in family.RULES.rules}
    wanted |= {"decide_extreme_in_select", "gather_offsets", "merge_bitcast_converts", "cancel_converts_over_move"}
    wanted |= {"merge_reverses_over_move", "window_of_one_element"}
    assert wanted - fired.names <= {"compare_with_truth", "compare_converted_truth"}  # IndexedChain has those
