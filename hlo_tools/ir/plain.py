"""Attributes as plain Python data, and element types and constants from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir.attribute_text import attribute_texts
from hlo_tools.ir.attributes import DimLabels, ReplicaGroups
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Keyword, fields_of
from hlo_tools.ir.ops.unknown import Unknown
from hlo_tools.ir.types import ELEMENT_TYPES, ElementType, type_of

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Instruction


def attributes_of(instr: Instruction) -> dict[str, Any]:
    op = instr.op
    found = {name: _plain(getattr(op, name)) for name in fields_of(type(op))}
    if isinstance(op, Unknown):
        found = attribute_texts(op)
    if isinstance(found.get("dim_labels"), DimLabels):
        found["dim_labels"] = attribute_texts(instr.op)["dim_labels"]
    if instr.sharding:
        found["sharding"] = str(instr.sharding)
    if instr.backend_config:
        found["backend_config"] = instr.backend_config
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, Keyword):
        return value.value
    if isinstance(value, ReplicaGroups):
        return value.groups
    if isinstance(value, Literal):
        return value.array() if isinstance(value.data, bytes) else _plain(value.data)
    return tuple(map(_plain, value)) if type(value) is tuple else value


def element_type_of(value: Any) -> ElementType:
    """From HLO's name for it, or a NumPy type."""
    if isinstance(value, ElementType):
        return value
    if isinstance(value, str):  # never NumPy's strings, in which u8 and f16 count bytes
        found = ELEMENT_TYPES.get(value)
    else:
        found = type_of(np.dtype(value)) if isinstance(value, type | np.dtype) else None
    if found is None:
        raise HloError(f"{value!r:.60} is not an element type", hint='name one like "f32" or "s8", or give a dtype')
    return found


def literal_of(values: Any, type: ElementType | None = None) -> Literal:
    """Floats are rounded to `type`, but nothing is wrapped or cut off. Without a type, arrays keep their own."""
    if type is None and isinstance(values, tuple):
        return Literal.tuple_of(tuple(map(literal_of, values)))
    if type is None and not isinstance(values, np.ndarray | np.generic):
        raise HloError(f"{values!r:.60} has no element type", hint="give a NumPy array, or use Builder.constant")
    try:
        array = np.asarray(values)
    except ValueError:
        raise HloError(f"the rows of {values!r:.60} differ in length") from None
    own = type_of(array.dtype)
    if own is not None and type in (None, own):
        return Literal.from_array(array.astype(own.dtype, copy=False))
    if type is None or not all(isinstance(x, int | float) for x in (array.flat if own is None else ())):
        raise HloError(f"{values!r:.60} is not an array of numbers")
    if own is not None and own.is_complex and not type.is_complex:
        raise HloError(f"{type} cannot hold the complex {values!r:.60}")
    if not type.is_inexact:
        array = np.asarray(values, object)  # NumPy would make floats of a list with integers of both signs past 2**63
        low, high = type.limits
        for number in array.flat:
            if not low <= number <= high or number != int(number):
                raise HloError(f"{type} cannot hold {number}", hint=f"use a whole number from {low} to {high}")
        array = array.astype(np.int64 if type.is_signed else np.uint64)
    try:
        return Literal.of(type, array)
    except OverflowError:
        raise HloError(f"{type} cannot hold {values!r:.60}") from None
