import gc
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import hlo_tools

# It has temporaries, a large result and a small one, and a step in Python.
MODULE = """HloModule m, input_output_alias={ {0}: (0, {}, may-alias) }
ENTRY main {
  x = f32[96,96] parameter(0)
  z = f32[2] parameter(1)
  square = f32[96,96] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  cube = f32[96,96] dot(square, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  starts = s32[3] constant({0, 1, 2})
  columns = s32[2] constant({1, 0})
  sparse = f32[2] custom-call(z, starts, columns, z), custom_call_target="cpu_csr_sparse_dense_ffi"
  ROOT both = (f32[96,96], f32[2]) tuple(cube, sparse)
}"""


@pytest.mark.parametrize("donate", [False, True])
def test_ten_thousand_calls_leak_nothing(donate):
    """All of a run's memory is Python's or NumPy's, so tracemalloc sees it. One byte a call would fail."""
    executable = hlo_tools.compile(hlo_tools.parse(MODULE))
    args = [np.zeros((96, 96), np.float32), np.ones(2, np.float32)]

    def state_after(calls):
        for _ in range(calls):
            executable.run(args, donate=donate)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(x) for x in args], threading.active_count()

    tracemalloc.start()
    try:
        (before, *held_before), (after, *held_after) = state_after(100), state_after(10_000)
    finally:
        tracemalloc.stop()
    assert after - before < 10_000
    assert held_after == held_before
