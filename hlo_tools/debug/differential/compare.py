"""XLA's rule for whether results are close, and which elements are the furthest off."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hlo_tools.debug.differential.liberties import Liberties
from hlo_tools.ir.types import Array, ElementType, type_of

_DEFAULT_BOUND = 1e-3
_WORST_SHOWN = 5


class Bounds(NamedTuple):
    """A float mismatches only if it is past both bounds. None stands for the default of its type."""

    absolute: float | None = None
    relative: float | None = None
    rounding: Liberties | None = None  # if given, a bisection also accepts what rounding explains on such a platform

    def for_type(self, type: ElementType) -> tuple[float, float]:
        """Two right answers in a narrow float may be a rounding or two apart, which is more than 1e-3."""
        if not type.is_inexact:
            return 0.0, 0.0
        step = 2.0**-type.format.mantissa_bits if type.format else 0.0
        # Capped, since in the coarsest types two units in the last place are as large as the value.
        absolute = min(max(step, _DEFAULT_BOUND), 0.01) if self.absolute is None else self.absolute
        relative = min(max(2 * step, _DEFAULT_BOUND), 0.5) if self.relative is None else self.relative
        return absolute, relative

    def as_flags(self) -> list[str]:
        given = {"abs": self.absolute, "rel": self.relative}
        flags = [f"--{kind}_error_bound={bound}" for kind, bound in given.items() if bound is not None]
        return flags + ["--accept_rounding"] * (self.rounding is not None)


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: complex
    expected: complex
    abs_error: float
    rel_error: float


@dataclass(frozen=True)
class Mismatch:
    """How one array of the results differs. Where the shapes do, no element is compared and `count` is 0."""

    result: int  # its position in the flat list
    shape: str
    expected_shape: str
    size: int = 0
    count: int = 0
    abs_bound: float = 0.0
    rel_bound: float = 0.0
    worst: tuple[Element, ...] = ()


def compare(actual: Sequence[Array], expected: Sequence[Array], bounds: Bounds) -> list[Mismatch]:
    """One entry for each array that is not close."""
    if len(actual) != len(expected):
        return [Mismatch(min(len(actual), len(expected)), _tuple_text(actual), _tuple_text(expected))]
    found = (_compare_arrays(i, a, e, bounds) for i, (a, e) in enumerate(zip(actual, expected, strict=True)))
    return [mismatch for mismatch in found if mismatch]


def mismatching(actual: Array, expected: Array, bounds: Bounds) -> Array:
    """The flat positions at which two arrays of one shape and type are not close."""
    unequal, _, _, abs_error, _ = _differences(actual, expected, bounds)
    return np.compress(abs_error != 0, unequal)


def blind_spot(results: Sequence[Array], bounds: Bounds) -> str | None:
    """A warning if the comparison is vacuous: nearly any other results would have matched too."""
    arrays = [(array, type) for array in results if array.size and (type := type_of(array.dtype))]
    with np.errstate(all="ignore"):
        sizes = [(np.abs(_widened(x, type)), bounds.for_type(type)[0]) for x, type in arrays if type.is_inexact]
    only_floats = 0 < len(sizes) == len(arrays)
    if only_floats and all(np.isnan(size).all() for size, _ in sizes):
        return "every result is NaN, so the comparison shows little; try real arguments, with --inputs"
    if only_floats and not any((size > bound).any() for size, bound in sizes):
        return "no result is above the absolute bound, so zeros would match too; try a lower --abs_error_bound"
    blind = sum(not (size > bound).any() and size.any() for size, bound in sizes)  # exact zeros are no accident
    if blind:
        return (
            f"{blind} of {len(results)} results hold only NaN or values below the absolute bound, so they show little"
        )
    return None


def shape_text(array: Array) -> str:
    return f"{type_of(array.dtype) or array.dtype}[{','.join(map(str, array.shape))}]"


def _tuple_text(arrays: Sequence[Array]) -> str:
    return f"({', '.join(map(shape_text, arrays))})"


def _compare_arrays(result: int, actual: Array, expected: Array, bounds: Bounds) -> Mismatch | None:
    shapes = shape_text(actual), shape_text(expected)
    type = type_of(expected.dtype)
    if type is None or shapes[0] != shapes[1]:
        return Mismatch(result, *shapes)
    abs_bound, rel_bound = bounds.for_type(type)
    unequal, a, e, abs_error, rel_error = _differences(actual, expected, bounds)
    wrong = np.flatnonzero(abs_error)
    if not wrong.size:
        return None
    worst = tuple(
        Element(
            tuple(map(int, np.unravel_index(unequal[i], expected.shape))),
            a[i].item(),
            e[i].item(),
            float(abs_error[i]),
            float(rel_error[i]),
        )
        for i in wrong[np.lexsort((-abs_error[wrong], -rel_error[wrong]))[:_WORST_SHOWN]]
    )
    return Mismatch(result, *shapes, expected.size, wrong.size, abs_bound, rel_bound, worst)


def _differences(actual: Array, expected: Array, bounds: Bounds) -> tuple[Array, Array, Array, Array, Array]:
    """The flat positions of the unequal elements, both values there, and their absolute and relative errors."""
    type = type_of(expected.dtype)
    assert type is not None
    with np.errstate(all="ignore"):
        unequal = np.flatnonzero(actual != expected)
        a, e = (_widened(array.reshape(-1)[unequal], type) for array in (actual, expected))
        errors = _float_errors(a, e, *bounds.for_type(type)) if type.is_inexact else _integer_errors(a, e)
    return unequal, a, e, *errors


def _widened(values: Array, type: ElementType) -> Array:
    if type.is_inexact:
        return values.astype(np.complex128 if type.is_complex else np.float64)
    return values.astype(np.int64 if type.is_signed else np.uint64)


def _integer_errors(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Subtracted without a sign, since neither s64 nor f64 holds every difference."""
    low, high = np.minimum(actual, expected).view(np.uint64), np.maximum(actual, expected).view(np.uint64)
    abs_error = (high - low).astype(np.float64)
    return abs_error, abs_error / np.abs(expected.astype(np.float64))


def _float_errors(actual: Array, expected: Array, abs_bound: float, rel_bound: float) -> tuple[Array, Array]:
    """The absolute and relative errors of the elements that mismatch, and 0 for those that are close."""
    if np.iscomplexobj(expected):
        real = _float_errors(actual.real, expected.real, abs_bound, rel_bound)
        imaginary = _float_errors(actual.imag, expected.imag, abs_bound, rel_bound)
        return np.maximum(real[0], imaginary[0]), np.maximum(real[1], imaginary[1])
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    finite = np.isfinite(actual) & np.isfinite(expected)
    abs_error = np.where(finite, np.abs(actual - expected), np.inf)
    rel_error = np.where(finite, abs_error / np.abs(expected), np.inf)
    close = same | (finite & ((abs_error <= abs_bound) | (rel_error <= rel_bound)))
    return np.where(close, 0, abs_error), np.where(close, 0, rel_error)
