"""The threads on which LLVM works while Python goes on emitting."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

_R = TypeVar("_R")


class CompilerThreads(Executor):
    """Once the main thread has ended, Python's pools refuse work, and cannot even be imported. Other threads and
    `atexit` handlers may still compile, so their work is then done at once, on the caller's thread."""

    def __init__(self, count: int, *, on_other_cores: bool = False) -> None:
        self._pool: Executor | None = None
        with suppress(RuntimeError):
            from concurrent.futures.thread import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(count, "llvm", _stay_on, (_other_cores() if on_other_cores else set(),))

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


def _other_cores() -> set[int]:
    """Those that this thread may use and is not running on. Empty if the system does not tell."""
    if not hasattr(os, "sched_getaffinity"):
        return set()
    return os.sched_getaffinity(0) - {_libc().sched_getcpu()}


def _stay_on(cores: set[int]) -> None:
    """Linux tends to wake a thread on the core that woke it, and takes longer to move it than a small module takes."""
    if cores:  # os.sched_setaffinity would hold the GIL while this thread moves. A refusal does no harm.
        mask = sum(1 << core for core in cores).to_bytes(max(cores) // 64 * 8 + 8, "little")
        _libc().sched_setaffinity(0, ctypes.c_size_t(len(mask)), mask)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
