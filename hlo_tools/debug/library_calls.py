"""Library calls, for the tools that drive the interpreter themselves and report on the module as it was read."""

from __future__ import annotations

from collections.abc import Collection

from hlo_tools.interpreter.evaluator import Program
from hlo_tools.interpreter.rules import Prepare, Run, Step, Value, flatten, unflatten
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.library.expander import expanded, expansion_of


def with_library_calls(steps: Prepare, identities: Collection[str]) -> Prepare:
    """Each library call is one step, which runs its expansion. So a finding names the call, and nothing inside it."""

    def prepare(instr: Instruction) -> Step:
        if not expansion_of(instr, identities):
            return steps(instr)
        program = Program(expanded(instr, identities))

        def step(run: Run, *operands: Value) -> Value:
            return unflatten(instr.shape, iter(program.run(flatten(operands))))

        return step

    return prepare
