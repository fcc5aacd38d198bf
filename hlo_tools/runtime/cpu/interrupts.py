"""Interruptible runs. Python handles Ctrl-C on its main thread, and only while that is not in native code."""

from __future__ import annotations

import threading
from collections.abc import Callable

_POLL_SECONDS = 0.05  # a signal that another thread receives does not wake the main one
_JOIN_SECONDS = 0.3


def run_interruptibly(work: Callable[[], None], stop: Callable[[], None]) -> None:
    """Do the work on a thread of its own, and wait for it here. If the wait is interrupted, call `stop`.

    Native code sees a request to stop between two tasks. A task that is very long ends by itself after we have left,
    so `work` must hold on to all the memory that it uses.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    done = threading.Event()
    errors: list[BaseException] = []

    def attempt() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    thread = threading.Thread(target=attempt, name="hlo_tools run", daemon=True)
    try:
        thread.start()
        while not done.wait(_POLL_SECONDS):
            pass
    except BaseException:
        stop()
        done.wait(_JOIN_SECONDS)
        raise
    thread.join()  # until then it refers to the results, whose memory could not be recycled
    if errors:
        raise errors.pop()
