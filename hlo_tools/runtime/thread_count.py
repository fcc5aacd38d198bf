"""How many threads this process may keep busy."""

from __future__ import annotations

import math
import os
import re
from functools import cache

from hlo_tools.errors import HloError
from hlo_tools.system import SYSTEM

MOST_THREADS = 1024

_share = MOST_THREADS
_cpu_quota = cache(SYSTEM.cpu_quota)


def allowed_threads() -> int:
    """What a variable asks for, or else the cores and their quota. Schedules are chosen for this many."""
    if text := os.environ.get("HLO_TOOLS_THREADS", "").strip():
        if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MOST_THREADS:
            raise HloError(f"HLO_TOOLS_THREADS must be a number from 1 to {MOST_THREADS}, not {text!r}")
        return int(text)
    for name in ("PJRT_NPROC", "NPROC"):
        if re.fullmatch(r"[-+]?[0-9]{1,9}", text := os.environ.get(name, "").strip()):
            return min(max(int(text), 1), MOST_THREADS)  # XLA too takes 0 for 1
        if text and name != "NPROC":  # other programs use that name, in their own ways
            raise HloError(f"{name} must be a number of threads, not {text!r}")
    return math.ceil(min(SYSTEM.core_count(), _cpu_quota(), MOST_THREADS))


def thread_count() -> int:
    """The size of the thread pool, and a bound on the threads of the compiler and of LAPACK."""
    return min(allowed_threads(), _share)


def share_cores(processes: int) -> None:
    """For one of several workers that run at the same time."""
    global _share
    _share = max(allowed_threads() // processes, 1)
