"""Whom hlo-bisect blames: the partitioner, a pass that crashes or hangs, and our own translation for XLA."""

import dataclasses
import os
import shlex
import time
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.bisection import oracle
from hlo_tools.debug.bisection.failures import symptom
from hlo_tools.debug.bisection.findings import Blame, Finding
from hlo_tools.debug.bisection.xla_steps import place_failure
from hlo_tools.formats.dump_folder import list_dump
from hlo_tools.formats.dump_nesting import responsible_passes, unfinished_passes
from hlo_tools.formats.proto.files import snapshot_bytes
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.passes import registry as passes
from hlo_tools.platforms import registry as platforms
from hlo_tools.platforms.interpreter import Interpreted
from hlo_tools.platforms.xla.passes import PassStep
from tests.cli.test_hlo_bisect import LOOP, bisect, is_jaxlib_newer, run, scaled, write_dump
from tests.support import ROOT, needs_xla

pytestmark = pytest.mark.usefixtures("shell")

CHAIN = """HloModule chain
ENTRY main {
  x = f32[4] parameter(0)
  e = f32[4] exponential(x)
  s = f32[4] sine(e)
  ROOT a = f32[4] abs(s)
}"""


@pytest.fixture
def plant(monkeypatch):
    """Registers a pass `planted`, which calls a function on each instruction, and a platform `faulty` that has it."""

    def register(visit):
        def planted(computation):
            for instr in list(computation):
                visit(instr)

        monkeypatch.setitem(passes._TABLE, "planted", passes.Pass("planted", planted, True, True, False))
        platform = platforms.Platform("faulty", Interpreted, ("cse", "planted", "dce"))
        monkeypatch.setitem(platforms._PLATFORMS, "faulty", lambda: platform)
        Path("chain.hlo").write_text(CHAIN)

    return register


@pytest.mark.parametrize("flags", ["--platform=faulty", "--platform=interpreter --passes=cse,planted"])
@pytest.mark.parametrize("fail", [lambda: os._exit(7), lambda: {}["key"]], ids=["exit", "raise"])
def test_a_pass_that_crashes_is_named(plant, flags, fail):
    plant(lambda instr: isinstance(instr.op, ops.Sine) and fail())
    found = bisect(f"chain.hlo {flags}", 3)
    assert (found["pass"], found["instruction"], found["reduced_instructions"]) == ("planted", "s", 2)
    run(found["command"], 3)


def test_a_pass_that_hangs_is_named(plant):
    plant(lambda instr: isinstance(instr.op, ops.Sine) and time.sleep(60))
    found = bisect("chain.hlo --platform=faulty --timeout=0.5 --reduce_seconds=0", 3)
    assert (found["pass"], found["instruction"], "timed out" in found["crash"]) == ("planted", "s", True)


def test_a_reproducer_fails_the_same_way(plant):
    def fail(instr):
        if isinstance(instr.op, ops.Sine | ops.Abs) and isinstance(instr.operands[0].op, ops.Parameter):
            raise IndexError("another fault")
        if isinstance(instr.op, ops.Abs):
            raise KeyError("the fault")

    plant(fail)
    found = bisect("chain.hlo --platform=faulty", 3)
    assert "KeyError" in found["crash"] and "KeyError" in run(found["command"], 3).stderr


def test_a_symptom_outlasts_names_shapes_and_times():
    crash = "compiling m: xla crashed: signal 6 (Aborted)\n  F1231 05:{} a.cc:{}] Check failed: {}".format
    assert symptom(crash("25", 5, "f32[4] %x")) == symptom(crash("26", 5, "f32[1] %y.2")) != symptom(crash("25", 6, ""))
    rejected = "Expected instruction to have {} equal to s32[{}]{{0}}: %{} = ...".format
    assert symptom(rejected("shape", 6, "a")) == symptom(rejected("shape", 2, "b")) != symptom(rejected("rank", 6, "a"))


def test_a_pass_that_makes_a_loop_endless_is_named(plant, monkeypatch):
    plant(lambda x: x.name == "next" and x.parent.update(x, op=ops.Multiply()))
    monkeypatch.setattr(oracle, "_LEAST_PATIENCE", 0.05)
    monkeypatch.setattr(oracle, "_PATIENCE", 20)
    Path("loop.hlo").write_text(LOOP)
    found = bisect("loop.hlo --platform=faulty --timeout=0.5 --reduce_seconds=0", 3)
    assert found["pass"] == "planted"


NESTED = [
    "before_optimizations",
    "0000.outer.after_pipeline-start.before_first",
    "0001.cleanup.after_pipeline-start.before_dce",
    "0002.cleanup.after_dce.before_pipeline-end",
    "0003.outer.after_first.before_inner",
    "0004.inner.after_pipeline-start.before_algsimp",
    "0005.inner.after_algsimp.before_pipeline-end",
    "0006.outer.after_inner.before_pipeline-end",
    "0007.later.after_pipeline-start.before_pipeline-end",
]


def test_a_change_at_the_start_of_a_pipeline_is_that_of_the_pass_around_it():
    Path("dump").mkdir()
    for number, label in enumerate(NESTED):
        Path(f"dump/module_0000.m.{label}.txt").write_text(scaled("multiply" if number < 2 else "add"))
    assert bisect("dump")["pass"] == "first"
    steps = list_dump("dump")[0].steps
    assert responsible_passes(steps) == [None, None, "first", "dce", "first", None, "algsimp", "inner", None]
    running = [[x.before for x in unfinished_passes(steps[:count])] for count in (3, 4, 6, 9)]
    assert running == [["first", "dce"], ["first"], ["inner", "algsimp"], []]


def test_a_dump_that_ends_early_is_told():
    write_dump(*[scaled()] * 3)
    assert "ends early, at 0001.p.after_first" in bisect("dump", 0)["warnings"][0]
    write_dump(*[scaled()] * 5)
    assert not bisect("dump", 0)["warnings"]


def test_a_dump_of_snapshots_alone_names_the_missing_flag():
    Path("dump").mkdir()
    data = snapshot_bytes(hlo_tools.parse(CHAIN), [np.ones(4, np.float32)])
    Path("dump/module_0000.chain.snapshot.0.pb").write_bytes(data)
    assert "--xla_dump_hlo_pass_re" in run("hlo-bisect dump", 2).stderr


@pytest.mark.parametrize(
    ("is_broken", "crash", "running", "guilty"),
    [
        (False, "Aborted", ("p", "third"), "third"),
        (True, "Aborted", ("p", "third"), "first"),
        (True, "Failed after p", ("top", "next"), "first"),
        (False, "Failed after p", ("top", "next"), "second"),
        (True, "Aborted", None, None),
    ],
)
def test_a_failure_goes_to_the_pass_that_broke_the_module(is_broken, crash, running, guilty):
    later = CHAIN.replace("f32[4] sine", "f32[5] sine") if is_broken else CHAIN
    steps = [PassStep("import", "", CHAIN), PassStep("first", "p", later), PassStep("second", "p", later)]
    place_failure(finding := Finding("m", Blame.UNPLACED, crash=crash), steps, running)
    assert (finding.blame, finding.pass_name) == (Blame.PASS if guilty else Blame.BACKEND, guilty)


@needs_xla
@pytest.mark.parametrize(
    ("name", "guilty", "status"),
    [
        ("sharded_update_start_clamped", "spmd-partitioning", 1),
        ("sharded_rotations_from_crops", "spmd-partitioning", 3),
        ("unit_window_that_crops", "algsimp", 3),
    ],
)
def test_faults_of_xla(name, guilty, status):
    """jaxlib 0.10.2 has them all. A later one may have fixed any."""
    stem = shlex.quote(str(ROOT / "testdata/faults" / name))
    flags = f"--platform=xla {stem}.hlo --inputs={stem}.npz"
    if is_jaxlib_newer() and run(f"run-hlo-module {flags}", None).exit_code == 0:
        pytest.skip("this jaxlib has fixed the fault")
    found = bisect(f"{flags} --reduce_seconds=0", status)
    assert (found["verdict"], found["pass"]) == ("pass", guilty)
    run(found["command"], status)


@needs_xla
def test_what_xla_lacks_is_no_fault():
    Path("feed.hlo").write_text(CHAIN.replace("ROOT", "t = token[] after-all()  o = token[] outfeed(s, t)  ROOT"))
    assert "no access to XLA's feeds" in run("hlo-bisect --platform=xla feed.hlo", 2).stderr


@needs_xla
def test_our_translation_takes_the_blame(plant, monkeypatch):
    plant(lambda x: isinstance(x.op, ops.Sine) and x.parent.update(x, op=ops.Negate()))
    faulty = dataclasses.replace(platforms.find("xla"), pipeline=("planted",))
    monkeypatch.setitem(platforms._PLATFORMS, "xla", lambda: faulty)
    found = bisect("chain.hlo --platform=xla --reduce_seconds=0", 3)
    assert (found["verdict"], found["pass"], found["instruction"]) == ("translation", None, "s")
    run("hlo-opt chain.hlo --output_format=stablehlo -o chain.mlir", 0)
    found = bisect("chain.mlir --platform=xla", 0)
    assert found["verdict"] == "clean" and "fails only on our translation" in found["warnings"][-1]


@needs_xla
def test_a_fault_that_our_translation_hides_is_found_in_stablehlo(monkeypatch):
    stem = shlex.quote(str(ROOT / "testdata/faults/mask_times_nonfinite"))
    run(f"hlo-opt {stem}.hlo --output_format=stablehlo -o mask.mlir", 0)

    def hide(computation):
        for instr in [x for x in computation if isinstance(x.op, ops.Multiply)]:
            computation.update(instr, operands=[Builder(computation).emit(ops.OptBarrier(), x) for x in instr.operands])

    monkeypatch.setitem(passes._TABLE, "hide", passes.Pass("hide", hide, True, True, False))
    hiding = dataclasses.replace(platforms.find("xla"), pipeline=("hide",))
    monkeypatch.setitem(platforms._PLATFORMS, "xla", lambda: hiding)
    found = bisect(f"mask.mlir --platform=xla --inputs={stem}.npz")
    assert (found["pass"], Path(found["reproducer"]).read_text()) == ("algsimp", Path("mask.mlir").read_text())
    assert "not reduced" in found["warnings"][-1]


@needs_xla
def test_a_crash_that_our_translation_hides_is_found_in_stablehlo(plant, monkeypatch):
    stem = shlex.quote(str(ROOT / "testdata/faults/unit_window_that_crops"))
    if is_jaxlib_newer() and run(f"run-hlo-module --platform=xla {stem}.hlo", None).exit_code == 0:
        pytest.skip("this jaxlib has fixed the fault")
    run(f"hlo-opt {stem}.hlo --output_format=stablehlo -o crop.mlir", 0)

    def hide(instr):
        if isinstance(instr.op, ops.ReduceWindow):
            b = Builder(instr.parent)
            instr.parent.replace(instr, b.slice(b.slice(instr.operands[0], 0, 2, 6), 1, 0, 4))

    plant(hide)
    hiding = dataclasses.replace(platforms.find("xla"), pipeline=("planted",))
    monkeypatch.setitem(platforms._PLATFORMS, "xla", lambda: hiding)
    found = bisect("crop.mlir --platform=xla", 3)
    assert (found["pass"], Path(found["reproducer"]).read_text()) == ("algsimp", Path("crop.mlir").read_text())


REGION = """module @m attributes {{mhlo.num_partitions = 4 : i32}} {{
  sdy.mesh @mesh = <["p"=2, "q"=2]>
  func.func @main(%a: tensor<4x4xi32>) -> tensor<4x4xi32> {{
    %0 = sdy.manual_computation(%a) in_shardings=[<@mesh, [{{}}, {{}}]{0}>] out_shardings=[<@mesh, [{{}}, {{}}]{1}>]
        manual_axes={{{2}}} (%x: tensor<4x4xi32>) {{
      %c = stablehlo.constant dense<1> : tensor<4x4xi32>
      %y = stablehlo.add %x, %c : tensor<4x4xi32>
      sdy.return %y : tensor<4x4xi32>
    }} : (tensor<4x4xi32>) -> tensor<4x4xi32>
    %1 = sdy.sharding_constraint %0 <@mesh, [{{"q"}}, {{}}]> : tensor<4x4xi32>
    return %1 : tensor<4x4xi32>
  }}
}}"""


@needs_xla
def test_xla_gets_unreduced_values_summed():
    stem = shlex.quote(str(ROOT / "testdata/faults/unreduced_to_partly_sharded"))
    run(f"run-hlo-module --platform=xla {stem}.mlir --inputs={stem}.npz", 0)
    np.savez("x.npz", x := np.arange(16, dtype=np.int32).reshape(4, 4))
    terms = ', unreduced={"q"}'
    for entering, axes, expected in [("", '"p", "q"', 2 * x + 2), (terms, '"p", "q"', x + 2), (terms, '"q"', x + 2)]:
        Path("region.mlir").write_text(REGION.format(entering, terms, axes))
        run("run-hlo-module --platform=xla region.mlir --inputs=x.npz --outputs=y.npz", 0)
        assert [y.tolist() for y in np.load("y.npz").values()] == [expected.tolist()]
