"""The shorter ways to widen, round and keep bf16 on a CPU give the interpreter's bits."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hlo_tools
from tests.generators.programs import assert_same

EVERY = np.arange(1 << 16, dtype="u2").view(bfloat16)
MAXIMUM = "maximum { a = bf16[] parameter(0)  b = bf16[] parameter(1)  ROOT c = bf16[] maximum(a, b) }"


def check(entry, *arguments):
    module = hlo_tools.parse(f"HloModule m {MAXIMUM} ENTRY main {{ {entry} }}")
    assert_same(*(hlo_tools.compile(module, platform=name).run(arguments) for name in ("cpu", "interpreter")))


def test_every_square():
    check("x = bf16[65536] parameter(0)  ROOT y = multiply(x, x)", EVERY)


def test_every_quotient_by_a_divisor_that_a_row_shares():
    divisors = np.array([0, -0.0, np.inf, np.nan, 1e-40, 2e-38, 2.0**-64, 5e-20, 3e38, 2, 6, -14, 82, 0.3], bfloat16)
    check(
        """x = bf16[14,65536] parameter(0)  y = bf16[14] parameter(1)
        ys = bf16[14,65536] broadcast(y), dimensions={0}  ROOT q = divide(x, ys)""",
        np.tile(EVERY, (14, 1)),
        divisors,
    )


@pytest.mark.parametrize(("rows", "columns"), [(700, 101), (16, 4100)])
def test_a_difference_that_two_passes_over_its_row_read(rows, columns):
    x = np.random.default_rng(0).normal(size=(rows, columns)).astype(bfloat16)
    x[1, 2], x[2, 3] = np.nan, np.inf
    whole = f"bf16[{rows},{columns}]"
    check(
        f"""x = {whole} parameter(0)  y = bf16[{rows}] parameter(1)  low = bf16[] constant(-inf)
        ys = {whole} broadcast(y), dimensions={{0}}  d = subtract(x, ys)
        m = bf16[{rows}] reduce(d, low), dimensions={{1}}, to_apply=maximum
        ms = {whole} broadcast(m), dimensions={{0}}  ROOT q = divide(d, ms)""",
        x,
        x[:, 0].copy(),
    )


@pytest.mark.parametrize("window", ["size=1x3 pad=0_0x1_1", "size=3x5 pad=1_1x2_2", "size=1x3 pad=0_0x5_0 stride=1x2"])
def test_a_window_that_leaves_a_short_row(window):
    x = np.random.default_rng(0).normal(size=(5, 59)).astype(bfloat16)
    check(
        f"""x = bf16[5,59] parameter(0)  low = bf16[] constant(-inf)
        ROOT y = reduce-window(x, low), window={{{window}}}, to_apply=maximum""",
        x,
    )
