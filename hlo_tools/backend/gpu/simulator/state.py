"""Generated code that reads and writes the structures of `runtime/cuda/simulator_state.py`."""

from __future__ import annotations

import ctypes

from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Value
from hlo_tools.runtime.cuda.simulator_state import ADDRESS, Fault, GridState


class StructView:
    """A structure at an address, as generated code sees it: `record["field"]` loads, and assigning to that stores."""

    def __init__(self, b: LoopBuilder, layout: type[ctypes.Structure], array: Value, index: Value | int = 0) -> None:
        self._b, self._layout = b, layout
        self.address = b.offset(array, b.index(index) * ctypes.sizeof(layout))

    def __getitem__(self, name: str) -> Value:
        is_address = (name, ADDRESS) in self._layout._fields_
        return self._b.load(self._field(name), PTR if is_address else I64)

    def __setitem__(self, name: str, value: Value | int) -> None:
        self._b.store(self._field(name), self._b.index(value))

    def _field(self, name: str) -> Value:
        return self._b.offset(self.address, getattr(self._layout, name).offset)


def report(b: LoopBuilder, thread: StructView, fault: Fault, site: Value, detail: Value) -> None:
    """Note a fault, unless there has been one. The scheduler stops at the next barrier."""
    grid = StructView(b, GridState, thread["grid"])
    with b.when(b.compare("eq", grid["fault"], Fault.NONE)):
        grid["fault"], grid["fault_site"], grid["fault_detail"] = fault, site, detail
        grid["fault_block"], grid["fault_thread"] = grid["block"], thread["number"]
