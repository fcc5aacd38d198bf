"""Cholesky factors and triangular solves as loops of dots, one trip for each column or row.

Both are written for one case, to which the others are transposed. The triangle that is not read may hold anything,
so it is masked by selects and never by multiplying.
"""

from __future__ import annotations

import math

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.attributes import Direction, Precision, Transposition
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.types import PRED, S32
from hlo_tools.passes.registry import Permit, computation_pass
from hlo_tools.passes.rewriting import Rules, rule_pass
from hlo_tools.passes.shorthands import at_least_f32, counted_loop, put, take

CHOLESKY_RULES = rule_pass("cholesky_expander", "Rewrite each `cholesky` as a loop over the columns.", forced=True)
SOLVE_RULES = Rules(forced=True)


@computation_pass("triangular_solve_expander")
def expand_triangular_solves(computation: Computation, *, permit: Permit) -> None:
    """Rewrite each `triangular-solve` as a loop that substitutes one row at a time.

    It sums in another order than LAPACK, which the interpreter calls, so a zero may have the other sign, and where one
    gives an infinity the other may give NaN.
    """
    SOLVE_RULES.apply(computation, permit)


@CHOLESKY_RULES.rule(ops.Cholesky, static_only=True)
def expand_cholesky(instr: Instruction[ops.Cholesky], b: Builder) -> Instruction | None:
    """The other triangle is zero. The factor of a matrix that is not positive definite is NaN."""
    a, lower = at_least_f32(b, instr.operands[0]), instr.op.lower
    a = a if lower else transposed(b, a)
    dims, rank = a.array.dims, a.array.rank
    start = [b.zeros(a.array), b.zeros(a.array.with_dims(dims[:-2]).with_type(PRED))]
    factor, failed = counted_loop(b, "cholesky", dims[-1], start, [a], _next_column)
    rows, columns = (b.iota(a.array.with_type(S32), d) for d in (rank - 2, rank - 1))
    spoilt = _spread(b, failed, a) & b.compare(Direction.GE, rows, columns)
    factor = select(spoilt, math.nan, factor)
    return b.convert(factor if lower else transposed(b, factor), instr.array.type)


def _next_column(b: Builder, j: Instruction, changing: list[Instruction], a: list[Instruction]) -> list[Instruction]:
    """v = a[:, j] - L conj(L[j, :]), then L[j:, j] = v[j:] / sqrt(v[j]). The columns of L from j on are still zero."""
    factor, failed = changing
    rows, columns = factor.array.rank - 2, factor.array.rank - 1
    known = _product(b, conjugate(b, take(b, factor, rows, j)), factor, columns)
    rest = take(b, a[0], columns, j) - known
    pivot = take(b, rest, rows, j)
    pivot = b.emit(ops.Real(), pivot) if pivot.array.type.is_complex else pivot
    diagonal = _spread(b, b.convert(b.emit(ops.Sqrt(), pivot), factor.array.type), rest)
    i = b.iota(rest.array.with_type(S32), rows)
    elsewhere = select(equal(i, j), diagonal, 0)
    column = select(i > j, rest / diagonal, elsewhere)
    return [put(b, factor, columns, j, column), failed | (pivot <= 0)]


@SOLVE_RULES.rule(ops.TriangularSolve, static_only=True)
def expand_triangular_solve(instr: Instruction[ops.TriangularSolve], b: Builder) -> Instruction | None:
    """x a = y is the transpose of a^T x^T = y^T, so only a x = y is solved."""
    op, (a, y) = instr.op, (at_least_f32(b, x) for x in instr.operands)
    flips = (op.transpose_a is Transposition.NO_TRANSPOSE) != op.left_side
    a = conjugate(b, a) if op.transpose_a is Transposition.ADJOINT else a
    a, y = transposed(b, a) if flips else a, y if op.left_side else transposed(b, y)
    x = _substitute(b, a, y, op.lower != flips, op.unit_diagonal)
    return b.convert(x if op.left_side else transposed(b, x), instr.array.type)


def _substitute(b: Builder, a: Instruction, y: Instruction, lower: bool, unit_diagonal: bool) -> Instruction:
    """x[i] = (y[i] - a[i, solved] x[solved]) / a[i, i], from the top for a lower triangle and else from the bottom."""
    rows, size = a.array.rank - 2, a.array.dims[-1]

    def step(b: Builder, trip: Instruction, changing: list[Instruction], fixed: list[Instruction]) -> list[Instruction]:
        (x,), i = changing, trip if lower else size - 1 - trip
        weights, wanted = (take(b, matrix, rows, i) for matrix in fixed)
        places = b.iota(weights.array.with_type(S32), rows)
        solved = places < i if lower else places > i
        row = wanted - _product(b, select(solved, weights, 0), x, rows)
        if not unit_diagonal:
            row = row / _spread(b, take(b, weights, rows, i), row)
        return [put(b, x, rows, i, row)]

    return counted_loop(b, "triangular_solve", size, [b.zeros(y.array)], [a, y], step)[0]


def _product(b: Builder, vector: Instruction, matrix: Instruction, along: int) -> Instruction:
    batch = tuple(range(matrix.array.rank - 2))
    dot = ops.Dot(
        lhs_batch_dims=batch,
        lhs_contracting_dims=(len(batch),),
        rhs_batch_dims=batch,
        rhs_contracting_dims=(along,),
        operand_precision=(Precision.HIGHEST,) * 2,
    )
    return b.emit(dot, vector, matrix)


def _spread(b: Builder, per_batch: Instruction, like: Instruction) -> Instruction:
    return b.broadcast(per_batch, like.array.dims, range(per_batch.array.rank))


def transposed(b: Builder, x: Instruction) -> Instruction:
    *batch, rows, columns = range(x.array.rank)
    return b.transpose(x, (*batch, columns, rows))


def conjugate(b: Builder, x: Instruction) -> Instruction:
    if not x.array.type.is_complex:
        return x
    return b.emit(ops.Complex(), b.emit(ops.Real(), x), b.emit(ops.Negate(), b.emit(ops.Imag(), x)))
