"""The strategy of a proof: ever larger questions, with a search for a counterexample after each that fails."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import cached_property

from hlo_tools.debug.proof.counterexamples import Search
from hlo_tools.debug.proof.nan_bits import observes_nan_bits
from hlo_tools.debug.proof.pairs import Pair
from hlo_tools.debug.proof.questions import Doubt, Hint
from hlo_tools.debug.proof.sweeping import EFFORTS, Sweeper
from hlo_tools.debug.proof.time_limit import OutOfTimeError, TimeLimit
from hlo_tools.debug.proof.translation import Translator
from hlo_tools.debug.proof.value_graph import ValueGraph
from hlo_tools.debug.proof.values import Loop, Value, Variable, cone
from hlo_tools.debug.proof.verdicts import Outcome, Verdict
from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter.dynamic import has_run_time_size
from hlo_tools.ir import ops
from hlo_tools.ir.entries import frontend_entries
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.passes.rewriting import Licence

_MAX_TRIPS = 64  # of a loop that is unrolled, where induction has failed
_SEARCH_SHARES = (0, 0.005, 0.02, 0.1, 0.3)  # of the time that is left after each effort
_REFUTED = "the interpreter gives different results"
_DRAWS_FOR_NANS = 28
_MAX_MODELS = 4  # tried after each effort


class _Track:
    """The goals that are still open in one translation of the modules."""

    def __init__(self, a: Module, b: Module, graph: ValueGraph, finite: bool) -> None:
        if (a.replica_count, a.num_partitions) != (b.replica_count, b.num_partitions):
            raise UnsupportedError("the modules are for different numbers of devices")
        if _interface(a) is not _interface(b):
            raise UnsupportedError("the modules differ in which sizes are dynamic")
        dynamic = any(has_run_time_size(x) for module in (a, b) for x in module.instructions())
        first, second = (Translator(graph, dynamic_sizes=dynamic, meshes=_meshes(x)).function(x.entry) for x in (a, b))
        if first.has_effect != second.has_effect:
            raise UnsupportedError("only one of the modules has side effects")
        self.sweeper = Sweeper(graph, finite=finite)
        self.goals: list[Pair] = list(zip(first.results, second.results, strict=True))

    def proves(self, level: int) -> bool:
        self.sweeper.level = level
        self.sweeper.doubts.clear()
        self.goals = [(x, y) for x, y in self.sweeper.sweep(self.goals) if x is not y]
        return not self.goals

    @property
    def first_doubt(self) -> str:
        """A pair without operands is most likely a wrong guess, and a user could not find it."""
        doubts = self.sweeper.doubts
        x, y = next(((x, y) for x, y in doubts if x.operands or y.operands), self.goals[0])
        reason = doubts[x, y].reason if (x, y) in doubts else ""
        return f"{_names(x, y)} are not proved equal" + f": {reason}" * bool(reason)

    @property
    def has_loops(self) -> bool:
        """Whether some loop is not shared."""
        left, right = (set(cone(side)) for side in zip(*self.goals, strict=True))
        return any(type(x.op) is Loop for x in left ^ right)


def _interface(module: Module) -> Shape:
    parameters, result = module.entry.signature
    return TupleShape((*parameters, result)).without_layout()


def _meshes(module: Module) -> str | None:
    return dict(frontend_entries(module.frontend_attributes)).get("xla.sdy.meshes")


def _names(x: Value, y: Value) -> str:
    """Parameters and constants are shared by value, so they have lost their names."""
    nameless = {Variable: "a parameter", ops.Constant: "a constant"}
    first, second = (nameless.get(type(z.producer.op), f"%{z.name}") for z in (x, y))
    return f"the two versions of {first}" if first == second and x.operands else f"{first} and {second}"


class Attempt:
    def __init__(self, a: Module, b: Module, timeout: float, assume: frozenset[Licence]) -> None:
        self._modules, self._timeout, self._assume = (a, b), timeout, assume
        self._limit = TimeLimit(timeout)
        self._tracks: list[_Track] = []
        self._obstacle = ""  # to any proof
        self._doubt = ""
        self._tried: list[Doubt] = []

    def verdict(self) -> Verdict:
        try:
            for level in range(len(EFFORTS)):
                start = time.monotonic()
                if self._proves(level):
                    return self._proved()
                seconds = max(_SEARCH_SHARES[level] * self._limit.left, time.monotonic() - start)
                if found := self._search.run(self._new_models(), seconds if level else 0):
                    return Verdict(Outcome.REFUTED, _REFUTED, found)
        except OutOfTimeError:
            return Verdict(Outcome.UNKNOWN, "; ".join(filter(None, [f"no answer in {self._timeout:g} s", self._doubt])))
        return Verdict(Outcome.UNKNOWN, f"{self._obstacle or self._doubt}; {self._search_summary()}")

    def _proved(self) -> Verdict:
        """The interpreter does fix the bits of each NaN, and a difference that it shows is worth more than a proof."""
        if not any(track.sweeper.relies_on_open_nans for track in self._tracks):
            return Verdict(Outcome.PROVED)
        with suppress(OutOfTimeError):
            if found := self._search.run([], _SEARCH_SHARES[-1] * self._limit.left, _DRAWS_FOR_NANS):
                return Verdict(Outcome.REFUTED, _REFUTED, found)
        return Verdict(Outcome.PROVED, "given that arithmetic may give any NaN where it gives one")

    @cached_property
    def _search(self) -> Search:
        return Search(*self._modules, self._assume, self._limit)

    def _proves(self, level: int) -> bool:
        try:
            if not level:
                self._add_track(max_trips=1)
            if any(self._advance(track, level) for track in self._tracks):
                return True
            if level == 1 and self._tracks and self._tracks[0].has_loops:
                return self._advance(self._add_track(_MAX_TRIPS), level)
        except UnsupportedError as error:
            self._obstacle = error.message
        except RecursionError:
            self._obstacle = "the loops or the indices nest too deeply"
        return False

    def _add_track(self, max_trips: int) -> _Track:
        graph = ValueGraph(self._limit, max_trips, sees_nan_bits=any(map(observes_nan_bits, self._modules)))
        self._tracks.append(_Track(*self._modules, graph, Licence.FINITE in self._assume))
        return self._tracks[-1]

    def _advance(self, track: _Track, level: int) -> bool:
        if track.proves(level):
            return True
        if track is self._tracks[0]:
            self._doubt = track.first_doubt
        return False

    def _new_models(self) -> list[list[Hint]]:
        """Those of the pairs nearest to the parameters and to the results."""
        doubts = [doubt for track in self._tracks for doubt in track.sweeper.doubts.values() if doubt.hints]
        new = [doubt for doubt in doubts if not any(doubt is old for old in self._tried)]
        self._tried += new
        half = _MAX_MODELS // 2
        return [doubt.hints for doubt in new[:half] + new[half:][-half:]]

    def _search_summary(self) -> str:
        search = self._search
        if search.obstacle:
            return f"the interpreter cannot compare them: {search.obstacle}"
        beyond = " beyond the order and precision of sums" * search.saw_reordering
        return f"{search.runs} runs showed no difference{beyond}"
