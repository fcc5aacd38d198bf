"""XLA's `XlaCustomCallStatus`, and the two functions by which a C custom call sets it.

A library may leave those undefined, for the program that loads it to supply. We have no C compiler, so on Linux we
write a shared object that holds nothing but two absolute symbols, the addresses of callbacks into Python.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Mapping
from ctypes import c_void_p
from functools import cache

_failures: dict[int, str] = {}  # by the address of the status


class CustomCallStatus:
    """In XLA it is an `optional<string>`. Zeros are an empty one, in case a library has XLA's own functions inside."""

    def __init__(self) -> None:
        self.memory = (ctypes.c_size_t * 8)()

    def failure(self) -> str | None:
        if (message := _failures.pop(ctypes.addressof(self.memory), None)) is not None:
            return message
        text, length, _, last, engaged, *_ = self.memory
        if engaged & 0xFF:  # libstdc++ has a string of four words; libc++, of three
            return ctypes.string_at(text, length).decode(errors="replace")
        return "it set its status to failure" if sys.platform == "darwin" and last & 0xFF else None


def _set_failure(status: int, message: int | None, length: int) -> None:
    text = bytearray()  # it ends at a zero byte, even if `length` goes further
    while message and len(text) < length and (byte := ctypes.string_at(message + len(text), 1)) != b"\0":
        text += byte
    _failures[status] = text.decode(errors="replace")


def _set_success(status: int) -> None:
    _failures.pop(status, None)


_CALLBACKS = {
    b"XlaCustomCallStatusSetFailure": ctypes.CFUNCTYPE(None, c_void_p, c_void_p, ctypes.c_size_t)(_set_failure),
    b"XlaCustomCallStatusSetSuccess": ctypes.CFUNCTYPE(None, c_void_p)(_set_success),
}


@cache
def export_functions() -> None:
    """Where this cannot be done, a library that needs them fails to load, with the missing symbol's name."""
    if sys.platform != "linux":
        return
    symbols = {name: ctypes.cast(x, c_void_p).value or 0 for name, x in _CALLBACKS.items()}
    with contextlib.suppress(OSError):
        with open(sys.executable, "rb") as python:
            image = _shared_object(symbols, python.read(64))
        file = os.memfd_create("status")  # it stays open: the loader knows a library by its path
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
