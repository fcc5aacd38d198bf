"""Forking while other threads are inside this package.

A child has only the thread that forked, so a lock that another held stays held for ever: ours, LLVM's, or the one that
Python keeps for each module while it is imported. So a fork waits until other threads have left the code that takes
them. `hlo_tools` imports this at once, since hooks that are registered during a fork come too late for it.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from hlo_tools.system import SYSTEM

_POLL_SECONDS = 0.002
_STALLED_SECONDS = 2.0  # threads that use no CPU for so long wait for something, perhaps for the fork itself

_gate = threading.RLock()  # held by a fork, so that no new work starts
_busy: dict[int, Callable[[], float]] = {}  # the CPU clock of each thread that a fork must wait for
_leaf_locks: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
_held: dict[int, ExitStack] = {}  # by each thread that is forking


@contextmanager
def delaying_forks(*, is_helper: bool = False) -> Iterator[None]:
    """A helper works for a thread that is already in here, so it must not queue behind a fork that waits for that."""
    if (thread := threading.get_ident()) in _busy:
        yield
        return
    try:
        with nullcontext() if is_helper else _gate:
            _busy[thread] = _cpu_clock()
        yield
    finally:
        _busy.pop(thread, None)


def hold_during_forks(lock: Any, *, by_finalisers: bool = False) -> None:
    """For a lock that is also taken outside `delaying_forks`. Finalisers run under any other, so theirs come last."""
    _leaf_locks[lock] = by_finalisers


def _cpu_clock() -> Callable[[], float]:
    with suppress(AttributeError, OSError):  # not every system has one for each thread
        return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
    return lambda: time.process_time() // 0.5  # coarse, for it counts the polling too


def _readings() -> dict[int, float]:
    """Of the other threads' clocks."""
    readings = {}
    for thread, clock in _busy.copy().items():
        with suppress(OSError):  # it has just ended
            readings[thread] = clock()
    readings.pop(threading.get_ident(), None)
    return readings


def _wait_for_other_threads() -> None:
    last, changed = dict[int, float](), time.monotonic()
    while (now := _readings()) and time.monotonic() - changed < _STALLED_SECONDS:
        if now != last:
            last, changed = now, time.monotonic()
        time.sleep(_POLL_SECONDS)


@contextmanager
def _lending_the_logging_lock() -> Iterator[None]:
    """The hook of `logging` runs before ours if it was imported later, and most imports need the lock that it takes.

    If it is imported in the meantime, its hook will release the lock after the fork without having taken it.
    """
    is_owed = "logging" not in sys.modules
    with suppress(KeyError, AttributeError, RuntimeError):  # its hook has not run
        sys.modules["logging"]._lock.release()
        is_owed = True
    try:
        yield
    finally:
        if is_owed and (lock := getattr(sys.modules.get("logging"), "_lock", None)):
            lock.acquire()


def _before_fork() -> None:
    held = _held[threading.get_ident()] = ExitStack()
    with _lending_the_logging_lock():
        held.enter_context(_gate)
        _wait_for_other_threads()
    for lock in sorted(_leaf_locks, key=_leaf_locks.__getitem__):
        held.enter_context(lock)


def _after_fork() -> None:
    if held := _held.pop(threading.get_ident(), None):
        held.close()


def _in_child() -> None:
    was_busy = threading.get_ident() in _busy
    _busy.clear()
    if was_busy:
        _busy[threading.get_ident()] = _cpu_clock()
    _after_fork()


SYSTEM.at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
