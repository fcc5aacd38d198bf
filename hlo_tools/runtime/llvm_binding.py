"""llvmlite, imported on first use. Some machines have none, and all that needs no machine code must work there too."""

from __future__ import annotations

import re
import sys
from functools import cache
from typing import Any

from hlo_tools._forks import hold_during_forks
from hlo_tools.errors import HloError
from hlo_tools.system import SYSTEM

RELEASE = (0, 50)  # as in pyproject.toml
_HINT = (
    "use the interpreter, as with --platform=interpreter; "
    "machine code is for Linux with glibc on x86-64 or AArch64, and for macOS on Apple silicon"
)


class NoMachineCode(HloError):
    """This machine cannot make or run machine code, whatever the module is."""

    def __init__(self, message: str) -> None:
        super().__init__(message, hint=_HINT)


@cache
def llvmlite_version() -> str:
    needed = f"compiling to machine code needs llvmlite {RELEASE[0]}.{RELEASE[1]}"
    try:
        import llvmlite

        version: str = llvmlite.__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < RELEASE:  # as numba may have brought along
            raise NoMachineCode(f"{needed}, and this Python has {version}")
        import llvmlite.binding
    except (ImportError, OSError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "llvmlite"
        reason = "is not installed" if is_absent else f"does not load: {str(error).partition(chr(10))[0]}"
        raise NoMachineCode(f"{needed}, which {reason}") from None
    hold_during_forks(llvmlite.binding.ffi.lib._lock, by_finalisers=True)
    return version


@cache
def require_jit() -> None:
    """Raise NoMachineCode unless generated code can run in this process."""
    if not SYSTEM.runs_generated_code:
        raise NoMachineCode(f"generated machine code does not run on this system ({sys.platform})")
    try:
        llvm.check_jit_execution()
    except OSError:
        raise NoMachineCode("this process may not allocate executable memory, which generated code needs") from None


class _Binding:
    """Stands for the module `llvmlite.binding`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as when a tool inspects every global
            raise AttributeError(name)
        llvmlite_version()
        return getattr(sys.modules["llvmlite.binding"], name)


llvm: Any = _Binding()
