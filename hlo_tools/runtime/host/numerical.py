"""FFT, Cholesky, triangular solve and sparse products. Each function prepares a routine on the operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FftType, Transposition
from hlo_tools.ir.shapes import ArrayShape, TupleShape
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


def csr_matmul(operands: list[ArrayShape], results: list[ArrayShape], config: str) -> Callable[..., list[Array]]:
    """A sparse matrix in CSR form times a dense one, as `jax.experimental.sparse` calls it."""
    match operands, results:
        case [ArrayShape(type, [count]), ArrayShape(index, [starts]), columns, dense], [result] if (
            index.is_integer
            and type.in_numpy
            and columns.without_layout() is ArrayShape(index, [count])
            and dense.rank in (1, 2)
            and dense.type is type is result.type
            and result.dims == (starts - 1, *dense.dims[1:])
        ):
            return _multiply_csr
    found = f"{TupleShape(operands)} -> {TupleShape(results)}"
    raise HloError(f"it takes data, row starts, columns and a dense matrix, but is written as {found}")


def _multiply_csr(data: Array, starts: Array, columns: Array, dense: Array) -> list[Array]:
    starts = starts.astype(np.int64)
    lengths, stored = np.diff(starts), slice(starts[0], starts[-1])
    if starts[0] < 0 or starts[-1] > len(data) or (lengths < 0).any():
        raise HloError(f"the row starts of a sparse matrix must rise within 0 to {len(data)}")
    columns = columns[stored]
    if ((columns < 0) | (columns >= len(dense))).any():
        raise HloError(f"a column of a sparse matrix is outside 0 to {len(dense) - 1}")
    result = np.zeros((len(lengths), *dense.shape[1:]), dense.dtype)
    np.add.at(result, np.repeat(np.arange(len(lengths)), lengths), (dense[columns].T * data[stored]).T)
    return [result]


def indices(batch: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """As `np.ndindex`, which takes longer to start than LAPACK does to factor a small matrix."""
    return product(*map(range, batch))


def _lapack_dtype(type: ElementType) -> np.dtype[np.generic]:
    """Floats narrower than f32 are widened."""
    return type.dtype if type.dtype.itemsize >= 4 else np.dtype(np.float32)
