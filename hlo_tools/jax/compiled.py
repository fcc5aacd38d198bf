"""A function compiled for one signature: JAX's values in, a run, JAX's values out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.jax import internals, lowering
from hlo_tools.options import Options
from hlo_tools.platforms.platform import Platform
from hlo_tools.plugins.jaxlib_callbacks import CallbackError, JaxCallbacks
from hlo_tools.runtime.feeds import Feeds, RunContext


class CompiledFunction:
    def __init__(self, lowered: Any, leaves: Sequence[Any], platform: Platform, options: Options) -> None:
        module = lowering.module_of(lowered)
        self._tree = lowered.out_tree
        functions = internals.host_callbacks(lowered)
        self._check(module, platform, bool(functions))
        self._name, self._callbacks = module.name, JaxCallbacks(functions) if functions else None
        self._is_ordered = internals.has_ordered_effects(lowered)
        self._constants = [_reader(x)(x) for x in internals.hoisted_constants(lowered)]
        self._readers = [_reader(leaf) for leaf in leaves]
        self._donated = [n for n, info in enumerate(jax.tree.leaves(lowered.args_info)) if info.donated]
        shardings = [info.sharding for info in self._tree.flatten_up_to(lowered.out_info)]
        self._makers = [_maker(*pair) for pair in zip(internals.result_types(lowered), shardings, strict=True)]
        # Others may hold views of a JAX array's memory, unknown to us, so not even a donated one is written to.
        module.aliases, module.donors = (), ()
        self._executable = platform.build(module, replace(options, in_jax=True))

    def _check(self, module: Module, platform: Platform, has_callbacks: bool) -> None:
        if has_callbacks and platform.foreign:
            raise UnsupportedError(f"{module.name} calls back into Python, which platform {platform.name} cannot do")
        if len(module.entry.root.shape.arrays()) != self._tree.num_leaves:  # the others are the new values of refs
            raise UnsupportedError(f"{module.name} uses a jax.Ref from outside", hint="pass arrays in and out instead")

    def run(self, leaves: Sequence[Any], run_unjitted: Callable[[], object]) -> Any:
        """`run_unjitted` finds the operation that made a NaN, if JAX is set to look for those."""
        arrays = [read(leaf) for read, leaf in zip(self._readers, leaves, strict=True)]
        arrays = self._constants + arrays
        results = self._run_with_callbacks(arrays) if self._callbacks else self._executable.run(arrays)
        internals.check_special_values(self._name, results, run_unjitted)
        for position in self._donated:
            if isinstance(leaf := leaves[position], jax.Array):
                leaf.delete()
        return self._tree.unflatten([make(result) for make, result in zip(self._makers, results, strict=True)])

    def _run_with_callbacks(self, arrays: list[Array]) -> list[Array]:
        if self._is_ordered:
            jax.effects_barrier()  # type: ignore[no-untyped-call, unused-ignore]  # XLA may have effects under way
        feeds = Feeds()
        feeds.context = RunContext(self._callbacks)
        try:
            return self._executable.run(arrays, feeds=feeds)
        except CallbackError as error:
            raise jax.errors.JaxRuntimeError(error.message) from error.__cause__


def _reader(leaf: Any) -> Callable[[Any], Array]:
    """How to get the array that a module takes for any value of this one's type."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise HloError(f"{leaf} has no values to run on", hint="only hlo_tools.jax.lower takes shapes")
    aval = jax.typeof(leaf)
    if _is_key(aval):
        return lambda keys: np.asarray(internals.key_data(keys))
    if aval.dtype == jax.dtypes.float0:  # the tangent of an integer, which holds nothing
        return lambda _: np.zeros(aval.shape, np.bool_)
    return partial(np.asarray, dtype=aval.dtype)  # without x64, wider types are narrowed


def _maker(aval: Any, sharding: Any) -> Callable[[Array], Any]:
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, aval.dtype)
    make = internals.key_maker(aval) if _is_key(aval) else internals.array_maker(aval)
    return make if sharding is None else lambda array: jax.device_put(make(array), sharding)


def _is_key(aval: Any) -> bool:
    return bool(jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key))
