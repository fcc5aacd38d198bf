"""Running two modules on the interpreter, in search of arguments on which they differ."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable

import numpy as np

from hlo_tools.debug.differential.compare import Bounds, mismatching
from hlo_tools.debug.proof import freedoms
from hlo_tools.debug.proof.evaluation import mismatches
from hlo_tools.debug.proof.questions import Hint
from hlo_tools.debug.proof.runner import EndlessRunError, Runner
from hlo_tools.debug.proof.time_limit import TimeLimit
from hlo_tools.debug.proof.trial_arguments import TrialArguments
from hlo_tools.debug.proof.verdicts import Counterexample
from hlo_tools.errors import HloError, InternalError, UnsupportedError
from hlo_tools.interpreter.numbers import element_type, widest
from hlo_tools.ir import ops
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.passes.rewriting import Licence

_MOVED_RUNS = 4
_MAX_DRAWS = 400


class Search:
    """With `bounds`, only a difference past them counts."""

    def __init__(
        self, a: Module, b: Module, assume: frozenset[Licence], limit: TimeLimit, bounds: Bounds | None = None
    ) -> None:
        self._bounds = bounds or (_rounding_bounds(a, b) if Licence.REROUND in assume else None)
        self.obstacle = ""  # why the modules cannot be run or compared
        self.runs = 0
        self.saw_reordering = False
        self._assume, self._limit = assume, limit
        self._sizes_count = a.entry.root.shape.without_layout() is b.entry.root.shape.without_layout()
        try:
            _check_generators(a, b)
            self._runners = Runner(a, limit), Runner(b, limit)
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
        except EndlessRunError:
            pass
        except InternalError:
            raise
        except HloError as error:
            self.obstacle = "" if self.runs else error.message
        return None

    def _compare(self, arguments: list[Array]) -> Counterexample | None:
        outputs = [runner.results(arguments) for runner in self._runners]
        self.runs += 1
        pairs = list(zip(*outputs, strict=True))
        for number, (x, y) in enumerate(pairs):
            if x.shape != y.shape and self._sizes_count and self._is_licensed(arguments):
                return Counterexample(tuple(arguments), number, (), np.array(x.shape), np.array(y.shape), of_sizes=True)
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
        """Among the elements that both have, if only one has dynamic sizes."""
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
        return all(map(is_tame, arguments)) and all(r.keeps_to(is_tame, arguments) for r in self._runners)

    def _moved_results(self, arguments: list[Array]) -> list[list[list[Array]]]:
        """For each module, those of a few runs in which it took the freedoms that the other did not."""
        first, second = noted = [runner.fingerprints(arguments) for runner in self._runners]
        common = {mark for _, mark in first} & {mark for _, mark in second}
        moved = []
        for runner, marks in zip(self._runners, noted, strict=True):
            suspects = {instr for instr, mark in marks if mark not in common}
            seeds = range(_MOVED_RUNS if suspects else 0)
            moved.append([runner.moved_results(arguments, suspects, seed) for seed in seeds])
        return moved


def _check_generators(*modules: Module) -> None:
    """The numbers of an `rng` are left to the compiler, so its expansion need not give the interpreter's."""
    first, second = (Counter(type(x.op) for x in module.instructions()) for module in modules)
    if all(first[op] != second[op] for op in (ops.Rng, ops.RngGetAndUpdateState)):
        raise UnsupportedError("each draws random numbers in its own way")


def _rounding_bounds(*modules: Module) -> Bounds:
    """Those of the coarsest type in use, since a rounding to that may come or go."""
    types = {array.type for module in modules for x in module.instructions() for array in x.shape.arrays()}
    return Bounds(*max((Bounds().for_type(type) for type in types), default=(0, 0)))


def _is_finite(x: Array) -> bool:
    return not element_type(x).is_inexact or bool(np.isfinite(widest(x)).all())


def _is_moderate(x: Array) -> bool:
    """Far from overflow and underflow, and so from a cancellation that leaves only rounding errors."""
    return not element_type(x).is_inexact or bool(((size := np.abs(widest(x))) < 2**8).all() and (size > 2**-8).all())
