"""`hlo-opt --time_passes`, `--print_changed` and `--verify_passes`."""

import pytest

import hlo_tools
from hlo_tools.ir import ops
from hlo_tools.passes import registry
from hlo_tools.passes.rewriting import Rules
from hlo_tools.report.passes import passes_table
from hlo_tools.report.tables import render

NEGATIONS = "HloModule m\nENTRY main { x = f32[4] parameter(0)  y = negate(x)  z = negate(y)  ROOT r = abs(z) }"
HEAD = "HloModule m\nENTRY main {\nx = f32[16] parameter(0)\ny = negate(x)\nz = negate(y)\n"
ZEROS = "zero = f32[] constant(0)  zeros = f32[16] broadcast(zero), dimensions={}\n"


@pytest.fixture
def careless(monkeypatch):
    """A pass with one sound rule, and three that are wrong in different ways."""
    registry.all_passes()
    registry.all_passes()  # a pass that is first imported into the copy would be lost with it
    monkeypatch.setattr(registry, "_TABLE", dict(registry._TABLE))
    rules = Rules()

    @rules.rule(ops.Negate)
    def negate_twice(instr, b):
        return instr.operands[0].operands[0] if isinstance(instr.operands[0].op, ops.Negate) else None

    @rules.rule(ops.Subtract)
    def forget_nan(instr, b):
        return b.zeros(instr.array) if instr.operands[0] is instr.operands[1] else None

    @rules.rule(ops.Add, ops.Multiply)
    def keep_left(instr, b):
        return instr.operands[0]

    @registry.computation_pass("careless")
    def run(computation, *, permit):
        rules.apply(computation, permit)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("ROOT r = subtract(z, x)", ["rule forget_nan on %r", ":6:", "with special values", "was nan and is 0.0"]),
        (ZEROS + "ROOT r = add(z, zeros)", ["rule keep_left", "was 0.0 and is -0.0"]),
        ("a = multiply(z, x)  b = negate(a)  ROOT r = negate(b)", ["keep_left on %a", "with ordinary arguments"]),
        (
            "a = multiply(z, x)  t = after-all()  o = outfeed(a, t), outfeed_shape=f32[16]  ROOT r = abs(x)",
            ["outfeed 0"],
        ),
    ],
)
def test_the_pass_and_the_rule_that_changed_a_result_are_named(shell, careless, body, words):
    result = shell("hlo-opt --passes=cse,careless,dce --verify_passes", f"{HEAD}{body} }}", status=1)
    assert result.stdout == ""
    assert [word for word in ["the pass careless changed", *words] if word not in result.stderr] == []


def test_fast_math_is_not_held_to_special_values(shell, careless):
    line = "hlo-opt --passes=careless --verify_passes --xla_cpu_enable_fast_math"
    assert "no pass changed a result" in shell(line, HEAD + "ROOT r = subtract(z, x) }").stderr


@pytest.mark.parametrize("passes", ["--passes=simplification", "--platform=cpu --stage=hlo-backend"])
def test_watching_leaves_the_output_as_it_is(shell, testdata, passes):
    line = f"hlo-opt softmax_bf16.hlo {passes}"
    watched = shell(f"{line} --verify_passes --time_passes --print_changed")
    assert watched.stdout == shell(line).stdout
    assert "no pass changed a result" in watched.stderr


def test_what_cannot_be_checked_is_said(shell):
    assert "no pass to check" in shell("hlo-opt --verify_passes", NEGATIONS, status=2).stderr
    dynamic = "ENTRY main { x = f32[<=4] parameter(0)  ROOT y = negate(x) }"
    assert "so it is not checked" in shell("hlo-opt --passes=dynamic_padder --verify_passes", dynamic).stderr


def test_elided_constants_are_filled_for_the_check_alone(shell):
    elided = "ENTRY main { c = f32[20] constant({...})  y = negate(c)  ROOT z = negate(y) }"
    result = shell("hlo-opt --passes=algsimp --verify_passes", elided)
    assert "seeded values" in result.stderr
    assert "constant({...})" in result.stdout


def test_only_passes_that_changed_something_have_a_diff(shell):
    lines = shell("hlo-opt --passes=cse,algsimp,dce --print_changed", NEGATIONS).stderr.splitlines()
    assert [line for line in lines if line[0] in "+-"] == [
        "--- before algsimp",
        "+++ after algsimp",
        "-  %y = f32[4]{0} negate(%x)",
        "-  %z = f32[4]{0} negate(%y)",
        "-  ROOT %r = f32[4]{0} abs(%z)",
        "+  ROOT %r = f32[4]{0} abs(%x)",
    ]


def test_times_come_with_runs_changes_and_growth(shell):
    rows = map(
        str.split, shell("hlo-opt --passes=algsimp,dce,algsimp --time_passes", NEGATIONS).stderr.splitlines()[2:]
    )
    assert {row[0]: row[3:] for row in rows} == {
        "algsimp": ["2", "1", "-2"],
        "dce": ["1", "0", "+0"],
        "total": ["3", "1", "-2"],
    }


def test_the_list_for_a_terminal_has_a_line_on_each_pass():
    rows = [line.split(maxsplit=1) for line in render([passes_table()]).splitlines()[2:]]
    assert [name for name, _ in rows] == hlo_tools.pass_names()
