"""Whether a call made the NaNs that it returned, or only passed them on."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.interpreting import deadline
from hlo_tools.debug.nans.findings import NanFinding
from hlo_tools.debug.nans.trace import RECEIVERS, is_nan, not_finite, trace_on_devices
from hlo_tools.debug.reduction.reproducer import Reproducer, write_reproducer
from hlo_tools.debug.watch.findings import Call
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sources import metadata_of
from hlo_tools.options import Options
from hlo_tools.plugins.loading import plugin_flags
from hlo_tools.runtime.feeds import Feeds


class Verdict(NamedTuple):
    origins: list[NanFinding]  # earliest first
    doubt: str = ""  # why there are none
    only_passed_on: bool = False  # the origins are arguments and constants


def blame(call: Call, inf: bool, seconds: float) -> Verdict:
    """HloError if the call may have only passed its NaNs on, and that cannot be told."""
    was_given_some = any(np.any((not_finite if inf else is_nan)(x)) for x in call.arguments)
    try:
        devices = _case(call).devices
        found = trace_on_devices(devices, call.arguments, Feeds(), only_nans=not inf, watch=deadline(seconds))
    except (HloError, MemoryError) as error:
        reason = error.message if isinstance(error, HloError) else "the interpreter ran out of memory"
        if was_given_some:
            raise HloError(reason) from None
        return _unplaced(reason)
    except KeyboardInterrupt:  # whoever tires of a long trace still gets the call
        if was_given_some:
            raise
        return _unplaced("the trace was interrupted")
    if not found:
        hint = "an overflow or a subnormal that depends on the backend, or a fault of it, which --check looks for"
        return Verdict([], f"The interpreter makes none from these arguments. Suspect {hint}.")
    made = [x for x in found if not isinstance(x.origin.instr.op, (ops.Parameter, ops.Constant, *RECEIVERS))]
    if not made and not was_given_some:
        made = [x for x in found if np.isnan(x.origin.value) and failed_primitive(x.origin.instr)]
    if not made and all(isinstance(x.origin.instr.op, RECEIVERS) for x in found):
        made = found  # no device sent any, so a collective's own arithmetic made them
    return Verdict(made or found, only_passed_on=not made)


def _unplaced(reason: str) -> Verdict:
    return Verdict([], f"No argument has any, but the instruction is not known: {reason}.")


def failed_primitive(instr: Instruction) -> str | None:
    """The name of the primitive, if this is a constant from its lowering rather than one that the program wrote.

    Such a NaN says that there is no answer, as from a Cholesky factorisation or an index out of range.
    """
    name = metadata_of(instr).get("op_name")
    if not isinstance(instr.op, ops.Constant) or not name or instr.parent is None:
        return None
    parts = (x for x in instr.parent if isinstance(x.op, ops.Select | ops.Gather))
    return name.rpartition("/")[2] if any(metadata_of(x).get("op_name") == name for x in parts) else None


def save(call: Call, folder: Path) -> Reproducer:
    return write_reproducer(_case(call), folder, ["run-hlo-module", "--trace_nan", *plugin_flags()])


def _case(call: Call) -> Case:
    return Case.of(call.module, call.arguments, Options())
