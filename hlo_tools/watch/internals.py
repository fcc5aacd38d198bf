"""All the private names of jax that watching needs. They are tested with the oldest and the newest jax.

This is imported while jax itself still is, so the names of the package `jax` can be used only inside functions.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import jax
from jax._src import api_util, config, core, dtypes, linear_util, pjit, source_info_util, traceback_util, tree_util
from jax._src.interpreters import mlir, pxla
from jaxlib import _jax

from hlo_tools.debug.watch.summary import Function

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_CALLBACK_EFFECTS = ("jax._src.debugging", "jax._src.callback")

_native: Any = _jax
_pxla: Any = pxla
_registry: Any = tree_util.dispatch_registry  # it takes a key for its raw data
_parse_arguments: Any = _native.jax_jit.parse_arguments
_execute = _pxla.ExecuteReplicated.__call__
_new_pjit = _native.pjit
_trace_context = config.trace_context
_is_users_file = source_info_util.is_user_filename  # or a library's, but not JAX's or ours

abstract_value: Callable[[Any], Any] = core.shaped_abstractify
allowing_transfers: Callable[[], Any] = partial(config.transfer_guard, "allow")
register_pytree_node: Callable[..., None] = tree_util.register_pytree_node


def _require(names: set[str], holder: Any, present: Any) -> None:
    if missing := names - set(present):
        raise AttributeError(f"{holder.__name__} has no {min(missing)}")


def _check_fields() -> None:
    """Those that are first used in the middle of the program."""
    fast, unloaded = _pxla.MeshExecutableFastpathData, _pxla.UnloadedMeshExecutable
    _require({"out_pytree_def", "const_args", "xla_executable"}, fast, fast._fields)
    fields = "xla_executable name input_avals output_avals kept_var_idx mut host_callbacks all_args_info backend"
    _require(
        {*fields.split(), "device_list", "unordered_effects", "ordered_effects"}, unloaded, unloaded.__annotations__
    )
    _require({"donate_argnums", "donate_argnames"}, _pxla.JitGlobalCppCacheKeys, dir(_pxla.JitGlobalCppCacheKeys()))


def intercept(
    *,
    new_function: Callable[[JitParts], Any],
    loaded: Callable[[Executable], Any],
    compiled: Callable[[Any, Any, float], None],
    execute: Callable[[Any, Sequence[Any], Callable[[], list[Any]]], list[Any]],
    callback: Callable[[Any], Any],
) -> None:
    """Patch JAX. What `loaded` gives for an executable is what `compiled` and `execute` get for it.

    `new_function` makes each jitted function, `execute` runs each call that does not take JAX's C++ path, and
    `callback` wraps each host callback.
    """
    _check_fields()
    unloaded_class, context_class = _pxla.UnloadedMeshExecutable, mlir.ModuleContext
    build, from_hlo, evict = unloaded_class.build_unsafe_call, unloaded_class.from_hlo, pjit.jit_evict_fn
    add_callback: Any = context_class.add_host_callback

    class Watched(_pxla.ExecuteReplicated):  # type: ignore[misc]
        def __call__(self, *args: Any) -> list[Any]:
            return execute(self.record, args, lambda: _execute(self, *args))

    def build_watched(self: Any) -> Any:
        plain, watched = build(self), Watched.__new__(Watched)
        for name in set(_pxla.ExecuteReplicated.__slots__) - {"__weakref__"}:
            setattr(watched, name, getattr(plain, name))
        watched.record = loaded(Executable(self, build))
        return watched

    def compile_watched(name: str, hlo: Any, *args: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        executable = from_hlo(name, hlo, *args, **keywords)
        compiled(executable.unsafe_call.record, hlo, time.perf_counter() - start)
        return executable

    def evict_both(function: Any) -> None:
        evict(function)  # type: ignore[no-untyped-call, unused-ignore]
        function._cache_miss.inner._clear_cache()

    patches = [
        (_native, "pjit", lambda *parts: new_function(JitParts(*parts))),
        (pjit, "jit_evict_fn", evict_both),
        (unloaded_class, "build_unsafe_call", build_watched),
        (unloaded_class, "from_hlo", staticmethod(compile_watched)),
        (context_class, "add_host_callback", lambda self, x: add_callback(self, _wrapped(x, callback))),
    ]
    for owner, name, value in patches:
        setattr(owner, name, value)
    for exclude in (source_info_util.register_exclusion, traceback_util.register_exclusion):
        exclude(os.path.dirname(__file__) + os.sep)  # our frames are not the user's


def _wrapped(host_callback: Any, wrap: Callable[[Any], Any]) -> Any:
    return wrap(host_callback) if isinstance(host_callback, FunctionType) else host_callback  # a TPU's is opaque


@dataclasses.dataclass(frozen=True)
class JitParts:
    """The arguments from which JAX makes a function with a C++ fast path."""

    name: str
    function: Any  # None for one that was compiled ahead of time
    cache_miss: Callable[..., tuple[Any, Any, bool]]  # it gives the results, what the fast path needs, and a flag
    static_numbers: Sequence[int]
    static_names: Sequence[str]
    options: Any
    registry: Any
    shard_argument: Any
    cache: Any = None

    def make(self, cache_miss: Callable[..., tuple[Any, Any, bool]], *, shares_cache: bool) -> Any:
        first = self.name, self.function, cache_miss, self.static_numbers, self.static_names
        return _new_pjit(*first, self.options, self.registry, self.shard_argument, self.cache if shares_cache else None)

    @cached_property
    def donates(self) -> bool:
        return bool(self.options.donate_argnums or self.options.donate_argnames)

    @property
    def is_transformed(self) -> bool:
        """Whether it runs a jaxpr that a transformation has made of a jitted function."""
        return getattr(self.function, "__module__", None) == pjit.__name__

    def pmapped(self) -> Function | None:
        """What `pmap` was given, if this is the function that it wraps around that, under a name of its own."""
        wrapper = inspect.unwrap(self.function) if self.name == "_fun" else None
        if getattr(wrapper, "__module__", None) != "jax._src.pmap":
            return None
        given = inspect.getclosurevars(wrapper).nonlocals.get("fun")  # type: ignore[arg-type]
        given = given.f if isinstance(given, linear_util.WrappedFun) else given
        name, _, source = api_util.fun_sourceinfo(given).partition(" at ")  # type: ignore[arg-type]
        return Function(name, source or None, is_builtin=False)

    def leaves(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """In the order of the executable's parameters, before the unused ones are dropped."""
        statics = self.static_numbers, self.static_names
        return list(_parse_arguments(args, tuple(kwargs.values()), tuple(kwargs), *statics, _registry)[1])

    def donated_leaves(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        parts = [args[i] for i in self.options.donate_argnums or () if -len(args) <= i < len(args)]
        parts += [kwargs[name] for name in self.options.donate_argnames or () if name in kwargs]
        return list(_registry.flatten(parts)[0])


def with_results_in(fast_path: Any, wrap: Callable[[list[Any], Any, Sequence[Any]], Any]) -> Any:
    """Make the fast path return another pytree, given the flat results, their own tree and the hoisted constants."""
    tree = fast_path.out_pytree_def
    example = wrap([0] * tree.num_leaves, tree, fast_path.const_args)
    return fast_path._replace(out_pytree_def=_registry.flatten(example)[1])


class Executable:
    """Arguments and results are those of its module, without the tokens of ordered effects. A key is its raw data."""

    def __init__(self, unloaded: Any, build: Callable[[Any], Any]) -> None:
        self._unloaded, self._build, self._kept = unloaded, build, sorted(unloaded.kept_var_idx)
        self.native = unloaded.xla_executable
        self.callbacks = list(unloaded.host_callbacks)
        self.is_local: bool = unloaded.device_list.is_fully_addressable
        self.is_on_one_device = len(unloaded.device_list) == 1
        self.is_on_host: bool = unloaded.backend.platform == "cpu"
        self.has_refs = unloaded.mut is not None
        effects = (*unloaded.ordered_effects, *unloaded.unordered_effects)
        self.has_other_effects = any(type(x).__module__ not in _CALLBACK_EFFECTS for x in effects)
        self._info = unloaded.all_args_info.debug_info if unloaded.all_args_info else None

    @property
    def backend(self) -> str:
        client = self._unloaded.backend
        if "hlo_tools" in client.platform_version:  # our plugin calls itself cpu
            return "hlo"
        return next((x for x in ("cuda", "rocm") if x in client.platform_version.lower()), str(client.platform))

    @cached_property
    def function(self) -> Function:
        name = re.sub(r"^\w*jit\((.*)\)$", r"\1", self._unloaded.name, flags=re.DOTALL)
        file = self._info and self._info.func_filename
        if file and file.startswith(_JAX_FOLDER):
            return Function(name, None, is_builtin=True)
        return Function(name, file and f"{file}:{self._info.func_lineno}", is_builtin=False)  # type: ignore[union-attr]

    @cached_property
    def argument_types(self) -> list[Any]:
        return list(map(_physical, self._unloaded.input_avals))

    @cached_property
    def result_types(self) -> list[Any]:
        return list(map(_physical, self._unloaded.output_avals))

    def named_arguments(self) -> list[tuple[str, Any]]:
        """The abstract values, unused ones included."""
        avals = self._unloaded.all_args_info.in_avals if self._info else self._unloaded.input_avals
        names = (self._info and self._info.arg_names) or ()
        return list(zip(names if len(names) == len(avals) else [""] * len(avals), avals, strict=True))

    def result_names(self) -> list[str]:
        """Such as `result[0]['w']`, or none at all if JAX does not know them."""
        paths = self._info and self._info.result_paths
        return list(paths) if isinstance(paths, tuple) and len(paths) == len(self.result_types) else []

    def used(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaves[i] for i in self._kept]

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        """From what the slow path is called with."""
        return list(map(_raw, [*self.used(leaves), *(self._unloaded.mut.in_mut if self.has_refs else ())]))

    def results(self, leaves: Sequence[Any], returned: Sequence[Any]) -> list[Any]:
        """From what the slow path returns, which lacks the new contents of references."""
        if self.has_refs:
            given, rest = [*self.used(leaves), *self._unloaded.mut.in_mut], iter(returned)
            returned = [next(rest) if i is None else given[i] for i in self._unloaded.mut.out_mut]
        return list(map(_raw, returned))

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Unwatched."""
        call = self._build(dataclasses.replace(self._unloaded, kept_var_idx=set(range(len(arguments)))))
        return list(map(_raw, _execute(call, *map(_logical, arguments, self._unloaded.input_avals))))


def donated_parameters(hlo: Any) -> list[bool]:
    """For each parameter of a lowered module, tokens included."""
    main = next(x for x in hlo.body.operations if "sym_name" in x.attributes and x.sym_name.value == "main")
    if "arg_attrs" not in main.attributes:
        return [False] * len(main.arguments)
    return ["tf.aliasing_output" in x or "jax.buffer_donor" in x for x in main.arg_attrs]


def calling_line() -> str | None:
    """The user's `file:line` that is running in this thread."""
    from hlo_tools.ir.sources import SourceLine, user_frame

    stack = [SourceLine(x.f_code.co_filename, line) for x, line in traceback.walk_stack(sys._getframe())]
    caller = user_frame([x for x in stack if _is_users_file(x.file)])
    return str(caller) if caller else None


def module_text(hlo: Any) -> str:
    return str(hlo.operation.get_asm(enable_debug_info=True))


def is_array(x: Any) -> bool:
    """Whether it is a concrete array on devices."""
    return type(x).__name__ == "ArrayImpl"


def wait_for(results: Sequence[Any], executable: Executable) -> None:
    """Until the call has ended, which one with no results shows only by its effects."""
    if (first := next(filter(is_array, results), None)) is not None:
        first.block_until_ready()  # all become ready together
    elif executable.callbacks:
        jax.effects_barrier()  # type: ignore[no-untyped-call, unused-ignore]


def local_shards(x: Any) -> list[Any]:
    """Without the copies of a replicated array."""
    if len(x.sharding.device_set) == 1:
        return [x]
    return list(x._arrays[:1] if x.is_fully_replicated else x._arrays)


def is_committed(x: Any) -> bool:
    return is_array(x) and bool(x._committed)


def tracing_settings() -> str:
    """All that tracing depends on besides the arguments, such as x64 and the mesh."""
    return repr(_trace_context())


def parameter_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def _is_key(aval: Any) -> bool:
    return hasattr(aval, "dtype") and dtypes.issubdtype(aval.dtype, dtypes.prng_key)


def _physical(aval: Any) -> Any:
    """None for a token."""
    return None if aval is core.abstract_token else core.physical_aval(getattr(aval, "inner_aval", aval))


def _raw(x: Any) -> Any:
    if is_array(x):
        return x
    return _raw(x._refs._buf) if isinstance(x, core.Ref) else getattr(x, "_base_array", x)


def _logical(x: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(x, impl=aval.dtype._impl) if _is_key(aval) else x
