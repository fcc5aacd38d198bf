"""Tuning Python's garbage collector and thread switching for as long as a compilation is under way."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 2_000_000  # most of what a compiler allocates stays in use, so collecting often finds little
_SWITCH_SECONDS = 5e-5  # a thread waits this long for the GIL after each of its many calls into LLVM
_MANY_IMPORTS = 30

_owner = threading.Lock()


@contextmanager
def tuned_for_compiling() -> Iterator[None]:
    """Of compilations that overlap, the first changes the settings and restores them."""
    if not _owner.acquire(blocking=False):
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
        _owner.release()


@contextmanager
def loading_code() -> Iterator[None]:
    """For work that makes no garbage, and on first use imports much. The collector never examines what that made."""
    before = len(sys.modules)
    with tuned_for_compiling():
        yield
        if len(sys.modules) > before + _MANY_IMPORTS:
            promote_young_objects()


def collect_while_idle() -> None:
    """Make now the collection that would come as soon as the thresholds are restored."""
    if gc.isenabled() and gc.get_threshold()[0]:
        gc.collect(0)


def promote_young_objects() -> None:
    """Move all objects to the oldest generation unexamined. Imports make many that live as long as the process."""
    if not gc.get_freeze_count():  # or else this would thaw what the program has frozen
        gc.freeze()
        gc.unfreeze()
