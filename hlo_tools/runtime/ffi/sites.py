"""One instruction's call of a handler: its attributes, its buffers and the state that it keeps between runs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.ffi_attributes import read_ffi_attributes
from hlo_tools.ir.shapes import TOKEN, Shape, TupleShape
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed.devices import Device, Grid
from hlo_tools.runtime.feeds import RunContext
from hlo_tools.runtime.ffi.api import api
from hlo_tools.runtime.ffi.records import STAGES, Records
from hlo_tools.runtime.host.c_buffers import CustomCallSite, Staging

RUN_WORDS = 5  # of api.ll's %Run
_NO_RUN = [0, 0, -1, -1, 0]  # what the instantiate stage sees


class Site:
    """`address` is that of api.ll's %Site. `leaves` has the operands and then the results, with their tokens."""

    def __init__(self, stages: Mapping[str, int], call: CustomCallSite) -> None:
        self._target, self._staging = call.op.custom_call_target, Staging(call)
        operands, results = _leaves(self._staging.operands), _leaves(self._staging.result)
        self.leaves = operands + results
        self.takes_plain_arrays = self._staging.is_plain
        records = self._records = Records()
        state, handlers = [0, 0, 0], [stages.get(stage, 0) for stage in STAGES]
        buffers = [len(operands), len(results), records.buffers(self.leaves), records.enums([1] * len(self.leaves))]
        attributes = records.attributes(read_ffi_attributes(call.config))
        self.address = records.words([*state, api().table, *handlers, *buffers, *attributes])
        self._is_instantiated, self._instantiating = False, threading.Lock()
        weakref.finalize(self, _delete_state, self.address, records).atexit = False

    def instantiate(self) -> None:
        """Once. The constructor does not, since a compilation makes a site just to see that it can."""
        with self._instantiating:
            if not self._is_instantiated:
                self._call(_NO_RUN, [0] * len(self.leaves), 0, 0)
                self._is_instantiated = True

    def run(self, values: Sequence[Array], context: RunContext, device: Device) -> list[Array]:
        """Call the handler from Python, on copies that are laid out as it expects."""
        self.instantiate()
        inputs, outputs = self._staging.buffers(values)
        arrays = iter(inputs + outputs)
        addresses = [0 if leaf is TOKEN else next(arrays).ctypes.data for leaf in self.leaves]
        self._call(run_words(context, device.id, device.grid), addresses, 1, len(STAGES) - 1)
        return self._staging.values(outputs)

    def failure(self, error: int) -> HloError:
        """It frees the handler's error."""
        return HloError(f"the custom-call target {self._target!r} failed: {api().take_error(error)}")

    def _call(self, run: list[int], addresses: list[int], first_stage: int, last_stage: int) -> None:
        words = np.array(run + addresses, np.int64)
        run_at, addresses_at = words.ctypes.data, words.ctypes.data + RUN_WORDS * words.itemsize
        if error := api().call_stages(self.address, run_at, addresses_at, first_stage, last_stage):
            raise self.failure(error)


def run_words(context: RunContext, device: int, grid: Grid) -> list[int]:
    return [context.id, device, *grid, context.user_data]


def _leaves(shape: Shape) -> list[Shape]:
    return [leaf for _, leaf in TupleShape([shape]).leaves()]


def _delete_state(site: int, keeps_it_alive: Records) -> None:
    api().delete_state(site)
