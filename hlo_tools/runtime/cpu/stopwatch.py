"""Timing each kernel of a real run, from native code."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.runtime.cpu.native import address_of


class Reading(NamedTuple):
    seconds: float
    calls: int


class Stopwatch:
    """The %Stopwatch of program.ll. A profiled program calls `lap` after each kernel. It serves one run at a time."""

    def __init__(self, timed: Sequence[str]) -> None:
        self._timed = timed
        self._words = np.zeros((2 + len(timed), 2), np.int64)  # its own fields, and counter 0 for the time between runs
        self._words[0, 0] = time.CLOCK_MONOTONIC
        self.address = address_of(self._words)

    def take_readings(self) -> dict[str, Reading]:
        """By name, for each instruction that ran since they were last taken."""
        counters = zip(self._timed, self._words[2:].tolist(), strict=True)
        self._words[1:] = 0
        return {name: Reading(nanoseconds / 1e9, calls) for name, (nanoseconds, calls) in counters if calls}
