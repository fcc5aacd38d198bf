"""The commands on modules for several devices: global ones, and those that are per device already."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.execution.devices import as_partitioned_from
from hlo_tools.ir import ops
from hlo_tools.passes import registry
from hlo_tools.platforms.xla.devices import splits_signature
from tests.support import TESTDATA, needs_xla

SHARDED = TESTDATA / "sharded"
PARTITION = "--passes=sharding-propagation,spmd-partitioning"
SUM = """HloModule sum, num_partitions=2
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY main {
  x = f32[2] parameter(0)
  root = f32[2] sqrt(x)
  total = f32[2] all-reduce(root), channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true, to_apply=add
  ROOT rest = f32[2] subtract(total, root)
}"""
LOOP = """HloModule loop, num_partitions=2
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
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
  total = f32[4] all-reduce(v), channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true, to_apply=add,
    metadata={source_file="model.py" source_line=3}
  root = f32[4] sqrt(total)
  ROOT new = (s32[], f32[4]) tuple(next, root)
}
ENTRY main {
  x = f32[4] parameter(0)
  square = f32[4] multiply(x, x)
  zero = s32[] constant(0)
  init = (s32[], f32[4]) tuple(zero, square)
  loop = (s32[], f32[4]) while(init), condition=more, body=step
  ROOT last = f32[4] get-tuple-element(loop), index=1
}"""
PRODUCT = """HloModule product, num_partitions=2
ENTRY main {
  x = f32[4,6] parameter(0), sharding={devices=[1,2]<=[2]}
  w = f32[6,2] parameter(1), sharding={devices=[2,1]<=[2]}
  y = f32[4,2] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT z = f32[4,2] negate(y), sharding={devices=[2,1]<=[2]}
}"""


@pytest.fixture(autouse=True)
def files(shell):
    Path("sum.hlo").write_text(SUM)
    Path("product.hlo").write_text(PRODUCT)
    np.savez("x.npz", x=np.float32([[1, 4], [9, 16]]))


def saved(path):
    return [x.tolist() for x in np.load(path).values()]


def test_arrays_of_a_per_device_module_have_a_device_axis(shell):
    assert "close enough" in shell("run-hlo-module --platform=cpu --inputs=x.npz --outputs=y.npz sum.hlo").stderr
    assert saved("y.npz") == [[[3, 4], [1, 2]]]
    assert "f32[2,2]" in shell("run-hlo-module --platform=interpreter --print_literals sum.hlo").stdout


def test_an_array_without_that_axis_goes_to_every_device(shell):
    np.savez("one.npz", x=np.float32([1, 4]))
    shell("run-hlo-module --platform=interpreter --inputs=one.npz --outputs=y.npz sum.hlo")
    assert saved("y.npz") == [[[1, 2], [1, 2]]]
    np.savez("three.npz", x=np.ones((3, 2), np.float32))
    assert "leading axis of 2" in shell("run-hlo-module --platform=cpu --inputs=three.npz sum.hlo", status=2).stderr


def test_a_mismatch_on_a_later_device_is_found_and_weighed(shell):
    np.savez("wrong.npz", np.float32([[3, 4], [1, 7]]))
    said = shell("run-hlo-module --platform=cpu --inputs=x.npz --expected_outputs=wrong.npz sum.hlo", status=1).stderr
    assert "index {1,1}" in said
    assert "Rounding does not explain" in said


def test_the_flag_settles_what_a_module_is_and_copies_of_a_shard_are_equal(shell):
    Path("plain.hlo").write_text("""HloModule plain, num_partitions=2
    ENTRY main {
      own = f32[2] parameter(0), sharding={devices=[2]<=[2]}
      same = f32[2] parameter(1), sharding={replicated}
      ROOT both = (f32[2], f32[2]) tuple(own, same)
    }""")
    shell("run-hlo-module --platform=interpreter --outputs=y.npz plain.hlo")
    assert np.shape(saved("y.npz")) == (2, 2)
    shell("run-hlo-module --platform=cpu --is_spmd_partitioned_module --outputs=y.npz plain.hlo")
    own, same = saved("y.npz")
    assert own[0] != own[1]
    assert same[0] == same[1]


def test_a_nan_is_traced_to_its_maker_on_another_device(shell):
    np.savez("x.npz", x=np.float32([[1, 4], [9, -1]]))
    said = shell("run-hlo-module --trace_nan --inputs=x.npz sum.hlo", status=1).stderr
    assert said.index("made by %root") < said.index("result 0 on device 1") < said.index("comes out of %total")


def test_an_isolated_instruction_stays_per_device_with_the_values_of_each(shell):
    shell("isolate-hlo sum.hlo --instruction_name=rest --inputs=x.npz --output=rest.hlo")
    assert saved("rest.npz") == [[[4, 6], [4, 6]], [[1, 2], [3, 4]]]
    shell("run-hlo-module --platform=interpreter --inputs=rest.npz --outputs=y.npz rest.hlo")
    assert saved("y.npz") == [[[3, 4], [1, 2]]]


def test_an_isolated_instruction_keeps_the_shardings_of_its_operands(shell):
    alone = shell("isolate-hlo product.hlo --instruction_name=y").stdout
    assert "all-reduce" in shell(f"hlo-opt {PARTITION}", alone).stdout


def test_what_is_cut_out_of_a_manual_region_runs_per_device(shell):
    alone = shell(f"isolate-hlo {SHARDED}/partly_manual_shardy.hlo --instruction_name=shard_map.13").stdout
    assert "close enough" in shell("run-hlo-module --platform=cpu --outputs=y.npz -", alone).stderr
    assert np.shape(saved("y.npz")) == (1, 4, 4, 4)


def test_values_are_followed_through_a_manual_region(shell):
    module, rng = SHARDED / "partly_manual_shardy.hlo", np.random.default_rng(0)
    x, w = rng.random((8, 6), np.float32), rng.random((6, 4), np.float32)
    np.savez("x.npz", x, w)
    shell(f"isolate-hlo {module} --instruction_name=psum_invariant.5 --inputs=x.npz --output=sum.hlo")
    halves = np.tanh(x @ w).reshape(2, 4, 4)
    np.testing.assert_allclose(saved("sum.npz"), [halves[[0, 0, 1, 1]]], rtol=1e-6)

    np.savez("wrong.npz", halves.sum(0) + 1)
    line = f"run-hlo-module --platform=interpreter --inputs=x.npz {module}"
    assert "Rounding does not explain" in shell(f"{line} --expected_outputs=wrong.npz", status=1).stderr

    x[5, :2], w[:2] = np.inf, [[1], [-1]]
    np.savez("x.npz", x, w)
    said = shell(f"{line} --trace_nan", status=1).stderr
    assert re.search(r"nan is made by %dot_general.*?source: build_programs.py:1306", said, re.S)


def test_a_module_with_a_manual_region_is_reduced(shell):
    np.savez("x.npz", *(np.random.default_rng(0).random(dims, np.float32) for dims in ((8, 6), (6, 4))))
    line = f"hlo-bisect {SHARDED}/partly_manual_shardy.hlo --inputs=x.npz --abs_error=0 --rel_error=0 --dump_path=bug"
    assert "still fails" in shell(f"{line} --reduce_seconds=1", status=1).stderr


def test_partitioned_text_runs_per_device_and_can_be_measured(shell):
    local = shell(f"hlo-opt {PARTITION} --verify_passes product.hlo")
    assert "not checked" not in local.stderr
    line = "run-hlo-module --platform=cpu --outputs=y.npz --profile --benchmark_seconds=0 --json -"
    (run,) = json.loads(shell(line, local.stdout).stdout)["runs"]
    assert run["verdict"] == "matched"
    assert run["profile"]["kernels"]
    assert np.shape(saved("y.npz")) == (1, 2, 2, 2)


def test_the_view_of_collectives_shows_what_a_platform_would_exchange(shell):
    shown = json.loads(shell("hlo-dump product.hlo --platform=cpu --view=collectives --json").stdout)
    assert [(x["opcode"], x["bytes"]) for x in shown["collectives"]] == [("reduce-scatter", 16)]
    assert not shown["awaits_partitioning"]
    assert "--platform=cpu shows" in shell("hlo-dump product.hlo --view=collectives").stdout


def test_a_dumped_step_is_matched_with_the_global_module():
    whole = hlo_tools.parse(PRODUCT)
    dumped = hlo_tools.parse(hlo_tools.run_passes(whole, PARTITION.partition("=")[2].split(",")).to_text())
    x, w = np.arange(24, dtype=np.float32).reshape(4, 6), np.ones((6, 2), np.float32)
    (z,) = hlo_tools.compile(as_partitioned_from(dumped, whole), "interpreter").run([x, w])
    assert z.tolist() == (-x @ w).tolist()


@pytest.fixture
def forget(monkeypatch):
    """Registers a pass that drops every all-reduce."""

    def forget(computation):
        for instr in [x for x in computation if isinstance(x.op, ops.AllReduce)]:
            computation.replace(instr, instr.operands[0])

    monkeypatch.setitem(registry._TABLE, "forget", registry.Pass("forget", forget, True, True, False))


@pytest.mark.parametrize("header", ["num_partitions=2", "replica_count=2"])
def test_a_fault_in_a_loop_of_each_device_is_named_and_reduced(shell, forget, header):
    text = LOOP.replace("num_partitions=2", header)
    Path("loop.hlo").write_text(text if "partitions" in header else re.sub("channel_id.*true,", "", text))
    np.savez("x.npz", x=np.arange(1, 9, dtype=np.float32).reshape(2, 4))
    line = "hlo-bisect loop.hlo --inputs=x.npz --passes=forget --platform=interpreter --dump_path=bug --json"
    found = json.loads(shell(line, status=1).stdout)
    assert (found["instruction"], found["source"], found["iterations"]) == ("total", "model.py:3", [0])
    assert found["reduced_instructions"] <= 5  # a parameter, the collective, and its reducer
    assert np.shape(saved(found["arguments"])) == (1, 2, 1)
    assert "forget" in shell(f"{found['command']} --dump_path=again", status=1).stdout


@pytest.mark.parametrize("line", ["sum.hlo --inputs=x.npz --passes=", f"product.hlo --abs_error=1e-5 {PARTITION},"])
def test_bisection_blames_a_pass_that_breaks_a_collective(shell, forget, line):
    Path("product.hlo").write_text(PRODUCT.replace(", sharding={devices=[2,1]<=[2]}\n}", "\n}"))
    report = shell(
        f"hlo-bisect {line}forget --platform=interpreter --dump_path=bug --reduce_seconds=1 --json", status=1
    )
    assert json.loads(report.stdout)["pass"] == "forget"


@needs_xla
def test_xla_runs_global_and_per_device_modules(shell):
    shell("run-hlo-module --platform=xla --inputs=x.npz --outputs=y.npz sum.hlo")
    assert saved("y.npz") == [[[3, 4], [1, 2]]]
    for path in ("product.hlo", SHARDED / "partly_manual_shardy.hlo"):
        assert "close enough" in shell(f"run-hlo-module --platform=xla {path}").stderr


SHARDY_MESH = 'frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["a"=2]>}}'
SHARDY_SPLIT = r'frontend_attributes={xla.sdy.sharding="#sdy.sharding<@mesh, [{\"a\"}]>"}'
SHARDY_RESULT = r"""custom-call(x), custom_call_target="xla.sdy.FuncResultSharding",
    frontend_attributes={xla.sdy.sharding="#sdy.sharding_per_value<[<@mesh, [{\"a\"}]>]>"}"""
SHARDY_CONSTRAINT = SHARDY_RESULT.replace("xla.sdy.FuncResultSharding", "Sharding")


@needs_xla
@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("", "ROOT x = s32[2] parameter(0), sharding={devices=[2]<=[2]}"),
        (f", {SHARDY_MESH}", f"ROOT x = s32[2] parameter(0), {SHARDY_SPLIT}"),
        (f", {SHARDY_MESH}", f"x = s32[2] parameter(0)  ROOT y = s32[2] {SHARDY_RESULT}"),
        (f", {SHARDY_MESH}", f"x = s32[2] parameter(0)  y = s32[2] {SHARDY_CONSTRAINT}  ROOT z = s32[2] negate(y)"),
    ],
    ids=["gspmd", "shardy argument", "shardy result", "shardy constraint"],
)
def test_xla_refuses_split_arguments_of_several_replicas(header, body):
    module = hlo_tools.parse(f"HloModule m, replica_count=2, num_partitions=2{header}\nENTRY main {{ {body} }}")
    with pytest.raises(hlo_tools.HloError, match="2 replicas with split arguments"):
        hlo_tools.compile(module, platform="xla")


def test_xla_accepts_replicas_that_shardy_splits_only_inside():
    argument, result = (text.replace(r"\"a\"}", "}") for text in (SHARDY_SPLIT, SHARDY_RESULT.replace("(x)", "(y)")))
    module = hlo_tools.parse(f"""HloModule m, replica_count=2, num_partitions=2, {SHARDY_MESH}
    ENTRY e {{ x = s32[2] parameter(0), {argument}  y = s32[2] {SHARDY_CONSTRAINT}  ROOT z = s32[2] {result} }}""")
    assert not splits_signature(module, 2)
