"""Tuning Python's garbage collector and thread switching for as long as a compilation is under way.

These settings belong to the whole process. They are changed only where no one else can feel it: in the process of a
command, or while the program has no thread but the one that compiles.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hlo_tools._forks import delaying_forks

HELPER_PREFIX = "hlo_tools "  # of the names of our own threads, which only work for some other thread

_YOUNG_OBJECTS = 2_000_000  # most of what a compiler allocates stays in use, so collecting often finds little
_SWITCH_SECONDS = 5e-5  # a thread waits this long for the GIL after each of its many calls into LLVM
_MANY_IMPORTS = 30

_tuning = threading.Lock()
_is_command = False


def claim_process() -> None:
    """For a command or its worker, all of whose threads are ours."""
    global _is_command
    _is_command = True


def has_process_to_itself() -> bool:
    """`threading` does not know the threads that C code has started, but they have frames."""
    if _is_command:
        return True
    known = threading.enumerate()
    helpers = {x.ident for x in known if x.name.startswith(HELPER_PREFIX)}
    return {*sys._current_frames(), *(x.ident for x in known)} - helpers <= {threading.get_ident()}


@contextmanager
def tuned_for_compiling() -> Iterator[None]:
    """Of such blocks that overlap, the first changes the settings and restores them. Forks wait for them all."""
    with delaying_forks():
        if _tuning.locked() or not has_process_to_itself() or not _tuning.acquire(blocking=False):
            yield
            return
        thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
        try:
            gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG_OBJECTS))
            sys.setswitchinterval(_SWITCH_SECONDS)
            yield
        finally:
            gc.set_threshold(*thresholds)
            sys.setswitchinterval(interval + 5e-7)  # Python rounds it down to microseconds
            _tuning.release()


@contextmanager
def loading_code() -> Iterator[None]:
    """For work that makes no garbage, and on first use imports much. The collector never examines what that made."""
    before = len(sys.modules)
    with tuned_for_compiling():
        yield
        if len(sys.modules) > before + _MANY_IMPORTS:
            promote_young_objects()


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes very many objects and no garbage."""
    if pauses := gc.isenabled() and has_process_to_itself():
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


def collect_while_idle() -> None:
    """Make now the collection that would come as soon as the thresholds are restored."""
    if _tuning.locked() and gc.isenabled() and gc.get_threshold()[0]:
        gc.collect(0)


def promote_young_objects() -> None:
    """Move all objects to the oldest generation unexamined. Imports make many that live as long as the process."""
    if has_process_to_itself() and not gc.get_freeze_count():  # or else this would thaw what the program has frozen
        gc.freeze()
        gc.unfreeze()
