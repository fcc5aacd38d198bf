"""Values as text: whole literals in XLA's form, as `--print_literals` shows them, and single elements."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import F32, F64, PRED, Array, ElementType


def literal_text(shape: Shape, arrays: Iterator[Array]) -> str:
    """A value of this shape, whose array leaves are taken from `arrays`."""
    if isinstance(shape, TupleShape):
        return "(\n" + ",\n".join(literal_text(element, arrays) for element in shape.elements) + "\n)"
    if not isinstance(shape, ArrayShape):
        return str(shape).removesuffix("[]")
    array = next(arrays)
    sizes = f"({','.join(map(str, array.shape))})" if shape.dynamic else ""
    return f"{shape}{sizes} {_block(Literal.from_array(array).values(), shape.type, 0, '')}"


def _block(values: Array, type: ElementType, depth: int, label: str) -> str:
    if values.ndim == 0:
        return str(bool(values)).lower() if type is PRED else _number(values.item(), type)
    if values.ndim == 1:
        row = ", ".join(_number(value, type) for value in values.tolist())
        return f"{{{row}}}" if depth == 0 else f"  {{ {row} }}" if len(values) > 1 else f"  {{{row}}}"
    labelled = values.ndim > 2 and values.ndim + depth > 3
    parts = [_block(x, type, depth + 1, f" /*i{depth}={i}*/" if labelled else "") for i, x in enumerate(values)]
    return f"{{{label}\n" + ",\n".join(parts) + "\n}" if parts else "{}"


def _number(value: complex, type: ElementType) -> str:
    if type is PRED:
        return "1" if value else "0"
    if type.is_complex:
        return f"({_number(value.real, type.real)}, {_number(value.imag, type.real)})"
    if not type.is_float:
        return str(value)
    if np.isnan(value):
        return "-nan" if np.signbit(value.real) else "nan"
    if type not in (F32, F64):
        return f"{value:.{5 if type.name == 'f16' else 4}g}"
    short, exact = (6, 9) if type is F32 else (15, 17)
    with np.errstate(over="ignore"):
        reads_back = type.dtype.type(f"{value:.{short}g}") == value
    return f"{value:.{short if reads_back else exact}g}"


def number_text(value: complex) -> str:
    """Nine digits tell any two f32 apart."""
    return str(value) if isinstance(value, int) else f"{value:.9g}"


def number_json(value: object) -> object:
    """JSON has no complex numbers, NaN or infinities."""
    if isinstance(value, complex):
        return [number_json(value.real), number_json(value.imag)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
