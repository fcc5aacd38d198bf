"""The transcendental functions. Each is calculated in f64 or c128 and rounded once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlo_tools.interpreter.elementwise import calculates, divide_complex, multiply_complex
from hlo_tools.interpreter.numbers import make_complex
from hlo_tools.ir import ops
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import Array, Kind

_UFUNCS: list[tuple[type[Op], Kind, np.ufunc]] = [
    (ops.Acos, Kind.INEXACT, np.arccos),
    (ops.Acosh, Kind.FLOAT, np.arccosh),
    (ops.Asin, Kind.FLOAT, np.arcsin),
    (ops.Asinh, Kind.FLOAT, np.arcsinh),
    (ops.Atan2, Kind.FLOAT, np.arctan2),
    (ops.Atanh, Kind.INEXACT, np.arctanh),
    (ops.Cbrt, Kind.FLOAT, np.cbrt),
    (ops.Cosh, Kind.INEXACT, np.cosh),
    (ops.Cosine, Kind.INEXACT, np.cos),
    (ops.Exp2, Kind.FLOAT, np.exp2),
    (ops.Exponential, Kind.INEXACT, np.exp),
    (ops.ExponentialMinusOne, Kind.FLOAT, np.expm1),
    (ops.Log, Kind.INEXACT, np.log),
    (ops.Log2, Kind.FLOAT, np.log2),
    (ops.LogPlusOne, Kind.FLOAT, np.log1p),
    (ops.Sine, Kind.INEXACT, np.sin),
    (ops.Sinh, Kind.INEXACT, np.sinh),
    (ops.Sqrt, Kind.INEXACT, np.sqrt),
    (ops.Tan, Kind.INEXACT, np.tan),
    (ops.Tanh, Kind.INEXACT, np.tanh),
]
for _cls, _kinds, _ufunc in _UFUNCS:
    calculates(_cls, _kinds, in_f64=True)(_ufunc)


@calculates(ops.Erf, in_f64=True, library="scipy.special")
def erf(x: Array) -> Array:
    import scipy.special

    return np.asarray(scipy.special.erf(x))


@calculates(ops.Rsqrt, Kind.FLOAT, in_f64=True)
def rsqrt(x: Array) -> Array:
    return np.asarray(1 / np.sqrt(x))


@calculates(ops.Logistic, Kind.FLOAT, in_f64=True)
def logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))  # it cannot overflow
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


@calculates(ops.Power, Kind.FLOAT, in_f64=True)
def power(x: Array, y: Array) -> Array:
    """C's pow, correctly rounded at a few exponents. NumPy has shortcuts for those, but only where one is repeated.

    Without this the result would depend on strides, and a signalling NaN to the power 0 would be NaN.
    """
    result = np.power(x, y)
    for exponent, formula in _SIMPLE_POWERS.items():
        if np.any(y == exponent):
            result = np.where(y == exponent, formula(x), result)
    return np.where(x == 1, x, result)


_SIMPLE_POWERS: dict[float, Callable[[Array], Array]] = {
    -1: np.reciprocal,
    0: np.ones_like,
    0.5: lambda x: np.where(np.isinf(x), np.inf, np.sqrt(x) + 0),  # -inf gives inf, and -0 gives 0
    1: np.positive,
    2: np.square,
}


# Builds of NumPy differ where one part is NaN. These three give glibc's values there.


@calculates(ops.Acosh, Kind.COMPLEX, in_f64=True)
def complex_acosh(z: Array) -> Array:
    return np.where((z.real == 0) & np.isnan(z.imag), complex(np.nan, np.pi / 2), np.arccosh(z))


@calculates(ops.Asin, Kind.COMPLEX, in_f64=True)
def complex_asin(z: Array) -> Array:
    value = np.arcsin(z)
    return make_complex(value.real, np.where(np.isinf(value.imag), np.copysign(np.inf, z.imag), value.imag))


@calculates(ops.Asinh, Kind.COMPLEX, in_f64=True)
def complex_asinh(z: Array) -> Array:
    value = np.arcsinh(z)
    return make_complex(np.where(np.isinf(value.real), np.copysign(np.inf, z.real), value.real), value.imag)


@calculates(ops.Rsqrt, Kind.COMPLEX, in_f64=True)
def complex_rsqrt(z: Array) -> Array:
    return divide_complex(np.ones_like(z), np.sqrt(z))


@calculates(ops.Logistic, Kind.COMPLEX, in_f64=True)
def complex_logistic(z: Array) -> Array:
    return divide_complex(np.ones_like(z), 1 + np.exp(-z))


@calculates(ops.Cbrt, Kind.COMPLEX, in_f64=True)
def complex_cbrt(z: Array) -> Array:
    size, angle = np.cbrt(np.abs(z)), np.angle(z) / 3
    return make_complex(size * np.cos(angle), np.where(angle == 0, angle, size * np.sin(angle)))


@calculates(ops.Exp2, Kind.COMPLEX, in_f64=True)
def complex_exp2(z: Array) -> Array:
    return np.asarray(np.exp(make_complex(z.real * np.log(2), z.imag * np.log(2))))


@calculates(ops.Log2, Kind.COMPLEX, in_f64=True)
def complex_log2(z: Array) -> Array:
    natural = np.log(z)
    return make_complex(natural.real / np.log(2), natural.imag / np.log(2))


@calculates(ops.ExponentialMinusOne, Kind.COMPLEX, in_f64=True)
def complex_expm1(z: Array) -> Array:
    """Away from 0 nothing cancels, and `exp` knows the special values. But as in XLA, the angle must be finite."""
    value = np.where(np.abs(z.real) < 1, np.expm1(z), np.exp(z) - 1)
    return np.where(np.isfinite(z.imag), value, complex(np.nan, np.nan))


@calculates(ops.LogPlusOne, Kind.COMPLEX, in_f64=True)
def complex_log1p(z: Array) -> Array:
    """NumPy adds the 1 first, and so loses a small real part."""
    x, y = z.real, z.imag
    far = np.log(make_complex(1 + x, y))
    return make_complex(np.where(np.abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, far.real), far.imag)


@calculates(ops.Power, Kind.COMPLEX, in_f64=True)
def complex_power(x: Array, y: Array) -> Array:
    """exp(y log x), with XLA's cases: x^0 and 1^y are 1, and 0 or inf to a real power is 0 or inf."""
    value = np.exp(multiply_complex(y, np.log(x)))
    real_power = (y.imag == 0) & ~np.isnan(y.real)
    value = np.where(real_power & (((x == 0) & (y.real > 0)) | ((x == np.inf) & (y.real < 0))), 0, value)
    value = np.where(real_power & (x == np.inf) & (y.real > 0), np.inf, value)
    return np.where((y == 0) | (x == 1), 1, value)


@calculates(ops.Atan2, Kind.COMPLEX, in_f64=True)
def complex_atan2(y: Array, x: Array) -> Array:
    """-i log((x + iy) / sqrt(x^2 + y^2))"""
    logarithm = np.log(divide_complex(make_complex(x.real - y.imag, x.imag + y.real), np.sqrt(x * x + y * y)))
    return make_complex(logarithm.imag, -logarithm.real)
