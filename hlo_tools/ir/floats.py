"""Floats of 16 bits or fewer as bit patterns, so that constants can be read and written without ml_dtypes."""

from __future__ import annotations

from functools import cache

import numpy as np

from hlo_tools.ir.types import Array, ElementType, FloatFormat, Specials


@cache
def _magnitudes(format: FloatFormat) -> Array:
    """The value of each pattern without its sign, and of one more, as if all were finite."""
    fractions, exponents = np.arange(1 << format.mantissa_bits), np.arange((1 << format.exponent_bits) + 1)
    units = np.ldexp(1.0, exponents - format.bias - format.mantissa_bits)
    table: Array = np.multiply.outer(units, fractions + float(len(fractions)))
    if format.has_zero:
        table[0] = fractions * units[1]  # subnormal
    return table.reshape(-1)[: table.size - len(fractions) + 1]


def _finite_count(format: FloatFormat) -> int:
    """How many of the patterns without a sign are finite. They come first, in rising order."""
    reserved = {Specials.IEEE: 1 << format.mantissa_bits, Specials.NAN_ALL_ONES: 1}.get(format.specials, 0)
    return (1 << (format.exponent_bits + format.mantissa_bits)) - reserved


@cache
def _values(format: FloatFormat) -> Array:
    magnitudes, finite = _magnitudes(format)[:-1], _finite_count(format)
    values = np.concatenate([magnitudes] * (1 + format.signed))
    positive, negative = values[: len(magnitudes)], values[len(magnitudes) :]
    positive[finite:] = np.nan
    if format.specials is Specials.IEEE:
        positive[finite] = np.inf
    np.negative(positive[: len(negative)], out=negative)
    if format.specials is Specials.NAN_NEGATIVE_ZERO:
        values[len(positive)] = np.nan
    return values


def decode(type: ElementType, bits: Array) -> Array:
    """The f64 value of each bit pattern."""
    assert type.format is not None
    return np.asarray(_values(type.format)[bits & ((1 << type.bits) - 1)])


def encode(type: ElementType, values: Array) -> Array:
    """The pattern nearest to each f64 value, ties to even. Overflow gives infinity, else NaN, else the largest."""
    assert type.format is not None
    format, size, nan = type.format, np.abs(values), np.isnan(values)
    finite = _finite_count(format)
    steps = _magnitudes(format)[: finite + 1]
    above = np.clip(np.searchsorted(steps, size), 1, finite)
    middle = (steps[above - 1] + steps[above]) / 2
    tie_goes_down = (above % 2 == 1) & (format.mantissa_bits > 0)
    bits = above - ((size < middle) | ((size == middle) & tie_goes_down))
    sign_bit = 1 << (type.bits - 1)
    sign = np.where(np.signbit(values), sign_bit, 0)
    if not format.signed:
        bits = np.where(nan | (values < 0 if format.has_zero else values <= 0), finite, bits)
    elif format.specials is Specials.IEEE:
        bits = np.where(nan, finite | (1 << (format.mantissa_bits - 1)), bits) | sign
    elif format.specials is Specials.NAN_ALL_ONES:
        bits = bits | sign
    elif format.specials is Specials.NAN_NEGATIVE_ZERO:
        bits = np.where(bits == finite, sign_bit, np.where(bits == 0, 0, bits | sign))
    else:
        bits = np.where(nan, sign ^ sign_bit, np.minimum(bits, finite - 1) | sign)
    return np.asarray(bits).astype(f"u{type.itemsize}")
