import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData, fill_elided_constants
from hlo_tools.ir.types import ELEMENT_TYPES


def entry(body, callees=""):
    module = hlo_tools.parse(f"HloModule m\n{callees}\nENTRY main {{\n{body}\n}}")
    hlo_tools.verify(module)
    return module


def seen(module, position, draws=100):
    fake = FakeData(module)
    return set(np.concatenate([fake.arguments()[position].ravel() for _ in range(draws)]).tolist())


def test_values_have_xlas_ranges_and_are_seeded():
    module = entry("ROOT x = (f32[9999], token[], s8[9999]) parameter(0)")
    floats, integers = FakeData(module).arguments()
    assert -0.1 <= floats.min() < -0.09 and 0.19 < floats.max() <= 0.2
    assert (integers.min(), integers.max()) == (-128, 127)
    np.testing.assert_array_equal(FakeData(module).arguments()[0], floats)
    wide = np.abs(FakeData(module, large_float_range=True).arguments()[0])
    assert wide.min() < 1e-35 and wide.max() > 1e35


@pytest.mark.parametrize("type", ELEMENT_TYPES.values(), ids=str)
@pytest.mark.parametrize("large", [False, True])
def test_every_element_type_gets_varied_values(type, large):
    (x,) = FakeData(entry(f"ROOT x = {type}[64] parameter(0)"), large_float_range=large).arguments()
    assert x.dtype == type.dtype and (x != x[0]).any() and (x == x).all()


def test_a_slice_start_is_in_range_through_tuples_and_calls():
    callee = """cut {
      x = f32[10] parameter(0)
      i = s32[] parameter(1)
      ROOT y = f32[7] dynamic-slice(x, i), dynamic_slice_sizes={7}
    }"""
    body = """p = (f32[10], s32[], s32[]) parameter(0)
      x = f32[10] get-tuple-element(p), index=0
      i = s32[] get-tuple-element(p), index=1
      ROOT y = f32[7] call(x, i), to_apply=cut"""
    assert seen(entry(body, callee), 1) == {0, 1, 2, 3}
    assert max(seen(entry(body, callee), 2)) > 1 << 20


def test_gather_indices_are_in_range_and_sorted_if_promised():
    module = entry("""x = f32[5] parameter(0)
      i = s32[50,1] parameter(1)
      ROOT y = f32[50] gather(x, i), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0},
        index_vector_dim=1, slice_sizes={1}, indices_are_sorted=true""")
    indices = FakeData(module).arguments()[1].ravel().tolist()
    assert indices == sorted(indices) and set(indices) == set(range(5))


def test_a_product_starts_at_one_even_among_zeros():
    times = "times {\na = f32[] parameter(0)\nb = f32[] parameter(1)\nROOT c = f32[] multiply(a, b)\n}"
    body = (
        "x = f32[2] parameter(0)\ni = f32[] parameter(1)\nROOT y = f32[] reduce(x, i), dimensions={0}, to_apply=times"
    )
    assert [x.tolist() for x in FakeData(entry(body, times), zeros=True).arguments()] == [[0, 0], 1]


def test_a_loop_bound_is_small(request):
    steps = seen(hlo_tools.load(request.config.rootpath / "testdata/greedy_decode.hlo"), 3)
    assert len(steps) > 1 and steps <= set(range(1, 9))


def test_only_elided_constants_are_filled():
    module = entry("a = f32[2] constant({1, 2})\nb = f32[20] constant({...})\nROOT t = (f32[2], f32[20]) tuple(a, b)")
    (warning,) = fill_elided_constants(module)
    a, b = hlo_tools.compile(module, "interpreter").run([])
    assert warning.endswith("%b") and a.tolist() == [1, 2] and len(set(b)) == 20


def test_arguments_beyond_the_memory_are_refused():
    with pytest.raises(hlo_tools.HloError, match="GiB of memory"):
        FakeData(entry("ROOT x = f32[1000000,1000000,1000] parameter(0)")).arguments()
