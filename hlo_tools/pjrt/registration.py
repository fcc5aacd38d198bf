"""Making the plugin JAX's backend `hlo`.

These tests of JAX 0.10.2, with one generated case each and mpmath 1.3.0, are known to pass only on XLA:CPU:

- `testFailureOnComplexPlane_sign_complex64` expects an inaccurate result.
- `testSuccessOnComplexPlane_tan_complex64` expects NaN as the imaginary part of tan(inf + 0i). Ours is 0, as in C.
- `test_near_singular_inverse` expects f32 subnormals to be flushed to zero.
- Four tests of `Layout.AUTO` expect a transposed result to get the transposed layout, which here would cost a copy.
- `test_xla_metadata_call_inlineable` looks for an attribute on a call that we inline.
- `test_jit_lower_compile_with_compiler_options_invalid` expects an error for an option that only XLA knows.
"""

from __future__ import annotations

import ctypes
import os
from functools import cache
from typing import Any

from jax._src import config, distributed, xla_bridge
from jaxlib import xla_client

from hlo_tools.formats.jax_version import require_jax
from hlo_tools.pjrt.startup import start

NAME = "hlo"
_CAPSULE_NAME = b"pjrt_c_api"  # a capsule points to its name, so this must stay


def register() -> None:
    """JAX only logs an exception from here, so all that can fail waits until it makes the client."""
    xla_bridge.register_backend_factory(NAME, _make_client, priority=400, fail_quietly=False)


@cache
def _load() -> None:
    require_jax("JAX_PLATFORMS=hlo")
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_void_p)
    capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(start(), _CAPSULE_NAME, None)
    xla_client.load_pjrt_plugin_with_c_api(NAME, capsule)
    xla_client.initialize_pjrt_plugin(NAME)
    from hlo_tools.pjrt import workarounds

    workarounds.install()


def _make_client() -> Any:
    _load()
    from hlo_tools.pjrt.ffi import serve_jax

    serve_jax()
    options, job = {"cpu_device_count": _device_count()}, distributed.global_state
    if job.client:
        options |= {"node_id": job.process_id, "num_nodes": job.num_processes}
    # The processes find one another through MPI. Given JAX's coordinator, jaxlib would go on polling it at exit.
    client = xla_client.make_c_api_client(NAME, options, None)
    if "cpu" not in (config.jax_platforms.value or "").split(","):
        xla_bridge._backends["cpu"] = client  # for `jax.devices("cpu")`, which callbacks use
    return client


def _device_count() -> int:
    from hlo_tools.formats.flag_text import from_environment

    if (count := xla_bridge.num_cpu_devices.value) >= 0:
        return int(count)
    return int(from_environment(os.environ.get("XLA_FLAGS", "")).get("xla_force_host_platform_device_count", 1))
