"""Delta debugging over each kind of transformation, until none makes the case smaller or the time is up."""

from __future__ import annotations

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction import callees, inlining, removal, shrinking
from hlo_tools.debug.reduction.editor import CaseEditor, Transformation
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation

Predicate = Callable[[Case], bool]
Progress = Callable[[Case], None]

_PLUMBING = (ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement, ops.AfterAll)
_SPARE_TRIPS = 16  # an edit that adds more iterations than this has probably made a loop endless
_INTERPRETER_SHARE = 0.25  # of the time limit, for any one run

_FINE_GRAINED = (
    callees.DROP_STATE,
    callees.DROP_RESULTS,
    callees.FREEZE,
    callees.BYPASS,
    callees.DROP_OPERANDS,
    removal.REMOVE_SUPPORT_TOO,
    removal.REPLACE_BY_CONSTANTS,
    shrinking.SHRINK,
)


class _Size(NamedTuple):
    """Each accepted edit lowers this, field by field, so the search ends."""

    work: int  # instructions that compute, with a callee's counted at each call, so that inlining is a gain
    trips: float  # of all loops; infinite if the interpreter cannot finish them
    instructions: int
    outputs: int
    nbytes: int


class _TimeUp(Exception):
    pass


def reduce_case(
    case: Case,
    still_fails: Predicate,
    *,
    seconds: float = 60.0,
    suspects: Collection[str] = (),
    progress: Progress | None = None,
    any_entry: bool = False,
) -> Case:
    """The smallest case found that still fails. `case` is taken to fail, and is not changed.

    An HloError from `still_fails` counts as no. It is not called again once `seconds` have passed. The neighbours of
    the instructions named in `suspects` are tried first. `progress` sees each smaller case. With `any_entry`, each
    computation is first tried as the entry, even reducers and those that nothing calls.
    """
    initial = [inlining.ENTER] if any_entry else []
    return _Reducer(case, still_fails, seconds, progress).run([*initial, removal.around(suspects)])


class _Reducer:
    def __init__(self, case: Case, still_fails: Predicate, seconds: float, progress: Progress | None) -> None:
        self._deadline = time.monotonic() + seconds
        self._run_seconds = seconds * _INTERPRETER_SHARE
        self._still_fails = still_fails
        self._progress = progress
        self._tried: set[bytes] = set()
        self._given = case
        self._best = Case(case.module.clone(), case.arguments, case.grid, case.identities)
        self._best.module.name_uniquely()  # sites name instructions
        self._size = self._measure(self._best, math.inf)

    def run(self, initial: Sequence[Transformation]) -> Case:
        """Coarse transformations come first, since the predicate costs less on a smaller case."""
        start = self._best
        coarse = (removal.REMOVE, removal.DROP_OUTPUTS, inlining.INLINE, inlining.loop_starts(self._run_seconds))
        with contextlib.suppress(_TimeUp):
            self._round(initial)
            while self._round(coarse) or self._round(_FINE_GRAINED):
                pass
        return self._given if self._best is start else self._best

    def _round(self, transformations: Sequence[Transformation]) -> bool:
        before = self._best
        for transformation in transformations:
            self._sweep(transformation)
        return self._best is not before

    def _sweep(self, transformation: Transformation) -> None:
        """Edit all sites at once, then each half of them, each quarter, and so on."""
        sites = transformation.sites(self._best)
        group = len(sites) if transformation.in_groups else 1
        while group:
            first = 0
            while first < len(sites):
                if self._attempt(transformation, sites[first : first + group]):
                    sites = transformation.sites(self._best)
                else:
                    first += group
            group = 0 if group == 1 else (min(group, len(sites)) + 1) // 2

    def _attempt(self, transformation: Transformation, sites: Sequence[Any]) -> bool:
        self._check_time()
        try:
            editor = CaseEditor(self._best, self._run_seconds)
            transformation.edit(editor, sites)
            candidate = editor.finish()
            if not 0 < _work(candidate) <= self._size.work or not self._is_new(candidate):
                return False
            size = self._measure(candidate, _SPARE_TRIPS + self._size.trips)
            if size >= self._size or (size.trips == math.inf and self._size.trips < math.inf):
                return False
            self._check_time()
            if not self._still_fails(candidate):
                return False
        except HloError:
            return False
        self._best, self._size = candidate, size
        if self._progress:
            self._progress(candidate)
        return True

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise _TimeUp

    def _is_new(self, case: Case) -> bool:
        digest = hashlib.sha256(case.module.to_text().encode(errors="surrogateescape"))
        for argument in case.arguments:
            digest.update(argument.tobytes())
        known = digest.digest() in self._tried
        self._tried.add(digest.digest())
        return not known

    def _measure(self, case: Case, trip_limit: float) -> _Size:
        try:
            trips: float = case.trips(trip_limit, self._run_seconds).total()
        except HloError:
            trips = math.inf
        entry, nbytes = case.module.entry, sum(instr.shape.nbytes for instr in case.module.instructions())
        return _Size(_work(case), trips, case.instruction_count, len(entry.root.shape.arrays()), nbytes)


def _work(case: Case) -> int:
    work: dict[Computation, int] = {}
    for computation in case.module.computations():
        own = sum(not isinstance(instr.op, _PLUMBING) for instr in computation)
        work[computation] = own + sum(work[callee] for callee in computation.callees())
    return work[case.module.entry]
