"""Getting back the arguments that a call donated, without copying them before every call.

This is checkpointing with replay. A training step is given its own last results, so one copy of those and the other
arguments of the steps since then are enough to compute them again.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hlo_tools.errors import UnsupportedError
from hlo_tools.watch import arrays, internals

if TYPE_CHECKING:
    from hlo_tools.ir.types import Array
    from hlo_tools.watch.program import Program

    _Source = Array | int | None  # a copy, a position among the results of the step before, or out of reach

_RUN_TIME_PER_COPY_TIME = 30  # so that checkpoints cost about 3%
_MOST_STEPS = 1000


class _Step(NamedTuple):
    program: Program
    sources: list[_Source]


class History:
    """Of the calls of one function. `keep` comes before a call, and `advance` or `clear` after it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.steps: list[_Step] = []
        self._kept: dict[int, _Source] = {}  # for the present call, by the id of the argument
        self._results: dict[int, tuple[int, weakref.ref[Any]]] = {}  # of the last step, by their id
        self._spare_seconds = 0.0  # until the next checkpoint
        self._spare_bytes = 0

    def keep(self, donated: Sequence[Any]) -> None:
        start, copied = time.perf_counter(), 0
        for x in donated:
            if (position := self._position(x)) is not None:
                self._kept[id(x)] = position
            elif id(x) not in self._kept and internals.is_array(x) and not x.is_deleted():
                self._kept[id(x)] = arrays.host_copy(x)
                copied += x.nbytes
        if self.steps:
            self._spare_bytes -= copied
        else:  # this is a checkpoint, and the steps after it may hold as much again
            self._spare_bytes += copied
            self._spare_seconds += _RUN_TIME_PER_COPY_TIME * (time.perf_counter() - start)

    def is_kept(self, argument: Any) -> bool:
        return id(argument) in self._kept

    @property
    def is_in_use(self) -> bool:
        return bool(self._kept)

    def advance(self, program: Program, arguments: Sequence[Any], results: Sequence[Any], seconds: float) -> None:
        """Add the call that has ended as a step, or else make the next one a checkpoint."""
        known = [self._kept[id(x)] if id(x) in self._kept else self._position(x) for x in arguments]
        types = program.executable.argument_types
        missing = [i for i, source in enumerate(known) if source is None]
        self._spare_seconds -= seconds
        self._spare_bytes -= sum(types[i].size * types[i].dtype.itemsize for i in missing if types[i] is not None)
        is_worth_it = self._spare_seconds > 0 and self._spare_bytes >= 0 and len(self.steps) < _MOST_STEPS
        if not (is_worth_it and program.can_replay and all(types[i] is not None for i in missing)):
            return self.clear()
        for i in missing:
            known[i] = arrays.host_copy(arguments[i], types[i].dtype)
        self.steps.append(_Step(program, known))
        self._kept = {}
        self._results = {id(x): (i, weakref.ref(x)) for i, x in enumerate(results) if internals.is_array(x)}

    def arguments(self, program: Program, arguments: Sequence[Any]) -> list[Array]:
        """On the host and without tokens, as they were before the call that has just ended."""
        results: list[Any] = []
        for step in self.steps:
            results = step.program.replay([results[x] if isinstance(x, int) else x for x in step.sources])
        values = []
        for x, aval in zip(arguments, program.executable.argument_types, strict=True):
            if aval is not None:
                source = self._kept.get(id(x))
                value = results[source] if isinstance(source, int) else source if self.is_kept(x) else x
                values.append(arrays.host_copy(value, aval.dtype) if value is not source else source)
        if any(x is None for x in values):
            raise UnsupportedError("parts of its arguments are in other processes")
        return values  # type: ignore[return-value]

    def _position(self, x: Any) -> int | None:
        found = self._results.get(id(x))
        return found[0] if found and found[1]() is x else None
