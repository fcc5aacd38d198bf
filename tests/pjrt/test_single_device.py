"""JAX_PLATFORMS=hlo with one device. Each test is a program of this folder, which makes many checks."""

from tests.pjrt.children import check_program
from tests.support import needs_xla

pytestmark = needs_xla


def test_buffers_executables_and_errors():
    check_program("single_device_program.py")


def test_settings(tmp_path):
    check_program("settings_program.py", tmp_path)


def test_a_sample_of_the_harnesses_of_jax():
    check_program("harness_program.py", "0", "16", JAX_PLATFORMS="hlo,cpu")
