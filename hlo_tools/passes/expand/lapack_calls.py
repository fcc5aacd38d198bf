"""Preparing the factorisations and solves that have no generated code, so that a kernel can hand them to LAPACK."""

from __future__ import annotations

from hlo_tools.analysis.lapack_calls import COLUMN_MAJOR, calls_library, library_call
from hlo_tools.analysis.small_linalg import GENERATED, is_generated
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.passes.expand.small_linear_algebra import as_lapack_call, candidates
from hlo_tools.passes.patterns import uniform_value
from hlo_tools.passes.registry import module_pass
from hlo_tools.passes.shorthands import parts_of


@module_pass("lapack-call-marker")
def mark_lapack_calls(module: Module) -> None:
    """Mark each other `lapack_*_ffi` call, `cholesky` and `triangular-solve` as a call of LAPACK from native code.

    The call keeps its sizes, and its arrays hold column-major matrices. The transposes around it may cancel.
    """
    for computation, instr in candidates(module):
        call = instr if isinstance(instr.op, ops.CustomCall) else as_lapack_call(computation, instr)
        if not is_generated(call) and COLUMN_MAJOR not in call.backend_config:
            _mark(computation, call)


def _mark(computation: Computation, instr: Instruction[ops.CustomCall]) -> None:
    _drop_unit_alpha(computation, instr)
    if (call := library_call(instr)) is None:
        return
    b, shape = Builder(computation, instr), instr.shape
    operands = [_column_major(b, x, call.batch_rank) for x in instr.operands]
    old_value = b.emit(ops.Copy(), instr, shape=shape)  # it holds the users while the call changes in place
    computation.replace_uses(instr, old_value)
    settings = (GENERATED, COLUMN_MAJOR, instr.backend_config.strip("{} "))
    instr.backend_config = "{" + ", ".join(filter(None, settings)) + "}"
    op = instr.op.replace(operand_layout_constraints=None, output_to_operand_aliasing=())
    computation.update(instr, op=op, operands=operands, shape=shape.without_layout())
    results = [_row_major(b, x, call.batch_rank) for x in parts_of(b, instr)]
    computation.replace(old_value, b.tuple_of(results) if isinstance(shape, TupleShape) else results[0])


def unmark_lapack_calls(module: Module) -> None:
    """Give each marked call the form that jaxlib's handlers take: column-major by its layouts, and with no mark."""
    from hlo_tools.passes.library.linalg.lapack import column_major
    from hlo_tools.runtime.host.lapack import batch_rank

    for computation, instr in candidates(module):
        if not is_generated(instr):
            continue
        rank, is_stored = batch_rank(instr.op.custom_call_target, instr.operands[0].array.rank), calls_library(instr)
        b, shapes = Builder(computation, instr), [column_major(x, rank) for x in instr.shape.arrays()]
        operands = [_row_major(b, x, rank) if is_stored else x for x in instr.operands]
        op = instr.op.replace(operand_layout_constraints=tuple(column_major(x.array, rank) for x in operands))
        is_tuple = isinstance(instr.shape, TupleShape)
        call = b.emit(op, *operands, shape=TupleShape(shapes) if is_tuple else shapes[0])
        settings = (x.strip() for x in instr.backend_config.strip("{} ").split(","))
        call.backend_config = "{" + ", ".join(x for x in settings if x not in (GENERATED, COLUMN_MAJOR)) + "}"
        results = [_column_major(b, x, rank) if is_stored else x for x in parts_of(b, call)]
        computation.replace(instr, b.tuple_of(results) if is_tuple else results[0])


def _drop_unit_alpha(computation: Computation, instr: Instruction[ops.CustomCall]) -> None:
    """Older versions of JAX pass BLAS's alpha to a triangular solve."""
    has_alpha = instr.op.custom_call_target.endswith("trsm_ffi") and len(instr.operands) == 3
    if has_alpha and uniform_value(instr.operands[2]) == 1:
        op = instr.op.replace(operand_layout_constraints=None, output_to_operand_aliasing=())
        computation.update(instr, op=op, operands=instr.operands[:2])


def _transposed(b: Builder, x: Instruction, batch_rank: int) -> Instruction:
    return b.transpose(x, [*range(batch_rank), *reversed(range(batch_rank, x.array.rank))])


def _column_major(b: Builder, x: Instruction, batch_rank: int) -> Instruction:
    return b.reshape(_transposed(b, x, batch_rank), x.array.dims)


def _row_major(b: Builder, x: Instruction, batch_rank: int) -> Instruction:
    dims = x.array.dims
    return _transposed(b, b.reshape(x, [*dims[:batch_rank], *reversed(dims[batch_rank:])]), batch_rank)
