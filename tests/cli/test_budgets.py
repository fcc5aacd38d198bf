"""The budgets of hlo-dump, and its tables by layer."""

import json
import re
from pathlib import Path

import pytest

from hlo_tools.cli.quantities import BYTES, FLOPS

ADD = "add { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b) }"
STATE = "(s32[], f32[256])"
LOOP = f"""HloModule looping, replica_count=2
{ADD}
test {{
  s = {STATE} parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] constant(5)
  ROOT more = pred[] compare(i, n), direction=LT
}}
step {{
  t = {STATE} parameter(0)
  j = s32[] get-tuple-element(t), index=0
  v = f32[256] get-tuple-element(t), index=1
  one = s32[] constant(1)
  k = s32[] add(j, one)
  summed = f32[256] all-reduce(v), replica_groups={{}}, to_apply=add
  ROOT next = {STATE} tuple(k, summed)
}}
ENTRY main {{
  x = f32[256] parameter(0)
  zero = s32[] constant(0)
  start = {STATE} tuple(zero, x)
  ROOT loop = {STATE} while(start), condition=test, body=step
}}"""
OPEN_ENDED = LOOP.replace("constant(0)", "parameter(1)")
SMALL = "HloModule small\nENTRY e { x = f32[4] parameter(0)\n ROOT y = f32[4] negate(x) }"
SHARDED = f"""HloModule sharded, num_partitions=2
{ADD}
ENTRY e {{
  x = f32[8,64] parameter(0), sharding={{devices=[2,1]<=[2]}}
  marked = f32[8,64] custom-call(x), custom_call_target="Sharding", sharding={{devices=[2,1]<=[2]}}
  zero = f32[] constant(0)
  ROOT y = f32[64] reduce(marked, zero), dimensions={{0}}, to_apply=add, sharding={{replicated}}
}}"""


def verdicts(shell, flags, text=None, status=0):
    data = json.loads(shell(f"hlo-dump --json {flags}", text, status).stdout)
    assert data["within_budget"] == (status == 0)
    return [(row["verdict"], row["value"]) for row in data["budgets"]]


def test_quantities(shell):
    sizes = {"16GiB": 2**34, "16 gb": 16 * 10**9, "1.5Ki": 1536, "1e12": 10**12, "0": 0, "1_000B": 1000, "1E": 10**18}
    assert {text: BYTES.convert(text, None, None) for text in sizes} == sizes
    assert [FLOPS.convert(x, None, None) for x in ("2.5TFLOP", "9007199254740993")] == [25 * 10**11, 2**53 + 1]
    for wrong in ("-1", "nan", "inf", "1e999", "GiB", "3x", "1,5"):
        assert "such as 16GiB" in shell(f"hlo-dump --max_peak_bytes={wrong}", SMALL, status=2).stderr


@pytest.mark.parametrize(
    ("flag", "view", "key"),
    [("peak_bytes", "memory", "peak_bytes"), ("flops", "cost", "flops"), ("collective_bytes", "collectives", "bytes")],
)
def test_a_budget_holds_up_to_the_figure_of_its_view(shell, flag, view, key):
    figure = json.loads(shell(f"hlo-dump --json --view={view}", LOOP).stdout)[key]
    assert verdicts(shell, f"--max_{flag}={figure}", LOOP) == [("within", figure)]
    assert verdicts(shell, f"--max_{flag}=0 --view={view}", LOOP, status=1) == [("over", figure)]
    assert f"{figure:,}" in shell(f"hlo-dump --max_{flag}={figure - 1}", LOOP, status=1).stdout
    assert f"is over --max_{flag}" in shell(f"hlo-dump --view=graph --max_{flag}=1", LOOP, status=1).stderr


def test_a_figure_that_is_not_known_never_passes(shell):
    assert verdicts(shell, "--max_collective_bytes=5KiB", LOOP) == [("within", 5120)]
    assert verdicts(shell, "--max_collective_bytes=1GiB", OPEN_ENDED, status=1) == [("unknown", 1024)]
    assert verdicts(shell, "--max_collective_bytes=1", OPEN_ENDED, status=1) == [("over", 1024)]
    assert "%loop" in shell("hlo-dump --max_flops=1e12", OPEN_ENDED, status=1).stdout
    silent = re.sub(r"all-reduce.*", "negate(v)", OPEN_ENDED)
    assert verdicts(shell, "--max_collective_bytes=0", silent) == [("within", 0)]
    foreign = SMALL.replace("negate(x)", 'custom-call(x), custom_call_target="my_kernel"')
    assert "my_kernel" in shell("hlo-dump --max_flops=1e12", foreign, status=1).stdout
    assert "unbounded" in shell("hlo-dump --max_peak_bytes=1GiB", SMALL.replace("[4]", "[?]"), status=1).stdout


def test_collectives_are_counted_only_once_they_are_all_there(shell):
    assert verdicts(shell, "--max_flops=1k", SHARDED) == [("within", 448)]
    assert verdicts(shell, "--max_collective_bytes=1k", SHARDED, status=1) == [("unknown", 0)]
    assert verdicts(shell, "--max_collective_bytes=1k --platform=cpu", SHARDED) == [("within", 256)]
    compiled = shell("hlo-opt --platform=cpu --stage=hlo-backend", SHARDED).stdout
    assert verdicts(shell, "--max_collective_bytes=1k", compiled, status=1) == [("unknown", 0)]


def test_each_module_of_a_folder_is_held_to_the_budget(shell):
    Path("dump").mkdir()
    Path("dump/module_0001.looping.before_optimizations.txt").write_text(LOOP)
    Path("dump/module_0002.small.before_optimizations.txt").write_text(SMALL.replace("[4]", "[4096]"))
    assert [x for x, _ in verdicts(shell, "dump --max_peak_bytes=16KiB", status=1)] == ["over", "within"]
    shown = shell("hlo-dump dump --view=memory --max_peak_bytes=16KiB", status=1)
    assert shown.stdout.startswith("looping") and "module_0002.small: 32.0 KiB is over" in shown.stderr
    shell("hlo-dump dump --module=looping --max_peak_bytes=16KiB")


def test_layers_are_shown_as_a_tree_with_both_directions(shell):
    names = ["jvp(Net)/block", "jvp(Net)/block/up", "transpose(jvp(Net))/block/up", "jvp(Net)/block/down", "opt"]
    lines = [f'x{n + 1} = f32[4] negate(x{n}), metadata={{op_name="jit(f)/{x}/neg"}}' for n, x in enumerate(names)]
    text = "HloModule m\nENTRY e {\nx0 = f32[4] parameter(0)\n" + "\n".join(lines) + "}"
    rows = re.search(r"^Layer.*\n─+\n((?:.+\n)+)", shell("hlo-dump --view=cost", text).stdout, re.MULTILINE)[1]
    assert [(re.match(r" *\S+", row)[0], re.findall(r" (\d+)\b(?!%| B)", row)) for row in rows.splitlines()] == [
        ("Net/block", ["16", "12", "4"]),
        ("  up", ["8", "4", "4"]),
        ("  down", ["4", "4"]),
        ("opt", ["4"]),
    ]
