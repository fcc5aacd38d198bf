"""Binary search for the first step of a compilation that is wrong, skipping steps that cannot be interpreted."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlo_tools.debug.bisection.findings import Blame, CompilationStep, Finding, Skipped
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.errors import HloError, InternalError
from hlo_tools.ir.module import Module


class Checkpoint(NamedTuple):
    """A step, and how to get the module as it was after it. That raises InternalError if the step itself fails."""

    step: CompilationStep
    module: Callable[[], Module]


class ModulePair(NamedTuple):
    """The modules on either side of a wrong step."""

    right: Module
    wrong: Module


def place_blame(finding: Finding, checkpoints: Sequence[Checkpoint], oracle: Oracle) -> ModulePair | None:
    """Fill in which step is to blame for a wrong result of the whole compilation. With none, it is the backend."""
    hangs = finding.failure is not None and finding.failure.timed_out
    judge = oracle.impatient() if hangs else oracle

    def is_wrong(module: Module) -> bool:
        start = time.monotonic()
        try:
            return bool(judge.mismatches(judge.outputs_of(module)))
        except HloError:
            if hangs and time.monotonic() - start >= judge.seconds:
                return True
            raise

    change = first_wrong_step(finding, oracle.case.module, checkpoints, is_wrong)
    return None if hangs else change


def first_wrong_step(
    finding: Finding, given: Module, checkpoints: Sequence[Checkpoint], is_wrong: Callable[[Module], bool]
) -> ModulePair | None:
    """A step that fails is wrong. One for which `is_wrong` raises HloError is skipped."""
    low, high = -1, len(checkpoints)  # the input is right, and what the backend makes of the last step is wrong
    right, wrong = given, None
    skipped: set[int] = set()
    while between := [i for i in range(low + 1, high) if i not in skipped]:
        # The last step comes first: if it is right, the backend is at fault.
        probe = between[-1 if high == len(checkpoints) else len(between) // 2]
        try:
            module = checkpoints[probe].module()
            if is_wrong(module):
                high, wrong = probe, module
            else:
                low, right = probe, module
            finding.steps_compared += 1
        except HloError as error:
            skipped.add(probe)
            finding.skipped.append(Skipped(checkpoints[probe].step, error.message))
        except InternalError:
            high, wrong = probe, None
    finding.last_right = checkpoints[low].step if low >= 0 else None
    finding.suspects = [checkpoint.step for checkpoint in checkpoints[low + 1 : high]]
    if high < len(checkpoints):
        finding.blame, finding.step = Blame.PASS, checkpoints[high].step
    else:
        finding.blame = Blame.UNPLACED if finding.suspects else Blame.BACKEND
    return ModulePair(right, wrong) if wrong else None
