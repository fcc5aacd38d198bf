"""The views of hlo-dump, dump folders, and capturing one."""

import itertools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.cli import xla_flags
from tests.support import HAS_XLA, uses_xla_if_there

ADD = "add { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b) }"
LOOP = """HloModule looping
test {
  s = (s32[], f32[8,8]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] constant(5)
  ROOT more = pred[] compare(i, n), direction=LT
}
step {
  t = (s32[], f32[8,8]) parameter(0)
  j = s32[] get-tuple-element(t), index=0
  m = f32[8,8] get-tuple-element(t), index=1
  one = s32[] constant(1)
  k = s32[] add(j, one)
  square = f32[8,8] dot(m, m), lhs_contracting_dims={1}, rhs_contracting_dims={0},
    metadata={source_file="net.py" source_line=7}
  ROOT next = (s32[], f32[8,8]) tuple(k, square)
}
ENTRY main {
  x = f32[8,8] parameter(0)
  zero = s32[] constant(0)
  start = (s32[], f32[8,8]) tuple(zero, x)
  loop = (s32[], f32[8,8]) while(start), condition=test, body=step
  ROOT y = f32[8,8] get-tuple-element(loop), index=1
}"""
TWICE = """HloModule twice
ENTRY main {
  x = s32[4] parameter(0)
  a = s32[4] negate(x)
  b = s32[4] negate(x), metadata={source_file="net.py" source_line=3}
  ROOT y = s32[4] multiply(a, b)
}"""


def data(shell, flags, text=None):
    return json.loads(shell(f"hlo-dump --json {flags}", text).stdout)


def test_cost_multiplies_loops_out_and_names_the_line(shell):
    cost = data(shell, "--view=cost", LOOP)
    assert cost["flops"] == 5 * 1024 + 5 + 6 == sum(row["flops"] for row in cost["instructions"])
    assert (cost["sources"][0]["source"], cost["sources"][0]["flops"]) == ("net.py:7", 5120)
    assert len(data(shell, "--view=cost --top=1", LOOP)["instructions"]) == 1


def test_a_loop_of_unknown_length_makes_the_cost_a_lower_bound(shell):
    text = shell("hlo-dump --view=cost", LOOP.replace("constant(0)", "parameter(1)")).stdout
    assert "at least" in text
    assert "%loop" in text


def test_memory_is_what_the_cpu_platform_allocates(shell, testdata):
    executable = hlo_tools.compile(hlo_tools.load("transformer_block.hlo"))
    compiled = shell("hlo-opt --platform=cpu --stage=hlo-backend transformer_block.hlo").stdout
    direct = data(shell, "--view=memory --platform=cpu transformer_block.hlo")
    for memory in (direct, data(shell, "--view=memory", compiled)):
        assert memory["temp_bytes"] == memory["arena_bytes"] == executable.executor._layout.arena_bytes > 0
        assert max(point["bytes"] for point in memory["curve"]) <= memory["peak_bytes"]


def test_tile_padding_is_shown(shell):
    text = "HloModule m\nENTRY e { ROOT x = f32[1024,3]{1,0:T(8,128)} parameter(0) }"
    assert "500.0 KiB of this is tile padding" in shell("hlo-dump --view=memory", text).stdout


@pytest.mark.parametrize(
    ("line", "sent"),
    [
        ("f32[16] all-reduce(x), replica_groups={{0,1,2,3},{4,5,6,7}}, to_apply=add", 96),
        ("f32[16] all-reduce(x), replica_groups={}, to_apply=add", 112),
        ("f32[32] all-gather(x), replica_groups=[4,2]<=[8], dimensions={0}", 64),
        ("f32[2] reduce-scatter(x), replica_groups={}, dimensions={0}, to_apply=add", 56),
        ("f32[16] all-to-all(x), replica_groups=[2,4]<=[8], dimensions={0}", 48),
        ("f32[16] collective-permute(x), source_target_pairs={{0,1},{1,0}}", 64),
    ],
)
def test_bytes_that_a_device_sends(shell, line, sent):
    text = f"HloModule m, replica_count=8\n{ADD}\nENTRY e {{ x = f32[16] parameter(0)\n ROOT y = {line} }}"
    assert data(shell, "--view=collectives", text)["bytes"] == sent
    assert f"sends {sent} B" in shell("hlo-dump --view=collectives", text).stdout


@pytest.mark.parametrize(
    ("line", "label"),
    [
        ("all-reduce(x), replica_groups={{0,1,2,3}}, to_apply=add", "1 of 4 {0,1,2,3}"),
        ("all-reduce(x), replica_groups={{0,2},{1,3}}, to_apply=add", "2 of 2 {0,2},…"),
        ("all-reduce(x), replica_groups={}, to_apply=add", "all 4"),
        ("collective-permute(x), source_target_pairs={{0,1},{1,0}}", "2 pair(s) {0,1},…"),
    ],
)
def test_the_labels_of_groups_stay_as_scripts_know_them(shell, line, label):
    text = f"HloModule m, replica_count=4\n{ADD}\nENTRY e {{ x = f32[16] parameter(0)\n ROOT y = f32[16] {line} }}"
    assert json.loads(shell("hlo-dump --view=collectives --json", text).stdout)["collectives"][0]["groups"] == label


def test_the_formulas_of_a_fusion_pick_the_elements_that_it_does(shell):
    text = """HloModule m
    f {
      p = s32[4,6] parameter(0)
      t = s32[6,4] transpose(p), dimensions={1,0}
      r = s32[24] reshape(t)
      v = s32[24] reverse(r), dimensions={0}
      low = s32[] constant(-1)
      wide = s32[50] pad(v, low), padding=2_1_1
      ROOT out = s32[5,10] reshape(wide)
    }
    ENTRY e { x = s32[4,6] parameter(0)\n ROOT y = s32[5,10] fusion(x), kind=kLoop, calls=f }"""
    x = np.arange(24, dtype=np.int32).reshape(4, 6)
    (y,) = hlo_tools.compile(hlo_tools.parse(text), "interpreter").run([x])
    (read,) = data(shell, "--view=indexing", text)["outputs"][0]["operands"][0]["maps"]
    for d0, d1 in itertools.product(range(5), range(10)):
        at = {"d0": d0, "d1": d1}
        is_read = all(eval(guard, at) for guard in read["where"])
        assert y[d0, d1] == (x[tuple(eval(index, at) for index in read["indices"])] if is_read else -1)


def test_indexing_of_a_dot_and_of_what_has_no_map(shell):
    operands = data(shell, "--view=indexing --instruction=square", LOOP)["outputs"][0]["operands"]
    assert [[read["indices"] for read in x["maps"]] for x in operands] == [[["d0", "s0"]], [["s0", "d1"]]]
    assert "no index map" in shell("hlo-dump --view=indexing --instruction=loop", LOOP, status=2).stderr


def test_passes_say_what_they_changed(shell):
    _, cse = data(shell, "--view=passes --passes=dce,cse", TWICE)["steps"]
    assert (cse["name"], cse["removed"], cse["changed"], cse["source"]) == ("cse", 1, 1, "net.py:3")
    assert cse["opcodes"] == {"negate": -1}
    assert "-  %b = " in shell("hlo-dump --view=passes --passes=cse --step=cse", TWICE).stdout
    assert "did you mean 'cse'" in shell("hlo-dump --passes=cse --step=csee", TWICE, status=2).stderr


def test_an_inlined_instruction_with_no_line_has_its_callers_and_tables_drop_the_working_folder(shell):
    text = f"""HloModule m
    shared {{ x = f32[4] parameter(0)  ROOT y = f32[4] negate(x), metadata={{op_name="neg"}} }}
    ENTRY e {{
      x = f32[4] parameter(0)
      ROOT y = f32[4] call(x), to_apply=shared, metadata={{op_name="f" source_file="{Path.cwd()}/a.py" source_line=7}}
    }}"""
    assert " a.py:7" in shell("hlo-dump --passes=call-inliner", text).stdout


def test_modules_of_one_name_are_told_apart(shell):
    Path("dump").mkdir()
    for id, (size, factor) in enumerate([(2, 0.1), (3, 0.1), (4, 0.1), (2, 0.5), (2, 0.5)]):
        Path(f"dump/module_{id:04}.jit_step.before_optimizations.txt").write_text(f"""HloModule jit_step
        ENTRY e {{
          x = f32[{size}] parameter(0), metadata={{op_name="x"}}
          c = f32[] constant({factor})
          ROOT y = (f32[{size}], f32[]) tuple(x, c)
        }}""")
    marks = [x["differs_by"] for x in data(shell, "dump")["modules"]]
    assert marks == ["f32[2], constant 0.1", "f32[3]", "f32[4]", *["f32[2], constant 0.5"] * 2]
    reasons = "3 shapes of argument 0 (x); 2 values of a constant, as from a static argument; 1 with the shapes"
    assert f"jit_step x5: {reasons}" in shell("hlo-dump dump").stdout


def test_a_folder_is_listed_and_looked_into(shell):
    for text in (TWICE, LOOP):
        shell("hlo-opt --platform=cpu --xla_dump_to=dump --xla_dump_hlo_pass_re=.*", text)
    Path("dump/notes.txt").write_text("HloModule in name only")
    listing = data(shell, "dump")
    assert [module["name"] for module in listing["modules"]] == ["looping", "twice"]
    assert listing["other_files"]["unknown"] == 1
    assert data(shell, "dump --view=summary")["name"] == "looping"
    assert "fusion" in data(shell, "dump --module=twice")["opcodes"]
    assert data(shell, "dump --module=twice --step=0")["opcodes"]["negate"] == 2
    assert "fusion" in [step["name"] for step in data(shell, "dump --view=passes")["steps"]]
    assert "did you mean 'twice'" in shell("hlo-dump dump --module=twise", status=2).stderr


@pytest.mark.parametrize("view", ["summary", "cost", "memory", "collectives", "indexing", "passes --passes=cse"])
def test_markup_and_escapes_stay_text(shell, view):
    source = r'metadata={source_file="[bold]\033[2J.py" source_line=1}'
    text = f"""HloModule m\n{ADD}\nENTRY e {{
      x = f32[4] parameter(0)
      a = f32[4] all-reduce(x), replica_groups={{{{0,1}}}}, to_apply=add, {source}
      b = f32[4] negate(a), {source}
      c = f32[4] negate(a), {source}
      ROOT y = f32[4] add(b, c), {source}
    }}"""
    assert r"[bold]\x1b[2J.py:1" in shell(f"hlo-dump --view={view}", text).stdout


@uses_xla_if_there
@pytest.mark.parametrize("code", [0, 1])
def test_capture_sets_the_flags_and_lists_the_dump(shell, monkeypatch, code):
    monkeypatch.setenv("XLA_FLAGS", "--xla_own='a \"b'")
    Path("train.py").write_text(
        "import os, pathlib\n"
        "pathlib.Path('flags').write_text(os.environ['XLA_FLAGS'])\n"
        "pathlib.Path('dump/module_0000.jit_f.before_optimizations.txt').touch()\n"
        f"raise SystemExit({code})"
    )
    line = f"hlo-dump --capture=dump --snapshots -- {sys.executable} train.py --not-ours"
    assert "jit_f" in shell(line, status=3 * code).stdout
    flags = xla_flags.from_environment(Path("flags").read_text())
    assert (flags["xla_dump_to"], flags["xla_own"]) == (str(Path("dump").resolve()), 'a "b')
    assert flags["xla_dump_large_constants" if HAS_XLA else "xla_dump_hlo_as_proto"] == "true"
    assert flags["xla_dump_hlo_snapshots"] == "true"
    assert "already holds a dump" in shell(line, status=2).stderr


def test_capture_keeps_large_constants_under_an_xla_without_that_flag(shell):
    values = ", ".join(f"{n}.5" for n in range(20))
    module = hlo_tools.parse(f"ENTRY main {{\n  ROOT c = f32[20] constant({{{values}}})\n}}")
    Path("elided").write_text(module.to_text(large_constants=False))
    Path("proto").write_bytes(module.to_proto_bytes())
    Path("old.sh").write_text(
        "echo >> runs; stem=dump/module_0000.f.before_optimizations; cp elided $stem.txt\n"
        "case $XLA_FLAGS in *large_constants*) exit 1;; *as_proto*) cp proto $stem.hlo.pb;; esac"
    )
    shell("hlo-dump --capture=dump -- sh old.sh")
    (dumped,) = Path("dump").iterdir()
    assert (dumped.read_text(), Path("runs").read_text()) == (module.to_text(), "\n")


def test_capture_explains_an_empty_dump(shell):
    assert "dumped no module" in shell(f"hlo-dump --capture=dump -- {sys.executable} -c pass", status=2).stderr
    assert "cannot run" in shell("hlo-dump --capture=dump -- ./missing", status=2).stderr


def test_a_program_or_a_folder_in_the_wrong_place_gets_a_hint(shell):
    assert "--capture=dump -- python train.py" in shell("hlo-dump train.py", status=2).stderr
    assert "-- python train.py" in shell("hlo-dump --capture=dump -- train.py", status=2).stderr
    assert "name one file in it" in shell("hlo-opt .", status=2).stderr


def test_the_name_of_the_output_implies_a_view(shell):
    shell("hlo-dump -o loop.dot", LOOP)
    assert Path("loop.dot").read_text().startswith("digraph")
    shell("hlo-dump --view=summary -o loop.dot", LOOP)
    assert Path("loop.dot").read_text().startswith("HloModule")


def test_a_dump_without_passes_says_how_to_get_them(shell):
    shell("hlo-opt --platform=cpu --xla_dump_to=dump", TWICE)
    assert "--each_pass" in shell("hlo-dump dump --view=passes --module=twi").stdout


def test_a_view_of_the_whole_module_refuses_an_instruction(shell):
    assert "need --view=graph" in shell("hlo-dump --view=cost --instruction=square", LOOP, status=2).stderr


def test_a_line_end_in_a_path_starts_no_row(shell):
    text = """HloModule m
    ENTRY e {
      x = f32[4] parameter(0)
      ROOT y = f32[4] add(x, x), metadata={source_file="a\\nb.py" source_line=3}
    }"""
    assert "a\\nb.py:3" in shell("hlo-dump --view=cost", text).stdout


def test_every_view_names_the_users_frame_of_a_fusions_heaviest_part(shell):
    text = """HloModule m
    FileNames 1 "net.py" 2 "/venv/site-packages/flax/linear.py"
    FunctionNames 1 "f"
    FileLocations 1 {file_name_id=1 function_name_id=1 line=7} 2 {file_name_id=2 function_name_id=1 line=300}
      3 {file_name_id=1 function_name_id=1 line=8}
    StackFrames 1 {file_location_id=1 parent_frame_id=1} 2 {file_location_id=2 parent_frame_id=2}
      3 {file_location_id=3 parent_frame_id=1}
    body {
      p = f32[4] parameter(0)
      heavy = f32[4] tanh(p), metadata={stack_frame_id=2}
      ROOT light = f32[4] negate(heavy), metadata={stack_frame_id=3}
    }
    ENTRY e { x = f32[4] parameter(0)
      ROOT y = f32[4] fusion(x), kind=kLoop, calls=body, metadata={stack_frame_id=3} }"""
    for view in ("summary", "cost", "memory", "graph", "indexing --json"):
        assert set(re.findall(r"\w+\.py:\d+", shell(f"hlo-dump --view={view}", text).stdout)) == {"net.py:7"}, view
