"""The interface to an operating system, with the answers for one that offers nothing beyond portable Python."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from subprocess import Popen


class System:
    runs_generated_code = False  # our runtime needs POSIX threads, and LLVM's JIT linker ELF or Mach-O
    loads_elf = False
    can_fork = False
    libraries_survive_fork = False  # whether a child can go on using the system's own libraries

    # The machine

    def core_count(self) -> int:
        """How many cores this process may use."""
        return os.cpu_count() or 1

    def cpu_quota(self) -> float:
        """How many cores' worth of time a container grants this process, if that is limited."""
        return float("inf")

    def memory_bytes(self) -> int:
        """The machine's memory, or the container's share of it. If it is not known, all that can be addressed."""
        return sys.maxsize

    def cache_sizes(self) -> tuple[int, int]:
        """The bytes of L1 data cache and of L2 cache for each core. 0 if unknown."""
        return 0, 0

    def enable_amx(self) -> bool:
        """Ask for the use of x86's tile registers, and tell whether it was granted."""
        return False

    # Threads

    def other_cores(self) -> set[int]:
        """Those that this thread may use and is not running on. Empty if the system does not tell."""
        return set()

    def pin_thread(self, cores: set[int]) -> None:
        """Keep the calling thread on these cores, where that can be asked for. An empty set changes nothing."""

    # Processes

    def at_fork(self, **handlers: Callable[[], object]) -> None:
        """As `os.register_at_fork`."""

    def inheriting(self, sockets: Sequence[int]) -> dict[str, Any]:
        """The arguments by which `Popen` hands these sockets to its process, under the same numbers."""
        return {"pass_fds": sockets}

    def die_on_close(self, socket: int) -> None:
        """Have the kernel end this process when the other end closes, if it can. No thread of ours needs to run."""

    def kill_group(self, process: Popen[bytes]) -> None:
        """End a process that leads a session of its own and, where they can be found, those that it has started."""
        process.kill()

    def is_in_foreground(self) -> bool:
        """Whether Ctrl-C at the terminal reaches this process, and so its children too."""
        return True

    def forbid_core_files(self) -> None:
        """For a process whose crashes are expected."""

    # Files and libraries

    def folder_lock(self, folder: str) -> contextlib.AbstractContextManager[None]:
        """Keeps out other processes that ask for the same lock, where the file system has locks."""
        return contextlib.nullcontext()

    def export_symbols(self, symbols: Mapping[bytes, int]) -> None:
        """Let libraries that are loaded from now on find these addresses by name, where that can be done."""
