"""hlo-bisect on planted faults, on dump folders, and on faults of real XLA."""

import dataclasses
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.formats import proto
from hlo_tools.formats.dump_folder import list_dump
from hlo_tools.formats.jax_version import OLDEST_JAX
from hlo_tools.ir import ops
from hlo_tools.passes import registry as passes
from hlo_tools.passes.rewriting import Rules
from hlo_tools.platforms import registry as platforms
from hlo_tools.platforms.interpreter import Interpreted
from tests.commands import invoke
from tests.support import ROOT, needs_xla

LOOP = """HloModule loop
more {
  s = (s32[], f32[4]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  three = s32[] constant(3)
  ROOT go = pred[] compare(i, three), direction=LT
}
step {
  t = (s32[], f32[4]) parameter(0)
  j = s32[] get-tuple-element(t), index=0
  v = f32[4] get-tuple-element(t), index=1
  one = s32[] constant(1)
  next = s32[] add(j, one)
  ones = f32[4] constant({1, 1, 1, 1})
  lower = f32[4] subtract(v, ones)
  size = f32[4] abs(lower), metadata={source_file="model.py" source_line=7}
  twice = f32[4] subtract(size, ones)
  ROOT new = (s32[], f32[4]) tuple(next, twice)
}
ENTRY main {
  x = f32[4] parameter(0)
  e = f32[4] exponential(x)
  harmless = f32[4] abs(e)
  twos = f32[4] constant({2, 2, 2, 2})
  start = f32[4] add(harmless, twos)
  zero = s32[] constant(0)
  init = (s32[], f32[4]) tuple(zero, start)
  loop = (s32[], f32[4]) while(init), condition=more, body=step
  last = f32[4] get-tuple-element(loop), index=1
  ROOT out = f32[4] sine(last)
}"""


@pytest.fixture(autouse=True)
def scratch(shell):
    Path("loop.hlo").write_text(LOOP)


def run(line, status):
    return invoke(shlex.split(line), status=status)


def bisect(line, status=1):
    return json.loads(run(f"hlo-bisect --json --dump_path=bug {line}", status).stdout)


@pytest.fixture
def plant(monkeypatch):
    """Registers a pass `planted` with one rule for abs, and a platform `faulty` whose pipeline has it."""

    def register(rule):
        rules = Rules()
        rules.rule(ops.Abs)(rule)

        def planted(computation, *, permit):
            rules.apply(computation, permit)

        monkeypatch.setitem(passes._TABLE, "planted", passes.Pass("planted", planted, True, True, False))
        platform = platforms.Platform("faulty", Interpreted, ("cse", "planted", "algsimp", "dce"))
        monkeypatch.setitem(platforms._PLATFORMS, "faulty", lambda: platform)

    return register


def drop_abs(instr, b):
    return instr.operands[0]


def test_a_wrong_rule_is_named_with_its_line_and_iteration(plant):
    plant(drop_abs)
    found = bisect("loop.hlo --platform=faulty")
    assert (found["pass"], found["rule"], found["rewritten"]) == ("planted", "drop_abs", "size")
    assert (found["instruction"], found["source"], found["iterations"]) == ("size", "model.py:7", [1])
    assert (found["instructions"], found["reduced_instructions"]) == (24, 2)
    run(found["command"], 1)
    run(f"run-hlo-module loop.hlo --platform=faulty --bisect_limit={found['bisect_limit']}", 1)
    run(f"run-hlo-module loop.hlo --platform=faulty --bisect_limit={found['bisect_limit'] - 1}", 0)


def test_chosen_passes_take_the_place_of_the_pipeline(plant):
    plant(drop_abs)
    assert bisect("loop.hlo --platform=faulty --passes=algsimp", 0)["verdict"] == "clean"
    found = bisect("loop.hlo --passes=cse,planted --output_format=pb")
    assert (found["pass"], Path(found["reproducer"]).name) == ("planted", "loop_trimmed.pb")
    assert "drop_abs" in run(f"{found['command']} --dump_path=again", 1).stdout
    limits = (found["bisect_limit"] - 1, found["bisect_limit"])
    texts = [run(f"hlo-opt loop.hlo --passes=cse,planted --bisect_limit={n}", 0).stdout for n in limits]
    assert ["%size" in text for text in texts] == [True, False]


def test_a_wrong_reference_is_bisected_instead(plant):
    plant(drop_abs)
    found = bisect("loop.hlo --platform=interpreter --reference_platform=faulty --reduce_seconds=0")
    assert found["pass"] == "planted"
    run(found["command"], 1)


def test_a_rule_that_breaks_the_module_is_named(plant):
    def abs_of_tuple(instr, b):
        return b.emit(ops.Negate(), b.tuple_of(instr.operands), shape=instr.shape)

    plant(abs_of_tuple)
    found = bisect("loop.hlo --platform=faulty", 3)
    assert (found["pass"], found["rule"]) == ("planted", "abs_of_tuple")


def test_the_limit_spares_the_passes_that_a_backend_needs():
    run("run-hlo-module loop.hlo --platform=cpu --bisect_limit=0", 0)
    assert bisect("loop.hlo", 0)["reproducer"] is None


def register_backend(monkeypatch, compile):
    platform = dataclasses.replace(platforms.find("interpreter"), name="odd", compile=compile, pipeline=("algsimp",))
    monkeypatch.setitem(platforms._PLATFORMS, "odd", lambda: platform)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_backend_is_blamed_when_every_pass_is_right(monkeypatch):
    def compile(module, options):
        return Interpreted(hlo_tools.parse(module.to_text().replace(" exponential(", " negate(")), options)

    register_backend(monkeypatch, compile)
    for flag in ("", "--reduce_seconds=0"):
        found = bisect(f"loop.hlo --platform=odd {flag}")
        assert (found["verdict"], found["pass"], found["instruction"], found["source"]) == ("backend", None, "e", None)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_is_reduced(monkeypatch):
    def compile(module, options):
        return os._exit(9) if " sine(" in module.to_text() else Interpreted(module, options)

    register_backend(monkeypatch, compile)
    found = bisect("loop.hlo --platform=odd", 3)
    assert (found["instruction"], found["reduced_instructions"]) == ("out", 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_hang_is_reduced(monkeypatch):
    def compile(module, options):
        return time.sleep(60) if " sine(" in module.to_text() else Interpreted(module, options)

    register_backend(monkeypatch, compile)
    found = bisect("loop.hlo --platform=odd --timeout=0.5", 3)
    assert (found["verdict"], found["instruction"], found["reduced_instructions"]) == ("backend", "out", 2)
    run(found["command"], 3)


def test_a_module_that_never_ends_times_out():
    Path("endless.hlo").write_text(LOOP.replace("add(j, one)", "multiply(j, one)"))
    assert "did not finish in 0.2 s" in run("hlo-bisect endless.hlo --timeout=0.2", 3).stderr


def test_any_computation_can_be_the_reproducer(plant):
    plant(drop_abs)
    Path("sum.hlo").write_text("""HloModule sum
    add_size {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      one = f32[] constant(1)
      lower = f32[] subtract(b, one)
      size = f32[] abs(lower)
      ROOT sum = f32[] add(a, size)
    }
    ENTRY main {
      x = f32[64] parameter(0)
      zero = f32[] constant(0)
      ROOT total = f32[] reduce(x, zero), dimensions={0}, to_apply=add_size
    }""")
    for flag, keeps_reduce in (("", True), ("--all_computations", False)):
        found = bisect(f"sum.hlo --platform=faulty {flag}")
        assert (" reduce(" in Path(found["reproducer"]).read_text()) == keeps_reduce
        run(found["command"], 1)


def test_the_command_and_the_script_survive_the_shell(plant):
    plant(drop_abs)
    folder = Path("""it's a "bug", $x `y` *""").absolute()
    found = bisect(f"loop.hlo --platform=faulty --dump_path={shlex.quote(str(folder))}")
    Path("run-hlo-module").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    Path("run-hlo-module").chmod(0o755)
    for line in (["/bin/sh", "-c", found["command"]], [folder / "loop_trimmed.sh"]):
        words = subprocess.check_output(line, env={"PATH": os.getcwd()}, text=True).splitlines()
        run(shlex.join(["run-hlo-module", *words]), 1)


def test_a_script_says_what_fails():
    Path("has_sine").write_text('#!/bin/sh\n! grep -q " sine(" "$1"\n')
    Path("has_sine").chmod(0o755)
    assert bisect("--input=loop.hlo --script=./has_sine")["reduced_instructions"] == 2


@pytest.mark.parametrize("line", ["", "missing.hlo", ". --passes=cse", ".", "loop.hlo --passes=algsimpl"])
def test_bad_input(line):
    assert "error" in run(f"hlo-bisect {line}", 2).stderr


SCALED = """HloModule scaled
ENTRY main {{
  x = f32[12] parameter(0)
  {name} = f32[12] constant({values})
  y = f32[12] {op}(x, {name})
  ROOT z = f32[12] negate(y)
}}"""
VALUES = "{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}"
LABELS = (
    "before_optimizations",
    "0000.p.after_pipeline-start.before_first",
    "0001.p.after_first.before_second",
    "0002.p.after_second.before_pipeline-end",
    "sm_8.0_gpu_after_optimizations",
)


def scaled(op="multiply", name="c", values=VALUES):
    return SCALED.format(op=op, name=name, values=values)


def write_dump(*texts, suffix="txt"):
    Path("dump").mkdir(exist_ok=True)
    for label, text in zip(LABELS, texts, strict=False):
        content = text.encode() if suffix == "txt" else proto.module_bytes(hlo_tools.parse(text), wrapped=True)
        Path(f"dump/module_0003.a.b.{label}.{suffix}").write_bytes(content)


def test_a_folder_is_listed_in_the_order_of_compilation():
    write_dump(*[scaled()] * 5)
    Path("dump/module_0003.a.b.sm_8.0_gpu_after_optimizations-buffer-assignment.txt").touch()
    (dumped,) = list_dump("dump")
    assert (dumped.id, dumped.name, tuple(step.label for step in dumped.steps)) == (3, "a.b", LABELS)
    assert [step.after for step in dumped.steps] == [None, None, "first", "second", None]


def test_a_folder_is_clean_until_a_step_is_edited():
    write_dump(*[scaled()] * 5)
    assert bisect("dump", 0)["steps_compared"] == 4
    write_dump(*[scaled()] * 3, *[scaled("add")] * 2)
    found = bisect("dump")
    assert (found["pass"], found["instruction"], found["last_right_step"]) == ("second", "y", LABELS[2])
    run(found["command"], 1)


def test_a_folders_reproducer_keeps_only_the_wrong_result():
    both = "s = f32[12] sine(x)\n ROOT z = (f32[12], f32[12]) tuple(s, y)"
    write_dump(*(scaled(op).replace("ROOT z = f32[12] negate(y)", both) for op in ("multiply", "add")))
    found = bisect("dump")
    assert " sine(" not in Path(found["reproducer"]).read_text()
    assert "Mismatch count 12" in run(found["command"], 1).stderr


def test_a_folders_fault_is_reduced_on_a_platform_that_has_it(plant):
    plant(drop_abs)
    write_dump(LOOP)
    Path("dump/module_0003.a.b.0000.p.after_planted.before_dce.txt").write_text(LOOP.replace(" abs(", " copy("))
    found = bisect("dump --platform=faulty")
    assert (found["pass"], found["reduced_instructions"]) == ("planted", 2)
    run(found["command"], 1)
    found = bisect("dump --platform=interpreter")
    assert (found["reduced_instructions"], "does not have this fault" in found["warnings"][0]) == (None, True)


def test_comparing_nothing_is_not_success():
    write_dump(scaled())
    assert "nothing could be compared" in run("hlo-bisect dump", 2).stderr
    Path("empty.hlo").write_text("HloModule m\nENTRY e { ROOT x = f32[0] parameter(0) }")
    assert bisect("empty.hlo", 2)["verdict"] == "inconclusive"


def test_steps_that_cannot_run_are_skipped_and_named():
    vendor = scaled().replace("negate(y)", 'custom-call(y), custom_call_target="vendor"')
    write_dump(scaled(), "damaged", vendor, scaled("add"))
    found = bisect("dump")
    assert [x["step"] for x in found["skipped"]] == found["suspects"] == list(LABELS[1:3])
    assert "vendor" in found["skipped"][1]["reason"]


def test_a_long_run_of_skipped_steps_is_abridged():
    write_dump(*[scaled().replace("negate(y)", 'custom-call(y), custom_call_target="vendor"')] * 5)
    text = run("hlo-bisect dump", 2).stdout
    assert [label in text for label in LABELS] == [True, False, False, False, True] and "3 more steps" in text


def test_elided_constants_come_from_protos():
    write_dump(*[scaled(values="{...}")] * 2, scaled("add", values="{...}"))
    assert bisect("dump", 2)["verdict"] == "inconclusive"
    write_dump(scaled(), suffix="hlo.pb")
    assert bisect("dump")["pass"] == "first"


@pytest.mark.parametrize(
    ("name", "op", "verdict"), [("c", "add", "pass"), ("new", "multiply", "clean"), ("new", "add", "inconclusive")]
)
def test_constants_from_stablehlo_and_guesses_that_never_convict(name, op, verdict):
    write_dump(*[scaled(values="{...}")] * 2, scaled(op, name, "{...}"))
    Path("dump/module_0003.a.b").mkdir()
    Path("dump/module_0003.a.b/module.mlir").write_text(
        f"""func.func @main(%x: tensor<12xf32>) -> tensor<12xf32> {{
          %c = stablehlo.constant dense<{[float(i) for i in range(1, 13)]}> : tensor<12xf32>
          %y = stablehlo.multiply %x, %c : tensor<12xf32>
          %z = stablehlo.negate %y : tensor<12xf32>
          return %z : tensor<12xf32>
        }}"""
    )
    assert bisect("dump", int(verdict == "pass"))["verdict"] == verdict


@pytest.mark.parametrize(("error", "verdict"), [(0, "clean"), (1, "backend")])
def test_a_snapshot_tells_what_the_hardware_computed(error, verdict):
    write_dump(*[scaled()] * 5)
    x, results = np.ones(12, np.float32), [error - np.arange(1, 13, dtype=np.float32)]
    snapshot = proto.snapshot_bytes(hlo_tools.parse(scaled()), [x], results, platform="gpu")
    Path("dump/module_0003.a.b.snapshot.-5.pb").write_bytes(snapshot)
    assert bisect("dump", error)["verdict"] == verdict


def test_excess_precision_in_a_folder_is_not_a_fault():
    text = """HloModule m
    ENTRY main {{
      x = bf16[64] parameter(0)
      wide = {0}[64] convert(x)
      one = {0}[] constant(8)
      ones = {0}[64] broadcast(one), dimensions={{}}
      sum = {0}[64] add(wide, ones)
      back = {0}[64] subtract(sum, ones)
      ROOT out = bf16[64] convert(back)
    }}"""
    write_dump(text.format("bf16"), text.format("f32"))
    assert "rounding explains" in bisect("dump", 0)["warnings"][0]


def is_jaxlib_newer():
    return importlib.metadata.version("jaxlib") != OLDEST_JAX


@needs_xla
@pytest.mark.parametrize(
    ("name", "guilty", "instruction", "fixed"),
    [
        ("mask_times_nonfinite", "algsimp", "out", False),
        ("update_shifted_then_reshape", None, "out", True),
        ("crop_then_padded_window", "algsimp", "sums", True),
        ("atan2_of_derived_zeros", None, "angle", True),
    ],
)
def test_faults_of_xla(name, guilty, instruction, fixed):
    """jaxlib 0.10.2 has them all. One that a later one has fixed must come out clean, and only then."""
    stem = shlex.quote(str(ROOT / "testdata/faults" / name))
    if (
        fixed
        and is_jaxlib_newer()
        and run(f"run-hlo-module --platform=xla {stem}.hlo --inputs={stem}.npz", None).exit_code == 0
    ):
        assert bisect(f"{stem}.hlo --platform=xla --inputs={stem}.npz", 0)["verdict"] == "clean"
        return
    found = bisect(f"{stem}.hlo --platform=xla --inputs={stem}.npz")
    assert (found["pass"], found["instruction"], found["source"]) == (guilty, instruction, None)
    run(found["command"], 1)


@needs_xla
def test_the_worked_example_in_the_docs(tmp_path):
    """Each `$` line is run, and must print the lines under it. A line of dots stands for any lines."""
    page = (ROOT / "docs/debugging.md").read_text()
    assert (ROOT / "testdata/faults/doubling.py").read_text() in page
    shutil.copy(ROOT / "testdata/faults/doubling.py", ".")
    if is_jaxlib_newer() and subprocess.check_output([sys.executable, "doubling.py"], text=True) == "[3 5 7]\n":
        pytest.skip("this jaxlib has fixed the fault of 0.10.2 that the page follows")
    sessions = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", page, re.MULTILINE)
    assert len(sessions) >= 4
    for line, shown in sessions:
        words = [str(next(Path().glob(word))) if "/*" in word else word for word in shlex.split(line)]
        if words[0].startswith("XLA_FLAGS="):
            environment = os.environ | {"XLA_FLAGS": words[0].partition("=")[2]}
            printed = subprocess.check_output([sys.executable, *words[2:]], env=environment, text=True)
        else:
            printed = invoke(words, status=None).output
        pattern = re.escape(shown).replace(re.escape("...\n"), r"(?:.*\n)*")
        assert re.fullmatch(pattern, printed.replace(f"{tmp_path.resolve()}/", "")), printed
