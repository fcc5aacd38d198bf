"""The mark by which `convolution-layout-assignment` gives a convolution to the CPU's direct kernel."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.entries import frontend_text, frontend_values
from hlo_tools.ir.graph import Instruction

_DIRECT = "direct_convolution"  # a frontend attribute


def can_be_direct(instr: Instruction) -> bool:
    if not isinstance(instr.op, ops.Convolution) or len(instr.operands) != 2:
        return False
    arrays = [x.array for x in (instr, *instr.operands)]
    return all(x.type.is_float and x.size for x in arrays)


def is_direct(instr: Instruction) -> bool:
    """Whether it is computed with its vectors along the pixels, however few features it has."""
    attributes = instr.frontend_attributes
    return bool(attributes) and _DIRECT in frontend_values(attributes) and can_be_direct(instr)


def mark_direct(instr: Instruction) -> None:
    instr.frontend_attributes = frontend_text(frontend_values(instr.frontend_attributes) | {_DIRECT: "true"})
