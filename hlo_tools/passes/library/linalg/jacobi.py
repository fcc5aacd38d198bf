"""Eigenvalues of Hermitian matrices by Jacobi's method, in the parallel order of Brent and Luk.

LAPACK cannot stand in for it. JAX pads a block with zeros and expects its eigenpairs, unsorted, to stay in its place.
And rotating in XLA's order gives the vectors XLA's signs.

A round rotates the pairs (i, n/2 + i) all at once, then moves the rows on as in a round-robin tournament. After a
sweep of n - 1 rounds, each pair has met and each row is back in its place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import (
    complex_of,
    equal,
    minimum,
    select,
    sqrt,
)
from hlo_tools.ir.attributes import Direction, PadDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.instruction import draft
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import PRED, S32
from hlo_tools.passes.expand.linear_algebra import conjugate
from hlo_tools.passes.library.linalg.matrices import adjoint, diagonal, order, per_column, per_row, positions, where_row
from hlo_tools.passes.shorthands import counted_loop, nested, parts_of, total


class _Rotations(NamedTuple):
    """One for each pair. The sine has the phase of the element that it clears."""

    cosine: Instruction
    sine: Instruction
    diagonal: Instruction  # of the rotated matrix


def eigenpairs(b: Builder, a: Instruction, lower: bool, sweeps: int, tolerance: float) -> Sequence[Instruction]:
    """The vectors, as columns, and the values. Only one triangle is read."""
    n, rank = order(a), a.array.rank
    a = b.emit(ops.Select(), where_row(b, a, Direction.GE if lower else Direction.LE), a, adjoint(b, a))
    a = b.pad(a, b.constant(a.array.type, 0), [*[PadDim(0, 0)] * (rank - 2), *[PadDim(0, n % 2)] * 2])
    rows = b.convert(where_row(b, a, Direction.EQ), a.array.type)  # the adjoint of the vectors
    if n > 1:
        a, rows = _converge(b, a, rows, sweeps, tolerance)
    vectors = b.slice(b.slice(adjoint(b, rows), rank - 2, 0, n), rank - 1, 0, n)
    return vectors, b.slice(_real(b, diagonal(b, a)), rank - 2, 0, n)


def in_rising_order(b: Builder, vectors: Instruction, values: Instruction) -> Sequence[Instruction]:
    return _sorted_by(b, per_column(b, values, vectors), vectors), _sorted_by(b, values, values)


def _sorted_by(b: Builder, keys: Instruction, x: Instruction) -> Instruction:
    test = nested(b, "eigenvalue_order")
    left, right, _, _ = (test.parameter(ArrayShape(y.array.type)) for y in (keys, keys, x, x))
    test.finish(test.compare(Direction.LT, left, right))
    sort = ops.Sort(dimensions=(x.array.rank - 1,), is_stable=True, to_apply=test.computation)
    return b.element(b.emit(sort, keys, x), 1)


def _converge(b: Builder, a: Instruction, rows: Instruction, sweeps: int, tolerance: float) -> list[Instruction]:
    state = b.tuple_of([b.constant(S32, 0), a, rows])
    test = nested(b, "jacobi_condition")
    count, matrix, _ = parts_of(test, test.parameter(state.shape))
    is_done = _are_diagonal(test, matrix, tolerance)
    test.finish((count < sweeps) & ~is_done)
    body = nested(b, "jacobi_sweep")
    count, *changing = parts_of(body, body.parameter(state.shape))
    swept = counted_loop(body, "jacobi_round", a.array.dims[-1] - 1, changing, [], _round)
    body.finish(body.tuple_of([count + 1, *swept]))
    return parts_of(b, b.emit(ops.While(test.computation, body.computation), state))[1:]


def _are_diagonal(b: Builder, a: Instruction, tolerance: float) -> Instruction:
    """Whether in each matrix the norm off the diagonal is within the tolerance, relative to the whole norm."""
    size, batch = abs(a), tuple(range(a.array.rank - 2))
    core = len(batch), len(batch) + 1
    type = size.array.type
    floor = b.constant(type, np.finfo(type.dtype).tiny)
    largest = b.emit(ops.Reduce(core, scalar_computation(ops.Maximum(), type)), size, floor)
    size /= b.broadcast(largest, a.array.dims, batch)  # so that no square overflows
    squares = size * size
    outside = select(where_row(b, a, Direction.EQ), 0, squares)
    whole, off_diagonal = (total(b, x, core) for x in (squares, outside))
    each = off_diagonal <= whole * (tolerance * tolerance)
    return b.emit(ops.Reduce(batch, scalar_computation(ops.And(), PRED)), each, b.constant(PRED, True))


def _round(b: Builder, trip: Instruction, changing: list[Instruction], _: list[Instruction]) -> list[Instruction]:
    """a becomes J^H a J. As it is Hermitian, a step on the rows of its adjoint is that step on its columns."""
    a, rows = changing
    rotations = _rotations(b, a)
    a = _rotated(b, adjoint(b, _rotated(b, a, rotations)), rotations)
    distance = abs(positions(b, a, -2) - positions(b, a, -1))
    exact = select(equal(distance, a.array.dims[-1] // 2), 0, a)
    exact = select(equal(distance, 0), per_row(b, rotations.diagonal, a), exact)
    return [_moved_on(b, adjoint(b, _moved_on(b, exact))), _moved_on(b, _rotated(b, rows, rotations))]


def _rotations(b: Builder, a: Instruction) -> _Rotations:
    """The symmetric Schur decomposition of each [[p, z], [conj z, q]], by the smaller of the two angles."""
    type, rows = a.array.type, a.array.rank - 2
    p, q = _halves(b, _real(b, diagonal(b, a)), rows)
    z = diagonal(b, _halves(b, _halves(b, a, rows)[0], rows + 1)[1])
    size = abs(z) if type.is_complex else z
    ratio = (q - p) / (size * 2)
    root = sqrt(ratio * ratio + 1)
    is_negligible = abs(size) <= minimum(abs(p), abs(q)) * float(np.finfo(type.dtype).eps / 10)
    tangent = select(is_negligible, 0, 1 / (ratio + select(ratio < 0, -root, root)))
    cosine = draft(ops.Rsqrt(), tangent * tangent + 1)
    sine = tangent * cosine
    if type.is_complex:
        real, imaginary = (sine * select(is_negligible, 0, draft(part, z) / size) for part in (ops.Real(), ops.Imag()))
        sine = complex_of(real, imaginary)
    rotated = b.concatenate([p - tangent * size, q + tangent * size], rows)
    return _Rotations(b.convert(cosine, type), sine, b.convert(rotated, type))


def _rotated(b: Builder, x: Instruction, rotations: _Rotations) -> Instruction:
    """J^H x"""
    rows = x.array.rank - 2
    top, bottom = _halves(b, x, rows)
    factors = rotations.cosine, rotations.sine, conjugate(b, rotations.sine)
    cosine, sine, conjugate_sine = (per_row(b, factor, top) for factor in factors)
    return b.concatenate([cosine * top - sine * bottom, conjugate_sine * top + cosine * bottom], rows)


def _moved_on(b: Builder, x: Instruction) -> Instruction:
    """Row 0 stays. The others go round: down the top half, and up the bottom half."""
    rows, half = x.array.rank - 2, x.array.dims[-2] // 2
    if half == 1:
        return x
    runs = (0, 1), (half, half + 1), (1, half - 1), (half + 1, 2 * half), (half - 1, half)
    return b.concatenate([b.slice(x, rows, start, limit) for start, limit in runs if start < limit], rows)


def _halves(b: Builder, x: Instruction, dimension: int) -> tuple[Instruction, Instruction]:
    size = x.array.dims[dimension]
    return b.slice(x, dimension, 0, size // 2), b.slice(x, dimension, size // 2, size)


def _real(b: Builder, x: Instruction) -> Instruction:
    return b.emit(ops.Real(), x) if x.array.type.is_complex else x
