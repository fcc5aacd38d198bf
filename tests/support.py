"""Where the project's files are, and which extras are installed."""

import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TESTDATA = ROOT / "testdata"

HAS_XLA = importlib.util.find_spec("jax") is not None
# `make test-newest-jax` runs the tests that have either mark. Those with the first are skipped without jax.
needs_xla = pytest.mark.jax
uses_xla_if_there = pytest.mark.jax(optional=True)
