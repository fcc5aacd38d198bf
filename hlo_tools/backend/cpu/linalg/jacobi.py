"""Eigenvalues and singular values, without vectors, by cyclic Jacobi rotations.

Every lane takes the same steps, and small values are at least as accurate as LAPACK's. The vectors would have other
signs than LAPACK's, so a call that wants them is left to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hlo_tools.backend.cpu.linalg.matrices import Matrix, Workspace
from hlo_tools.backend.cpu.linalg.numbers import Number, Scale, limits, select
from hlo_tools.backend.loop_ir.nodes import BOOL, Value

_NOT_FINITE = -4  # the `info` with which JAX refuses a matrix
_MOST_SWEEPS = 60  # convergence is quadratic, and takes fewer than a quarter of these
_HEADROOM = 10  # binary digits by which sums over a row or a column may exceed the greatest element


class _Pair(NamedTuple):
    """The Hermitian matrix [[first, coupling], [conj(coupling), second]]."""

    first: Value
    second: Value
    coupling: Number


# It takes the two indices, their pair, and how much of `first` the rotation moves to `second`.
_Finish = Callable[[Value, Value, _Pair, Value], None]


def syevd(w: Workspace, settings: Mapping[str, str], source: Matrix, result: Matrix, status: Matrix) -> None:
    """A matrix that is not finite has NaN for each value. Where LAPACK iterates on NaN, it reports no convergence."""
    b, n, a = w.b, source.rows, w.matrix(source.rows, source.rows)
    triangle = source.transposed(settings["uplo"] == "U")
    with b.loop(0, n) as i, b.loop(0, i + 1) as j:
        x = triangle.at(i, j)
        x = select(b.compare("eq", i, j), x.like(x.real), x) if x.is_complex else x
        a.write(j, i, x.conjugate())
        a.write(i, j, x)
    scale, boost = _normalise(w, a, power=2)

    def pair(p: Value, q: Value) -> _Pair:
        return _Pair(a.at(p, p).real, a.at(q, q).real, a.at(p, q))

    def rotate_rows(p: Value, q: Value, old: _Pair, shift: Value) -> None:
        with b.loop(0, n) as k:
            for row in (p, q):
                a.write(row, k, a.at(k, row).conjugate())
        for i, j, x in ((p, p, old.first - shift), (q, q, old.second + shift), (p, q, 0), (q, p, 0)):
            a.write(i, j, w.zero.like(x))

    _diagonalise(w, a, pair, 1, rotate_rows)
    values = _sorted(w, n, lambda i: b.select(scale.is_finite, a.at(i, i).real / boost * scale.inverse, math.nan))
    w.copy(result, values)
    status.write(0, 0, Number(b.select(scale.is_nan, n - 1 if n > 2 else 0, w.success)))


def gesdd(w: Workspace, settings: Mapping[str, str], source: Matrix, result: Matrix, status: Matrix) -> None:
    """One-sided: the columns are made orthogonal, and their norms are the values."""
    b, a = w.b, w.copy_of(source.transposed(source.rows < source.columns))
    scale, boost = _normalise(w, a, power=4)

    def pair(p: Value, q: Value) -> _Pair:
        def add(k: Value, sums: Sequence[Value]) -> list[Value]:
            x, y = a.at(k, p), a.at(k, q)
            coupling = Number(*sums[2:]).plus_product(x.conjugate(), y)
            return [x.plus_square(sums[0]), y.plus_square(sums[1]), *coupling.parts]

        first, second, *coupling = b.for_loop(0, a.rows, 1, [w.zero.real, w.zero.real, *w.zero.parts], add)
        return _Pair(first, second, Number(*coupling))

    def norm(j: Value) -> Value:
        own = Scale.of(w.greatest(0, a.rows, lambda i: a.at(i, j)))
        squares = w.fold(0, a.rows, w.zero.real, lambda i, total: (a.at(i, j) * own.factor).plus_square(total))
        return b.op("sqrt", squares) * own.inverse / boost * scale.inverse

    _diagonalise(w, a, pair, a.rows, None)
    w.copy(result, _sorted(w, a.columns, norm).upside_down())
    status.write(0, 0, Number(b.select(scale.is_finite, w.success, _NOT_FINITE)))


def _normalise(w: Workspace, a: Matrix, power: int) -> tuple[Scale, float]:
    """Make the elements as great as they can be if that power of them is to be finite, by both of these factors.

    A matrix that is not finite becomes zero.
    """
    b = w.b
    least = b.constant(w.real.as_integer, 0)
    rows = w.fold(0, a.rows, least, lambda i, x: b.op("smax", x, w.greatest(0, a.columns, lambda j: a.at(i, j))))
    scale, boost = Scale.of(rows), 2.0 ** (limits(rows).maxexp // power - _HEADROOM)
    with w.elements(a) as (i, j):
        a.write(i, j, select(scale.is_finite, a.at(i, j) * scale.factor * boost, w.zero))
    return scale, boost


def _diagonalise(
    w: Workspace, a: Matrix, pair: Callable[[Value, Value], _Pair], terms: int, finish: _Finish | None
) -> None:
    """Sweep over the pairs of columns until no coupling is greater than the rounding error of that many terms."""
    b, floats, unchanged = w.b, limits(w.zero.real), w.b.constant(BOOL, 0)

    def visit(p: Value, q: Value, has_changed: Value) -> Value:
        old = pair(p, q)
        negligible = b.op("abs", old.first * old.second) * (terms * float(floats.eps) ** 2) + float(floats.tiny)
        rotates = b.compare("ogt", old.coupling.square(), negligible)
        changes = b.any_lane(rotates)
        with b.when(changes):
            shift = _rotate_columns(w, a, p, q, old, rotates)
            if finish:
                finish(p, q, old, shift)
        return has_changed | changes

    def sweep(state: Sequence[Value]) -> list[Value]:
        n = a.columns
        changed = w.fold(0, n - 1, unchanged, lambda p, x: w.fold(p + 1, n, x, lambda q, y: visit(p, q, y)))
        return [b.select(changed, state[0] - 1, 0)]

    b.while_loop([b.index(_MOST_SWEEPS)], lambda state: b.compare("sgt", state[0], 0), sweep)


def _rotate_columns(w: Workspace, a: Matrix, p: Value, q: Value, pair: _Pair, rotates: Value) -> Value:
    """By the smaller angle that clears the coupling. It gives how much of `first` that moves to `second`."""
    b, gap, square = w.b, (pair.second - pair.first) * 0.5, pair.coupling.square()
    ratio = b.select(rotates, 1 / (gap + b.op("copysign", b.op("sqrt", b.fma(gap, gap, square)), gap)), 0)
    tangent = pair.coupling * ratio
    secant = b.op("sqrt", tangent.plus_square(b.constant(w.real, 1)))
    # A cosine near 1 would round with a bias, which adds up. So each element gets a small correction instead.
    sine, versine = tangent * (1 / secant), tangent.square() / b.fma(secant, secant, secant)
    with b.loop(0, a.rows) as k:
        x, y = a.at(k, p), a.at(k, q)
        a.write(k, p, x - (x * versine).plus_product(sine.conjugate(), y))
        a.write(k, q, y - (y * versine).plus_product(-sine, x))
    return ratio * square


def _sorted(w: Workspace, count: int, value: Callable[[Value], Value]) -> Matrix:
    """In rising order, by insertion."""
    b, values = w.b, w.matrix(count, 1, is_real=True)

    def insert(k: Value, x: Value) -> Value:
        y = values.at(k).real
        is_less = b.compare("olt", x, y)
        values.write(k, 0, Number(b.select(is_less, x, y)))
        return b.select(is_less, y, x)

    with b.loop(0, count) as i:
        values.write(i, 0, Number(w.fold(0, i, value(i), insert)))
    return values
