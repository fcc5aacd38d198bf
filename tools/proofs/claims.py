"""What docs/passes.md says is proved of each rule. `audit.py` checks it."""

from __future__ import annotations

import sys

from hlo_tools.passes.registry import all_passes
from hlo_tools.passes.rewriting import Rule, Rules
from hlo_tools.passes.simplify.algebraic.simplifier import RULES

# The rules that have a firing which the prover cannot decide, and why.
UNPROVED: dict[str, str] = {
    "merge_scatters": "some pairs of scatters can take the prover too long",
}


def audited_rules() -> dict[str, Rule]:
    """Those of `algsimp`, and then those of the other simplifiers."""
    all_passes()
    files = [module for name, module in sorted(sys.modules.items()) if name.startswith("hlo_tools.passes.simplify.")]
    tables = [RULES, *(x for file in files for x in vars(file).values() if isinstance(x, Rules))]
    return {rule.name: rule for table in tables for rule in table.rules if not rule.plugin}


def claim(rule: Rule) -> str:
    if rule.name in UNPROVED:
        return f"Not always: {UNPROVED[rule.name]}" + (f"; needs {rule.floats_need.name}" if rule.floats_need else "")
    return f"Needs {rule.floats_need.name}" if rule.floats_need else "Yes"
