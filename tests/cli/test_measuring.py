import json
from pathlib import Path

import pytest

from tests.support import needs_xla

RUN = "run-hlo-module --platform=cpu --benchmark_seconds=0"

# Its length is not known when it is compiled, so only a real run can count the iterations.
LOOP = """HloModule m
test {
  state = (f32[], f32[64,64]) parameter(0)
  n = f32[] get-tuple-element(state), index=0
  limit = f32[] constant(100)
  ROOT more = pred[] compare(n, limit), direction=LT
}
step {
  state = (f32[], f32[64,64]) parameter(0)
  n = f32[] get-tuple-element(state), index=0
  x = f32[64,64] get-tuple-element(state), index=1
  twice = f32[] add(n, n)
  square = f32[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0},
    metadata={source_file="/src/[bold]model.py" source_line=12}
  ROOT next = (f32[], f32[64,64]) tuple(twice, square)
}
ENTRY main {
  x = f32[64,64] parameter(0)
  one = f32[] constant(1)
  start = (f32[], f32[64,64]) tuple(one, x)
  ROOT end = (f32[], f32[64,64]) while(start), condition=test, body=step
}"""
REPEATED = """HloModule m
ENTRY main {
  x = f32[32,32] parameter(0)
  a = f32[32,32] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  b = f32[32,32] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT sum = f32[32,32] add(a, b)
}"""


def report(shell, flags, text):
    (run,) = json.loads(shell(f"{RUN} --json {flags} -", stdin=text).stdout)["runs"]
    return run


def test_a_profile_counts_the_turns_of_a_real_run(shell):
    profile = report(shell, "--profile", LOOP)["profile"]
    (dot,) = [kernel for kernel in profile["kernels"] if kernel["name"].startswith("dot")]
    assert (dot["calls"], dot["flops"], dot["source"]) == (7, 7 * 2 * 64**3, "/src/[bold]model.py:12")
    assert dot["flops_per_second"] == pytest.approx(dot["flops"] / dot["seconds"])
    assert 0 < dot["seconds"] <= profile["run_seconds"]


def test_a_profile_has_host_steps_and_takes_dynamic_shapes(shell):
    text = """HloModule m
    ENTRY main {
      x = f32[2] parameter(0)
      y = f32[<=8] parameter(1)
      starts = s32[3] constant({0, 1, 2})
      columns = s32[2] constant({1, 0})
      sparse = f32[2] custom-call(x, starts, columns, x), custom_call_target="cpu_csr_sparse_dense_ffi"
      negated = f32[<=8] negate(y)
      ROOT both = (f32[2], f32[<=8]) tuple(sparse, negated)
    }"""
    kernels = report(shell, "--profile", text)["profile"]["kernels"]
    assert {"custom-call", "fusion"} <= {kernel["opcode"] for kernel in kernels}


def test_ablation_leaves_out_only_optional_passes_that_did_something(shell):
    ablation = report(shell, "--ablate", REPEATED)["ablation"]
    omissions = {x["name"]: x for x in ablation["omissions"]}
    assert omissions["cse"]["slowdown"] == omissions["cse"]["run_seconds"] / omissions["cse"]["baseline_seconds"]
    assert "simplify-while-loops" in ablation["idle"]
    assert not {"fusion", "call-inliner", "copy-insertion"} & {*omissions, *ablation["idle"]}


@pytest.mark.parametrize("reference", ["interpreter", pytest.param("xla", marks=needs_xla)])
def test_a_benchmark_gives_both_sides_and_their_ratios(shell, reference):
    run = report(shell, f"--benchmark --reference_platform={reference}", REPEATED)
    ours, theirs, ratios = (run["benchmark"][key] for key in ("test", "reference", "ratios"))
    assert (run["verdict"], ours["platform"], theirs["platform"], ours["runs"]) == ("matched", "cpu", reference, 3)
    assert ratios["run"] == ours["run_seconds"] / theirs["run_seconds"]
    assert ratios["compile"] == ours["compile_seconds"] / theirs["compile_seconds"]


def test_the_tables(shell):
    Path("loop.hlo").write_text(LOOP)
    out = shell(f"{RUN} --reference_platform= --benchmark --profile --ablate loop.hlo").stdout
    for expected in ("GFLOP/s", "[bold]model.py:12", "These change nothing here", "Compile"):
        assert expected in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--profile --platform=interpreter", "kernels of the cpu platform"),
        ("--ablate --platform=xla", "xla runs none"),
        ("--benchmark --jobs=2", "without --jobs"),
        ("--benchmark --outputs=-", "go to stdout"),
        ("--benchmark --benchmark_seconds=inf", "finite"),
    ],
)
def test_what_cannot_be_measured_is_refused(shell, flags, message):
    assert message in shell(f"{RUN} {flags} -", stdin=REPEATED, status=2).stderr
