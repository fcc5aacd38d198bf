"""The steps of Horner's rule, whose multiply and add a kernel contracts to one FMA.

Other products are left to round: code such as `a * b - c * d` often counts on its two sides being rounded alike.
"""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import F32, F64

CONTRACTED = '{"contracted": true}'  # the backend_config of such a multiply in a fusion


def is_horner_product(instr: Instruction) -> bool:
    """Whether it is `p * x` in `p * x + constant`, and the step before or after that multiplies by the same `x`."""
    if (total := _sum_with_constant(instr)) is None or instr.array.type not in (F32, F64):
        return False
    earlier = (y for x in instr.operands for y in x.operands if _sum_with_constant(y) is x)
    later = (x for x in total.users if _sum_with_constant(x))
    return any(not set(step.operands).isdisjoint(instr.operands) for step in (*earlier, *later))


def _sum_with_constant(product: Instruction) -> Instruction | None:
    """The only user of a multiply, if that adds a constant to it."""
    if not isinstance(product.op, ops.Multiply) or len(product.users) != 1:
        return None
    (total,) = product.users
    return total if isinstance(total.op, ops.Add) and any(map(_is_splat, total.operands)) else None


def _is_splat(x: Instruction) -> bool:
    source = x.operands[0] if isinstance(x.op, ops.Broadcast) else x
    return isinstance(source.op, ops.Constant) and source.array.size == 1
