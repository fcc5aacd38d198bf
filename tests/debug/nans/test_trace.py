import ml_dtypes
import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.nans.findings import ValueRange
from hlo_tools.debug.nans.trace import trace_nan

ADD = "add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }"
LOOP = """
body {
  s = (f32[], f32[]) parameter(0)
  n = f32[] get-tuple-element(s), index=0
  total = f32[] get-tuple-element(s), index=1
  one = f32[] constant(1)
  less = f32[] subtract(n, one)
  root = f32[] sqrt(less)
  sum = f32[] add(total, root)
  ROOT t = (f32[], f32[]) tuple(less, sum)
}
more {
  s = (f32[], f32[]) parameter(0)
  n = f32[] get-tuple-element(s), index=0
  end = f32[] constant(-5)
  ROOT go = pred[] compare(n, end), direction=GT
}
ENTRY e {
  x = f32[] parameter(0)
  s = (f32[], f32[]) tuple(x, x)
  ROOT w = (f32[], f32[]) while(s), condition=more, body=body
}"""


def trace(body, x, type="f32", dtype=np.float32):
    x = np.array(x, dtype)
    shape = f"{type}[{','.join(map(str, x.shape))}]"
    text = f"{ADD}\nENTRY e {{\nx = S parameter(0)\nzero = f32[] constant(0)\n{body}\n}}".replace("S ", f"{shape} ")
    module = hlo_tools.parse(text)
    hlo_tools.verify(module)
    return trace_nan(module, [x])


def names(findings):
    return [finding.origin.instr.name for finding in findings]


def test_a_masked_nan_is_passed_over_for_the_one_that_gets_through():
    body = """zeros = S broadcast(zero), dimensions={}
    masked = S log(x)
    positive = pred[3] compare(x, zeros), direction=GT
    safe = S select(positive, masked, zeros)
    guilty = S sqrt(safe)
    ROOT y = f32[] reduce(guilty, zero), dimensions={0}, to_apply=add"""
    (finding,) = trace(body, [-1, 0.5, 2])
    assert (finding.origin.instr.name, finding.origin.index) == ("guilty", (1,))
    assert finding.origin.operands == pytest.approx([np.log(0.5)])
    assert finding.outputs == {"result 0": 1}
    assert trace(body, [-1, 1, 2]) == []


def test_a_tag_follows_its_element_through_data_movement():
    body = "l = S log(x)\nr = S reverse(l), dimensions={0}\nROOT y = f32[2] slice(r), slice={[0:2]}"
    (finding,) = trace(body, [-1, -2, 3, -4])
    assert (finding.origin.index, finding.origin.operands) == ((3,), (-4,))


def test_a_row_that_is_dropped_after_a_dot_takes_its_nan_with_it():
    body = """n = S negate(x)
    first = S sqrt(x)
    second = S sqrt(n)
    both = f32[2,2] concatenate(first, second), dimensions={0}
    d = f32[2,1] dot(both, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    ROOT y = f32[1,1] slice(d), slice={[1:2], [0:1]}"""
    assert names(trace(body, [[-1, 1]])) == ["second"]


def test_a_nan_made_of_an_infinity_names_both_makers():
    (finding,) = trace("big = S exponential(x)\nROOT y = S divide(big, big)", [1, 100])
    assert (finding.origin.instr.name, finding.origin.operands) == ("y", (np.inf, np.inf))
    assert (finding.origin.cause.instr.name, finding.origin.cause.operands) == ("big", (100,))


def test_an_infinity_that_becomes_finite_is_harmless():
    assert trace("l = S log(x)\nROOT y = S exponential(l)", [0, 1]) == []


def test_a_sum_that_overflows_shows_the_range_of_its_terms():
    (finding,) = trace("ROOT y = f32[] reduce(x, zero), dimensions={0}, to_apply=add", [2.0**127, 2.0**127, 1])
    assert (finding.origin.value, finding.origin.operands[0]) == (np.inf, ValueRange(1, 2.0**127, 0))


def test_each_maker_is_listed_with_an_argument_first():
    assert names(trace("ROOT y = S log(x)", [-1, np.nan])) == ["x", "y"]


@pytest.mark.parametrize(("type", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", "float16"), ("c64", "complex64")])
def test_other_types(type, dtype):
    assert names(trace("d = S divide(x, x)\nROOT y = S negate(d)", [0, 1], type, dtype)) == ["d"]


def test_the_loop_iteration_is_the_first_that_went_wrong():
    (finding,) = trace_nan(hlo_tools.parse(LOOP), [np.array(3, np.float32)])
    ((caller, iteration),) = finding.origin.frames
    assert (finding.origin.instr.name, finding.origin.operands, caller.name, iteration) == ("root", (-1,), "w", 3)
    assert finding.outputs == {"result 1": 1}
