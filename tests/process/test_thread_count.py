"""Who decides how many threads there are, and that no result depends on it."""

import math
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError
from hlo_tools.backend.llvm import machines
from hlo_tools.runtime import thread_count
from hlo_tools.runtime.host import blas_threads
from hlo_tools.system import SYSTEM
from hlo_tools.system.cgroups import cpu_quota
from tests.commands import invoke
from tests.support import TESTDATA

VARIABLES = ("HLO_TOOLS_THREADS", "PJRT_NPROC", "NPROC")
SUMS = """add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[384,384] parameter(0)
  square = f32[384,384] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  zero = f32[] constant(0)
  total = f32[] reduce(square, zero), dimensions={0,1}, to_apply=add
  ROOT both = tuple(square, total)
}"""
X = np.random.default_rng(0).normal(size=(384, 384)).astype(np.float32)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("values", "quota", "count"),
    [
        (("", "", ""), math.inf, 8),
        (("", "", ""), 2.5, 3),
        (("", "", ""), 0.1, 1),
        (("", "", ""), 64, 8),
        (("12", "4", "5"), 2, 12),
        (("", "4", "5"), 2, 4),
        (("", "", "5"), 2, 5),
        (("", "0", ""), 2, 1),
        (("", "", "-j4"), 2, 2),
    ],
)
def test_the_first_source_that_is_set_decides(monkeypatch, values, quota, count):
    monkeypatch.setattr(SYSTEM, "core_count", lambda: 8)
    monkeypatch.setattr(thread_count, "_cpu_quota", lambda: quota)
    for name, value in zip(VARIABLES, values, strict=True):
        monkeypatch.setenv(name, value)
    assert thread_count.allowed_threads() == count


@pytest.mark.parametrize(
    "setting", [*(f"HLO_TOOLS_THREADS={x}" for x in ("0", "-1", "2.5", "99999")), "PJRT_NPROC=all"]
)
def test_a_bad_count_is_an_error(monkeypatch, setting):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(HloError, match=f"{name} must be a number.*{value}"):
        hlo_tools.compile(hlo_tools.parse(SUMS))
    assert name in invoke(["run-hlo-module", "--platform=cpu", str(TESTDATA / "softmax_bf16.hlo")], status=2).stderr


def test_workers_divide_the_threads_but_keep_the_schedules(monkeypatch):
    monkeypatch.setenv("HLO_TOOLS_THREADS", "7")
    monkeypatch.setattr(thread_count, "_share", thread_count._share)
    for jobs, each in ((1, 7), (3, 2), (9, 1)):
        thread_count.share_cores(jobs)
        assert (thread_count.thread_count(), thread_count.allowed_threads()) == (each, 7)


V1 = {"a/b/cpu.cfs_quota_us": "-1", "a/b/cpu.cfs_period_us": "100", "a/cpu.cfs_quota_us": "150"}
V1["a/cpu.cfs_period_us"] = "100"


@pytest.mark.parametrize(
    ("group", "root", "kind", "files", "quota"),
    [
        ("0::/", "/", "cgroup2 none rw", {"cpu.max": "200 100"}, 2),
        ("0::/a/b", "/", "cgroup2 none rw", {"a/b/cpu.max": "max 100", "a/cpu.max": "50 100", "cpu.max": "9 1"}, 0.5),
        ("0::/a", "/", "cgroup2 none rw", {"a/cpu.max": "max 100", "other/cpu.max": "1 100"}, math.inf),
        ("0::/../a", "/", "cgroup2 none rw", {"cpu.max": "1 100"}, math.inf),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a/b", "/", "cgroup none rw,cpu,cpuacct", V1, 1.5),
        ("2:cpu:/docker/1/a/b", "/docker/1", "cgroup none rw,cpu", V1, 1.5),
        ("2:cpu:/a/b", "/", "cgroup none rw,cpuset", V1, math.inf),
        ("0::/", "/", "cgroup2 none rw", {"cpu.max": "1 0"}, math.inf),
        ("nonsense", "/", "cgroup2 none rw", {"cpu.max": "1 1"}, math.inf),
    ],
)
def test_the_quota_is_the_least_up_to_the_root(tmp_path, group, root, kind, files, quota):
    for name, text in files.items():
        (path := tmp_path / "c group" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(f"9 8 0:1 {root} {tmp_path}/c\\040group rw shared:4 - {kind}\n")
    assert cpu_quota(tmp_path) == quota
    assert cpu_quota(tmp_path / "missing") == math.inf


def test_without_eigen_threads_one_thread_compiles_and_runs(monkeypatch):
    monkeypatch.setenv("HLO_TOOLS_THREADS", "5")
    usual, threads, generate = hlo_tools.compile(hlo_tools.parse(SUMS)), set(), machines.generate
    monkeypatch.setattr(machines, "generate", lambda *x, **y: threads.add(threading.get_ident()) or generate(*x, **y))
    serial = hlo_tools.compile(hlo_tools.parse(SUMS), options={"xla_cpu_multi_thread_eigen": False})
    assert threads == {threading.get_ident()} and usual.executor.pool() and not serial.executor.pool()
    assert [x.tobytes() for x in serial.run([X])] == [x.tobytes() for x in usual.run([X])]


@pytest.mark.parametrize(("flag", "count"), [("true", 3), ("false", 1)])
def test_a_command_limits_the_blas_of_the_interpreter(monkeypatch, flag, count):
    counts = []
    monkeypatch.setenv("HLO_TOOLS_THREADS", "3")
    monkeypatch.setattr(blas_threads, "_is_serial", False)
    monkeypatch.setattr(blas_threads, "_controls", lambda path: (lambda: 8, lambda n: counts.append((path, n))))
    invoke(
        ["run-hlo-module", "--platform=interpreter", f"--xla_cpu_multi_thread_eigen={flag}"],
        "ENTRY e { x = s32[] parameter(0) }",
    )
    assert (sys.modules[blas_threads.NUMPY].__file__, count) in counts


COUNTING = f"""
import os, numpy as np, hlo_tools
from hlo_tools.runtime.host import blas_threads
def count(): return len(os.listdir("/proc/self/task"))
executable, before = hlo_tools.compile(hlo_tools.parse({SUMS!r})), count()
executable.executor.pool()
print(count() - before + 1)
import scipy.linalg
read, write = blas_threads._controls(scipy.linalg.cython_lapack.__file__)
write(8)
hlo_tools.compile(hlo_tools.parse("c = f32[99,99] cholesky(f32[99,99] x)"))
print(read())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_pool_and_lapack_have_as_many_threads_as_asked():
    environment = os.environ | {"NPROC": "3"}
    assert subprocess.check_output([sys.executable, "-c", COUNTING], env=environment).split() == [b"3", b"3"]
