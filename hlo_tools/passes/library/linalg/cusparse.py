"""The calls of `jax.experimental.sparse` on GPUs, as gathers and scatters.

A matrix is its values with their rows and columns (COO), or with their columns and the start of each row (CSR).

The solver makes its matrix dense.
"""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import not_equal, select
from hlo_tools.ir.attributes import PadDim, WindowDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import S32, S64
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
from hlo_tools.passes.library.linalg.decompositions import permutation
from hlo_tools.passes.library.linalg.matrices import sizes
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import picked, stack


class _Entries(NamedTuple):
    values: Instruction
    rows: Instruction
    columns: Instruction


def _targets(*routines: str) -> list[str]:
    names = [f"sparse_{format}_{routine}" for format in ("coo", "csr") for routine in routines]
    return gpu_targets(*(name + version for name in names for version in ("", "_ffi", "_ffi_v2")))


def _is_transposed(instr: Call) -> bool:
    """An older call's struct has the matrix's number of batches as its sixth field, and the operation as its last."""
    if instr.op.custom_call_target.endswith("_v2"):
        return Settings(instr).flag("transpose")
    fields = descriptor_fields(instr)
    if len(fields) not in (12, 18) or fields[5] != 1 or fields[-1] > 1:
        raise UnsupportedError("backend_config is not the descriptor of a product with one matrix")
    return fields[-1] == 1


@library_call(*_targets("todense"))
def to_dense(instr: Call, b: Builder) -> Instruction:
    entries = _entries(b, *operands(instr, 3), is_csr="_csr_" in instr.op.custom_call_target)
    return results(instr, b, [_dense(b, entries, result_shape(instr, 0, least_rank=2))])


@library_call(*_targets("matvec", "matmat"))
def product(instr: Call, b: Builder) -> Instruction:
    """result[row] += value * x[column]"""
    *matrix, x = operands(instr, 4)
    values, rows, columns = _entries(b, *matrix, is_csr="_csr_" in instr.op.custom_call_target)
    if _is_transposed(instr):
        rows, columns = columns, rows
    if x.array.rank not in (1, 2):
        raise UnsupportedError(f"the dense operand must be a vector or a matrix, not {x.shape}")
    result = result_shape(instr, 0, least_rank=1)
    read = b.convert(picked(b, x, 0, columns), result.type)
    terms = b.emit(ops.Multiply(), read, b.broadcast(b.convert(values, result.type), read.array.dims, [0]))
    return results(instr, b, [_summed(b, result, [rows], terms)])


@library_call(*_targets("fromdense"))
def from_dense(instr: Call, b: Builder) -> Instruction:
    """The elements that are not zero, row by row, and zeros where there is room for more."""
    (a,), index = operands(instr, 1), result_shape(instr, 1, least_rank=1)
    if a.array.rank != 2 or not a.array.size:
        raise UnsupportedError(f"the operand must be a matrix with elements, not {a.shape}")
    flat, width = b.reshape(a, [a.array.size]), a.array.dims[1]
    is_kept = not_equal(flat, 0)
    counts = _running_sums(b, b.convert(is_kept, S64))
    slots = select(is_kept, counts, 0) - 1  # a scatter drops those at -1
    places = b.iota(counts.array, 0)
    rows, columns = b.convert(places / width, index.type), b.convert(places % width, index.type)
    values, rows, columns = (_summed(b, index.with_type(x.array.type), [slots], x) for x in (flat, rows, columns))
    if "_coo_" in instr.op.custom_call_target:
        return results(instr, b, [values, rows, columns])
    starts = b.pad(b.slice(counts, 0, width - 1, a.array.size, width), b.constant(S64, 0), [PadDim(1, 0)])
    return results(instr, b, [values, columns, b.convert(starts, index.type)])


@library_call("cusolver_csrlsvqr", "cusolver_csrlsvqr_ffi")
def solve(instr: Call, b: Builder) -> Instruction:
    """By the LU factors of the dense matrix. The older call has the row starts before the columns."""
    values, *indices, y = operands(instr, 4)
    entries = _entries(b, values, *indices[:: 1 if instr.op.custom_call_target.endswith("_ffi") else -1], is_csr=True)
    a = _dense(b, entries, y.array.with_dims([y.array.size] * 2))
    factors, pivots, _ = lapack.lu(b, a)
    x = picked(b, b.reshape(y, (y.array.size, 1)), 0, permutation(b, pivots - 1, sizes(a)[0]))
    for lower in (True, False):
        x = b.emit(ops.TriangularSolve(left_side=True, lower=lower, unit_diagonal=lower), factors, x)
    return results(instr, b, [b.reshape(x, y.array.dims)])


def _entries(b: Builder, *matrix: Instruction, is_csr: bool) -> _Entries:
    """The row of a CSR entry is the number of rows that end at or before it. Padding lies past the last row."""
    values, first, second = matrix
    if any(x.array.rank != 1 for x in matrix) or not all(x.array.type.is_integer for x in (first, second)):
        raise UnsupportedError("a sparse matrix must be a vector of values and two of integers")
    if not is_csr:
        return _Entries(values, first, second)
    ends = b.slice(second, 0, 1, second.array.size)
    ending = _summed(b, values.array.with_type(S32), [ends], b.full(ends.array.with_type(S32), 1))
    rows = b.convert(_running_sums(b, ending), first.array.type)
    return _Entries(select(rows < ends.array.size, values, 0), rows, first)


def _dense(b: Builder, entries: _Entries, shape: ArrayShape) -> Instruction:
    return _summed(b, shape, [entries.rows, entries.columns], entries.values)


def _summed(b: Builder, shape: ArrayShape, indices: list[Instruction], terms: Instruction) -> Instruction:
    """Zeros, with each term added at its place in the leading dimensions."""
    indexed = tuple(range(len(indices)))
    scatter = ops.Scatter(
        update_window_dims=tuple(range(1, terms.array.rank)),
        inserted_window_dims=indexed,
        scatter_dims_to_operand_dims=indexed,
        index_vector_dim=1,
        to_apply=scalar_computation(ops.Add(), shape.type),
    )
    return b.emit(scatter, b.zeros(shape), stack(b, indices, 1), terms)


def _running_sums(b: Builder, x: Instruction) -> Instruction:
    if not (size := x.array.size):
        return x
    scan = ops.ReduceWindow(
        window=(WindowDim(size, low=size - 1),), to_apply=scalar_computation(ops.Add(), x.array.type)
    )
    return b.emit(scan, x, b.constant(x.array.type, 0))
