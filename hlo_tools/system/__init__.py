"""All that differs between operating systems. The rest of the package asks `SYSTEM`."""

import os
import sys

from hlo_tools.system.base import System


def _this_system() -> System:
    name: str = sys.platform
    if name == "linux":
        from hlo_tools.system.linux import Linux

        return Linux()
    if name == "darwin":
        from hlo_tools.system.macos import MacOS

        return MacOS()
    if name == "win32":
        from hlo_tools.system.windows import Windows

        return Windows()
    if hasattr(os, "fork"):
        from hlo_tools.system.posix import Posix

        return Posix()
    return System()


SYSTEM = _this_system()
