"""What every test has in common."""

import collections
import importlib
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """The oldest ml_dtypes lacks the newest element types."""
    try:
        return (yield)
    except Exception as error:
        if getattr(error, "hint", None) == "upgrade ml_dtypes":
            pytest.skip(error.message)
        raise


@pytest.fixture(scope="session")
def ffi_library(tmp_path_factory):
    """The handlers of ffi_handlers.cc. A test that takes it needs the mark `needs_xla`."""
    if not shutil.which("c++") or sys.platform != "linux":
        pytest.skip("needs Linux and a C++ compiler")
    headers = Path(importlib.util.find_spec("jaxlib").submodule_search_locations[0], "include")
    source, library = Path(__file__).with_name("ffi_handlers.cc"), tmp_path_factory.mktemp("ffi") / "libhandlers.so"
    subprocess.run(["c++", "-std=c++17", "-w", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
    return library


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run only every Nth case of each test function")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    counters = collections.defaultdict(itertools.count)
    items[:] = [x for x in items if next(counters[x.nodeid.partition("[")[0]]) % config.getoption("every") == 0]
