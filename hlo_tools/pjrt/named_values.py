"""The API's lists of named values, which hold options, attributes and costs."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence

from hlo_tools.pjrt.records import Int, Keeper, Record, Span, Word, arguments, read_bytes, read_words

Value = str | int | Sequence[int] | float
_STRING, _INTEGER, _INTEGERS, _FLOAT, _BOOL = range(5)
# A scalar lies where the address of a string or a list would.
_NamedValue = arguments("NamedValue", name=Span, type=Int, value=Span)


def named_values(keeper: Keeper, values: Mapping[str, Value]) -> Record:
    size = ctypes.sizeof(_NamedValue)
    listed = (_NamedValue(size, 0, keeper.text(name), *_typed(keeper, value)) for name, value in values.items())
    return keeper.array(_NamedValue, listed)


def _typed(keeper: Keeper, value: Value) -> tuple[int, Record]:
    match value:
        case str():
            return _STRING, keeper.text(value)
        case int():
            return _BOOL if isinstance(value, bool) else _INTEGER, Span(value, 1)
        case float():
            return _FLOAT, Span(int.from_bytes(ctypes.c_float(value), "little"), 1)
    return _INTEGERS, keeper.array(Word, value)


def read_named_values(span: Record) -> dict[str, Value]:
    listed = (_NamedValue * span.count).from_address(span.address) if span.count else []
    return {read_bytes(x.name).decode(errors="replace"): _value(x.type, x.value) for x in listed}


def _value(type: int, value: Record) -> Value:
    if type == _STRING:
        return read_bytes(value).decode(errors="replace")
    if type == _INTEGERS:
        return read_words(value)
    scalar: Value = struct.unpack_from({_INTEGER: "q", _FLOAT: "f", _BOOL: "?"}[type], value)[0]
    return scalar
