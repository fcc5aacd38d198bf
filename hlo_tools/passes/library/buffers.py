"""Calls that only tell a compiler about memory, or keep a value alive.

Under JAX a sink is jaxlib's handler, so what it takes is still computed.
"""

from __future__ import annotations

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.library.forms import Call, operands
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import blank


@library_call("AllocateBuffer")
def allocate(instr: Call, b: Builder) -> Instruction:
    """`lax.empty`. What the memory holds is unspecified, and here it is zeros."""
    operands(instr, 0)
    return blank(b, instr.shape)


@library_call("dce_sink")
def sink(instr: Call, b: Builder) -> Instruction:
    """It uses its operand, so that XLA does not remove what computes it."""
    if instr.shape.arrays():
        raise UnsupportedError(f"it has no result, but is written with {instr.shape}")
    return blank(b, instr.shape)
