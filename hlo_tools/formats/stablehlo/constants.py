"""Reading the elements of a constant: listed, in hex, or in a resource at the end of the file."""

from __future__ import annotations

import re

import numpy as np

from hlo_tools.formats.stablehlo.lexer import Token, unquoted
from hlo_tools.formats.stablehlo.syntax import Elements
from hlo_tools.formats.stablehlo.types import read_type
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape
from hlo_tools.ir.types import PRED, ElementType

_SEPARATORS = str.maketrans("[](),", "     ")
_ALIGNMENT = 4  # the bytes at the start of a resource, which are no part of its data
_TRUTH = {"true": 1, "false": 0}


def read_elements(elements: Elements) -> tuple[Literal, ArrayShape]:
    """The values and the constant's shape. Where one value fills the whole shape, the literal is that scalar."""
    token, shape = elements.values, read_type(elements.type).shape
    if not isinstance(shape, ArrayShape) or UNBOUNDED in shape.dims:
        raise elements.type.error(f"a constant must be a tensor of known size, not {shape}")
    content = token.content.strip()
    if token.head == "dense_resource":
        if (resource := token.file.resources.get(unquoted(content))) is None:  # elided, or cut off
            return Literal(shape, None), shape
        data = _unpacked(token, _from_hex(token, resource)[_ALIGNMENT:], shape)
    elif token.head == "opaque" and content.upper().endswith('"0XDEADBEEF"'):  # how MLIR elided one until 2022
        return Literal(shape, None), shape
    elif token.head != "dense":
        raise token.error("expected dense<...> or dense_resource<...>")
    elif content.startswith('"'):
        data = _unpacked(token, _from_hex(token, content.strip('"')), shape)
    else:
        data = listed_bytes(token, content, shape)
    if len(data) == shape.nbytes:
        return Literal(shape, data), shape
    if len(data) == shape.type.itemsize and not content.startswith("["):
        return Literal(ArrayShape(shape.type), data), shape
    raise token.error(f"{shape} has {shape.size} elements, but this gives {len(data) / shape.type.itemsize:.12g}")


def _from_hex(token: Token, text: str) -> bytes:
    try:
        return bytes.fromhex(text.removeprefix("0x"))
    except ValueError:
        raise token.error("the data must be pairs of hex digits") from None


def _unpacked(token: Token, data: bytes, shape: ArrayShape) -> bytes:
    """Older versions of MLIR pack booleans, eight to a byte. Other narrow types have a byte each."""
    stored = np.frombuffer(data, np.uint8)
    if shape.type is PRED:
        if len(data) == (shape.size + 7) // 8 and data not in (b"\x00", b"\xff"):
            return np.unpackbits(stored, count=shape.size, bitorder="little").tobytes()
        return stored.astype(bool).tobytes()
    return (stored & np.uint8((1 << shape.type.bits) - 1)).tobytes() if shape.type.bits < 8 else data


def listed_bytes(token: Token, content: str, shape: ArrayShape) -> bytes:
    words = content.translate(_SEPARATORS).split()
    if content.startswith("[") and len(words) == shape.size * (1 + shape.type.is_complex) > 0:
        _check_brackets(token, content, shape)
    try:
        return _floats(shape.type.real, words) if shape.type.is_inexact else _integers(shape.type, words)
    except (ValueError, OverflowError):
        raise token.error(f"not all of these are values of {shape.type}") from None


def _check_brackets(token: Token, content: str, shape: ArrayShape) -> None:
    expected = "," * shape.type.is_complex
    for size in reversed(shape.dims):
        expected = f"[{','.join([expected] * size)}]"
    if re.sub(r"[^\[\],]+", "", re.sub(r",\s*\]", "]", content)) != expected:
        raise token.error(f"the brackets do not have the form of {shape}")


def _integers(type: ElementType, words: list[str]) -> bytes:
    """MLIR's plain integers have no sign of their own, so 255 is a value of i8."""
    values = [_TRUTH[word] if word in _TRUTH else int(word, 16 if "x" in word else 10) for word in words]
    low, high = type.limits
    if values and (min(values) < low or max(values) > high - low):
        raise OverflowError
    return Literal.of(type, np.array([value % 2**64 for value in values], np.uint64)).tobytes()


def _floats(type: ElementType, words: list[str]) -> bytes:
    """A word in hex gives the bits, which is how infinities and NaNs are written."""
    rounded = Literal.of(type, [0.0 if "x" in word else float(word) for word in words])
    bits = np.frombuffer(rounded.tobytes(), f"u{type.itemsize}").copy()
    for position, word in enumerate(words):
        if "x" in word:
            if (pattern := int(word, 16)) >> type.bits:
                raise OverflowError
            bits[position] = pattern
    return bits.tobytes()
