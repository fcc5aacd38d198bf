"""Ctrl-C during a proof. z3's own handler may lose it, and so does Python if it comes in a destructor of z3's."""

from __future__ import annotations

import _thread
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import FrameType

import z3

_POLL_SECONDS = 0.01


@contextmanager
def interrupts_outside_z3() -> Iterator[None]:
    """A handler that is not Python's own is left as it is."""
    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _raise_or_put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _raise_or_put_off(number: int, frame: FrameType | None) -> None:
    if frame is None or frame.f_globals.get("__package__") != "z3":
        raise KeyboardInterrupt
    threading.Timer(_POLL_SECONDS, _thread.interrupt_main).start()


def check_interruptibly(solver: z3.Solver) -> z3.CheckSatResult:
    """On another thread, so that this one can take the signal. The solver must have `ctrl_c` off."""
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(solver.check)
        try:
            while not status.done():
                wait([status], _POLL_SECONDS)
        finally:
            while not status.done():  # z3 forgets an interruption that comes before it has begun
                solver.interrupt()
                wait([status], _POLL_SECONDS)
    return status.result()
