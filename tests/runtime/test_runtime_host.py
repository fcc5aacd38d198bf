"""The host's libraries serve every platform, so no platform can judge them: they are tested by residuals."""

import numpy as np
import pytest

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FftType, Transposition
from hlo_tools.ir.shapes import ArrayShape, TupleShape
from hlo_tools.ir.types import C128, F32, S32, type_of
from hlo_tools.runtime.host.libraries import host_function

types = pytest.mark.parametrize("type", [F32, C128], ids=str)
orders = pytest.mark.parametrize("n", [1, 4])


def shape_of(x):
    return ArrayShape(type_of(x.dtype), x.shape)


def matrix(type, *dims):
    real, imaginary = np.random.default_rng(dims).normal(size=(2, *dims))
    return (real + 1j * imaginary if type.is_complex else real).astype(type.dtype)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def positive(type, *dims):
    a = matrix(type, *dims)
    return a @ adjoint(a) + np.eye(dims[-1], dtype=a.dtype)


def call(op, operands, results, config=""):
    before = [x.copy() for x in operands]
    values = host_function(op, list(map(shape_of, operands)), TupleShape(results), config)(operands)
    for x, copy in zip(operands, before, strict=True):
        np.testing.assert_array_equal(x, copy)
    assert list(map(shape_of, values)) == results and all(x.flags.c_contiguous for x in values)
    return values


def lapack(names, operands, results, extra="", **letters):
    """`results` holds dimensions, or a type and dimensions where that is not the first operand's."""
    type = shape_of(operands[0]).type
    target = f"lapack_{'z' if type.is_complex else 's'}{names.split('|')[-type.is_complex]}_ffi"
    shapes = [ArrayShape(*x) if isinstance(x, tuple) else ArrayShape(type, x) for x in results]
    config = ", ".join([extra, *(f"{name} = {ord(letter)} : ui8" for name, letter in letters.items())])
    return call(ops.CustomCall(target), operands, shapes, config)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_fft_matches_its_definition_and_inverts():
    x = matrix(F32, 2, 5)
    forward, backward = ops.Fft(FftType.RFFT, (5,)), ops.Fft(FftType.IRFFT, (5,))
    (spectrum,) = call(forward, [x], [forward.infer(shape_of(x))])
    close(spectrum, x @ np.exp(-2j * np.pi * np.outer(range(5), range(3)) / 5))
    close(call(backward, [spectrum], [shape_of(x)])[0], x)


@types
def test_cholesky(type):
    a = positive(type, 2, 3, 3)
    a[1] *= -1
    (factor,) = call(ops.Cholesky(lower=True), [np.tril(a)], [shape_of(a)])
    close(factor[0] @ adjoint(factor[0]), a[0])
    close(factor[1], np.tril(np.full((3, 3), np.nan)))
    factor, info = lapack("potrf", [a], [[2, 3, 3], (S32, [2])], uplo="U")
    close(adjoint(np.triu(factor[0])) @ np.triu(factor[0]), a[0])
    assert info.tolist() == [0, 1]


@types
def test_triangular_solves(type):
    a, b = positive(type, 3, 3), matrix(type, 2, 3)
    (x,) = call(ops.TriangularSolve(lower=True, transpose_a=Transposition.ADJOINT), [a, b], [shape_of(b)])
    close(x @ adjoint(np.tril(a)), b)
    (x,) = lapack("trsm", [a, b.T], [[3, 2]], side="L", uplo="U", trans_x="T", diag="U")
    close((np.triu(a, 1) + np.eye(3)).T @ x, b.T)


@types
@orders
def test_lu(type, n):
    a = matrix(type, n, n)
    factors, swaps, _ = lapack("getrf", [a], [[n, n], (S32, [n]), (S32, [])])
    for row, other in enumerate(swaps - 1):
        a[[row, other]] = a[[other, row]]
    close((np.tril(factors, -1) + np.eye(n)) @ np.triu(factors), a)


@types
@pytest.mark.parametrize("leading", [None, [0, 0, 0], [0, 0, 1]])
def test_qr(type, leading):
    a = matrix(type, 5, 3)
    if leading is None:
        r, taus = lapack("geqrf", [a], [[5, 3], [3]])
    else:
        r, order, taus = lapack("geqp3", [a, np.array(leading, np.int32)], [[5, 3], (S32, [3]), [3]])
        assert order[0] == (3 if any(leading) else 1 + np.linalg.norm(a, axis=0).argmax())
        a = a[:, order - 1]
    close(lapack("orgqr|ungqr", [r, taus], [[5, 3]])[0] @ np.triu(r[:3]), a)
    close(lapack("ormqr|unmqr", [r, taus, a], [[5, 3]], "left = true, transpose = true")[0], np.triu(r))


@types
@orders
def test_hermitian_matrices(type, n):
    a, real = positive(type, n, n), type.real
    vectors, values, _ = lapack("syevd|heevd", [np.tril(a)], [[n, n], (real, [n]), (S32, [])], mode="V", uplo="L")
    close(vectors * values @ adjoint(vectors), a)
    _, d, e, *_ = lapack("sytrd|hetrd", [a], [[n, n], (real, [n]), (real, [n - 1]), [n - 1], (S32, [])], uplo="L")
    close(np.linalg.eigvalsh(np.diag(d) + np.diag(e, -1)), values)


@types
@pytest.mark.parametrize("name", ["gesdd", "gesvd"])
def test_singular_values(type, name):
    a = matrix(type, 2, 5, 3)
    a[1, 0, 0] = np.inf
    _, s, u, vt, info = lapack(name, [a], [[2, 5, 3], (type.real, [2, 3]), [2, 5, 3], [2, 3, 3], (S32, [2])], mode="S")
    close(u[0] * s[0] @ vt[0], a[0])
    assert info[0] == 0 != info[1]


@types
@orders
def test_general_eigenvalues(type, n):
    a, info = matrix(type, n, n), (S32, [])
    vectors, values = (type_of(np.result_type(a, np.complex64)), [n, n]), [[n]] * (2 - type.is_complex)
    *parts, left, right, _ = lapack("geev", [a], [*values, vectors, vectors, info], compute_left="V", compute_right="V")
    w = parts[0] if type.is_complex else parts[0] + 1j * parts[1]
    close(a @ right, right * w)
    close(adjoint(a) @ left, left * w.conj())
    t, z, *_ = lapack("gees", [a], [[n, n], [n, n], *values, info, info], mode="V", sort="N")
    close(z @ t @ adjoint(z), a)
    h, *_ = lapack("gehrd", [a], [[n, n], [n - 1], info], f"high = {n} : i32, low = 1 : i32")
    close(np.poly(np.triu(h, -1)), np.poly(a))


@types
@orders
def test_tridiagonal_solves(type, n):
    (below, diagonal, above), b = matrix(type, 3, n), matrix(type, n, 2)
    a, operands = np.diag(below[1:], -1) + np.diag(diagonal) + np.diag(above[:-1], 1), [below, diagonal, above, b]
    close(a @ lapack("gtsv", operands, [[n], [n], [n], [n, 2], (S32, [])])[3], b)
    perturbed = ops.CustomCall("tridiagonal_solve_perturbed_ffi")
    close(a @ call(perturbed, operands, [shape_of(b)])[0], b)
    assert np.isfinite(call(perturbed, [0 * below, 0 * diagonal, above, b], [shape_of(b)])[0]).all()


def test_sparse_product_checks_its_indices():
    data, dense, op = np.float32([2, 3, 4]), matrix(F32, 3, 2), ops.CustomCall("cpu_csr_sparse_dense_ffi")
    (product,) = call(op, [data, np.int32([0, 2, 2, 3]), np.int32([0, 2, 1]), dense], [shape_of(dense)])
    close(product, [[2, 0, 3], [0, 0, 0], [0, 4, 0]] @ dense)
    with pytest.raises(HloError, match="outside 0 to 2"):
        call(op, [data, np.int32([0, 2, 2, 3]), np.int32([0, 3, 1]), dense], [shape_of(dense)])


def test_malformed_calls_are_refused_before_they_run():
    square, info = ArrayShape(F32, [2, 2]), ArrayShape(S32)
    potrf, result = ops.CustomCall("lapack_spotrf_ffi"), TupleShape([square, info])
    with pytest.raises(UnsupportedError, match="does not fit"):
        host_function(potrf, [ArrayShape(F32, [2, 3])], result, "{uplo = 76 : ui8}")
    with pytest.raises(UnsupportedError, match="must set uplo"):
        host_function(potrf, [square], result)
    with pytest.raises(UnsupportedError, match="did you mean 'lapack_spotrf_ffi'"):
        host_function(ops.CustomCall("lapack_spotrf"), [square], result)
