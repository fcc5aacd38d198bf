"""The threads on which LLVM works while Python goes on emitting."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from hlo_tools._forks import delaying_forks
from hlo_tools._tuning import HELPER_PREFIX
from hlo_tools.system import SYSTEM

_R = TypeVar("_R")


class CompilerThreads(Executor):
    """At most `count` threads. With none, or if none can start, work is done at once on the caller's thread.

    Python's own pool will not do: it refuses work once the main thread has ended, and while a fork waits for us.
    """

    def __init__(self, count: int, *, on_other_cores: bool = False) -> None:
        # Linux tends to wake a thread on the core that woke it, and takes longer to move it than a small module takes.
        self._cores = SYSTEM.other_cores() if on_other_cores and count else set()
        self._count = count
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()

    def submit(self, function: Callable[..., _R], /, *args: Any, **named: Any) -> Future[_R]:
        future: Future[_R] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if len(self._threads) < min(self._count, len(self._unfinished)):
            self._start_thread()
        if self._threads:
            self._queue.put(partial(_fulfil, future, partial(function, *args, **named)))
        else:
            future.set_result(function(*args, **named))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for future in self._unfinished.copy() if cancel_futures else ():
            future.cancel()
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=f"{HELPER_PREFIX}llvm")
        try:
            thread.start()
        except RuntimeError:  # Python is shutting down, or the system has no more threads
            self._count = len(self._threads)
        else:
            self._threads.append(thread)

    def _serve(self) -> None:
        SYSTEM.pin_thread(self._cores)
        while job := self._queue.get():
            with delaying_forks(is_helper=True):
                job()


def _fulfil(future: Future[_R], work: Callable[[], _R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
