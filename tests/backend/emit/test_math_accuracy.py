"""Each math function against a wider reference, special values and huge arguments included."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.llvm import machines
from hlo_tools.backend.llvm.host import target_for
from hlo_tools.ir import ops
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.types import F32, F64
from tests.backend.accuracy import REFERENCES, operands, worst_error
from tests.backend.elementwise_runner import kernel_text, run

NO_LONG_DOUBLE = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="NumPy has no float wider than f64 here")
OTHER_HOSTS = [
    target_for("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})),
    target_for(
        "x86_64-unknown-linux-gnu", "x86-64-v4", frozenset({"fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"})
    ),
]


@pytest.mark.parametrize("max_isa", ["", "SSE4_2"])
@pytest.mark.parametrize("type", [F32, pytest.param(F64, marks=NO_LONG_DOUBLE)], ids=str)
@pytest.mark.parametrize("name", REFERENCES)
def test_error_is_at_most_four_ulps(name, type, max_isa):
    error, where = worst_error(name, type, 16_000, max_isa=max_isa)
    assert error <= (0 if name == "remainder" else 4), where


@pytest.mark.parametrize("name", REFERENCES)
def test_a_lane_does_not_depend_on_its_neighbours(name):
    with np.errstate(all="ignore"):
        xs = operands(name, F32, 2000, seed=1)
    np.testing.assert_array_equal(*(run(OPCODES[name](), F32, *xs, lanes=lanes) for lanes in (1, 5)))


@pytest.mark.parametrize("op", [ops.Tanh(), ops.Erf(), ops.Logistic()], ids=lambda op: op.opcode)
def test_saturating_functions_reach_one_and_never_pass_it(op):
    y = run(op, F32, np.linspace(0, 20, 200_000, dtype=np.float32))
    assert y.max() == y[-1] == 1


def test_the_float_nearest_to_a_multiple_of_half_pi():
    x = np.array([np.ldexp(6381956970095103.0, 797)])
    np.testing.assert_allclose(run(ops.Cosine(), F64, x), -4.687165924254628e-19, rtol=4e-16)


def test_exact_powers_are_exact():
    bases, exponents = (x.ravel() for x in np.meshgrid(np.arange(-10.0, 11), np.arange(8.0)))
    for type in (F32, F64):
        found = run(ops.Power(), type, bases.astype(type.dtype), exponents.astype(type.dtype))
        np.testing.assert_array_equal(found, bases.astype(int) ** exponents.astype(int))


@pytest.mark.parametrize("target", OTHER_HOSTS, ids=["neon", "avx512"])
def test_other_hosts_need_no_library(target):
    for name in REFERENCES:
        types = [F64] * (1 + issubclass(OPCODES[name], ops.Binary))
        assembly = machines.assembly(kernel_text(OPCODES[name](), F64, types, target.lanes(8), target), target)
        assert not {"bl", "call", "callq"} & set(assembly.split()), name


@pytest.mark.parametrize("exponent", [3, 8])
def test_a_small_constant_power_is_rounded_once(exponent):
    edges = [0, -0.0, np.inf, -np.inf, np.nan, -1, 1e-45, -1e-14, 1e-5, -3e38, 6e12]
    x = np.array([*edges, *np.random.default_rng(0).normal(0, 9, 89)], np.float32)
    module = hlo_tools.parse(f"""HloModule m
    ENTRY main {{
      x = f32[100] parameter(0)
      y = f32[] constant({exponent})
      ys = f32[100] broadcast(y), dimensions={{}}
      ROOT z = power(x, ys)
    }}""")
    (actual,) = hlo_tools.compile(module, platform="cpu").run([x])
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float64) ** exponent).astype(np.float32)
    assert list(map(repr, actual)) == list(map(repr, expected))
