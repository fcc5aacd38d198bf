"""Going between real elements and their bit patterns as unsigned integers.

No integer type has 6 bits, so the patterns of the 6-bit floats are held in u8 and looked up in tables.
"""

from __future__ import annotations

import numpy as np

from hlo_tools.ir import floats, ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import F8E4M3FN, U8, ElementType, integer_type
from hlo_tools.passes.shorthands import picked


def pattern_type(type: ElementType) -> ElementType:
    return U8 if type.bits == 6 else integer_type(type.bits, signed=False)


def same_bits(b: Builder, x: Instruction, type: ElementType) -> Instruction:
    """`x` as another type of the same width."""
    return x if x.array.type is type else b.emit(ops.BitcastConvert(), x, shape=x.array.with_type(type))


def to_bits(b: Builder, x: Instruction) -> Instruction:
    type = x.array.type
    if type.bits != 6:
        return same_bits(b, x, pattern_type(type))
    patterns = floats.encode(type, floats.decode(F8E4M3FN, np.arange(256)))  # f8e4m3fn holds each value exactly
    return _looked_up(b, b.constant(U8, patterns), same_bits(b, b.convert(x, F8E4M3FN), U8))


def from_bits(b: Builder, bits: Instruction, type: ElementType) -> Instruction:
    """The elements whose patterns are the low bits of some unsigned integers."""
    bits = b.convert(bits, pattern_type(type))
    if type.bits != 6:
        return same_bits(b, bits, type)
    return _looked_up(b, b.constant(type, floats.decode(type, np.arange(64))), bits & 63)


def _looked_up(b: Builder, table: Instruction, indices: Instruction) -> Instruction:
    return b.reshape(picked(b, table, 0, b.reshape(indices, [indices.array.size])), indices.array.dims)
