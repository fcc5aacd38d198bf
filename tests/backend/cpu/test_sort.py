import numpy as np
import pytest

import hlo_tools
from hlo_tools.ir.types import ELEMENT_TYPES
from tests.backend.indexed_cases import awkward_values, check, seeds, small_values
from tests.backend.sort_cases import (
    BY_DIFFERENCE,
    comparator,
    found_keys,
    lexicographic,
    random_sort,
    random_top_k,
    sort_module,
    top_k_module,
)


@pytest.mark.parametrize("seed", seeds(42))
def test_sort_by_keys(seed):
    check(*random_sort(seed), seed)


@pytest.mark.parametrize(
    ("key", "dims", "along"),
    [("f32", [100_003], 0), ("s64", [66_000, 2], 0), ("u8", [2, 70_001], 1), ("f16", [90, 500], 1)],
)
def test_sort_shared_among_tasks(key, dims, along):
    rng = np.random.default_rng(1)
    text = sort_module([key, "s32"], dims, along, lexicographic(rng, [key]))
    check(text, [awkward_values(rng, type, dims) for type in (key, "s32")])


@pytest.mark.parametrize(
    ("key", "length"),
    [("s16", 32), ("bf16", 64), ("u8", 65), ("f16", 256), ("u16", 1000), ("bf16", 2049), ("s8", 8192)],
)
def test_sort_by_a_network(key, length):
    rng, dims = np.random.default_rng(length), [3, length]
    text = sort_module([key, "s32"], dims, 1, lexicographic(rng, [key]))
    check(text, [awkward_values(rng, key, dims), np.arange(3 * length, dtype=np.int32).reshape(dims)])


@pytest.mark.parametrize("type", ["f32", "bf16", "f64"])
def test_a_float_comparison_keeps_zeros_in_their_order(type):
    values = np.array([0.0, -0.0, 1, -0.0, -np.inf, 0.0, -2] * 9).astype(ELEMENT_TYPES[type].dtype)
    check(sort_module([type], values.shape, 0, ["r = pred[] compare(a0, b0), direction=GT"]), [values])


@pytest.mark.parametrize("lines", [BY_DIFFERENCE, ["r = pred[] compare(a0, b0), direction=GE"]])
@pytest.mark.parametrize(("dims", "along"), [([1], 0), ([2, 3], 1), ([37, 3], 0), ([40, 129], 1), ([64], 0)])
def test_sort_by_any_comparator(lines, dims, along):
    rng, text = np.random.default_rng(2), sort_module(["s32", "c64"], dims, along, lines)
    assert found_keys(text) is None
    check(text, [small_values(rng, type, dims) for type in ("s32", "c64")])


@pytest.mark.parametrize(
    "lines",
    [
        ["r = pred[] compare(a0, b1), direction=LT"],
        ["r = pred[] compare(a0, a0), direction=LT"],
        ["r = pred[] compare(a0, b0), direction=NE"],
        ["r = pred[] constant(true)"],
        ["n = s32[] negate(a0)", "r = pred[] compare(n, b0), direction=LT"],
        [
            "lt = pred[] compare(a0, b0), direction=LT",
            "eq = pred[] compare(a1, b1), direction=EQ",
            "r = pred[] select(eq, lt, lt)",
        ],
    ],
)
def test_a_comparator_that_is_no_order_still_permutes(lines):
    text, x = sort_module(["s32", "s32"], [101], 0, lines), np.random.default_rng(3).permutation(101).astype(np.int32)
    assert found_keys(text) is None
    first, second = hlo_tools.compile(hlo_tools.parse(text)).run([x, 100 - x])
    assert sorted(first) == list(range(101))
    assert (second == 100 - first).all()


@pytest.mark.parametrize("length", [40, 70_000])
def test_operands_are_computed_inside_the_sort(length):
    text = f"""HloModule m
    {comparator(["f32", "s32"], ["r = pred[] compare(a0, b0), direction=GT"])}
    ENTRY e {{
      x = f32[{length},2] parameter(0)
      turned = f32[2,{length}] transpose(x), dimensions={{1,0}}
      keys = f32[2,{length}] abs(turned)
      positions = s32[2,{length}] iota(), iota_dimension=1
      ROOT s = (f32[2,{length}], s32[2,{length}]) sort(keys, positions), dimensions={{1}}, to_apply=order
    }}"""
    check(text, [small_values(np.random.default_rng(4), "f32", [length, 2])])


@pytest.mark.parametrize("seed", seeds(42))
def test_top_k(seed):
    check(*random_top_k(seed), seed)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("type", ["f32", "f64"])
def test_top_k_skips_no_block_with_a_nan_or_a_better_zero(type, largest):
    rows = np.full((3, 500), -1.0)
    rows[:, :40], rows[0, 300], rows[1, 301], rows[2, 499] = -0.0, 0.0, np.nan, np.inf
    check(top_k_module(type, rows.shape, 3, largest), [(rows if largest else -rows).astype(ELEMENT_TYPES[type].dtype)])


@pytest.mark.parametrize("length", [9, 999])
def test_top_k_where_all_or_none_are_candidates(length):
    rows = np.broadcast_arrays(np.arange(length), -np.arange(length), -(2**31), 2**31 - 1)
    check(top_k_module("s32", [4, length], 7, True), [np.array(rows, np.int32)])
