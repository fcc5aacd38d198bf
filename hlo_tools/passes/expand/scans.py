"""`scan` as a loop."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.rewriting import rule_pass
from hlo_tools.passes.shorthands import counted_loop, parts_of, put, take

RULES = rule_pass("scan_expander", "Rewrite each `scan` as a `while` that calls its body.", forced=True, required=True)


@RULES.rule(ops.Scan, static_only=True)
def expand_scan(instr: Instruction[ops.Scan], b: Builder) -> Instruction | None:
    """Each trip reads one slice of each input, and writes one slice of each output in place."""
    op, (along,) = instr.op, instr.op.dimensions
    split, results = len(instr.operands) - op.num_carries, instr.shape.arrays()
    count, length = len(results) - op.num_carries, instr.operands[0].array.dims[along]

    def step(
        b: Builder, trip: Instruction, changing: list[Instruction], inputs: list[Instruction]
    ) -> list[Instruction]:
        index = length - 1 - trip if op.is_reverse else trip
        slices = [take(b, x, along, index) for x in inputs]
        parts = parts_of(b, b.emit(ops.Call(op.to_apply), *slices, *changing[count:]))
        return [put(b, changing[i], along, index, parts[i]) for i in range(count)] + parts[count:]

    changing = [*map(b.zeros, results[:count]), *instr.operands[split:]]
    return b.one_or_tuple(counted_loop(b, "scan", length, changing, instr.operands[:split], step))
