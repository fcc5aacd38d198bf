"""Binary search for the first step of a compilation that is wrong, skipping steps that cannot be interpreted."""

from __future__ import annotations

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
    low, high = -1, len(checkpoints)  # the input is right, and what the backend makes of the last step is wrong
    right, wrong = oracle.case.module, None
    skipped: set[int] = set()
    while between := [i for i in range(low + 1, high) if i not in skipped]:
        # The last step comes first: if it is right, the backend is at fault.
        probe = between[-1 if high == len(checkpoints) else len(between) // 2]
        try:
            module = checkpoints[probe].module()
            if oracle.mismatches(oracle.outputs_of(module)):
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
