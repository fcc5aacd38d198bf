"""Sketches of arrays: a few numbers by which to find an array that is equal but for rounding, without keeping any.

Floats match within 1e-4 of their size. So one wrong element in a million may be missed until later, if it is off by
less than a twentieth of a typical one.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hlo_tools.interpreter.numbers import element_type, widest
from hlo_tools.ir.types import Array, ElementType

_BUCKETS = 64


class Sketch(NamedTuple):
    """Floats are dealt into buckets, and each bucket has a randomly weighted sum. Shapes do not count."""

    key: tuple[ElementType, int, bytes]  # must be equal: the size, and a digest of all but the finite floats
    sums: Array
    scales: Array  # what the error of each sum is relative to

    def margins(self, tolerance: float) -> Array:
        """At least two units in the last place."""
        format = self.key[0].real.format
        return self.scales * max(tolerance, 2.0 ** (1 - format.mantissa_bits) if format else 0)

    def distance(self, other: Sketch) -> float:
        """The least tolerance at which the other is close."""
        if self.key != other.key:
            return np.inf
        return float((np.abs(self.sums - other.sums) / np.maximum(self.scales, np.finfo(float).tiny)).max())


_NO_FLOATS = np.zeros(1)


def sketch_of(x: Array) -> Sketch:
    """An array of equal elements has the sketch of one of them."""
    type, flat = element_type(x), x.reshape(-1)
    if flat.size > 1 and flat[0] == flat[-1] and (flat == flat[0]).all():
        flat = flat[:1]
    if not type.is_inexact or not flat.size:
        return Sketch((type, flat.size, _digest(flat)), _NO_FLOATS, _NO_FLOATS)
    values, special = np.ascontiguousarray(widest(flat)).view(np.float64), b""
    if not (finite := np.isfinite(values)).all():
        special = _digest(np.nan_to_num(np.where(finite, 0, values), nan=1, posinf=2, neginf=3))
        values = np.where(finite, values, 0)
    sums, norms = _buckets(values)
    # The median stands for what an element near zero was computed from. A mask of -1e9 would swamp the mean.
    return Sketch((type, flat.size, special), sums, norms + np.sort(norms)[(len(norms) - 1) // 2])


def _digest(x: Array) -> bytes:
    return hashlib.blake2b(x.tobytes(), digest_size=16).digest()


def _buckets(values: Array) -> tuple[Array, Array]:
    """The weighted sum and the norm of each."""
    if values.size <= _BUCKETS:
        return values.copy(), np.abs(values)
    scale = np.abs(values).max() or 1  # so that no square overflows
    rows = np.concatenate([values / scale, np.zeros(-values.size % _BUCKETS)]).reshape(-1, _BUCKETS)
    return scale * (_weights(len(rows)) @ rows), scale * np.sqrt(np.einsum("ij,ij->j", rows, rows))


@lru_cache(64)
def _weights(count: int) -> Array:
    rng = np.random.default_rng(0)
    return np.copysign(rng.uniform(0.5, 1, count), rng.uniform(-1, 1, count))


class SketchIndex:
    """Finds close sketches by binary search on their first sums."""

    def __init__(self, sketches: Sequence[Sketch]) -> None:
        self._sketches = sketches
        groups = defaultdict[Hashable, list[int]](list)
        for number, sketch in enumerate(sketches):
            groups[sketch.key].append(number)
        self._groups: dict[Hashable, tuple[list[int], Array]] = {}
        for key, numbers in groups.items():
            numbers.sort(key=lambda number: sketches[number].sums[0])
            self._groups[key] = numbers, np.array([sketches[number].sums[0] for number in numbers])

    def close_to(self, sketch: Sketch, tolerance: float) -> Iterator[int]:
        """Their positions in the sequence."""
        numbers, firsts = self._groups.get(sketch.key, ([], np.zeros(0)))
        margins = sketch.margins(tolerance)
        low, high = sketch.sums[0] - margins[0], sketch.sums[0] + margins[0]
        for place in range(firsts.searchsorted(low), firsts.searchsorted(high, "right")):
            if (np.abs(self._sketches[numbers[place]].sums - sketch.sums) <= margins).all():
                yield numbers[place]
