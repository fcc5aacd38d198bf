"""A local search for each kernel's schedule. One run of the module times a challenger for many kernels at once."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.loop_ir.printer import function_text
from hlo_tools.backend.schedules import Schedule
from hlo_tools.debug.tuning.checking import reorders
from hlo_tools.debug.tuning.mutation import Move, Proposer
from hlo_tools.debug.tuning.noise import Contest, Evidence, alternate
from hlo_tools.debug.tuning.trials import Clock, Optimized, Timing, Trial
from hlo_tools.errors import HloError

_LEAST_SHARE = 0.003  # of the run; no gain in a smaller kernel would show
_CHALLENGER_SECONDS = 0.005  # for so much of a run, one more challenger is worth compiling
_MOST_CHALLENGERS = 24
_PROPOSALS = 40  # for one kernel in a round, since most are not valid
_PAIRS = 4  # in a round
_HOPELESS = 1.25  # times the incumbent's time, in the first pair


@dataclass
class _Challenge:
    move: Move
    contest: Contest = field(default_factory=Contest)
    with_others: Evidence = field(default_factory=Evidence)  # with the kernels that have no challenger


def _code_hash(kernel: Kernel) -> int:
    """Many fields do not matter to a given kernel. Equal code could still win, by where it happens to lie."""
    phases = tuple((x.extent, function_text("", x.function)) for x in kernel.phases)
    return hash((phases, kernel.constant_bytes))


class KernelSearch:
    """`accept(key, schedule, ratio)` checks a winner's results, and makes it the incumbent's if they are right."""

    def __init__(
        self, clock: Clock, rng: random.Random, accept: Callable[[str, Schedule, float], bool], *, may_reorder: bool
    ) -> None:
        self._clock, self._rng, self._accept, self._may_reorder = clock, rng, accept, may_reorder
        self._proposer = Proposer(rng)
        self._tried: dict[str, set[Schedule]] = {}
        self._codes: dict[str, set[int]] = {}
        self._offered: dict[tuple[str, Schedule], list[Schedule]] = {}
        self._exhausted: set[str] = set()
        self._challenges: dict[str, _Challenge] = {}
        self._incumbent: Trial | None = None
        self._profile = Timing(0, {})
        self.candidates = 0

    def run_round(self, optimized: Optimized, best: Mapping[str, Schedule]) -> bool:
        """False if there is nothing left to try."""
        incumbent = self._current(optimized, best)
        if not self._fill(incumbent):
            return False
        schedules = {**best, **{key: x.move.schedule for key, x in self._challenges.items()}}
        try:
            samples = self._samples(Trial(optimized, schedules, profiled=True), incumbent)
        except HloError:  # as when a workspace is larger than the memory
            self._challenges.clear()
            return True
        self._judge(samples)
        return True

    def _current(self, optimized: Optimized, best: Mapping[str, Schedule]) -> Trial:
        old = self._incumbent
        if old and old.optimized is optimized and old.schedules == best:
            if self._challenges:  # a contest that goes on must not see just one placement in memory
                old.reload()
            return old
        if not old or old.optimized is not optimized:
            self._challenges.clear()
        self._incumbent = Trial(optimized, dict(best), profiled=True)
        self._profile = self._clock.sample(self._incumbent)
        return self._incumbent

    def _fill(self, incumbent: Trial) -> bool:
        """Give new challengers to some kernels, drawn by their shares of the time. False if no kernel has any."""
        total, times = self._profile
        wanted = min(3 + int(total / _CHALLENGER_SECONDS), _MOST_CHALLENGERS)
        keys = [key for key, seconds in times.items() if seconds > _LEAST_SHARE * total and key not in self._exhausted]
        drawn = sorted(keys, key=lambda key: self._rng.expovariate(times[key]))
        for key in drawn:
            # The same reading means the same tight loop or merged launch, in which two challengers would mix.
            is_taken = any(key == other or self._share_a_reading(incumbent, key, other) for other in self._challenges)
            is_due = not self._challenges or self._rng.random() < 4 * wanted * times[key] / total
            if len(self._challenges) < wanted and is_due and not is_taken and (move := self._propose(incumbent, key)):
                self._challenges[key] = _Challenge(move)
                self.candidates += 1
        return bool(self._challenges) or any(key not in self._exhausted for key in keys)

    @staticmethod
    def _share_a_reading(trial: Trial, key: str, other: str) -> bool:
        return any({key, other} <= keys for keys in trial.shared_readings)

    def _propose(self, incumbent: Trial, key: str) -> Move | None:
        optimized = incumbent.optimized
        kernel = optimized.kernels[key]
        fusion, schedule = kernel.fusions[0], incumbent.schedules.get(key, kernel.default)
        tried = self._tried.setdefault(key, {kernel.default, schedule})
        emit, codes = optimized.backend.emit_kernel, self._codes.setdefault(key, set())
        if (key, schedule) not in self._offered:
            codes.add(_code_hash(emit(fusion, schedule)))
            offered = optimized.subject.backend.alternative_schedules(fusion, schedule)
            self._offered[key, schedule] = [x for x in offered if self._may_reorder or not reorders(kernel, x)]
        for _ in range(_PROPOSALS):
            if (move := self._proposer.propose(schedule, self._offered[key, schedule], tried)) is None:
                self._exhausted.add(key)
                break
            tried.add(move.schedule)
            try:
                is_allowed = self._may_reorder or not reorders(kernel, move.schedule)
                if is_allowed and (code := _code_hash(emit(fusion, move.schedule))) not in codes:
                    codes.add(code)
                    return move
            except HloError:
                pass
            self._proposer.record(move, won=False)
        return None

    def _samples(self, challenger: Trial, incumbent: Trial) -> list[tuple[Timing, Timing]]:
        samples = alternate(self._clock, challenger, incumbent, 1)
        ((new, old),) = samples
        if all(new.kernels.get(key, 0) > _HOPELESS * old.kernels.get(key, 0) for key in self._challenges):
            return samples
        return samples + [pair[::-1] for pair in alternate(self._clock, incumbent, challenger, _PAIRS - 1)]

    def _judge(self, samples: list[tuple[Timing, Timing]]) -> None:
        challenged = list(self._challenges)
        for key in challenged:
            challenge = self._challenges[key]
            for pair in samples:
                challenge.contest.evidence.add(*(x.kernels.get(key, 0.0) for x in pair))
                others = [sum(x.kernels.get(other, 0.0) for other in challenged if other != key) for x in pair]
                challenge.with_others.add(pair[0].total - others[0], pair[1].total - others[1])
            if (won := challenge.contest.verdict()) is not None:
                # A kernel can gain at the cost of the next, by leaving its result in another core's cache.
                won = won and challenge.with_others.bound(-1.5) < 1
                won = won and self._accept(key, challenge.move.schedule, challenge.contest.evidence.ratio)
                self._proposer.record(self._challenges.pop(key).move, won=won)
        times = {
            key: statistics.median(old.kernels.get(key, 0.0) for _, old in samples) for key in samples[0][1].kernels
        }
        self._profile = Timing(statistics.median(old.total for _, old in samples), times)
