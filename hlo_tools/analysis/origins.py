"""Where in the user's program an instruction comes from, for reports that ask about very many."""

from __future__ import annotations

from hlo_tools.analysis.cost import Cost, Costs
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sources import SourceLine, call_stack, metadata_of, source_line


class Origins:
    def __init__(self, module: Module, costs: Costs | None = None) -> None:
        self._module, self._costs = module, costs or Costs()
        self._lines: dict[str, SourceLine | None] = {"": None}  # by metadata
        self._parts: dict[Instruction, list[Instruction]] = {}

    def of(self, instr: Instruction) -> SourceLine | None:
        """The user's own line, as every report shows it."""
        return self._own(self.witness(instr))

    def stack(self, instr: Instruction) -> list[SourceLine]:
        """The call stack which that line is a frame of, innermost first."""
        return call_stack(self._module, self.witness(instr))

    def witness(self, instr: Instruction) -> Instruction:
        """The instruction whose metadata speaks for this one: for a fusion, its part with the most arithmetic."""
        if not isinstance(instr.op, ops.Fusion):
            return instr
        return next(filter(self._own, self._heaviest_first(instr)), instr)

    def text(self, instr: Instruction) -> str | None:
        line = self.of(instr)
        return str(line) if line else None

    def label(self, parameter: Instruction) -> str | None:
        """A parameter has no line. JAX notes which part of the arguments it is, such as `params['dense']`."""
        return self.text(parameter) or metadata_of(parameter).get("op_name")

    def kind(self, instr: Instruction) -> str:
        """The opcode, and what it stands for where that alone says little: `fusion:dot`, `custom-call:TopK`."""
        op = instr.op
        if isinstance(op, ops.Fusion) and (parts := self._heaviest_first(instr)):
            return f"fusion:{parts[0].op.opcode}"
        return f"custom-call:{op.custom_call_target}" if isinstance(op, ops.CustomCall) else op.opcode

    def _own(self, instr: Instruction) -> SourceLine | None:
        if instr.metadata not in self._lines:
            self._lines[instr.metadata] = source_line(self._module, instr)
        return self._lines[instr.metadata]

    def _heaviest_first(self, fusion: Instruction[ops.Fusion]) -> list[Instruction]:
        """Among equals, the last comes first."""
        if fusion not in self._parts:
            parts = [x for x in fusion.op.calls if not isinstance(x.op, ops.Parameter | ops.Tuple)]
            self._parts[fusion] = sorted(parts, key=lambda x: work(self._costs.of(x)))[::-1]
        return self._parts[fusion]


def work(cost: Cost) -> int:
    return cost.flops + 10 * cost.transcendentals  # roughly the length of a polynomial
