"""Checking the results of one real call. What rounding does not explain is bisected and reduced.

If rounding explains a difference of over 10% in a module with loops, that could hide a fault, so the module is checked
once more with each loop cut short. A wrong result that does not repeat when the module is compiled again names no pass.
A call whose results differ is left unchecked if fewer than eight of the further roundings end in time.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hlo_tools.debug.arguments.saved import saved_results
from hlo_tools.debug.bisection.compilers import CompilerUnderTest
from hlo_tools.debug.bisection.findings import Blame, Finding
from hlo_tools.debug.bisection.modules import ModuleBisector
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.debug.differential.compare import Bounds, Mismatch, compare
from hlo_tools.debug.differential.liberties import Liberties
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.multihost.trip_counts import fix_trip_counts
from hlo_tools.debug.reduction.delta_debugging import reduce_case
from hlo_tools.debug.reduction.reproducer import Reproducer, write_reproducer
from hlo_tools.debug.watch.findings import Call
from hlo_tools.debug.watch.judges import SECONDS, exact_oracle, quickest_oracle, watched_platform
from hlo_tools.debug.watch.unspecified import unspecified_results, without_results
from hlo_tools.errors import HloError, InternalError, PlatformCrash
from hlo_tools.interpreter.numbers import element_type, widen
from hlo_tools.ir import ops
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.plugins.loading import plugin_flags

_REDUCE_SECONDS = 30.0
_CANDIDATE_SECONDS = 2.0  # for the further roundings of each smaller case
_SHARE = 0.01  # of an array's largest element, which its absolute bound does not exceed
_FIRST_TRIPS = 8
_cut_short = weakref.WeakSet[Module]()  # the modules whose first iterations have been checked


class WrongResult(NamedTuple):
    finding: Finding
    reproducer: Reproducer
    is_repeated: bool = True  # when the module is compiled and run again


def wrong_result(call: Call, folder: Path, warn: Callable[[str], None]) -> WrongResult | None:
    """None if the results are right. It raises HloError, with the reason, if that cannot be told."""
    try:
        return _Check(call, folder, warn).run()
    except MemoryError:
        raise HloError("there is not enough memory to run it again") from None


@dataclasses.dataclass
class _Bisector(ModuleBisector):
    whole: Oracle | None = None  # for the case that is bisected

    def _oracle(self, case: Case) -> Oracle:
        if self.whole and case is self.whole.case:
            return self.whole
        oracle = exact_oracle(case, self.bounds, self.compiler.platform)
        oracle.study_seconds = _CANDIDATE_SECONDS
        return oracle


class _Check:
    def __init__(self, call: Call, folder: Path, warn: Callable[[str], None]) -> None:
        self._call, self._folder, self._warn = call, folder, warn
        self._platform, self._options = watched_platform(call.backend)
        self._case = Case.of(call.module, call.arguments, Options())
        self._results = list(call.results)

    def run(self) -> WrongResult | None:
        oracle = quickest_oracle(self._case, Bounds(), self._platform)
        if not (differing := self._differing(oracle)):
            return None
        suspects = self._suspects(oracle, differing)
        if suspects and oracle.judge and oracle.judge.foreign:
            oracle = self._arbiter(oracle)
            suspects = self._suspects(oracle, self._differing(oracle))
        if not suspects:
            return self._first_iterations(differing)
        unspecified = unspecified_results(self._call.module, self._platform.name)
        if all(x.result in unspecified for x in suspects):
            raise HloError(f"its results differ, but depend on {unspecified[suspects[0].result]}")
        suspects = [x for x in suspects if x.result not in unspecified]
        tightened = (_bounds_for(oracle.expected[x.result]).absolute for x in suspects)
        oracle.bounds = oracle.bounds._replace(absolute=min(filter(None, tightened), default=None))
        case = without_results(self._case, list(unspecified))
        return self._bisected(case, oracle.bounds, oracle) or self._not_repeated(oracle, suspects)

    def _differing(self, oracle: Oracle) -> list[Mismatch]:
        if [(x.dtype, x.shape) for x in self._results] != [(x.dtype, x.shape) for x in oracle.expected]:
            raise HloError("its results do not have the shapes that its module declares")
        return [
            dataclasses.replace(mismatch, result=position)
            for position, (actual, expected) in enumerate(zip(self._results, oracle.expected, strict=True))
            for mismatch in compare([actual], [expected], _bounds_for(expected))
        ]

    def _suspects(self, oracle: Oracle, differing: list[Mismatch]) -> list[Mismatch]:
        """Those that rounding does not explain."""
        oracle.bounds = Bounds(rounding=Liberties.of(self._platform.name, oracle.judge.name if oracle.judge else ""))

        def is_explained(i: int) -> bool:
            study, expected = oracle.study, oracle.expected[i]
            return study is not None and study.explains(i, self._results[i], expected, _bounds_for(expected))

        suspects = [x for x in differing if not is_explained(x.result)]
        if suspects and not _is_certain(oracle):
            raise HloError("its results differ, but too few runs with other roundings ended to tell that from a bug")
        return suspects

    def _arbiter(self, xla: Oracle) -> Oracle:
        """The interpreter, however slow. If it sides with XLA, the roundings that XLA has run serve for it too."""
        try:
            arbiter = exact_oracle(self._case, Bounds(), self._platform)
        except HloError as error:
            names = f"{self._platform.name} and xla"
            raise HloError(f"{names} differ beyond rounding, and either may be wrong: {error.message}") from None
        if not xla.mismatches(arbiter.expected):
            arbiter.study = xla.study
        return arbiter

    def _first_iterations(self, differing: list[Mismatch]) -> WrongResult | None:
        """After a chaotic loop rounding explains anything, so the loops are run again for a few iterations only."""
        module = self._call.module
        is_far = any(x.rel_error > 0.1 for mismatch in differing for x in mismatch.worst)
        if not is_far or module in _cut_short or not any(isinstance(x.op, ops.While) for x in module.instructions()):
            return None
        _cut_short.add(module)
        short = module.clone()
        fix_trip_counts(short, _FIRST_TRIPS, at_most=True)
        short.name_uniquely()
        case = without_results(
            self._case.with_module(short, self._call.arguments), list(unspecified_results(short, self._platform.name))
        )
        if found := self._bisected(case, Bounds(rounding=Liberties.of(self._platform.name))):
            found.finding.remarks.append(f"rounding hides it in the whole call; it shows in {_FIRST_TRIPS} iterations")
        return found

    def _bisected(self, case: Case, bounds: Bounds, known: Oracle | None = None) -> WrongResult | None:
        """None if the platform does not give a wrong result for the case."""
        compiler = CompilerUnderTest(self._platform, self._options, SECONDS)
        try:
            whole = known if known and known.case is case else exact_oracle(case, bounds, self._platform)
            finding = _Bisector(compiler, bounds, reduce=_reduced, whole=whole).bisect(case)
        except (HloError, PlatformCrash, InternalError) as error:
            self._warn(f"it cannot be run again on {self._platform.name}: {str(error).splitlines()[0]}")
            return None
        if finding.crash or finding.blame is Blame.TRANSLATION:  # neither is what happened in the program
            return None
        if not finding.blame.is_fault or not _is_certain(whole):
            return None
        flags = [f"--platform={self._platform.name}", *bounds.as_flags(), *self._options.as_flags(), *plugin_flags()]
        return WrongResult(finding, write_reproducer(finding.reduced or case, self._folder, ["run-hlo-module", *flags]))

    def _not_repeated(self, oracle: Oracle, suspects: list[Mismatch]) -> WrongResult:
        """The reproducer holds the results that the program got against those of the judge."""
        finding = Finding(self._call.module.name, Blame.UNPLACED, self._case, suspects)
        results = self._folder.absolute() / "results.npz"
        flags = [f"--platform={oracle.judge.name if oracle.judge else 'interpreter'}", "--reference_platform="]
        command = ["run-hlo-module", *flags, f"--expected_outputs={results}", *oracle.bounds.as_flags()]
        reproducer = write_reproducer(self._case, self._folder, command)
        try:
            results.write_bytes(saved_results(self._results))
        except OSError as error:
            raise HloError(f"its results are wrong, but {results} cannot be written: {error.strerror}") from None
        return WrongResult(finding, reproducer, is_repeated=False)


def _is_certain(oracle: Oracle) -> bool:
    return oracle.study is not None and oracle.study.is_thorough


def _reduced(case: Case, still_fails: Callable[[Case], bool], suspects: list[str]) -> Case:
    return reduce_case(case, still_fails, seconds=_REDUCE_SECONDS, suspects=suspects)


def _bounds_for(expected: Array) -> Bounds:
    """By the default absolute bound, zeros would pass for an array of small gradients."""
    type = element_type(expected)
    if not type.is_inexact:
        return Bounds()
    sizes = np.abs(widen(expected))
    absolute = float(f"{np.max(sizes, initial=0, where=np.isfinite(sizes)) * _SHARE:.1g}")
    return Bounds(absolute) if 0 < absolute < Bounds().for_type(type)[0] else Bounds()
