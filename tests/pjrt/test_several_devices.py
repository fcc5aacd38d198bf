"""The plugin with four devices: in one process, and in two under mpiexec, which talk through memory and loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hlo_tools.formats.jax_version import has_jaxlib
from tests.support import MPIEXEC, ROOT, needs_mpi, needs_xla

pytestmark = needs_xla


def run(*launcher, **variables):
    settings = {"JAX_PLATFORMS": "hlo", "UCX_TLS": "self,sm", "FI_PROVIDER": "shm", "OPENBLAS_NUM_THREADS": "1"}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    line = [*launcher, sys.executable, Path(__file__).with_name("sharded_program.py")]
    done = subprocess.run(line, env=os.environ | settings | variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def in_one_process():
    return run(XLA_FLAGS="--xla_force_host_platform_device_count=4")


def test_one_process(in_one_process):
    rng = np.random.default_rng(0)
    w, x = rng.random((8, 4), np.float32), rng.random((6, 8), np.float32)
    losses = [np.mean((x @ weights) ** 2) for weights in (w, w - x.T @ (x @ w) / 96)]
    expected = {"ids": [0, 1, 2, 3], "own": 4, "shard": [8, 2], "terms": [1, 4], "copy": [3]}
    expected |= {"all-reduces": 2, "donated": has_jaxlib("0.12.2")}  # from then on, on XLA:CPU too
    assert in_one_process == expected | {"losses": pytest.approx(losses, rel=1e-5)}


@needs_mpi
def test_two_processes_give_the_same_loss(in_one_process):
    found = run(MPIEXEC, "-n", "2", JAX_NUM_CPU_DEVICES="2")
    assert "process 1 has ended" in found.pop("error")
    expected = {"ids": [0, 1, 2048, 2049], "own": 2, "shard": [8, 2], "alone": [3, 8]}
    assert found == expected | {"losses": in_one_process["losses"]}
