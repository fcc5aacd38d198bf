"""All the private names of jax that the bridge needs. They are tested with the oldest and the newest jax."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax._src import config, core, sharding_impls, source_info_util
from jax._src.random import prng
from jaxlib import xla_client

from hlo_tools.ir.types import Array

source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)  # our frames are not the user's source lines

_put: Any = xla_client.batched_device_put  # type: ignore[attr-defined, unused-ignore]

# The class of such shardings, whose public name is deprecated.
SINGLE_DEVICE: type = sharding_impls.SingleDeviceSharding
# All the settings that tracing depends on, such as x64 and the mesh.
trace_context: Callable[[], Hashable] = config.trace_context
# Whether no transformation is being applied.
is_outermost: Callable[[], bool] = core.trace_state_clean


def is_jit_disabled() -> bool:
    return bool(config.disable_jit.value)


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Positions and names. JAX has completed each from the other."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def hoisted_constants(lowered: Any) -> list[Any]:
    """Closed-over arrays that the module takes before its arguments."""
    return list(lowered._lowering.const_args)


def result_types(lowered: Any) -> list[Any]:
    return list(lowered._lowering.compile_args["global_out_avals"])


def key_data(keys: Any) -> Any:
    return keys._base_array


def key_maker(aval: Any) -> Callable[[Array], Any]:
    make_data, implementation = array_maker(core.physical_aval(aval)), aval.dtype._impl
    return lambda data: prng.PRNGKeyArray(implementation, make_data(data))


def array_maker(aval: Any) -> Callable[[Array], Any]:
    """A way to wrap results as uncommitted CPU arrays. Unlike `device_put` it keeps weak types, and is far quicker."""
    device = jax.local_devices(backend="cpu")[0]
    sharding = jax.sharding.make_single_device_sharding(device)  # type: ignore[no-untyped-call, unused-ignore]
    unsharded = core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)  # type: ignore[no-untyped-call, unused-ignore]
    return lambda array: _put(unsharded, sharding, [array], [device], False, enable_x64=True)
