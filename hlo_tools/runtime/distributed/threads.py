"""The threads that devices run on. Starting one costs more than a small run does, so they are kept for a while."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from hlo_tools._tuning import HELPER_PREFIX
from hlo_tools.system import SYSTEM

_IDLE_SECONDS = 1.0

_Inbox = SimpleQueue[tuple[Callable[[], None], "threading.Lock"]]
_idle: dict[_Inbox, bool] = {}  # whoever removes an inbox from here may put one job in it
SYSTEM.at_fork(after_in_child=_idle.clear)


def on_spare_thread(job: Callable[[], None]) -> threading.Lock:
    """Gives a lock that is held until the job has ended. Raises RuntimeError if no thread can be started."""
    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name=f"{HELPER_PREFIX}device", daemon=True).start()
    running = threading.Lock()
    running.acquire()
    inbox.put((job, running))
    return running


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            job, running = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            if _idle.pop(inbox, False):
                return
            continue
        job()
        del job  # with all the arrays that it refers to
        _idle[inbox] = True
        running.release()
