"""`multihost-hlo-runner` under mpiexec. gforker starts the ranks on this machine, and they talk through its memory."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from hlo_tools.errors import HloError
from hlo_tools.runtime.distributed import envelopes
from hlo_tools.runtime.distributed.mpi import join
from tests.support import MPIEXEC, needs_mpi

# Ranks share the package's bytecode, even where Python is told to write none: compiling it is most of their work.
RANK = """import os, sys, numpy
sys.pycache_prefix, sys.dont_write_bytecode = os.environ["BYTECODE"], False
with open(f"pid.{os.environ['PMI_RANK']}", "w") as file:
    file.write(str(os.getpid()))
from hlo_tools.cli.multihost_hlo_runner import main
main()"""
SHARDED = """HloModule sharded, num_partitions=4
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[6,64] parameter(0), sharding={devices=[1,4]<=[4]}
  w = f32[64,8] parameter(1), sharding={devices=[4,1]<=[4]}
  z = f16[8,4] parameter(2), sharding={devices=[4,1]<=[4]}
  y = f32[6,8] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  tall = f32[4,100000] parameter(3), sharding={devices=[4,1]<=[4]}  zero = f32[] constant(0)
  long = f32[100000] reduce(tall, zero), dimensions={0}, to_apply=add, sharding={replicated}
  some = f32[10] slice(long), slice={[0:100000:10000]}
  ROOT out = (f32[10], f32[6,8], f16[8,4], f32[64,8]) tuple(some, y, z, w),
    sharding={{replicated}, {replicated}, {devices=[1,4]<=[4]}, {devices=[1,4]<=[4]}}
}"""
# Device 0 takes one branch and device 1 the other.
BRANCHES = """HloModule branches, replica_count=2
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
first { x = f32[] parameter(0)  ROOT sum = f32[] all-reduce(x), replica_groups={}, to_apply=add }
second { x = f32[] parameter(0)  ROOT other = f32[] OTHER }
ENTRY main { x = f32[] parameter(0)  id = u32[] replica-id()  i = s32[] convert(id)
  ROOT y = f32[] conditional(i, x, x), branch_computations={first, second} }"""


@pytest.fixture
def start(tmp_path, tmp_path_factory, request):
    """Starts a job in the test's folder. Whatever is left of it at the end is killed."""
    jobs = []
    settings = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm", "HLO_TOOLS_CACHE": "off", "XLA_FLAGS": ""}
    settings["BYTECODE"] = str(tmp_path_factory.getbasetemp() / "bytecode")
    settings["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin in every rank
    path = os.pathsep.join([str(request.config.rootpath), os.environ["PYTHONPATH"]])
    environment = {**os.environ, **settings, "PYTHONPATH": path}

    def start(tasks, module, flags):
        (tmp_path / "m.hlo").write_text(module)
        line = [MPIEXEC, "-n", str(tasks), sys.executable, "-c", RANK, "m.hlo", *flags.split()]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        jobs.append(subprocess.Popen(line, cwd=tmp_path, env=environment, text=True, start_new_session=True, **pipes))
        return jobs[-1]

    yield start
    for job in jobs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.communicate()


def results(folder):
    return {re.sub(r"task_\d+\.", "", path.name): path.read_text() for path in Path(folder).iterdir()}


@needs_mpi
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("collective-permute(x), source_target_pairs={{0,1}}", r"deadlock.*0 at all-reduce.*1 at collective-permute"),
        ("negate(x)", "deadlock.*device 1 at the end of the module"),
    ],
    ids=["mismatched", "ended"],
)
def test_a_deadlock_across_tasks_is_an_error(start, other, message):
    job = start(2, BRANCHES.replace("OTHER", other), "--platform=interpreter")
    assert re.search(message, job.communicate(timeout=120)[0], re.DOTALL)
    assert job.returncode != 0


@needs_mpi
def test_an_error_in_one_task_ends_the_job(start, tmp_path):
    (tmp_path / "p.task_1.device_1.literal_0.txt").mkdir()
    module = "HloModule m, replica_count=2\nENTRY main { ROOT id = u32[] replica-id() }"
    job = start(2, module, "--platform=interpreter --dump_output_literal_to=p.txt")
    assert "task 1 of 2: error: cannot write" in job.communicate(timeout=120)[0]
    assert job.returncode != 0


@needs_mpi
def test_killing_one_task_ends_the_job(start, tmp_path):
    module = BRANCHES.replace("{first, second}", "{first, first}").replace("OTHER", "negate(x)")
    job = start(2, module, "--platform=interpreter --num_repeats=1000000000 --profile_execution")
    assert any("repeat=1" in line for line in job.stdout)
    survivor, victim = (int((tmp_path / f"pid.{task}").read_text()) for task in range(2))
    os.kill(victim, signal.SIGKILL)
    job.communicate(timeout=60)
    assert job.returncode != 0
    with pytest.raises(ProcessLookupError):
        for _ in range(100):
            os.kill(survivor, 0)
            time.sleep(0.1)


@needs_mpi
@pytest.mark.parametrize(("tasks", "platform"), [(2, "cpu"), (4, "interpreter")])
def test_results_do_not_depend_on_the_number_of_tasks(shell, start, tasks, platform):
    job = start(tasks, SHARDED, f"--platform={platform} --num_repeats=3 --dump_output_literal_to=many/p.txt")
    assert job.communicate(timeout=120)[0] == "** Running m.hlo **\n"
    assert job.returncode == 0
    shell(f"multihost-hlo-runner m.hlo --platform={platform} --dump_output_literal_to=one/p.txt")
    assert results("many") == results("one")
    owners = sorted(path.name for path in Path("many").glob("*literal_0.txt"))
    assert owners == [f"p.task_{device * tasks // 4}.device_{device}.literal_0.txt" for device in range(4)]


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_arrays_of_any_type_travel_as_raw_buffers(dtype):
    x = (np.arange(6000).reshape(2, -1) % 7).astype(dtype)
    parcel = [x, x[:, ::2], x[1, 1, ...], x[1, 1], x[:0]]
    envelope, buffers = envelopes.pack({"arrays": parcel, "others": (b"\xff", "\udcff", None)})
    assert len(envelope) < 1000
    assert np.shares_memory(buffers[0], x)
    received = envelopes.unpack(envelope, lambda buffer: np.copyto(buffer, buffers.pop(0)))
    assert received["others"] == [b"\xff", "\udcff", None]
    for y, z in zip(received["arrays"], parcel, strict=True):
        assert (y.dtype, y.shape, y.tobytes()) == (z.dtype, z.shape, z.tobytes())


@pytest.mark.parametrize("value", [np.array([print]), print])
def test_objects_do_not_travel(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        envelopes.pack(value)


def test_a_launcher_without_mpi4py_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert join({}).tasks == join({"PMI_SIZE": "1", "PMI_RANK": "0"}).tasks == 1
    with pytest.raises(HloError, match=r"hlo_tools\[mpi\]"):
        join({"OMPI_COMM_WORLD_SIZE": "2"})
