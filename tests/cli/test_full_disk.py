"""A full disk under any output is one message and status 2. Under the cache it is no failure."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import TESTDATA

resource = pytest.importorskip("resource")
needs_graphviz = pytest.mark.skipif(not importlib.util.find_spec("pygraphviz"), reason="needs the graph extra")
RUN = "run-hlo-module --platform=interpreter --reference_platform="


@contextlib.contextmanager
def full_disk():
    """No file can grow, temporary ones included."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.fixture(autouse=True)
def modules(tmp_path):
    (tmp_path / "m.hlo").write_text("ENTRY main { x = f32[4] parameter(0)  ROOT y = f32[4] negate(x) }")


@pytest.mark.parametrize(
    "line",
    [
        "hlo-opt m.hlo -o out",
        "hlo-opt m.hlo --passes=dce --xla_dump_to=dump",
        pytest.param("hlo-dump m.hlo -o out.svg", marks=needs_graphviz),
        "hlo-dump m.hlo -o out.html",
        "hlo-diff m.hlo m.hlo --text_output=out",
        "isolate-hlo m.hlo --instruction_name=y --output=out",
        f"hlo-bisect m.hlo --script={shutil.which('false')} --dump_path=bug",
        f"{RUN} m.hlo --outputs=out.npz",
        f"{RUN} m.hlo --junit=out.xml",
        f"{RUN} m.hlo --xla_dump_to=dump",
        f"{RUN} m.hlo m.hlo m.hlo --xla_dump_to=dump",
        f"{RUN} m.hlo m.hlo m.hlo --xla_dump_to=dump --jobs=2",
        "multihost-hlo-runner m.hlo --append_profile_to_csv_file=out",
        f"hlo-dump --capture=dump -- {shutil.which('true')}",
        "hlo-watch -- python absent.py",
    ],
)
def test_each_output_gives_one_message(shell, line):
    with full_disk():
        errors = [x for x in shell(line, status=2).stderr.splitlines() if "error" in x]
    assert len(errors) == 1 and errors[0].startswith("error: cannot ")
    assert "too large" in errors[0] or "temporary" in errors[0]


def test_a_full_cache_is_no_failure(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_TOOLS_CACHE", str(tmp_path / "cache"))
    with full_disk():
        shell("run-hlo-module --platform=cpu m.hlo")
    assert not [x for x in (tmp_path / "cache").rglob("*") if x.is_file()]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_dumps_on_a_full_stdout():
    words = [sys.executable, "-c", "from hlo_tools.cli.hlo_opt import main; main()", TESTDATA / "softmax_bf16.hlo"]
    with open("/dev/full", "w") as full:
        done = subprocess.run([*words, "--passes=dce", "--xla_dump_hlo_as_text"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"error: cannot write to standard output: No space left on device\n")
