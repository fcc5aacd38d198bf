"""Asking the solver whether two values can differ in some element."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import z3

from hlo_tools.analysis.affine import Point, fixed
from hlo_tools.debug.proof import scalars, tables
from hlo_tools.debug.proof.cuts import region
from hlo_tools.debug.proof.elements import Elements
from hlo_tools.debug.proof.fold_lemmas import FoldLemmas
from hlo_tools.debug.proof.scalars import Scalar, Term
from hlo_tools.debug.proof.solver import solve
from hlo_tools.debug.proof.value_graph import ValueGraph
from hlo_tools.debug.proof.values import Value
from hlo_tools.ir.types import Array

_MAX_HINTED = 256  # elements of a model


class Effort(NamedTuple):
    """How large a question may be. See `cuts.region` for the first two."""

    private: int
    shared: int
    unroll: int  # the most items of a fold that are spelled out
    seconds: float
    exact: bool  # whether the solver may use the IEEE definitions
    points: int = 0  # the most elements that are asked about one by one, so that their indices fold


class Hint(NamedTuple):
    """An element of a value, as the solver chose it to show a difference."""

    value: Value
    position: tuple[int, ...]
    element: Array


@dataclass(frozen=True)
class Doubt:
    """Why two values were not proved equal."""

    reason: str
    hints: list[Hint] = field(default_factory=list)


def doubt_of(graph: ValueGraph, x: Value, y: Value, effort: Effort, *, strict: bool, finite: bool) -> Doubt | None:
    """None if they are equal; if `strict`, in the bits of their NaNs too. `finite` grants the licence of that name."""
    spelled_out, limit = region(x, y, effort.private, effort.shared), graph.limit.at_most(effort.seconds)
    is_small = x.array.size <= effort.points
    for index in np.ndindex(x.array.dims) if is_small else [None]:
        elements = Elements(graph, spelled_out)
        point = elements.any_point(x.array.dims) if index is None else tuple(map(fixed, index))
        if doubt := _doubt_at(elements, x, y, point, effort._replace(seconds=limit.left), strict, finite):
            return doubt
    return None


def _doubt_at(
    elements: Elements, x: Value, y: Value, point: Point, effort: Effort, strict: bool, finite: bool
) -> Doubt | None:
    left, right = elements.at(x, point), elements.at(y, point)
    if z3.is_true(z3.simplify(equal := _equal(left, right, strict, finite))):
        return None
    FoldLemmas(elements, effort.unroll).add()
    assumed = [scalars.is_finite(z) for z in elements.unknowns.values() if z.type.is_inexact] if finite else []
    seconds = min(effort.seconds, elements.graph.limit.left)
    answer = solve(z3.Not(equal), *elements.facts, *assumed, timeout=seconds, exact=effort.exact)
    if answer.status == z3.unsat:
        return None
    hints = [] if answer.model is None else _hints(elements, answer.model)
    return Doubt(answer.reason if answer.status == z3.unknown else _unmodelled(elements) or answer.reason, hints)


def _equal(x: Scalar, y: Scalar, strict: bool, finite: bool) -> Term:
    if finite and x.type.is_inexact:
        pairs = zip(x.parts, y.parts, strict=True)
        return z3.And([z3.Or(scalars.same(a, b), z3.And(tables.is_zero(a), tables.is_zero(b))) for a, b in pairs])
    return scalars.identical(x, y) if strict else scalars.same(x, y)


def _hints(elements: Elements, model: z3.ModelRef) -> list[Hint]:
    hints = []
    for (value, point), element in list(elements.unknowns.items())[:_MAX_HINTED]:
        index = tuple(model.eval(elements.index(i), model_completion=True).as_long() for i in point)
        if all(0 <= i < size for i, size in zip(index, value.array.dims, strict=True)):
            hints.append(Hint(value, index, scalars.value_in(model, element)))
    return hints


def _unmodelled(elements: Elements) -> str:
    values = (value.producer for value, _ in elements.unknowns if value in elements.region)
    opcodes = {"elided constant" if x.opcode == "constant" and x.detail else x.opcode for x in values} - {"variable"}
    return f"too little is known of {', '.join(sorted(opcodes))}" if opcodes else ""
