"""A module as a JAX function. Its StableHLO becomes a part of the program that calls it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlo_tools.analysis.devices import communicates, grid_of, is_partitioned
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import type_of
from hlo_tools.ir.verifier import verify
from hlo_tools.jax import internals
from hlo_tools.options import Options
from hlo_tools.passes.driver import run_pipeline
from hlo_tools.passes.stablehlo.export import stablehlo_text
from hlo_tools.platforms.callbacks import settle_callbacks
from hlo_tools.platforms.platform import check_runnable
from hlo_tools.platforms.xla.preparation import pass_static_arrays
from hlo_tools.runtime.host.callbacks import is_callback, reached_error


class ModuleFunction:
    """It is the parameter of its own primitive, and keeps nothing of the module that a later edit could change."""

    def __init__(self, module: Module) -> None:
        _check(module)
        parameters, self._result = module.entry.signature
        self.__name__, self._parameters = module.name, TupleShape(parameters).arrays()
        self.has_side_effect = module.entry.has_side_effect
        self.results = self._result.arrays()
        self.text = stablehlo_text(_portable(module), Options(), lambda warning: None)

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self, /, *args: Any) -> Any:
        leaves = jax.tree.leaves(args)
        if len(leaves) != len(self._parameters):
            hint = "give one array for each array of the parameters, depth first, in tuples or not"
            raise HloError(f"{self} takes {len(self._parameters)} array(s), but got {len(leaves)}", hint=hint)
        results = _PRIMITIVE.bind(*(self._conform(n, leaf) for n, leaf in enumerate(leaves)), module=self)
        # Under `shard_map`, the results differ between devices wherever any argument does.
        if varying := tuple({axis: None for leaf in leaves for axis in jax.typeof(leaf).manual_axis_type.varying}):
            results = jax.lax.pcast(results, varying, to="varying")
        return _nested(self._result, iter(results))

    def _conform(self, position: int, leaf: Any) -> Any:
        wanted, given = self._parameters[position], jax.typeof(leaf)
        hint = None
        if jax.dtypes.canonicalize_dtype(wanted.dtype) != wanted.dtype:
            hint = "JAX has 64-bit arrays only under jax_enable_x64"
        elif given.weak_type and jnp.result_type(leaf, wanted.dtype) == wanted.dtype and given.shape == wanted.dims:
            return jnp.asarray(leaf, wanted.dtype)  # such as a Python number
        elif given.dtype == wanted.dtype and given.shape == wanted.dims:
            return leaf
        found = isinstance(given.dtype, np.dtype) and type_of(given.dtype)
        problem = f"must be {wanted.without_layout()}, but is {found or given.dtype}[{','.join(map(str, given.shape))}]"
        raise HloError(f"argument {position} of {self} {problem}", hint=hint)


def _check(module: Module) -> None:
    if not isinstance(module, Module):
        raise HloError(f"a Module is needed, not a {type(module).__name__}", hint="hlo_tools.load reads one")
    verify(module)
    check_runnable(module)
    parameters, result = module.entry.signature
    for leaf in TupleShape((*parameters, result)).arrays():
        if leaf.dynamic:
            raise UnsupportedError(f"{module.name} takes or gives {leaf}, but JAX's arrays have static sizes")
    if grid_of(module).size > 1 and (communicates(module) or is_partitioned(module, Options())):
        raise UnsupportedError(f"{module.name} cannot run on fewer than its {grid_of(module).size} devices")


def _portable(module: Module) -> Module:
    """A copy for one device, from flat arrays to flat arrays, with no calls that only its first compiler knew."""
    module = module.clone()
    settle_callbacks(module)
    for instr in filter(is_callback, module.instructions()):  # its index would pick one of the caller's
        raise reached_error(instr)
    module.replica_count = module.num_partitions = 1
    run_pipeline(
        module, ["library-call-expander{strict=false}", "sharding-remover", "scaled-dot-rewriter", "dce"], Options()
    )
    pass_static_arrays(module)
    return module


def _nested(shape: Shape, arrays: Iterator[Any]) -> Any:
    """None stands for a token."""
    if isinstance(shape, TupleShape):
        return tuple(_nested(element, arrays) for element in shape.elements)
    return next(arrays) if isinstance(shape, ArrayShape) else None


def _batched(args: Sequence[Any], axes: Sequence[int | None], *, module: ModuleFunction) -> tuple[Any, list[int]]:
    """A module's sizes are fixed, so it is called in a loop."""

    def call(slices: Sequence[Any]) -> Any:
        return _PRIMITIVE.bind(*(y if x is None else x for x, y in zip(slices, args, strict=True)), module=module)

    mapped = [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True)]
    return jax.lax.map(call, mapped), [0] * len(module.results)


def _no_derivative(*values: object, module: ModuleFunction) -> None:
    raise UnsupportedError(f"{module} is a module, which JAX cannot differentiate", hint="wrap it in jax.custom_vjp")


_PRIMITIVE = internals.stablehlo_primitive("hlo_module", _batched, _no_derivative)
