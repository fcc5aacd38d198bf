import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.differential.compare import Bounds
from hlo_tools.debug.differential.liberties import Liberties
from hlo_tools.debug.differential.rounding import RoundingStudy
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.errors import HloError
from hlo_tools.options import Options
from hlo_tools.runtime.feeds import Feeds

CANCEL = """ENTRY e {
  x = f32[64] parameter(0)
  y = f32[64] parameter(1)
  sum = f32[64] add(x, y)
  ROOT back = f32[64] subtract(sum, x)
}"""
SUM = """add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }
ENTRY e {
  x = f32[8,4096] parameter(0)
  zero = f32[] constant(0)
  ROOT sum = f32[8] reduce(x, zero), dimensions={1}, to_apply=add
}"""
EXACT = Bounds(0, 0)


def assess(text, arguments, test, seconds=60):
    module = hlo_tools.parse(text)
    (expected,) = hlo_tools.compile(module, platform="interpreter").run(arguments)
    return RoundingStudy(Devices.of(module, Options()), arguments, Feeds, seconds).assess(
        "results", 0, test, expected, EXACT
    )


@pytest.mark.parametrize(("type", "dtype", "large"), [("f32", np.float32, 1e6), ("f64", np.float64, 1e15)])
def test_cancellation_is_rounding_but_a_larger_error_is_not(type, dtype, large):
    x, y = np.full(64, large, dtype), np.random.default_rng(0).uniform(1, 2, 64).astype(dtype)
    simplified = assess(CANCEL.replace("f32", type), [x, y], y)
    assert (simplified.unexplained, simplified.is_wider) == (0, type == "f32")
    assert simplified.nearer == ("test" if type == "f32" else "expected")
    wrong = y.copy()
    wrong[5] += 10
    assert assess(CANCEL.replace("f32", type), [x, y], wrong).unexplained == 1


def test_another_order_of_summing_is_rounding_but_a_lost_term_is_not():
    x = np.random.default_rng(0).normal(size=(8, 4096)).astype(np.float32)
    one_by_one = assess(SUM, [x], np.cumsum(x, axis=1)[:, -1])
    assert (one_by_one.unexplained, one_by_one.nearer) == (0, "expected")
    assert assess(SUM, [x], x[:, 1:].sum(axis=1)).unexplained == 8


def test_rounding_excuses_neither_a_nan_nor_an_error_in_exact_arithmetic():
    x = np.arange(64, dtype=np.float32)
    assert assess(CANCEL, [x, x], np.nextafter(x, np.float32(100))).unexplained == 64
    assert assess(CANCEL, [x / 7, x], np.full(64, np.nan, np.float32)).unexplained == 64


def test_an_overflow_that_f64_does_not_have_is_pointed_out():
    x = np.full(64, 3e38, np.float32)
    avoided = assess(CANCEL, [x, x], x)
    assert (avoided.overflows, avoided.nearer, avoided.expected_error, avoided.unexplained) == (
        True,
        "test",
        np.inf,
        64,
    )


def test_a_narrowing_convert_and_a_bitcast_keep_their_meaning():
    text = """ENTRY e {
      x = f32[1] parameter(0)
      half = f16[1] convert(x)
      bits = u16[1] bitcast-convert(half)
      again = f16[1] bitcast-convert(bits)
      ROOT y = f32[1] convert(again)
    }"""
    x = np.float32([1 / 3])
    skipped = assess(text, [x], x)
    assert (skipped.unexplained, skipped.expected_error) == (1, 0)


def test_a_loop_that_ends_only_by_rounding_is_given_up():
    text = """grow { x = f32[] parameter(0) one = f32[] constant(1) ROOT y = f32[] add(x, one) }
    grows { x = f32[] parameter(0) y = f32[] call(x), to_apply=grow ROOT go = pred[] compare(y, x), direction=GT }
    ENTRY e { x = f32[] parameter(0) ROOT w = f32[] while(x), condition=grows, body=grow }"""
    with pytest.raises(HloError, match="did not finish"):
        assess(text, [np.array(2**24 - 2, np.float32)], np.array(0, np.float32), seconds=0.05)


def test_special_values_spare_loop_bounds_and_initial_values():
    text = """add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }
    down { n = s32[] parameter(0) one = s32[] constant(1) ROOT m = s32[] subtract(n, one) }
    more { n = s32[] parameter(0) zero = s32[] constant(0) ROOT go = pred[] compare(n, zero), direction=GT }
    ENTRY e {
      x = f32[100] parameter(0)
      at = s32[] parameter(1)
      n = s32[] parameter(2)
      start = f32[] parameter(3)
      part = f32[10] dynamic-slice(x, at), dynamic_slice_sizes={10}
      other = f32[10] dynamic-slice(x, n), dynamic_slice_sizes={10}
      sum = f32[] reduce(part, start), dimensions={0}, to_apply=add
      w = s32[] while(n), condition=more, body=down
      ROOT t = (f32[], s32[], f32[10]) tuple(sum, w, other)
    }"""
    fake = FakeData(hlo_tools.parse(text), special_values=True)
    x, at, n, start = map(np.array, zip(*(fake.arguments() for _ in range(60)), strict=True))
    assert {"nan", "inf", "-inf", "-0.0"} <= set(map(str, x.ravel())) and np.isfinite(x).mean() > 0.9
    assert {-1, 91, 2**31 - 1, -(2**31)} <= set(at.tolist())
    assert set(n.tolist()) <= set(range(1, 9)) and not start.any()


def unexplained(body, x, test, platform="cpu", **study):
    """How many elements are left for a module of one parameter, x."""
    module = hlo_tools.parse(f"ENTRY e {{ x = f32[{','.join(map(str, x.shape))}] parameter(0) {body} }}")
    (expected,) = hlo_tools.compile(module, platform="interpreter").run([x])
    found = RoundingStudy(Devices.of(module, Options()), [x], Feeds, 60, Liberties.of(platform), **study)
    rounding = found.assess("results", 0, test(expected.copy()), expected, Bounds())
    return rounding.unexplained if rounding.is_suspect else 0


def test_the_flip_of_a_near_tie_is_rounding_but_that_of_a_clear_lead_is_not():
    body = "y = f32[256] sine(x) z = f32[256] exponential(y) c = f32[] constant(2) w = f32[256] broadcast(c), "
    body += "dimensions={} ROOT r = pred[256] compare(z, w), direction=GT"
    x = np.float32(np.arcsin(np.log(2))) + np.arange(-128, 128, dtype=np.float32) * np.float32(2**-24)
    assert unexplained(body, x, lambda right: right ^ (np.abs(np.arange(256) - 128) < 8)) == 0
    assert unexplained(body, x + 0.01, np.logical_not) == 256


@pytest.mark.parametrize(
    ("body", "x", "test", "platform"),
    [
        ("y = f32[4] exponential(x) ROOT z = f32[4] sign(y)", [-100, -95, -90, 0], [0, 0, 0, 1], "xla"),
        ("y = bf16[4] convert(x) z = f32[4] convert(y) ROOT r = f32[4] subtract(x, z)", [257] * 4, [0] * 4, "xla"),
        (
            "ROOT y = f32[] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
            [4100.5] * 4,
            4 * 4103.0**2,
            "xla:cuda",
        ),
    ],
)
def test_subnormals_excess_precision_and_tf32_are_excused_only_where_they_are_allowed(body, x, test, platform):
    x = np.float32(x)
    assert unexplained(body, x, lambda _: np.array(test, np.float32)) > 0
    assert unexplained(body, x, lambda _: np.array(test, np.float32), platform) == 0


def test_eigenvectors_may_have_other_signs_but_eigenvalues_may_not():
    eigh = 'e = (f32[3,3], f32[3], s32[]) custom-call(x), custom_call_target="lapack_ssyevd_ffi", '
    eigh += "backend_config={mode = 86 : ui8, uplo = 76 : ui8} "
    x = np.float32([[4, 1, 2], [1, 3, 1], [2, 1, 7]])
    assert unexplained(eigh + "ROOT v = f32[3,3] get-tuple-element(e), index=0", x, np.negative) == 0
    assert unexplained(eigh + "ROOT w = f32[3] get-tuple-element(e), index=1", x, np.negative) == 3


def test_what_depends_on_fake_arguments_that_blow_up_is_not_suspect_but_the_rest_is():
    body = "y = f32[4] sqrt(x) ROOT z = f32[4] maximum(y, x)"
    x = np.float32([-0.1, 0.2, -0.05, 0.1])
    assert unexplained(body, x, np.nan_to_num) == 2
    assert unexplained(body, x, np.nan_to_num, are_fake=True) == 0
    assert unexplained(body, x, np.zeros_like, are_fake=True) == 4
