"""The opcodes that came after jaxlib 0.10.2, against values that are worked out another way."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import hlo_tools

pytestmark = pytest.mark.parametrize("platform", ["interpreter", "cpu"])
DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}


def result(platform, type, root, *args):
    lines = [f"p{i} = {type}[{','.join(map(str, x.shape))}] parameter({i})" for i, x in enumerate(args)]
    module = hlo_tools.parse("\n".join([*lines, f"y = {root}"]))
    return hlo_tools.compile(module, platform=platform).run(list(args))[0]


def nearest(exact, dtype):
    """A nonzero rational number rounded once, ties to even."""
    info = ml_dtypes.finfo(dtype)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(exact / unit) * unit
    return float(rounded) if abs(rounded) <= float(info.max) else math.inf if exact > 0 else -math.inf


@pytest.mark.parametrize("type", DTYPES)
def test_fma_rounds_once(platform, type):
    dtype, rng, count = DTYPES[type], np.random.default_rng(0), 1500
    info = ml_dtypes.finfo(dtype)
    short = rng.integers(1, 1 << (info.nmant // 2 + 2), (2, count))  # their products are often ties
    x, y = (
        short * 2.0 ** rng.integers(info.minexp // 2 - info.nmant, info.maxexp // 2 - info.nmant // 2, (2, count))
    ).astype(dtype)
    with np.errstate(all="ignore"):
        product = x.astype(np.float64) * y.astype(np.float64)
        z = (product * rng.choice([-1, 1], count) * 2.0 ** rng.choice([0, 0, -3, -60, -120], count)).astype(dtype)
    z = np.where(np.isfinite(z), z, dtype(1))
    exact = [Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)) for a, b, c in zip(x, y, z, strict=True)]
    found = result(platform, type, "fma(p0, p1, p2)", x, y, z)
    np.testing.assert_array_equal(found.astype(np.float64), [value and nearest(value, dtype) for value in exact])


@pytest.mark.parametrize("type", DTYPES)
def test_fma_at_special_values(platform, type):
    huge, inf, nan = float(ml_dtypes.finfo(DTYPES[type]).max), math.inf, math.nan
    rows = [(huge, 2, -huge, huge), (huge, huge, -inf, -inf), (inf, 0, 1, nan), (-0.0, 1, -0.0, -0.0), (-1, 1, 1, 0.0)]
    *args, expected = np.array(rows).T.astype(DTYPES[type], order="C")
    found = result(platform, type, "fma(p0, p1, p2)", *args)
    assert list(map(str, found.astype(np.float64))) == list(map(str, expected.astype(np.float64)))


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_exp2_and_log2_are_exact_at_powers_of_two(platform, type):
    info = np.finfo(DTYPES[type])
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers, exponents = np.ldexp(1.0, exponents).astype(info.dtype), exponents.astype(info.dtype)
    np.testing.assert_array_equal(result(platform, type, "exp2(p0)", exponents), powers)
    np.testing.assert_array_equal(result(platform, type, "log2(p0)", powers), exponents)


@pytest.mark.parametrize("type", ["bf16", "f32"])
@pytest.mark.parametrize(("direction", "holds"), [("LT", np.less), ("EQ", np.equal), ("GE", np.greater_equal)])
def test_the_weak_order_ties_zeros_and_puts_every_nan_last(platform, type, direction, holds):
    values, ranks = np.array([-np.nan, -np.inf, -0.0, 0.0, np.inf, np.nan], DTYPES[type]), [3, 0, 1, 1, 2, 3]
    found = result(platform, type, f"compare(p0, p1), direction={direction}, order=WEAK", *np.meshgrid(values, values))
    np.testing.assert_array_equal(found, holds(*np.meshgrid(ranks, ranks)))


def test_shuffle_rotates_to_the_left(platform):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    found = result(platform, "f32", "shuffle(p0), dimensions={1,0}, mode=rotate, shifts={4,-1}", x)
    assert found.tolist() == [[4, 5, 3], [1, 2, 0]]


REDUCE = """HloModule m, replica_count=4
sum {{ p = f32[] parameter(0)  q = f32[] parameter(1)  ROOT s = f32[] add(p, q) }}
ENTRY main {{
  x = f32[] parameter(0)
  roots = s32[2] constant({{1, 0}})
  y = collective-reduce({}), replica_groups={{{{2,0}},{{1,3}}}}, to_apply=sum{}
}}"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (REDUCE.format("x", ""), [[0], [10], [5], [0]]),
        (REDUCE.format("x, x, roots", ", has_dynamic_root=true"), [[5, 0], [0, 10], [0, 5], [10, 0]]),
    ],
)
def test_collective_reduce_gives_its_root_the_total(platform, text, expected):
    executable = hlo_tools.compile(hlo_tools.parse(text), platform=platform)
    results = executable.run_devices([[np.array(2.0**id, np.float32)] for id in range(4)])
    assert [[float(x) for x in own] for own in results] == expected
