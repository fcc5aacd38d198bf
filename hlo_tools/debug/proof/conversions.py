"""Changes of element type. Floats under 16 bits are tables one way and step functions the other."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
import z3

from hlo_tools.debug.proof.functions import TABLE_BITS, Function, step_function, tabulated
from hlo_tools.debug.proof.ieee import Float, fp_sort, from_fp
from hlo_tools.debug.proof.scalars import (
    Scalar,
    Term,
    bits,
    choose,
    constant,
    from_bits,
    has_nan,
    is_nan,
    numeral,
    of_parts,
    of_term,
    patterns_of,
    resized,
)
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import floats, ops
from hlo_tools.ir.types import BF16, F16, F32, F64, PRED, ElementType


def is_tiny(type: ElementType) -> bool:
    """Whether it is one of the 4-, 6- and 8-bit floats."""
    return type.is_float and type.bits <= TABLE_BITS


def convert(x: Scalar, type: ElementType) -> Scalar:
    """As the op does: floats round once, integers wrap, and a float saturates to an integer."""
    source = x.type
    if source is type:
        return x
    if type.is_complex:
        parts = x.parts if source.is_complex else [x, constant(type.real, 0)]
        return of_parts(type, [convert(part, type.real) for part in parts])
    if source.is_complex:
        if type is PRED:
            return of_term(PRED, z3.Or([convert(part, PRED).term for part in x.parts]))
        return convert(x.parts[0], type)
    if source is PRED:
        return choose(x.term, constant(type, 1), constant(type, 0))
    if source.bits <= TABLE_BITS and (source.is_float or type.is_float):
        return from_bits(type, tabulated(ops.Convert(), type, source, keeps_nan_bits=True)(bits(x)))
    if type is PRED:
        return of_term(PRED, z3.Not(Float(source, x.term).is_zero) if source.is_float else x.term != 0)
    if type.is_float:
        return _float_to_float(x, type) if source.is_float else of_term(type, _conversion(source, type)(x.term))
    if source.is_float:
        return of_term(type, _to_integer(Float(source, x.term), type))
    return of_term(type, resized(x.term, type.bits, signed=source.is_signed))


def stochastic_convert(x: Scalar, random: Scalar, type: ElementType) -> Scalar:
    if not type.is_integer:
        raise UnsupportedError(f"stochastic-convert is defined only for integer results, not for {type}")
    wide = convert(x, F32) if is_tiny(x.type) else x
    return of_term(type, _to_integer(Float(wide.type, wide.term), type, random.term))


def _to_integer(x: Float, type: ElementType, random: Term | None = None) -> Term:
    """The size rounds down, or up if the `random` bits are less than as many bits of its fraction. NaN gives 0."""
    fraction_bits = 0 if random is None else random.size()
    width = max(type.bits + fraction_bits + 1, x.type.bits)
    shift = resized(x.exponent, width) + (fraction_bits - x.format.bias - x.format.mantissa_bits)
    significand = resized(x.significand, width)
    size = z3.If(shift < 0, z3.LShR(significand, -shift), significand << shift)  # in fixed point
    if random is not None:
        size = z3.LShR(size, fraction_bits) + z3.If(z3.ULT(random, resized(size, fraction_bits)), numeral(1, width), 0)
    low, high = type.limits
    limit = z3.If(x.is_negative, numeral(-low, width), numeral(high, width))
    size = resized(z3.If(z3.Or(abs(x) >= 2.0**type.bits, z3.UGT(size, limit)), limit, size), type.bits)
    return z3.If(x.is_nan, 0, z3.If(x.is_negative, -size, size))


def _float_to_float(x: Scalar, type: ElementType) -> Scalar:
    """A NaN keeps its sign, and its payload is left open."""
    (pattern,) = x.patterns
    if is_tiny(type):
        return of_term(type, _conversion(x.type, type)(pattern))
    source = Float(x.type, x.term)
    result = Float(type, _conversion(x.type, type)(abs(source).bits)).signed(source.sign)
    nan = open_nan(f"convert.{x.type}", type, pattern)
    nan = Float(type, nan).signed(Float(x.type, pattern).sign).bits
    return Scalar(type, (result.bits,), (z3.If(source.is_nan, nan, result.bits),))


def open_nan(name: str, type: ElementType, *operands: Term) -> Term:
    """A NaN that an operation makes. Processors differ in its bits, so we assume only that its operands decide them."""
    pattern = z3.Function(f"nan.{name}.{type}", *(x.sort() for x in operands), z3.BitVecSort(type.bits))(*operands)
    return z3.If(is_nan(of_term(type, pattern)), pattern, constant(type, math.nan).term)


def round_result(x: Float, type: ElementType) -> Term:
    """The result of arithmetic on tiny floats. In a type without NaN, an invalid operation gives +0."""
    return _conversion(x.type, type)(x.unless(x.is_nan, math.nan if has_nan(type) else 0.0).bits)


@cache
def _conversion(source: ElementType, type: ElementType) -> Function:
    def definition(x: Term) -> Term:
        if source.is_integer:
            return _integer_to_float(x, source, type)
        return _to_tiny(Float(source, x), type) if is_tiny(type) else _rounded(Float(source, x), type).bits

    return Function(ops.Convert(), type, [source], definition=definition, is_cheap=True, keeps_nan_bits=is_tiny(type))


def _rounded(x: Float, type: ElementType) -> Float:
    if x.type is BF16 and type is F32:
        return Float(F32, z3.Concat(x.bits, numeral(0, 16))).unless(x.is_nan, math.nan)
    if x.type is F32 and type is BF16:
        to_even = x.bits + 0x7FFF + resized(z3.Extract(16, 16, x.bits), 32)
        return Float(BF16, z3.Extract(31, 16, to_even)).unless(x.is_nan, math.nan)
    if {x.type, type} == {F16, BF16}:
        x = _rounded(x, F32)
    return from_fp(type, z3.fpFPToFP(z3.RNE(), x.fp, fp_sort(type)))


def _integer_to_float(x: Term, source: ElementType, type: ElementType) -> Term:
    """Normalise, then round to even. The way to a tiny float leads through an f64 rounded to odd."""
    result = F64 if is_tiny(type) else type
    assert result.format is not None
    mantissa_bits, width = result.format.mantissa_bits, 128
    is_negative = x < 0 if source.is_signed else z3.BoolVal(False)
    size, exponent = z3.If(is_negative, -x, x), numeral(result.format.bias + source.bits - 2, width)
    for step in (1 << i for i in reversed(range(source.bits.bit_length() - 1))):
        is_short = z3.Extract(source.bits - 1, source.bits - step, size) == 0
        size, exponent = z3.If(is_short, size << step, size), z3.If(is_short, exponent - step, exponent)
    aligned = z3.Concat(size, numeral(0, width - source.bits))
    kept, rest = z3.LShR(aligned, width - mantissa_bits - 1), aligned << (mantissa_bits + 1)
    if is_tiny(type):
        kept |= z3.If(rest != 0, numeral(1, width), 0)
    else:
        kept += z3.If(z3.UGT(rest | (kept & 1), 1 << (width - 1)), numeral(1, width), 0)
    magnitude = (exponent << mantissa_bits) + kept  # the leading bit adds the 1 that the exponent lacks
    infinity = constant(result, math.inf).term.as_long()
    magnitude = z3.If(x == 0, 0, z3.If(z3.UGT(magnitude, infinity), infinity, magnitude))
    pattern = z3.Concat(z3.If(is_negative, numeral(1, 1), 0), resized(magnitude, result.bits - 1))
    return _to_tiny(Float(F64, pattern), type) if is_tiny(type) else pattern


def _to_tiny(x: Float, type: ElementType) -> Term:
    if x.type.bits < 32:
        x = _rounded(x, F32).signed(x.sign)
    return z3.substitute_vars(_rounding_steps(x.type, type), x.bits)


@cache
def _rounding_steps(source: ElementType, type: ElementType) -> Term:
    """The result can change only at or just after a zero, an infinity, or the middle between two neighbours."""
    values = floats.decode(type, np.arange(1 << type.bits))
    values = np.unique(np.abs(values[np.isfinite(values)]))
    beyond = values[-1] + 2.0 ** (math.frexp(values[-1])[1] - 2 - (type.format.mantissa_bits if type.format else 0))
    edges = np.concatenate([[0.0, beyond, math.inf], (values[:-1] + values[1:]) / 2]).astype(source.dtype)
    starts = sorted({edge + step for edge in patterns_of(np.concatenate([edges, -edges])) for step in (0, 1)})
    results = _conversion(source, type).evaluate(starts)
    return step_function(z3.Var(0, z3.BitVecSort(source.bits)), starts, results, type.bits)
