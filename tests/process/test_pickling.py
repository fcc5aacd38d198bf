"""Copies and pickles of executables."""

import copy
import pickle

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError, _sources
from hlo_tools.ir.snapshot import Snapshot, module_from
from hlo_tools.options import Options
from hlo_tools.passes.rewriting import Rules
from hlo_tools.platforms import cpu, program_cache
from hlo_tools.platforms.compiled import Compiler
from tests.support import TESTDATA

ADD = "ENTRY main { x = f32[2] parameter(0)  c = f32[2] constant({1, 2})  ROOT y = f32[2] add(x, c) }"
SUMMED = """add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main { x = f32[2] parameter(0)  ROOT y = f32[2] all-reduce(x), replica_groups={}, to_apply=add }"""
X = np.array([10, 20], np.float32)


def again(executable):
    return pickle.loads(pickle.dumps(executable))


@pytest.fixture
def builds(monkeypatch):
    """It gains an item for each program that is compiled."""
    seen, program = [], Compiler.program
    monkeypatch.setattr(Rules, "have_foreign", False)
    monkeypatch.setattr(Compiler, "program", lambda *args: seen.append(args) or program(*args))
    return seen


@pytest.mark.parametrize("platform", ["cpu", "interpreter", "cuda-sim"])
def test_copies_and_pickles_run_what_was_compiled(platform):
    executable = hlo_tools.compile(module := hlo_tools.parse(ADD), platform)
    module.entry.root = module.entry.parameters[0]
    for other in (copy.copy(executable), copy.deepcopy(executable), again(again(executable))):
        assert other.run([X])[0].tolist() == [11, 22] and other.temp_bytes == executable.temp_bytes


def test_machine_code_is_used_only_on_a_like_machine(builds, monkeypatch):
    data = pickle.dumps(hlo_tools.compile(hlo_tools.parse(ADD), options={"xla_cpu_enable_fast_math": True}))
    assert pickle.loads(data).run([X])[0].tolist() == [11, 22] and len(builds) == 1
    monkeypatch.setattr(program_cache.disk, "toolchain", lambda target: "another processor")
    assert pickle.loads(data).run([X])[0].tolist() == [11, 22] and len(builds) == 2
    assert builds[1][2].xla_cpu_enable_fast_math


def test_the_count_of_devices_stays_open():
    assert again(hlo_tools.compile(hlo_tools.parse(SUMMED))).run_devices([[X]] * 3)[2][0].tolist() == [30, 60]


def test_what_cannot_be_trusted_is_refused(monkeypatch):
    data = pickle.dumps(hlo_tools.compile(hlo_tools.parse(ADD), "interpreter"))
    with pytest.raises(HloError, match="damaged"):
        pickle.loads(data.replace(b"main", b"mean"))
    with pytest.raises(HloError, match="cannot be pickled"):
        pickle.dumps(cpu.PLATFORM.build(hlo_tools.parse(ADD), Options()))
    monkeypatch.setattr(_sources, "digest", lambda: "later")
    with pytest.raises(HloError, match="another version"):
        pickle.loads(data)


CHAIN = "".join(f"x{n + 1} = f32[] negate(x{n}), control-predecessors={{x0}}\n" for n in range(1500))
TEXTS = [(TESTDATA / "greedy_decode.hlo").read_text(), f"ENTRY e {{ x0 = f32[] constant(nan(0x123))\n{CHAIN} }}"]


@pytest.mark.parametrize("text", TEXTS, ids=["loops", "chain"])
def test_a_snapshot_loses_nothing(text):
    module = hlo_tools.parse(text)
    restored = module_from(Snapshot(module).to_bytes())
    hlo_tools.verify(restored)
    assert restored.to_text() == module.clone().to_text()
    assert [x.op for x in restored.instructions() if not x.op.callees] == [
        x.op for x in module.clone().instructions() if not x.op.callees
    ]
