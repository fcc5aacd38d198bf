"""Running two modules on the interpreter, in search of arguments on which they differ."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hlo_tools.debug.differential.compare import Bounds, mismatching
from hlo_tools.debug.execution.interpreting import with_library_calls
from hlo_tools.debug.proof import freedoms
from hlo_tools.debug.proof.evaluation import mismatches, work
from hlo_tools.debug.proof.questions import Hint
from hlo_tools.debug.proof.time_limit import OutOfTimeError, TimeLimit
from hlo_tools.debug.proof.trial_arguments import TrialArguments
from hlo_tools.debug.proof.verdicts import Counterexample
from hlo_tools.errors import HloError, InternalError, UnsupportedError
from hlo_tools.interpreter.evaluator import Evaluator
from hlo_tools.interpreter.numbers import element_type, widest
from hlo_tools.interpreter.rules import PreparedRule, Run, flatten, step_for
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import UNBOUNDED
from hlo_tools.ir.types import Array
from hlo_tools.passes.rewriting import Licence

_WORK_A_SECOND = 5_000_000  # what a slow step of the interpreter gets through
_MAX_BYTES = 1 << 28  # of one value, or of all the arguments
_MOVED_RUNS = 4
_MAX_DRAWS = 400
_RUN_SECONDS = 0.3  # a first run gets no less; arguments may make a loop endless


class Search:
    """With `bounds`, only a difference past them counts."""

    def __init__(
        self, a: Module, b: Module, assume: frozenset[Licence], limit: TimeLimit, bounds: Bounds | None = None
    ) -> None:
        self._bounds = bounds or (_rounding_bounds(a, b) if Licence.REROUND in assume else None)
        self.obstacle = ""  # why the modules cannot be run
        self.runs = 0
        self.saw_reordering = False
        self._assume, self._limit = assume, limit
        self._run_seconds = _RUN_SECONDS
        try:
            self._runners = _Runner(a, limit), _Runner(b, limit)
        except InternalError:
            raise
        except HloError as error:
            self.obstacle = error.message
            return
        self._arguments = TrialArguments([a, b])
        self._draws = itertools.islice(self._arguments, _MAX_DRAWS)

    def run(self, models: Iterable[list[Hint]], seconds: float, draws: int = _MAX_DRAWS) -> Counterexample | None:
        """Try each of the solver's models, and then draw for about that long."""
        if self.obstacle:
            return None
        for hints in models:
            for arguments in self._arguments.following(hints):
                if found := self._try(arguments):
                    return found
        share, stream = self._limit.at_most(seconds), itertools.islice(self._draws, draws)
        while share.left > 0 and not self.obstacle and (drawn := next(stream, None)) is not None:
            if found := self._try(drawn):
                return found
        return None

    def _try(self, arguments: list[Array]) -> Counterexample | None:
        self._limit.check()
        try:
            with np.errstate(all="ignore"):
                return self._compare(arguments)
        except OutOfTimeError:
            self._run_seconds *= 1 if self.runs else 3
        except InternalError:
            raise
        except HloError as error:
            self.obstacle = "" if self.runs else error.message
        return None

    def _compare(self, arguments: list[Array]) -> Counterexample | None:
        before = self._limit.left
        outputs = [runner.results(arguments, self._limit.at_most(self._run_seconds)) for runner in self._runners]
        self.runs, self._run_seconds = self.runs + 1, max(self._run_seconds, 2 * (before - self._limit.left))
        pairs = list(zip(*outputs, strict=True))
        wrong = [self._differences(x, y) for x, y in pairs]
        if not any(mask.any() for mask in wrong) or not self._is_licensed(arguments):
            return None
        moved = self._moved_results(arguments)
        for number, ((x, y), mask) in enumerate(zip(pairs, wrong, strict=True)):
            if x.shape == y.shape:
                mask = mask & freedoms.beyond_freedoms(x, y, *([run[number] for run in side] for side in moved))
            if mask.any():
                index = tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
                return Counterexample(tuple(arguments), number, index, np.asarray(x[index]), np.asarray(y[index]))
        self.saw_reordering = True
        return None

    def _differences(self, x: Array, y: Array) -> Array:
        """Among the elements that both have, if their sizes are dynamic."""
        common = tuple(slice(min(sizes)) for sizes in zip(x.shape, y.shape, strict=True))
        x, y = np.asarray(x[common]), np.asarray(y[common])
        wrong = mismatches(x, y)
        if element_type(x).is_inexact:
            if Licence.FINITE in self._assume:
                wrong &= widest(x) != widest(y)
            if self._bounds:
                wrong &= np.isin(np.arange(x.size), mismatching(x, y, self._bounds)).reshape(x.shape)
        return np.asarray(wrong)

    def _is_licensed(self, arguments: list[Array]) -> bool:
        """Whether the runs keep to what the licences assume."""
        if not self._assume:
            return True
        is_tame = _is_moderate if Licence.REROUND in self._assume else _is_finite
        return all(map(is_tame, arguments)) and all(r.keeps_to(is_tame, arguments, self._limit) for r in self._runners)

    def _moved_results(self, arguments: list[Array]) -> list[list[list[Array]]]:
        """For each module, those of a few runs in which it took the freedoms that the other did not."""
        first, second = noted = [runner.fingerprints(arguments, self._limit) for runner in self._runners]
        common = {mark for _, mark in first} & {mark for _, mark in second}
        moved = []
        for runner, marks in zip(self._runners, noted, strict=True):
            suspects = {instr for instr, mark in marks if mark not in common}
            seeds = range(_MOVED_RUNS if suspects else 0)
            limit = self._limit.at_most(self._run_seconds * 4 * _MOVED_RUNS)
            moved.append([runner.moved_results(arguments, limit, suspects, seed) for seed in seeds])
        return moved


def _rounding_bounds(*modules: Module) -> Bounds:
    """Those of the coarsest type in use, since a rounding to that may come or go."""
    types = {array.type for module in modules for x in module.instructions() for array in x.shape.arrays()}
    return Bounds(*max((Bounds().for_type(type) for type in types), default=(0, 0)))


def _is_finite(x: Array) -> bool:
    return not element_type(x).is_inexact or bool(np.isfinite(widest(x)).all())


def _is_moderate(x: Array) -> bool:
    """Far from overflow and underflow, and so from a cancellation that leaves only rounding errors."""
    return not element_type(x).is_inexact or bool(((size := np.abs(widest(x))) < 2**8).all() and (size > 2**-8).all())


_Hook = Callable[[Instruction, PreparedRule, Run, tuple[Any, ...]], Any]


class _Runner:
    """A module on the interpreter, with a hook around each step. Making one raises HloError if it cannot run."""

    def __init__(self, module: Module, limit: TimeLimit) -> None:
        _check_runnable(module, limit)
        self._limit = limit
        self._hook: _Hook | None = None
        self._evaluator = Evaluator(module.entry, self._prepare)

    def results(self, arguments: list[Array], limit: TimeLimit, hook: _Hook | None = None) -> list[Array]:
        self._limit, self._hook = limit, hook
        return self._evaluator.run(arguments)

    def fingerprints(self, arguments: list[Array], limit: TimeLimit) -> set[tuple[Instruction, int]]:
        found = set()

        def note(instr: Instruction, step: PreparedRule, run: Run, operands: tuple[Any, ...]) -> Any:
            value = step(run, *operands)
            if freedoms.has_freedom(instr):
                found.add((instr, freedoms.fingerprint(value)))
            return value

        self.results(arguments, limit, note)
        return found

    def moved_results(
        self, arguments: list[Array], limit: TimeLimit, suspects: set[Instruction], seed: int
    ) -> list[Array]:
        random = np.random.default_rng(seed)

        def move(instr: Instruction, step: PreparedRule, run: Run, operands: tuple[Any, ...]) -> Any:
            return freedoms.moved(instr, step, run, operands, random) if instr in suspects else step(run, *operands)

        return self.results(arguments, limit, move)

    def keeps_to(self, is_tame: Callable[[Array], bool], arguments: list[Array], limit: TimeLimit) -> bool:
        """Whether all that it computes is so. A constant, such as the -inf that a maximum starts from, need not be."""
        verdicts = set()

        def judge(instr: Instruction, step: PreparedRule, run: Run, operands: tuple[Any, ...]) -> Any:
            value = step(run, *operands)
            if not instr.op.traits & (Trait.NO_WORK | Trait.MOVES_DATA):
                verdicts.update(is_tame(np.asarray(x)) for x in flatten(value))
            return value

        self.results(arguments, limit, judge)
        return all(verdicts)

    def _prepare(self, instr: Instruction) -> PreparedRule:
        step = with_library_calls(step_for, ())(instr)

        def hooked(run: Run, *operands: Any) -> Any:
            self._limit.check()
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
