"""Stochastic rounding, and bit casts between widths, as integer arithmetic."""

from __future__ import annotations

import functools
import operator

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import F32, F64, PRED, U64, ElementType
from hlo_tools.passes.expand.bit_patterns import from_bits, pattern_type, to_bits
from hlo_tools.passes.expand.bitcasts import reinterpret
from hlo_tools.passes.rewriting import rule_pass

STOCHASTIC_RULES = rule_pass(
    "stochastic_convert_decomposer",
    "Rewrite each `stochastic-convert` to an integer as a comparison and a `convert`.",
    forced=True,
    required=True,
)
BITCAST_RULES = rule_pass(
    "bitcast_dtypes_expander",
    "Rewrite each `bitcast-convert` between types of different widths as shifts.",
    forced=True,
    required=True,
)


@STOCHASTIC_RULES.rule(ops.StochasticConvert, static_only=True)
def round_stochastically(instr: Instruction, b: Builder) -> Instruction | None:
    """The magnitude rounds up if the random bits, read as a fraction, are below its own fraction."""
    x, random = instr.operands
    if not instr.array.type.is_integer:
        return None
    x = b.convert(x, F64 if x.array.type is F64 else F32)
    magnitude = b.emit(ops.Abs(), x)
    whole = b.emit(ops.Floor(), magnitude)
    fraction = (magnitude - whole) * 2.0**random.array.type.bits
    up = b.convert(random, U64) < b.convert(fraction, U64)
    rounded = whole + b.convert(up, x.array.type)
    return b.convert(rounded * b.emit(ops.Sign(), x), instr.array.type)


@BITCAST_RULES.rule(ops.BitcastConvert, static_only=True)
def split_or_join_bits(instr: Instruction, b: Builder) -> Instruction | None:
    """The pieces of a wide element lie along the last dimension, low bits first."""
    x, result = instr.operands[0], instr.array
    source, target = x.array.type, result.type
    if source.is_complex or PRED in (source, target):
        return b.reshape(reinterpret(b, x, target), result.dims)
    if source.bits == target.bits:
        return None
    change = _split if source.bits > target.bits else _join
    return from_bits(b, change(b, to_bits(b, x), source, target), target)


def _split(b: Builder, bits: Instruction, wide: ElementType, narrow: ElementType) -> Instruction:
    rank = bits.array.rank
    copies = b.broadcast(bits, (*bits.array.dims, wide.bits // narrow.bits), range(rank))
    return b.emit(ops.ShiftRightLogical(), copies, b.iota(copies.array, rank) * narrow.bits)


def _join(b: Builder, bits: Instruction, narrow: ElementType, wide: ElementType) -> Instruction:
    *dims, count = bits.array.dims
    pieces = [b.convert(b.reshape(b.slice(bits, len(dims), i, i + 1), dims), pattern_type(wide)) for i in range(count)]
    shifted = [pieces[i] << (i * narrow.bits) for i in range(1, count)]
    return functools.reduce(operator.or_, shifted, pieces[0])
