"""macOS."""

from __future__ import annotations

import ctypes

from hlo_tools.system.posix import Posix


class MacOS(Posix):
    def cache_sizes(self) -> tuple[int, int]:
        """Of Apple's cores these are the performance cores, which share L2 caches."""
        l1, l2 = (self.sysctl(f"hw.perflevel0.{x}") or self.sysctl(f"hw.{x}") for x in ("l1dcachesize", "l2cachesize"))
        return l1, l2 // (self.sysctl("hw.perflevel0.cpusperl2") or 1)

    def sysctl(self, name: str) -> int:
        """0 if the system has no such value."""
        value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
        read = ctypes.CDLL(None).sysctlbyname
        failed = read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return 0 if failed else value.value
