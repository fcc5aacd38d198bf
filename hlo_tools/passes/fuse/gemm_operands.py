"""Which computed operands of a GEMM are better stored, on a machine that copies tiles without touching them."""

from __future__ import annotations

import math

from hlo_tools.analysis.contractions import VIEWS
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Trait

# Tensor cores are about half as fast on an operand that has to pass through registers. That costs more than a kernel
# that stores it, if there are at least so many products in all, and for each of its elements.
_MANY_PRODUCTS, _MANY_USES = 2**31, 1024
_SEARCHED = 32  # instructions


def value_to_store(gemm: Instruction, operand: Instruction) -> Instruction | None:
    """The operand, or what it is a view of; or None if the GEMM may as well compute it."""
    x = operand
    while isinstance(x.op, VIEWS):
        x = x.operands[0]
    if not x.op.traits & Trait.ELEMENTWISE or x.array.size != operand.array.size:
        return None
    products = gemm.array.size * math.prod(reduction_sizes(gemm))
    is_large = operand.array.type.itemsize <= 2 and products >= max(_MANY_PRODUCTS, _MANY_USES * x.array.size)
    return x if is_large or _ends_a_row_kernel(x) else None


def _ends_a_row_kernel(x: Instruction) -> bool:
    """Whether it follows from a reduction of its rows, as in a softmax. That needs a kernel, which can store it too."""
    seen, work = {x}, [x]
    while work and len(seen) < _SEARCHED:
        instr = work.pop(0)
        if isinstance(instr.op, ops.Reduce):
            rows = instr.operands[0].array
            if (
                rows.size == x.array.size
                and instr.op.dimensions == (rows.rank - 1,)
                and rows.dims[-1:] == x.array.dims[-1:]
            ):
                return True
        elif instr.op.traits & Trait.ELEMENTWISE or isinstance(instr.op, ops.Broadcast | ops.Reshape):
            fresh = [y for y in instr.operands if y not in seen]
            seen.update(fresh)
            work += fresh
    return False
