"""The steps of one of our own pipelines: each pass that changes the module, and each rewrite within it."""

from __future__ import annotations

import contextlib
import math
from functools import partial

from hlo_tools.debug.bisection.findings import CompilationStep
from hlo_tools.debug.bisection.search import Checkpoint
from hlo_tools.errors import InternalError
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.passes.limit import Limit
from hlo_tools.passes.registry import Pass
from hlo_tools.platforms.platform import Platform


class Recorder(Limit):
    def __init__(self) -> None:
        super().__init__(math.inf)
        self.steps: list[CompilationStep] = []
        self.running: list[CompilationStep] = []  # those of the pass that has started last

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        super().before_pass(pass_, module)
        self.running = [CompilationStep(f"step {self.count} ({pass_.name})", pass_.name, limit=self.count)]
        return True

    def before_rewrite(self, rule: str, instr: Instruction) -> bool:
        super().before_rewrite(rule, instr)
        name = self.running[0].pass_name
        self.running.append(CompilationStep(f"step {self.count} ({name}: {rule})", name, rule, instr.name, self.count))
        return True

    def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
        self.steps += self.running if changed else []
        self.running = []


def checkpoints_of(platform: Platform, module: Module, options: Options) -> list[Checkpoint]:
    """No module is kept: each is made by running the pipeline again, as far as its step."""
    recorder = Recorder()
    with contextlib.suppress(Exception):  # if a pass fails, the search finds the step at which it does
        platform.optimize(module, options, [recorder])
    steps = recorder.steps + recorder.running
    return [Checkpoint(step, partial(replay, platform, module, options, step.limit or 0)) for step in steps]


def replay(platform: Platform, module: Module, options: Options, limit: int) -> Module:
    """The module after the first `limit` steps."""
    try:
        return platform.optimize(module, options, [Limit(limit)])
    except Exception as error:
        raise InternalError(f"a pass failed: {error}") from error
