"""JAX_PLATFORMS=hlo with one device. Each test is a program of this folder, which makes many checks."""

import runpy
import sys

from tests.pjrt.children import check_program, run_program
from tests.support import ROOT, needs_xla

pytestmark = needs_xla


def test_buffers_executables_and_errors():
    check_program("single_device_program.py")


def test_compiling_while_python_exits():
    assert run_program("late_program.py") == "[1, 2, 3]\n"


def test_other_plugins_stay_visible_with_a_jax_whose_private_modules_have_moved(tmp_path, monkeypatch):
    (tmp_path / "jax_plugins").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "jax._src", None)
    names = runpy.run_path(ROOT / "jax_plugins/__init__.py", {"__path__": []}, "jax_plugins")
    assert str(tmp_path / "jax_plugins") in names["__path__"]


def test_settings(tmp_path):
    check_program("settings_program.py", tmp_path)


def test_a_sample_of_the_harnesses_of_jax():
    check_program("harness_program.py", "0", "16", JAX_PLATFORMS="hlo,cpu")
