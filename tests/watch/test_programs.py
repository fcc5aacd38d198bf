"""What `--nan` finds in many kinds of call, and how recompilations are told. One process runs all of programs.py."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.commands import invoke

pytestmark = pytest.mark.jax
PROGRAMS = Path(__file__).with_name("programs.py")
FALLING = {
    "donated": "falling",
    "donated_by_name_after_a_static": "step",
    "ahead_of_time": "<lambda>",
    "new_jit_each_call": "step",
    "keys": "keyed",
    "sharded": "split",
    "manual": "shard",
    "pmapped": "replica",
    "halves_in_a_loop": "scanned",
    "reference": "mutating",
    "printing": "noisy",
    "reading": "fed",
    "in_a_thread": "threaded",
    "large": "wide",
}
EXPECTED = {name: (function, 5, "log") for name, function in FALLING.items()} | {
    "made_beside_a_given_one": ("rooted", 5, "sqrt"),
    "eager": ("arccosh", 2, "acosh"),
    "gradient_outside_jit": ("norm", 2, "multiply"),
    "failed_factorisation": ("factor", 1, "constant"),
    "index_out_of_range": ("embed", 1, "constant"),
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    done = subprocess.run([sys.executable, PROGRAMS, tmp_path_factory.mktemp("watch")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_programs(seen):
    """One test, since each worker that got a part of it would run all the programs."""
    check_findings(seen["found"])
    check_reproducers(seen["found"])
    check_reasons(seen["reasons"])
    (remark,) = [x for x in seen["remarks"] if "first passed on" not in x]
    assert [x for x in seen["remarks"] if x.startswith("rooted")] == [
        "rooted first passed on a NaN in call 1, from its argument %x"
    ]
    assert remark.startswith("drawing returned NaNs that were not traced: a host callback")
    assert seen["coverage"][0].startswith("No NaN was found to be made")
    assert "1 call returned NaNs that were not traced (drawing)." in seen["coverage"]
    assert "eager operations)" in seen["table"] and "more functions)" in seen["table"]
    assert seen["witnesses"] == [True, False, False, True, True]


def check_findings(found):
    assert {name: x["error"] for name, x in found.items() if x and "error" in x} == {}
    made = {name: (x["function"], x["call"], x["instruction"].split(".")[0]) for name, x in found.items() if x}
    assert made == EXPECTED
    lines = PROGRAMS.read_text().splitlines()
    for name in EXPECTED:
        file, line = found[name]["source"].split(":")
        assert Path(file) == PROGRAMS and lines[int(line) - 1].endswith("# here"), name
    assert "an index is out of range" in found["index_out_of_range"]["text"]
    assert "--ignore=arccosh" in found["eager"]["text"] and "--ignore" not in found["donated"]["text"]


def check_reproducers(found):
    """They hold the state as the fifth call got it, although that was donated."""
    for name in FALLING:
        with np.load(Path(found[name]["reproducer"]).with_suffix(".npz")) as saved:
            state = max(saved.values(), key=np.size)
        assert name == "halves_in_a_loop" or (state == (1.5 if name == "reading" else 0.5)).all(), name
    for name in ("printing", "reading", "manual"):
        script = Path(found[name]["reproducer"]).with_suffix(".sh").read_text()
        said = invoke(script.split()[2:], status=1).output
        assert "is made by %log" in said and "is made by %all-reduce" not in said


def check_reasons(reasons):
    assert reasons["varied"] == [
        "argument 0 (tree) had 2 tree structures: {'w': *}, [*]",
        "argument 0 (tree) had 2 shapes: ['w'] [4], [2]",
        "argument 0 (tree) had 2 dtypes: ['w'] float32, int32",
    ]
    assert reasons["placed"] == [
        "argument 0 (x) had 2 weak types: weak, strong",
        "argument 0 (x) had 2 shardings: uncommitted, committed on device 1",
    ]
    assert reasons["configured"] == ["static argument config had 3 values: objects that compare by identity"]
    assert reasons["remade"] == ["it was 3 function objects: make it once, outside the loop"]
    assert reasons["norm"] == ["a transformation such as grad or vmap was applied outside jit"]
    assert reasons["rooted"] == []
