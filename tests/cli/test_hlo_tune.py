"""The command, and the file that it writes."""

import json
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.options import Options
from hlo_tools.platforms.autotune.keys import schedule_key, structure_key
from hlo_tools.platforms.cpu import HOST, PLATFORM

MODULE = "HloModule m\nENTRY main { x = f32[4096] parameter(0)  ROOT y = f32[4096] negate(x) }"
LOOP = {"axis": 0, "extent": 4096, "kind": "vector", "step": 3, "task_size": 4096, "splits": []}
SCHEDULE = {"kind": "nest", "loops": [LOOP], "band": None, "rows": [], "reductions": []}
# Stored files hold these, so they must never change.
MODULE_KEY = KERNEL_KEY = "f3cb5b81bb86dfaf7f2d0e05"
SHOW = "hlo-opt m.hlo --platform=cpu --stage=schedules --autotune_results=t.json"


def write(path="t.json", edits=(), **changes):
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
    modules = [common | {"key": MODULE_KEY, "edits": list(edits)}]
    Path(path).write_text(json.dumps({"format": "hlo-tune", "version": 1, "kernels": [kernel], "modules": modules}))


@pytest.fixture(autouse=True)
def files(shell):
    Path("m.hlo").write_text(MODULE)
    write()


def test_keys_ignore_names_and_are_stable():
    assert structure_key(hlo_tools.parse(MODULE.replace("x", "input")).entry) == MODULE_KEY
    assert structure_key(hlo_tools.parse(MODULE.replace("negate", "abs")).entry) != MODULE_KEY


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
        ('"edits": []', '"edits": [1]', "must be strings"),
    ],
)
def test_a_damaged_file_is_an_error_and_is_not_overwritten(shell, old, new, message):
    Path("t.json").write_text(damaged := Path("t.json").read_text().replace(old, new))
    for line in (SHOW, "hlo-tune m.hlo -o t.json"):
        assert message in shell(line, status=2).stderr
    assert Path("t.json").read_text() == damaged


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
