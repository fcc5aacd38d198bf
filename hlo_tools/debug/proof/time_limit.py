"""One time limit for all the stages of a proof."""

from __future__ import annotations

import time


class OutOfTimeError(Exception):
    """It is no HloError, so that nothing which handles a failed run mistakes it for one."""


class TimeLimit:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def check(self) -> None:
        if time.monotonic() >= self._end:
            raise OutOfTimeError

    def at_most(self, seconds: float) -> TimeLimit:
        return TimeLimit(min(seconds, self.left))
