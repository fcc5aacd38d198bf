"""An instruction of implicit mixed precision, as one step: a watcher sees the module's own instructions alone."""

from __future__ import annotations

import numpy as np

from hlo_tools.interpreter.rules import Run, Step, Value, step_for
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.mixed_precision import explicit_computation
from hlo_tools.ir.ops import Parameter


def prepare_mixed(instr: Instruction) -> Step:
    explicit = explicit_computation(instr)
    steps = [(x, step_for(x)) for x in explicit.post_order() if not isinstance(x.op, Parameter)]

    def run_steps(run: Run, *operands: Value) -> Value:
        values = dict(zip(explicit.parameters, operands, strict=True))
        for part, step in steps:
            values[part] = _as_arrays(step(run, *(values[x] for x in part.operands)))
        return values[explicit.root]

    return run_steps


def _as_arrays(value: Value) -> Value:
    """A rule may give NumPy's scalars, but takes only arrays."""
    if isinstance(value, tuple):
        return tuple(map(_as_arrays, value))
    return None if value is None else np.asarray(value)
