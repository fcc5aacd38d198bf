"""What an attempt at a proof ends with."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from hlo_tools.ir.types import Array


class Outcome(enum.Enum):
    PROVED = "proved"
    REFUTED = "refuted"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Counterexample:
    """Arguments on which the interpreter gave different results, and one element that differs."""

    arguments: tuple[Array, ...]  # the arrays of the entry parameters, depth first
    result: int  # the position among the arrays of the result, depth first
    index: tuple[int, ...]
    first: Array  # that element of each module's result, with rank 0
    second: Array
    of_sizes: bool = False  # whether `first` and `second` are instead the result's sizes, which are dynamic


@dataclass(frozen=True)
class Verdict:
    """`reason` is a phrase for users. There is a counterexample if and only if the outcome is REFUTED."""

    outcome: Outcome
    reason: str = ""
    counterexample: Counterexample | None = None
