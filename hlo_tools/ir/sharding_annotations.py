"""Shardy's priorities and barriers, which no HLO sharding can spell, as frontend attributes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hlo_tools.ir.entries import frontend_text, frontend_values
from hlo_tools.ir.graph import Instruction

_PRIORITIES = "sharding_priorities"
DIRECTIONS = ("NONE", "FORWARD", "BACKWARD", "BOTH")  # of a propagation barrier, by number


def priorities(instr: Instruction) -> list[list[int]]:
    """For each leaf and dimension, the round of propagation in which its split starts to spread. Mostly empty."""
    text = frontend_values(instr.frontend_attributes).get(_PRIORITIES)
    if text is None or not re.fullmatch(r"[\d,;]*", text):
        return []
    return [list(map(int, re.findall(r"\d{1,18}", leaf))) for leaf in text.split(";")]


def set_priorities(instr: Instruction, leaves: Sequence[Sequence[int]]) -> None:
    values = frontend_values(instr.frontend_attributes)
    values.pop(_PRIORITIES, None)
    if any(map(any, leaves)):
        values[_PRIORITIES] = ";".join(",".join(map(str, leaf)) for leaf in leaves)
    instr.frontend_attributes = frontend_text(values)


def allowed_direction(instr: Instruction) -> str | None:
    """Which way shardings may pass, if it is a propagation barrier."""
    found = re.match(r"[0-3]\b", frontend_values(instr.frontend_attributes).get("xla.sdy.allowed_direction", ""))
    return DIRECTIONS[int(found[0])] if found else None
