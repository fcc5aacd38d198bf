"""Reading constants. They can be megabytes long, so the elements are found by a pattern rather than by the grammar."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Iterator

import numpy as np

from hlo_tools.formats.text import lexer
from hlo_tools.formats.text.grammar import parse_piece
from hlo_tools.formats.text.lexer import TextError
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import F32, PRED, ElementType, Specials

_COMMENT = lexer.pattern(lexer.COMMENT)
_ELEMENT = re.compile(r"-?nan\(\w*\)|[^\s,{}()]+")
_FLOAT = re.compile(r"-?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf|nan(?:\(0x[0-9a-fA-F]+\))?)")
_INTEGER = re.compile(r"-?[0-9]{1,30}")
_ELIDED = re.compile(r"\s*\{\s*\.\.\.\s*\}\s*")
_OWN_SHAPE = re.compile(r"\s*([a-z]\w*\[[^\]]*\](?:\{[^{}]*\}(?=\s*\S))?)")
_MAX_FILLED = 1 << 24
_SAFE_IN_F32 = 2.0**127
_TRUTHS = {"true": "1", "false": "0"}


def read_literal(text: str, shape: Shape | None = None) -> Literal:
    """A literal of the given shape, or of the shapes that it spells out itself."""
    if "/" in text:
        text = _COMMENT.sub(lambda found: " " * len(found[0]), text)
    if shape and _ELIDED.fullmatch(text):
        return Literal(shape.without_layout(), None)
    if own := _OWN_SHAPE.match(text):
        written = parse_piece("shape", own[0]).without_layout()
        if shape and written is not shape.without_layout():
            raise TextError(f"the literal is written as {written}, but must be {shape}", *own.span(1))
        return _part(text, own.end(), len(text), written)
    if isinstance(shape, TupleShape) or (shape is None and text.lstrip().startswith("(")):
        return _tuple(text, shape)
    if not isinstance(shape, ArrayShape) or UNBOUNDED in shape.dims:
        raise TextError(f"there is no literal of {shape}" if shape else "the literal's shape must be written")
    return _array(text, shape)


def _part(text: str, start: int, end: int, shape: Shape | None) -> Literal:
    try:
        return read_literal(text[start:end], shape)
    except TextError as error:
        raise error.shifted(start) from None


def _tuple(text: str, shape: TupleShape | None) -> Literal:
    start = lexer.after_space(text, 0)
    if not text.startswith("(", start) or text[(end := lexer.group_end(text, start)) :].strip():
        raise TextError("a tuple's literal must be in parentheses", start)
    spans = list(_split(text, start + 1, end - 1))
    if shape and len(spans) != len(shape.elements):
        raise TextError(f"the literal has {len(spans)} parts, but {shape} has {len(shape.elements)}", start, end)
    shapes = shape.elements if shape else [None] * len(spans)
    parts = []
    for (first, last), part in zip(spans, shapes, strict=True):
        try:  # not through `_part`: with two frames for each level, the deepest tuple fits Python's stack
            parts.append(read_literal(text[first:last], part))
        except TextError as error:
            raise error.shifted(first) from None
    return Literal.tuple_of(tuple(parts))


def _split(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The spans between the commas that are in no bracket."""
    position = start
    while position < end:
        if text[position] == ",":
            yield start, position
            start = position + 1
        position = lexer.group_end(text, position) if text[position] in "([{" else position + 1
    if text[start:end].strip():
        yield start, end


def _array(text: str, shape: ArrayShape) -> Literal:
    words, type = _ELEMENT.findall(text), shape.type
    if shape.rank and 0 < shape.size <= _MAX_FILLED and [text.strip()] == words:
        # XLA takes a lone number for the first element, and leaves the others 0.
        first = _array(text, ArrayShape(type)).tobytes()
        return Literal(shape.without_layout(), first.ljust(shape.nbytes, b"\0"))
    if len(words) != shape.size * (1 + type.is_complex):
        count = len(words) // (1 + type.is_complex)
        hint = "a complex number looks like (1, 2)" if type.is_complex else None
        raise TextError(f"the literal has {count} elements, but {shape} has {shape.size}", 0, len(text), hint=hint)
    if "".join(_ELEMENT.sub("x", text).replace(",", " ").split()) != _skeleton(shape, len(text)):
        hint = "write one pair of braces for each dimension, as in { { 1, 2 }, { 3, 4 } }"
        raise TextError(f"the literal's brackets do not fit {shape}", 0, len(text), hint=hint)
    try:
        data = _floats(words, type.real) if type.is_inexact else _integers(words, type)
    except _BadElementError as error:
        found = next(itertools.islice(_ELEMENT.finditer(text), error.args[0], None))
        raise TextError(f"{found[0][:40]} {error.args[1]} {type}", *found.span()) from None
    return Literal(shape.without_layout(), data)


def _skeleton(shape: ArrayShape, limit: int) -> str:
    """The literal's brackets, with an x for each number. An empty array can need more of them than any text has."""
    skeleton = "(xx)" if shape.type.is_complex else "x"
    for size in reversed(shape.dims[: shape.dims.index(0) + 1] if 0 in shape.dims else shape.dims):
        skeleton = "{" + skeleton * min(size, limit // len(skeleton) + 1) + "}"
    return skeleton


class _BadElementError(Exception):
    """The position of an element, and what is wrong with it."""


def _check_spelling(words: list[str], spelling: re.Pattern[str]) -> None:
    if not all(map(spelling.fullmatch, words)):
        raise _BadElementError(next(i for i, w in enumerate(words) if not spelling.fullmatch(w)), "is not a value of")


def _integers(words: list[str], type: ElementType) -> bytes:
    if type is PRED:
        words = [_TRUTHS.get(word, word) for word in words]
    _check_spelling(words, _INTEGER)
    values, (low, high) = list(map(int, words)), type.limits
    if type.bits == 64 and not type.is_signed:  # XLA lets a negative number stand for its bit pattern
        values = [value + high + 1 if -(high + 1) // 2 <= value < 0 else value for value in values]
    if values and not low <= min(values) <= max(values) <= high:
        raise _BadElementError(next(i for i, x in enumerate(values) if not low <= x <= high), "is out of range for")
    return Literal.of(type, np.array(values, np.int64 if type.is_signed else np.uint64)).tobytes()


def _floats(words: list[str], type: ElementType) -> bytes:
    _check_spelling(words, _FLOAT)
    numbers = [float(word.partition("(")[0]) for word in words]
    if type is F32 and len(numbers) == 1 and abs(numbers[0]) < _SAFE_IN_F32:  # most constants, and NumPy is slow on one
        return struct.pack("f", *numbers)
    values = np.array(numbers, np.float64)
    data = Literal.of(type, values).tobytes()
    stored = Literal(ArrayShape(type, values.shape), data).values()
    for position in np.flatnonzero(~np.isfinite(stored)):
        if not words[position].lstrip("-").startswith(("inf", "nan")):
            raise _BadElementError(int(position), "is out of range for")
    return _with_payloads(data, words, type) if np.isnan(values).any() else data


def _with_payloads(data: bytes, words: list[str], type: ElementType) -> bytes:
    """`nan(0x1)` gives the bits of a NaN's mantissa."""
    assert type.format is not None
    bits, mask = np.frombuffer(data, f"u{type.itemsize}").copy(), (1 << type.format.mantissa_bits) - 1
    for position, word in enumerate(words):
        if word.endswith(")") and type.format.specials is Specials.IEEE:
            payload = int(word[word.index("(") + 1 : -1], 16)
            if not 0 < payload <= mask:
                raise _BadElementError(position, "has a payload that is out of range for")
            bits[position] = int(bits[position]) & ~mask | payload
    return bits.tobytes()
