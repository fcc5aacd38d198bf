"""XLA's `XlaCustomCallStatus`, and the two functions by which a C custom call sets it."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_void_p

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


FUNCTIONS = {
    b"XlaCustomCallStatusSetFailure": ctypes.CFUNCTYPE(None, c_void_p, c_void_p, ctypes.c_size_t)(_set_failure),
    b"XlaCustomCallStatusSetSuccess": ctypes.CFUNCTYPE(None, c_void_p)(_set_success),
}
