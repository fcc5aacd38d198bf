"""JAX's LAPACK and BLAS calls from before the FFI. Sizes and flags are leading operands, and workspaces are results.

Operands that are flags must be constants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Transposition
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.library.forms import Call, constant_of, operands, results
from hlo_tools.passes.library.linalg import lapack
from hlo_tools.passes.library.linalg.matrices import sizes
from hlo_tools.passes.library.table import library_call
from hlo_tools.runtime.host.lapack import PREFIXES

_Results = Sequence[Instruction | None]


class _Operands(dict[str, Instruction]):
    """The operands by their names."""

    def integer(self, name: str) -> int:
        x = self[name]
        if x.array.size != 1 or not x.array.type.is_integer:
            raise UnsupportedError(f"the operand that gives {name} must be one integer, not {x.shape}")
        return int(constant_of(x, name).item())

    def flag(self, name: str) -> bool:
        return bool(self.integer(name))

    def letter(self, name: str, allowed: str) -> str:
        if (code := self.integer(name)) not in map(ord, allowed):
            raise UnsupportedError(f"{name} must be the code of the letter {' or '.join(allowed)}, not {code}")
        return chr(code)

    def check_sizes(self, matrix: Instruction) -> None:
        """The shapes tell the sizes, so operands that are constants must agree with them."""
        m, n = sizes(matrix)
        for name, size in (("batch", math.prod(matrix.array.dims[:-2])), ("m", m), ("n", n)):
            if name in self and isinstance(self[name].op, ops.Constant) and self.integer(name) != size:
                raise UnsupportedError(
                    f"an operand gives {name}={self.integer(name)}, but the matrix is {matrix.shape}"
                )


_Routine = Callable[[Builder, _Operands], _Results]


def _routine(name: str, signature: str, library: str = "lapack") -> Callable[[_Routine], None]:
    """`name` is the real routine and, after a `|`, the complex one if that differs. `a` is the matrix of the sizes."""
    names = signature.split()
    types = {f"{library}_{prefix}{name.split('|')[-type.is_complex]}": type for type, prefix in PREFIXES.items()}

    def declare(routine: _Routine) -> None:
        @library_call(*types)
        def expand(instr: Call, b: Builder) -> Instruction:
            given = _Operands(zip(names, operands(instr, len(names)), strict=True))
            if given["a"].array.type is not (type := types[instr.op.custom_call_target]):
                raise UnsupportedError(f"it takes {type}, not {given['a'].shape}")
            given.check_sizes(given["a"])
            return results(instr, b, routine(b, given))

    return declare


@_routine("trsm", "left lower transpose unit m n batch alpha triangle a", library="blas")
def triangular_solve(b: Builder, x: _Operands) -> _Results:
    transpositions = dict(enumerate((Transposition.NO_TRANSPOSE, Transposition.TRANSPOSE, Transposition.ADJOINT)))
    if (transposition := transpositions.get(x.integer("transpose"))) is None:
        raise UnsupportedError(f"transpose must be 0, 1 or 2, not {x.integer('transpose')}")
    op = ops.TriangularSolve(x.flag("left"), x.flag("lower"), x.flag("unit"), transposition)
    alpha, right_side = x["alpha"], x["a"]
    if not isinstance(alpha.op, ops.Constant) or (constant_of(alpha, "alpha") != 1).any():
        right_side = right_side * alpha
    return [b.emit(op, x["triangle"], right_side)]


@_routine("potrf", "lower batch n a")
def cholesky(b: Builder, x: _Operands) -> _Results:
    return lapack.cholesky(b, x["a"], x.flag("lower"))


@_routine("getrf", "batch m n a")
def lu(b: Builder, x: _Operands) -> _Results:
    return lapack.lu(b, x["a"])


@_routine("geqrf", "batch m n workspace a")
def qr(b: Builder, x: _Operands) -> _Results:
    return lapack.qr(b, x["a"])


@_routine("orgqr|ungqr", "batch m n k workspace a taus")
def householder_product(b: Builder, x: _Operands) -> _Results:
    return lapack.householder_product(b, x["a"], x["taus"])


@_routine("syevd|heevd", "lower batch n a")
def hermitian_eigenvalues(b: Builder, x: _Operands) -> _Results:
    return lapack.hermitian_eigenvalues(b, x["a"], x.flag("lower"))


@_routine("gesdd", "full vectors batch m n workspace a")
def singular_values(b: Builder, x: _Operands) -> _Results:
    return lapack.singular_values(b, x["a"], x.flag("vectors"), x.flag("full"))


@_routine("geev", "batch n left right a")
def eigenvalues(b: Builder, x: _Operands) -> _Results:
    """Its workspaces come first."""
    left, right = (x.letter(side, "VN") == "V" for side in ("left", "right"))
    return [*[None] * (2 if x["a"].array.type.is_complex else 3), *lapack.eigenvalues(b, x["a"], left, right)]


@_routine("gees", "batch n vectors sort a")
def schur(b: Builder, x: _Operands) -> _Results:
    x.letter("sort", "N")
    form, vectors, *values, count, info = lapack.schur(b, x["a"], x.letter("vectors", "VN") == "V")
    workspaces = [None] if x["a"].array.type.is_complex else []
    return [form, *workspaces, *values, vectors, count, info]


@_routine("gehrd", "n low high stride batch workspace a")
def hessenberg(b: Builder, x: _Operands) -> _Results:
    return lapack.hessenberg(b, x["a"], x.integer("low"), x.integer("high"))


@_routine("sytrd|hetrd", "n lower stride batch workspace a")
def tridiagonalise(b: Builder, x: _Operands) -> _Results:
    return lapack.tridiagonalise(b, x["a"], x.flag("lower"))
