"""QR by Householder reflections, stored as in LAPACK: I - tau v v^H, where the leading 1 of v is left out."""

from __future__ import annotations

from collections.abc import Mapping

from hlo_tools.backend.cpu.linalg.matrices import Matrix, Position, Workspace
from hlo_tools.backend.cpu.linalg.numbers import Number, Scale, greatest_bits, select
from hlo_tools.backend.loop_ir.nodes import Value


def geqrf(w: Workspace, settings: Mapping[str, str], source: Matrix, result: Matrix, taus: Matrix) -> None:
    a = w.copy_of(source)
    with w.b.loop(0, taus.rows) as j:
        tau = _make_reflector(w, a, j)
        taus.write(j, 0, tau)
        _reflect(w, a, j, tau.conjugate(), a, j + 1)
    w.copy(result, a)


def orgqr(w: Workspace, settings: Mapping[str, str], source: Matrix, taus: Matrix, result: Matrix) -> None:
    """In place. The last reflector goes first, so that each meets only the columns after its own."""
    b, q = w.b, w.copy_of(source)
    with b.loop(0, q.columns) as step:
        j = q.columns - 1 - step
        is_given = b.compare("slt", j, taus.rows)
        tau = select(is_given, taus.at(b.op("smin", j, taus.rows - 1)), w.zero)
        _reflect(w, q, j, tau, q, j + 1)
        with b.loop(0, q.rows) as i:
            q.write(i, j, select(is_given & b.compare("sgt", i, j), -tau * q.at(i, j), w.zero))
        q.write(j, j, tau.like(1) - tau)
    w.copy(result, q)


def ormqr(w: Workspace, settings: Mapping[str, str], a: Matrix, taus: Matrix, source: Matrix, result: Matrix) -> None:
    """For a product from the right, `source` and `result` are transposed: (C Q)^T is conj(Q)^H C^T."""
    is_right = settings["left"] == "false"
    is_adjoint = (settings["transpose"] == "true") != is_right
    reflectors, c = w.copy_of(a.conjugated(is_right)._replace(columns=taus.rows)), w.copy_of(source)
    with w.b.loop(0, taus.rows) as step:
        j = step if is_adjoint else taus.rows - 1 - step
        _reflect(w, reflectors, j, taus.conjugated(is_adjoint != is_right).at(j), c, 0)
    w.copy(result, c)


def _make_reflector(w: Workspace, a: Matrix, j: Value) -> Number:
    """LAPACK's larfg, on column j from the diagonal down. It gives tau, which is 0 if there is nothing to clear."""
    b, alpha = w.b, a.at(j, j)
    rest = greatest_bits(alpha.parts[1:], w.greatest(j + 1, a.rows, lambda i: a.at(i, j)))
    is_identity, scale = b.compare("eq", rest, 0), Scale.of(greatest_bits([alpha.real], rest))
    squares = w.fold(j, a.rows, w.zero.real, lambda i, total: (a.at(i, j) * scale.factor).plus_square(total))
    beta = -b.op("copysign", b.op("sqrt", squares), alpha.real)
    difference = alpha * scale.factor - alpha.like(beta)
    inverse = difference.reciprocal()
    with b.loop(j + 1, a.rows) as i:
        x = a.at(i, j)
        a.write(i, j, select(is_identity, x, x * scale.factor * inverse))
    a.write(j, j, select(is_identity, alpha, alpha.like(beta * scale.inverse)))
    return select(is_identity, w.zero, Number(*(-part / beta for part in difference.parts)))


def _reflect(w: Workspace, reflectors: Matrix, j: Value, tau: Number, c: Matrix, first_column: Position) -> None:
    """Apply reflector j from the left. Where tau is 0, an infinity in `c` must not spread."""
    b, is_identity = w.b, tau.is_zero()
    with b.loop(first_column, c.columns) as k:
        head = c.at(j, k)
        weight = -tau * (head + w.dot(j + 1, c.rows, lambda i: (reflectors.at(i, j).conjugate(), c.at(i, k))))
        c.write(j, k, select(is_identity, head, head + weight))
        with b.loop(j + 1, c.rows) as i:
            x = c.at(i, k)
            c.write(i, k, select(is_identity, x, x.plus_product(reflectors.at(i, j), weight)))
