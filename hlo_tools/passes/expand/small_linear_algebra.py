"""Choosing the factorisations and solves that a CPU computes in generated code, and not by calling LAPACK."""

from __future__ import annotations

import math
import re

from hlo_tools.analysis.small_linalg import (
    GENERATED,
    LinalgCall,
    is_generated,
    is_lapack_call,
    is_worth_generating,
    linalg_call,
)
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import module_pass
from hlo_tools.passes.shorthands import at_least_f32


@module_pass("small-linear-algebra-marker")
def mark_small_linear_algebra(module: Module) -> None:
    """Mark the `lapack_*_ffi` calls on small matrices, so that they become kernels. They keep their meaning.

    A small `cholesky` or `triangular-solve` becomes such a call. A decomposition whose vectors are used is not marked.
    One whose vectors are unused stops asking for them, at any size.
    """
    for computation, instr in candidates(module):
        if isinstance(instr.op, ops.CustomCall):
            _mark(computation, instr)
        elif _is_small(instr):
            _mark(computation, as_lapack_call(computation, instr))


def candidates(module: Module) -> list[tuple[Computation, Instruction]]:
    """The LAPACK calls, factorisations and solves that may be replaced, each with its computation."""
    found = [x for x in module.instructions() if _is_candidate(x) and has_static_shapes(x)]
    wrapped = {x.op.calls for x in module.instructions() if isinstance(x.op, ops.AsyncStart)} if found else set()
    free = [x for x in found if x.parent not in wrapped and not x.has_side_effect and not x.has_control_edges]
    return [(x.parent, x) for x in free if x.parent and (isinstance(x.op, ops.CustomCall) or x.array.size)]


def _is_candidate(instr: Instruction) -> bool:
    return is_lapack_call(instr) or isinstance(instr.op, ops.Cholesky | ops.TriangularSolve)


def _mark(computation: Computation, instr: Instruction[ops.CustomCall]) -> None:
    call = None if is_generated(instr) else linalg_call(instr)
    if call is None or _uses_any(computation, instr, call):
        return
    op, config = instr.op, re.sub(r"\bmode\s*=\s*\w+(\s*:\s*\w+)?", f"mode = {ord('N')} : ui8", instr.backend_config)
    if is_worth_generating(call):
        op = op.replace(operand_layout_constraints=None, output_to_operand_aliasing=())
        config = "{" + ", ".join(filter(None, (GENERATED, config.strip("{} ")))) + "}"
    if config != instr.backend_config:
        instr.backend_config = config
        computation.update(instr, op=op)


def _uses_any(computation: Computation, instr: Instruction, call: LinalgCall) -> bool:
    """Whether a result is used that the kernel does not compute."""

    def is_harmless(user: Instruction) -> bool:
        is_dead = not user.users and user is not computation.root
        return isinstance(user.op, ops.GetTupleElement) and (is_dead or user.op.index not in call.omitted_results)

    return bool(call.omitted_results) and (instr is computation.root or not all(map(is_harmless, instr.users)))


def _is_small(instr: Instruction) -> bool:
    *batch, rows, columns = instr.array.dims
    if isinstance(instr.op, ops.Cholesky):
        routine, settings = "potrf", {}
    else:
        routine, settings = "trsm", {"side": "L" if instr.op.left_side else "R"}
    call = LinalgCall(routine, instr.array.type, settings, len(batch), math.prod(batch), rows, columns)
    return is_worth_generating(call)


def as_lapack_call(computation: Computation, instr: Instruction) -> Instruction[ops.CustomCall]:
    """Replace a `cholesky` or a `triangular-solve`, and give the call that does its work."""
    from hlo_tools.passes.library.linalg import lapack

    b, op = Builder(computation, instr), instr.op
    operands = [at_least_f32(b, x) for x in instr.operands]
    if isinstance(op, ops.Cholesky):
        factor, info = lapack.cholesky(b, operands[0], op.lower)
        call, result = factor.operands[0], _cleaned(b, factor, info, op.lower)
    else:
        call = result = lapack.triangular_solve(b, operands, op)
    computation.replace(instr, b.convert(result, instr.array.type))
    return call


def _cleaned(b: Builder, factor: Instruction, info: Instruction, lower: bool) -> Instruction:
    """The other triangle is zero. The factor of a matrix that is not positive definite is NaN."""
    from hlo_tools.passes.library.linalg.matrices import where_row

    succeeded = b.broadcast(b.adopt(equal(info, 0)), factor.array.dims, range(info.array.rank))
    inside = where_row(b, factor, Direction.GE if lower else Direction.LE)
    return b.adopt(select(inside, select(succeeded, factor, math.nan), 0))
