"""The passes that apply the algebraic rules."""

from __future__ import annotations

from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.options import Options
from hlo_tools.passes.expand import maps
from hlo_tools.passes.patterns import is_all_static
from hlo_tools.passes.registry import Permit, Replacement, computation_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.simplify import tuples, zero_sized
from hlo_tools.passes.simplify.algebraic import (
    arithmetic,
    comparisons,
    contractions,
    conversions,
    indexing,
    integers,
    limits,
    logic,
    reductions,
    reshaping,
    scatters,
    signs,
    slicing,
    windows,
)

_ELEMENTWISE = (arithmetic, integers, signs, conversions, comparisons, logic, limits)
_STRUCTURAL = (reshaping, slicing, indexing, scatters, reductions, contractions, windows)
RULES = Rules(*(family.RULES for family in (tuples, zero_sized, maps, *_ELEMENTWISE, *_STRUCTURAL)))


@computation_pass("algsimp", "algebraic-simplifier")
def simplify_algebra(computation: Computation, *, permit: Permit, options: Options) -> None:
    """Local algebraic rewrites. They are exact, unless --xla_cpu_enable_fast_math allows more."""

    def permit_if_pure(rule: str, instr: Instruction, replacement: Replacement | None = None) -> bool:
        """A rule may change how often a reducer runs, and in which order."""
        return not instr.has_side_effect and permit(rule, instr, replacement)

    if is_all_static(computation):  # the rules reason from sizes, and a bound is no size
        RULES.apply(computation, permit_if_pure, fast_math=options.xla_cpu_enable_fast_math)


@computation_pass("transpose-folding")
def fold_transposes(computation: Computation, *, permit: Permit) -> None:
    """Absorb transposes into the dimension numbers of dots and convolutions."""
    if is_all_static(computation):
        contractions.FOLDING_RULES.apply(computation, permit)
