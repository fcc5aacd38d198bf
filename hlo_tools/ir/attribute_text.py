"""Shapes and attributes as XLA prints them. The type of an op's field chooses the syntax."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from hlo_tools.ir.attributes import DimLabels, OperandAlias, PadDim, ReplicaGroups, SliceDim, WindowDim
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.literal_text import literal_text
from hlo_tools.ir.op import Field, Keyword, Op, fields_of
from hlo_tools.ir.ops.unknown import Unknown
from hlo_tools.ir.shapes import ArrayShape, BufferShape, Shape, TupleShape, braces
from hlo_tools.ir.strings import quote


def counted(items: Iterable[str]) -> str:
    """A list in which every fifth item shows its index."""
    return ", ".join([f"/*index={i}*/{item}" if i and not i % 5 else item for i, item in enumerate(items)])


@lru_cache(maxsize=4096)
def shape_text(shape: Shape, layouts: bool = True) -> str:
    if isinstance(shape, TupleShape):
        return f"({counted([shape_text(element, layouts) for element in shape.elements])})"
    if isinstance(shape, BufferShape):
        return f"b({shape_text(shape.array, layouts)})"
    if layouts and isinstance(shape, ArrayShape) and (shape.rank or shape.layout):
        return f"{shape}{shape.layout or braces(shape.minor_to_major)}"
    return str(shape)


def attribute_texts(op: Op) -> dict[str, str]:
    """The text of each attribute that XLA would print, by name and in its order."""
    if isinstance(op, Unknown):
        return (attribute_texts(op.known) if op.known else {}) | {x.name: x.current_text for x in op.kept}
    op_class: type = type(op)
    return {
        field.name: _PRINTERS[field.type](value)
        for field in _in_printed_order(op_class)
        if (value := getattr(op, field.name)) != field.default or field.always_printed
    }


@cache
def _in_printed_order(op_class: type) -> list[Field]:
    """As declared, but with the callees after all that is not about them."""
    fields = fields_of(op_class).values()
    return sorted(fields, key=lambda field: "Computation" in field.type or field.name == "is_composite")


def spaced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _float(value: float) -> str:
    short = f"{value:g}"
    return short if np.float32(short) == np.float32(value) else f"{value:.9g}"


def _slices(dims: Sequence[SliceDim]) -> str:
    width = 2 if all(dim.stride == 1 for dim in dims) else 3
    return spaced(f"[{':'.join(map(str, dim[:width]))}]" for dim in dims)


def _padding(dims: Sequence[PadDim]) -> str:
    width = 3 if any(dim.interior for dim in dims) else 2
    return "x".join("_".join(map(str, dim[:width])) for dim in dims)


def _window(dims: Sequence[WindowDim]) -> str:
    columns = (
        ("size", "", [str(dim.size) for dim in dims]),
        ("stride", "1", [str(dim.stride) for dim in dims]),
        ("pad", "0_0", [f"{dim.low}_{dim.high}" for dim in dims]),
        ("lhs_dilate", "1", [str(dim.lhs_dilate) for dim in dims]),
        ("rhs_dilate", "1", [str(dim.rhs_dilate) for dim in dims]),
        ("rhs_reversal", "0", [str(int(dim.reversal)) for dim in dims]),
    )
    return "{" + " ".join(f"{key}={'x'.join(row)}" for key, usual, row in columns if set(row) - {usual}) + "}"


def _dim_labels(labels: DimLabels) -> str:
    def spelled(letters: str, first: int, second: int, spatial: tuple[int, ...]) -> str:
        names = {first: letters[0], second: letters[1]} | {d: str(i) for i, d in enumerate(spatial)}
        return "".join(names.get(d, "?") for d in range(max(names) + 1))

    return f"{spelled('bf', *labels[:3])}_{spelled('io', *labels[3:6])}->{spelled('bf', *labels[6:])}"


def _replica_groups(groups: ReplicaGroups) -> str:
    return groups.compact or braces(map(braces, groups.groups))


def _operand_aliases(aliases: Sequence[OperandAlias]) -> str:
    return spaced(f"{braces(output)}: ({operand}, {braces(index)})" for output, operand, index in aliases)


def _shaped_literal(literal: Literal) -> str:
    if isinstance(literal.data, tuple):
        return f"( {', '.join(map(_shaped_literal, literal.data))} )"
    return f"{shape_text(literal.shape)} {literal_text(literal)}"


_PRINTERS: dict[str, Callable[[Any], str]] = {
    "int": str,
    "bool": lambda value: "true" if value else "false",
    "float": _float,
    "str": quote,
    "Verbatim": str,
    "Shape": shape_text,
    "Literal": _shaped_literal,
    "DimLabels": _dim_labels,
    "ReplicaGroups": _replica_groups,
    "Computation": repr,
    "tuple[Computation, ...]": spaced,
    "tuple[int, ...]": braces,
    "tuple[tuple[int, ...], ...]": lambda lists: braces(map(braces, lists)),
    "tuple[Shape, ...]": lambda shapes: spaced(map(shape_text, shapes)),
    "tuple[SliceDim, ...]": _slices,
    "tuple[PadDim, ...]": _padding,
    "tuple[WindowDim, ...]": _window,
    "tuple[Precision, ...]": lambda precisions: braces(precision.value for precision in precisions),
    "tuple[OperandAlias, ...]": _operand_aliases,
    **{keywords.__name__: lambda keyword: keyword.value for keywords in Keyword.__subclasses__()},
}
