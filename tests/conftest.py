"""What every test has in common."""

import importlib
import os
from pathlib import Path

import pytest

from tests.support import HAS_XLA

# Set on import, so that fixtures of any scope and child processes also keep out of the user's cache.
os.environ["HLO_TOOLS_CACHE"] = "off"
os.environ["HLO_TOOLS_PLUGINS"] = "off"  # nor should the plug-ins that the user has installed take part

# The loop IR verifier checks every function that a test builds, in this process and in its children.
STARTUP = Path(__file__).parent / "startup"
importlib.import_module("tests.startup.sitecustomize")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))


def pytest_runtest_setup(item):
    if not HAS_XLA and any(not mark.kwargs.get("optional") for mark in item.iter_markers("jax")):
        pytest.skip("needs the xla extra")
