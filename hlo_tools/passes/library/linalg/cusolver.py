"""The solvers that JAX and XLA call on GPUs. Most follow LAPACK, and differ only in where they keep their settings.

A target that ends in `_ffi` has them in a dictionary. Its older twin has the bytes of a C struct, and further results
for its workspace.
"""

from __future__ import annotations

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.attributes import Direction, Precision
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.library.forms import (
    Call,
    Settings,
    descriptor_fields,
    gpu_targets,
    operands,
    result_shape,
    results,
)
from hlo_tools.passes.library.linalg import lapack
from hlo_tools.passes.library.linalg.matrices import adjoint, order, per_column, sizes, where_row
from hlo_tools.passes.library.table import library_call

_IS_LOWER = {0: True, 1: False, 121: False, 122: True}  # the fill modes of cuBLAS, then those of hipSOLVER


def _solver(*routines: str) -> list[str]:
    return gpu_targets(*(f"solver_{routine}{suffix}" for routine in routines for suffix in ("", "_ffi")))


def _is_ffi(instr: Call) -> bool:
    return instr.op.custom_call_target.endswith("_ffi")


def _is_lower(instr: Call) -> bool:
    """In each struct, the triangle is the second 32-bit field."""
    if _is_ffi(instr):
        return Settings(instr).flag("lower")
    if len(fields := descriptor_fields(instr)) < 2 or fields[1] not in _IS_LOWER:
        raise UnsupportedError("backend_config is not a descriptor that names a triangle")
    return _IS_LOWER[fields[1]]


@library_call(*_solver("potrf"))
def cholesky(instr: Call, b: Builder) -> Instruction:
    return results(instr, b, lapack.cholesky(b, operands(instr, 1)[0], _is_lower(instr)))


@library_call("__cusolver$cholesky")
def xla_cholesky(instr: Call, b: Builder) -> Instruction:
    factor, info = lapack.cholesky(b, operands(instr, 1)[0], Settings(instr).flag("lower", False))
    return results(instr, b, [factor, None, info])


@library_call(*_solver("getrf"), *gpu_targets("blas_getrf_batched", "blas_getrf_batched_ffi"))
def lu(instr: Call, b: Builder) -> Instruction:
    return results(instr, b, lapack.lu(b, *operands(instr, 1)))


@library_call(*_solver("geqrf"), *gpu_targets("blas_geqrf_batched"))
def qr(instr: Call, b: Builder) -> Instruction:
    return results(instr, b, lapack.qr(b, *operands(instr, 1)))


@library_call(*gpu_targets("hybrid_geqp3"))
def pivoted_qr(instr: Call, b: Builder) -> Instruction:
    return results(instr, b, lapack.pivoted_qr(b, *operands(instr, 2)))


@library_call(*_solver("orgqr"))
def householder_product(instr: Call, b: Builder) -> Instruction:
    return results(instr, b, lapack.householder_product(b, *operands(instr, 2)))


@library_call(*gpu_targets("solver_ormqr_ffi"))
def householder_multiply(instr: Call, b: Builder) -> Instruction:
    left, transpose = map(Settings(instr).flag, ("left", "transpose"))
    return results(instr, b, lapack.householder_multiply(b, operands(instr, 3), left, transpose))


@library_call(*_solver("syevd"), *gpu_targets("solver_syevj"))
def hermitian_eigenvalues(instr: Call, b: Builder) -> Instruction:
    """A second operand only repeats the size of the batch."""
    return results(instr, b, lapack.hermitian_eigenvalues(b, operands(instr, 1, 2)[0], _is_lower(instr)))


@library_call(*_solver("sytrd"))
def tridiagonalise(instr: Call, b: Builder) -> Instruction:
    return results(instr, b, lapack.tridiagonalise(b, operands(instr, 1)[0], _is_lower(instr)))


@library_call(*gpu_targets("hybrid_eig_real", "hybrid_eig_comp"))
def hybrid_eigenvalues(instr: Call, b: Builder) -> Instruction:
    left, right = map(Settings(instr).flag, ("left", "right"))
    return results(instr, b, lapack.eigenvalues(b, operands(instr, 1)[0], left, right))


@library_call(*gpu_targets("solver_geev_ffi"))
def eigenvalues(instr: Call, b: Builder) -> Instruction:
    """The vectors of a real matrix are real: a conjugate pair has its real and imaginary parts in two columns."""
    left, right = map(Settings(instr).flag, ("left", "right"))
    *values, left_vectors, right_vectors, info = lapack.eigenvalues(b, operands(instr, 1)[0], left, right)
    if len(values) == 1:
        return results(instr, b, [None, *values, left_vectors, right_vectors, info])
    is_second = per_column(b, values[1] < 0, left_vectors)
    packed = [
        select(is_second, b.emit(ops.Negate(), b.emit(ops.Imag(), v)), b.emit(ops.Real(), v))
        for v in (left_vectors, right_vectors)
    ]
    return results(instr, b, [None, b.emit(ops.Complex(), *values), *packed, info])


@library_call(*_solver("gesvd"), *gpu_targets("solver_gesdd_ffi"))
def singular_values(instr: Call, b: Builder) -> Instruction:
    """cuSOLVER takes no wide matrix, so JAX has it read one as its transpose. U and V then change places."""
    parts, (m, n) = _svd(instr, b), sizes(instr.operands[0])
    if Settings(instr).flag("transposed") if _is_ffi(instr) else m < n:
        parts[2:4] = parts[3], parts[2]
    return results(instr, b, parts)


@library_call(*_solver("gesvdj"), *gpu_targets("solver_gesvdp_ffi"))
def singular_values_with_v(instr: Call, b: Builder) -> Instruction:
    """These give V, and not its adjoint."""
    parts = _svd(instr, b)
    parts[3] = None if parts[3] is None else adjoint(b, parts[3])
    return results(instr, b, parts)


def _svd(instr: Call, b: Builder) -> list[Instruction | None]:
    """The older calls always have room for the vectors, and are full if both sets are square."""
    (a,) = operands(instr, 1)
    if _is_ffi(instr):
        return lapack.singular_values(b, a, *map(Settings(instr).flag, ("compute_uv", "full_matrices")))
    cores = [result_shape(instr, position, least_rank=2).dims[-2:] for position in (2, 3)]
    return lapack.singular_values(b, a, True, all(rows == columns for rows, columns in cores))


@library_call(*gpu_targets("sparse_gtsv2_ffi", "sparse_gtsv2_f32", "sparse_gtsv2_f64"))
@library_call(*gpu_targets("sparse_gtsv2_f32_ffi", "sparse_gtsv2_f64_ffi", "_tridiagonal_solve_perturbed"))
def tridiagonal_solve(instr: Call, b: Builder) -> Instruction:
    perturbed = instr.op.custom_call_target.endswith("perturbed")
    return results(instr, b, [lapack.tridiagonal_solve(b, operands(instr, 4), perturbed)])


@library_call(*gpu_targets("solver_syrk_ffi"))
def symmetric_product(instr: Call, b: Builder) -> Instruction:
    """alpha a a^T + beta c in the lower triangle, and c in the other. As in BLAS, c is not read where beta is 0."""
    a, c, alpha, beta = operands(instr, 4)
    sizes(a)
    order(c)
    batch = tuple(range(a.array.rank - 2))
    summed = (len(batch) + (not Settings(instr).flag("transpose")),)
    dot = ops.Dot(
        lhs_batch_dims=batch,
        lhs_contracting_dims=summed,
        rhs_batch_dims=batch,
        rhs_contracting_dims=summed,
        operand_precision=(Precision.HIGHEST,) * 2,
    )
    kept = select(equal(beta, 0), 0, c * beta)
    product = b.emit(dot, a, a)
    if product.array.dims != c.array.dims:  # `+` would broadcast sizes of 1
        raise UnsupportedError(f"the product is {product.shape}, but c is {c.shape}")
    updated = product * alpha + kept
    return results(instr, b, [select(where_row(b, c, Direction.GE), updated, c)])
