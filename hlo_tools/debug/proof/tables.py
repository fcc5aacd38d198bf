"""One element of a constant array, at an offset that the solver chooses."""

from __future__ import annotations

import numpy as np
import z3

from hlo_tools.debug.proof import scalars
from hlo_tools.debug.proof.operations import apply
from hlo_tools.debug.proof.scalars import Scalar, Term
from hlo_tools.interpreter.numbers import element_type, widen
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.types import PRED, Array, ElementType

_MAX_RUNS = 256


def looked_up(flat: Array, offset: Term) -> Scalar | None:
    """None unless the elements have few runs of equal bits, or are integers a fixed step apart."""
    type, raw = element_type(flat), np.ascontiguousarray(flat).view(np.uint8).reshape(len(flat), -1)
    starts = [0, *(np.flatnonzero((raw[1:] != raw[:-1]).any(axis=1))[:_MAX_RUNS] + 1).tolist()]
    if len(starts) > 2 and type.is_integer:
        numbers = widen(flat).astype(np.int64)
        if ((steps := np.diff(numbers)) == steps[0]).all():
            return scalars.from_index(type, offset * int(steps[0]) + int(numbers[0]))
    return _bisected(flat, starts, offset) if len(starts) <= _MAX_RUNS else None


def _bisected(flat: Array, starts: list[int], offset: Term) -> Scalar:
    if len(starts) == 1:
        return scalars.constant(element_type(flat), flat[starts[0], ...])
    half = len(starts) // 2
    lower, upper = _bisected(flat, starts[:half], offset), _bisected(flat, starts[half:], offset)
    return scalars.choose(offset < starts[half], lower, upper)


def facts_of(flat: Array, element: Scalar) -> list[Term]:
    """What holds for every element: its range, and that it is not -0."""
    type, numbers = element_type(flat), widen(flat)
    if type.is_complex or np.isnan(numbers).any():
        return []
    bounds = {Direction.GE: numbers.argmin(), Direction.LE: numbers.argmax()}
    facts = [compare(direction, element, scalars.constant(type, flat[at, ...])) for direction, at in bounds.items()]
    if type.is_float and not (np.signbit(numbers) & (numbers == 0)).any():
        facts.append(z3.Not(is_minus_zero(element)))
    return facts


def compare(direction: Direction, x: Scalar, y: Scalar) -> Term:
    return apply(ops.Compare(direction), PRED, [x, y]).term


def exactly(type: ElementType, number: float) -> Scalar | None:
    """The constant, if the type has that number, and that sign for a zero."""
    with np.errstate(all="ignore"):
        stored = np.asarray(number).astype(type.dtype)
        kept = widen(stored).item()
    if kept != number or (type.is_float and np.signbit(kept) != np.signbit(number)):
        return None
    return scalars.constant(type, stored)


def is_zero(x: Scalar) -> Term:
    """Of either sign."""
    zeros = (exactly(x.type, number) for number in (0.0, -0.0))
    return z3.Or([scalars.same(x, zero) for zero in zeros if zero is not None])


def is_minus_zero(x: Scalar) -> Term:
    zero = exactly(x.type, -0.0)
    return z3.BoolVal(False) if zero is None else scalars.same(x, zero)
