"""A Python callback in a dump stops a run only if it is reached and its result is used."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter.evaluator import evaluate_module
from tests.support import needs_xla

platforms = pytest.mark.parametrize(
    "platform", ["interpreter", "cpu", "cuda-sim", pytest.param("xla", marks=needs_xla)]
)
X = np.float32([1, 2])

# The callback depends on nothing, and its branch is cheap, so it is tempting to hoist or to speculate.
GUARDED = """
fine { ROOT v = f32[2] parameter(0) }
fail {
  v = f32[2] parameter(0)
  code = s32[] constant(1)
  ROOT raising = f32[2] custom-call(code), custom_call_target="xla_python_gpu_callback",
    metadata={source_file="solver.py" source_line=LINE}
}
more {
  s = (s32[], f32[2], s32[]) parameter(0)
  ROOT go = pred[] compare(s#0, s#2), direction=LT
}
step {
  s = (s32[], f32[2], s32[]) parameter(0)
  late = pred[] compare(s#0, s32[] constant(3)), direction=GE
  checked = f32[2] conditional(late, s#1, s#1), true_computation=fail, false_computation=fine
  ROOT next = tuple(add(s#0, s32[] constant(1)), add(checked, checked), s#2)
}
failing_step {
  s = (s32[], f32[2], s32[]) parameter(0)
  made = f32[2] custom-call(), custom_call_target="xla_buffer_python_cpu_callback"
  ROOT next = tuple(add(s#0, s32[] constant(1)), made, s#2)
}
ENTRY main {
  x = f32[2] parameter(0)
  n = s32[] parameter(1)
  first = while(tuple(s32[] constant(0), x, n)), condition=more, body=step
  second = while(first), condition=more, body=failing_step
  ROOT y = f32[2] get-tuple-element(second), index=1
}"""

PRINTING = """
logged {
  v = f32[2] parameter(0)
  unused = f32[2] custom-call(v), custom_call_target="xla_python_cpu_callback", custom_call_has_side_effect=true
  ROOT both = tuple(unused, negate(v))
}
ENTRY main {
  t = token[] parameter(0)
  x = f32[2] parameter(1)
  ordered = (token[], s32[]) custom-call(t, x), custom_call_target="xla_ffi_python_cpu_callback",
    custom_call_has_side_effect=true, metadata={source_file="train.py" source_line=7}
  pair = call(x), to_apply=logged
  shown = () custom-call(pair#0), custom_call_target="xla_ffi_partitioned_python_cpu_callback",
    custom_call_has_side_effect=true
  ROOT out = tuple(ordered#0, pair#1)
}"""


@platforms
def test_it_is_an_error_only_once_it_is_reached(platform):
    for line in ("12", "34"):  # the second must not come from the cache of compiled programs
        executable = hlo_tools.compile(hlo_tools.parse(GUARDED.replace("LINE", line)), platform)
        with pytest.raises(UnsupportedError, match=f"%raising .xla_python_gpu_callback at solver.py:{line}"):
            executable.run([X, np.int32(4)])
        np.testing.assert_array_equal(executable.run([X, np.int32(3)])[0], 8 * X)
        assert not executable.remarks


@platforms
def test_those_with_no_used_result_are_skipped_with_one_remark(platform):
    executable = hlo_tools.compile(hlo_tools.parse(PRINTING), platform)
    np.testing.assert_array_equal(executable.run([X])[0], -X)
    (remark,) = executable.remarks
    assert remark.endswith("skipped: %unused, train.py:7, %shown")


def test_the_debugging_tools_interpret_a_module_as_it_was_read():
    module = hlo_tools.parse(PRINTING.replace("tuple(unused,", "tuple(v,"))
    np.testing.assert_array_equal(evaluate_module(module, [X])[0], -X)


def test_no_pass_makes_an_untaken_one_reached():
    module = hlo_tools.parse(GUARDED.replace("LINE", "1"))
    for name in hlo_tools.pass_names(value_preserving=True):
        np.testing.assert_array_equal(evaluate_module(hlo_tools.run_passes(module, [name]), [X, np.int32(3)])[0], 8 * X)
