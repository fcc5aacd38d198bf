"""Taking the elements of large constants out of a binary proto before it is parsed, so that they are never copied.

The protobuf runtime copies a field each time that its message is parsed, measured or handed to Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hlo_tools.formats.proto.framing import varint_bytes
from hlo_tools.formats.proto.literals import RawField

_LARGE_BYTES = 1 << 16
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
_MOST_HOLDERS = 2  # an HloSnapshot holds an HloProto, which holds the module

# Numbers of fields
_HELD, _COMPUTATIONS, _INSTRUCTIONS, _OPCODE, _LITERAL, _SHAPE = 1, 3, 2, 2, 8, 1
_NOT_RAW = (_SHAPE, 4, 5, 6, 7, 10, 34)  # of a literal: the lists of varints, and a tuple's parts

Detached = dict[tuple[int, int], RawField]  # by the positions of the computation, and of the instruction in it


class _Field(NamedTuple):
    number: int
    encoding: memoryview
    content: memoryview  # empty unless it is length-delimited


def detach_large_literals(data: bytes) -> tuple[bytes, Detached]:
    """The message without those elements, and views of them. Nothing is taken from data that is no message."""
    data = bytes(data)  # copies only a buffer that its owner could still change, such as a bytearray
    detached: Detached = {}
    try:
        rest = _module(memoryview(data), detached, _MOST_HOLDERS) if len(data) >= _LARGE_BYTES else data
    except ValueError:
        return data, {}
    return (rest, detached) if detached else (data, {})


def _module(message: memoryview, detached: Detached, holders: int) -> bytes:
    if holders and any(x.number == _HELD and len(x.content) >= _LARGE_BYTES for x in _fields(message)):
        return _edited(message, _HELD, lambda _, held: _module(held, detached, holders - 1))

    def computation(outer: int, body: memoryview) -> bytes:
        return _edited(body, _INSTRUCTIONS, lambda inner, instr: _instruction(instr, detached, (outer, inner)))

    return _edited(message, _COMPUTATIONS, computation)


def _instruction(message: memoryview, detached: Detached, position: tuple[int, int]) -> bytes:
    opcodes, literals = ([x.content for x in _fields(message) if x.number == n] for n in (_OPCODE, _LITERAL))
    match [x for literal in literals for x in _fields(literal)]:
        case [shape, raw] if shape.number == _SHAPE and raw.number not in _NOT_RAW:
            if opcodes == [b"constant"] and len(literals) == 1 and len(raw.content) >= _LARGE_BYTES:
                detached[position] = RawField(raw.number, raw.content)
                return _edited(message, _LITERAL, lambda *_: bytes(shape.encoding) + _encoded(raw.number, b""))
    return bytes(message)


def _edited(message: memoryview, number: int, edit: Callable[[int, memoryview], bytes]) -> bytes:
    """With new content for each large field of this number. `edit` also gets its position among those of the number."""
    parts: list[bytes | memoryview] = []
    position = 0
    for field in _fields(message):
        is_edited = field.number == number and len(field.content) >= _LARGE_BYTES
        parts.append(_encoded(number, edit(position, field.content)) if is_edited else field.encoding)
        position += field.number == number
    return b"".join(parts)


def _encoded(number: int, content: bytes) -> bytes:
    return varint_bytes(number << 3 | _LENGTH_DELIMITED) + varint_bytes(len(content)) + content


def _fields(message: memoryview) -> Iterator[_Field]:
    end = 0
    while (start := end) < len(message):
        tag, end = _varint_at(message, start)
        size, wire_type = 0, tag & 7
        if wire_type == _VARINT:
            end = _varint_at(message, end)[1]
        elif wire_type == _LENGTH_DELIMITED:
            size, end = _varint_at(message, end)
        elif wire_type in _FIXED_BYTES:
            end += _FIXED_BYTES[wire_type]
        else:
            raise ValueError(f"wire type {wire_type}")
        if (end := end + size) > len(message):
            raise ValueError("a field is cut short")
        yield _Field(tag >> 3, message[start:end], message[end - size : end])


def _varint_at(message: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("a varint does not end")
