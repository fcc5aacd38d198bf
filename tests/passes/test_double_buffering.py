import numpy as np
import pytest

import hlo_tools
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM

STATE = "(s32[], s32[5002], s32[5002], s32[5002])"


def coupled_stencils(trips):
    """Two grids that read each other, and a slot that keeps the first as it was a step before."""
    return hlo_tools.parse(f"""HloModule m
step {{
  s = {STATE} parameter(0)
  i = get-tuple-element(s), index=0
  u = get-tuple-element(s), index=1
  v = get-tuple-element(s), index=2
  old = get-tuple-element(s), index=3
  one = s32[] constant(1)
  u0 = s32[5000] slice(u), slice={{[0:5000]}}
  u2 = s32[5000] slice(u), slice={{[2:5002]}}
  v0 = s32[5000] slice(v), slice={{[0:5000]}}
  v2 = s32[5000] slice(v), slice={{[2:5002]}}
  old1 = s32[5000] slice(old), slice={{[1:5001]}}
  count = s32[5000] broadcast(i), dimensions={{}}
  new_u = dynamic-update-slice(u, add(subtract(u0, u2), xor(v0, old1)), one)
  new_v = dynamic-update-slice(v, add(add(v0, v2), xor(u2, count)), one)
  ROOT t = tuple(add(i, one), new_u, new_v, u)
}}
test {{
  s = {STATE} parameter(0)
  i = get-tuple-element(s), index=0
  n = s32[] constant({trips})
  ROOT more = compare(i, n), direction=LT
}}
ENTRY main {{
  u = s32[5002] parameter(0)
  v = s32[5002] parameter(1)
  zero = s32[] constant(0)
  ROOT w = while(tuple(zero, u, v, v)), condition=test, body=step
}}""")


@pytest.mark.parametrize(("trips", "slots"), [(10, 6), (11, 4)])
def test_only_an_even_number_of_steps_alternates_and_results_stay(trips, slots):
    (loop,) = (x for x in PLATFORM.optimize(coupled_stencils(trips), Options()).entry if x.opcode == "while")
    assert len(loop.shape.elements) == slots
    arguments = list(np.random.default_rng(0).integers(-99, 99, (2, 5002), np.int32))
    results = (hlo_tools.compile(coupled_stencils(trips), platform=x).run(arguments) for x in ("cpu", "interpreter"))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)
