"""Telling a gain from noise: paired samples, and a bound on their median."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

from hlo_tools.debug.tuning.trials import Clock, Timing, Trial

MARGIN = 0.01  # a smaller gain is not worth an entry
_ERROR_OF_MEDIAN = 1.4826 * 1.2533  # from the median absolute deviation, for normal noise


def alternate(clock: Clock, challenger: Trial, incumbent: Trial, pairs: int) -> list[tuple[Timing, Timing]]:
    """In the order ABBA, so that neither a drift nor going first favours one side."""
    samples = []
    for number in range(pairs):
        step = -1 if number % 2 else 1
        first, second = [clock.sample(trial) for trial in (challenger, incumbent)[::step]][::step]
        samples.append((first, second))
    return samples


@dataclass
class Evidence:
    """Logarithms of the challenger's time over the incumbent's. Medians ignore a run that the machine interrupted."""

    logs: list[float] = field(default_factory=list)

    def add(self, challenger: float, incumbent: float) -> None:
        self.logs.append(math.log(challenger / incumbent) if min(challenger, incumbent) > 0 else 0.0)

    @property
    def ratio(self) -> float:
        return math.exp(statistics.median(self.logs))

    def bound(self, errors: float) -> float:
        """The ratio, moved by that many standard errors."""
        middle = statistics.median(self.logs)
        spread = statistics.median(abs(x - middle) for x in self.logs)
        return math.exp(middle + errors * _ERROR_OF_MEDIAN * spread / math.sqrt(len(self.logs)))


@dataclass
class Contest:
    """A challenger's way through rounds of samples.

    Of many challengers, some look quick by luck. So the first round only screens them, and does not count afterwards.
    """

    rounds: int = 0
    evidence: Evidence = field(default_factory=Evidence)

    def verdict(self) -> bool | None:
        """After a round: whether it has won, or None if it needs another."""
        self.rounds += 1
        if self.evidence.ratio > 1 - MARGIN * (2 if self.rounds == 1 else 1):
            return False
        if self.rounds == 1:
            self.evidence = Evidence()
        elif self.rounds >= 3 and self.evidence.bound(3) < 1 - MARGIN:
            return True
        return None if self.rounds < 6 else False
