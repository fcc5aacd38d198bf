"""Trying passes in a fork first, since one that hangs or ends the process would take the bisection with it."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable
from functools import partial

from hlo_tools.debug.bisection.failures import CompileCrash
from hlo_tools.debug.bisection.findings import CompilationStep
from hlo_tools.debug.bisection.rewrites import Recorder
from hlo_tools.errors import PlatformCrash
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.passes.registry import Pass
from hlo_tools.platforms.isolation.child import Child, call_host
from hlo_tools.platforms.platform import Platform

_pending: list[Callable[[], object]] = []  # a fork inherits it, so neither the module nor a plug-in's pass need pickle


class PassCrash(CompileCrash):
    """One of our passes, or a plug-in's, hung, or ended the process."""

    step: CompilationStep | None = None
    last_right: CompilationStep | None = None


class _Progress:
    def __init__(self) -> None:
        self.step: CompilationStep | None = None
        self.last_right: CompilationStep | None = None

    def start(self, step: CompilationStep, last_right: CompilationStep | None) -> None:
        self.step, self.last_right = step, last_right


class _Reporter(Recorder):
    def before_pass(self, pass_: Pass, module: Module) -> bool:
        super().before_pass(pass_, module)
        call_host("start", self.running[0], self.steps[-1] if self.steps else None)
        return True


def try_passes(platform: Platform, module: Module, options: Options, seconds: float) -> None:
    """Raise PassCrash unless the platform's passes come to an end. An exception is left for the real run to raise."""
    child, progress = Child("the passes", forked=True), _Progress()
    _pending.append(partial(platform.optimize, module, options, [_Reporter()]))
    try:
        child.call(_run_pending, timeout=seconds if seconds < math.inf else None, host=progress)
    except PlatformCrash as crash:
        failure = PassCrash(f"compiling {module.name}: {crash}", crash.timed_out)
        failure.step, failure.last_right = progress.step, progress.last_right
        raise failure from None
    finally:
        _pending.pop()
        child.close()


def _run_pending() -> None:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        _pending[-1]()
