"""Linux, with glibc or musl."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from hlo_tools.system.posix import Posix

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # the numbers on x86-64
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Linux(Posix):
    loads_elf = True
    libraries_survive_fork = Posix.can_fork

    def core_count(self) -> int:
        return len(os.sched_getaffinity(0))

    def cpu_quota(self) -> float:
        from hlo_tools.system.cgroups import cpu_quota

        return cpu_quota(Path("/proc/self"))

    def memory_bytes(self) -> int:
        limits = [super().memory_bytes()]
        for path in _MEMORY_LIMITS:
            with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                limits.append(int(Path(path).read_text()))
        return min(limits)

    def cache_sizes(self) -> tuple[int, int]:
        return cache_sizes_in(_CACHES)

    def enable_amx(self) -> bool:
        """Linux ends a process that uses the tile registers without having asked for them."""
        return not _libc().syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))

    def other_cores(self) -> set[int]:
        return os.sched_getaffinity(0) - {_libc().sched_getcpu()}

    def pin_thread(self, cores: set[int]) -> None:
        if cores:  # os.sched_setaffinity would hold the GIL while this thread moves. A refusal does no harm.
            mask = sum(1 << core for core in cores).to_bytes(max(cores) // 64 * 8 + 8, "little")
            _libc().sched_setaffinity(0, ctypes.c_size_t(len(mask)), mask)

    def die_on_close(self, socket: int) -> None:
        """By SIGIO, which only Linux takes as fatal."""
        fcntl.fcntl(socket, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(socket, fcntl.F_SETFL, os.O_ASYNC)

    def export_symbols(self, symbols: Mapping[bytes, int]) -> None:
        from hlo_tools.system.elf_symbols import shared_object

        with contextlib.suppress(OSError):
            with open("/proc/self/exe", "rb") as python:  # `sys.executable` may be a script
                image = shared_object(symbols, python.read(64))
            file = os.memfd_create("symbols")  # it stays open: the loader knows a library by its path
            os.write(file, image)
            ctypes.CDLL(f"/proc/self/fd/{file}", ctypes.RTLD_GLOBAL)


def cache_sizes_in(folder: Path) -> tuple[int, int]:
    """From a processor's folder in sysfs."""
    sizes, threads = {1: 0, 2: 0}, {1: 1, 2: 1}
    for number in range(3):  # L1 data, L1 instructions and L2 come first
        entry = folder / f"index{number}"
        with contextlib.suppress(OSError, ValueError):
            if (entry / "type").read_text().strip() != "Instruction":
                level = int((entry / "level").read_text())
                sizes[level] = int((entry / "size").read_text().strip().removesuffix("K")) * 1024
                threads[level] = int((entry / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count() or 1
    # The hardware threads that share an L1 cache are one core.
    return sizes[1], sizes[2] // max(1, threads[2] // threads[1])


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
