"""All that differs between operating systems. The rest of the package asks `SYSTEM`."""

import os
import sys

from hlo_tools.system.base import System


def _this_system() -> System:
    """By what Python offers, since a sandbox may bear a system's name and lack its calls."""
    if sys.platform == "win32" and os.name == "nt":
        from hlo_tools.system.windows import Windows

        return Windows()
    try:
        from hlo_tools.system.posix import Posix
    except ImportError:
        return System()
    name: str = sys.platform
    if name == "linux" and hasattr(os, "sched_getaffinity"):
        from hlo_tools.system.linux import Linux

        return Linux()
    if name == "darwin":
        from hlo_tools.system.macos import MacOS

        return MacOS()
    return Posix()


SYSTEM = _this_system()
