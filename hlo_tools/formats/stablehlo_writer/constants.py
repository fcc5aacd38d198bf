"""Writing the elements of a constant, so that MLIR reads the same bits."""

from __future__ import annotations

import numpy as np

from hlo_tools.formats.stablehlo_writer.syntax import boolean, bracketed, type_text
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import F64, PRED, ElementType

_MOST_LISTED = 100  # as in MLIR's own printer; more elements are written as one string of hex


def elements_text(literal: Literal) -> str:
    """dense<...> : tensor<...>"""
    shape = ArrayShape(literal.shape.type, literal.shape.dims)
    values = f"dense<{_values(shape, literal.tobytes())}>" if literal.is_known else "dense_resource<__elided__>"
    return f"{values} : {type_text(shape)}"


def zeros_text(shape: ArrayShape) -> str:
    return f"dense<{_words(shape.type, bytes(shape.type.itemsize))[0] if shape.size else ''}> : {type_text(shape)}"


def float_text(type: ElementType, value: float) -> str:
    return _floats(type, Literal.of(type, value).tobytes())[0]


def _values(shape: ArrayShape, data: bytes) -> str:
    type = shape.type
    if not shape.size:
        return ""
    if type.bits < 8:
        data = (np.frombuffer(data, np.uint8) & ((1 << type.bits) - 1)).tobytes()
    if data == data[: type.itemsize] * shape.size:
        return _words(type, data[: type.itemsize])[0]
    if shape.size > _MOST_LISTED and type is not PRED:  # versions of MLIR differ in how they pack booleans
        return f'"0x{data.hex().upper()}"'
    words = _words(type, data)
    for size in reversed(shape.dims):
        words = [bracketed(words[start : start + size]) for start in range(0, len(words), size)]
    return words[0]


def _words(type: ElementType, data: bytes) -> list[str]:
    if type.is_complex:
        parts = _floats(type.real, data)
        return [f"({re},{im})" for re, im in zip(parts[::2], parts[1::2], strict=True)]
    if type.is_float:
        return _floats(type, data)
    return list(map(boolean if type is PRED else str, _vector(type, data).values().tolist()))


def _vector(type: ElementType, data: bytes) -> Literal:
    return Literal(ArrayShape(type, [len(data) // type.itemsize]), data)


def _floats(type: ElementType, data: bytes) -> list[str]:
    """A short decimal where that reads back as the same bits. Otherwise, as for NaN, the bits in hex."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        values = _vector(type, data).values().astype(np.float64 if type is F64 else np.float32)
    decimals = [_decimal(value) if np.isfinite(value) else "" for value in values]
    read_back = Literal.of(type, [float(decimal or 0) for decimal in decimals]).tobytes()
    wanted, found = (np.frombuffer(each, f"u{type.itemsize}").tolist() for each in (data, read_back))
    return [
        decimal if decimal and bits == other else f"0x{bits:0{(type.bits + 3) // 4}X}"
        for decimal, bits, other in zip(decimals, wanted, found, strict=True)
    ]


def _decimal(value: np.floating) -> str:
    """MLIR wants a point in every float."""
    is_moderate = value == 0 or 1e-4 <= abs(value) < 1e9
    return (np.format_float_positional if is_moderate else np.format_float_scientific)(value, trim="0")
