"""Whether a variant gives the results of the untuned module."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from hlo_tools.analysis.reducers import commutative_op, is_idempotent
from hlo_tools.backend.schedules import Schedule
from hlo_tools.debug.differential.compare import Bounds, compare
from hlo_tools.debug.tuning.trials import Trial, Tunable
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Array

_SUMS = (ops.Dot, ops.Convolution, ops.Fft, ops.CustomCall, ops.SelectAndScatter)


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
    """Whether it may round otherwise than the default. A run can miss that, if few results show it."""
    is_other = schedule.summation_order() != kernel.default.summation_order()
    return is_other and any(map(_rounds_by_order, kernel.fusions[0].op.calls))


def _rounds_by_order(instr: Instruction) -> bool:
    if not any(leaf.type.is_inexact for x in (instr, *instr.operands) for leaf in x.shape.arrays()):
        return False
    if isinstance(instr.op, ops.Reduce | ops.ReduceWindow | ops.Scatter):
        return not is_idempotent(commutative_op(instr.op.to_apply))
    return isinstance(instr.op, _SUMS)
