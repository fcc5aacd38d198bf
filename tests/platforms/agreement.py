"""How near a platform must come to the interpreter on one instruction."""

import itertools

import numpy as np

import hlo_tools
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import C128, type_of
from hlo_tools.runtime.feeds import Feeds

SUMS = (ops.DotLike, ops.Convolution, ops.BatchNorm)

# No platform runs these alone on one device, so the random tests can only check that they are refused.
NEVER_RUN = {"recv", "recv-done"}


def results(module, arguments, platform, options=None):
    """The results and outfeeds, or the error with which the platform refuses the module."""
    feeds = Feeds(infeed=[arguments[:1]])
    try:
        outputs = hlo_tools.compile(module, platform=platform, options=options).run(arguments, feeds=feeds)
    except HloError as error:
        return error
    return [*outputs, *itertools.chain(*feeds.outfeed)]


def slack(cls, type, expected):
    """How far a result may be off: by nothing, unless it comes from a math function or from several roundings."""
    format, size = type.real.format, np.abs(np.nan_to_num(expected, nan=0, posinf=0, neginf=0))
    step = 2.0**-format.mantissa_bits * (size + 2.0 ** (1 - format.bias))
    if cls in (ops.Power, ops.Logistic) and type is C128:  # an exponent or a pole magnifies the roundings
        return 4096 * step
    if cls is ops.Atan2 and type.is_complex:  # it takes the logarithm of a rounded number near 1
        return 8 * step + 1e-15
    if issubclass(cls, ops.BatchNorm | ops.Rng):  # terms may cancel
        return step + 200 * np.finfo("f8" if type.bits == 64 else "f4").eps * (1 + size.max(initial=0))
    if cls is ops.Fft:
        return 16 * step.max(initial=0)
    if cls.traits & Trait.TRANSCENDENTAL or cls is ops.Abs or (type.is_complex and cls in (ops.Divide, ops.Sign)):
        return step * (8 if type.bits >= 32 else 1)
    return 0


def has_signed_zeros(cls, type):
    """The sign of a computed NaN is open, and a type without NaN shows it as the sign of a zero."""
    if issubclass(cls, (*SUMS, ops.Fft)):
        return False
    may_lose_nan = cls.traits & Trait.TRANSCENDENTAL or cls in (ops.Divide, ops.Remainder, ops.Cholesky, ops.Rng)
    return not (may_lose_nan and (type.is_complex or type.bits < 8))


def assert_agree(cls, actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    type = type_of(expected.dtype)
    if not type.is_inexact:
        wrong = actual.view(f"u{type.itemsize}") != expected.view(f"u{type.itemsize}")
    else:
        actual, expected = (x.astype(np.complex128 if type.is_complex else np.float64) for x in (actual, expected))
        if cls is ops.Atan2 and type.is_complex:  # on the branch cut, a rounding decides between pi and -pi
            actual = np.where(np.isclose(abs(actual.real - expected.real), 2 * np.pi), -actual.conj(), actual)
        if cls in (ops.TriangularSolve, ops.Fft):  # BLAS's blocks, or the radices, decide between NaN and infinity
            actual, expected = (np.where(np.isfinite(x), x, np.nan) for x in (actual, expected))
        allowed, wrong = slack(cls, type, expected), np.zeros(actual.shape, bool)
        for x, y in ((actual.real, expected.real), (actual.imag, expected.imag)):
            wrong |= ~((x == y) | (abs(x - y) <= allowed) | (np.isnan(x) & np.isnan(y)))
            if has_signed_zeros(cls, type):
                wrong |= (x == 0) & (y == 0) & (np.signbit(x) != np.signbit(y))
    first = np.flatnonzero(wrong)[:3]
    assert not first.size, f"{type} at {first}: {actual.ravel()[first]}, not {expected.ravel()[first]}"
