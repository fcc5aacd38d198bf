"""The FFI's records in memory. Each field takes one word, so a record is an array of words."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.primitive_types import PRIMITIVE_TYPES
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape

WORD = 8
STAGES = ("instantiate", "prepare", "initialize", "execute")  # in the order of their numbers
_ARRAY, _DICTIONARY, _SCALAR, _STRING = 1, 2, 3, 4  # the kinds of attributes


class Records:
    """Writes records, each of which lasts as long as this object. Its methods give addresses."""

    def __init__(self) -> None:
        self._blocks: list[ctypes.Array[ctypes.c_char]] = []

    def data(self, data: bytes) -> int:
        self._blocks.append(ctypes.create_string_buffer(data, len(data) + 2 * WORD))  # a small one is aligned too
        return ctypes.addressof(self._blocks[-1])

    def words(self, values: Iterable[int]) -> int:
        return self.data(np.array(list(values), np.int64).tobytes())

    def enums(self, values: Iterable[int]) -> int:
        return self.data(np.array(list(values), np.int32).tobytes())

    def buffers(self, shapes: Iterable[Shape]) -> int:
        """An array of buffers with no data. A token is a buffer of rank 0."""
        return self.words(itertools.chain.from_iterable(map(self._buffer, shapes)))

    def attributes(self, values: Mapping[str, object]) -> list[int]:
        """The words of a dictionary. Handlers look its names up by binary search."""
        entries = sorted((_encoded(name), self._attribute(value)) for name, value in values.items())
        kinds, addresses = ([entry[n] for _, entry in entries] for n in range(2))
        names = [self._span(name) for name, _ in entries]
        return sized(len(entries), self.enums(kinds), self.words(names), self.words(addresses))

    def linked_list(self, values: Mapping[int, int], rest: int = 0) -> int:
        """Of type ids, each with its value."""
        for type_id, value in values.items():
            rest = self.words([type_id, value, rest])
        return rest

    def _buffer(self, shape: Shape) -> list[int]:
        if shape is TOKEN:
            return sized(PRIMITIVE_TYPES.index("TOKEN"), 0, 0, 0)
        if not isinstance(shape, ArrayShape) or shape.dynamic:
            raise UnsupportedError(f"a handler cannot take or give {shape}")
        return sized(_type_number(shape), 0, shape.rank, self.words(shape.dims))

    def _attribute(self, value: object) -> tuple[int, int]:
        if isinstance(value, str):
            return _STRING, self._span(_encoded(value))
        if isinstance(value, Mapping):
            return _DICTIONARY, self.words(self.attributes(value))
        assert isinstance(value, Literal) and isinstance(value.shape, ArrayShape)
        type, data = _type_number(value.shape), self.data(value.tobytes())
        if value.shape.rank:
            return _ARRAY, self.words([type, value.shape.size, data])
        return _SCALAR, self.words([type, data])

    def _span(self, text: bytes) -> int:
        return self.words([self.data(text), len(text)])


def sized(*fields: int) -> list[int]:
    """A record that begins with its size, and has no extensions."""
    return [WORD * (2 + len(fields)), 0, *fields]


def words_at(address: int, count: int) -> ctypes.Array[ctypes.c_int64]:
    """A view, which can be written to."""
    return (ctypes.c_int64 * count).from_address(address)


def text_at(address: int, length: int = -1) -> str:
    return ctypes.string_at(address, length).decode(errors="replace") if address else ""


def _type_number(shape: ArrayShape) -> int:
    return PRIMITIVE_TYPES.index(shape.type.name.upper())


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
