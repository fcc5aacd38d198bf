"""What Linux, macOS and the BSDs have in common."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from hlo_tools.system.base import System

if TYPE_CHECKING:
    from subprocess import Popen


class Posix(System):
    runs_generated_code = True
    can_fork = hasattr(os, "fork")

    def memory_bytes(self) -> int:
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (AttributeError, OSError, ValueError):  # the first name is an extension, which a sandbox may lack
            return super().memory_bytes()

    def at_fork(self, **handlers: Callable[[], object]) -> None:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(**handlers)

    def kill_group(self, process: Popen[bytes]) -> None:
        import signal

        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def is_in_foreground(self) -> bool:
        for stream in range(3):
            with contextlib.suppress(OSError):
                return os.tcgetpgrp(stream) == os.getpgrp()
        return False

    def forbid_core_files(self) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    @contextlib.contextmanager
    def folder_lock(self, folder: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
