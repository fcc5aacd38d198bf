"""Loading a shared library of custom-call targets.

It may leave some of XLA's functions undefined, for the program that loads it to supply. We have no C compiler, so on
Linux we write a shared object that holds nothing but absolute symbols, the addresses of callbacks into Python.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Callable, Mapping
from ctypes import c_void_p
from functools import cache

from hlo_tools.errors import HloError
from hlo_tools.runtime.host import c_status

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
    if sys.platform != "linux":
        return
    symbols = {name: ctypes.cast(x, c_void_p).value or 0 for name, x in _FUNCTIONS.items()}
    with contextlib.suppress(OSError):
        with open(sys.executable, "rb") as python:
            image = _shared_object(symbols, python.read(64))
        file = os.memfd_create("symbols")  # it stays open: the loader knows a library by its path
        os.write(file, image)
        ctypes.CDLL(f"/proc/self/fd/{file}", ctypes.RTLD_GLOBAL)


def _shared_object(symbols: Mapping[bytes, int], model: bytes) -> bytes:
    """A 64-bit ELF file, for the same machine as the header `model`, that only defines the symbols."""
    names, table = b"\0", bytes(24)
    for name, address in symbols.items():
        table += struct.pack("=IBBHQQ", len(names), 0x12, 0, 0xFFF1, address, 0)  # a global function, absolute
        names += name + b"\0"
    count = len(symbols) + 1
    hashes = struct.pack(f"={count + 3}I", 1, count, count - 1, 0, *range(count - 1))  # one chain of them all
    dynamic_at = 64 + 3 * 56
    table_at = dynamic_at + 6 * 16
    hashes_at = table_at + len(table)
    names_at = hashes_at + len(hashes)
    size = names_at + len(names)
    # DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL
    dynamic = struct.pack("=12Q", 4, hashes_at, 5, names_at, 6, table_at, 10, len(names), 11, 24, 0, 0)
    header = model[:16] + struct.pack("=H2sI3Q4s6H", 3, model[18:20], 1, 0, 64, 0, model[48:52], 64, 56, 3, 0, 0, 0)
    # PT_LOAD, PT_DYNAMIC and PT_GNU_STACK, each to be read and written
    spans = [(1, 0, size, os.sysconf("SC_PAGESIZE")), (2, dynamic_at, len(dynamic), 8), (0x6474E551, 0, 0, 16)]
    segments = b"".join(struct.pack("=2I6Q", kind, 6, at, at, at, n, n, align) for kind, at, n, align in spans)
    return header + segments + dynamic + table + hashes + names
