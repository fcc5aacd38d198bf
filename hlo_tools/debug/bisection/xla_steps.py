"""The steps of XLA's pipeline, for a wrong result and for a compilation that fails."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache, partial

from hlo_tools.debug.bisection.findings import Blame, CompilationStep, Finding
from hlo_tools.debug.bisection.repair import repair_dump
from hlo_tools.debug.bisection.search import Checkpoint
from hlo_tools.errors import HloError
from hlo_tools.formats.dump_nesting import REJECTED_AFTER
from hlo_tools.ir.module import Module
from hlo_tools.ir.verifier import verify
from hlo_tools.platforms.xla.passes import PassStep

# XLA's import goes through StableHLO, whose conversions have faults of their own.
_OUTSIDE_ANY_PASS = ("import", "pipeline-start", "optimizations")
_PARTITIONED = re.compile(r"^ENTRY \S+_spmd ", re.MULTILINE)


def checkpoints_in(steps: Sequence[PassStep]) -> list[Checkpoint]:
    @cache
    def first_partitioned() -> Module | None:
        """The only steps that still say how the result is split are the partitioner's own."""
        return next((step.load() for step in steps if _PARTITIONED.search(step.text)), None)

    def load(step: PassStep) -> Module:
        module = step.load()
        repair_dump(module, first_partitioned())
        return module

    return [Checkpoint(_named(n, step.pipeline, step.name), partial(load, step)) for n, step in enumerate(steps)]


def place_failure(finding: Finding, steps: Sequence[PassStep], running: tuple[str, str] | None) -> None:
    """Fill in where a compilation failed, given its steps, and the pipeline and the pass that it did not finish.

    XLA verifies after some passes only, so a pass may fail on a module that an earlier one has broken.
    """
    checkpoints = checkpoints_in(steps)
    labels = [checkpoint.step for checkpoint in checkpoints]
    is_rejected = bool(REJECTED_AFTER.search(finding.crash or ""))
    if steps and not (running or is_rejected):
        finding.blame, finding.last_right = Blame.BACKEND, labels[-1]
        return
    valid = len(steps)
    while valid and _is_invalid(checkpoints[valid - 1]):
        valid -= 1
    if not valid:  # our verifier is no judge of this module, if it refuses even what XLA started from
        valid = len(steps)
    if valid == len(steps) and is_rejected:
        valid -= 1  # XLA's verifier ran after the last change
    guilty = labels[valid] if 0 <= valid < len(steps) else _named(len(steps), *(running or ("", "import")))
    finding.blame, finding.step, finding.last_right = Blame.PASS, guilty, labels[valid - 1] if valid > 0 else None
    if running and not is_rejected and guilty.pass_name != running[1]:
        finding.remarks.append(f"XLA fails in {running[1]}, on a module that is invalid since {guilty.label}")


def _is_invalid(checkpoint: Checkpoint) -> bool:
    try:
        verify(checkpoint.module())
    except HloError:
        return True
    return False


def _named(number: int, pipeline: str, name: str) -> CompilationStep:
    where = f"{pipeline}: " if pipeline else ""
    return CompilationStep(f"step {number} ({where}{name})", None if name in _OUTSIDE_ANY_PASS else name)
