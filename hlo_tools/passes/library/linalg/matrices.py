"""Building with batches of matrices, which are the last two dimensions of an array."""

from __future__ import annotations

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import S32
from hlo_tools.passes.expand.linear_algebra import conjugate, transposed
from hlo_tools.passes.shorthands import total


def sizes(a: Instruction) -> tuple[int, int]:
    """The numbers of rows and of columns."""
    if a.array.rank < 2 or not a.array.type.is_inexact:
        raise UnsupportedError(f"{a.shape.without_layout()} is no matrix of real or complex floats")
    return a.array.dims[-2], a.array.dims[-1]


def order(a: Instruction) -> int:
    rows, columns = sizes(a)
    if rows != columns:
        raise UnsupportedError(f"{a.shape.without_layout()} is not square")
    return rows


def adjoint(b: Builder, a: Instruction) -> Instruction:
    return conjugate(b, transposed(b, a))


def positions(b: Builder, x: Instruction, dimension: int) -> Instruction:
    """Each element's index along a dimension, which counts from the end if it is negative."""
    return b.iota(x.array.with_type(S32), dimension % x.array.rank)


def where_row(b: Builder, a: Instruction, direction: Direction) -> Instruction:
    """Compare each element's row with its column: GE gives the lower triangle, and EQ the diagonal."""
    return b.compare(direction, positions(b, a, -2), positions(b, a, -1))


def diagonal(b: Builder, a: Instruction) -> Instruction:
    return total(b, select(where_row(b, a, Direction.EQ), a, 0), [a.array.rank - 1])


def per_row(b: Builder, vector: Instruction, like: Instruction) -> Instruction:
    """Element i of the vector, all along row i. Or, for an array of rank one less, one value all along each vector."""
    return b.broadcast(vector, like.array.dims, range(like.array.rank - 1))


def per_column(b: Builder, vector: Instruction, like: Instruction) -> Instruction:
    rank = like.array.rank
    return b.broadcast(vector, like.array.dims, (*range(rank - 2), rank - 1))
