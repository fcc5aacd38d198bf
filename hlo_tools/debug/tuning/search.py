"""Tuning one module within a budget: its kernels, then its pipeline, then its kernels again."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hlo_tools.backend.schedules import Schedule, schedule_data
from hlo_tools.debug.tuning.checking import Agreement, Checker, reorders
from hlo_tools.debug.tuning.kernel_search import KernelSearch
from hlo_tools.debug.tuning.mutation import differences
from hlo_tools.debug.tuning.noise import MARGIN, Contest, Evidence, alternate
from hlo_tools.debug.tuning.trials import Clock, Optimized, Subject, Trial
from hlo_tools.errors import HloError
from hlo_tools.passes.pipeline_edits import edited, possible_edits
from hlo_tools.platforms.autotune.applying import checked_pipeline, checked_schedule
from hlo_tools.platforms.autotune.keys import schedule_key
from hlo_tools.platforms.autotune.results import KernelEntry, ModuleEntry, Results

# Where each phase ends, as a share of the budget. The rest is for the last comparison.
_KERNELS_END, _PIPELINE_END, _SEARCH_END = 0.45, 0.7, 0.92
_PAIRS, _LAST_ROUNDS = 4, range(2, 12)


class Change(NamedTuple):
    subject: str  # the name of a fusion, or "passes"
    label: str
    edits: list[str]
    ratio: float
    share: float  # of the untuned run
    reorders: bool


class Outcome(NamedTuple):
    name: str
    results: Results
    changes: list[Change]
    untuned_seconds: float
    ratio: float  # tuned over untuned
    candidates: int
    interrupted: bool
    dropped: frozenset[tuple[str, str]]  # the known entries of its kernels that are stale, wrong or slower


@dataclass(frozen=True)
class _Variant:
    optimized: Optimized
    schedules: Mapping[str, Schedule] = field(default_factory=dict)  # by key; another pipeline's keys do no harm
    ratios: Mapping[str, float] = field(default_factory=dict)  # of each of those, and of each edit
    reordered: frozenset[str] = frozenset()  # likewise

    def trial(self, *, profiled: bool = False) -> Trial:
        return Trial(self.optimized, self.schedules, profiled=profiled)

    def with_schedule(self, key: str, schedule: Schedule, ratio: float, *, is_reordered: bool) -> _Variant:
        return replace(self, schedules={**self.schedules, key: schedule}).noting(key, ratio, is_reordered=is_reordered)

    def noting(self, change: str, ratio: float, *, is_reordered: bool) -> _Variant:
        reordered = self.reordered | {change} if is_reordered else self.reordered
        return replace(self, ratios={**self.ratios, change: ratio}, reordered=reordered)


@dataclass
class Search:
    """It starts from the `known` results. `report` gets the seconds spent and the wins so far."""

    subject: Subject
    seconds: float
    known: Results = field(default_factory=Results)
    may_reorder: bool = False
    clock: Clock = field(default_factory=Clock)
    report: Callable[[float, int], None] = lambda spent, wins: None

    def run(self) -> Outcome:
        """After Ctrl-C it ends early, with the best so far."""
        self._start, self._wins, self._pipelines = self.clock.now(), 0, 0
        self._resumed, self._dropped = set[str](), set[str]()
        self._untuned = self._best = _Variant(self.subject.optimized([]))
        first = self._untuned.trial(profiled=True)
        self._checker, self._profile = Checker(first), self.clock.sample(first)
        kernels = KernelSearch(self.clock, random.Random(self.subject.key), self._accept, may_reorder=self.may_reorder)
        interrupted, evidence = False, None
        try:
            self._resume()
            self._tune_kernels(kernels, _KERNELS_END)
            self._tune_pipeline()
            self._tune_kernels(kernels, _SEARCH_END)
        except KeyboardInterrupt:
            interrupted = True
        try:
            evidence = self._compare_with_untuned(_LAST_ROUNDS[:1] if interrupted else _LAST_ROUNDS)
        except KeyboardInterrupt:
            interrupted = True
        return self._outcome(evidence, kernels.candidates + self._pipelines, interrupted)

    def _has_time(self, share: float) -> bool:
        self.report(spent := self.clock.now() - self._start, self._wins)
        return spent < share * self.seconds

    def _resume(self) -> None:
        subject, known = self.subject, self._untuned
        entry = self.known.modules.get((subject.processor, subject.key))
        if entry and entry.edits and (self.may_reorder or not entry.reorders):
            with contextlib.suppress(HloError):
                checked_pipeline(entry, subject.pipeline)
                known = _Variant(subject.optimized(entry.edits), {}, {}, frozenset(entry.edits * entry.reorders))
        for key, kernel in known.optimized.kernels.items():
            if not (stored := self.known.kernels.get((subject.processor, key))):
                continue
            try:
                schedule = checked_schedule(stored, kernel.fusions[0], known.optimized.backend)
            except HloError:
                self._dropped.add(key)
            else:
                if self.may_reorder or not stored.reorders:
                    known = known.with_schedule(key, schedule, stored.ratio, is_reordered=stored.reorders)
        self._resumed = set(known.schedules)
        if known is not self._untuned and not self._adopt(known, None):
            self._dropped |= self._resumed

    def _tune_kernels(self, kernels: KernelSearch, share: float) -> None:
        while self._has_time(share) and kernels.run_round(self._best.optimized, self._best.schedules):
            pass

    def _accept(self, key: str, schedule: Schedule, ratio: float) -> bool:
        best = self._best
        ratio, is_reordered = ratio * best.ratios.get(key, 1), reorders(best.optimized.kernels[key], schedule)
        return self._adopt(best.with_schedule(key, schedule, ratio, is_reordered=is_reordered), key)

    def _adopt(self, variant: _Variant, change: str | None) -> bool:
        """If its results are right. Once some bits differ, a run cannot tell whether a later change is to blame too."""
        agreement = self._checker.agreement(variant.trial())
        if agreement is Agreement.DIFFERENT or (agreement is Agreement.CLOSE and not self.may_reorder):
            return False
        is_blamed = (
            agreement is Agreement.CLOSE and change and (change not in variant.schedules or not variant.reordered)
        )
        self._best = replace(variant, reordered=variant.reordered | {change}) if change and is_blamed else variant
        self._wins += change is not None
        return True

    def _tune_pipeline(self) -> None:
        """Each edit in turn, on top of those that have won."""
        pipeline, seen, incumbent = self.subject.pipeline, {self._best.optimized.identity}, None
        for edit in possible_edits(pipeline):
            if not self._has_time(_PIPELINE_END):
                return
            with contextlib.suppress(HloError):
                edited(pipeline, edits := [*self._best.optimized.edits, edit])
                if (optimized := self.subject.optimized(edits)).identity in seen:
                    continue
                seen.add(optimized.identity)
                is_reordered = optimized.roundings != self._best.optimized.roundings
                if is_reordered and not self.may_reorder:
                    continue
                self._pipelines += 1
                variant, incumbent = replace(self._best, optimized=optimized), incumbent or self._best.trial()
                if (ratio := self._duel(challenger := variant.trial(), incumbent)) is not None:
                    is_adopted = self._adopt(variant.noting(edit, ratio, is_reordered=is_reordered), edit)
                    incumbent = challenger if is_adopted else incumbent

    def _duel(self, challenger: Trial, incumbent: Trial) -> float | None:
        """The challenger's ratio, if it wins."""
        contest = Contest()
        while self._has_time(_SEARCH_END):
            self._add_round(contest.evidence, challenger, incumbent)
            if (won := contest.verdict()) is not None:
                return contest.evidence.ratio if won else None
        return None

    def _add_round(self, evidence: Evidence, challenger: Trial, incumbent: Trial) -> None:
        if evidence.logs:
            challenger.reload()
            incumbent.reload()
        for new, old in alternate(self.clock, challenger, incumbent, _PAIRS):
            evidence.add(new.total, old.total)

    def _compare_with_untuned(self, rounds: range) -> Evidence:
        """Afresh, and with no stopwatch in the programs. What is not quicker as a whole is dropped."""
        if self._best is self._untuned:
            return Evidence([0.0])
        evidence, tuned, untuned = Evidence(), self._best.trial(), self._untuned.trial()
        for number in range(rounds[-1]):
            if number < rounds[0] or self._has_time(1):
                self._add_round(evidence, tuned, untuned)
        if evidence.bound(1) < 1:
            return evidence
        if evidence.bound(-3) > 1 + MARGIN:  # one that only fails to help here may help another module
            self._dropped |= self._resumed
        self._best = self._untuned
        return Evidence([0.0])

    def _outcome(self, evidence: Evidence | None, candidates: int, interrupted: bool) -> Outcome:
        subject, best, (total, times) = self.subject, self._best, self._profile
        entries, changes, edits = [], [], list(best.optimized.edits)
        for key, kernel in best.optimized.kernels.items():
            if (schedule := best.schedules.get(key)) is not None:
                common = kernel.label, key in best.reordered, round(best.ratios[key], 3)
                data = schedule_data(schedule)
                entries.append(KernelEntry(subject.processor, key, *common, schedule_key(kernel.default), data))
                fields = list(differences(schedule_data(kernel.default), data))
                share = times.get(key, 0.0) / total
                changes.append(Change(kernel.fusions[0].name, kernel.label, fields, best.ratios[key], share, common[1]))
        changes.sort(key=lambda x: x.share * (x.ratio - 1))
        changes += [Change("passes", "", [x], best.ratios.get(x, 1.0), 1.0, x in best.reordered) for x in edits]
        ratio = evidence.ratio if evidence else 1 + sum(x.share * (x.ratio - 1) for x in changes)
        name, reordered = subject.workload.module.name, not best.reordered.isdisjoint(edits)
        entry = ModuleEntry.of(subject.processor, subject.key, name, edits, round(ratio, 3), reorders=reordered)
        results = Results.of(entries, [entry] if changes or not interrupted else [])  # an earlier entry then stays
        dropped = frozenset((subject.processor, key) for key in self._dropped)
        return Outcome(name, results, changes, total, ratio, candidates, interrupted, dropped)
