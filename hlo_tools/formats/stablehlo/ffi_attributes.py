"""The attributes of a typed FFI call: a dictionary in MLIR's syntax, which HLO holds as the `backend_config`.

The grammar drops the types of numbers, which a handler needs, so this reads the tokens itself.
"""

from __future__ import annotations

import json
from collections import deque

from hlo_tools.errors import HloError, Source
from hlo_tools.formats.stablehlo.constants import listed_bytes, read_elements
from hlo_tools.formats.stablehlo.lexer import File, Token, tokens, unquoted
from hlo_tools.formats.stablehlo.syntax import Elements
from hlo_tools.formats.stablehlo.types import read_type
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import F64, PRED, S64, ElementType

_MAX_ARRAY_BYTES = 2**31  # one value may stand for any number of elements


def dictionary_text(config: str) -> str:
    """XLA's backends move the dictionary into a config of their own, which is JSON."""
    try:
        outer = json.loads(config)
    except (ValueError, RecursionError):
        return config
    for name in ("custom_call_backend_config", "custom_call_config"):
        if isinstance(outer, dict) and isinstance(inner := outer.get(name), dict):
            return str(inner.get("attributes") or "{}")
    return config


def read_ffi_attributes(config: str) -> dict[str, object]:
    """Each value is a string, a dictionary or a `Literal`: a scalar, or the elements of an array in one dimension."""
    text = dictionary_text(config).strip() or "{}"
    try:
        stream = deque(tokens(File(Source("<backend_config>", text)), 0, len(text)))
        attributes = _value(stream)
        if not isinstance(attributes, dict) or stream[0].type != "END":
            raise HloError("it is something else")
    except HloError as error:
        raise HloError(f"its backend_config must be a dictionary such as {{n = 2 : i64}}: {error.message}") from None
    return attributes


def _value(stream: deque[Token]) -> object:
    token = _take(stream)
    if token.text == "{":
        return _dictionary(stream)
    if token.type == "STRING":
        return unquoted(token.text)
    if token.text in ("true", "false"):
        return Literal.of(PRED, token.text == "true")
    if token.type == "NUMBER":
        is_integer = "x" in token.text or token.text.lstrip("-").isdigit()
        type = _element_type(_take(stream)) if _skip(stream, ":") else S64 if is_integer else F64
        return Literal(ArrayShape(type), listed_bytes(token, token.text, ArrayShape(type)))
    if token.head == "array":
        return _array(token)
    if token.head == "dense" and _skip(stream, ":"):
        return _elements(Elements(token, _take(stream)))
    raise token.error(f"{token.text[:40]!r} is no number, string, array or dictionary")


def _dictionary(stream: deque[Token]) -> dict[str, object]:
    entries: dict[str, object] = {}
    while not _skip(stream, "}"):
        if (entries and not _skip(stream, ",")) or (key := _take(stream)).type != "KEY":
            raise stream[0].error(f"expected 'name =' or '}}' after {len(entries)} entries")
        entries[unquoted(key.text[:-1].rstrip())] = _value(stream)
    return entries


def _array(token: Token) -> Literal:
    """array<i32: 1, 2>"""
    type = _element_type(next(tokens(token.file, token.inside, token.end - 1)))
    data = listed_bytes(token, token.content.partition(":")[2].strip(), ArrayShape(type))
    return Literal(ArrayShape(type, [len(data) // type.itemsize]), data)


def _elements(elements: Elements) -> Literal:
    """dense<[1, 2]> : tensor<2xi32>"""
    literal, shape = read_elements(elements)
    if shape.nbytes > _MAX_ARRAY_BYTES:
        raise elements.type.error(f"{shape} takes more than 2 GiB")
    data = literal.tobytes() * (1 if literal.shape is shape else shape.size)
    return Literal(ArrayShape(shape.type, [shape.size]), data)


def _element_type(token: Token) -> ElementType:
    if token.type != "TYPE" or not isinstance(shape := read_type(token).shape, ArrayShape) or shape.rank:
        raise token.error(f"{token.text[:40]!r} is not the type of a number")
    return shape.type


def _take(stream: deque[Token]) -> Token:
    if stream[0].type == "END":
        raise stream[0].error("it ends too early")
    return stream.popleft()


def _skip(stream: deque[Token], mark: str) -> bool:
    return stream[0].text == mark and bool(stream.popleft())
