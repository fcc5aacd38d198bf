"""Which choices can change how results round. A run can miss that, if few results show it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

from hlo_tools.analysis.polynomials import CONTRACTED
from hlo_tools.analysis.reducers import commutative_op, is_idempotent
from hlo_tools.backend.schedules import Schedule
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction

_SUMS = (ops.Dot, ops.Convolution, ops.Fft, ops.CustomCall, ops.SelectAndScatter)


def schedule_reorders(fusion: Instruction[ops.Fusion], schedule: Schedule, default: Schedule) -> bool:
    return schedule.summation_order() != default.summation_order() and any(map(_rounds_by_order, fusion.op.calls))


def roundings(fusion: Instruction[ops.Fusion], schedule: Schedule) -> Iterator[Hashable]:
    """Its sums with their orders, and its FMAs. They stay the same where a pass only moves them to other fusions."""
    for instr in fusion.op.calls:
        if instr.backend_config == CONTRACTED:
            yield instr.op.opcode, instr.array.size
        elif _rounds_by_order(instr):
            yield instr.op.opcode, _terms(instr), schedule.summation_order()


def _terms(instr: Instruction) -> int | None:
    """Of each sum, where a pass can change that."""
    match instr.op:
        case ops.Reduce(dimensions=dimensions) | ops.Dot(lhs_contracting_dims=dimensions):
            return math.prod(instr.operands[0].array.dims[d] for d in dimensions)
    return None


def _rounds_by_order(instr: Instruction) -> bool:
    if not any(leaf.type.is_inexact for x in (instr, *instr.operands) for leaf in x.shape.arrays()):
        return False
    if isinstance(instr.op, ops.Reduce | ops.ReduceWindow | ops.Scatter):
        return not is_idempotent(commutative_op(instr.op.to_apply))
    return isinstance(instr.op, _SUMS)
