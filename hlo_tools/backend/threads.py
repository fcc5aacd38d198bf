"""The threads on which LLVM works while Python goes on emitting."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any, TypeVar

from hlo_tools.system import SYSTEM

_R = TypeVar("_R")


class CompilerThreads(Executor):
    """Once the main thread has ended, Python's pools refuse work, and cannot even be imported. Other threads and
    `atexit` handlers may still compile, so their work is then done at once, on the caller's thread."""

    def __init__(self, count: int, *, on_other_cores: bool = False) -> None:
        self._pool: Executor | None = None
        with suppress(RuntimeError):
            from concurrent.futures.thread import ThreadPoolExecutor

            # Linux tends to wake a thread on the core that woke it, and a small module is done before it moves.
            cores = SYSTEM.other_cores() if on_other_cores else set()
            self._pool = ThreadPoolExecutor(count, "llvm", SYSTEM.pin_thread, (cores,))

    def submit(self, function: Callable[..., _R], /, *args: Any, **named: Any) -> Future[_R]:
        if self._pool:
            with suppress(RuntimeError):
                return self._pool.submit(function, *args, **named)
        done: Future[_R] = Future()
        done.set_result(function(*args, **named))
        return done

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool:
            self._pool.shutdown(wait, cancel_futures=cancel_futures)
