"""Where there is no llvmlite and no POSIX, all works that needs no machine code, and the rest says why not."""

import json
import os
import re
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from hlo_tools.runtime import llvm_binding
from hlo_tools.runtime.llvm_binding import NoMachineCode
from tests.support import ROOT

MODULE = """HloModule m
ENTRY e { x = f32[2,2] parameter(0)  n = f32[2,2] negate(x)  y = f32[2,2] negate(n)  ROOT e = f32[2,2] sine(y) }"""

# Each with a part of what it prints.
WORKING = {
    "hlo-opt m.hlo --passes=algsimp,dce": "sine(%x)",
    "hlo-opt m.hlo --platform=cpu --xla_dump_to=dump --xla_dump_hlo_to_subfolder": "fusion(",
    "hlo-opt m.hlo --platform=cpu --stage=loops": "store",
    "hlo-opt m.hlo --platform=cuda --stage=hlo": "fusion(",
    "hlo-dump m.hlo": "negate",
    "hlo-dump m.hlo --view=cost": "sine",
    "hlo-dump m.hlo --view=memory": "eak",
    "hlo-dump m.hlo --view=html -o -": "<html",
    "hlo-diff m.hlo m.hlo --run": "",
    "isolate-hlo m.hlo --instruction_name=n": "negate",
    "run-hlo-module m.hlo --platform=interpreter --reference_platform= --print_literals": "f32[2,2]",
    "run-hlo-module m.hlo --platform=interpreter --reference_platform= --print_literals --timeout=60": "f32[2,2]",
    "hlo-bisect m.hlo --platform=interpreter --passes=algsimp --timeout=60": "",
}
REFUSED = [
    "run-hlo-module m.hlo --platform=cpu",
    "run-hlo-module m.hlo --platform=cpu --timeout=60",
    "run-hlo-module m.hlo --platform=cuda-sim",
    "hlo-opt m.hlo --platform=cpu --stage=asm",
    "hlo-opt m.hlo --platform=cuda --stage=ptx",
    "hlo-bisect m.hlo",
    "hlo-tune m.hlo -o tuned.json",
    "multihost-hlo-runner m.hlo",
    "ptx-opt m.hlo --arch=8.0",
    "hlo-pjrt -o plugin.so",
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, here, lines = tmp_path_factory.mktemp("bare"), Path(__file__).parent, [*WORKING, *REFUSED]
    (folder / "m.hlo").write_text(MODULE)
    command = [sys.executable, here / "without_machine_code.py", json.dumps([line.split() for line in lines])]
    environment = os.environ | {"PYTHONPATH": f"{here / 'bare'}{os.pathsep}{ROOT}"}
    output = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return dict(zip(lines, json.loads(output), strict=True))


def test_what_needs_no_machine_code_works_and_the_rest_gives_one_message(outcomes):
    for line, part in WORKING.items():
        status, text = outcomes[line]
        assert status == 0 and part in text, (line, text)
    for line in REFUSED:
        status, text = outcomes[line]
        assert status == 2 and text.count("error:") == 1 and re.search("machine code|only on Linux", text), (line, text)


def test_an_old_llvmlite_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", types.SimpleNamespace(__version__="0.45.1"))
    with pytest.raises(NoMachineCode, match=r"needs llvmlite 0\.\d+, and this Python has 0\.45\.1"):
        llvm_binding.llvmlite_version.__wrapped__()


def test_a_ban_on_executable_memory_is_named(monkeypatch):
    def refuse():
        raise PermissionError

    monkeypatch.setattr("llvmlite.binding.check_jit_execution", refuse)
    with pytest.raises(NoMachineCode, match="executable memory"):
        llvm_binding.require_jit.__wrapped__()


@pytest.mark.parametrize(
    ("system", "machine", "count"),
    [
        *[("linux", "x86_64", 1), ("linux", "aarch64", 1), ("darwin", "arm64", 1)],
        *[("linux", "ppc64le", 0), ("darwin", "x86_64", 0), ("win32", "AMD64", 0)],
    ],
)
def test_llvmlite_is_required_only_where_it_serves(system, machine, count):
    required = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    environment = {"sys_platform": system, "platform_machine": machine}
    major, minor = llvm_binding.RELEASE
    found = [x.specifier for x in required if x.name == "llvmlite" and x.marker.evaluate(environment)]
    assert found == [f">={major}.{minor},<{major}.{minor + 1}"] * count


def test_calls_that_some_system_lacks_are_all_in_one_package():
    calls = re.compile(
        r"""os\.(sysconf|sched_|register_at_fork|killpg|memfd|uname|pwrite|pread|getuid)|import (fcntl|resource)\b"""
        r"""|["']/(proc|sys)/|(import|from) llvmlite"""
    )
    package = ROOT / "hlo_tools"
    files = [x for x in package.rglob("*.py") if x.parent != package / "system" and x.name != "llvm_binding.py"]
    assert [x.name for x in files if calls.search(x.read_text())] == []
