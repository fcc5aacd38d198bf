"""Windows, where all runs that needs no generated code."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

from hlo_tools.system.base import System

assert sys.platform == "win32"  # on other systems mypy skips what follows

_MEMORY_STATUS_BYTES = 64


class Windows(System):
    def memory_bytes(self) -> int:
        status = (ctypes.c_uint64 * 8)(_MEMORY_STATUS_BYTES)  # a MEMORYSTATUSEX: its size, then the physical memory
        return status[1] if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else super().memory_bytes()

    def inheriting(self, sockets: Sequence[int]) -> dict[str, Any]:
        import subprocess

        for handle in sockets:
            os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(sockets)})}
