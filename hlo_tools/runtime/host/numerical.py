"""FFT, Cholesky and triangular solve, through SciPy. Each function prepares the routine that runs on the operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FftType, Transposition
from hlo_tools.ir.types import Array, ElementType


def fft(op: ops.Fft) -> Callable[[Array], list[Array]]:
    import scipy.fft

    lengths = op.fft_length
    if 0 in lengths:
        last = lengths[-1] // 2 + 1 if op.fft_type is FftType.RFFT and lengths[-1] else lengths[-1]
        return lambda x: [np.zeros((*x.shape[:-1], last))]
    transform = {
        FftType.FFT: scipy.fft.fftn,
        FftType.IFFT: scipy.fft.ifftn,
        FftType.RFFT: scipy.fft.rfftn,
        FftType.IRFFT: scipy.fft.irfftn,
    }[op.fft_type]
    return lambda x: [transform(x, lengths)]  # over the last axes


def cholesky(op: ops.Cholesky, type: ElementType) -> Callable[[Array], list[Array]]:
    """The other triangle is zero. The factor of a matrix that is not positive definite is NaN."""
    from scipy.linalg import get_lapack_funcs

    dtype = _lapack_dtype(type)
    potrf = get_lapack_funcs("potrf", dtype=dtype)
    triangle = np.tril if op.lower else np.triu

    def run(a: Array) -> list[Array]:
        factors = a.astype(dtype)
        for index in indices(a.shape[:-2]) if a.size else ():
            factor, info = potrf(factors[index], lower=op.lower, clean=True)
            factors[index] = triangle(np.full_like(factor, np.nan)) if info else factor
        return [factors]

    return run


def triangular_solve(op: ops.TriangularSolve, type: ElementType) -> Callable[[Array, Array], list[Array]]:
    from scipy.linalg import get_blas_funcs

    dtype = _lapack_dtype(type)
    trsm = get_blas_funcs("trsm", dtype=dtype)
    settings = not op.left_side, op.lower, list(Transposition).index(op.transpose_a), op.unit_diagonal

    def run(a: Array, b: Array) -> list[Array]:
        a, solutions = a.astype(dtype, copy=False), b.astype(dtype)
        for index in indices(b.shape[:-2]) if b.size else ():
            solutions[index] = trsm(1, a[index], solutions[index], *settings)
        return [solutions]

    return run


def indices(batch: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """As `np.ndindex`, which takes longer to start than LAPACK does to factor a small matrix."""
    return product(*map(range, batch))


def _lapack_dtype(type: ElementType) -> np.dtype[np.generic]:
    """Floats narrower than f32 are widened."""
    return type.dtype if type.dtype.itemsize >= 4 else np.dtype(np.float32)
