"""`hlo-opt --verify_passes=prove` and `hlo-bisect --prove` on the rules and passes of plug-ins."""

import json
import re
import shlex
from pathlib import Path

import pytest

from hlo_tools.debug.bisection import step_proofs
from tests.commands import invoke
from tests.support import ROOT

WRONG_RULES = ROOT / "tools" / "proofs" / "wrong_rules"
PROVE = "hlo-opt --passes=algsimp --verify_passes=prove"

# Wrong for the least integer alone.
ABS_RULE = """
    @plugins.register_rule("compare")
    def abs_is_not_negative(instr, b):
        x, zero = instr.operands
        return b.compare(x, x, direction="EQ") if x.opcode == "abs" else None
"""
ADD_ZERO = """
    @plugins.register_rule("add")
    def add_zero(instr, b):
        return instr.operands[0] if instr.operands[1].opcode == "constant" else None
"""
DROP_ROUNDING = """
    @plugins.register_pass("drop-rounding")
    def drop_rounding(module):
        for instr in module.instructions():
            if instr.opcode == "floor":
                instr.replace_with(instr.operands[0])
"""


def module(*lines, callees=""):
    return f"HloModule m\n{callees}\nENTRY main {{\n" + "\n".join(lines) + "\n}"


def abs_test(operand, *more, root="test"):
    test = "test = compare(abs(y), s32[] constant(0)), direction=GE"
    return module("x = s32[] parameter(0)", f"y = {operand}", test, *more, f"ROOT out = tuple({root})")


def test_each_wrong_rule_is_refuted(with_plugin):
    source, modules = (WRONG_RULES.with_suffix(suffix).read_text() for suffix in (".py", ".hlo"))
    result = with_plugin(source, f"{PROVE} --split-input-file --json --timeout=120", modules, status=1)
    blamed = {
        proof["name"]: [step["rule"] for step in proof["steps"] if step["verdict"] == "refuted"]
        for proof in json.loads(result.stdout)["proofs"]
    }
    names = re.findall(r"^def (\w+)\(instr", source, re.MULTILINE)
    assert blamed == {name: [name] for name in names} and len(names) >= 20


def test_a_refuted_rewrite_is_named_and_no_module_is_written(with_plugin):
    result = with_plugin(ABS_RULE, PROVE, abs_test("not(x)"), status=1)
    assert result.stdout == ""
    assert re.search(r"refuted: step \d+ \(algsimp: abs_is_not_negative\) on %test = .*m\.hlo:6", result.stderr)
    assert "argument 0 = s32[] 2147483647" in result.stderr  # of the module, and not the rule's own operand


def test_a_fact_about_an_operand_is_used(with_plugin):
    result = with_plugin(ABS_RULE, f"{PROVE} --json", abs_test("shift-right-arithmetic(x, s32[] constant(1))"))
    assert json.loads(result.stdout)["verdict"] == "proved"


def test_a_counterexample_that_changes_no_result_does_not_refute_the_module(with_plugin):
    hidden = abs_test("not(x)", "small = compare(x, s32[] constant(9)), direction=LT", root="and(test, small)")
    (proof,) = json.loads(with_plugin(ABS_RULE, f"{PROVE} --json", hidden).stdout)["proofs"]
    assert [(x["rule"], x["verdict"], x["rule_refuted"]) for x in proof["steps"]] == [
        ("abs_is_not_negative", "proved", True)
    ]


def test_a_rewrite_in_a_callee_is_refuted_by_arguments_of_the_entry(with_plugin):
    callee = "f { y = s32[] parameter(0)  ROOT test = compare(abs(y), s32[] constant(0)), direction=GE }"
    text = module("x = s32[] parameter(0)", "ROOT out = pred[] call(not(x)), to_apply=f", callees=callee)
    assert "argument 0 = s32[] 2147483647" in with_plugin(ABS_RULE, PROVE, text, status=1).stderr


def test_the_sign_of_a_nan_counts_where_a_user_sees_it(with_plugin):
    rule = """
        @plugins.register_rule("abs")
        def idle_abs(instr, b):
            return instr.operands[0]
    """
    lines = ["x = f32[] parameter(0)", "nan = compare(x, x), direction=NE", "y = select(nan, x, f32[] constant(1))"]
    with_plugin(rule, PROVE, module(*lines, "ROOT out = abs(y)"))
    with_plugin(rule, PROVE, module(*lines, "ROOT out = s32[] bitcast-convert(abs(y))"), status=1)


def test_a_pass_is_proved_as_a_whole(with_plugin):
    line = "hlo-opt --passes=drop-rounding --verify_passes=prove"
    wrong = module("x = f32[3] parameter(0)", "ROOT out = floor(x)")
    assert "refuted: step 1 (drop-rounding)" in with_plugin(DROP_ROUNDING, line, wrong, status=1).stderr
    right = module("x = s8[3] parameter(0)", "ROOT out = floor(f32[3] convert(x))")
    assert "1 of 1 step(s) proved" in with_plugin(DROP_ROUNDING, line, right).stderr


def test_an_unknown_step_is_listed_and_the_module_is_still_written(with_plugin):
    text = module('x = f32[3] custom-call(), custom_call_target="mine"', "ROOT out = floor(x)")
    result = with_plugin(DROP_ROUNDING, "hlo-opt --passes=drop-rounding --verify_passes=prove", text, status=4)
    assert "0 of 1 step(s) proved, 1 unknown" in result.stderr and "ROOT %x" in result.stdout


def test_fast_math_grants_the_licences(with_plugin):
    text = module("x = f32[] parameter(0)", "ROOT out = add(x, f32[] constant(0))")
    with_plugin(ADD_ZERO, PROVE, text, status=1)
    with_plugin(ADD_ZERO, f"{PROVE} --xla_cpu_enable_fast_math", text)


@pytest.fixture
def asked(monkeypatch):
    """The pairs of modules that reach the prover."""
    asked, prove = [], step_proofs.prove
    monkeypatch.setattr(step_proofs, "prove", lambda *pair, **more: asked.append(pair) or prove(*pair, **more))
    return asked


def test_equal_questions_are_asked_once(with_plugin, asked):
    chain = [f"x{n + 1} = sine(negate(negate(x{n})))" for n in range(40)]
    result = with_plugin("", PROVE, module("x0 = f32[1000,1000] parameter(0)", *chain, "ROOT out = tuple(x40)"))
    assert "40 of 40 step(s) proved" in result.stderr
    assert [[len(side.entry) for side in pair] for pair in asked] == [[3, 1]]


def test_a_question_does_not_grow_with_a_tuple(with_plugin, asked):
    lines = [f"x{n} = f32[2] parameter({n})" for n in range(50)]
    lines += [f"t = tuple({','.join(f'x{n}' for n in range(50))})"]
    lines += [f"y{n} = get-tuple-element(t), index={n}" for n in (7, 8)]
    assert "2 of 2 step(s) proved" in with_plugin("", PROVE, module(*lines, "ROOT out = add(y7, y8)")).stderr
    assert [[len(side.entry) for side in pair] for pair in asked] == [[3, 1]]


def bisect(with_plugin, source, text, flags="", status=1):
    line = f"hlo-bisect --prove --passes=algsimp --dump_path=bug --json {flags}"
    return json.loads(with_plugin(source, line, text, status).stdout)


def test_bisection_finds_the_failing_input_and_reduces(with_plugin):
    report = bisect(with_plugin, ABS_RULE, abs_test("not(x)", "other = multiply(x, x)", root="other, test"))
    assert (report["verdict"], report["rule"], report["rewritten"]) == ("pass", "abs_is_not_negative", "test")
    assert report["proof"]["verdict"] == "refuted" and report["reduced_instructions"] < report["instructions"]
    invoke(shlex.split(report["command"]), status=1)


SIGN_OF_ZERO = ["f = f32[] parameter(1)", "sum = add(f, f32[] constant(0))"]


def test_a_fault_that_no_run_would_show_has_a_reproducer_too(with_plugin):
    report = bisect(with_plugin, ADD_ZERO, abs_test("not(x)", *SIGN_OF_ZERO, root="sum, test"))
    assert report["rule"] == "add_zero" and "abs" not in Path(report["reproducer"]).read_text()
    assert "add_zero" in invoke(shlex.split(report["command"]), status=1).stdout


def test_a_fault_past_the_bounds_is_blamed_before_an_earlier_small_one(with_plugin):
    lines = ["x = s32[] parameter(0)", *SIGN_OF_ZERO, "test = compare(abs(x), s32[] constant(0)), direction=GE"]
    report = bisect(with_plugin, ADD_ZERO + ABS_RULE, module(*lines, "ROOT o = tuple(sum, test)"), "--reduce_seconds=0")
    assert report["rule"] == "abs_is_not_negative"
    assert [step["rule"] for step in report["proof"]["steps"]] == ["add_zero", "abs_is_not_negative"]


def test_a_counterexample_past_the_bounds_is_preferred(with_plugin):
    rule = """
        @plugins.register_rule("multiply")
        def merge_exponentials_of(instr, b):
            x, y = (factor.operands[0] for factor in instr.operands)
            return b.exponential(x + y)
    """
    product = "ROOT out = multiply(exponential(x), exponential(y))"
    text = module("x = f32[3] parameter(0)", "y = f32[3] parameter(1)", product)
    report = bisect(with_plugin, rule, text, "--abs_error=0.5 --reduce_seconds=0 --timeout=120")
    assert "--prove" not in report["command"]  # a run shows it


@pytest.mark.parametrize("flag", ["--abs_error=0.5", "--accept_rounding"])
def test_with_bounds_a_small_change_is_unknown(with_plugin, flag):
    report = bisect(with_plugin, ADD_ZERO, abs_test("not(x)", *SIGN_OF_ZERO, root="sum"), flag, status=4)
    assert (report["proof"]["verdict"], report["reproducer"]) == ("unknown", None)
