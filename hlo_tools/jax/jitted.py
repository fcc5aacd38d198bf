"""A JAX function that is compiled once for each signature with which it is called."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax

from hlo_tools.errors import HloError
from hlo_tools.jax import internals, lowering
from hlo_tools.jax.compiled import CompiledFunction
from hlo_tools.platforms import registry
from hlo_tools.report.dumps import user_options


class Jitted:
    """JAX traces and lowers, so it checks the arguments too. A call with a known signature skips JAX."""

    def __init__(
        self,
        function: Callable[..., Any],
        platform: str,
        options: Mapping[str, object] | None,
        jax_options: Mapping[str, Any],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._platform, self._options = function, registry.find(platform), user_options(options)
        self._traceable = _jax_jit(function, jax_options)
        self._static_positions, self._static_names = internals.static_arguments(self._traceable)
        self._by_signature: dict[Hashable, CompiledFunction] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_outermost():
            return self._transformed(args, kwargs)
        if internals.is_jit_disabled():
            return self._function(*args, **kwargs)
        static, dynamic = self._split(args, kwargs)
        leaves, tree = jax.tree_util.tree_flatten(dynamic)
        try:
            signature = (static, tree, internals.trace_context(), *map(_leaf_signature, leaves))
            compiled = self._by_signature.get(signature)
        except (TypeError, OverflowError):
            self._traceable.trace(*args, **kwargs)  # JAX's own error names the argument
            raise
        if compiled is None:
            lowered = lowering.lowered(self._traceable, args, kwargs)
            compiled = self._by_signature[signature] = CompiledFunction(lowered, leaves, self._platform, self._options)
        return compiled.run(leaves, lambda: self._function(*args, **kwargs))

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[object, ...], object]:
        """The static arguments, with their types since 1 == 1.0, and the rest."""
        if not self._static_positions and not self._static_names:
            return (), (args, kwargs)
        positions = {n if n >= 0 else n + len(args) for n in self._static_positions}
        static: list[tuple[int | str, Any]] = [(n, x) for n, x in enumerate(args) if n in positions]
        static += [(name, kwargs[name]) for name in self._static_names if name in kwargs]
        others = [x for n, x in enumerate(args) if n not in positions]
        keywords = {name: x for name, x in kwargs.items() if name not in self._static_names}
        return tuple((where, type(x), x) for where, x in static), (others, keywords)

    def _transformed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under `grad`, `vmap` or another `jit`, the function becomes part of a larger program."""
        if not lowering.is_lowering():
            name = getattr(self._function, "__name__", "the function")
            warnings.warn(
                f"{name} is called under a JAX transformation, so XLA runs it and hlo_tools does not; "
                "apply hlo_tools.jax.jit last, as in jit(jax.grad(f))",
                stacklevel=3,
            )
        return self._traceable(*args, **kwargs)


def traceable(function: Callable[..., Any]) -> Any:
    """The function under `jax.jit`, with any static arguments and shardings that it already has."""
    if isinstance(function, Jitted):
        return function._traceable
    return function if isinstance(function, jax.stages.Wrapped) else _jax_jit(function, {})


def _jax_jit(function: Callable[..., Any], jax_options: Mapping[str, Any]) -> Any:
    if not callable(function):
        raise HloError(f"a function is needed, but this is a value of type {type(function).__name__}")
    if refused := sorted(jax_options.keys() & {"backend", "device", "compiler_options"}):
        raise HloError(f"{refused[0]}= is for XLA's compiler", hint="use platform= and options=")
    return jax.jit(function, **{**jax_options, "keep_unused": True})


def _leaf_signature(leaf: Any) -> Hashable:
    """Where a whole array lives does not change the program, but how it is spread over devices does."""
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or type(sharding) is internals.SINGLE_DEVICE:
        return jax.typeof(leaf)  # type: ignore[no-any-return, unused-ignore]
    return jax.typeof(leaf), sharding
