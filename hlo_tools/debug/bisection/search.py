"""Binary search for the first step of a compilation that is wrong, around steps that cannot be judged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlo_tools.debug.bisection.findings import Blame, Finding, Skipped, Step
from hlo_tools.debug.bisection.oracle import Judge
from hlo_tools.errors import HloError, InternalError
from hlo_tools.ir.module import Module


class Stage(NamedTuple):
    """A step, and how to get the module as it was after it. That raises InternalError if the step itself fails."""

    step: Step
    module: Callable[[], Module]


class Change(NamedTuple):
    """The modules on either side of a wrong step."""

    right: Module
    wrong: Module


def place_blame(finding: Finding, stages: Sequence[Stage], judge: Judge) -> Change | None:
    """Fill in which step is to blame for a wrong result of the whole compilation. With none, it is the backend."""
    low, high = -1, len(stages)  # the input is right, and what the backend makes of the last step is wrong
    right, wrong = judge.case.module, None
    unjudged: set[int] = set()
    while between := [i for i in range(low + 1, high) if i not in unjudged]:
        # The last step comes first: it alone tells a pass from the backend.
        probe = between[-1 if high == len(stages) else len(between) // 2]
        try:
            module = stages[probe].module()
            if judge.mismatches(judge.outputs_of(module)):
                high, wrong = probe, module
            else:
                low, right = probe, module
            finding.steps_compared += 1
        except HloError as error:
            unjudged.add(probe)
            finding.skipped.append(Skipped(stages[probe].step, error.message))
        except InternalError:
            high, wrong = probe, None
    finding.last_right = stages[low].step if low >= 0 else None
    finding.suspects = [stage.step for stage in stages[low + 1 : high]]
    if high < len(stages):
        finding.blame, finding.step = Blame.PASS, stages[high].step
    else:
        finding.blame = Blame.UNPLACED if finding.suspects else Blame.BACKEND
    return Change(right, wrong) if wrong else None
