import ml_dtypes
import numpy as np
import pytest

from hlo_tools.debug.differential.compare import Bounds, blind_spot, compare

NAN, INF = np.nan, np.inf


def mismatches(actual, expected, dtype=np.float32, **bounds):
    return compare([np.array(actual, dtype)], [np.array(expected, dtype)], Bounds(**bounds))


@pytest.mark.parametrize(
    ("actual", "expected", "close"),
    [
        (0.0009, 0, True),  # past the relative bound only
        (1000.9, 1000, True),  # past the absolute bound only
        (1.0015, 1, False),  # past both, though NumPy's atol + rtol * |e| would pass it
        (-0.0, 0.0, True),
        (-NAN, NAN, True),
        (NAN, 1, False),
        (1, NAN, False),
        (INF, INF, True),
        (-INF, INF, False),
        (3e38, INF, False),
    ],
)
def test_xlas_rule_for_floats(actual, expected, close):
    assert (mismatches(actual, expected) == []) is close


def test_no_bound_excuses_an_infinity_or_an_integer():
    assert mismatches(INF, 1, absolute=INF, relative=INF)
    assert mismatches([True], [False], bool, absolute=9)
    (found,) = mismatches([2**63 - 1], [2**63 - 2], np.int64, absolute=9)
    assert (found.worst[0].actual, found.worst[0].abs_error) == (2**63 - 1, 1)


def test_complex_parts_are_judged_apart():
    assert mismatches(1e6 + 2j, 1e6 + 1j, np.complex64)
    assert not mismatches(complex(NAN, 1.0001), complex(NAN, 1), np.complex64)


def test_narrow_floats_get_wider_bounds_unless_bounds_are_given():
    step = 2.0**-7
    assert not mismatches(1 + step, 1, ml_dtypes.bfloat16)
    assert mismatches(1 + 4 * step, 1, ml_dtypes.bfloat16)
    assert mismatches(1 + step, 1, ml_dtypes.bfloat16, absolute=1e-3, relative=1e-3)


def test_the_five_worst_come_first():
    (found,) = mismatches([[1, 2, 9, 4], [5, 6, 7, 8]], np.ones((2, 4)))
    assert (found.count, found.size) == (7, 8)
    assert [x.index for x in found.worst] == [(0, 2), (1, 3), (1, 2), (1, 1), (1, 0)]


def test_shapes_types_and_counts_must_agree():
    x = np.zeros(2, np.float32)
    found = [compare([x], other, Bounds())[0] for other in ([x[:1]], [x.view(np.int32)], [x, x])]
    assert [m.expected_shape for m in found] == ["f32[1]", "s32[2]", "(f32[2], f32[2])"]


def test_matches_that_show_little_are_pointed_out():
    assert "every result is NaN" in blind_spot([np.float32([NAN])], Bounds())
    assert "zeros would match" in blind_spot([np.float32([1e-5])], Bounds())
    assert blind_spot([np.float32([1e-5])], Bounds(absolute=1e-9)) is None
