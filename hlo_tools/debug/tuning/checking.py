"""Whether a variant gives the results of the untuned module."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from hlo_tools.backend.schedules import Schedule
from hlo_tools.debug.differential.compare import Bounds, compare
from hlo_tools.debug.tuning.trials import Trial, Tunable
from hlo_tools.ir.types import Array
from hlo_tools.platforms.autotune.rounding import schedule_reorders


class Agreement(enum.Enum):
    SAME_BITS = enum.auto()
    CLOSE = enum.auto()
    DIFFERENT = enum.auto()


class Checker:
    def __init__(self, untuned: Trial) -> None:
        self._expected = _results(untuned)

    def agreement(self, trial: Trial) -> Agreement:
        actual = _results(trial)
        if len(actual) == len(self._expected) and all(map(_have_same_bits, actual, self._expected)):
            return Agreement.SAME_BITS
        return Agreement.DIFFERENT if compare(actual, self._expected, Bounds()) else Agreement.CLOSE


def _results(trial: Trial) -> Sequence[Array]:
    trial.reload()  # the state of `rng` starts again
    return trial.optimized.subject.workload.results(trial.executable)


def _have_same_bits(x: Array, y: Array) -> bool:
    """No pass or kernel keeps the payload of a NaN."""
    if x.shape != y.shape or x.tobytes() == y.tobytes():
        return x.shape == y.shape
    with np.errstate(invalid="ignore"):
        is_number = x == x
        return np.array_equal(is_number, y == y) and x[is_number].tobytes() == y[is_number].tobytes()


def reorders(kernel: Tunable, schedule: Schedule) -> bool:
    return schedule_reorders(kernel.fusions[0], schedule, kernel.default)
