"""`hlo-diff --prove`, `hlo-bisect --prove`, and the forms of `--verify_passes`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.bisection.pipeline_proofs import ROUNDING_PASSES, prove_pipeline
from hlo_tools.debug.bisection.step_proofs import StepProver
from hlo_tools.debug.proof.verdicts import Outcome
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.passes import registry
from hlo_tools.passes.simplify.algebraic.signs import RULES
from hlo_tools.platforms.registry import transforms
from tests.commands import invoke
from tests.support import TESTDATA, needs_xla

BODIES = {
    "plain": "ROOT r = abs(x)",
    "negated": "ROOT r = abs(negate(negate(x)))",
    "plus_zero": "ROOT r = add(x, bf16[4] broadcast(bf16[] constant(0)))",
    "same": "ROOT r = copy(x)",
    "rounded": "ROOT r = bf16[4] convert(f8e4m3fn[4] convert(x))",
    "in_tuple": "ROOT r = tuple(tuple(abs(x)))",
    "wider": "ROOT r = f32[4] convert(x)",
    "opaque": 'ROOT r = bf16[4] custom-call(x), custom_call_target="mine"',
    "elided": "c = bf16[4] constant({...})  d = negate(negate(c))  ROOT r = add(add(x, d), add(x, d))",
}


def text(name):
    return f"HloModule {name}\nENTRY main {{ x = bf16[4] parameter(0)  {BODIES[name]} }}"


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name in BODIES:
        (tmp_path / f"{name}.hlo").write_text(text(name))


@pytest.mark.parametrize(
    ("first", "second", "status", "verdict", "same"),
    [
        ("plain", "negated", 0, "proved", True),
        ("plain", "in_tuple", 0, "proved", True),
        ("same", "plus_zero", 1, "refuted", False),
        ("plain", "opaque", 4, "unknown", None),
        ("elided", "elided", 4, "unknown", None),
    ],
)
def test_verdicts(shell, first, second, status, verdict, same):
    line = f"hlo-diff --prove {first}.hlo {second}.hlo"
    assert shell(line, status=status).stdout.startswith(f"{verdict}: ")
    data = json.loads(shell(f"{line} --json", status=status).stdout)
    assert (data["verdict"], data["same"]) == (verdict, same)
    assert bool(data["inputs"]) == Path("hlo_diff/counterexample.npz").exists() == (verdict == "refuted")


@pytest.mark.parametrize(("given", "file"), [("new/x.npz", "new/x.npz"), ("found", "found/counterexample.npz")])
def test_the_counterexample_can_be_run(shell, given, file):
    data = json.loads(shell(f"hlo-diff --prove same.hlo plus_zero.hlo --json --dump_path={given}", status=1).stdout)
    example, signs = data["counterexample"], []
    assert (data["inputs"], example["first"], example["second"]) == (file, "-0", "0")
    for name in ("same", "plus_zero"):
        shell(f"run-hlo-module --platform=interpreter --reference_platform= --inputs={file} --outputs=o.npz {name}.hlo")
        signs.append(np.load("o.npz")["out0.bfloat16"][tuple(example["index"])])
    assert signs == [0x8000, 0]


def test_a_proof_names_its_licences(shell):
    assert "licences FINITE" in shell("hlo-diff --prove same.hlo plus_zero.hlo --xla_cpu_enable_fast_math").stdout


def test_a_licence_covers_a_rounding_to_a_coarser_type(shell):
    shell("hlo-diff --prove same.hlo rounded.hlo", status=1)
    shell("hlo-diff --prove same.hlo rounded.hlo --xla_cpu_enable_fast_math", status=4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hlo-diff --prove plain.hlo wider.hlo", "result 0 is bf16[4] in the first, and f32[4] in the second"),
        ("hlo-diff --prove --run plain.hlo same.hlo", "--run does not go with --prove"),
        ("hlo-diff --dump_path=x plain.hlo same.hlo", "--dump_path needs --prove"),
        ("hlo-diff --prove --dump_path=plain.hlo plain.hlo same.hlo", "plain.hlo"),
        ("hlo-diff --prove . .", "--prove is not for folders"),
        ("hlo-opt --passes=cse --verify_passes=proof plain.hlo", "takes true, false or prove"),
        ("hlo-opt --verify_passes=prove plain.hlo", "no pass to check"),
        ("hlo-bisect --prove --inputs=x.npz plain.hlo", "--inputs does not go with --prove"),
        ("hlo-bisect --prove --reference_platform=cpu plain.hlo", "no --reference_platform"),
    ],
)
def test_bad_usage(shell, line, message):
    assert message in shell(line, status=2).stderr


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--verify_passes", "negated: no pass changed a result\n"),
        ("--verify_passes=true", "negated: no pass changed a result\n"),
        ("--verify_passes=false", ""),
        ("--verify_passes=prove", "negated: 1 of 1 step(s) proved\n"),
    ],
)
def test_the_forms_of_verify_passes(shell, flag, said):
    result = shell(f"hlo-opt --passes=algsimp {flag} negated.hlo")
    assert (result.stderr, result.stdout) == (said, shell("hlo-opt --passes=algsimp negated.hlo").stdout)


def test_an_elided_constant_stands_for_any_array(shell):
    result = shell("hlo-opt --passes=algsimp,cse --verify_passes=prove elided.hlo")
    assert "2 of 2 step(s) proved" in result.stderr and "{...}" in result.stdout


def test_an_edit_beside_a_table_of_rules_is_checked(monkeypatch):
    registry.all_passes()
    monkeypatch.setattr(registry, "_TABLE", dict(registry._TABLE))

    @registry.computation_pass("mixed")
    def run(computation, *, permit):
        RULES.apply(computation, permit)
        computation.update(computation.root, op=ops.Negate())

    proofs = prove_pipeline(hlo_tools.parse(text("negated")), transforms(["mixed"]), Options(), StepProver(60))
    assert [(x.step.rule, x.verdict.outcome) for x in proofs] == [
        ("cancel_twice", Outcome.PROVED),
        (None, Outcome.REFUTED),
    ]


def test_the_passes_that_may_round_exist():
    assert ROUNDING_PASSES.difference(hlo_tools.pass_names()) == set()


def test_bisection_proves_the_steps_of_a_platform(shell):
    data = json.loads(shell("hlo-bisect --prove negated.hlo --json").stdout)
    assert (data["verdict"], data["proof"]["verdict"]) == ("clean", "proved") and data["proof"]["proved"] > 1


def write_dump(*steps):
    Path("dump").mkdir()
    Path("dump/module_0001.m.before_optimizations.txt").write_text(text("negated"))
    for number, (name, content) in enumerate(steps):
        Path(f"dump/module_0001.m.{number:04}.passes.after_{name}.before_next.txt").write_text(content)


def test_bisection_of_a_dump_folder(shell):
    write_dump(("algsimp", text("plain")), ("damaged", "HloModule m ENTRY {"), ("careless", text("same")))
    data = json.loads(shell("hlo-bisect --prove dump --json", status=1).stdout)
    assert data["pass"] == "careless" and "algsimp" in data["last_right_step"]
    assert [data["proof"][outcome] for outcome in ("proved", "refuted", "unknown")] == [1, 1, 1]
    invoke(shlex.split(data["command"]), status=1)


def test_a_dump_with_no_steps_proves_nothing(shell):
    write_dump()
    assert "--xla_dump_hlo_pass_re" in shell("hlo-bisect --prove dump", status=4).stdout


@needs_xla
def test_a_fault_of_xla_is_found_with_no_inputs(shell):
    module = TESTDATA / "faults" / "mask_times_nonfinite.hlo"
    data = json.loads(shell(f"hlo-bisect --prove --platform=xla {module} --reduce_seconds=0 --json", status=1).stdout)
    assert data["pass"] == "algsimp" and data["command"].startswith("run-hlo-module --platform=xla")
