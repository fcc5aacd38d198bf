"""Cholesky, LU, and triangular and tridiagonal solves.

Whether a pivot is exactly zero depends on rounding. So these follow OpenBLAS, which SciPy ships: the factorisations are
left-looking, and a column is multiplied by the reciprocal of its pivot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hlo_tools.backend.cpu.linalg.matrices import Matrix, Workspace
from hlo_tools.backend.cpu.linalg.numbers import Number, Scale, greatest_bits, select
from hlo_tools.backend.loop_ir.nodes import I32, Value


def potrf(w: Workspace, settings: Mapping[str, str], source: Matrix, result: Matrix, status: Matrix) -> None:
    """A lane stops at its first pivot that is not positive, which it stores. NaN does not stop it."""
    b, n, stored = w.b, source.rows, w.copy_of(source)
    a = stored.transposed(settings["uplo"] == "U")

    def column(j: Value, info: Value) -> Value:
        def rest(i: Value) -> Number:
            return a.at(i, j) - w.dot(0, j, lambda k: (a.at(i, k), a.at(j, k).conjugate()))

        pivot, was_running = rest(j).real, b.compare("eq", info, 0)
        info = w.first_failure(info, b.compare("ole", pivot, 0), j)
        is_running, root = b.compare("eq", info, 0), b.op("sqrt", pivot)
        a.write(j, j, select(was_running, w.zero.like(b.select(is_running, root, pivot)), a.at(j, j)))
        with b.loop(j + 1, n) as i:
            a.write(i, j, select(is_running, rest(i) * (1 / root), a.at(i, j)))
        return info

    status.write(0, 0, Number(w.fold(0, n, w.success, column)))
    w.copy(result, stored)


def getrf(
    w: Workspace, settings: Mapping[str, str], source: Matrix, result: Matrix, pivots: Matrix, status: Matrix
) -> None:
    b, a, steps = w.b, w.copy_of(source), pivots.rows

    def column(j: Value, info: Value) -> Value:
        with b.loop(1, a.rows) as i:
            a.write(i, j, a.at(i, j) - w.dot(0, b.op("smin", i, j), lambda k: (a.at(i, k), a.at(k, j))))

        def eliminate() -> list[Value]:
            row = _pivot_row(w, a, j)
            pivots.write(j, 0, Number(w.counted(row)))
            return [w.first_failure(info, _eliminate(w, a, j, row), j)]

        return (
            b.choose(b.compare("slt", j, steps), eliminate, lambda: [info])[0] if a.columns > steps else eliminate()[0]
        )

    status.write(0, 0, Number(w.fold(0, a.columns, w.success, column)))
    w.copy(result, a)


def _pivot_row(w: Workspace, a: Matrix, j: Value) -> Value:
    """The first of the greatest elements from the diagonal down."""
    b = w.b

    def as_row(i: Value) -> Value:
        return i if w.lanes == 1 else b.splat(b.cast("trunc", i, I32), w.lanes)

    def consider(i: Value, best: Sequence[Value]) -> list[Value]:
        magnitude = a.at(i, j).magnitude()
        wins = b.compare("ogt", magnitude, best[0])
        return [b.select(wins, magnitude, best[0]), b.select(wins, as_row(i), best[1])]

    return b.for_loop(j + 1, a.rows, 1, [a.at(j, j).magnitude(), as_row(j)], consider)[1]


def _eliminate(w: Workspace, a: Matrix, j: Value, row: Value) -> Value:
    """Swap that row with row j, and divide the column by its pivot. It gives whether the pivot is zero."""
    with w.b.loop(0, a.columns) as k:
        upper, lower = a.at(j, k), a.at(row, k)
        a.write(row, k, upper)
        a.write(j, k, lower)
    pivot = a.at(j, j)
    factor = Scale.of(greatest_bits(pivot.parts)).factor  # the reciprocal of a subnormal would overflow
    divides, inverse = w.b.compare("ogt", pivot.magnitude(), 0), (pivot * factor).reciprocal()
    with w.b.loop(j + 1, a.rows) as i:
        x = a.at(i, j)
        a.write(i, j, select(divides, x * factor * inverse, x))
    return pivot.is_zero()


def trsm(w: Workspace, settings: Mapping[str, str], a: Matrix, source: Matrix, result: Matrix) -> None:
    """Each case is a view of forward substitution. `source` and `result` have a right-hand side in each column."""
    b, flips = w.b, (settings["trans_x"] == "N") == (settings["side"] == "R")
    a = a.conjugated(settings["trans_x"] == "C").transposed(flips)
    if (settings["uplo"] == "U") != flips:
        a = a.upside_down().transposed().upside_down().transposed()
        source, result = source.upside_down(), result.upside_down()
    x = w.matrix(source.rows, source.columns)
    with b.loop(0, x.rows) as i:
        with b.loop(0, x.columns) as c:
            x.write(i, c, source.at(i, c))
        with b.loop(0, i) as k:
            weight = -a.at(i, k)
            with b.loop(0, x.columns) as c:
                x.write(i, c, x.at(i, c).plus_product(weight, x.at(k, c)))
        inverse = a.at(i, i).reciprocal() if settings["diag"] == "N" else None
        with b.loop(0, x.columns) as c:
            solved = x.at(i, c) * inverse if inverse else x.at(i, c)
            x.write(i, c, solved)
            result.write(i, c, solved)


def gtsv(w: Workspace, settings: Mapping[str, str], *arrays: Matrix) -> None:
    """For real types. Row i of the matrix is below[i], diagonal[i] and above[i]. A lane stops at a zero pivot."""
    b, n = w.b, arrays[0].rows
    below, diagonal, above, x = copies = [w.copy_of(source) for source in arrays[:4]]
    info = w.fold(0, n - 1, w.success, lambda i, info: _eliminate_band(w, copies, i, info))
    info = w.first_failure(info, diagonal.at(n - 1).is_zero(), n - 1)
    with b.loop(0, x.columns) as c:

        def substitute(step: Value, later: Sequence[Value]) -> list[Value]:
            i = n - 1 - step
            rest = old = x.at(i, c)
            for distance, weight in enumerate((above.at(i), below.at(b.op("smin", i + 1, n - 1)))):
                rest = select(b.compare("sgt", step, distance), rest - weight * later[distance], rest)
            solved = rest.real / diagonal.at(i).real
            x.write(i, c, select(b.compare("eq", info, 0), Number(solved), old))
            return [solved, later[0]]

        b.for_loop(0, n, 1, [w.zero.real] * 2, substitute)
    for result, copy in zip(arrays[4:8], copies, strict=True):
        w.copy(result, copy)
    arrays[8].write(0, 0, Number(info))


def _eliminate_band(w: Workspace, arrays: Sequence[Matrix], i: Value, info: Value) -> Value:
    """Clear below[i + 1], whose place then holds the element that a swap puts two to the right of the diagonal."""
    b, (below, diagonal, above, x) = w.b, arrays
    top, bottom = diagonal.at(i), below.at(i + 1)
    swaps = b.compare("oge", top.magnitude(), bottom.magnitude()) ^ 1
    info = w.first_failure(info, (swaps ^ 1) & top.is_zero(), i)
    is_running, pivot = b.compare("eq", info, 0), select(swaps, bottom, top)
    multiplier = select(swaps, top, bottom).real / pivot.real

    def combine(upper: Matrix, lower: Matrix, c: Value | int) -> None:
        first, second = upper.at(i, c), lower.at(i + 1, c)
        kept = select(swaps & is_running, second, first)
        upper.write(i, c, kept)
        lower.write(i + 1, c, select(is_running, select(swaps, first, second) - kept * multiplier, second))

    diagonal.write(i, 0, select(is_running, pivot, top))
    combine(above, diagonal, 0)
    with b.loop(0, x.columns) as c:
        combine(x, x, c)
    has_fill, fill = is_running & b.compare("slt", i, x.rows - 2), above.at(i + 1)
    below.write(i + 1, 0, select(has_fill, select(swaps, fill, w.zero), bottom))
    above.write(i + 1, 0, select(has_fill & swaps, -fill * multiplier, fill))
    return info
