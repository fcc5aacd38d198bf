"""What each LAPACK custom call does to one matrix. A result of None is left as zeros."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from hlo_tools.ir.types import Array, ElementType

Results = Sequence[Any]

_BLOCK = 64  # workspace for each row or column, so that the blocked algorithms run
NOT_FINITE = -4  # the `info` with which JAX refuses a matrix on which LAPACK might not return


@cache
def wrapper(name: str) -> Any:
    """SciPy's wrapper of a routine of LAPACK or BLAS."""
    from scipy.linalg import blas, lapack

    return getattr(lapack if hasattr(lapack, name) else blas, name)


@lru_cache(maxsize=256)
def _workspace(name: str, *args: Any, **options: Any) -> int:
    size = wrapper(f"{name}_lwork")(*args, **options)[0]
    return max(int(np.real(size) * (1 + 2**-22)), 1)  # f32 may have rounded the size down


class LapackCall(NamedTuple):
    """One instruction's routine. Calling it calls SciPy's wrapper of the same name."""

    name: str
    type: ElementType
    settings: Mapping[str, str]
    result_dims: Sequence[tuple[int, ...]]  # without the batch

    def __call__(self, *args: Any, **options: Any) -> Any:
        return wrapper(self.name)(*args, **options)

    def sibling(self, name: str) -> LapackCall:
        """Another routine for the same element type."""
        return self._replace(name=self.name[0] + name)

    def workspace(self, *args: Any, **options: Any) -> int:
        return _workspace(self.name, *args, **options)

    @property
    def lower(self) -> bool:
        return self.settings["uplo"] == "L"

    def refused(self) -> Results:
        return [*[None] * (len(self.result_dims) - 1), NOT_FINITE]


class LapackRoutine(NamedTuple):
    """`name` and `signature` are the real form and, after a `|`, the complex one if that differs.

    A signature has a word for each array: its type (T the target's own, R real, C complex, I s32), then a letter for
    each size, or `_` for any. `settings` gives a pattern for each entry that the configuration must have.
    """

    name: str
    signature: str
    settings: Mapping[str, str]
    run: Callable[..., Results]

    def name_for(self, type: ElementType) -> str:
        return self.name.split("|")[-type.is_complex]

    def signature_for(self, type: ElementType) -> str:
        return self.signature.split("|")[-type.is_complex].strip()


ROUTINES: list[LapackRoutine] = []


def routine(name: str, signature: str, **settings: str) -> Callable[[Callable[..., Results]], Callable[..., Results]]:
    def register(run: Callable[..., Results]) -> Callable[..., Results]:
        ROUTINES.append(LapackRoutine(name, signature, settings, run))
        return run

    return register


@routine("potrf", "Tnn -> Tnn I", uplo="L|U")
def cholesky(call: LapackCall, a: Array) -> Results:
    return tuple(call(a, lower=call.lower, clean=False))


@routine("getrf", "Tmn -> Tmn Ik I")
def lu(call: LapackCall, a: Array) -> Results:
    factors, swaps, info = call(a)
    return factors, swaps + 1, info  # SciPy counts these from 0


@routine("trsm", "Tkk Tmn -> Tmn", side="L|R", uplo="L|U", trans_x="N|T|C", diag="U|N")
def triangular_solve(call: LapackCall, a: Array, b: Array) -> Results:
    side, transposition, diagonal = call.settings["side"], call.settings["trans_x"], call.settings["diag"]
    return [call(1, a, b, side == "R", call.lower, "NTC".index(transposition), diagonal == "U") if b.size else None]


@routine("geqrf", "Tmn -> Tmn Tk")
def qr(call: LapackCall, a: Array) -> Results:
    return tuple(call(a, lwork=call.workspace(*a.shape))[:2])


@routine("geqp3", "Tmn In -> Tmn In Tk")
def pivoted_qr(call: LapackCall, a: Array, leading: Array) -> Results:
    """Columns that `leading` marks go first, unpivoted. SciPy's wrapper has no such input, so it takes two steps."""
    order = np.arange(len(leading))
    for place, column in enumerate(np.flatnonzero(leading).tolist()):
        order[[place, column]] = order[[column, place]]
    fixed, a = int(np.count_nonzero(leading)), a[:, order]
    taus, work = np.zeros(min(a.shape), a.dtype), _BLOCK * (max(a.shape) + _BLOCK + 3)
    if fixed:
        a[:, :fixed], taus[:fixed] = call.sibling("geqrf")(a[:, :fixed])[:2]
        if fixed < a.shape[1]:
            name, adjoint = ("unmqr", "C") if call.type.is_complex else ("ormqr", "T")
            reflectors = a[:, : min(fixed, len(a))]
            a[:, fixed:] = call.sibling(name)("L", adjoint, reflectors, taus[:fixed], a[:, fixed:], work)[0]
    if fixed < min(a.shape):
        a[fixed:, fixed:], pivots, taus[fixed:] = call(a[fixed:, fixed:], lwork=work)[:3]
        a[:fixed, fixed:], order[fixed:] = a[:fixed, fixed + pivots - 1], order[fixed + pivots - 1]
    return a, order + 1, taus


@routine("orgqr|ungqr", "Tmn Tk -> Tmn")
def householder_product(call: LapackCall, reflectors: Array, taus: Array) -> Results:
    if not taus.size:
        return [np.eye(*reflectors.shape)]
    return [call(reflectors, taus, lwork=_BLOCK * reflectors.shape[1])[0]]


@routine("ormqr|unmqr", "T__ Tk Tmn -> Tmn", left="true|false", transpose="true|false")
def householder_multiply(call: LapackCall, reflectors: Array, taus: Array, c: Array) -> Results:
    if not taus.size or not c.size:
        return [c]
    side = "L" if call.settings["left"] == "true" else "R"
    transposition = "N" if call.settings["transpose"] == "false" else "C" if call.type.is_complex else "T"
    return [call(side, transposition, reflectors[:, : len(taus)], taus, c, _BLOCK * (max(c.shape) + _BLOCK + 1))[0]]


@routine("syevd|heevd", "Tnn -> Tnn Rn I", mode="V|N", uplo="L|U")
def hermitian_eigenvalues(call: LapackCall, a: Array) -> Results:
    values, vectors, info = call(a, compute_v=call.settings["mode"] == "V", lower=call.lower)
    return vectors, values, info


@routine("gesdd", "Tmn -> Tmn Rk T__ T__ I", mode="A|S|N")
@routine("gesvd", "Tmn -> Tmn Rk T__ T__ I", mode="A|S|N")
def singular_values(call: LapackCall, a: Array) -> Results:
    if not np.isfinite(a).all():
        return call.refused()
    wanted, full = call.settings["mode"] != "N", call.settings["mode"] == "A"
    work = call.workspace(*a.shape, compute_uv=wanted, full_matrices=full)
    u, values, vt, info = call(a, compute_uv=wanted, full_matrices=full, lwork=work)
    return a, values, u if wanted else None, vt if wanted else None, info


@routine("geev", "Tnn -> Tn Tn Cnn Cnn I | Tnn -> Tn Tnn Tnn I", compute_left="V|N", compute_right="V|N")
def eigenvalues(call: LapackCall, a: Array) -> Results:
    if not np.isfinite(a).all():
        return call.refused()
    wanted = [call.settings[name] == "V" for name in ("compute_left", "compute_right")]
    *values, left, right, info = call(a, *wanted, lwork=call.workspace(len(a), *wanted))
    vectors = [
        None if not asked else side if call.type.is_complex else _complex_vectors(side, values[1])
        for side, asked in zip((left, right), wanted, strict=True)
    ]
    return *values, *vectors, info


def _complex_vectors(packed: Array, imaginary: Array) -> Array:
    """For a conjugate pair of eigenvalues, LAPACK stores one vector's real and imaginary parts in two columns."""
    vectors, first = packed.astype(np.complex128), np.flatnonzero(imaginary[:-1] > 0)
    vectors[:, first] += 1j * packed[:, first + 1]
    vectors[:, first + 1] = vectors[:, first].conj()
    return vectors


@routine("gees", "Tnn -> Tnn Tnn Tn Tn I I | Tnn -> Tnn Tnn Tn I I", mode="V|N", sort="N")
def schur(call: LapackCall, a: Array) -> Results:
    if not np.isfinite(a).all():
        return call.refused()
    wanted = call.settings["mode"] == "V"
    t, count, *values, vectors, _, info = call(lambda *_: None, a, compute_v=wanted, lwork=_BLOCK * len(a))
    return t, vectors if wanted else None, *values, count, info


@routine("gehrd", "Tnn -> Tnn Tk I", low=r"\d{1,9}", high=r"\d{1,9}")
def hessenberg(call: LapackCall, a: Array) -> Results:
    low, high = int(call.settings["low"]), int(call.settings["high"])
    if not 1 <= low <= high <= len(a):
        raise ValueError(f"low={low} and high={high} are not a range within 1 to {len(a)}")
    return tuple(call(a, low - 1, high - 1, lwork=_BLOCK * (len(a) + _BLOCK + 1))) if len(a) > 1 else (a, None, 0)


@routine("sytrd|hetrd", "Tnn -> Tnn Rn Rk Tk I", uplo="L|U")
def tridiagonalise(call: LapackCall, a: Array) -> Results:
    return tuple(call(a, call.lower, _BLOCK * len(a))) if len(a) > 1 else (a.real, a[0].real, None, None, 0)


@routine("gtsv", "Tn Tn Tn Tnk -> Tn Tn Tn Tnk I")
def tridiagonal_solve(call: LapackCall, below: Array, diagonal: Array, above: Array, b: Array) -> Results:
    """The first element below the diagonal and the last above it lie outside the matrix."""
    if len(diagonal) == 1 or not b.size:  # SciPy's wrapper takes no empty array
        singular = not diagonal[0]
        return below, diagonal, above, b if singular else b / diagonal[0], int(singular)
    below, above = below.copy(), above.copy()
    below[1:], diagonal, above[:-1], x, info = call(below[1:], diagonal, above[:-1], b)
    return below, diagonal, above, x, info


def _perturbed_tridiagonal_solve(call: LapackCall, below: Array, diagonal: Array, above: Array, b: Array) -> Results:
    """Tiny pivots are moved away from zero, so that inverse iteration on a singular matrix stays finite."""
    bands = np.zeros((4, len(diagonal)), diagonal.dtype)  # the first row is room for what pivoting adds
    bands[1, 1:], bands[2], bands[3, :-1] = above[:-1], diagonal, below[1:]
    factors, swaps, _ = call(bands, 1, 1)
    pivots, limits = factors[2], np.finfo(diagonal.dtype)
    least = limits.eps * (np.abs(factors[:3]).max() or 1)
    factors[2] = np.where(np.abs(pivots) < least, np.where(pivots.real < 0, -least, least), pivots)
    return [call.sibling("gbtrs")(factors, 1, 1, b, swaps)[0] if b.size else None]


PERTURBED_TRIDIAGONAL_SOLVE = LapackRoutine("gbtrf", "Tn Tn Tn Tnk -> Tnk", {}, _perturbed_tridiagonal_solve)
