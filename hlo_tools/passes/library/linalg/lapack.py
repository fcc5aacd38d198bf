"""Emitting JAX's `lapack_*_ffi` calls, which every platform runs. Each function gives the results of its routine."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Transposition, Verbatim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape, Layout, TupleShape
from hlo_tools.passes.library.linalg.matrices import order, sizes
from hlo_tools.passes.shorthands import parts_of
from hlo_tools.runtime.host.lapack import declare

Setting = bool | int | str


def _call(
    b: Builder, routine: str, operands: Sequence[Instruction], cores: Sequence[Sequence[int]], **settings: Setting
) -> list[Instruction]:
    """`cores` are the sizes of the results, without the batch. jaxlib's kernels need the layouts."""
    target, batch, results = declare(routine, [x.array for x in operands], cores)
    constraints = tuple(column_major(x.array, batch) for x in operands)
    op = ops.CustomCall(target, operand_layout_constraints=constraints, api_version=Verbatim("API_VERSION_TYPED_FFI"))
    shapes = [column_major(shape, batch) for shape in results]
    instr = b.emit(op, *operands, shape=TupleShape(shapes) if len(shapes) > 1 else shapes[0])
    instr.backend_config = "{" + ", ".join(f"{name} = {_attribute(x)}" for name, x in sorted(settings.items())) + "}"
    return parts_of(b, instr)


def column_major(shape: ArrayShape, batch_rank: int) -> ArrayShape:
    minor_to_major = (*range(batch_rank, shape.rank), *reversed(range(batch_rank)))
    return ArrayShape(shape.type, shape.dims, Layout(minor_to_major))


def _attribute(value: Setting) -> str:
    if isinstance(value, str):
        return f"{ord(value)} : ui8"
    return str(value).lower() if isinstance(value, bool) else f"{value} : i32"


def _triangle(lower: bool) -> str:
    return "L" if lower else "U"


def _job(wanted: bool) -> str:
    return "V" if wanted else "N"


def cholesky(b: Builder, a: Instruction, lower: bool) -> list[Instruction]:
    """The factor, beside the other triangle of `a`, and info."""
    return _call(b, "potrf", [a], [sizes(a), ()], uplo=_triangle(lower))


def triangular_solve(b: Builder, operands: Sequence[Instruction], op: ops.TriangularSolve) -> Instruction:
    side, diagonal = "L" if op.left_side else "R", "U" if op.unit_diagonal else "N"
    trans_x = "NTC"[list(Transposition).index(op.transpose_a)]
    settings = {"side": side, "uplo": _triangle(op.lower), "trans_x": trans_x, "diag": diagonal}
    return _call(b, "trsm", operands, [sizes(operands[1])], **settings)[0]


def lu(b: Builder, a: Instruction) -> list[Instruction]:
    """The factors, the pivots counted from 1, and info."""
    return _call(b, "getrf", [a], [sizes(a), [min(sizes(a))], ()])


def qr(b: Builder, a: Instruction) -> list[Instruction]:
    """R above the Householder vectors, and their scales."""
    return _call(b, "geqrf", [a], [sizes(a), [min(sizes(a))]])


def pivoted_qr(b: Builder, a: Instruction, leading: Instruction) -> list[Instruction]:
    m, n = sizes(a)
    return _call(b, "geqp3", [a, leading], [(m, n), [n], [min(m, n)]])


def householder_product(b: Builder, a: Instruction, taus: Instruction) -> list[Instruction]:
    return _call(b, "orgqr", [a, taus], [sizes(a)])


def householder_multiply(b: Builder, operands: Sequence[Instruction], left: bool, transpose: bool) -> list[Instruction]:
    return _call(b, "ormqr", operands, [sizes(operands[2])], left=left, transpose=transpose)


def hermitian_eigenvalues(b: Builder, a: Instruction, lower: bool) -> list[Instruction]:
    """The vectors, the values in rising order, and info."""
    n = order(a)
    return _call(b, "syevd", [a], [(n, n), [n], ()], mode="V", uplo=_triangle(lower))


def eigenvalues(b: Builder, a: Instruction, left: bool, right: bool) -> list[Instruction]:
    """The values, as two real arrays if `a` is real; the left and the right vectors, which are complex; and info."""
    n = order(a)
    cores = [*_spectrum(a), (n, n), (n, n), ()]
    return _call(b, "geev", [a], cores, compute_left=_job(left), compute_right=_job(right))


def schur(b: Builder, a: Instruction, vectors: bool) -> list[Instruction]:
    """The Schur form, its vectors, the values as for `eigenvalues`, the number that were sorted first, and info."""
    n = order(a)
    return _call(b, "gees", [a], [(n, n), (n, n), *_spectrum(a), (), ()], mode=_job(vectors), sort="N")


def _spectrum(a: Instruction) -> list[tuple[int, ...]]:
    return [(order(a),)] * (1 if a.array.type.is_complex else 2)


def singular_values(b: Builder, a: Instruction, vectors: bool, full: bool) -> list[Instruction | None]:
    """None in the place of the overwritten operand; the values; U and the adjoint of V, or None; and info."""
    m, n = sizes(a)
    k = min(m, n)
    cores = [(m, n), (k,), (m, m if full else k), (n if full else k, n), ()]
    _, values, u, vt, info = _call(b, "gesdd", [a], cores, mode="N" if not vectors else "A" if full else "S")
    return [None, values, u if vectors else None, vt if vectors else None, info]


def hessenberg(b: Builder, a: Instruction, low: int, high: int) -> list[Instruction]:
    n = order(a)
    return _call(b, "gehrd", [a], [(n, n), [max(n - 1, 0)], ()], low=low, high=high)


def tridiagonalise(b: Builder, a: Instruction, lower: bool) -> list[Instruction]:
    """The Householder vectors, the diagonal, the one beside it, the vectors' scales, and info."""
    n = order(a)
    return _call(b, "sytrd", [a], [(n, n), [n], [max(n - 1, 0)], [max(n - 1, 0)], ()], uplo=_triangle(lower))


def tridiagonal_solve(b: Builder, operands: Sequence[Instruction], perturbed: bool) -> Instruction:
    """The solution alone. The operands are the three diagonals and the right-hand sides."""
    n, k = sizes(operands[3])
    if perturbed:
        return _call(b, "tridiagonal_solve_perturbed_ffi", operands, [(n, k)])[0]
    return _call(b, "gtsv", operands, [[n], [n], [n], (n, k), ()])[3]
