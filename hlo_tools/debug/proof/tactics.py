"""One question to z3, by the method that suits its theories."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import z3

from hlo_tools.debug.proof.scalars import Term


class Result(NamedTuple):
    status: z3.CheckSatResult
    model: z3.ModelRef | None = None
    reason: str = ""


def check(formulas: Sequence[Term], deadline: float) -> Result:
    return _run(z3.Solver(), formulas, deadline - time.monotonic())


def _run(solver: z3.Solver, formulas: Sequence[Term], seconds: float) -> Result:
    if seconds <= 0:
        return Result(z3.unknown, reason="timeout")
    solver.set(timeout=int(min(seconds * 1000 + 1, 2**31)))
    solver.add(*formulas)
    status = solver.check()
    if status == z3.unknown:
        return Result(status, reason=solver.reason_unknown().replace("canceled", "timeout"))
    return Result(status, solver.model() if status == z3.sat else None)


def subterms(formula: Term, seen: dict[int, Term]) -> Iterator[Term]:
    """The applications in a formula that are not yet `seen`, operands first. That keeps them, so ids stay unique."""
    stack = [(formula, False)]
    while stack:
        term, is_expanded = stack.pop()
        if is_expanded:
            yield term
        elif (number := term.get_id()) not in seen and z3.is_app(term):
            seen[number] = term
            stack += [(term, True), *((child, False) for child in term.children())]
