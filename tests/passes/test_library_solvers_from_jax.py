"""What JAX lowers for each kind of device must give the results that JAX gets on the CPU."""

import numpy as np
import pytest

import hlo_tools
from tests.support import needs_xla

jax = pytest.importorskip("jax", reason="needs the xla extra")
pytestmark = needs_xla
jnp, linalg = jax.numpy, jax.lax.linalg

A = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)


def everywhere(a):
    """The signs of vectors are open, so only their sizes are compared."""
    values, vectors = jnp.linalg.eigh(a)
    return linalg.lu(a[:, :3]), jnp.linalg.qr(a), values, abs(vectors), jax.lax.approx_max_k(a, 2)


def not_on_a_tpu(a):
    band = a[:, 0].at[:, 0].set(0), a[:, 1] + 5, a[:, 2].at[:, -1].set(0)
    return (
        jax.tree.map(abs, linalg.svd(a[:, :3], full_matrices=False, algorithm=linalg.SvdAlgorithm.QR)),
        linalg.cholesky(a + 5 * jnp.eye(4)),
        linalg.tridiagonal(a, lower=False),
        linalg.tridiagonal_solve(*band, a),
        linalg.ormqr(a, a[:, 0], a, left=False, transpose=True),
        linalg.qr(a, pivoting=True),
        linalg.eig(a),
        jax.lax.lgamma(a),
    )


def lowered(function, device):
    return hlo_tools.parse(jax.jit(function).trace(A).lower(lowering_platforms=(device,)).as_text())


@pytest.mark.parametrize(
    ("function", "device", "platform"),
    [(everywhere, "rocm", "xla"), (everywhere, "tpu", "interpreter"), (not_on_a_tpu, "cuda", "interpreter")],
)
def test_a_lowering_gives_the_results_of_the_cpu(function, device, platform):
    found = hlo_tools.compile(lowered(function, device), platform=platform).run([A])
    for x, y in zip(found, jax.tree.leaves(jax.jit(function)(A)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


def test_eigenvectors_have_the_signs_of_the_expansion_of_xla():
    module = lowered(lambda a: linalg.eigh(a + 1j * a[::-1], sort_eigenvalues=False), "tpu")
    assert 'target="Eigh"' in module.to_text()
    ours, theirs = (hlo_tools.compile(module, platform=name).run([A]) for name in ("interpreter", "xla"))
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4)


def test_xla_gets_our_lgamma_only_if_its_jaxlib_has_none():
    from jaxlib import xla_client

    module = hlo_tools.parse("""
    HloModule m
    ENTRY main {
      x = f32[2] parameter(0)
      ROOT y = f32[2] custom-call(x), custom_call_target="cpu_lgamma_ffi", api_version=API_VERSION_TYPED_FFI
    }""")
    executable = hlo_tools.compile(module, platform="xla")
    np.testing.assert_allclose(executable.run([np.float32([3, 5])])[0], np.log([2, 24]), rtol=1e-6)
    is_expanded = any("cpu_lgamma_ffi" in remark for remark in executable.remarks)
    assert is_expanded != ("cpu_lgamma_ffi" in xla_client.custom_call_targets("cpu"))
