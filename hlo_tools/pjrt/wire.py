"""Protobuf's wire format, for the few fields of a client's options. The protobuf package takes too long to start."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from hlo_tools.errors import HloError

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Message:
    """The values of each field, by its number. As in protobuf, the last one counts where only one is expected."""

    def __init__(self, data: bytes) -> None:
        self.fields: defaultdict[int, list[Any]] = defaultdict(list)
        position = 0
        while position < len(data):
            tag, position = _varint(data, position)
            value: int | bytes
            if tag & 7 == _VARINT:
                value, position = _varint(data, position)
            else:
                size, position = (
                    _varint(data, position) if tag & 7 == _DELIMITED else (_FIXED_BYTES.get(tag & 7), position)
                )
                if size is None or position + size > len(data):
                    raise HloError("the compile options are not a valid protobuf message")
                value, position = data[position : position + size], position + size
            self.fields[tag >> 3].append(value)

    def integers(self, number: int) -> list[int]:
        """Packed or not."""
        values = []
        for value in self.fields[number]:
            position = 0
            while isinstance(value, bytes) and position < len(value):
                item, position = _varint(value, position)
                values.append(item)
            values += [value] * isinstance(value, int)
        return values

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def strings(self, number: int) -> list[bytes]:
        return [value for value in self.fields[number] if isinstance(value, bytes)]

    def message(self, number: int) -> Message:
        return Message(b"".join(self.strings(number)))


def field(number: int, value: int | bytes) -> bytes:
    """A message is its fields, one after another."""
    if isinstance(value, int):
        return _encoded(number << 3 | _VARINT) + _encoded(value)
    return _encoded(number << 3 | _DELIMITED) + _encoded(len(value)) + value


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """A signed 64-bit value, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value - (value >> 63 << 64), position + count + 1
    raise HloError("the compile options are not a valid protobuf message")


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])
