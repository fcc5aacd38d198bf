"""`mulhi` and `fma`, which need a product of twice the width of their type, from ordinary multiplications.

Every product of floats here is exact, so a backend that contracts it with an addition changes nothing.
"""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import (
    equal,
    is_finite,
    select,
)
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.instruction import draft
from hlo_tools.ir.types import F32, F64, integer_type
from hlo_tools.passes.expand.float_parts import (
    bits_of,
    clip,
    convert,
    exponent_of,
    float_of,
    ldexp,
    mantissa_bits,
    times_sign,
)
from hlo_tools.passes.rewriting import rule_pass

MULHI_RULES = rule_pass(
    "mulhi-expander", "Rewrite each `mulhi` as a wider `multiply`, or as four of half the width.", forced=True
)
FMA_RULES = rule_pass("fma-expander", "Rewrite each `fma` as f64 arithmetic that also rounds only once.", forced=True)

# An addend whose exponent is this far above the product's is the result. One this far below only breaks ties.
_DOMINANT, _NEGLIGIBLE = 128, -400
_HALF_OF_LEAST_SUBNORMAL = -1075  # as an exponent


@MULHI_RULES.rule(ops.Mulhi, static_only=True)
def expand_mulhi(instr: Instruction, b: Builder) -> Instruction | None:
    type, (x, y) = instr.array.type, instr.operands
    if type.bits < 64:
        wide = integer_type(max(32, 2 * type.bits), signed=type.is_signed)
        return convert(convert(x, wide) * convert(y, wide) >> type.bits, type)
    mask = (1 << 32) - 1  # `>>` keeps the sign of the high halves, and the low ones have none
    x_high, x_low, y_high, y_low = x >> 32, x & mask, y >> 32, y & mask
    middle = x_high * y_low + (x_low * y_low >> 32 & mask)
    return x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & mask) >> 32)


@FMA_RULES.rule(ops.Fma, static_only=True)
def expand_fma(instr: Instruction, b: Builder) -> Instruction | None:
    """f64 holds the product of narrower floats exactly."""
    if (type := instr.array.type) is F64:
        return _fma_f64(*instr.operands)
    x, y, z = (convert(operand, F64) for operand in instr.operands)
    total = _sum_rounded_to_odd(x * y, z)
    if type is not F32:  # a backend may convert by way of f32, which must not round again
        total = _shortened_to_odd(total, mantissa_bits(instr) + 2)
    return convert(total, type)


def _fma_f64(x: Instruction, y: Instruction, z: Instruction) -> Instruction:
    """Boldo and Melquiond's emulation, on operands scaled so that no step overflows or underflows."""
    x_exponent, y_exponent, z_exponent = map(exponent_of, (x, y, z))
    scale = x_exponent + y_exponent
    gap = z_exponent - scale
    product, product_error = _two_product(ldexp(x, -x_exponent), ldexp(y, -y_exponent))
    total, sum_error = _two_sum(product, ldexp(ldexp(z, -z_exponent), clip(_NEGLIGIBLE, gap, _DOMINANT)))
    result = _scaled_sum(total, _sum_rounded_to_odd(sum_error, product_error), scale)
    result = select(~is_finite(z) | ((gap > _DOMINANT) & ~equal(z, 0)), z, result)
    return select(is_finite(x) & is_finite(y) & ~equal(x, 0) & ~equal(y, 0), result, x * y + z)


def _scaled_sum(x: Instruction, y: Instruction, scale: Instruction) -> Instruction:
    """(x + y) 2^scale. Scaling to a subnormal rounds again, so the sum's error decides where that meets a tie."""
    total, error = _two_sum(x, y)
    lost = total - ldexp(ldexp(total, scale), -scale)
    is_tie = equal(ldexp(abs(lost), scale - _HALF_OF_LEAST_SUBNORMAL), 1)
    return ldexp(select(is_tie & (times_sign(error, lost) > 0), total + lost, total), scale)


def _two_product(x: Instruction, y: Instruction) -> tuple[Instruction, Instruction]:
    """The rounded product and its error, from the products of halves of 26 bits."""
    x_high, y_high = (draft(ops.ReducePrecision(exponent_bits=11, mantissa_bits=25), v) for v in (x, y))
    x_low, y_low = x - x_high, y - y_high
    high, error = _two_sum(x_high * y_high, x_high * y_low + x_low * y_high)
    return _two_sum(high, error + x_low * y_low)


def _two_sum(x: Instruction, y: Instruction) -> tuple[Instruction, Instruction]:
    """The rounded sum and its error, by Dekker's Fast2Sum. XLA would cancel a constant out of Knuth's TwoSum."""
    total, is_ordered = x + y, abs(x) >= abs(y)
    return total, select(is_ordered, y, x) - (total - select(is_ordered, x, y))


def _sum_rounded_to_odd(x: Instruction, y: Instruction) -> Instruction:
    """An inexact sum gets an odd last bit, so that a second rounding cannot take it for a tie."""
    total, error = _two_sum(x, y)
    bits = bits_of(total)
    truncated = select(times_sign(error, total) < 0, bits - 1, bits)
    return select(abs(error) > 0, float_of(truncated | 1, F64), total)


def _shortened_to_odd(x: Instruction, kept: int) -> Instruction:
    """Rounded to odd at so many bits of mantissa."""
    bits, unit = bits_of(x), 1 << (mantissa_bits(x) - kept)
    return select(equal(bits & (unit - 1), 0), x, float_of(bits & -unit | unit, F64))
