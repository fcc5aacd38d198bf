"""`hlo-pjrt`, and a client in C of the library that it writes."""

import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from hlo_tools.backend.llvm import host, machines
from hlo_tools.errors import HloError
from hlo_tools.pjrt.library import elf, loader
from tests.commands import invoke

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
READ, WRITE, EXECUTE = 4, 2, 1


def run_client(folder):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    subprocess.run(
        ["cc", Path(__file__).with_name("client.c"), "-o", folder / "client", "-ldl", "-pthread"], check=True
    )
    line, environment = (
        [folder / "client", folder / "plugin.so"],
        {"HLO_TOOLS_CACHE": "off", "HLO_TOOLS_PLUGINS": "off"},
    )
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


def test_a_client_in_c_compiles_and_runs(tmp_path):
    written = invoke(["hlo-pjrt", "-o", str(tmp_path / "plugin.so")], status=None)
    if "which this Python does not have" in written.output:
        pytest.skip("needs a shared libpython")
    done = run_client(tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("<program>:1:")
    assert done.stdout.endswith("\n1 4 9\n")


def test_a_python_that_has_gone_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_libpython", lambda: tmp_path / 'a "gone" libpython.so')
    (tmp_path / "plugin.so").write_bytes(loader.plugin_library())
    done = run_client(tmp_path)
    assert done.returncode == 1
    assert f'cannot load Python: {tmp_path}/a "gone" libpython.so' in done.stderr


def library_for(triple):
    code = machines.object_code(loader._source(Path("libpython.so")), host.target_for(triple, "generic", frozenset()))
    return elf.shared_library(code, ["libc.so.6"])


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"])
def test_no_segment_is_both_writable_and_executable(triple):
    image = library_for(triple)
    start, count = struct.unpack_from("<Q16xH", image, 32)
    segments = [struct.unpack_from("<II", image, start + 56 * n) for n in range(count)]
    assert [flags for type, flags in segments if type == 1] == [READ, READ | EXECUTE, READ | WRITE]
    assert (0x6474E551, READ | WRITE) in segments  # the stack


def test_other_systems_are_refused():
    with pytest.raises(HloError, match="only for Linux"):
        library_for("arm64-apple-darwin")
