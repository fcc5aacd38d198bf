"""Getting back the arguments that a call donated, without copying them before every call.

This is checkpointing with replay. A training step is given its own last results, so one copy of those and the other
arguments of the steps since then are enough to compute them again.

Host callbacks are muted in a replay. A call that cannot be replayed, since it writes to a reference or takes data from
a callback, has its donated arguments copied every time.
"""

from __future__ import annotations

import itertools
import operator
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hlo_tools.errors import UnsupportedError
from hlo_tools.watch import arrays, internals

if TYPE_CHECKING:
    from hlo_tools.ir.types import Array
    from hlo_tools.watch.compilation import Compilation

    _Source = Array | int | None  # a copy, a position among the results of the step before, or out of reach

_RUN_TIME_PER_COPY_TIME = 50  # so that checkpoints cost about 2%
_MOST_STEPS = 1000


class _Step(NamedTuple):
    compilation: Compilation
    sources: list[_Source]


class History:
    """Of the calls of one function. `keep` comes before a call, and `advance` or `clear` after it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.steps: list[_Step] = []
        self._kept: dict[int, _Source] = {}  # for the present call, by the id of the argument
        self._results: list[weakref.ref[Any]] = []  # of the last step
        self._positions: dict[int, _Source] = {}  # by id, of those among them that lived when the present call began
        self._spare_seconds = 0.0  # until the next checkpoint
        self._spare_bytes = 0

    def keep(self, donated: Sequence[Any]) -> None:
        """This and `advance` run for hundreds of arrays in each step, so their usual work is left to builtins."""
        if not self._kept:
            self._positions = dict(zip(map(id, map(operator.call, self._results)), itertools.count()))
        start, copied, ids = time.perf_counter(), 0, list(map(id, donated))
        self._kept |= {x: self._positions[x] for x in self._positions.keys() & ids}
        for x in () if self._kept.keys() >= set(ids) else donated:
            if id(x) not in self._kept and internals.is_array(x) and not x.is_deleted():
                self._kept[id(x)] = arrays.host_copy(x) if x.is_fully_addressable else None
                copied += x.nbytes
        if self.steps:
            self._spare_bytes -= copied
        else:  # this is a checkpoint, and the steps after it may hold as much again
            self._spare_bytes += copied
            self._spare_seconds += _RUN_TIME_PER_COPY_TIME * (time.perf_counter() - start)

    def is_kept(self, argument: Any) -> bool:
        return id(argument) in self._kept

    def had_nans(self, inf: bool) -> bool:
        """Whether the copies show that the donated arguments have had some since the checkpoint."""
        sources = [*self._kept.values(), *(x for step in self.steps for x in step.sources)]
        return any(arrays.count_special(x, inf) for x in sources if x is not None and not isinstance(x, int))

    @property
    def is_in_use(self) -> bool:
        return bool(self._kept)

    def advance(
        self, compilation: Compilation, arguments: Sequence[Any], results: Sequence[Any], seconds: float
    ) -> None:
        """Add the call that has ended as a step, or else make the next one a checkpoint."""
        if not compilation.can_replay:
            return self.clear()
        known = list(map((self._positions | self._kept).get, map(id, arguments)))
        types = compilation.executable.argument_types
        missing = [i for i, source in enumerate(known) if source is None]
        self._spare_seconds -= seconds
        self._spare_bytes -= sum(types[i].size * types[i].dtype.itemsize for i in missing)
        if self._spare_seconds <= 0 or self._spare_bytes < 0 or len(self.steps) >= _MOST_STEPS:
            return self.clear()
        for i in missing:
            known[i] = arrays.host_copy(arguments[i], types[i].dtype)
        self.steps.append(_Step(compilation, known))
        self._kept = {}
        self._results = list(map(weakref.ref, results))

    def arguments(self, compilation: Compilation, arguments: Sequence[Any]) -> list[Array]:
        """On the host and without tokens, as they were before the call that has just ended."""
        results: list[Any] = []
        for step in self.steps:
            results = step.compilation.replay([results[x] if isinstance(x, int) else x for x in step.sources])
        values = []
        for x, aval in zip(arguments, compilation.executable.argument_types, strict=True):
            if aval is not None:
                source = self._kept.get(id(x))
                value = results[source] if isinstance(source, int) else source if self.is_kept(x) else x
                values.append(arrays.host_copy(value, aval.dtype) if value is not source else source)
        if any(x is None for x in values):
            raise UnsupportedError("parts of its arguments are in other processes")
        return values  # type: ignore[return-value]
