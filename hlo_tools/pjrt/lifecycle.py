"""Forks and the end of the process, while other threads compile or run."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hlo_tools.pjrt.native import native

_ARRIVAL_SECONDS = 0.05  # in which a thread that is dispatching gets to its next run


class _Compilations:
    """A compilation takes locks, in LLVM too, that a child would inherit as held. So a fork waits for them all."""

    def __init__(self) -> None:
        self.use_clients_threads = False  # whether any has come on a thread that Python did not start
        self._reset()
        os.register_at_fork(before=self._wait, after_in_parent=self._release, after_in_child=self._reset)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        self.use_clients_threads |= isinstance(threading.current_thread(), threading._DummyThread)
        ticket = object()
        try:
            with self._starting:
                self._threads[ticket] = threading.get_ident()
            yield
        finally:
            self._threads.pop(ticket, None)

    def _wait(self) -> None:
        self._starting.acquire()  # none starts from now on
        while set(self._threads.values()) - {threading.get_ident()}:
            time.sleep(0.005)

    def _release(self) -> None:
        self._starting.release()

    def _reset(self) -> None:
        self._starting = threading.RLock()
        self._threads: dict[object, int] = {}


compilations = _Compilations()


@atexit.register
def _stop_other_threads() -> None:
    """See `outwait_exit` in python.ll."""
    others = [x for x in threading.enumerate() if x.daemon and not isinstance(x, threading._DummyThread)]
    if others and hasattr(native, "globals"):
        native.globals.exiting_thread = threading.get_ident()
        time.sleep(_ARRIVAL_SECONDS)
