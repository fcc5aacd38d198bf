import numpy as np
import pytest

import hlo_tools
from tests.backend.indexed_cases import check, seeds, small_values
from tests.backend.scan_cases import found_scan, random_scan, scan_module


@pytest.mark.parametrize("seed", seeds(68))
def test_scan(seed):
    check(*random_scan(seed), seed)


@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize(("dims", "along"), [([200_003], 0), ([2, 50_001, 3], 1), ([1100, 301], 0), ([9, 2001], 0)])
def test_scan_shared_among_tasks(dims, along, is_reverse):
    values = small_values(np.random.default_rng(1), "s32", dims)
    check(scan_module("s32", dims, along, is_reverse, "add", "0"), [values])


@pytest.mark.parametrize(("dims", "along"), [([1_000_000], 0), ([100_000, 4], 0)])
def test_a_long_sum_loses_no_accuracy(dims, along):
    values = np.random.default_rng(2).random(dims, np.float32)
    (sums,) = hlo_tools.compile(hlo_tools.parse(scan_module("f32", dims, along, False, "add", "0"))).run([values])
    np.testing.assert_allclose(sums, values.cumsum(along, np.float64), rtol=1e-7)


@pytest.mark.parametrize("reducer", ["add", "maximum"])
def test_special_values_reach_only_later_results(reducer):
    values = np.array([-0.0] * 9 + [0, 1, np.inf, 2, 3, np.nan, 4, 5, 6, 7], np.float32)
    check(scan_module("f32", values.shape, 0, False, reducer, "-0"), [values])


def test_a_sliding_window_is_no_scan():
    text = scan_module("f32", [50], 0, False, "add", "0")
    assert found_scan(text.replace("size=50 pad=49_0", "size=49 pad=48_0")) is None
    assert found_scan(text.replace("pad=49_0", "pad=48_1")) is None


@pytest.mark.parametrize("along", [0, 2])
@pytest.mark.parametrize("source", ["p = s32[11,13] parameter(0)", "p = s32[11,13] iota(), iota_dimension=1"])
def test_the_operand_is_computed_inside_the_scan(source, along):
    operand = f"{source}\nx = s32[11,3,13] broadcast(p), dimensions={{0,2}}"
    text = scan_module("s32", [11, 3, 13], along, True, "add", "0").replace("x = s32[11,3,13] parameter(0)", operand)
    check(text, [small_values(np.random.default_rng(3), "s32", [11, 13])] if "parameter" in source else [])
