"""Choices that keep accesses on mapped pages and in the cache of the core that makes them."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM, platform_for
from hlo_tools.runtime.program import COPY
from tests.backend.cpu.test_nest import AVX2, fusions_of, llvm_of, module_of


def roll(size):
    return f"""x = f32[{size}] parameter(0)  start = s32[] parameter(1)
        twice = f32[{2 * size}] concatenate(x, x), dimensions={{0}}
        ROOT y = f32[{size}] dynamic-slice(twice, start), dynamic_slice_sizes={{{size}}}"""


def test_a_masked_load_far_outside_its_array_moves_to_the_edge():
    assert "i64 5011)" in llvm_of(*fusions_of(roll(5003)))  # the size plus a vector


@pytest.mark.parametrize("size", [77, 5003])
def test_a_roll_by_any_amount(size):
    x, executable = np.arange(size, dtype="f4"), hlo_tools.compile(module_of(roll(size)))
    for start in (0, 1, 7, 8, 9, size // 2, size - 8, size - 1, size):
        np.testing.assert_array_equal(executable.run([x, np.int32(start)])[0], np.roll(x, -start))


def test_a_gather_that_a_broadcast_repeats_is_stored():
    body = """x = f32[999] parameter(0)  i = s32[999,1] parameter(1)  y = f32[999,999] parameter(2)
        g = f32[999] gather(x, i), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0},
            index_vector_dim=1, slice_sizes={1}
        gs = f32[999,999] broadcast(g), dimensions={1}  ROOT z = f32[999,999] add(gs, y)"""
    reader = fusions_of(body)[-1]
    assert all(x.op.opcode != "gather" or "row_dims" in x.backend_config for x in reader.op.calls)


def test_the_copy_of_a_loop_state_is_divided_like_its_kernel():
    module = hlo_tools.parse("""HloModule m
        body { x = f32[50000] parameter(0)  r = f32[50000] reverse(x), dimensions={0}  ROOT y = f32[50000] add(x, r) }
        test { x = f32[50000] parameter(0)  s = f32[1] slice(x), slice={[0:1]}  a = f32[] reshape(s)
            b = f32[] constant(1e9)  ROOT c = pred[] compare(a, b), direction=LT }
        ENTRY e { x = f32[50000] parameter(0)  ROOT w = f32[50000] while(x), condition=test, body=body }""")
    platform = platform_for(AVX2)
    steps = platform.compile.program(module, Options(), lambda x: PLATFORM.optimize(x, Options())).steps
    kernel, copy = (x for x in steps if isinstance(x.target, str) and x.amount > 1)
    assert (copy.target, copy.amount) == (COPY, kernel.amount)
