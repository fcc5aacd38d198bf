"""Which computed operands of a GEMM are better stored, on a machine that copies tiles without touching them."""

from __future__ import annotations

import math

from hlo_tools.analysis.contractions import VIEWS
from hlo_tools.analysis.fusions import is_hero, takes_epilogue
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.passes.fuse.gemm_padding import is_row_padding

# Tensor cores are about half as fast on an operand that has to pass through registers. That costs more than a kernel
# that stores it, if there are at least so many products in all, and for each of its elements.
_MANY_PRODUCTS, _MANY_USES = 2**31, 1024
_SEARCHED = 32  # instructions


def value_to_store(gemm: Instruction, operand: Instruction) -> Instruction | None:
    """The operand, or what it is a view of; or None if the GEMM may as well compute it."""
    if is_row_padding(gemm, operand):
        return operand
    x = operand
    while isinstance(x.op, VIEWS):
        x = x.operands[0]
    if not x.op.traits & Trait.ELEMENTWISE or x.array.size != operand.array.size:
        return None
    products = gemm.array.size * math.prod(reduction_sizes(gemm))
    is_large = operand.array.type.itemsize <= 2 and products >= max(_MANY_PRODUCTS, _MANY_USES * x.array.size)
    return x if is_large or _ends_another_kernel(x) else None


def _ends_another_kernel(x: Instruction) -> bool:
    """Whether it follows from an earlier GEMM, or from a reduction of its rows. That kernel can then store it."""
    seen, work = {x}, [x]
    while work and len(seen) < _SEARCHED:
        instr = work.pop(0)
        if _reduces_rows_of(instr, x) or (
            takes_epilogue(instr) and is_hero(instr) and instr.array.size == x.array.size
        ):
            return True
        if instr.op.traits & Trait.ELEMENTWISE or isinstance(instr.op, ops.Broadcast | ops.Reshape):
            fresh = [y for y in instr.operands if y not in seen]
            seen.update(fresh)
            work += fresh
    return False


def _reduces_rows_of(instr: Instruction, x: Instruction) -> bool:
    if not isinstance(instr.op, ops.Reduce):
        return False
    rows = instr.operands[0].array
    return (rows.size, rows.dims[-1:], instr.op.dimensions) == (x.array.size, x.array.dims[-1:], (rows.rank - 1,))
