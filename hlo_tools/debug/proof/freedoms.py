"""Telling a fault from a use of the freedoms that every pass has: reordered sums, excess precision and FMA.

Two runs note what each instruction with such a freedom gave. Where one gave something that the other did not, its
results are moved by as much as another order could, and only a difference that is well beyond that counts.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from hlo_tools.analysis.index_maps import REDUCTIONS, reduction_sizes
from hlo_tools.analysis.reducers import accumulator_type, monoid_of
from hlo_tools.debug.differential.liberties import epsilon, least_normal, sums
from hlo_tools.debug.proof.evaluation import mismatches
from hlo_tools.interpreter.numbers import convert, element_type, make_complex, widest
from hlo_tools.interpreter.rules import PreparedRule, Run, flatten, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Array

_MARGIN = 8  # a few random moves may all fall short of the worst
_STEPS_OF_A_SOLVER = 64


def has_freedom(instr: Instruction) -> bool:
    return (isinstance(instr.op, ops.Fma | ops.BatchNormInference | ops.DotLike) and _is_inexact(instr)) or sums(instr)


def _is_inexact(instr: Instruction) -> bool:
    return any(array.type.is_inexact for array in instr.shape.arrays())


def fingerprint(value: Any) -> int:
    """It ignores the order of the elements, which a pass may have transposed."""
    parts = (np.sort(np.ascontiguousarray(x).reshape(-1).view(f"u{min(x.itemsize, 8)}")) for x in flatten(value))
    return zlib.crc32(b"".join(part.tobytes() for part in parts))


def moved(
    instr: Instruction, step: PreparedRule, run: Run, operands: Sequence[Any], random: np.random.Generator
) -> Any:
    """The instruction's value, with each element that another order could change changed at random."""
    results = [np.asarray(x) for x in flatten(step(run, *operands))]
    bound = _sum_bound(instr, step, run, operands) if _is_plain_sum(instr) else None
    changed = (_shifted(x, bound, random) if element_type(x).is_inexact else x for x in results)
    return unflatten(instr.shape, changed)


def _is_plain_sum(instr: Instruction) -> bool:
    op = instr.op
    if not instr.shape.is_array or not instr.array.type.is_float:
        return False
    if isinstance(op, ops.Reduce | ops.ReduceWindow | ops.Scatter):
        return (monoid := monoid_of(op.to_apply)) is not None and isinstance(monoid.op, ops.Add)
    return isinstance(op, ops.Dot | ops.Convolution | ops.Fma)


def _sum_bound(instr: Instruction, step: PreparedRule, run: Run, operands: Sequence[Array]) -> Array:
    """How far each sum may move: not at all if every partial sum is exact, and anywhere if one may overflow."""
    is_index = [isinstance(instr.op, ops.Scatter) and n == 1 for n in range(len(operands))]
    sizes = [x if index else _finite_sizes(x) for x, index in zip(operands, is_index, strict=True)]
    magnitude = widest(np.asarray(step(run, *sizes)))
    units = [_unit(x) for x, index in zip(sizes, is_index, strict=True) if not index]
    unit = min(units) if instr.op.callee_fields else min([units[0] * units[1], *units[2:]])
    type = instr.array.type
    wide = accumulator_type(type)
    count = math.prod(reduction_sizes(instr)) if isinstance(instr.op, REDUCTIONS) else operands[-1].size
    is_exact = (magnitude < unit / epsilon(wide)) & (unit >= least_normal(wide))
    error = magnitude * (epsilon(type) + epsilon(wide) * math.sqrt(count)) + least_normal(wide)
    return np.where(is_exact, 0, np.where(np.isfinite(magnitude), error, np.inf))


def _finite_sizes(x: Array) -> Array:
    wide = np.abs(widest(x))
    return convert(np.where(np.isfinite(wide), wide, 0), element_type(x))


def _unit(sizes: Array) -> float:
    """The greatest power of two that divides them all."""
    fractions, exponents = np.frexp(widest(sizes)[widest(sizes) != 0].real)
    digits = np.ldexp(fractions, 53).astype(np.int64)
    return float(np.ldexp((digits & -digits).astype(np.float64), exponents - 53).min(initial=1.0))


def _shifted(x: Array, bound: Array | None, random: np.random.Generator) -> Array:
    """Without a bound, it is the result of many steps, each of which may round or overflow."""
    type, wide = element_type(x), widest(x)
    if type.is_complex:
        bound = _solver_bound(np.abs(wide), epsilon(type))
        return make_complex(_shifted(x.real, bound, random), _shifted(x.imag, bound, random))
    bound = _solver_bound(np.abs(wide), epsilon(type)) if bound is None else bound
    anything = random.choice([np.nan, np.inf, -np.inf, 0.0, 1.0], x.shape)
    shifted = np.where(np.isinf(bound), anything, wide + bound * random.choice([-1, 1], x.shape))
    return np.where(bound == 0, x, convert(shifted, type))


def _solver_bound(sizes: Array, step: float) -> Array:
    scale = sizes[np.isfinite(sizes)].max(initial=0)
    return np.where(np.isfinite(sizes) & (sizes != 0), scale * step * _STEPS_OF_A_SOLVER, np.inf)


def beyond_freedoms(x: Array, y: Array, moved_x: Collection[Array], moved_y: Collection[Array]) -> Array:
    """Where two results differ by more than their moved versions explain."""
    reach = sum(_distance(z, other) for z, others in ((x, moved_x), (y, moved_y)) for other in others)
    if not element_type(x).is_inexact:
        return np.asarray(mismatches(x, y) & (reach == 0))
    return np.asarray(_distance(x, y) > _MARGIN * reach / max(len(moved_x), len(moved_y), 1))


def _distance(x: Array, y: Array) -> Array:
    """It is positive wherever they differ, if only in the sign of a zero, and infinite if only one is finite."""
    if x.shape != y.shape:
        return np.full(x.shape, np.inf)
    gap = np.abs(widest(x) - widest(y))
    return np.where(mismatches(x, y), np.where(np.isnan(gap), np.inf, np.maximum(gap, 1e-300)), 0)
