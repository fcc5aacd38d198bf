"""LAPACK's own argument lists, for native code that calls it through SciPy's function pointers.

Matrices are column-major here. Each function describes the call for one matrix, and gives the results that the routine
of the same name in `lapack_routines.py` gives. It returns None for sizes that LAPACK would refuse or overrun.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import S32, Array, ElementType


class Leaf(NamedTuple):
    """One matrix's part of an array. The operands are numbered first, and then the results."""

    number: int
    shape: ArrayShape
    skipped: int = 0  # elements before the address that LAPACK gets


class Temporary(NamedTuple):
    name: str
    type: ElementType
    size: int


class Workspace(NamedTuple):
    """Two arguments: an array, and its length, for which LAPACK is asked."""

    type: ElementType


Memory = Leaf | Temporary
Argument = Memory | Workspace | int | str | Array  # the last three are constants


class FortranCall(NamedTuple):
    arguments: Sequence[Argument]
    copies: Sequence[tuple[Leaf, Memory]]  # made before the call. All other results start as zeros.
    needs_finite: bool = False  # whether LAPACK might not return if the first operand has a NaN or an infinity
    # The imaginary parts of the eigenvalues, and each real array of packed eigenvectors with the result that it gives.
    packed_vectors: Sequence[tuple[Leaf, Temporary, Leaf]] = ()


def _temporary(name: str, like: Leaf) -> Temporary:
    return Temporary(name, like.shape.type, like.shape.size)


def _real_work(a: Leaf, size: int) -> list[Temporary]:
    """Only the complex routines take it."""
    return [Temporary("rwork", a.shape.type.real, size)] if a.shape.type.is_complex else []


def _work(a: Leaf) -> Workspace:
    return Workspace(a.shape.type)


_INFO = Temporary("info", S32, 1)
_Settings = Mapping[str, str]


def potrf(settings: _Settings, a: Leaf, factor: Leaf, info: Leaf) -> FortranCall | None:
    n, _ = a.shape.dims
    return FortranCall([settings["uplo"], n, factor, n, info], [(a, factor)])


def getrf(settings: _Settings, a: Leaf, factors: Leaf, pivots: Leaf, info: Leaf) -> FortranCall | None:
    m, n = a.shape.dims
    return FortranCall([m, n, factors, m, pivots, info], [(a, factors)]) if pivots.shape.size == min(m, n) else None


def trsm(settings: _Settings, a: Leaf, b: Leaf, x: Leaf) -> FortranCall | None:
    (m, n), (k, _), one = b.shape.dims, a.shape.dims, np.ones(1, a.shape.type.dtype)
    letters = [settings[name] for name in ("side", "uplo", "trans_x", "diag")]
    return FortranCall([*letters, m, n, one, a, k, x, m], [(b, x)]) if k == (m if letters[0] == "L" else n) else None


def geqrf(settings: _Settings, a: Leaf, factors: Leaf, taus: Leaf) -> FortranCall | None:
    m, n = a.shape.dims
    call = FortranCall([m, n, factors, m, taus, _work(a), _INFO], [(a, factors)])
    return call if taus.shape.size == min(m, n) else None


def geqp3(settings: _Settings, a: Leaf, leading: Leaf, factors: Leaf, order: Leaf, taus: Leaf) -> FortranCall | None:
    m, n = a.shape.dims
    arguments: list[Argument] = [m, n, factors, m, order, taus, _work(a), *_real_work(a, 2 * n), _INFO]
    return FortranCall(arguments, [(a, factors), (leading, order)]) if taus.shape.size == min(m, n) else None


def orgqr(settings: _Settings, a: Leaf, taus: Leaf, q: Leaf) -> FortranCall | None:
    (m, n), k = a.shape.dims, taus.shape.size
    return FortranCall([m, n, k, q, m, taus, _work(a), _INFO], [(a, q)]) if k <= n <= m else None


def ormqr(settings: _Settings, a: Leaf, taus: Leaf, c: Leaf, product: Leaf) -> FortranCall | None:
    (m, n), (rows, columns), k, left = c.shape.dims, a.shape.dims, taus.shape.size, settings["left"] == "true"
    transposition = "N" if settings["transpose"] == "false" else "C" if a.shape.type.is_complex else "T"
    reflectors = _temporary("a", a)  # LAPACK writes to them, and then restores them
    arguments = ["L" if left else "R", transposition, m, n, k, reflectors, rows, taus, product, m, _work(a), _INFO]
    fits = rows == (m if left else n) and k <= min(rows, columns)
    return FortranCall(arguments, [(a, reflectors), (c, product)]) if fits else None


def syevd(settings: _Settings, a: Leaf, vectors: Leaf, values: Leaf, info: Leaf) -> FortranCall | None:
    (n, _), type = a.shape.dims, a.shape.type
    work = [Workspace(x) for x in (*dict.fromkeys((type, type.real)), S32)]
    return FortranCall([settings["mode"], settings["uplo"], n, vectors, n, values, *work, info], [(a, vectors)])


def gesdd(settings: _Settings, a: Leaf, *results: Leaf) -> FortranCall | None:
    least, most = sorted(a.shape.dims)
    real_work = 7 * least if settings["mode"] == "N" else least * max(5 * least + 7, 2 * most + 2 * least + 1)
    work = [*_real_work(a, real_work), Temporary("iwork", S32, 8 * least)]
    return _singular_values([settings["mode"]], work, a, *results)


def gesvd(settings: _Settings, a: Leaf, *results: Leaf) -> FortranCall | None:
    return _singular_values([settings["mode"]] * 2, _real_work(a, 5 * min(a.shape.dims)), a, *results)


def _singular_values(
    jobs: list[str], work: list[Temporary], a: Leaf, kept: Leaf, values: Leaf, u: Leaf, vt: Leaf, info: Leaf
) -> FortranCall | None:
    (m, n), k, copy = a.shape.dims, min(a.shape.dims), _temporary("a", a)
    wanted = {"A": ((m, m), (n, n)), "S": ((m, k), (k, n)), "N": (u.shape.dims, vt.shape.dims)}[jobs[0]]
    if values.shape.size != k or (u.shape.dims, vt.shape.dims) != wanted:
        return None
    arguments: list[Argument] = [*jobs, m, n, copy, m, values, u, m, vt, vt.shape.dims[0], _work(a), *work, info]
    return FortranCall(arguments, [(a, kept), (a, copy)], needs_finite=True)


def geev(settings: _Settings, a: Leaf, *results: Leaf) -> FortranCall | None:
    (n, _), copy, (*values, left, right, info) = a.shape.dims, _temporary("a", a), results
    jobs, sides, packed = [settings["compute_left"], settings["compute_right"]], list[Memory]([left, right]), []
    if not a.shape.type.is_complex:
        sides = [*(real := [_temporary("vl", a), _temporary("vr", a)])]
        packed = [(values[1], x, to) for job, x, to in zip(jobs, real, (left, right), strict=True) if job == "V"]
    arguments = [*jobs, n, copy, n, *values, sides[0], n, sides[1], n, _work(a), *_real_work(a, 2 * n), info]
    return FortranCall(arguments, [(a, copy)], needs_finite=True, packed_vectors=packed)


def gees(settings: _Settings, a: Leaf, form: Leaf, vectors: Leaf, *results: Leaf) -> FortranCall | None:
    (n, _), (*values, count, info), unused = a.shape.dims, results, 0  # nothing is sorted: no `select` and no `bwork`
    work: list[Argument] = [_work(a), *_real_work(a, n), unused]
    arguments: list[Argument] = [settings["mode"], "N", unused, n, form, n, count, *values, vectors, n, *work, info]
    return FortranCall(arguments, [(a, form)], needs_finite=True)


def gehrd(settings: _Settings, a: Leaf, form: Leaf, taus: Leaf, info: Leaf) -> FortranCall | None:
    (n, _), low, high = a.shape.dims, int(settings["low"]), int(settings["high"])
    call = FortranCall([n, low, high, form, n, taus, _work(a), info], [(a, form)])
    return call if 1 <= low <= high <= n == taus.shape.size + 1 else None


def sytrd(settings: _Settings, a: Leaf, form: Leaf, *results: Leaf) -> FortranCall | None:
    (n, _), (diagonal, beside, taus, info) = a.shape.dims, results
    call = FortranCall([settings["uplo"], n, form, n, diagonal, beside, taus, _work(a), info], [(a, form)])
    return call if taus.shape.size == n - 1 else None


def gtsv(settings: _Settings, *leaves: Leaf) -> FortranCall | None:
    operands, (below, diagonal, above, x, info) = leaves[:4], leaves[4:]
    n, k = x.shape.dims
    arguments: list[Argument] = [n, k, below._replace(skipped=1), diagonal, above, x, n, info]
    return FortranCall(arguments, list(zip(operands, (below, diagonal, above, x), strict=True)))


_ALL = (potrf, getrf, trsm, geqrf, geqp3, orgqr, ormqr, syevd, gesdd, gesvd, geev, gees, gehrd, sytrd, gtsv)
CALLS: dict[str, Callable[..., FortranCall | None]] = {function.__name__: function for function in _ALL}


@cache
def address_of_routine(name: str) -> int:
    """SciPy publishes these for Cython, as capsules that are named by their C signatures."""
    from scipy.linalg import cython_blas, cython_lapack

    capsule = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_type = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer_type(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))


def constant_of(argument: int | str | Array) -> Array:
    """Fortran takes each by its address."""
    if isinstance(argument, str):
        return np.array([ord(argument)], np.uint8)
    return np.array([argument], np.int32) if isinstance(argument, int) else argument


def with_workspaces(name: str, arguments: Sequence[Argument]) -> list[Memory | int | str | Array]:
    """The arguments, with an array and its length for each workspace. A query touches no other array."""
    answers = {n: np.zeros(1, x.type.dtype) for n, x in enumerate(arguments) if isinstance(x, Workspace)}
    asked: list[Array] = []
    for n, x in enumerate(arguments):
        if isinstance(x, Workspace):
            asked += [answers[n], constant_of(-1)]
        else:
            asked.append(np.zeros(2, np.complex128) if isinstance(x, Leaf | Temporary) else constant_of(x))
    if answers:
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(asked))(address_of_routine(name))(*(x.ctypes for x in asked))
    expanded: list[Any] = []
    for n, x in enumerate(arguments):
        if isinstance(x, Workspace):
            size = max(int(float(answers[n][0].real) * (1 + 2**-22)), 1)  # f32 may have rounded the size down
            expanded += [Temporary(f"work{n}", x.type, size), size]
        else:
            expanded.append(x)
    return expanded
