"""The accuracy of the expansions, against the interpreter's own rules: as written, and after XLA has optimised them."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import hlo_tools
from hlo_tools.ir.types import ELEMENT_TYPES
from hlo_tools.passes.expand.math_functions import OPCODES
from tests.support import needs_xla

PLATFORMS = ["interpreter", pytest.param("xla", marks=needs_xla)]
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 0.5, np.inf, -np.inf, np.nan, 1e30, 1e-30]


def both_ways(opcodes, type, arguments, platform):
    """For each opcode, what its expansion gives on the platform, and what it should."""
    names = "xyz"[: len(arguments)]
    lines = [f"{name} = {type}[{len(arguments[0])}] parameter({n})" for n, name in enumerate(names)]
    results = ", ".join(f"{opcode}({', '.join(names)})" for opcode in opcodes)
    module = hlo_tools.parse("\n".join([*lines, f"ROOT out = tuple({results})"]))
    expected = hlo_tools.compile(module, "interpreter").run(arguments)
    module = hlo_tools.run_passes(module, ["math-function-expander", "fma-expander", "mulhi-expander"])
    assert not {x.opcode for x in module.instructions()}.intersection(opcodes)
    return list(zip(hlo_tools.compile(module, platform).run(arguments), expected, strict=True))


def reals(dtype, rng, count=300):
    """Ordinary, next to overflow of exp, of any size, and next to 1."""
    limits, signs = np.finfo(dtype), rng.choice([-1, 1], count)
    near_one = 1 + rng.normal(size=count) * np.exp2(rng.uniform(-limits.nmant, 0, count))
    any_size = np.exp2(rng.uniform(limits.minexp + 2, limits.maxexp - 0.01, count))
    large = rng.uniform(-1.5, 1.5, count) * np.log(limits.max)
    return np.concatenate([rng.normal(size=count), large, signs * any_size, signs * near_one]).astype(dtype)


def assert_within_ulps(found, expected, ulps, what):
    """XLA flushes subnormals, so the least unit is the least normal number."""
    with np.errstate(all="ignore"):
        close = abs(found - expected) <= ulps * np.maximum(np.spacing(abs(expected)), np.finfo(found.dtype).tiny)
    assert np.all(close | (found == expected) | (np.isnan(found) & np.isnan(expected))), what
    assert np.array_equal(*(np.signbit(x[(found == expected)]) for x in (found, expected))), what


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("type", "dtype"), [("f32", "f4"), ("f64", "f8")])
def test_real_functions(type, dtype, platform):
    x = np.concatenate([np.array(SPECIAL, dtype), reals(dtype, np.random.default_rng(0))])
    for opcode, pair in zip(OPCODES, both_ways(OPCODES, type, [x], platform), strict=True):
        assert_within_ulps(*pair, 5, opcode)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("type", "dtype"), [("c64", "f4"), ("c128", "f8")])
def test_each_part_of_complex_functions(type, dtype, platform):
    rng, opcodes = np.random.default_rng(0), [x for x in OPCODES if x not in ("exp2", "log2")]
    drawn = np.stack([rng.permutation(reals(dtype, rng)) for _ in range(2)], 1)
    z = np.concatenate([np.array(list(itertools.product(SPECIAL, SPECIAL)), dtype), drawn])
    z = z.view(ELEMENT_TYPES[type].dtype)[:, 0]
    for opcode, (found, expected) in zip(opcodes, both_ways(opcodes, type, [z], platform), strict=True):
        is_open = np.repeat(np.isnan(expected), 2)  # C leaves the sign beside a NaN unspecified
        assert_within_ulps(
            *(np.where(is_open, abs(x.view(dtype)), x.view(dtype)) for x in (found, expected)), 8, opcode
        )


def test_complex_powers_and_logarithms_of_two():
    z = np.complex64([0.5 + 2j, -3 - 0.25j, 100.3 + 1j, 8])
    for found, expected in both_ways(["exp2", "log2"], "c64", [z], "interpreter"):
        np.testing.assert_allclose(found, expected, rtol=3e-7)


@pytest.mark.parametrize(("platform", "least"), [("interpreter", -1074), pytest.param("xla", -1022, marks=needs_xla)])
def test_powers_of_two_are_exact(platform, least):
    n = np.arange(least, 1024)
    (powers, _), (exponents, _) = both_ways(["exp2", "log2"], "f64", [np.append(n, np.ldexp(1.0, n))], platform)
    assert np.array_equal(powers[: len(n)], np.ldexp(1.0, n)) and np.array_equal(exponents[len(n) :], n)


def hard_fma_operands(type, rng, count=20000):
    """Few bits make ties, and an addend next to the product cancels it."""
    dtype, limits = ELEMENT_TYPES[type].dtype, ml_dtypes.finfo(ELEMENT_TYPES[type].dtype)

    def mantissas():
        sparse = 1 + sum(np.exp2(-rng.integers(1, limits.nmant + 1, count)) for _ in range(2))
        return rng.choice([-1, 1], count) * np.where(rng.random(count) < 0.5, sparse, rng.uniform(1, 2, count))

    low, high = limits.minexp - limits.nmant, limits.maxexp
    of_product = np.where(rng.random(count) < 0.3, rng.integers(low - 2, limits.minexp + 2, count), 0)
    of_product = np.where(rng.random(count) < 0.3, rng.integers(2 * low, 2 * high, count), of_product)
    of_x, gap = rng.integers(low, high, count), rng.integers(-3 * limits.nmant, 2 * limits.nmant, count)
    of_z = np.where(rng.random(count) < 0.2, rng.integers(low, high, count), of_product + gap)
    with np.errstate(all="ignore"):
        x, y, z = (np.ldexp(mantissas(), n).astype(dtype) for n in (of_x, of_product - of_x, of_z))
        z = np.where(rng.random(count) < 0.2, -x * y, z)
        special = np.array(list(itertools.product([*SPECIAL, float(limits.max)], repeat=3))).astype(dtype)
    return [np.concatenate(pair) for pair in zip((x, y, z), special.T, strict=True)]


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("type", ["f64", "f32", "bf16", "f16", "f8e5m2"])
def test_fma_rounds_once(type, platform):
    operands = hard_fma_operands(type, np.random.default_rng(0))
    (pair,) = both_ways(["fma"], type, operands, platform)
    with np.errstate(invalid="ignore"):
        found, expected, *operands = (x.astype(np.float64) for x in (*pair, *operands))
    least = float(ml_dtypes.finfo(pair[0].dtype).tiny) * (platform == "xla")
    kept = np.all([(x == 0) | ~(abs(x) <= least) for x in (expected, *operands)], 0)
    assert_within_ulps(found[kept], expected[kept], 0, type)


@needs_xla
def test_xla_cannot_fold_a_constant_through_fma():
    """The exact sum lies just above a tie, which only the addend's last bits break."""
    text = "z = f32[2] parameter(0)\nx = f32[2] constant({4097, 4097})\nROOT y = fma(x, x, z)"
    module, z = hlo_tools.run_passes(hlo_tools.parse(text), ["fma-expander"]), np.float32([1e-30, -1e-30])
    assert hlo_tools.compile(module, "xla").run([z])[0].tolist() == [4097**2 + 1, 4097**2 - 1]


@pytest.mark.parametrize("type", ["s4", "u4", "s8", "u16", "s32", "u32", "s64", "u64"])
def test_mulhi(type):
    rng, (low, high) = np.random.default_rng(0), ELEMENT_TYPES[type].limits
    wide = np.int64 if low else np.uint64
    values = [*rng.integers(low, high, 30, wide).tolist(), low, high, 0, 1, low + 1]
    x, y = np.array(list(itertools.product(values, values)), wide).T.astype(ELEMENT_TYPES[type].dtype)
    np.testing.assert_array_equal(*both_ways(["mulhi"], type, [x, y], "interpreter")[0])
