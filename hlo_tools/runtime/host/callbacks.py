"""Calls back into the Python program that made a module, if it is there: it is not when a dump is run."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import TOKEN, TupleShape
from hlo_tools.ir.sources import metadata_of
from hlo_tools.ir.types import Array
from hlo_tools.runtime.feeds import Callbacks

_TARGET = re.compile(r"xla_(?:\w+_)?python_\w*callback\w*")  # with or without ffi, partitioned and buffer
_INDEX = re.compile(r"\bindex\s*=\s*(\d{1,9})\b")


def is_callback(instr: Instruction) -> bool:
    """A plug-in may register the target, and then it is an ordinary custom call."""
    if not isinstance(instr.op, ops.CustomCall) or not _TARGET.fullmatch(instr.op.custom_call_target):
        return False
    from hlo_tools.runtime.host.libraries import FOREIGN_TARGETS

    return instr.op.custom_call_target not in FOREIGN_TARGETS


class CallbackSite:
    """One instruction's call. Each method takes the callbacks of the run, and the array leaves of the operands."""

    def __init__(self, instr: Instruction[ops.CustomCall]) -> None:
        self.writes_results = "_buffer_" in instr.op.custom_call_target
        self._instr, self._index = instr, _INDEX.search(instr.backend_config)
        self._operands = TupleShape(x.shape for x in instr.operands)

    def values(self, callbacks: Callbacks | None, operands: Sequence[Array]) -> list[Array]:
        copies = [np.array(x, order="C") for x in operands]  # the function may keep them
        if self.writes_results:
            from hlo_tools.runtime.host.c_buffers import shared_leaves

            shared, shapes = (
                shared_leaves(self._instr.op, self._operands, self._instr.shape),
                self._instr.shape.arrays(),
            )
            results = [copies[shared[n]] if n in shared else np.zeros(x.dims, x.dtype) for n, x in enumerate(shapes)]
            self.write(callbacks, copies, results)
            return results
        if callbacks is None or self._index is None:
            raise reached_error(self._instr)
        arrays = iter(copies)
        given = [None if leaf is TOKEN else next(arrays) for _, leaf in self._operands.leaves()]
        pairs = zip(self._instr.shape.leaves(), callbacks.call(int(self._index[1]), given), strict=True)
        return [np.array(value, order="C") for (_, leaf), value in pairs if leaf is not TOKEN]

    def write(self, callbacks: Callbacks | None, operands: Sequence[Array], results: Sequence[Array]) -> None:
        """For a callback that `writes_results`. A result that is an alias must have its operand's memory."""
        if callbacks is None or self._index is None:
            raise reached_error(self._instr)
        callbacks.call_on_buffers(int(self._index[1]), operands, results)


def reached_error(instr: Instruction[ops.CustomCall]) -> UnsupportedError:
    """For a run that has come to a callback whose result is used."""
    fields = metadata_of(instr)
    source = f" at {fields['source_file']}:{fields.get('source_line', '?')}" if "source_file" in fields else ""
    return UnsupportedError(
        f"the run reached %{instr.name} ({instr.op.custom_call_target}{source}), which calls back into the Python "
        "program that made the module, and its result is used",
        place=instr.place,
        hint="if it reports a failed check, as Equinox's error_if does, run with real arguments (--inputs, or a "
        "snapshot); otherwise take the callback out of the function, and dump it again",
    )
