"""Rewriting `shuffle` in terms of ops that are index arithmetic."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.rewriting import rule_pass

RULES = rule_pass("shuffle-expander", "Rewrite each `shuffle` as slices and `concatenate`.", forced=True)


@RULES.rule(ops.Shuffle, static_only=True)
def expand_rotation(instr: Instruction[ops.Shuffle], b: Builder) -> Instruction | None:
    """shuffle(x) -> concatenate(x[shift:], x[:shift]), along each dimension"""
    x = instr.operands[0]
    for d, shift in zip(instr.op.dimensions, instr.op.shifts, strict=True):
        size = x.array.dims[d]
        if size and (cut := shift % size):
            x = b.concatenate([b.slice(x, d, cut, size), b.slice(x, d, 0, cut)], d)
    return x
