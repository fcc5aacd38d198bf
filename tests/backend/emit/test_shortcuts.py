"""Code that is shorter because of what is known of its values: softmax, maxima and Horner's rule."""

from fractions import Fraction

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.softmax import is_bounded_exponential
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.ir import ops
from tests.generators.programs import assert_same

ROWS, COLUMNS = 600, 150
WHOLE = f"T[{ROWS},{COLUMNS}]"


def module_of(entry, type="f32"):
    reducers = (
        f"{name} {{ a = T[] parameter(0)  b = T[] parameter(1)  ROOT c = T[] {name}(a, b) }}"
        for name in ("add", "maximum", "minimum")
    )
    return hlo_tools.parse(f"HloModule m {' '.join(reducers)} ENTRY main {{ {entry} }}".replace("T[", f"{type}["))


def run(module, *arguments, platform="cpu"):
    return hlo_tools.compile(module, platform=platform).run(arguments)


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_a_softmax_has_the_bits_of_the_general_exponential_and_division(type):
    dtype, rng = np.dtype(f"f{int(type[1:]) // 8}"), np.random.default_rng(0)
    spread = rng.choice([1, 10, 30, 300], (ROWS, 1))  # the wider rows reach the subnormals
    x = (rng.normal(size=(ROWS, COLUMNS)) * spread).astype(dtype)
    x[::3, 100:], x[5], x[7, 9], x[8, 9] = -np.inf, -np.inf, np.nan, np.inf
    divisors = np.exp(rng.uniform(0, 8, ROWS)).astype(dtype)
    divisors[-7:] = 0, -3, np.inf, np.nan, 1e-40, 1e38, 2 - 2.0**-23
    softmax = module_of(
        f"""x = {WHOLE} parameter(0)  y = T[{ROWS}] parameter(1)  low = T[] constant(-inf)
        m = T[{ROWS}] reduce(x, low), dimensions={{1}}, to_apply=maximum  ms = {WHOLE} broadcast(m), dimensions={{0}}
        d = subtract(x, ms)  e = exponential(d)  ys = {WHOLE} broadcast(y), dimensions={{0}}  ROOT q = divide(e, ys)""",
        type,
    )
    assert any(map(is_bounded_exponential, softmax.entry))
    with np.errstate(all="ignore"):
        (e,) = run(module_of(f"x = {WHOLE} parameter(0)  ROOT e = exponential(x)", type), x - x.max(1, keepdims=True))
        assert_same(run(softmax, x, divisors), [e / divisors[:, None]])


@pytest.mark.parametrize(("reducer", "kept"), [("maximum", 1), ("minimum", 0)])
def test_another_difference_may_be_positive(reducer, kept):
    module = module_of(
        f"""x = T[9,9] parameter(0)  z = T[] parameter(1)  m = T[9] reduce(x, z), dimensions={{1}}, to_apply={reducer}
        ms = T[9,9] broadcast(m), dimensions={{{kept}}}  d = subtract(x, ms)  ROOT e = exponential(d)"""
    )
    assert not is_bounded_exponential(module.entry.root)


@pytest.mark.parametrize("type", ["f32", "bf16"])
def test_the_extremes_of_a_row_have_its_nans_of_either_sign_and_its_signed_zeros(type):
    module = module_of(
        f"""x = {WHOLE} parameter(0)  low = T[] constant(-inf)  high = T[] constant(inf)
        greatest = T[{ROWS}] reduce(x, low), dimensions={{1}}, to_apply=maximum
        least = T[{ROWS}] reduce(x, high), dimensions={{1}}, to_apply=minimum  ROOT both = tuple(greatest, least)""",
        type,
    )
    rng = np.random.default_rng(0)
    values = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, 3, -3, 3e38, -3e38], "f4")
    x = np.repeat(rng.choice(values, (ROWS, 1)), COLUMNS, 1)
    x[np.arange(ROWS), rng.integers(COLUMNS, size=ROWS)] = rng.choice(values, ROWS)
    x = x.astype(module.entry.parameters[0].array.type.dtype)
    assert_same(run(module, x), run(module, x, platform="interpreter"))


HORNER = """x = T[64] parameter(0)  c = T[] constant(-1.25)  cs = T[64] broadcast(c), dimensions={}
    p1 = multiply(x, x)  s1 = add(p1, cs)  p2 = multiply(s1, x)  s2 = add(cs, p2)"""


@pytest.mark.skipif(not host_target().has_fma, reason="needs FMA")
def test_a_step_of_horners_rule_rounds_once():
    x = np.random.default_rng(0).uniform(1, 1.5, 64).astype("f4")

    def step(p):
        return np.array(
            [Fraction(float(a)) * Fraction(float(b)) - Fraction(5, 4) for a, b in zip(p, x, strict=True)], "f4"
        )

    assert_same(run(module_of(f"{HORNER} ROOT y = copy(s2)"), x), [step(step(x))])


def test_a_product_that_has_another_user_is_rounded():
    module, x = module_of(f"{HORNER} ROOT y = tuple(s2, p1)"), np.random.default_rng(0).normal(size=64).astype("f4")
    assert_same(run(module, x), run(module, x, platform="interpreter"))


def test_a_mask_that_several_kernels_share_is_stored_without_its_broadcast():
    layers = " ".join(f"y{n} = select(mask, x{n}, zeros)  x{n + 1} = T[8,64,64] opt-barrier(y{n})" for n in range(16))
    module = module_of(
        f"""x0 = T[8,64,64] parameter(0)  i = s32[64,64] iota(), iota_dimension=0
        j = s32[64,64] iota(), iota_dimension=1
        m0 = pred[64,64] compare(i, j), direction=LE  m1 = not(m0)  m2 = not(m1)
        mask = pred[8,64,64] broadcast(m2), dimensions={{1,2}}
        z = T[] constant(0)  zeros = T[8,64,64] broadcast(z), dimensions={{}}  {layers}  ROOT y = negate(x16)"""
    )
    fused = [x for x in hlo_tools.run_passes(module, ["fusion"]).entry if isinstance(x.op, ops.Fusion)]
    assert [x.array.dims for x in fused if x.array.type.bits < 32] == [(64, 64)]
