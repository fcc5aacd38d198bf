"""Storing a list of short vectors one component after another, where a reduction reads it again and again.

Distances between all pairs of points are the usual case. The lanes hold different points, so each read of a component
would otherwise take several loads and shuffles.
"""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.rewriting import rule_pass

_COMPONENTS = range(2, 5)
_LONG = 64  # points, and reads of each
_MANY_READS = 2**19  # fewer do not repay one more kernel
_SEARCHED = 64  # instructions

RULES = rule_pass(
    "broadcast-operand-transposer", "Store the transpose of a narrow matrix that reductions read many times."
)


@RULES.rule(ops.Broadcast)
def store_transposed(instr: Instruction[ops.Broadcast], b: Builder) -> Instruction | None:
    """broadcast(x) -> broadcast(transpose(opt-barrier(transpose(x))))"""
    (x,), shape = instr.operands, instr.array
    if shape.size < _MANY_READS or instr.op.dimensions != (shape.rank - 2, shape.rank - 1):
        return None
    points, components = x.array.dims
    if components not in _COMPONENTS or min(points, shape.size // x.array.size) < _LONG:
        return None
    if isinstance(x.op, ops.Transpose) or not has_static_shapes(instr) or not _is_only_reduced(instr):
        return None
    stored = b.emit(ops.OptBarrier(), b.transpose(x, (1, 0)))  # or fusion would cancel the transposes
    return b.emit(instr.op, b.transpose(stored, (1, 0)), shape=shape)


def _is_only_reduced(broadcast: Instruction) -> bool:
    """Whether all that is computed from it is reduced over just one of the last two dimensions."""
    rank, seen, work = broadcast.array.rank, {broadcast}, [broadcast]
    while work and len(seen) < _SEARCHED:
        instr = work.pop()
        if isinstance(instr.op, ops.Reduce):
            if (rank - 2 in instr.op.dimensions) == (rank - 1 in instr.op.dimensions):
                return False
        elif instr.users and (instr is broadcast or instr.op.traits & Trait.ELEMENTWISE):
            work += [user for user in instr.users if user not in seen]
            seen.update(instr.users)
        else:
            return False
    return not work
