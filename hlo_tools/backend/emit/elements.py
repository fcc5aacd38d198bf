"""How the loop IR holds an element of each HLO type."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import BFLOAT, BOOL, HALF, I8, Type, Value
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import BF16, F16, PRED, ElementType

# The real and imaginary parts of a complex number; one value for any other type. Each part is a vector, or a scalar
# if all lanes are equal.
Element = tuple[Value, ...]


def part_count(type: ElementType) -> int:
    return 2 if type.is_complex else 1


@cache
def stored_type(type: ElementType) -> Type:
    """What memory holds for each part. A float of 8 bits or fewer is held as its bits, in an i8."""
    if type in (F16, BF16):
        return HALF if type is F16 else BFLOAT
    bits = 8 * type.real.itemsize
    return Type("f" if type.is_inexact and bits >= 32 else "i", bits)


def held_type(type: ElementType) -> Type:
    """What a register holds for each part. A sub-byte integer is extended to 8 bits, by its sign if it has one."""
    return BOOL if type is PRED else stored_type(type)


def from_stored(b: LoopBuilder, type: ElementType, x: Value) -> Value:
    """For a sub-byte type, this also wraps an 8-bit result to the type's range."""
    if type is PRED:
        return b.compare("ne", x, 0)
    if type.bits >= 8:
        return x
    unused = 8 - type.bits
    return b.op("ashr", x << unused, unused) if type.is_signed else x & (1 << type.bits) - 1


def to_stored(b: LoopBuilder, type: ElementType, x: Value) -> Value:
    if type is PRED:
        return b.cast("zext", x, I8)
    return x & (1 << type.bits) - 1 if type.bits < 8 and type.is_signed else x


def literal_element(b: LoopBuilder, literal: Literal) -> Element:
    """The first element of a literal, bit for bit."""
    assert isinstance(literal.shape, ArrayShape) and isinstance(literal.data, bytes)
    type = literal.shape.type
    if not type.is_inexact:
        return (b.constant(held_type(type), int(literal.values().flat[0])),)
    stored, count = stored_type(type), part_count(type)
    bits = np.frombuffer(literal.data, f"i{stored.bits // 8}", count)
    numbers = bits.view(f"f{stored.bits // 8}") if stored.bits >= 32 else bits
    return tuple(
        b.constant(stored, number.item())
        if number == number
        else b.cast("bitcast", b.constant(stored.as_integer, int(pattern)), stored)  # keeps a NaN's payload
        for number, pattern in zip(numbers, bits, strict=True)
    )


def number_element(b: LoopBuilder, type: ElementType, number: complex) -> Element:
    return literal_element(b, Literal.of(type, number))


def select_element(b: LoopBuilder, condition: Value, x: Element, y: Element) -> Element:
    return tuple(b.select(condition, *parts) for parts in zip(x, y, strict=True))


def flatten(elements: Sequence[Element]) -> list[Value]:
    """The parts of all the elements, as loops carry them."""
    return [part for element in elements for part in element]


def regroup(parts: Sequence[Value], like: Sequence[Element]) -> list[Element]:
    """The inverse of `flatten`."""
    remaining = iter(parts)
    return [tuple(next(remaining) for _ in element) for element in like]
