"""Where the project's files are, and which extras are installed."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TESTDATA = ROOT / "testdata"

HAS_XLA = importlib.util.find_spec("jax") is not None
# `make test-newest-jax` runs the tests that have either mark. Those with the first are skipped without jax.
needs_xla = pytest.mark.jax
uses_xla_if_there = pytest.mark.jax(optional=True)

MPIEXEC = shutil.which("mpiexec.gforker", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpich")
