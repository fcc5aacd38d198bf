"""The command, and the file that it writes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.schedules import schedule_data
from hlo_tools.debug.tuning.search import Search
from hlo_tools.debug.watch.judges import watched_platform
from hlo_tools.options import Options
from hlo_tools.platforms.autotune.keys import edits_key, module_key, schedule_key, structure_key
from hlo_tools.platforms.cpu import HOST, PLATFORM

MODULE = "HloModule m\nENTRY main { x = f32[4096] parameter(0)  ROOT y = f32[4096] negate(x) }"
SUM = """add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT s = f32[] add(a, b) }
ENTRY main { x = f32[32,256] parameter(0)  z = f32[] constant(0)
  ROOT y = f32[32] reduce(x, z), dimensions={1}, to_apply=add }"""
LOOP = {"axis": 0, "extent": 4096, "kind": "vector", "step": 3, "task_size": 4096, "splits": []}
SCHEDULE = {"kind": "nest", "loops": [LOOP], "band": None, "rows": [], "reductions": []}
# Stored files hold these, so they must never change.
MODULE_KEY = KERNEL_KEY = "f3cb5b81bb86dfaf7f2d0e05"
SHOW = "hlo-opt m.hlo --platform=cpu --stage=schedules --autotune_results=t.json"


def write(path="t.json", edits=(), checked=None, **changes):
    """A file of version 1."""
    fusion = PLATFORM.optimize(hlo_tools.parse(MODULE), Options()).entry.root
    default = schedule_key(HOST.backend_for(Options()).choose_schedule(fusion))
    common = {
        "processor": changes.pop("processor", HOST.processor(Options())),
        "label": "",
        "reorders": False,
        "ratio": 1,
    }
    kernel = common | {"key": KERNEL_KEY, "default": default, "schedule": SCHEDULE} | changes
    modules = [
        common | {"key": MODULE_KEY, "edits": list(edits), "checked": checked or edits_key(edits, reorders=False)}
    ]
    Path(path).write_text(json.dumps({"format": "hlo-tune", "version": 1, "kernels": [kernel], "modules": modules}))


@pytest.fixture(autouse=True)
def files(shell):
    Path("m.hlo").write_text(MODULE)
    write()


def test_keys_ignore_names_and_are_stable():
    assert structure_key(hlo_tools.parse(MODULE.replace("x", "input")).entry) == MODULE_KEY
    assert structure_key(hlo_tools.parse(MODULE.replace("negate", "abs")).entry) != MODULE_KEY


def test_a_module_is_also_told_by_its_effects_and_shardings():
    outfeed = MODULE.replace(
        "ROOT", "t = token[] after-all()  o = token[] outfeed(x, t), outfeed_shape=f32[4096]  ROOT"
    )
    sharded = MODULE.replace("HloModule m", "HloModule m, num_partitions=2").replace("(0)", "(0), sharding={%s}")
    texts = MODULE, outfeed, sharded % "replicated", sharded % "devices=[2]<=[2]"
    keys = [module_key(hlo_tools.parse(text)) for text in texts]
    assert keys[0] == MODULE_KEY and len(set(keys)) == 4


def test_an_entry_serves_the_same_fusion_in_another_module(shell):
    other = MODULE.replace("ROOT y", "i = s32[] parameter(1)  y").replace(" }", "  ROOT t = tuple(y, i) }")
    Path("m.hlo").write_text(other)
    result = shell(SHOW)
    assert '"step": 3' in result.stdout and not result.stderr
    assert "warning" not in shell("run-hlo-module m.hlo --platform=cpu --autotune_results=t.json").stderr


@pytest.mark.parametrize(
    "changes",
    [
        {"processor": "another"},
        {"default": "an older default"},
        {"schedule": SCHEDULE | {"kind": "newer"}},
        {"schedule": SCHEDULE | {"loops": [LOOP | {"extent": 8192}]}},
        {"schedule": SCHEDULE | {"loops": [LOOP | {"step": -1}]}, "edits": ["omit fusion"]},
    ],
    ids=["foreign", "stale", "unknown kind", "out of bounds", "with a bad edit"],
)
def test_a_stale_or_foreign_entry_is_skipped_with_one_warning(shell, changes):
    write(**changes)
    result = shell(SHOW)
    assert '"step": 3' not in result.stdout
    assert result.stderr.count("warning: entries of t.json are skipped") == 1
    executable, x = (
        hlo_tools.compile(hlo_tools.parse(MODULE), options={"autotune_results": "t.json"}),
        np.ones(4096, "f4"),
    )
    assert len(executable.remarks) == 1 and (executable.run([x])[0] == -1).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]}", "", "are damaged: it is not JSON"),
        ('"version": 1', '"version": 2', "has version 2 of the format"),
        ('"hlo-tune"', '"other"', "holds no autotuning results"),
        ('"ratio": 1', '"ratio": []', "kernels[0] needs a ratio of type float"),
        ('"ratio": 1', '"ratio": NaN', "the ratio of kernels[0] is out of range"),
        ('"edits": []', '"edits": [1]', "must be strings"),
    ],
)
def test_a_damaged_file_is_an_error_and_is_not_overwritten(shell, old, new, message):
    Path("t.json").write_text(damaged := Path("t.json").read_text().replace(old, new))
    for line in (SHOW, "hlo-tune m.hlo -o t.json"):
        assert message in shell(line, status=2).stderr
    assert Path("t.json").read_text() == damaged


def test_edits_that_no_search_has_checked_are_skipped(shell):
    write(edits=["omit cse"])
    assert not shell(SHOW).stderr
    write(edits=["omit tree_reduction_rewriter"], checked=edits_key(["omit cse"], reorders=False))
    assert "are skipped" in shell(SHOW).stderr


@pytest.mark.parametrize("reorders", [False, True])
def test_a_schedule_changes_bits_only_if_its_entry_says_so(shell, reorders):
    module, x = hlo_tools.parse(SUM), np.random.default_rng(0).standard_normal((32, 256), "f4")
    fusion = PLATFORM.optimize(module, Options()).entry.root
    default = HOST.backend_for(Options()).choose_schedule(fusion)
    other = schedule_data(default)
    other["reductions"][0].update(lanes=2, registers=1)
    write(key=structure_key(fusion.op.calls), default=schedule_key(default), schedule=other, reorders=reorders)
    tuned = hlo_tools.compile(module, options={"autotune_results": "t.json"})
    assert np.array_equal(tuned.run([x])[0], hlo_tools.compile(module).run([x])[0]) != reorders
    assert bool(tuned.remarks) != reorders
    assert ("1 of its entries may change" in shell("hlo-tune t.json -o all.json").stderr) == reorders


@pytest.mark.parametrize("name", ["t.json", "not-yet.json"])
def test_hlo_watch_takes_the_flags_of_a_program_that_tunes_itself(monkeypatch, name):
    monkeypatch.setenv("HLO_TOOLS_FLAGS", f"--autotune_results={name} --autotune_seconds=5")
    assert bool(watched_platform("hlo")[1].autotune_results) == os.path.exists(name)


def test_hlo_dump_warns_of_a_stale_entry_too(shell):
    write(default="an older default")
    assert shell("hlo-dump m.hlo --view=memory --platform=cpu --autotune_results=t.json").stderr.count("skipped") == 1


def test_tuning_again_removes_a_stale_entry(shell):
    write(default="an older default")
    shell("hlo-tune m.hlo --seconds=0.001 -o t.json")
    assert not shell(SHOW).stderr


def test_replicas_each_get_arguments(shell):
    Path("m.hlo").write_text(MODULE.replace("HloModule m", "HloModule m, replica_count=2"))
    assert "m: nothing beats" in shell("hlo-tune m.hlo --seconds=0.001").stdout


def test_an_interrupt_between_modules_still_reports_those_that_are_done(shell, monkeypatch):
    run, searches = Search.run, []

    def interrupted_the_second_time(search):
        if searches:
            raise KeyboardInterrupt
        searches.append(search)
        return run(search)

    monkeypatch.setattr(Search, "run", interrupted_the_second_time)
    report = json.loads(shell("hlo-tune m.hlo m.hlo --seconds=0.001 --json", status=130).stdout)
    assert report["interrupted"] and len(report["modules"]) == 1


def test_what_another_process_writes_meanwhile_is_kept(shell, monkeypatch):
    write(processor="other", label="old")
    run = Search.run
    monkeypatch.setattr(Search, "run", lambda search: write(processor="other", label="new") or run(search))
    shell("hlo-tune m.hlo --seconds=0.001 -o t.json")
    assert [x["label"] for x in json.loads(Path("t.json").read_text())["kernels"]] == ["new"]


def test_a_file_in_a_folder_that_cannot_be_written_is_refused_before_the_search(shell, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.isdir(path))  # root may write anywhere
    assert "cannot write t.json" in shell("hlo-tune m.hlo --seconds=0.001 -o t.json --platform=none", status=2).stderr


def test_the_disk_cache_tells_two_contents_of_a_file_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_TOOLS_CACHE", str(tmp_path / "cache"))
    for changes in ({}, {"default": "stale"}):
        write(**changes)
        executable = hlo_tools.compile(hlo_tools.parse(MODULE), options={"autotune_results": "t.json"})
        assert len(executable.remarks) == len(changes)


def test_tuning_adds_to_the_file_and_files_merge(shell):
    write("a.json", processor="a")
    write("b.json", processor="b")
    report = json.loads(shell("hlo-tune m.hlo --seconds=0.3 -o a.json --json").stdout)
    assert 0 < report["ratio"] <= 1 and report["modules"][0]["name"] == "m"
    shell("hlo-tune a.json b.json -o all.json")
    processors = {x["processor"] for x in json.loads(Path("all.json").read_text())["modules"]}
    assert processors == {"a", "b", HOST.processor(Options())}
    assert not shell(SHOW.replace("t.json", "all.json")).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seconds=0", "above 0"),
        ("-o m.hlo", "is an input"),
        ("-o -", "cannot be -"),
        ("-o missing/t.json", "cannot write"),
        ("--platform=interpreter", "no schedules to tune"),
        ("--platform=cuda-sim", "no clock"),
    ],
)
def test_bad_usage(shell, flags, message):
    assert message in shell(f"hlo-tune m.hlo {flags}", status=2).stderr
