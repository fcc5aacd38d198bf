"""The rank-one update of a Cholesky factor, by one Givens rotation for each row."""

from __future__ import annotations

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.arithmetic import (
    complex_of,
    equal,
    select,
)
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.library.forms import Call, gpu_targets, operands, results
from hlo_tools.passes.library.linalg.matrices import order, per_row, positions
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import counted_loop, put, take


@library_call(*gpu_targets("_cholesky_update", "_cholesky_update_ffi"))
def cholesky_update(instr: Call, b: Builder) -> Instruction:
    """From an upper triangle r and a vector w, the factor of r^T r + w w^T."""
    r, w = operands(instr, 2)
    n = order(r)
    if r.array.type.is_complex or w.array.without_layout() is not r.array.with_dims(r.array.dims[:-1]):
        raise UnsupportedError(f"it takes a real matrix and a vector to match, not {r.shape} and {w.shape}")
    return results(instr, b, counted_loop(b, "cholesky_update", n, [r, w], [], _rotate))


def _rotate(b: Builder, k: Instruction, changing: list[Instruction], _: list[Instruction]) -> list[Instruction]:
    """Rotate row k and the vector so that element k of the vector becomes zero."""
    r, vector = changing
    last = vector.array.rank - 1
    row, w = take(b, r, last, k), vector
    x, y = (take(b, v, last, k) for v in (row, w))
    length = abs(complex_of(x, y))  # it does not overflow where the squares would
    cosine = x / length
    cosine = select(equal(y, 0), 1, cosine)
    sine = y / length
    sine = select(equal(y, 0), 0, sine)
    cosine, sine = (per_row(b, value, vector) for value in (cosine, sine))
    is_done = positions(b, vector, -1) < k
    row, w = select(is_done, row, cosine * row + sine * w), select(is_done, w, cosine * w - sine * row)
    return [put(b, r, last, k, row), w]
