"""Whole compilations on disk: a hit runs no pass, and any difference that matters is a miss."""

import dataclasses
import gc
import importlib.util
import os
import shutil
import sys
import time

import numpy as np
import pytest

import hlo_tools
from hlo_tools import _sources
from hlo_tools._tuning import promote_young_objects
from hlo_tools.backend.llvm import assembler
from hlo_tools.options import Options
from hlo_tools.passes import driver, registry
from hlo_tools.platforms import cpu as platform
from hlo_tools.platforms import program_cache
from hlo_tools.platforms.cpu import PLATFORM
from hlo_tools.runtime.cpu import linker

MIXED = """ENTRY main {
  x = f32[64,64] parameter(0)
  c = f32[2,2] constant({{4, 2}, {2, 10}})
  square = f32[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  corner = f32[2,2] slice(square), slice={[0:2], [0:2]}
  sum = f32[2,2] add(corner, c)
  factor = f32[2,2] cholesky(sum), lower=true
  ROOT all = (f32[2,2], f32[64,64], f32[64,64]) tuple(factor, square, x)
}"""
X = np.eye(64, dtype=np.float32)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """It gains an item each time that the passes run."""
    monkeypatch.setenv("HLO_TOOLS_CACHE", str(tmp_path))
    monkeypatch.setattr(_sources, "digest", lambda: "as imported")  # even if a file is edited meanwhile
    calls, run = [], driver.run_pipeline
    monkeypatch.setattr(driver, "run_pipeline", lambda *args: calls.append(args) or run(*args))
    return calls


def compiled(text=MIXED, **options):
    return hlo_tools.compile(hlo_tools.parse(text), options=options)


def test_a_hit_has_the_kernels_routines_constants_and_host_steps(builds, monkeypatch):
    first = compiled()
    monkeypatch.setattr(assembler, "_routine_objects", {})
    monkeypatch.setattr(linker, "_routines", {})
    second = compiled()
    assert (len(builds), second.temp_bytes) == (1, first.temp_bytes)
    factor, square, same = second.run([X])
    np.testing.assert_allclose(factor, np.linalg.cholesky([[5, 2], [2, 11]]), rtol=1e-6)
    np.testing.assert_array_equal([square, same], [X, X])


def test_a_hit_takes_dynamic_arguments(builds):
    text = "ENTRY main {\nx = s32[<=4] parameter(0)\nROOT y = s32[<=4] negate(x)\n}"
    assert [compiled(text).run([np.int32([1, 2])])[0].tolist() for _ in range(2)] == [[-1, -2]] * 2
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [("10}", "11}"), ("add(corner, c)", "add(c, c)"), ("=true", "=false"), ("x = f32[64,64]", "x = f32[64,64]{0,1}")],
)
def test_another_module_has_another_key(old, new):
    keys = [program_cache._key(hlo_tools.parse(text), Options()) for text in (MIXED, MIXED, MIXED.replace(old, new))]
    assert keys[0] == keys[1] != keys[2]


def test_other_options_another_compiler_and_observers_miss(builds, monkeypatch):
    compiled()
    compiled(xla_disable_hlo_passes="algsimp")
    PLATFORM.build(hlo_tools.parse(MIXED), Options(), [driver.Observer()])
    monkeypatch.setattr(_sources, "digest", lambda: "edited")
    compiled()
    assert len(builds) == 4


def test_a_process_whose_source_has_changed_neither_reads_nor_writes(builds, monkeypatch, tmp_path):
    compiled()
    monkeypatch.setattr(_sources, "digest", lambda: None)
    compiled()
    compiled(xla_disable_hlo_passes="algsimp")
    assert (len(builds), len(list((tmp_path / "programs").iterdir()))) == (3, 1)


def test_the_digest_follows_the_source_until_that_changes_under_the_process(tmp_path):
    def imported():
        time.sleep(0.02)  # the clock of a file system is coarse
        spec = importlib.util.spec_from_file_location("copied", tmp_path / "_sources.py")
        spec.loader.exec_module(copied := importlib.util.module_from_spec(spec))
        time.sleep(0.02)
        return copied

    shutil.copy(_sources.__file__, tmp_path)
    before, old = imported().digest(), imported()
    (tmp_path / "upgraded.py").write_text("")
    os.utime(tmp_path / "upgraded.py", (0, 0))
    assert old.digest() is None
    assert len({None, before, imported().digest()}) == 3


def test_an_alias_and_an_instruction_set_miss(builds):
    body = "ENTRY main {\nx = s32[4] parameter(0)\nROOT y = s32[4] negate(x)\n}"
    compiled(f"HloModule m, input_output_alias={{ {{}}: (0, {{}}, may-alias) }}\n{body}")
    compiled(f"HloModule m\n{body}")
    compiled(f"HloModule m\n{body}", xla_cpu_max_isa="SSE4_2")
    compiled(f"HloModule m\n{body}", xla_cpu_max_isa="SSE4_2")
    assert len(builds) == 3


def test_other_caches_or_cores_are_a_miss(builds, monkeypatch):
    host = program_cache.target_of(Options())
    for changes in ({}, {}, {"l1_bytes": 1}, {"l2_bytes": 1}, {"cores": host.cores + 1}):
        monkeypatch.setattr(program_cache, "target_of", lambda isa, x=changes: dataclasses.replace(host, **x))
        compiled("ENTRY main {\nx = s32[4] parameter(0)\nROOT y = s32[4] negate(x)\n}")
    assert len(builds) == 4


def test_only_a_pass_in_the_pipeline_bypasses_the_cache(builds, monkeypatch):
    registry.all_passes()
    registry.all_passes()  # a pass that is first imported into the copy would be lost with it
    monkeypatch.setattr(registry, "_TABLE", dict(registry._TABLE))
    compiled()
    registry.module_pass("mine")(lambda module: None)
    compiled()
    assert len(builds) == 1
    extended = dataclasses.replace(platform.PLATFORM, pipeline=("mine", *platform.PLATFORM.pipeline))
    extended.build(hlo_tools.parse(MIXED), Options())
    assert len(builds) == 2


def test_a_damaged_program_is_a_miss(builds, tmp_path):
    compiled()
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    np.testing.assert_array_equal(compiled().run([X])[1], X)
    assert len(builds) == 2


def test_the_number_of_programs_is_bounded(builds, tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "_MAX_ENTRIES", 2)
    for number in range(4):
        compiled(f"ENTRY main {{\nROOT x = s32[] constant({number})\n}}")
    assert len(list((tmp_path / "programs").iterdir())) == 2


def test_the_bound_holds_although_the_folder_is_seldom_listed(builds, tmp_path, monkeypatch):
    trims, trim = [], program_cache._trim
    monkeypatch.setattr(program_cache, "_MAX_ENTRIES", 4)
    monkeypatch.setattr(program_cache, "_ROOM_SHARE", 2)
    monkeypatch.setattr(program_cache, "_trim", lambda *args: trims.append(trim(*args)))
    counts = []
    for number in range(7):
        compiled(f"ENTRY main {{\nROOT x = s32[] constant({number})\n}}")
        counts.append(len(list((tmp_path / "programs").iterdir())))
    assert counts == [1, 2, 3, 2, 3, 4, 2] and len(trims) == 3


def test_promoting_young_objects_thaws_nothing():
    gc.freeze()
    try:
        promote_young_objects()
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
    young = []
    promote_young_objects()
    assert not gc.get_freeze_count() and not any(x is young for x in gc.get_objects(0))


def test_compiling_leaves_the_settings_of_python_as_they_were():
    """It sets its own first, since an earlier compilation could have left those that this one leaves."""
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(777, 11, 12)
    sys.setswitchinterval(0.0078125)
    try:
        before = gc.get_threshold(), sys.getswitchinterval()
        compiled()
        assert (gc.get_threshold(), sys.getswitchinterval()) == before
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("disabled", ["", ",lapack-call-marker"], ids=["from native code", "from Python"])
def test_a_stored_program_calls_lapack(builds, disabled):
    options = {"xla_disable_hlo_passes": f"small-linear-algebra-marker{disabled}"}
    for _ in range(2):
        np.testing.assert_allclose(compiled(**options).run([X])[0] ** 2, [[5, 0], [0.8, 10.2]], rtol=1e-6)
    assert len(builds) == 1
