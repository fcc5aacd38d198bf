"""Ops, shapes and names from what a user writes: plain Python data, or its spelling in HLO text."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.formats.text.pieces import read_piece
from hlo_tools.ir.attributes import OperandAlias, PadDim, Precision, ReplicaGroups, SliceDim, WindowDim
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.op import Field, Op, fields_of
from hlo_tools.ir.plain import literal_of
from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.types import S64


def op_of(op_class: type[Op], attributes: Mapping[str, Any]) -> Op:
    """An op from attributes that are plain data or HLO text. None stands for the default."""
    fields = fields_of(op_class)
    for name in attributes:
        if name not in fields:
            listed = f"it has {', '.join(fields) or 'none'}"
            raise HloError(f"there is no attribute {name!r}", hint=nearest_hint(name, fields) or listed)
    given = {name: _attribute(fields[name], value) for name, value in attributes.items() if value is not None}
    if missing := [name for name, field in fields.items() if field.required and name not in given]:
        raise HloError(f"it needs {', '.join(f'{name}=' for name in missing)}")
    return op_class(**given)


def _attribute(field: Field, value: Any) -> Any:
    convert, expected = _CONVERTERS.get(field.type, (_text, "a string"))
    try:
        if isinstance(value, str) and field.type != "str" and "Computation" not in field.type:
            return read_piece(field.type, value)
        return convert(value)
    except (TypeError, ValueError):
        raise HloError(f"{field.name} must be {expected}, but is {value!r:.60}") from None
    except HloError as error:
        raise HloError(f"{field.name}: {error.message}", hint=error.hint) from None


def shape_of(value: object) -> Shape:
    if not isinstance(value, Shape | str):
        raise HloError(f"{value!r:.60} is not a shape", hint='write one like "f32[2,3]" or "(s32[], f32[4])"')
    return value if isinstance(value, Shape) else read_piece("Shape", value)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d][\w.-]*", name):
        raise HloError(f"{name!r:.60} is not a name", hint="start with a letter or _, then use those, digits, . and -")
    return name


def _integer(value: Any) -> int:
    if not S64.limits[0] <= (number := operator.index(value)) <= S64.limits[1]:
        raise HloError(f"{number} does not fit in 64 bits")
    return number


def integers(values: Any) -> tuple[int, ...]:
    """One integer stands for a list of one."""
    return (_integer(values),) if isinstance(values, int | np.integer) else tuple(map(_integer, values))


def _instance_of(*classes: type) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        if not isinstance(value, classes):
            raise TypeError
        return value

    return checked


def _each(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda values: tuple(map(convert, values))


def _rows(row_class: Callable[..., Any]) -> Callable[[Any], tuple[Any, ...]]:
    return _each(lambda row: row_class(*integers(row)))


def _window_dim(row: Any) -> WindowDim:
    dim = WindowDim(*integers(row))  # type: ignore[arg-type]
    return dim._replace(reversal=bool(dim.reversal))


def _operand_alias(row: Any) -> OperandAlias:
    output, operand, index = row
    return OperandAlias(integers(output), _integer(operand), integers(index))


def _precisions(words: Any) -> tuple[Precision, ...]:
    precisions = tuple(read_piece("Precision", _text(word)) for word in words)
    return () if set(precisions) <= {Precision.DEFAULT} else precisions


_text, _computation = _instance_of(str), _instance_of(Computation)
_CALLEE = "a computation, or a function of a builder and the parameters"
_CONVERTERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "int": (_integer, "an integer"),
    "bool": (lambda value: bool(_instance_of(bool, np.bool_)(value)), "True or False"),
    "float": (lambda value: read_piece("float", repr(float(value))), "a number"),
    "Shape": (shape_of, "a shape"),
    "Literal": (literal_of, "a NumPy array"),
    "ReplicaGroups": (lambda groups: ReplicaGroups(_each(integers)(groups)), "a list of lists of ids"),
    "Computation": (_computation, _CALLEE),
    "tuple[Computation, ...]": (_each(_computation), f"a list, each entry {_CALLEE}"),
    "tuple[int, ...]": (integers, "a list of integers"),
    "tuple[tuple[int, ...], ...]": (_each(integers), "a list of lists of integers"),
    "tuple[Shape, ...]": (_each(shape_of), "a list of shapes"),
    "tuple[SliceDim, ...]": (_rows(SliceDim), "a list of (start, limit[, stride])"),
    "tuple[PadDim, ...]": (_rows(PadDim), "a list of (low, high[, interior])"),
    "tuple[WindowDim, ...]": (_each(_window_dim), "a list of (size[, stride, low, high, ...])"),
    "tuple[Precision, ...]": (_precisions, 'a list like ["highest", "default"]'),
    "tuple[OperandAlias, ...]": (_each(_operand_alias), "a list of (output index, operand, operand index)"),
}
