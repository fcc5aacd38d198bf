"""One question to z3. No method of its suits all formulas, so several take turns, with growing budgets.

The budgets count z3's steps and not seconds, so that a busy machine gives the same answer and the same model.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, Protocol

import z3

from hlo_tools.debug.proof.int_blasting import IntBlasting, has_hard_arithmetic
from hlo_tools.debug.proof.interrupts import check_interruptibly
from hlo_tools.debug.proof.scalars import Term

_FIRST_BUDGET = 30_000  # about 10 ms
_GROWTH = 4
_MAX_COMPARED = 4


class Result(NamedTuple):
    status: z3.CheckSatResult
    model: z3.ModelRef | None = None
    reason: str = ""


class _Relaxation(Protocol):
    """Formulas that have a model if the original has one."""

    formulas: list[Term]

    def values_in(self, model: z3.ModelRef) -> list[Term]: ...


def check(formulas: Sequence[Term], deadline: float) -> Result:
    formula = z3.simplify(z3.And(*formulas))
    directly = partial(_run, z3.SimpleSolver, [formula], deadline)
    result = directly(_FIRST_BUDGET)
    if not _may_continue(result, deadline):
        return result
    methods: list[tuple[Callable[[int], Result], int]] = [*_relaxed_methods(formula, deadline), (directly, 1)]
    budget = _FIRST_BUDGET
    while methods:
        budget *= _GROWTH
        for method, share in list(methods):
            result = method(budget * share)
            if result.status != z3.unknown or time.monotonic() >= deadline:
                return result
            if not _may_continue(result, deadline):
                methods.remove((method, share))
    return result


def _may_continue(result: Result, deadline: float) -> bool:
    return result.reason == "timeout" and time.monotonic() < deadline


def _relaxed_methods(formula: Term, deadline: float) -> Iterator[tuple[Callable[[int], Result], int]]:
    """Each with its share of the budget."""
    if z3.Probe("has-quantifiers")(formula):
        return
    terms = list(subterms(formula, {}))
    if not any(map(z3.is_fp, terms)) and any(map(has_hard_arithmetic, terms)):
        yield partial(_run_relaxed, z3.SimpleSolver, IntBlasting(formula, terms), formula, deadline), 1
    yield partial(_run_relaxed, _bit_blasting().solver, _WithoutInts(formula, terms, deadline), formula, deadline), 8


@cache
def _bit_blasting() -> z3.Tactic:
    """Straight to SAT, which on floats is tens of times quicker than the SMT core."""
    return z3.Then("simplify", "fpa2bv", "simplify", "ackermannize_bv", "simplify", "bit-blast", "sat")


class _WithoutInts:
    """A variable stands for each term that is made from Ints, such as an array's element."""

    def __init__(self, formula: Term, terms: Sequence[Term], deadline: float) -> None:
        self._terms = [term for term in terms if not z3.is_arith(term)]
        self._variables: list[tuple[Term, Term]] = []
        if len(self._terms) < len(terms):
            hidden = [term for term in self._terms if any(map(z3.is_arith, term.children()))]
            self._variables = list(_variables_for(hidden, _without_floats(formula, terms), deadline))
        self.formulas = [z3.substitute(formula, *self._variables)]

    def values_in(self, model: z3.ModelRef) -> list[Term]:
        unknowns = (term for term in self._terms if term.decl().kind() == z3.Z3_OP_UNINTERPRETED)
        return [x == model.eval(z3.substitute(x, *self._variables), model_completion=True) for x in unknowns]


def _without_floats(formula: Term, terms: Sequence[Term]) -> list[Term]:
    """The conjuncts that are quick to solve, since they do not use z3's theory of floats."""
    slow: set[int] = set()
    for term in terms:
        if z3.is_fp(term) or (slow and any(x.get_id() in slow for x in term.children())):
            slow.add(term.get_id())
    return [x for x in (formula.children() if z3.is_and(formula) else [formula]) if x.get_id() not in slow]


def _variables_for(terms: Sequence[Term], known: Sequence[Term], deadline: float) -> Iterator[tuple[Term, Term]]:
    """Two elements of one array share a variable if what is `known` makes their indices equal."""
    earlier: dict[int, list[tuple[Term, Term]]] = {}

    def are_equal(x: Term, y: Term) -> bool:
        return bool(_run(z3.SimpleSolver, [*known, x != y], deadline, _FIRST_BUDGET).status == z3.unsat)

    for term in terms:
        is_element = term.decl().kind() == z3.Z3_OP_UNINTERPRETED
        others = earlier.setdefault(term.decl().get_id(), []) if is_element else []
        variable = next((variable for other, variable in others[:_MAX_COMPARED] if are_equal(term, other)), None)
        if variable is None:
            variable = z3.FreshConst(term.sort())
            others.append((term, variable))
        yield term, variable


def _run_relaxed(
    make_solver: Callable[[], z3.Solver], relaxation: _Relaxation, formula: Term, deadline: float, budget: int
) -> Result:
    """Its model is only a hint, which leaves little to search for in the original."""
    result = _run(make_solver, relaxation.formulas, deadline, budget)
    if result.model is None:
        return result
    result = _run(_propagation().solver, [formula, *relaxation.values_in(result.model)], deadline, budget)
    return Result(z3.unknown, reason="the relaxed formula has a model") if result.status == z3.unsat else result


@cache
def _propagation() -> z3.Tactic:
    return z3.Then("simplify", "propagate-values", "smt")


def _run(make_solver: Callable[[], z3.Solver], formulas: Sequence[Term], deadline: float, budget: int) -> Result:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        return Result(z3.unknown, reason="timeout")
    solver = make_solver()
    solver.set(timeout=int(min(seconds * 1000 + 1, 2**31)), rlimit=min(budget, 2**31), ctrl_c=False)
    solver.add(*formulas)
    status = solver.check() if budget <= _FIRST_BUDGET else check_interruptibly(solver)
    if status != z3.unknown:
        return Result(status, solver.model() if status == z3.sat else None)
    reason = solver.reason_unknown()
    return Result(status, reason="timeout" if any(word in reason for word in ("cancel", "resource")) else reason)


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
