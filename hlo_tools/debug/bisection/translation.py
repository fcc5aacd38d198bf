"""A guard against blaming XLA for our own translation: XLA never sees the user's file, but what we make of it.

If no one pass is to blame, the module that XLA was handed is verified and interpreted. In it Shardy's annotations have
become GSPMD's, so StableHLO input is also compiled as it stands, as JAX would have it compiled:

- If only our translation fails, the verdict is `clean`, with a warning.
- If only the text is wrong after a pass or fails to compile, that is the fault, and the reproducer is the whole text.
- If only the text is refused, crashes as it runs, or is wrong in the backend, the verdict is `clean`, with a warning.
- If both fail, the fault is that of the translated module, with a warning if they fail in different ways.
"""

from __future__ import annotations

from hlo_tools.debug.bisection.compilers import CompilerUnderTest
from hlo_tools.debug.bisection.findings import Blame, CompilationStep, Finding
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.errors import HloError, InternalError, PlatformCrash
from hlo_tools.ir.module import Module
from hlo_tools.ir.verifier import verify

_STEP = CompilationStep("our translation for XLA")


def check_translation(finding: Finding, compiler: CompilerUnderTest, oracle: Oracle) -> Module | None:
    """Take the blame if the module that XLA is handed cannot be made, is invalid or is wrong. Gives a wrong one."""
    try:
        translated = compiler.translated(oracle.case.module)
    except InternalError:
        translated = None
    except (HloError, PlatformCrash):  # XLA's own, as it was asked what it lacks
        return None
    if translated and not _is_valid(translated):
        translated = None
    if translated and (finding.failure or not _differs(translated, oracle)):
        return None
    finding.blame, finding.step, finding.suspects = Blame.TRANSLATION, _STEP, []
    return translated


def _is_valid(module: Module) -> bool:
    try:
        verify(module)
    except HloError:
        return False
    return True


def _differs(module: Module, oracle: Oracle) -> bool:
    try:
        return bool(oracle.mismatches(oracle.outputs_of(module)))
    except HloError:
        return False
