"""The comparison behind `hlo-watch --check`, on calls that a platform with a planted fault has made."""

import os
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.debug.differential.compare import Bounds, compare
from hlo_tools.debug.differential.liberties import EXACT
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.watch import judges
from hlo_tools.debug.watch.findings import Call
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.passes import registry as passes
from hlo_tools.passes.rewriting import Rules
from hlo_tools.platforms import registry as platforms
from hlo_tools.platforms.interpreter import Interpreted
from hlo_tools.report.watch_check import check_call
from tests.commands import invoke
from tests.support import needs_xla

CHAOS = """HloModule chaos
more {
  s = (s32[], f32[8]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] constant(60)
  ROOT go = pred[] compare(i, n), direction=LT
}
step {
  t = (s32[], f32[8]) parameter(0)
  j = s32[] get-tuple-element(t), index=0
  x = f32[8] get-tuple-element(t), index=1
  one = s32[] constant(1)
  next = s32[] add(j, one)
  two = f32[] constant(1.99)
  twos = f32[8] broadcast(two), dimensions={}
  size = f32[8] FOLD(x), metadata={source_file="model.py" source_line=7}
  ratio = f32[8] divide(size, twos)
  less = f32[8] subtract(ratio, twos)
  angle = f32[8] multiply(less, twos)
  wide = f32[8] multiply(angle, angle)
  y = f32[8] sine(wide)
  ROOT new = (s32[], f32[8]) tuple(next, y)
}
ENTRY main {
  start = f32[8] parameter(0)
  zero = s32[] constant(0)
  init = (s32[], f32[8]) tuple(zero, start)
  loop = (s32[], f32[8]) while(init), condition=more, body=step
  ROOT last = f32[8] get-tuple-element(loop), index=1
}"""
DRAWS = """ENTRY main {
  x = f32[8] parameter(0)
  low = f32[] constant(0)
  high = f32[] constant(1)
  drawn = f32[8] rng(low, high), distribution=rng_uniform
  size = f32[8] FOLD(x)
  ROOT both = (f32[8], f32[8]) tuple(drawn, size)
}"""
DOT = """ENTRY e {
  x = f32[8,8] parameter(0)
  ROOT y = f32[8,8] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
X = np.linspace(-0.9, 0.8, 8, dtype=np.float32)


@pytest.fixture(autouse=True)
def faulty(monkeypatch):
    """The plugin's platform drops `abs`, and rounds a division in its own way."""
    rules = Rules()
    rules.rule(ops.Abs)(lambda instr, b: instr.operands[0])

    @rules.rule(ops.Divide)
    def by_reciprocal(instr, b):
        x, y = instr.operands
        return x * y**-1.0

    def planted(computation, *, permit):
        rules.apply(computation, permit)

    monkeypatch.setitem(passes._TABLE, "planted", passes.Pass("planted", planted, True, True, False))
    platform = platforms.Platform("faulty", Interpreted, ("cse", "planted", "dce"))
    monkeypatch.setitem(platforms._PLATFORMS, "faulty", lambda: platform)
    monkeypatch.setenv("HLO_TOOLS_PLATFORM", "faulty")


def call_of(text, x=X):
    module = hlo_tools.parse(text)
    return Call("f", 2, module, [x], hlo_tools.compile(module, platform="faulty").run([x]), "hlo")


def check(call, tmp_path):
    return check_call(call, tmp_path / "found", pytest.fail)


def replay(finding, status):
    words = finding.text.partition("  command ")[2].splitlines()[0].split()
    return invoke(words, status=status).stderr


def test_chaos_is_no_finding_but_a_fault_within_it_is(tmp_path):
    right = call_of(CHAOS.replace("FOLD", "negate"))
    (expected,) = hlo_tools.compile(right.module, platform="interpreter").run([X])
    assert np.abs(right.results[0] - expected).max() > 0.1
    assert check(right, tmp_path) is None and not (tmp_path / "found").exists()
    found = check(call_of(CHAOS.replace("FOLD", "abs")), tmp_path)
    assert (found.function, found.call, found.pass_name, found.source) == ("f", 2, "planted", "model.py:7")
    assert "it shows in 8 iterations" in found.text and "Suspect a bug" in replay(found, 1)


def test_random_numbers_leave_a_call_unchecked_but_hide_no_fault_beside_them(tmp_path):
    right, wrong = (call_of(DRAWS.replace("FOLD", fold), X * 1e-6) for fold in ("negate", "abs"))
    for call in (right, wrong):
        call.results[0][:] = 0.5
    with pytest.raises(HloError, match="depend on random numbers"):
        check(right, tmp_path)
    assert check(wrong, tmp_path).instruction == "size"


def test_a_wrong_result_that_does_not_repeat_is_saved_as_it_was(tmp_path):
    call = call_of("ENTRY e { x = f32[8] parameter(0) ROOT y = f32[8] sine(x) }", X * 1e-6)
    call.results[0][3] = 0  # within the default bounds
    found = check(call, tmp_path)
    assert found.pass_name is None and "Mismatch count 1 " in replay(found, 1)


def test_an_unknown_custom_call_is_not_passed(tmp_path):
    text = 'ENTRY e { x = f32[8] parameter(0) ROOT y = f32[8] custom-call(x), custom_call_target="mine" }'
    with pytest.raises(HloError, match="mine"):
        check(Call("f", 1, hlo_tools.parse(text), [X], [X], "hlo"), tmp_path)


def test_a_slow_module_is_judged_by_a_compiler_and_never_by_the_watched_one(monkeypatch):
    monkeypatch.setattr(judges, "Oracle", lambda case, bounds, seconds, judge: judge)
    slow = Case(hlo_tools.parse(DOT.replace("8", "4096")), [])
    for watched, judge in (("xla", "cpu"), ("cuda", "cpu"), ("cpu", "xla")):
        assert judges.quickest_oracle(slow, Bounds(), platforms.find(watched)).name == judge
    with pytest.raises(HloError, match="too many"):
        judges.quickest_oracle(Case(hlo_tools.parse(DOT.replace("8", "65536")), []), Bounds(), platforms.find("xla"))


def test_a_compiled_judge_tells_rounding_from_a_fault(monkeypatch):
    monkeypatch.setattr("hlo_tools.debug.bisection.oracle.guarded", lambda platform, seconds: platform)
    for trips, is_explained in ((60, True), (2, False)):
        call = call_of(CHAOS.replace("FOLD", "abs").replace("(60)", f"({trips})"))
        bounds = Bounds(rounding=EXACT)
        oracle = Oracle(Case(call.module, [X]), bounds, 60, judge=platforms.find("cpu"))
        assert compare(call.results, oracle.expected, bounds)
        assert (not oracle.mismatches(call.results)) == is_explained


def test_each_command_that_compares_can_accept_rounding(tmp_path):
    for fold, status in (("negate", 0), ("abs", 1)):
        path = tmp_path / f"{fold}.hlo"
        path.write_text(CHAOS.replace("FOLD", fold).replace("(60)", "(2)" if status else "(60)"))
        for line in (
            "run-hlo-module --platform=faulty",
            f"hlo-bisect --platform=faulty --reduce_seconds=0 --dump_path={tmp_path}",
            "hlo-opt --passes=planted --verify_passes",
        ):
            invoke([*line.split(), str(path)], status=1)
            invoke([*line.split(), "--accept_rounding", str(path)], status=status)


@needs_xla
def test_xla_is_not_the_plugin_where_jax_is_set_to_use_that():
    code = "from hlo_tools.platforms.xla.pjrt import _devices; print(_devices('cpu', 1)[0].client.platform_version)"
    environment = os.environ | {"JAX_PLATFORMS": "hlo"}
    version = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert version.stdout.strip() and "hlo_tools" not in version.stdout
