"""Recognising a reduce-window that is a cumulative reduction, which is how JAX writes `cumsum` and its kin."""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.analysis.reducers import Monoid, monoid_of
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Instruction

_SHORT = 8  # up to this length, reducing each window separately costs less than a kernel of its own
_SHORT_IN_ORDER = 32  # likewise for any other reducer; this far, it also need not associate


class CumulativeReduction(NamedTuple):
    """Each result reduces the elements along `dimension` up to its own, or from its own on if `is_reverse`."""

    dimension: int
    is_reverse: bool
    monoid: Monoid | None  # only if it does not matter how often the initial value is combined into a result


def scan_of(instr: Instruction) -> CumulativeReduction | None:
    if not isinstance(instr.op, ops.ReduceWindow) or len(instr.operands) != 2:
        return None
    moving = [(d, window) for d, window in enumerate(instr.op.window) if window != WindowDim(1)]
    if len(moving) != 1:
        return None
    ((d, window),) = moving
    length = instr.operands[0].array.dims[d]
    if window not in (WindowDim(length, low=length - 1), WindowDim(length, high=length - 1)):
        return None
    monoid = monoid_of(instr.op.to_apply)
    if monoid and not monoid.may_repeat(instr.operands[1]):
        monoid = None
    return CumulativeReduction(d, window.high > 0, monoid) if length > (_SHORT if monoid else _SHORT_IN_ORDER) else None
