"""The custom-call targets of the installed jaxlib, held against our tables, so that a new one is named at once."""

import pytest

import hlo_tools
from hlo_tools.interpreter.calls import BUILT_IN_TARGETS
from hlo_tools.passes.library.table import expansions
from hlo_tools.runtime.host.callbacks import is_callback
from hlo_tools.runtime.host.libraries import TARGETS
from tests.support import needs_xla

jax = pytest.importorskip("jax", reason="needs the xla extra")
pytestmark = needs_xla

# Targets that do not run, each with the reason why that is no fault.
_CALLBACK = "it calls a Python function that no dump holds; a run skips it, or stops with an error that says so"
HARMLESS = {
    "xla_buffer_python_cpu_callback": _CALLBACK,
    "xla_ffi_partitioned_python_cpu_callback": _CALLBACK,
    "xla_ffi_python_cpu_callback": _CALLBACK,
}


@pytest.fixture(scope="module")
def registered():
    """Importing a part of JAX registers its kernels, and starting the backend hands them to XLA."""
    import jax.experimental.sparse
    from jaxlib import xla_client

    jax.devices("cpu")
    targets = set(xla_client.custom_call_targets("cpu"))
    assert {"lapack_sgetrf_ffi", "cpu_csr_sparse_dense_ffi"} <= targets, "jaxlib lists its targets in another way"
    return targets


def unhandled(targets):
    return sorted(set(targets) - {*BUILT_IN_TARGETS, *TARGETS, *expansions(), *HARMLESS})


def test_each_cpu_target_is_handled_or_harmless(registered):
    assert not (names := unhandled(registered)), f"jax {jax.__version__} has targets that we lack: {', '.join(names)}"


def test_so_is_each_kernel_that_jax_export_promises_to_keep():
    from jax._src.export import _export

    assert unhandled([*_export._CPU_FFI_KERNELS, *_export._GPU_FFI_KERNELS]) == []


def test_a_new_target_would_be_named(registered):
    assert "cpu_novel_ffi" in unhandled(registered | {"cpu_novel_ffi"})


@pytest.mark.parametrize("target", [name for name, reason in HARMLESS.items() if reason is _CALLBACK])
def test_callbacks_are_known_as_such(target, registered):
    module = hlo_tools.parse(f'HloModule m\nENTRY main {{ ROOT c = () custom-call(), custom_call_target="{target}" }}')
    assert target in registered
    assert is_callback(module.entry.root)
