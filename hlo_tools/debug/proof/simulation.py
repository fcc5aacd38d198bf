"""Values at one random choice of the variables, which shows cheaply which may be equal. It proves nothing."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from hlo_tools.debug.proof.evaluation import evaluated, is_evaluable, work
from hlo_tools.debug.proof.time_limit import TimeLimit
from hlo_tools.debug.proof.values import Loop, Value
from hlo_tools.interpreter.numbers import convert, make_complex, widest
from hlo_tools.ir.graph import post_order
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array, Kind

_MAX_WORK = 1 << 20  # of one value
_TOTAL_WORK = 1 << 25
_ULPS = 4
_NEIGHBOURS = 6
_MAX_PARTNERS = 2
_MAX_LOOP_PARTNERS = 16


class Signature(NamedTuple):
    """A weighted sum of the elements, and how far a reordered sum among them may move it."""

    total: float
    tolerance: float
    is_uniform: bool  # then it says little, as of a mask that is seldom set


class Simulation:
    def __init__(self, limit: TimeLimit) -> None:
        self._limit, self._work = limit, 0
        self._random = np.random.default_rng(0)
        self._known: dict[Value, Any] = {}  # None where it would take too long
        self._signatures: dict[Value, Signature | None] = {}

    def differ(self, x: Value, y: Value) -> bool:
        first, second = self.signature(x), self.signature(y)
        return bool(first and second and abs(first.total - second.total) > first.tolerance)

    def signature(self, value: Value) -> Signature | None:
        if value not in self._signatures:
            known = self._known
            with np.errstate(all="ignore"):
                for x in () if value in known else post_order([value], self._missing):
                    self._limit.check()
                    known[x] = self._computed(x)
                self._signatures[value] = None if known[value] is None else _signature(value.array, known[value])
        return self._signatures[value]

    def _missing(self, x: Value) -> list[Value]:
        return [operand for operand in x.operands if operand not in self._known] if is_evaluable(x) else []

    def _computed(self, x: Value) -> Any:
        """What is opaque is as random as a variable."""
        operands = [self._known[operand] for operand in x.operands] if is_evaluable(x) else []
        if any(operand is None for operand in operands) or any(a.dynamic or a.size < 0 for a in x.shape.arrays()):
            return None
        if (cost := work(x)) > _MAX_WORK or self._work > _TOTAL_WORK:
            return None
        self._work += cost
        if is_evaluable(x):
            return evaluated(x, operands)
        return self._drawn(x.shape) if isinstance(x.shape, ArrayShape) else tuple(map(self._drawn, x.shape.arrays()))

    def _drawn(self, shape: ArrayShape) -> Array:
        """Floats are positive and small, so that roots and long chains of dots stay finite."""
        if not shape.type.is_inexact:  # unsigned ones are mostly random bits, and signed ones indices
            high = 1 << 32 if shape.type.kind is Kind.UNSIGNED else 4
            return convert(np.asarray(self._random.integers(0, high, shape.dims)), shape.type)
        parts = self._random.uniform(0.05, 0.5, (2, *shape.dims))
        return convert(make_complex(*parts) if shape.type.is_complex else np.asarray(parts[0]), shape.type)


def _signature(shape: ArrayShape, array: Array) -> Signature:
    flat = widest(np.asarray(array)).reshape(-1)
    flat = np.nan_to_num(flat.real + 0.7 * flat.imag, nan=0.123, posinf=4.56, neginf=-7.89)
    # On a logarithmic scale, so that a mask of huge numbers does not hide the rest.
    weighted = np.arcsinh(flat) * (2 + np.sin(np.arange(1, flat.size + 1)))
    format = shape.type.real.format
    tolerance = float(np.abs(weighted).sum()) * _ULPS * 2.0**-format.mantissa_bits if format else 0
    return Signature(float(weighted.sum()), tolerance, flat.size > 1 and bool((flat == flat[0]).all()))


class LookAlikes:
    """The values seen so far, by their signatures. The result of a loop goes by what its slot started from."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._sorted: defaultdict[Hashable, list[tuple[float, int, Value]]] = defaultdict(list)
        self._slots: defaultdict[Value, list[Value]] = defaultdict(list)

    def add(self, value: Value, image: Value) -> None:
        if type(image.producer.op) is Loop:
            self._slots[image.producer.operands[image.op.index]].append(value)
        if signature := self._simulation.signature(image):
            bisect.insort(self._sorted[image.shape], (signature.total, value.serial, value))

    def of(self, image: Value) -> list[Value]:
        """Those with the same op first; then the most alike, and of those the newest."""
        if type(image.producer.op) is Loop:
            return self._slots[image.producer.operands[image.op.index]][:_MAX_LOOP_PARTNERS]
        if (signature := self._simulation.signature(image)) is None or signature.is_uniform:
            return []
        (total, tolerance, _), entries = signature, self._sorted[image.shape]
        place = bisect.bisect_right(entries, total, key=lambda entry: entry[0])
        near = entries[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        ranked = sorted((x.op != image.op, abs(other - total), -serial, x) for other, serial, x in near)
        return [x for _, gap, _, x in ranked if gap <= tolerance][:_MAX_PARTNERS]
