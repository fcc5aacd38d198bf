"""Where a GPU's arithmetic is not the CPU's, it agrees with the interpreter too."""

import numpy as np
import pytest

from hlo_tools.ir import ops
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import BF16, ELEMENT_TYPES, F16, F32
from tests.backend.accuracy import worst_error
from tests.backend.arithmetic_cases import PLAIN_OPS, assert_agrees, combinations, corner_values, tolerances
from tests.backend.elementwise_runner import run_on_simulator
from tools import check_elementwise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(("type", "arch"), [(BF16, "7.5"), (BF16, "8.0"), (F16, "8.0"), (F32, "8.0")], ids=str)
def test_no_result_depends_on_the_bits_of_a_computed_nan(type, arch):
    for op in PLAIN_OPS:
        if type.kind in op.kinds and (type is F32 or not op.traits & Trait.TRANSCENDENTAL):
            arrays = combinations(*[corner_values(type)] * (1 + isinstance(op, ops.Binary)))
            assert_agrees(op, op.result_type(type), *arrays, run=run_on_simulator, arch=arch, **tolerances(op, type))


def test_bf16_division_rounds_once_for_all_mantissas_at_both_ends_of_the_range():
    exponents = np.array([0, 1, 62, 63, 127, 128, 134, 253, 254], np.uint16)
    values = (exponents[:, None] << 7 | np.arange(128, dtype=np.uint16)).ravel().view(BF16.dtype)
    assert_agrees(ops.Divide(), BF16, *combinations(values, values), run=run_on_simulator)


@pytest.mark.parametrize("name", ["f8e5m2", "f8e4m3fn", "f8e4m3b11fnuz", "f4e2m1fn"])
def test_every_small_float_is_decoded(name):
    assert_agrees(ops.Convert(), F32, corner_values(ELEMENT_TYPES[name]), run=run_on_simulator)


@pytest.mark.parametrize("type", [BF16, F16], ids=str)
def test_rounding_keeps_the_sign_of_a_nan(type):
    found = run_on_simulator(ops.Convert(), type, np.float32([np.nan, -np.nan]))
    assert found.tobytes() == np.float32([np.nan, -np.nan]).astype(type.dtype).tobytes()


@pytest.mark.parametrize("name", ["log", "log-plus-one", "power", "tanh", "logistic", "erf"])
def test_the_functions_that_differ_are_as_accurate(name):
    error, where = worst_error(name, F32, 16_000, run=run_on_simulator)
    assert error <= (1.5 if name in ("log", "log-plus-one", "power") else 4), where


@pytest.mark.parametrize("op", [ops.Tanh(), ops.Erf(), ops.Logistic()], ids=lambda op: op.opcode)
def test_saturating_functions_reach_one_and_never_pass_it(op):
    y = run_on_simulator(op, F32, np.linspace(0, 20, 200_000, dtype=np.float32))
    assert y.max() == y[-1] == 1


def test_exact_powers_are_exact():
    x, y = combinations(np.arange(-300.0, 300), np.arange(25.0))
    fits = np.abs(x) ** y <= 2**24
    found = run_on_simulator(ops.Power(), F32, np.float32(x[fits]), np.float32(y[fits]))
    np.testing.assert_array_equal(found, (x**y)[fits])


def test_the_sweep_finds_a_result_that_is_not_narrowed(monkeypatch):
    from hlo_tools.backend.emit.arithmetic import conversions

    cases = [x for x in check_elementwise.cases_of(ELEMENT_TYPES["s16"]) if x.first.opcode == "abs"][:3]
    assert check_elementwise.check_cases(cases, "cuda-sim", {}) == (3, [], 0)
    monkeypatch.setattr(conversions, "_convert_real", lambda b, x, *_: b.resize(x, conversions.I32, signed=False))
    (failure,) = check_elementwise.check_cases(cases, "cuda-sim", {}).failures
    assert "x = -32768 (0x8000)" in failure and "gives 32768" in failure
