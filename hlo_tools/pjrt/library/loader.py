"""The plugin as a shared library that exports `GetPjrtApi`, for clients that are not Python.

The library is only a loader. It holds the paths of this Python and of its packages, so it suits only this machine.
"""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from pathlib import Path

from hlo_tools.backend.llvm import machines
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.errors import HloError
from hlo_tools.pjrt.library import elf
from hlo_tools.system import SYSTEM

_C_LIBRARIES = ("libc.so.6", "libdl.so.2", "libpthread.so.0")  # since glibc 2.34 the first has all

# If the host is a Python program itself, its own packages come first. Ours would not load in another version of Python.
_SCRIPT = """\
import sys
if sys.version_info[:2] == {version}:
    sys.path[:] = dict.fromkeys((sys.path if sys.orig_argv else []) + {paths!a} + sys.path)
from hlo_tools.pjrt.table import api_address
address = api_address()
"""


def plugin_library() -> bytes:
    if not SYSTEM.loads_elf:
        raise HloError("the library can be made only on Linux", hint="JAX needs none: set JAX_PLATFORMS=hlo")
    return elf.shared_library(machines.object_code(_source(_libpython()), host_target()), _C_LIBRARIES)


def _source(libpython: Path) -> str:
    text = Path(__file__).with_name("loader.ll").read_text()
    folders = [str(Path(__file__).parents[3]), *filter(os.path.isabs, sys.path)]
    script = _SCRIPT.format(version=sys.version_info[:2], paths=list(dict.fromkeys(folders)))
    constants = {f'"{name}"': name.encode() for name in re.findall(r'@"(\w+)"', text)} | {
        "libpython": os.fsencode(libpython),
        "interpreter": sys.executable.encode("utf-32-le", "surrogatepass"),  # as wchar_t
        "script": script.encode(),
    }
    return text + "".join(_constant(name, content + bytes(4)) for name, content in constants.items())


def _constant(name: str, content: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in content)
    return f'@{name} = private constant [{len(content)} x i8] c"{escaped}", align 4\n'


def _libpython() -> Path:
    """Debian's and conda's interpreters are linked statically, but have the shared library too."""
    settings = sysconfig.get_config_vars()
    name, folder = f"libpython{settings['LDVERSION']}.so.1.0", Path(settings["LIBDIR"])
    for candidate in (Path(sys.base_prefix, "lib"), folder, folder / (settings.get("MULTIARCH") or "")):
        if (candidate / name).exists():
            return candidate / name
    hint = "install the package that has it, such as Debian's libpython3, or use a Python built with --enable-shared"
    raise HloError(f"the library needs {name}, which this Python does not have", hint=hint)
