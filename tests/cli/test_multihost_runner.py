"""`multihost-hlo-runner` in one process."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.formats.proto import snapshot_bytes
from hlo_tools.formats.proto.literals import arrays_messages
from hlo_tools.formats.proto.schema import message_class
from hlo_tools.formats.proto.writer import module_message

ADD = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }"
SUM = f"""HloModule sum, replica_count=4
{ADD}
ENTRY main {{
  x = f32[2] parameter(0)
  total = f32[2] all-reduce(x), replica_groups={{}}, to_apply=add
  ROOT out = (f32[2], f32[2]) tuple(x, total)
}}"""
SHARDED = """HloModule sharded, num_partitions=4
ENTRY main {
  x = f32[2,2] parameter(0), sharding={devices=[2,1,2]<=[4] last_tile_dim_replicate}
  ROOT y = f32[2,2] negate(x), sharding={devices=[2,1,2]<=[4] last_tile_dim_replicate}
}"""
LOOP = f"""HloModule loop, replica_count=4
{ADD}
more {{ s = (s32[], f32[]) parameter(0)  n = s32[] get-tuple-element(s), index=0  zero = s32[] constant(0)
  ROOT more = pred[] compare(n, zero), direction=GT }}
step {{ s = (s32[], f32[]) parameter(0)  n = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
  x = f32[] get-tuple-element(s), index=1  y = f32[] all-reduce(x), replica_groups={{}}, to_apply=add
  m = s32[] subtract(n, one)  ROOT t = (s32[], f32[]) tuple(m, y) }}
ENTRY main {{ n = s32[] parameter(0)  x = f32[] constant(1)  s = (s32[], f32[]) tuple(n, x)
  w = (s32[], f32[]) while(s), condition=more, body=step  ROOT y = f32[] get-tuple-element(w), index=1 }}"""
FEEDS = """HloModule feeds
ENTRY main { t = token[] after-all()  i = (f32[2], token[]) infeed(t)  u = token[] get-tuple-element(i), index=1
  ROOT x = f32[2] get-tuple-element(i), index=0  o = token[] outfeed(x, u), outfeed_shape=f32[2] }"""
EXCHANGES = f"""HloModule exchanges, replica_count=2
{ADD}
ENTRY main {{
  x = f32[2] parameter(0)
  start = (f32[2], f32[4]) all-gather-start(x), replica_groups={{}}, dimensions={{0}}
  gathered = f32[4] all-gather-done(start)
  scattered = f32[1] reduce-scatter(x), replica_groups={{}}, dimensions={{0}}, to_apply=add
  t = token[] after-all()
  r = (f32[2], u32[], token[]) recv(t), frontend_attributes={{_xla_send_recv_source_target_pairs={{{{0,1}}}}}}
  received = (f32[2], token[]) recv-done(r)
  id = u32[] replica-id()
  ROOT out = (f32[4], f32[1], (f32[2], token[]), u32[]) tuple(gathered, scattered, received, id)
}}"""
IDS = "--hlo_argument_mode=use_device_id_as_input"


@pytest.fixture
def run(shell):
    """Gives the text of each result by task, device and position."""

    def run(module, flags=""):
        shell(f"multihost-hlo-runner --dump_output_literal_to=out/p.txt --platform=interpreter {flags}", module)
        results = {}
        for path in Path("out").iterdir():
            key = re.fullmatch(r"p\.task_(\d+)\.device_(\d+)\.literal_(\d+)\.txt", path.name).groups()
            results[tuple(map(int, key))] = path.read_text()
            path.unlink()
        return results

    return run


@pytest.mark.parametrize("platform", ["cpu", "interpreter"])
def test_each_result_of_each_device_has_a_file(run, platform):
    own = {(0, device, 0): f"f32[2] {{{device}, {device}}}" for device in range(4)}
    totals = {(0, device, 1): "f32[2] {6, 6}" for device in range(4)}
    assert run(SUM, f"{IDS} --device_type=host --platform={platform}") == own | totals


@pytest.mark.parametrize(
    ("mode", "kinds"),
    [("use_random_inputs", 4), ("use_random_normal_inputs", 4), ("use_shared_random_inputs", 1), ("uninitialized", 1)],
)
def test_argument_modes(run, mode, kinds):
    results = run(SUM, f"--hlo_argument_mode={mode}")
    assert len({results[0, device, 0] for device in range(4)}) == kinds


def test_the_seed_decides_the_arguments(run):
    assert run(SUM, "--random_seed=1") == run(SUM, "--random_seed=1") != run(SUM, "--random_seed=-1") == run(SUM)


def test_copies_of_a_shard_get_equal_values(run):
    results = run(SHARDED)
    assert results[0, 0, 0] == results[0, 1, 0] != results[0, 2, 0] == results[0, 3, 0]
    assert results[0, 0, 0].startswith("f32[1,2]")
    assert run(SHARDED, "--is_spmd_partitioned_module")[0, 0, 0].startswith("f32[2,2]")


def test_a_snapshot_of_global_arrays_is_split(run):
    snapshot = snapshot_bytes(hlo_tools.parse(SHARDED), [np.array([[1, 2], [3, 4]], np.float32)])
    results = run(snapshot, "--num_partitions=4 --input_format=snapshot_proto_binary")
    assert [results[0, device, 0].split("\n")[1].strip() for device in (1, 2)] == ["{ -1, -2 }", "{ -3, -4 }"]


def test_a_snapshot_may_have_arguments_for_each_device(run, shell):
    module = hlo_tools.parse(SUM)
    inputs = [{"arguments": arrays_messages([module.entry.parameters[0].shape], [x])} for x in np.eye(4, 2, dtype="f4")]
    snapshot = message_class("HloUnoptimizedSnapshot")(hlo_module=module_message(module), partitions=inputs)
    results = run(snapshot.SerializeToString(), "--num_replicas=4")
    assert [results[0, 1, position] for position in range(2)] == ["f32[2] {0, 1}", "f32[2] {1, 1}"]
    assert "for 4 devices" in shell("multihost-hlo-runner --num_replicas=2", snapshot.SerializeToString(), 2).stderr


def test_all_devices_agree_on_a_fake_loop_bound(run):
    assert len(set(run(LOOP).values())) == 1


def test_loops_run_as_often_as_asked(run):
    assert set(run(LOOP, f"{IDS} --while_execution_count=3").values()) == {"f32[] 64"}


def test_feeds_are_removed_or_faked(run):
    assert run(FEEDS) == {(0, 0, 0): "f32[2] {0, 0}"} != run(FEEDS, "--remove_infeed_outfeed=false")


def test_counts_come_from_flags_before_execution_options(run):
    Path("options").write_text("num_replicas: 3 debug_options { xla_dump_to: 'a,b' }")
    assert run(SUM, f"{IDS} --execution_options_path=options")[0, 0, 1] == "f32[2] {3, 3}"
    assert list(Path("a,b").glob("*before_optimizations.txt"))
    assert run(SUM, f"{IDS} --execution_options_path=options --num_replicas=5")[0, 0, 1] == "f32[2] {10, 10}"


def test_only_the_first_device_may_give_results(run):
    assert sorted(run(SUM, "--output_mode=return_device_0_outputs")) == [(0, 0, 0), (0, 0, 1)]


def test_mocked_peers(run):
    expected = ["f32[4] {1, 1, 1, 1}", "f32[1] {1}", "f32[2] {0, 0}", "u32[] 1"]
    assert run(EXCHANGES, f"{IDS} --run_single_shard_id=1") == {(0, 1, i): x for i, x in enumerate(expected)}
    assert {key[:2] for key in run(SUM, "--enable_mock_nccl --num_nodes=2 --task_id=1")} == {(1, 2), (1, 3)}


def test_profiles(shell):
    Path("=a.hlo").write_text(SUM)
    line = "multihost-hlo-runner =a.hlo --num_repeats=3 --profile_execution --append_profile_to_csv_file=times"
    shell(line)
    found = re.findall(r"^## Execution time, file==a.hlo repeat=(\d) duration=(\d+)ns$", shell(line).stdout, re.M)
    assert [repeat for repeat, _ in found] == ["0", "1", "2"]
    _, last = csv.DictReader(Path("times.csv").read_text().splitlines())
    assert last["file"] == "./=a.hlo"
    assert float(last["mean_ms"]) == pytest.approx((int(found[1][1]) + int(found[2][1])) / 2e6, rel=1e-3)


@pytest.mark.parametrize("flag", ["--compile_only", "--run=false"])
def test_compiling_alone(shell, flag):
    assert shell(f"multihost-hlo-runner {flag} --log_output --profile_execution", SUM).output == "** Compiling - **\n"


def test_logs_go_to_stderr(shell):
    result = shell(f"multihost-hlo-runner --log_output {IDS} --use_shardy_partitioner --address=unused", SUM)
    assert "device 3, argument 0: f32[2] {3, 3}\n" in result.stderr
    assert "device 3, result 1: f32[2] {6, 6}\n" in result.stderr
    assert not result.stdout


def test_the_device_type_gpu_is_the_platform_cuda(shell, monkeypatch):
    def refuse():
        raise hlo_tools.HloError("asked for the GPU")

    monkeypatch.setattr("hlo_tools.runtime.cuda.gpu.gpu_architecture", refuse)
    assert "asked for the GPU" in shell("multihost-hlo-runner --device_type=gpu", SUM, status=2).stderr


@pytest.mark.parametrize(
    ("flags", "module", "message"),
    [
        ("--device_type=gpu --platform=cpu", SUM, "contradicts"),
        ("--platform=xla", SUM, "use run-hlo-module"),
        ("--dump_output_literal_to=p.pb", SUM, "must end in .txt"),
        ("--dump_output_literal_to=p.txt", f"{SUM}\n{SUM}", "results of one module"),
        ("--num_nodes=2", SUM, "mpiexec -n 2"),
        ("--num_replicas=0", SUM, "cannot be 0"),
        ("--num_replicas=1000000000", SUM, "too many"),
        ("--num_replicas=1", EXCHANGES, "needs 2 replica(s)"),
        ("--run_single_shard_id=4", SUM, "no device 4"),
        (IDS, LOOP, "deadlock"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(shell, flags, module, message):
    assert message in shell(f"multihost-hlo-runner {flags}", module, status=2).stderr
