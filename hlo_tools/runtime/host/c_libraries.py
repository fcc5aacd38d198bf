"""Loading a shared library of custom-call targets.

It may leave some of XLA's functions undefined, for the program that loads it to supply. Ours are callbacks into Python.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from ctypes import c_void_p
from functools import cache

from hlo_tools.errors import HloError
from hlo_tools.runtime.host import c_status
from hlo_tools.system import SYSTEM

_on_register: list[Callable[[str, Mapping[str, int]], None]] = []  # one for each library that is being loaded


def load(library: str, on_register: Callable[[str, Mapping[str, int]], None]) -> ctypes.CDLL:
    """`on_register` gets the target and the stages of each typed FFI handler that registers itself meanwhile."""
    _export_functions()
    _on_register.append(on_register)
    try:
        return ctypes.CDLL(library)
    except OSError as error:
        raise HloError(f"cannot load a library: {error}", hint="a name without a / is sought on the system") from None
    finally:
        _on_register.pop()


def address_in(library: ctypes.CDLL, symbol: str) -> int:
    try:
        return ctypes.cast(library[symbol], c_void_p).value or 0
    except AttributeError:
        raise HloError(f"{library._name} has no symbol {symbol!r}", hint='in C++, declare it extern "C"') from None


def _ffi_table() -> int:
    from hlo_tools.runtime.ffi.api import api

    if _on_register:
        api().on_register = _on_register[-1]
    return api().table


_FUNCTIONS = {**c_status.FUNCTIONS, b"XLA_FFI_GetApi": ctypes.CFUNCTYPE(c_void_p)(_ffi_table)}


@cache
def _export_functions() -> None:
    """Where this cannot be done, a library that needs them fails to load, with the missing symbol's name."""
    SYSTEM.export_symbols({name: ctypes.cast(x, c_void_p).value or 0 for name, x in _FUNCTIONS.items()})
