"""Object code, and linking it into this process. Of LLVM it uses only the linker."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from hlo_tools.errors import InternalError
from hlo_tools.runtime.llvm_binding import llvm, require_jit

SCIPY_PREFIX = "scipy."  # of the symbols of LAPACK's routines

_library_numbers = itertools.count()
_linking = threading.Lock()


class NativeCode(NamedTuple):
    """The code of a program for a CPU."""

    target: str  # equal for programs that can share routines
    names: Sequence[str]  # of the functions that `objects` define for steps to call
    objects: Sequence[bytes]
    routines: Mapping[str, bytes]  # shape-generic functions that those call, such as microkernels
    runtime: bytes  # `native.source`, compiled
    lapack: Sequence[str] = ()  # the routines that `objects` call, such as `sgetrf`
    is_serial: bool = False  # the caller's thread runs all the tasks


class Library:
    """Linked object code. Its addresses are valid for as long as it is referenced."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int] | None = None):
        """Symbols that are not among `imports` come from the process, as `memcpy` does."""
        require_jit()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        try:
            with _linking:
                self._tracker = builder.link(_linker(), f"library{next(_library_numbers)}")
        except RuntimeError as error:
            raise InternalError(f"generated code does not link: {error}") from None

    def address(self, name: str) -> int:
        return int(self._tracker[name])


# Routines live as long as the process. By target, then by name.
_routines: dict[str, dict[str, Library]] = {}
_routines_lock = threading.Lock()


def link(code: NativeCode) -> Library | None:
    with _routines_lock:
        linked = _routines.setdefault(code.target, {})
        if new := {name: x for name, x in code.routines.items() if name not in linked}:
            linked |= dict.fromkeys(new, Library(new.values(), new, _addresses(linked)))
        imports = _addresses(linked)
    if code.lapack:
        from hlo_tools.runtime.host.fortran import address_of_routine

        imports |= {SCIPY_PREFIX + name: address_of_routine(name) for name in code.lapack}
    return Library(code.objects, code.names, imports) if code.names else None


def _addresses(libraries: Mapping[str, Library]) -> dict[str, int]:
    return {name: library.address(name) for name, library in libraries.items()}


@cache
def _linker() -> Any:
    """JITLink keeps an object's code and constants together, which the small code model needs."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
