"""What is known of the values in a softmax, which lets a kernel leave out the handling of other values."""

from __future__ import annotations

from hlo_tools.analysis.affine import fresh_point
from hlo_tools.analysis.index_maps import operand_reads
from hlo_tools.analysis.reducers import commutative_op
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction

_VIEWS = (ops.Broadcast, ops.Reshape, ops.Transpose)


def is_never_positive(instr: Instruction) -> bool:
    """It may be NaN."""
    match instr:
        case Instruction(ops.Negate(), [Instruction(ops.Abs())]):
            return True
        case Instruction(ops.Negate(), [Instruction(ops.Multiply(), [x, y])]):
            return x is y
        case Instruction(ops.Subtract(), [x, peak]):
            return _is_maximum_over(peak, x)
    return False


def _is_maximum_over(peak: Instruction, x: Instruction) -> bool:
    """Whether each element of `x` is among the terms of the maximum that `peak` has in its place."""
    point = at = fresh_point(x.array.dims)[0]
    while isinstance(peak.op, _VIEWS):
        peak, at, _ = operand_reads(peak, at)[0]
    if not isinstance(peak.op, ops.Reduce) or peak.operands[0] is not x:
        return False
    kept = tuple(index for d, index in enumerate(point) if d not in peak.op.dimensions)
    return at == kept and isinstance(commutative_op(peak.op.to_apply), ops.Maximum)


def is_bounded_exponential(instr: Instruction) -> bool:
    """Whether it is `exp(x - max(x))`, `exp(-x * x)` or the like, whose elements are NaN or from +0 to 1."""
    return isinstance(instr.op, ops.Exponential) and instr.array.type.is_float and is_never_positive(instr.operands[0])
