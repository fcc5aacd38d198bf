"""`--nan` for one executable: which of its calls to trace, and what to report of one that made a NaN."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hlo_tools.debug.watch.findings import Call, Finding
from hlo_tools.errors import HloError
from hlo_tools.watch import arrays

if TYPE_CHECKING:
    from hlo_tools.watch.compilation import Compilation
    from hlo_tools.watch.dispatch import FinishedCall
    from hlo_tools.watch.history import History

_TRACE_SECONDS = 300
_FREE_SECONDS = 1  # of tracing again, before it is rationed
_SHARE, _SHARE_FOR_MORE = 0.05, 0.5  # of the function's own time


class NansSeen(NamedTuple):
    counts: dict[int, int]  # of NaNs, by the position of the result
    given: frozenset[int]  # the positions of the arguments that have some, among those that were not donated
    history: History


class NanWatch:
    """A function may pass on NaNs in every call, such as missing data, and the interpreter cannot keep up with that.

    So a call is always traced if it has NaNs in a new result, or was given them in other arguments. The rest are traced
    while that takes a small share of the time, or a larger share if they have more NaNs than any before.
    """

    def __init__(self, compilation: Compilation, inf: bool, passed_on: Callable[[int, str], None]) -> None:
        """`passed_on` gets the number of a call and the name of an argument whose NaNs reach its results."""
        self._name, self._executable, self._inf = compilation.function.name, compilation.executable, inf
        self._is_eager, self._passed_on = compilation.function.is_builtin, passed_on
        self._search = arrays.Search(compilation, inf)
        self._most: dict[frozenset[int], dict[int, int]] = {}  # the counts of traced calls, by what was given
        self._run_seconds = self._trace_seconds = 0.0

    def search(self, call: FinishedCall) -> NansSeen | None:
        self._run_seconds += call.seconds
        if not (counts := self._search.counts(call.results)):
            return None
        types = self._executable.argument_types
        living = [
            (i, x) for i, x in enumerate(call.arguments()) if types[i] is not None and not call.history.is_kept(x)
        ]
        return NansSeen(counts, frozenset(i for i, x in living if arrays.count_special(x, self._inf)), call.history)

    def deserves_trace(self, seen: NansSeen) -> bool:
        most = self._most.get(seen.given, {})
        if not seen.counts.keys() <= most.keys():
            return True
        has_more = any(count > most[i] for i, count in seen.counts.items())
        return self._trace_seconds < _FREE_SECONDS + (_SHARE_FOR_MORE if has_more else _SHARE) * self._run_seconds

    def trace(
        self, seen: NansSeen, number: int, call: Callable[[], Call], new_folder: Callable[[], Path]
    ) -> Finding | None:
        """None if the call only passed its NaNs on."""
        most = self._most.setdefault(seen.given, {})
        is_first, start = not most, time.perf_counter()
        most.update({i: max(count, most.get(i, 0)) for i, count in seen.counts.items()})
        try:
            return self._finding(seen, number, call, new_folder)
        finally:
            self._trace_seconds += 0 if is_first else time.perf_counter() - start

    def _finding(
        self, seen: NansSeen, number: int, get_call: Callable[[], Call], new_folder: Callable[[], Path]
    ) -> Finding | None:
        from hlo_tools.debug.watch.nans import blame, save
        from hlo_tools.report.nans import source_of
        from hlo_tools.report.watch import nan_text

        name, names = self._name, self._executable.result_names()
        try:
            call = get_call()
        except HloError as error:
            if seen.given or seen.history.had_nans(self._inf):
                raise
            doubt = f"It cannot be run again, to rule out that it only passed them on: {error.message}."
            text = nan_text(None, [], seen.counts, names, doubt)
            return Finding("nan", name, number, text)
        verdict = blame(call, self._inf, _TRACE_SECONDS)
        if verdict.only_passed_on:
            if given := [x.origin.instr for x in verdict.origins if x.origin.instr in call.module.entry.parameters]:
                self._passed_on(number, given[0].name)
            return None
        text, path = nan_text(call.module, verdict.origins, seen.counts, names, verdict.doubt), None
        try:
            reproducer = save(call, new_folder())
            text += f"\nTo run this call again: {shlex.quote(str(reproducer.script))}"
            path = str(reproducer.module)
        except HloError as error:
            text += f"\nThe call was not saved: {error.message}"
        if self._is_eager:
            text += f"\nIt ran outside jit. If a later operation masks its result, pass --ignore={shlex.quote(name)}."
        if not verdict.origins:
            return Finding("nan", name, number, text, reproducer=path)
        origin = verdict.origins[0].origin
        source = source_of(call.module, origin)
        return Finding("nan", name, number, text, origin.instr.name, str(source) if source else None, reproducer=path)
