"""Conversions between element types."""

from __future__ import annotations

from hlo_tools.backend.emit.arithmetic.narrow_floats import narrow, truncate_to_bf16, widen
from hlo_tools.backend.emit.elements import Element, from_stored, held_type, stored_type, to_stored
from hlo_tools.backend.emit.math.primitives import (
    at_least,
    at_most,
    copysign,
    is_nan,
    less,
    magnitude,
    mantissa_bits,
    to_bits,
)
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import DOUBLE, FLOAT, I32, Conversion, Type, Value
from hlo_tools.ir.types import BF16, PRED, ElementType


def convert(b: LoopBuilder, x: Element, source: ElementType, target: ElementType) -> Element:
    """HLO's `convert`. A complex number that becomes a real one loses its imaginary part."""
    if source is target:
        return x
    if target is PRED and source.is_complex:
        return (b.compare("une", x[0], 0) | b.compare("une", x[1], 0),)
    real = _convert_real(b, x[0], source.real, target.real)
    if not target.is_complex:
        return (real,)
    return real, _convert_real(b, x[1], source.real, target.real) if source.is_complex else b.constant(real.type, 0)


def bitcast(b: LoopBuilder, x: Element, source: ElementType, target: ElementType) -> Element:
    """The same bits as another type of the same width."""
    assert source.bits == target.bits and source.is_complex == target.is_complex, (source, target)
    return tuple(from_stored(b, target, b.cast("bitcast", to_stored(b, source, v), stored_type(target))) for v in x)


def stochastic_convert(b: LoopBuilder, x: Value, random: Value, source: ElementType, target: ElementType) -> Value:
    """To an integer. It rounds away from 0 if `random`, read as a fraction, is below the fraction of x."""
    x = widen(b, source, x)
    whole = b.op("trunc", magnitude(x))
    fraction = b.select(less(whole, magnitude(x)), magnitude(x) - whole, 0)
    threshold = b.cast("fptoui", fraction * 2.0**source.bits, random.type)
    rounded = b.select(b.compare("ult", random, threshold), whole + 1, whole)
    return _float_to_integer(b, copysign(rounded, x), target)


def _convert_real(b: LoopBuilder, x: Value, source: ElementType, target: ElementType) -> Value:
    if source.is_float:
        x = widen(b, source, x, any_nan=not target.is_float)
        if target is PRED:
            return b.compare("une", x, 0)
        return narrow(b, target, x) if target.is_float else _float_to_integer(b, x, target)
    if target is PRED:
        return b.compare("ne", x, 0)
    if target.is_integer:
        return from_stored(b, target, b.resize(x, held_type(target), signed=source.is_signed))
    if source is PRED:
        return b.select(x, *(narrow(b, target, b.constant(FLOAT, number), any_nan=True) for number in (1, 0)))
    return _integer_to_float(b, x, source, target)


def _integer_to_float(b: LoopBuilder, x: Value, source: ElementType, target: ElementType) -> Value:
    """Rounds once: the intermediate float holds the integer exactly, or else has a sticky bit set."""
    assert target.format is not None
    name: Conversion = "sitofp" if source.is_signed else "uitofp"
    if target.bits >= 32:
        return b.cast(name, x, held_type(target))
    if target is BF16 and source.bits <= 8 and not b.target.has_bf16_instructions:  # there is nothing to round
        return truncate_to_bf16(b, to_bits(b.cast(name, x, FLOAT)))
    if source.bits < 24 or target.format.bias < 24:  # whatever f32 would round overflows the target
        return narrow(b, target, b.cast(name, x, FLOAT), any_nan=True)
    if source.bits == 64:
        fits = b.compare("ult", b.op("abs", x) if source.is_signed else x, 1 << 53)
        x = b.select(fits, x, (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF)  # bit 11 is the sticky bit for those below it
    return narrow(b, target, b.cast(name, x, DOUBLE))


def _float_to_integer(b: LoopBuilder, x: Value, target: ElementType) -> Value:
    """Truncates and saturates; NaN gives 0. LLVM's own saturating conversion goes lane by lane on x86."""
    low, high = target.limits
    inexact_bits = max(0, high.bit_length() - mantissa_bits(x.type) - 1)
    highest_float = high >> inexact_bits << inexact_bits
    inside = b.select(is_nan(x), 0, at_most(at_least(x, low), highest_float))
    if target.bits < 32:
        return b.cast("trunc", b.cast("fptosi", inside, I32), held_type(target))
    result = b.cast("fptosi" if target.is_signed else "fptoui", inside, Type("i", target.bits))
    return b.select(less(highest_float, x), high, result) if inexact_bits else result
