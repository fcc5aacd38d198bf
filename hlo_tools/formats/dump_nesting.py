"""Which pass is behind a dumped step, where XLA's pipelines are nested.

A pass may run a pipeline of its own: `spmd-partitioning` does its work, and then runs `spmd-cleanup`. The first dump
that shows its work is then the one at the start of that pipeline, whose name does not mention the pass.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from hlo_tools.formats.dump_folder import DumpedStep

REJECTED_AFTER = re.compile(r"^Failed after (.+)$", re.MULTILINE)  # what a pipeline adds to its verifier's error


def responsible_passes(steps: Sequence[DumpedStep]) -> list[str | None]:
    """For each step, the pass that made whatever has changed since the step before, if it was one pass."""
    names = [step.after for step in steps]
    nested: list[tuple[int, DumpedStep]] = []  # the start of each open pipeline, outermost first
    for position, step in enumerate(steps):
        if step.pipeline is None:
            continue
        pipelines = [start.pipeline for _, start in nested]
        depth = pipelines.index(step.pipeline) if step.pipeline in pipelines else len(nested)
        if step.after is None:
            nested[depth:] = [(position, step)]
            continue
        inner = nested[depth + 1 :]  # these ran within the pass that has now ended, or before it
        if all(start.pipeline != step.after for _, start in inner):  # or else that pass is itself a pipeline
            for start, _ in inner:
                names[start] = step.after
        del nested[depth + 1 :]
    return names


def unfinished_passes(steps: Sequence[DumpedStep]) -> list[DumpedStep]:
    """Of a compilation that stopped, the step before each pass that had started and not ended, outermost first.

    There must be a dump after every pass, even one that changed nothing.
    """
    latest: list[DumpedStep] = []  # of each open pipeline
    for step in steps:
        if step.pipeline is not None:
            if step.after is not None and latest:
                latest.pop()
            if step.before is not None:
                latest.append(step)
    return latest
