"""Shardy's constraints, manual computations, priorities and barriers, as GSPMD's custom calls and frontend attributes.

The StableHLO reader and the `shardy-import` pass both write them, and propagation reads them.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.entries import frontend_text, frontend_values
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape, commas
from hlo_tools.sharding.forms import NamedSharding
from hlo_tools.sharding.shardy import AxisNames, manual_tiling, to_gspmd
from hlo_tools.sharding.tiling import Tiling

CONSTRAINT, ENTER, LEAVE = "Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"
DIRECTIONS = ("NONE", "FORWARD", "BACKWARD", "BOTH")  # of a propagation barrier, by number
_PRIORITIES = "sharding_priorities"


def emit_constraint(b: Builder, x: Instruction, sharding: NamedSharding, manual: AxisNames) -> Instruction:
    """`manual` are the axes of the manual computations around it."""
    instr = _emit_marker(b, CONSTRAINT, x, x.shape, sharding, manual)
    set_priorities(instr, [sharding.priorities])
    return instr


def emit_enter(
    b: Builder, x: Instruction, sharding: NamedSharding, shape: Shape, outer: AxisNames, inner: AxisNames
) -> Instruction:
    """From a global array to the local one inside a manual computation. The `inner` manual axes include the `outer`."""
    if shape is TOKEN:
        return x
    return _emit_marker(b, ENTER, _emit_marker(b, CONSTRAINT, x, x.shape, sharding, outer), shape, sharding, inner)


def emit_leave(
    b: Builder, x: Instruction, sharding: NamedSharding, shape: Shape, outer: AxisNames, inner: AxisNames
) -> Instruction:
    """The inverse of `emit_enter`."""
    if shape is TOKEN:
        return x
    return _emit_marker(b, LEAVE, _emit_marker(b, CONSTRAINT, x, x.shape, sharding, inner), shape, sharding, outer)


def _emit_marker(
    b: Builder, target: str, x: Instruction, shape: Shape, sharding: NamedSharding, manual: AxisNames
) -> Instruction:
    instr = b.emit(ops.CustomCall(target), x, shape=shape)
    instr.sharding = to_gspmd(sharding, manual)
    if sharding.open_dimensions:
        instr.backend_config = f"unspecified_dims=[{commas(sharding.open_dimensions)}]"
    return instr


def boundary_tiling(sharding: NamedSharding, manual: AxisNames, shape: Shape) -> Tiling:
    """How a manual computation over these axes cuts a value of this shape into local ones."""
    if isinstance(shape, ArrayShape) and shape.rank != len(sharding.dimensions):
        raise HloError(f"a sharding has {len(sharding.dimensions)} dimensions, but the value is {shape}")
    return manual_tiling(sharding, manual)


def priorities(instr: Instruction) -> Sequence[Sequence[int]]:
    """For each leaf and dimension, the round of propagation in which its split starts to spread. Mostly empty."""
    return _read_priorities(instr.frontend_attributes) if _PRIORITIES in instr.frontend_attributes else ()


@lru_cache(1 << 10)
def _read_priorities(attributes: str) -> tuple[tuple[int, ...], ...]:
    text = frontend_values(attributes).get(_PRIORITIES)
    if text is None or not re.fullmatch(r"[\d,;]*", text):
        return ()
    return tuple(tuple(map(int, re.findall(r"\d{1,18}", leaf))) for leaf in text.split(";"))


def set_priorities(instr: Instruction, leaves: Sequence[Sequence[int]]) -> None:
    values = frontend_values(instr.frontend_attributes)
    values.pop(_PRIORITIES, None)
    if any(map(any, leaves)):
        values[_PRIORITIES] = ";".join(map(commas, leaves))
    instr.frontend_attributes = frontend_text(values)


def allowed_direction(instr: Instruction) -> str | None:
    """Which way shardings may pass, if it is a propagation barrier."""
    found = re.match(r"[0-3]\b", frontend_values(instr.frontend_attributes).get("xla.sdy.allowed_direction", ""))
    return DIRECTIONS[int(found[0])] if found else None
