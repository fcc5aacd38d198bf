"""What a trace of NaNs and infinities finds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from hlo_tools.ir.graph import Instruction


class CallFrame(NamedTuple):
    caller: Instruction
    iteration: int | None  # of a loop, from 0


class ValueRange(NamedTuple):
    """What an operand held, where no single element of it made the result."""

    low: float  # of the finite elements, or of their magnitudes if they are complex
    high: float
    not_finite: int


@dataclass(frozen=True)
class NanOrigin:
    """One element that is not finite, at the instruction that made it so."""

    instr: Instruction
    frames: tuple[CallFrame, ...]  # the calls and loops around it, outermost first
    index: tuple[int, ...]
    value: complex
    operands: tuple[complex | ValueRange, ...]
    cause: NanOrigin | None  # for a NaN that was made of an infinity, where that came from


@dataclass(frozen=True)
class NanFinding:
    """An instruction whose NaNs or infinities reach the outputs, with the first element that does."""

    origin: NanOrigin
    outputs: dict[str, int]  # such as "result 0", with the number of elements that it makes non-finite there
