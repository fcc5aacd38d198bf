"""Real XLA as a platform. It runs in the child process, as in the commands, so these tests never import jax."""

import importlib.util

import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.errors import PlatformCrash, UnsupportedError
from hlo_tools.options import Options
from hlo_tools.platforms import registry
from hlo_tools.platforms.isolation.remote import isolated
from hlo_tools.platforms.xla.passes import pass_steps
from tests.support import needs_xla

TWICE_REVERSED = """ENTRY main {
  x = f32[16] parameter(0)
  back = f32[16] reverse(x), dimensions={0}
  y = f32[16] reverse(back), dimensions={0}
  table = f32[16] constant({0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15})
  ROOT z = f32[16] add(y, table)
}"""


def built(text, platform="xla", timeout=None, **flags):
    return isolated(registry.find(platform), timeout).build(hlo_tools.parse(text), Options.of(flags))


def assert_agrees(text, args=None):
    module, executable = hlo_tools.parse(text), built(text)
    args = FakeData(module).arguments() if args is None else args
    expected = hlo_tools.compile(module, "interpreter").run(args)
    assert [(x.dtype, x.shape, x.tobytes()) for x in executable.run(args)] == [
        (x.dtype, x.shape, x.tobytes()) for x in expected
    ]
    return executable


@needs_xla
@pytest.mark.parametrize(
    "type",
    [
        "pred",
        "s2",
        "u2",
        "s4",
        "u4",
        "s8",
        "u16",
        "s64",
        "u64",
        "f4e2m1fn",
        "f8e4m3fn",
        "f8e5m2",
        "f8e8m0fnu",
        "f16",
        "bf16",
        "f64",
        "c64",
        "c128",
    ],
)
def test_element_types_pass_both_ways(type):
    assert_agrees(f"ENTRY main {{\nx = {type}[3,5] parameter(0)\nROOT y = {type}[3,5] reverse(x), dimensions={{1}}\n}}")


@needs_xla
@pytest.mark.parametrize("shape", ["()", "token[]", "(f32[2], (token[], s64[], ()), u8[0])", "(f32[2,3]{0,1}, s8[])"])
def test_tuples_tokens_and_layouts_pass_both_ways(shape):
    assert_agrees(f"ENTRY main {{\nx = {shape} parameter(0)\nROOT y = ({shape}, {shape}) tuple(x, x)\n}}")


@needs_xla
def test_a_negative_zero_constant_keeps_its_sign():
    assert_agrees("ENTRY main {\nx = f32[] parameter(0)\nz = f32[] constant(-0.0)\nROOT y = f32[] multiply(x, z)\n}")


@needs_xla
def test_dynamic_sizes_pass_both_ways():
    text = "ENTRY main {\nx = f32[<=4,<=3] parameter(0)\nROOT y = f32[<=4,<=3] negate(x)\n}"
    assert_agrees(text, [np.float32([[1, 2], [3, 4], [5, 6]])])


@needs_xla
def test_fusions_and_bitcasts_are_undone_with_a_remark():
    executable = assert_agrees("""HloModule m, is_scheduled=true
    fused {
      a = f32[2,3] parameter(0)
      b = f32[3,2]{0,1} bitcast(a)
      ROOT c = f32[3,2]{0,1} negate(b)
    }
    ENTRY main {
      x = f32[2,3] parameter(0)
      ROOT y = f32[3,2]{0,1} fusion(x), kind=kLoop, calls=fused
    }""")
    assert "despecializer" in executable.remarks[0]
    assert built(TWICE_REVERSED).remarks == ()


@needs_xla
def test_despecializing_keeps_the_layouts_that_lapack_needs():
    text = """ENTRY main {
      x = f32[2,2] parameter(0)
      columns = f32[2,2]{0,1} bitcast(x)
      call = (f32[2,2]{0,1}, s32[2], s32[]) custom-call(columns), custom_call_target="lapack_sgetrf_ffi",
        operand_layout_constraints={f32[2,2]{0,1}}, output_to_operand_aliasing={{0}: (0, {})},
        api_version=API_VERSION_TYPED_FFI
      ROOT lu = f32[2,2]{0,1} get-tuple-element(call), index=0
    }"""
    assert built(text).run([np.float32([[4, 2], [8, 7]])])[0].tolist() == [[4, 8], [0.5, 3]]


@needs_xla
def test_linear_algebra_that_was_optimised_for_the_cpu_runs():
    solve = "left_side=true, lower=true, unit_diagonal=true, transpose_a=NO_TRANSPOSE"
    module = hlo_tools.parse(f"""ENTRY main {{
      a = f32[2,50,50] parameter(0)
      b = f32[2,50,3] parameter(1)
      c = f32[5,3,4] parameter(2)
      large = f32[2,50,3] triangular-solve(a, b), {solve}
      small = (f32[5,3,4], s32[5,3], s32[5]) custom-call(c), custom_call_target="lapack_sgetrf_ffi",
        api_version=API_VERSION_TYPED_FFI
      ROOT both = (f32[2,50,3], (f32[5,3,4], s32[5,3], s32[5])) tuple(large, small)
    }}""")
    text = registry.find("cpu").optimize(module, Options()).to_text()
    assert (text.count("generated = true"), text.count("column_major = true")) == (2, 1)
    random = np.random.default_rng(0)
    args = [random.normal(0, 0.1, x.array.dims).astype(np.float32) for x in module.entry.parameters]
    for got, expected in zip(built(text).run(args), hlo_tools.compile(module, "interpreter").run(args), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@needs_xla
def test_temporary_memory_is_reported():
    dot = "dot({0}, {0}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
    lines = f"x = f32[32,32] parameter(0)\ny = f32[32,32] {dot.format('x')}\nROOT z = f32[32,32] {dot.format('y')}"
    assert built(f"ENTRY main {{\n{lines}\n}}").temp_bytes >= 32 * 32 * 4


@needs_xla
def test_flags_reach_xla_in_their_own_types(tmp_path):
    flags = {"xla_backend_optimization_level": "1", "xla_dump_hlo_as_dot": "true", "xla_no_such_flag": "1"}
    executable = built(TWICE_REVERSED, xla_dump_to=tmp_path, **flags)
    assert list(tmp_path.glob("*.dot"))
    assert executable.remarks == ("XLA has no compile option xla_no_such_flag",)
    with pytest.raises(hlo_tools.HloError, match="xla_backend_optimization_level cannot be 'high'"):
        built(TWICE_REVERSED, xla_backend_optimization_level="high")


@needs_xla
def test_each_step_of_xla_is_a_module_that_runs_and_a_pass_can_be_disabled():
    module, xla = hlo_tools.parse(TWICE_REVERSED), registry.find("xla")
    steps = pass_steps(xla, module, Options(xla_dump_large_constants=False))
    first = next(step for step in steps if " reverse(" not in step.text)
    assert (steps[0].name, first.name) == ("import", "algsimp")
    for step in steps:
        (result,) = hlo_tools.compile(step.load(), "interpreter").run([np.ones(16, np.float32)])
        assert result.tolist() == list(range(1, 17))
    assert " reverse(" in pass_steps(xla, module, Options(xla_disable_hlo_passes=("algsimp",)))[-1].text


@needs_xla
def test_the_stage_hlo_is_what_xla_made():
    assert "is_scheduled=true" in registry.find("xla").stage("hlo")(hlo_tools.parse(TWICE_REVERSED), Options())


@needs_xla
def test_what_xla_refuses_is_bad_input():
    with pytest.raises(UnsupportedError, match="mystery"):
        built('ENTRY main {\nROOT y = f32[] custom-call(), custom_call_target="mystery"\n}').run([])
    with pytest.raises(hlo_tools.HloError, match="JAX has no 'abacus' device"):
        built(TWICE_REVERSED, "xla:abacus")


@needs_xla
def test_an_endless_loop_times_out():
    built(TWICE_REVERSED)  # so that starting the child does not count
    executable = built(
        """test {\nx = f32[] parameter(0)\nROOT go = pred[] compare(x, x), direction=EQ\n}
        body {\nx = f32[] parameter(0)\nROOT y = f32[] sine(x)\n}
        ENTRY main {\nx = f32[] parameter(0)\nROOT y = f32[] while(x), condition=test, body=body\n}""",
        timeout=2,
    )
    with pytest.raises(PlatformCrash, match=r"running .* timed out"):
        executable.run([np.float32(1)])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(hlo_tools.HloError, match=r"hlo_tools\[xla\]"):
        hlo_tools.compile(hlo_tools.parse(TWICE_REVERSED), "xla")


@needs_xla
def test_a_callee_may_be_named_main():
    assert_agrees("""HloModule m
      main { x = s32[3] parameter(0)  ROOT y = s32[3] negate(x) }
      ENTRY outer {
        a = s32[3] parameter(0)
        b = s32[3] parameter(1)
        c = s32[3] call(a), to_apply=main
        ROOT d = s32[3] add(b, c)
      }""")
