"""Forks and the end of the process, while other threads compile or run."""

from __future__ import annotations

import atexit
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from hlo_tools._forks import delaying_forks
from hlo_tools.pjrt.native import native
from hlo_tools.system import SYSTEM

_ARRIVAL_SECONDS = 0.05  # in which a thread that is dispatching gets to its next run
_LONGEST_WAIT_SECONDS = 10


class _Compilations:
    def __init__(self) -> None:
        self.use_clients_threads = False  # whether any has come on a thread that Python did not start
        self._tickets: set[object] = set()
        SYSTEM.at_fork(after_in_child=self._tickets.clear)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        self.use_clients_threads |= isinstance(threading.current_thread(), threading._DummyThread)
        self._tickets.add(ticket := object())
        try:
            with delaying_forks():
                yield
        finally:
            self._tickets.discard(ticket)

    @property
    def are_under_way(self) -> bool:
        return bool(self._tickets)


compilations = _Compilations()


def _places(threads: Sequence[threading.Thread]) -> list[tuple[FrameType, int]]:
    """The current instruction of each of these threads that is inside JAX."""
    frames = sys._current_frames()
    innermost = (frames[thread.ident] for thread in threads if thread.ident in frames)
    return [(frame, frame.f_lasti) for frame in innermost if _is_in_jax(frame)]


def _is_in_jax(innermost: FrameType) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("jax.") for frame, _ in traceback.walk_stack(innermost))


@atexit.register
def _stop_other_threads() -> None:
    """See `outwait_exit` in python.ll. A thread that is tracing or compiling gets the time to reach its run."""
    others = [x for x in threading.enumerate() if x.daemon and not isinstance(x, threading._DummyThread)]
    if not others or not hasattr(native, "globals"):
        return
    native.globals.awaits_threads, native.globals.exiting_thread = True, threading.get_ident()
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    try:
        while time.monotonic() < deadline:
            before, was_compiling = _places(others), compilations.are_under_way
            time.sleep(_ARRIVAL_SECONDS)
            if _places(others) == before and not (was_compiling or compilations.are_under_way):
                break
    finally:
        native.globals.awaits_threads = False
