"""Deciding whether two modules give the same results for all arguments."""

from __future__ import annotations

import importlib.util

from hlo_tools.debug.proof.verdicts import Verdict
from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import TupleShape, compatible
from hlo_tools.passes.rewriting import Licence


def require_solver() -> None:
    if importlib.util.find_spec("z3") is None:
        raise HloError("a proof needs z3, which is not installed", hint="pip install 'hlo_tools[prove]'")


def prove(a: Module, b: Module, *, timeout: float, assume: frozenset[Licence] = frozenset()) -> Verdict:
    """Neither module is changed. Raises HloError if their signatures differ. `timeout` is in seconds, for all of it."""
    first, second = a.entry.signature, b.entry.signature
    if not compatible(TupleShape((*first.parameters, first.result)), TupleShape((*second.parameters, second.result))):
        raise HloError(f"the modules have different signatures: {first} and {second}")
    require_solver()
    from hlo_tools.debug.proof.attempt import Attempt
    from hlo_tools.debug.proof.interrupts import interrupts_outside_z3

    with interrupts_outside_z3():
        return Attempt(a, b, timeout, assume).verdict()
