"""Making the calls of typed FFI handlers native steps, on the program's own buffers, as the program is loaded."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hlo_tools.errors import HloError
from hlo_tools.ir.shapes import TOKEN
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.runtime.feeds import RunContext
from hlo_tools.runtime.ffi.api import api
from hlo_tools.runtime.ffi.sites import RUN_WORDS, run_words
from hlo_tools.runtime.program import Action, Program, Slot, Space, Step

if TYPE_CHECKING:
    from hlo_tools.runtime.ffi.sites import Site


class HandlerSteps:
    """`program` is the given one with each of those host calls replaced. It holds addresses, so it cannot be stored.

    `sites` has the handlers by the number of the host call. A step returns that number only if its handler has failed.
    The slots are those that `call_step` in ffi/api.ll takes.
    """

    def __init__(self, program: Program[Any], sites: Mapping[int, Site]) -> None:
        self.sites, self._run_slot = sites, len(program.table)
        self.user_data_slot = self._run_slot + RUN_WORDS - 1
        table = [*program.table, *[_number(0)] * RUN_WORDS]
        self._first_slots: dict[int, int] = {}
        for number, site in sites.items():
            site.instantiate()
            arrays = map(program.table.__getitem__, itertools.count(program.host_calls[number - 1].slot))
            first = self._first_slots[number] = len(table)
            table += [_number(site.address), _number(0), _number(first - self._run_slot)]
            table += [_number(0) if leaf is TOKEN else next(arrays) for leaf in site.leaves]
        *steps, last = map(self._step, program.steps)
        end = Step(Action.CALL, self._run_slot, api().addresses["end_run"])
        self.program = replace(program, steps=[*steps, end, last], table=table)

    def begin_run(self, table: Array, context: RunContext, device: int, grid: Grid) -> None:
        """Without this, a run has an id of its own and no user data, and is on the only device."""
        table[self._run_slot : self._run_slot + RUN_WORDS] = run_words(context, device, grid)

    def failure(self, number: int, table: Array) -> HloError:
        return self.sites[number].failure(int(table[self._first_slots[number] + 1]))

    def _step(self, step: Step) -> Step:
        if step.action != Action.RETURN or step.target not in self.sites:
            return step
        assert isinstance(step.target, int)
        return Step(Action.ATTEMPT, self._first_slots[step.target], api().addresses["call_step"], step.target)


def _number(value: int) -> Slot:
    return Slot(Space.NUMBER, value)
