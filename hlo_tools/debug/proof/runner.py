"""A module on the interpreter, within the limits of a proof."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from hlo_tools.debug.execution.interpreting import with_library_calls
from hlo_tools.debug.proof import freedoms
from hlo_tools.debug.proof.evaluation import work
from hlo_tools.debug.proof.time_limit import TimeLimit
from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter.evaluator import Evaluator
from hlo_tools.interpreter.rules import PreparedRule, Run, flatten, step_for
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import UNBOUNDED
from hlo_tools.ir.types import Array

_WORK_A_SECOND = 5_000_000  # what a slow step of the interpreter gets through
_MAX_BYTES = 1 << 28  # of one value, or of all the arguments
_FIRST_STEPS = 30_000

_Hook = Callable[[Instruction, PreparedRule, Run, tuple[Any, ...]], Any]


class EndlessRunError(Exception):
    """A run took far more steps than any before it, so its arguments may make a loop endless."""


class Runner:
    """Making one raises HloError if the module cannot run."""

    def __init__(self, module: Module, limit: TimeLimit) -> None:
        _check_runnable(module, limit)
        self._limit = limit
        self._hook: _Hook | None = None
        self._steps, self._max_steps, self._has_finished = 0, _FIRST_STEPS, False
        self._evaluator = Evaluator(module.entry, self._prepare)

    def results(self, arguments: list[Array], hook: _Hook | None = None) -> list[Array]:
        """`hook` takes each step in the interpreter's place."""
        self._hook, self._steps = hook, 0
        results = self._evaluator.run(arguments)
        self._max_steps, self._has_finished = max(self._max_steps, 4 * self._steps), True
        return results

    def fingerprints(self, arguments: list[Array]) -> set[tuple[Instruction, int]]:
        found = set()

        def note(instr: Instruction, step: PreparedRule, run: Run, operands: tuple[Any, ...]) -> Any:
            value = step(run, *operands)
            if freedoms.has_freedom(instr):
                found.add((instr, freedoms.fingerprint(value)))
            return value

        self.results(arguments, note)
        return found

    def moved_results(self, arguments: list[Array], suspects: Container[Instruction], seed: int) -> list[Array]:
        random = np.random.default_rng(seed)

        def move(instr: Instruction, step: PreparedRule, run: Run, operands: tuple[Any, ...]) -> Any:
            return freedoms.moved(instr, step, run, operands, random) if instr in suspects else step(run, *operands)

        return self.results(arguments, move)

    def keeps_to(self, is_tame: Callable[[Array], bool], arguments: list[Array]) -> bool:
        """Whether all that it computes is so. A constant, such as the -inf that a maximum starts from, need not be."""
        verdicts: set[bool] = set()

        def judge(instr: Instruction, step: PreparedRule, run: Run, operands: tuple[Any, ...]) -> Any:
            value = step(run, *operands)
            if not instr.op.traits & (Trait.NO_WORK | Trait.MOVES_DATA):
                verdicts.update(is_tame(np.asarray(x)) for x in flatten(value))
            return value

        self.results(arguments, judge)
        return all(verdicts)

    def _prepare(self, instr: Instruction) -> PreparedRule:
        step = with_library_calls(step_for, ())(instr)

        def hooked(run: Run, *operands: Any) -> Any:
            self._limit.check()
            self._steps += 1
            if self._steps > self._max_steps:
                self._max_steps *= 1 if self._has_finished else 2
                raise EndlessRunError
            return self._hook(instr, step, run, operands) if self._hook else step(run, *operands)

        return hooked


def _check_runnable(module: Module, limit: TimeLimit) -> None:
    """A step cannot be interrupted, so none may be so large as to overrun the limit."""
    if sum(x.shape.nbytes for x in module.entry.parameters) > _MAX_BYTES:
        raise UnsupportedError("the arguments are too large")
    for instr in module.instructions():
        if any(UNBOUNDED in array.dims for array in instr.shape.arrays()):
            raise UnsupportedError(f"%{instr.name} has an unbounded size")
        is_large = any(array.nbytes > _MAX_BYTES for array in instr.shape.arrays())
        if is_large or work(instr) > _WORK_A_SECOND * max(limit.left, 0.1):
            raise UnsupportedError(f"%{instr.name} is too large for the time")
        is_shared = instr.op.traits & Trait.COLLECTIVE or isinstance(instr.op, ops.ReplicaId | ops.PartitionId)
        if is_shared and module.replica_count * module.num_partitions > 1:
            raise UnsupportedError(f"%{instr.name} needs several devices")
