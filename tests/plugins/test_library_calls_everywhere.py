"""Library calls and identities in every place that a custom call can be, on every platform and in every tool."""

import json
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError, plugins
from tests.commands import invoke
from tests.support import TESTDATA, needs_xla

NUMBERS = '"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}'
GEMM = f'custom_call_target="__cublas$gemm", backend_config={{"alpha_real":1,{NUMBERS}}}'
SQUARE = f"square {{\n a = f32[4,4] parameter(0)\n ROOT gemm = f32[4,4] custom-call(a, a), {GEMM}\n}}"
X = np.arange(16, dtype=np.float32).reshape(4, 4)
PLACES = {
    "entry": f"ROOT gemm = f32[4,4] custom-call(x, x), {GEMM}",
    "fusion": "ROOT y = f32[4,4] fusion(x), kind=kCustom, calls=square",
    "loop": "ROOT y = f32[4,4] while(x), condition=is_small, body=square",
    "async": "s = ((f32[4,4]), f32[4,4], s32[]) async-start(x), calls=square\n ROOT y = f32[4,4] async-done(s)",
}
MARKED = 'm = f32[4,4] custom-call(x), custom_call_target="Mark"\n'


def module_text(body, header="", sharding=""):
    return f"""HloModule m{header}
    {SQUARE}
    is_small {{
      a = f32[4,4] parameter(0)
      corner = f32[1,1] slice(a), slice={{[0:1], [0:1]}}
      zero = f32[] constant(0)
      ROOT same = pred[] compare(f32[] reshape(corner), zero), direction=EQ
    }}
    ENTRY e {{
      x = f32[4,4] parameter(0){sharding}
      {body}
    }}"""


def run(text, platform, **options):
    return hlo_tools.compile(hlo_tools.parse(text), platform, options=options).run([X])[0]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_on(line, body, status=0):
        (tmp_path / "m.hlo").write_text(module_text(body))
        return invoke([*line.split(), "m.hlo"], status=status)

    return run_on


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
@pytest.mark.parametrize("place", PLACES)
def test_a_call_runs_in_any_place(place, platform):
    np.testing.assert_array_equal(run(module_text(PLACES[place]), platform, xla_disable_all_hlo_passes=True), X @ X)


@pytest.mark.parametrize("platform", ["cuda-sim", pytest.param("xla", marks=needs_xla)])
def test_a_call_runs_on_the_other_platforms(platform):
    np.testing.assert_array_equal(run(module_text(PLACES["fusion"]), platform), X @ X)


def test_a_call_is_partitioned_as_its_expansion():
    text = module_text(PLACES["entry"], ", num_partitions=2", ", sharding={devices=[2,1]<=[2]}")
    np.testing.assert_array_equal(run(text, "cpu"), X @ X)


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
def test_a_plugins_target_wins(platform):
    np.testing.assert_array_equal(run(module_text(PLACES["entry"]), platform), X @ X)
    plugins.register_custom_call("__cublas$gemm")(lambda a, b: a + b)
    np.testing.assert_array_equal(run(module_text(PLACES["entry"]), platform), X + X)


def test_a_module_with_no_library_call_imports_no_target():
    script = "import sys, hlo_tools; hlo_tools.pass_names(); print(*(x for x in sys.modules if '.library.' in x))"
    names = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name.rpartition(".")[2] for name in names} == {"expander", "table"}


def test_the_stages_can_be_shown_of_a_call_with_no_expansion(command):
    broken = PLACES["entry"].replace("(x, x)", "(x)")
    assert "__cublas$gemm" in command("hlo-opt --platform=cpu", broken).stdout
    assert "no operand for B" in command("run-hlo-module --platform=cpu", broken, status=2).stderr


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
def test_a_marker_runs_as_an_identity_only_when_asked(platform):
    text = module_text(f"{MARKED}ROOT y = f32[4,4] negate(m)")
    np.testing.assert_array_equal(run(text, platform, identity_custom_calls=["Other", "Mark"]), -X)
    with pytest.raises(HloError, match="--identity_custom_calls=Mark"):
        run(text, platform)


def test_a_call_that_changes_its_shape_is_no_identity():
    text = module_text('ROOT m = f32[2] custom-call(x), custom_call_target="Mark"')
    with pytest.raises(HloError, match="cannot run as an identity"):
        run(text, "interpreter", identity_custom_calls="Mark")
    with pytest.raises(HloError, match="is unknown") as caught:
        run(text, "interpreter")
    assert caught.value.hint is None


@pytest.mark.parametrize(
    "line",
    [
        "run-hlo-module --platform=cpu",
        "hlo-opt --platform=cpu --verify_passes",
        "hlo-bisect --platform=interpreter",
        "multihost-hlo-runner",
        "isolate-hlo --instruction_name=y --output=y.hlo --real_values",
    ],
)
def test_the_commands_take_both_kinds_of_call(command, line):
    body = f"{MARKED}gemm = f32[4,4] custom-call(m, m), {GEMM}\nROOT y = f32[4,4] negate(gemm)"
    command(f"{line} --identity_custom_calls=Mark", body)


def test_a_nan_is_traced_to_the_call_and_through_it(command):
    line = "run-hlo-module --platform=interpreter --trace_nan --identity_custom_calls=Mark --json"
    huge = f"{MARKED}h = f32[4,4] broadcast(f32[] constant(1e30)), dimensions={{}}\ns = f32[4,4] multiply(m, h)\n"
    for first, maker in ((huge, "overflowing"), (f"{MARKED}s = f32[4,4] log(m)\n", "s")):
        report = command(line, f"{first}ROOT overflowing = f32[4,4] custom-call(s, s), {GEMM}", status=1).stdout
        assert f'"instruction": "{maker}"' in report


def bisected(folder, steps, status):
    for number, (name, text) in enumerate(steps.items()):
        (folder / f"module_0001.m.{number:04}.gpu.after_{name}.before_next.txt").write_text(text)
    return invoke(["hlo-bisect", "--json", f"--dump_path={folder}/out", str(folder)], status=status).stdout


def test_bisection_blames_the_step_that_makes_a_wrong_call(tmp_path):
    """XLA:GPU of jaxlib 0.10.2 has this fault: it fuses a bias for the rows of a square result as one for columns."""
    right = (TESTDATA / "gpu" / "matmul_column_major_bias.hlo").read_text()
    steps = {"layout-assignment": right, "algsimp": right, "cublas-gemm-rewriter": right.replace("{0,1}", "{1,0}")}
    report = bisected(tmp_path, steps, status=1)
    assert '"pass": "cublas-gemm-rewriter"' in report and '"skipped": []' in report


def test_bisection_judges_the_scatter_that_layout_normalization_leaves_unsorted(tmp_path):
    def scattering(updates, window):
        return f"""HloModule m
        add {{ a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }}
        ENTRY e {{
          x = f32[5,3,4] parameter(0)
          u = f32[2,3,4] parameter(1)
          t = f32[4,2,3] transpose(u), dimensions={{2,0,1}}
          ROOT s = f32[5,3,4] scatter(x, s32[1] constant({{1}}), {updates}), update_window_dims={window},
            inserted_window_dims={{}}, scatter_dims_to_operand_dims={{0}}, index_vector_dim=0, to_apply=add
        }}"""

    steps = {"algsimp": scattering("u", "{0,1,2}"), "layout_normalization": scattering("t", "{1,2,0}")}
    assert '"skipped": []' in bisected(tmp_path, steps, status=0)


def test_bisection_goes_on_after_the_partitioner_drops_the_results_sharding(tmp_path):
    def negating(entry, size, op="negate", result=""):
        x = f"x = f32[{size}] parameter(0), sharding={{devices=[2]<=[2]}}"
        return f"HloModule m, num_partitions=2\nENTRY {entry} {{ {x}\n ROOT y = f32[{size}] {op}(x){result} }}"

    steps = {"cse": negating("e", 8), "dce": negating("e_spmd", 4, result=", sharding={devices=[2]<=[2]}")}
    steps |= {"spmd-partitioning": negating("e_spmd", 4), "algsimp": negating("e_spmd", 4, "abs")}
    report = bisected(tmp_path, steps, status=1)
    assert '"pass": "algsimp"' in report and '"skipped": []' in report


def test_the_cost_view_counts_a_calls_flops(command):
    report = json.loads(command("hlo-dump --view=cost --json", MARKED + PLACES["entry"].replace("x, x", "m, m")).stdout)
    assert (report["flops"], report["unknown_calls"]) == (2 * 4**3, 1)
