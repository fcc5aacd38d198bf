"""What the tools add to the interpreter when they drive it themselves: library calls, and a time limit."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection

from hlo_tools.errors import HloError
from hlo_tools.interpreter.evaluator import Evaluator
from hlo_tools.interpreter.rules import Prepare, PreparedRule, Run, Value, flatten, unflatten
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.library.expander import expanded, expansion_of


def with_library_calls(steps: Prepare, identities: Collection[str]) -> Prepare:
    """Each library call is one step, which runs its expansion. So a finding names the call, and nothing inside it."""

    def prepare(instr: Instruction) -> PreparedRule:
        if not expansion_of(instr, identities):
            return steps(instr)
        program = Evaluator(expanded(instr, identities))

        def step(run: Run, *operands: Value) -> Value:
            return unflatten(instr.shape, iter(program.run(flatten(operands))))

        return step

    return prepare


def deadline(seconds: float, hint: str | None = None) -> Callable[..., None]:
    """A watcher that raises HloError after `seconds`. An edit or a change of precision may make a loop endless."""
    end = time.monotonic() + seconds

    def watch(*_: object) -> None:
        if time.monotonic() > end:
            raise HloError(f"the interpreter did not finish in {seconds:.4g} s", hint=hint)

    return watch
