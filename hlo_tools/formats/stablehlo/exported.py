"""What `jax.export`'s `serialize()` writes: a FlatBuffer that holds bytecode, and says how to call its @main."""

from __future__ import annotations

import struct
from typing import NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.ir.types import ELEMENT_TYPES, U32, ElementType

# The numbers of the fields that we need, in the tables Exported and AbstractValue. Versions only add fields.
_ARGUMENTS, _RESULTS, _PLATFORMS, _ORDERED_EFFECTS, _BYTECODE, _CONVENTION, _KEPT = 3, 5, 9, 10, 13, 14, 15
_SHARED_VALUES, _ARGUMENT_INDICES, _RESULT_INDICES = 19, 22, 23
_SIZES, _TYPE = 1, 2

_NEWEST_CONVENTION = 10
_FIRST_CONVENTION_WITH_TOKENS = 9
# By their codes. The second pred is float0, the type of an integer's tangent.
_TYPE_NAMES = """
    pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 c64 c128 bf16 s4 u4 f8e4m3b11fnuz f8e4m3fn f8e4m3fnuz f8e5m2
    f8e5m2fnuz pred f8e4m3 f8e3m4 f8e8m0fnu f4e2m1fn
"""
_TYPES = {code: ELEMENT_TYPES[name] for code, name in enumerate(_TYPE_NAMES.split())}
_KEY_WORDS = {27: "2", 28: "4", 29: "4"}  # a random key is so many u32


class AbstractValue(NamedTuple):
    type: ElementType | None  # None for one that is newer than we are
    sizes: list[str]  # dimension expressions


class Export(NamedTuple):
    """@main takes the index of a platform if there are several, then tokens, then the arguments that it uses.

    It gives the tokens back before its results.
    """

    bytecode: bytes
    platforms: list[str]
    tokens: int
    arguments: list[AbstractValue]
    kept: list[int]
    results: list[AbstractValue]


def read_export(data: bytes, name: str) -> Export:
    try:
        root = _Table(data, _target(data, 0))
        if (convention := root.scalar(_CONVENTION, "H")) > _NEWEST_CONVENTION:
            problem = (
                f"{name} has calling convention {convention} of jax.export, and we know up to {_NEWEST_CONVENTION}"
            )
            raise HloError(problem, hint="the file may be newer than hlo_tools")
        return Export(
            root.blob(_BYTECODE),
            root.strings(_PLATFORMS),
            len(root.tables(_ORDERED_EFFECTS)) if convention >= _FIRST_CONVENTION_WITH_TOKENS else 0,
            _values(root, _ARGUMENTS, _ARGUMENT_INDICES),
            root.integers(_KEPT, "H"),
            _values(root, _RESULTS, _RESULT_INDICES),
        )
    except (struct.error, IndexError, UnicodeDecodeError):
        raise HloError(f"{name} looks like a file from jax.export, but is damaged or cut short") from None


def _values(root: _Table, listed: int, indexed: int) -> list[AbstractValue]:
    """Newer versions store each different value once, and refer to it by its index."""
    shared = root.tables(_SHARED_VALUES)
    return list(map(_value, [shared[index] for index in root.integers(indexed, "I")] or root.tables(listed)))


def _value(table: _Table) -> AbstractValue:
    code, sizes = table.scalar(_TYPE, "B"), [size.replace(" ", "") for size in table.strings(_SIZES)]
    if code in _KEY_WORDS:
        return AbstractValue(U32, [*sizes, _KEY_WORDS[code]])
    return AbstractValue(_TYPES.get(code), sizes)


class _Table:
    """A table of a FlatBuffer. Its vtable has the offset of each field, or 0 for one that has its default."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start, self._vtable = data, start, start - _number(data, start, "i")

    def scalar(self, field: int, code: str) -> int:
        return _number(self._data, at, code) if (at := self._position(field)) else 0

    def integers(self, field: int, code: str) -> list[int]:
        return [_number(self._data, at, code) for at in self._elements(field, struct.calcsize(code))]

    def blob(self, field: int) -> bytes:
        span = self._elements(field, 1)
        return self._data[span.start : span.stop]

    def strings(self, field: int) -> list[str]:
        spans = (_vector(self._data, at, 1) for at in self._elements(field, 4))
        return [self._data[span.start : span.stop].decode() for span in spans]

    def tables(self, field: int) -> list[_Table]:
        return [_Table(self._data, _target(self._data, at)) for at in self._elements(field, 4)]

    def _position(self, field: int) -> int:
        slot = 4 + 2 * field
        offset = _number(self._data, self._vtable + slot, "H") if slot < _number(self._data, self._vtable, "H") else 0
        return offset and self._start + offset

    def _elements(self, field: int, width: int) -> range:
        return _vector(self._data, at, width) if (at := self._position(field)) else range(0)


def _vector(data: bytes, reference: int, width: int) -> range:
    """The positions of the elements, which follow their count."""
    start = _target(data, reference) + 4
    if (end := start + width * _number(data, start - 4, "I")) > len(data):
        raise IndexError
    return range(start, end, width)


def _target(data: bytes, reference: int) -> int:
    return reference + _number(data, reference, "I")


def _number(data: bytes, position: int, code: str) -> int:
    if position < 0:
        raise IndexError
    return int(struct.unpack_from(f"<{code}", data, position)[0])
