"""Floats of 16 bits or fewer. They are widened to f32 for each operation, and rounded after it.

From compute capability 8.0 on, a GPU has instructions for the simplest operations on f16 and bf16, which give the same
results. Its f8 conversions saturate, and so are not used.
"""

from __future__ import annotations

import struct

from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.math.primitives import (
    exponent_bias,
    from_bits,
    is_nan,
    less,
    like,
    magnitude,
    mantissa_bits,
    shift_right,
    to_bits,
)
from hlo_tools.backend.loop_ir.builder import LoopBuilder, builder_of
from hlo_tools.backend.loop_ir.nodes import BFLOAT, FLOAT, I16, I32, Binary, Fma, Type, Value
from hlo_tools.ir.types import BF16, F16, ElementType, FloatFormat, Specials

_F32_INFINITY, _F32_QUIET_BIT = 0x7F800000, 0x00400000
_F16_SIGNED_NAN = 0xFE00


def widen(b: LoopBuilder, type: ElementType, x: Value, *, any_nan: bool = False) -> Value:
    """The f32 that has the same value. f32 and f64 stay as they are. With `any_nan`, a NaN may lose its bits."""
    if type.bits >= 32:
        return x
    if type is BF16 and isinstance(x.constant, int):
        if x.constant & 0x7FFF > 0x7F80:  # a NaN, whose payload a Python float might lose
            return from_bits(b.cast("zext", to_bits(x), I32) << 16)
        return b.constant(FLOAT.vector(x.lanes), struct.unpack("<f", struct.pack("<i", x.constant << 16))[0])
    if type is BF16:
        return b.cast("fpext", x, FLOAT)
    if type is F16 and b.target.has_f16_conversions:
        return b.cast("fpext", x, FLOAT) if any_nan or b.target.keeps_nan_payloads else _widen_half(b, x)
    assert type.format is not None
    return _decode(b, type.format, b.cast("zext", to_bits(x), I32))


def narrow(b: LoopBuilder, type: ElementType, x: Value, *, any_nan: bool = False) -> Value:
    """The nearest value to an f32 or f64, ties to even. Overflow gives infinity, else NaN, else the largest value."""
    if type.bits >= 32:
        return b.cast("fpext" if type.bits > x.type.bits else "fptrunc", x, Type("f", type.bits))
    if x.type.bits == 32 and _has_conversion(b, type):
        rounded = b.cast("fptrunc", x, stored_type(type))
        return rounded if any_nan or b.target.keeps_nan_payloads or _is_computed(b, x) else _keep_nan(b, rounded, x)
    if type is BF16 and x.type.bits == 32:
        return truncate_to_bf16(b, b.select(is_nan(x), to_bits(x) | _F32_QUIET_BIT, add_rounding(to_bits(x), 16)))
    assert type.format is not None
    stored = stored_type(type)
    return b.cast("bitcast", b.cast("trunc", _encode(b, type.format, x), stored.as_integer), stored)


def _widen_half(b: LoopBuilder, x: Value) -> Value:
    """A GPU's conversions lose the sign of a NaN, which the total order shows. So a NaN is converted by its bits."""
    wide = b.cast("fpext", x, FLOAT)
    return b.select(is_nan(wide), from_bits(b.cast("sext", to_bits(x), I32) << 13 | _F32_INFINITY), wide)


def _has_conversion(b: LoopBuilder, type: ElementType) -> bool:
    return (type is F16 and b.target.has_f16_conversions) or (type is BF16 and b.target.has_bf16_instructions)


def _is_computed(b: LoopBuilder, x: Value) -> bool:
    """Whether arithmetic gave this float. If it is a NaN, its bits are then the processor's choice anyway."""
    op = b.definition(x)
    return isinstance(op, Fma) or (isinstance(op, Binary) and op.name != "copysign")


def _keep_nan(b: LoopBuilder, rounded: Value, x: Value) -> Value:
    """A GPU's conversions give one NaN for all, so this too is converted by its bits."""
    type, high = rounded.type.scalar, _high_half(b, to_bits(x) | _F32_QUIET_BIT)
    return b.select(is_nan(x), b.cast("bitcast", high if type == BFLOAT else high & _F16_SIGNED_NAN, type), rounded)


def _high_half(b: LoopBuilder, bits: Value) -> Value:
    return b.cast("trunc", shift_right(bits, 16), I16)


def truncate_to_bf16(b: LoopBuilder, bits: Value) -> Value:
    """The bf16 that the bits of an f32 start with."""
    return b.cast("bitcast", _high_half(b, bits), BFLOAT)


def exact_bf16(b: LoopBuilder, x: Value) -> Value:
    """The bf16 that was widened to this f32. Widening it again costs nothing."""
    narrowed = truncate_to_bf16(b, to_bits(x))
    b.remember_cast("fpext", narrowed, x)
    return narrowed


def add_rounding(bits: Value, dropped: int) -> Value:
    """Adds so much that cutting off the low bits then rounds to nearest, ties to even."""
    below_half, is_odd = (1 << (dropped - 1)) - 1, shift_right(bits, dropped) & 1
    if dropped > 1 and bits.lanes > 1 and builder_of(bits).target.has_ternary_logic:
        return (bits | is_odd) + below_half  # setting the lowest bit changes the result only for a tie
    return bits + below_half + is_odd


def _sign_bit(format: FloatFormat) -> int:
    return 1 << (format.exponent_bits + format.mantissa_bits)


def _finite_count(format: FloatFormat) -> int:
    """How many bit patterns without a sign are finite. They come first, so this is also the first that is not."""
    reserved = {Specials.IEEE: 1 << format.mantissa_bits, Specials.NAN_ALL_ONES: 1}.get(format.specials, 0)
    return _sign_bit(format) - reserved


def _decode(b: LoopBuilder, format: FloatFormat, x: Value) -> Value:
    sign_bit, precision = _sign_bit(format), format.mantissa_bits
    size = x & (sign_bit - 1)
    shifted = size << (23 - precision)
    if format.has_zero and b.target.is_gpu:  # a CPU may be slow to multiply a subnormal
        bits = to_bits(from_bits(shifted) * 2.0 ** (127 - format.bias))
    else:
        normal = shifted + ((127 - format.bias) << 23)
        bits = b.select(b.compare("slt", size, 1 << precision), to_bits(_decode_smallest(b, format, size)), normal)
    nan = _F32_INFINITY | _F32_QUIET_BIT
    if format.specials is Specials.NAN_NEGATIVE_ZERO:
        bits = b.select(b.compare("eq", x, sign_bit), nan, bits)
    elif format.specials is not Specials.NONE:
        special = shifted | _F32_INFINITY if format.specials is Specials.IEEE else nan
        bits = b.select(b.compare("sge", size, _finite_count(format)), special, bits)
    return from_bits(bits | ((x & sign_bit) << (32 - sign_bit.bit_length())))


def _decode_smallest(b: LoopBuilder, format: FloatFormat, size: Value) -> Value:
    """For patterns whose exponent field is 0."""
    if not format.has_zero:
        return b.constant(FLOAT, 2.0**-format.bias)
    return b.cast("sitofp", size, FLOAT) * 2.0 ** (1 - format.bias - format.mantissa_bits)


def _encode(b: LoopBuilder, format: FloatFormat, x: Value) -> Value:
    sign_bit, finite = _sign_bit(format), _finite_count(format)
    size = b.op("smin", _encode_size(b, format, magnitude(x)), finite - (format.specials is Specials.NONE))
    if not format.signed:
        return b.select(b.compare("oge" if format.has_zero else "ogt", x, 0), size, finite)
    sign = shift_right(to_bits(x), x.type.bits - sign_bit.bit_length()) & sign_bit
    match format.specials:
        case Specials.IEEE:
            return b.select(is_nan(x), finite | (1 << (format.mantissa_bits - 1)), size) | sign
        case Specials.NAN_NEGATIVE_ZERO:
            return b.select(b.compare("eq", size, 0), 0, size | sign)
        case Specials.NONE:
            return b.select(is_nan(x), sign ^ sign_bit, size | sign)
    return size | sign


def _encode_size(b: LoopBuilder, format: FloatFormat, x: Value) -> Value:
    """The pattern nearest to x >= 0, as if the format's exponent had no upper limit."""
    dropped = mantissa_bits(x.type) - format.mantissa_bits
    rebias = (exponent_bias(x.type) - format.bias) << format.mantissa_bits
    if not format.has_zero:  # powers of two only: a tie goes up, and there is no 0
        nearest = b.op("smax", shift_right(to_bits(x) + (1 << (dropped - 1)), dropped) - rebias, 0)
        return b.select(less(x, 1.5 * 2.0**-format.bias), 0, nearest)
    normal = shift_right(add_rounding(to_bits(x), dropped), dropped) - rebias
    # The last bit of `large` is worth one subnormal step, so the addition does the rounding.
    large = like(x, 2.0 ** (1 - format.bias + dropped))
    return b.select(less(x, 2.0 ** (1 - format.bias)), to_bits(x + large) - to_bits(large), normal)
