"""Calls back into the Python program that made a module, which is not there when a dump is run."""

from __future__ import annotations

import re

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sources import metadata_of

_TARGET = re.compile(r"xla_(?:\w+_)?python_\w*callback\w*")  # with or without ffi, partitioned and buffer


def is_callback(instr: Instruction) -> bool:
    """A plug-in may register the target, and then it is an ordinary custom call."""
    if not isinstance(instr.op, ops.CustomCall) or not _TARGET.fullmatch(instr.op.custom_call_target):
        return False
    from hlo_tools.runtime.host.libraries import FOREIGN_TARGETS

    return instr.op.custom_call_target not in FOREIGN_TARGETS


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
