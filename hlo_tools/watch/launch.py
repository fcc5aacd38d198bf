"""Running the user's command line so that each Python in it is watched."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hlo_tools.debug.watch.summary import Summary
from hlo_tools.errors import HloError
from hlo_tools.system import SYSTEM
from hlo_tools.watch import ledger

_STARTUP = Path(__file__).with_name("startup")
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 8  # for the other processes to end after one has found a NaN, and again after they were told to
_CTRL_C_SECONDS = 2


class Outcome(NamedTuple):
    summary: Summary
    code: int  # the program's status, or minus the signal that ended it
    was_stopped: bool  # at a finding
    signal: int | None  # that this process got
    started_python: bool


def watch(program: Sequence[str], settings: ledger.Settings) -> Outcome:
    """The program keeps this process's streams and terminal."""
    with tempfile.TemporaryDirectory(prefix="hlo-watch-", ignore_cleanup_errors=True) as name, _signals() as received:
        folder = Path(name)
        settings.write(folder)
        try:
            process = subprocess.Popen(program, env=_environment(folder), close_fds=False)
        except OSError as error:
            hint = f"name its interpreter too: -- python {program[0]}" if program[0].endswith(".py") else None
            raise HloError(f"cannot run {program[0]}: {error.strerror}", hint=hint) from None
        code = _wait(process, folder, received)
        if refusal := ledger.refusal(folder):
            message, _, hint = refusal.partition("\nhint: ")
            raise HloError(message, hint=hint or None)
        summary, first = ledger.read_summary(folder), next(iter(received), None)
        return Outcome(summary, code, ledger.is_stopping(folder), first, ledger.has_started_python(folder))


def _environment(folder: Path) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, ledger.VARIABLE: str(folder)}


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    """Note them and go on, so that there is a report however the program ends. One that is ignored stays so."""
    received: list[int] = []
    known = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [x for x in known if signal.getsignal(x) != signal.SIG_IGN]
    usual = {x: signal.signal(x, lambda number, frame: received.append(number)) for x in numbers}
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _wait(process: subprocess.Popen[bytes], folder: Path, received: list[int]) -> int:
    passed_on, stop_time, endings = 0, math.inf, [process.terminate, process.kill]
    while not _ends_within(process, _POLL_SECONDS):
        if len(received) > passed_on:
            number, passed_on = received[-1], len(received)
            if number != signal.SIGINT or not SYSTEM.is_in_foreground():  # a terminal sends Ctrl-C to the program too
                _pass_on(process, number)
        if stop_time == math.inf and ledger.is_stopping(folder):
            stop_time = time.monotonic() + _GRACE_SECONDS
        if endings and time.monotonic() > stop_time:
            endings.pop(0)()
            stop_time += _GRACE_SECONDS
    return process.returncode


def _pass_on(process: subprocess.Popen[bytes], number: int) -> None:
    """A SIGINT may have gone to the whole process group, and a second one would cut the program's clean-up short."""
    if number != signal.SIGINT or not _ends_within(process, _CTRL_C_SECONDS):
        process.send_signal(number)


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
