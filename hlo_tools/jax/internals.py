"""All the private names of jax that the bridge needs. They are tested with the oldest and the newest jax."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
from jax._src import api_util, config, core, dispatch, effects, sharding_impls, source_info_util
from jax._src.interpreters import ad, batching, mlir
from jax._src.random import prng
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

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


def host_callbacks(lowered: Any) -> list[Callable[..., Any]]:
    """The functions behind the module's callbacks, by their index."""
    return list(lowered._lowering.compile_args["host_callbacks"])


def has_ordered_effects(lowered: Any) -> bool:
    return bool(lowered._lowering.compile_args["ordered_effects"])


def check_special_values(name: str, results: Sequence[Array], run_unjitted: Callable[[], object]) -> None:
    """Under `jax_debug_nans` or `jax_debug_infs`, raise FloatingPointError as `jax.jit` does, from the operation."""
    try:
        dispatch.check_special(name, results)  # type: ignore[arg-type, unused-ignore]
    except api_util.InternalFloatingPointError as error:
        api_util.maybe_recursive_nan_check(error, run_unjitted, (), {})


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


class _ModuleEffect(effects.Effect):
    """It keeps JAX from dropping the call of a module that has side effects."""


_EFFECTS = frozenset({_ModuleEffect()})
for _allowed in ("lowerable", "control_flow_allowed", "remat_allowed", "custom_derivatives_allowed"):
    getattr(effects, f"{_allowed}_effects").add_type(_ModuleEffect)


def stablehlo_primitive(name: str, batched: Callable[..., Any], jvp: Callable[..., Any]) -> Any:
    """Its parameter `module` has the `text` of a module, the shapes of its `results`, and `has_side_effect`."""
    primitive: Any = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(dispatch.apply_primitive, primitive))
    primitive.def_effectful_abstract_eval(_result_types)
    batching.primitive_batchers[primitive], ad.primitive_jvps[primitive] = batched, jvp
    mlir.register_lowering(primitive, _call_merged)
    return primitive


def _result_types(*operands: Any, module: Any) -> tuple[list[Any], Any]:
    types = [core.ShapedArray(x.dims, x.dtype) for x in module.results]  # type: ignore[no-untyped-call, unused-ignore]
    return types, _EFFECTS if module.has_side_effect else core.no_effects


def _call_merged(context: Any, *operands: Any, module: Any) -> Any:
    outer, inner = context.module_context, ir.Module.parse(module.text)
    main: Any = ir.SymbolTable(inner.operation)["main"]
    for placement in {"arg_attrs", "res_attrs"}.intersection(main.attributes):  # they describe a whole program
        del main.attributes[placement]
    types = main.type.results
    symbol = mlir.merge_mlir_modules(outer.module, module.__name__, inner, dst_symtab=outer.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(symbol), list(operands)).results
