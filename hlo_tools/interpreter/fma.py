"""Fused multiply-add. NumPy has none, so the one rounding is made from error-free transformations."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from hlo_tools.interpreter.elementwise import rounded
from hlo_tools.interpreter.numbers import element_type, widest
from hlo_tools.interpreter.rules import evaluates
from hlo_tools.ir import ops
from hlo_tools.ir.types import F64, Array

_SAFE_EXPONENT = 400  # within it, no partial product overflows or underflows


@evaluates(ops.Fma)
def fma(op: ops.Fma, x: Array, y: Array, z: Array) -> Array:
    if (type := element_type(x)) is F64:
        return _fma_f64(*map(np.atleast_1d, (x, y, z))).reshape(x.shape)
    return rounded(_sum_rounded_to_odd(widest(x) * widest(y), widest(z)), type)  # the product is exact in f64


def _fma_f64(x: Array, y: Array, z: Array) -> Array:
    """Boldo and Melquiond's emulation, and rational arithmetic for the few elements outside its range."""
    product, product_error = _two_product(x, y)
    total, sum_error = _two_sum(z, product)
    tail = _sum_rounded_to_odd(sum_error, product_error)
    result = np.where(np.isfinite(tail) & (tail != 0), total + tail, total)
    finite = np.isfinite(x) & np.isfinite(y)
    result = np.where(finite & np.isinf(z), z, result)  # even if the product overflows
    extreme = np.abs([np.frexp(v)[1] for v in (x, y, z)]).max(axis=0) > _SAFE_EXPONENT
    extreme &= finite & np.isfinite(z) & (x != 0) & (y != 0)
    result[extreme] = list(map(_rational_fma, x[extreme], y[extreme], z[extreme]))
    return result


def _rational_fma(x: float, y: float, z: float) -> float:
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """Knuth's: the rounded sum, and its error."""
    total = x + y
    y_part = total - x
    return total, (x - (total - y_part)) + (y - y_part)


def _two_product(x: Array, y: Array) -> tuple[Array, Array]:
    """Dekker's: the rounded product, and its error."""
    (x_high, x_low), (y_high, y_low), product = _halves(x), _halves(y), x * y
    return product, ((x_high * y_high - product) + x_high * y_low + x_low * y_high) + x_low * y_low


def _halves(x: Array) -> tuple[Array, Array]:
    """Veltkamp's split into two numbers of 26 bits."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _sum_rounded_to_odd(x: Array, y: Array) -> Array:
    """An inexact sum gets an odd last bit, so that a second rounding cannot take it for a tie."""
    total, error = map(np.asarray, _two_sum(x, y))
    moves = np.isfinite(total) & (error != 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)
