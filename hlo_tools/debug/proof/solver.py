"""Deciding a formula by abstraction refinement. Its Functions start as unknown, and z3 learns only what it needs.

Each step adds true facts, so "unsatisfiable" is final at any of them. After each model, the interpreter computes what
the Functions really give, which often shows at once that the model's free values satisfy the formula.
"""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import z3

from hlo_tools.debug.proof.functions import Function, function_of
from hlo_tools.debug.proof.scalars import Term, bits, constant
from hlo_tools.debug.proof.tactics import check, subterms

_ROUNDS = 12  # of learning single points of the math functions, which need not end
_SAMPLES = 24
_SPECIAL_VALUES = (0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 100.0, -100.0, 1e30, 1e-30, math.inf, -math.inf, math.nan)


@dataclass(frozen=True)
class Answer:
    status: z3.CheckSatResult
    model: z3.ModelRef | None = None  # with `unknown`, the last candidate if there was one
    is_real: bool = False  # the model's Functions give what the interpreter gives
    reason: str = ""  # why it is unknown, or not real


class _Application(NamedTuple):
    function: Function
    term: Term


class _Point(NamedTuple):
    """The true value of an application."""

    application: _Application
    operands: list[Term]
    result: Term

    @property
    def fact(self) -> Term:
        return self.application.function.declaration(*self.operands) == self.result


def solve(*constraints: Term, timeout: float, exact: bool = True) -> Answer:
    """Whether all can hold together. Unless `exact`, float arithmetic is known only by its lemmas."""
    goal = z3.simplify(z3.And(*constraints))
    if z3.is_false(goal):
        return Answer(z3.unsat)
    return _Refinement(goal, time.monotonic() + timeout).run(exact)


class _Refinement:
    def __init__(self, goal: Term, deadline: float) -> None:
        self.goal, self.deadline = goal, deadline
        self.seen: dict[int, Term] = {}
        self.implied: list[_Application] = []  # those that only lemmas mention
        self.defined: set[int] = set()
        self.facts: list[Term] = []
        self.model: z3.ModelRef | None = None
        self.samples_left = 0

    @cached_property
    def applications(self) -> list[_Application]:
        """Those in the goal, operands first."""
        return self._new_applications(self.goal)

    def run(self, exact: bool) -> Answer:
        for facts in self._steps(exact):
            self.facts += facts
            status, model, reason = check([self.goal, *self.facts], self.deadline)
            if status == z3.unsat:
                return Answer(z3.unsat)
            if model is None:
                return Answer(z3.unknown, self.model, reason=reason)
            self.model = model
            for changes in itertools.chain([[]], self._samples()):
                if (real := self._real_model(model, changes)) is not None:
                    return Answer(z3.sat, real, is_real=True)
        unknown = sorted({a.function.op.opcode for a in self.applications if a.term.get_id() not in self.defined})
        return Answer(z3.sat, self.model, reason=f"too little is known of {', '.join(unknown)}")

    def _steps(self, exact: bool) -> Iterator[list[Term]]:
        """The facts to add before each try."""
        yield []
        self.samples_left = _SAMPLES if exact else 0
        if lemmas := self._lemmas():
            yield lemmas
        everything = self.applications + self.implied
        if cheap := self._definitions([a for a in everything if a.function.is_cheap]):
            yield cheap
        for _ in range(_ROUNDS if exact else 0):
            assert self.model is not None
            wrong = [point for a in everything if (point := self._correction(a, self.model))]
            yield [point.fact for point in wrong] + self._definitions([point.application for point in wrong])

    def _new_applications(self, formula: Term) -> list[_Application]:
        terms = subterms(formula, self.seen)
        return [_Application(function, term) for term in terms if (function := function_of(term.decl()))]

    def _lemmas(self) -> list[Term]:
        """Those of each application, and of the applications that they mention. Constant operands give the value."""
        lemmas: list[Term] = []
        pending = list(self.applications)
        while pending and not self._is_late():
            application = function, term = pending.pop()
            operands = term.children()
            if all(map(z3.is_bv_value, operands)):
                lemmas.append(_point(application, operands).fact)
                self.defined.add(term.get_id())
            elif found := list(function.lemmas(term, *operands)):
                lemmas.append(z3.simplify(z3.And(found)))
                mentioned = self._new_applications(lemmas[-1])
                mentioned = [a for a in mentioned if a.function is not function]  # x + y mentions y + x
                self.implied += mentioned
                pending += mentioned
        return lemmas

    def _definitions(self, applications: list[_Application]) -> list[Term]:
        definitions = []
        for function, term in applications:
            if term.get_id() in self.defined or self._is_late():
                continue
            if (value := function.define(*term.children())) is not None:
                self.defined.add(term.get_id())
                definitions.append(term == value)
        return definitions

    def _correction(self, application: _Application, model: z3.ModelRef) -> _Point | None:
        """The true value at the model's operands, if the model has another."""
        point = _point(application, [model.eval(x, model_completion=True) for x in application.term.children()])
        return None if point.result.eq(model.eval(application.term, model_completion=True)) else point

    def _samples(self) -> Iterator[list[tuple[Term, Term]]]:
        """Other values for the free floats. Most differences in rounding show at once, where z3 would take seconds."""
        if not self.samples_left:
            return
        types = {t.bits: t for a in self.applications for t in a.function.operand_types if t.is_inexact}
        free = [x for x in subterms(self.goal, {}) if _is_free(x) and x.size() in types]
        rng = random.Random(0)
        while free and self.samples_left:
            self.samples_left -= 1
            values = [rng.choice(_SPECIAL_VALUES) if rng.random() < 0.25 else rng.gauss(1, 3) for _ in free]
            yield [(x, z3.simplify(bits(constant(types[x.size()], v)))) for x, v in zip(free, values, strict=True)]

    def _real_model(self, model: z3.ModelRef, changes: list[tuple[Term, Term]]) -> z3.ModelRef | None:
        """Keep the model's free values but for `changes`, recompute the applications, and see if the goal holds."""
        points: list[_Point] = []
        values = list(changes)
        is_real = not changes

        def recomputed(term: Term) -> Term:
            return model.eval(term if is_real else z3.substitute(term, *values), model_completion=True)

        for application in self.applications:
            if self._is_late():
                return None
            points.append(_point(application, [recomputed(x) for x in application.term.children()]))
            is_real = is_real and points[-1].result.eq(recomputed(application.term))
            values.append((application.term, points[-1].result))
        if is_real:
            return model
        if not z3.is_true(recomputed(self.goal)):
            return None
        pins = [x == value for p in points for x, value in zip(p.application.term.children(), p.operands, strict=True)]
        pins += [x == value for x, value in changes]
        return check([self.goal, *pins, *(point.fact for point in points)], self.deadline).model

    def _is_late(self) -> bool:
        return time.monotonic() > self.deadline


def _is_free(term: Term) -> bool:
    declaration = term.decl()
    return z3.is_bv(term) and declaration.kind() == z3.Z3_OP_UNINTERPRETED and function_of(declaration) is None


def _point(application: _Application, operands: list[Term]) -> _Point:
    return _Point(application, operands, application.function.at(*operands))
