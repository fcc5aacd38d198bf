"""The user's program as the interestingness test of a reduction, as with `--script` of XLA's hlo_bisect."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable

from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.reproducer import write_reproducer
from hlo_tools.errors import HloError
from hlo_tools.system import SYSTEM


def script_predicate(script: str, *, seconds: float | None = None) -> Callable[[Case], bool]:
    """Runs `SCRIPT FILE`, with the arguments beside FILE as an .npz. A nonzero exit status means that it fails.

    A run that takes more than `seconds` is ended, and raises HloError, since it has given no answer.
    """
    program = os.path.abspath(script) if os.path.isfile(script) else shutil.which(script)
    if program is None:
        raise HloError(f"cannot find the script {script}")
    if not os.access(program, os.X_OK):
        raise HloError(f"the script {script} is not executable", hint="run chmod +x on it")

    def still_fails(case: Case) -> bool:
        with tempfile.TemporaryDirectory(prefix="hlo_bisect.") as folder:
            files = write_reproducer(case, folder, [program], inputs_flag=False)
            return _exit_status([program, str(files.module)], seconds) != 0

    return still_fails


def _exit_status(words: list[str], seconds: float | None) -> int:
    hidden = subprocess.DEVNULL
    try:
        process = subprocess.Popen(words, stdin=hidden, stdout=hidden, stderr=hidden, start_new_session=True)
    except OSError as error:
        raise HloError(f"cannot run {words[0]}: {error.strerror}", hint="does it start with a #! line?") from None
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise HloError(f"{words[0]} did not finish within {seconds:g} s") from None
    finally:
        if process.returncode is None:  # a timeout or Ctrl-C: end what the script has started, too
            SYSTEM.kill_group(process)
            process.wait()
