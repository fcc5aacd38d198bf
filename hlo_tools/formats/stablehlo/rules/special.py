"""CHLO's special functions, which HLO lacks, in terms of those that it has.

Each is reduced to an asymptotic series, or to a smooth function on an interval, whose Chebyshev series is in
`chebyshev_series.py`. The formulas give drafts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.rules import chebyshev_series as series
from hlo_tools.formats.stablehlo.site import Site, reads
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import (
    equal,
    exp,
    full_like,
    log,
    log1p,
    minimum,
    select,
    sqrt,
)
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.instruction import draft
from hlo_tools.ir.shapes import compatible
from hlo_tools.ir.types import F32, F64

_ASYMPTOTIC = 10  # from here on, seven terms of a series in Bernoulli numbers suffice for f64
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}


def _chebyshev(table: Mapping[int, tuple[float, float, Sequence[float]]], x: Instruction) -> Instruction:
    """The sum of a Chebyshev series, by Clenshaw's recurrence. It is right only on the series' interval."""
    low, high, (first, *middle, second_last, last) = table[x.array.type.bits]
    t = (x - (low + high) / 2) * (2 / (high - low))
    twice = t + t
    current, previous = twice * last + second_last, full_like(t, last)
    for coefficient in reversed(middle):
        current, previous = twice * current + (coefficient - previous), current
    return t * current + (first - previous)


def _polynomial(x: Instruction, coefficients: Sequence[float]) -> Instruction:
    total = full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _bernoulli(x: Instruction) -> list[tuple[int, float]]:
    return list(_BERNOULLI.items())[: 8 if x.array.type is F64 else 4]


def _is_integer(x: Instruction) -> Instruction:
    return equal(x, draft(ops.Floor(), x))


def _angle(x: Instruction) -> Instruction:
    """pi x, less the nearest multiple of pi, with no loss of digits."""
    return (x - draft(ops.RoundNearestEven(), x)) * math.pi


def erfc(x: Instruction) -> Instruction:
    size = minimum(abs(x), 30)
    # The square of the leading bits is exact, and exp would magnify any error in it.
    high = draft(ops.ReducePrecision(11, 20) if x.array.type is F64 else ops.ReducePrecision(8, 10), size)
    smooth = _chebyshev(series.SCALED_ERFC, 4 / (size + 4)) / (size * 2 + 1)
    tail = smooth * exp((high - size) * (high + size)) * exp(-high * high)
    return select(x < 0.5, 1 - draft(ops.Erf(), x), tail)


def erf_inv(x: Instruction) -> Instruction:
    w = -log((1 - x) * (x + 1))
    tail = _chebyshev(series.ERF_INV_TAIL, sqrt(w))
    ratio = select(w < 4, _chebyshev(series.ERF_INV_RATIO, w), tail)
    return x * select(equal(abs(x), 1), math.inf, ratio)


def lgamma(x: Instruction) -> Instruction:
    size = abs(x)
    small, log_size = size < 1, log(size)
    # Below 1, lgamma(x) = lgamma(x + 1) - log x.
    roots = (size - 1) * (size - 2)
    roots = select(small, size * (size - 1), roots)
    near = roots * _chebyshev(series.LGAMMA_WITHOUT_ROOTS, select(small, log1p(size), log_size))
    correction = _polynomial(1 / (size * size), [b / (n * (n - 1)) for n, b in _bernoulli(x)]) / size
    stirling = (size - 0.5) * (log_size - 1) + (correction + (math.log(2 * math.pi) - 1) / 2)
    positive = select(size < _ASYMPTOTIC, select(small, near - log_size, near), stirling)
    # gamma(x) gamma(-x) = -pi / (x sin(pi x))
    reflected = math.log(math.pi) - log(abs(draft(ops.Sine(), _angle(x)))) - log_size - positive
    value = select(x < 0, reflected, positive)
    return select(equal(size, math.inf), math.inf, value)


def digamma(x: Instruction) -> Instruction:
    positive = select(x < 0, 1 - x, x)
    far = positive + _ASYMPTOTIC
    square = 1 / (far * far)
    below = 0.5 / far + square * _polynomial(square, [b / n for n, b in _bernoulli(x)])
    for step in reversed(range(_ASYMPTOTIC)):  # digamma(x) = digamma(x + 1) - 1 / x
        below += 1 / (positive + step)
    value = log(far) - below
    value = select(x < 0, value - math.pi / draft(ops.Tan(), _angle(x)), value)
    return select((x <= 0) & _is_integer(x), math.nan, value)


def zeta(s: Instruction, q: Instruction) -> Instruction:
    """The sum of (q + k)^-s: its first terms, and the rest by the formula of Euler and Maclaurin."""
    far, exponent = q + _ASYMPTOTIC, -s
    factor, rest = s / far / far, 1 / (s - 1) + 0.5 / far
    for n, b in _BERNOULLI.items():
        rest += factor * (b / math.factorial(n))
        factor *= (s + (n - 1)) / far * ((s + n) / far)
    power = far ** (1 - s)
    total = rest * power
    total = select(equal(power, 0), 0, total)
    for step in reversed(range(_ASYMPTOTIC)):
        total += (q + step) ** exponent
    undefined = full_like(s, math.nan)
    at_pole = select(_is_integer(s * 0.5), math.inf, undefined)
    total = select((q <= 0) & _is_integer(q), at_pole, total)
    total = select((s < 1) | ((q < 0) & ~_is_integer(s)), math.nan, total)
    return select(equal(s, 1), math.inf, total)


def polygamma(n: Instruction, x: Instruction) -> Instruction:
    size = exp(lgamma(n + 1)) * zeta(n + 1, x)
    value = select(_is_integer(n * 0.5), -size, size)
    value = select(equal(n, 0), digamma(x), value)
    return select((n < 0) | ~_is_integer(n), math.nan, value)


def bessel_i1e(x: Instruction) -> Instruction:
    size = abs(x)
    far = _chebyshev(series.I1E_FAR, 1 / size) / sqrt(size) * draft(ops.Sign(), x)
    return select(size <= 8, _chebyshev(series.I1E_NEAR, size) * x / (size + 1), far)


def _special(function: Callable[..., Instruction], site: Site) -> Instruction:
    """Narrow floats are computed as f32."""
    operands, shape = site.arrays(function.__code__.co_argcount), site.array
    if not shape.type.is_float or any(x.array.type is not shape.type for x in operands):
        raise HloError("the operands and the result must be floats of one type")
    if not compatible(operands[0].shape, operands[-1].shape):
        raise HloError(f"the operands must have one shape, but are {operands[0].shape} and {operands[-1].shape}")
    wide = (site.convert(x, F64 if shape.type is F64 else F32) for x in operands)
    return site.convert(site.adopt(function(*wide)), shape.type)


for _function in (bessel_i1e, digamma, erf_inv, erfc, lgamma, polygamma, zeta):
    reads(f"chlo.{_function.__name__}")(partial(_special, _function))
