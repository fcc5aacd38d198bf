"""The bridge to JAX: its functions on our compiler, and our passes inside its compiler.

This package can be imported without jax. Calling it then is an HloError that says what to install.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from hlo_tools.errors import HloError
from hlo_tools.formats.jax_version import OLDEST_JAX, require_jax

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module

__all__ = ["call", "install_passes", "jit", "lower"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


@overload
def jit(
    function: Callable[_P, _R],
    /,
    *,
    platform: str = ...,
    options: Mapping[str, object] | None = ...,
    **jax_options: Any,
) -> Callable[_P, _R]: ...


@overload
def jit(
    *, platform: str = ..., options: Mapping[str, object] | None = ..., **jax_options: Any
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    platform: str = "cpu",
    options: Mapping[str, object] | None = None,
    **jax_options: Any,
) -> Callable[..., Any]:
    """Like `jax.jit`, whose keywords it takes, but the function is compiled and run by one of our platforms."""
    _prepare()
    if function is None:
        return partial(jit, platform=platform, options=options, **jax_options)
    from hlo_tools.jax.jitted import Jitted

    return Jitted(function, platform, options, jax_options)


def lower(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Module:
    """The module of a call, with its source lines. It has one parameter for each leaf of the arguments.

    An argument may be a `jax.ShapeDtypeStruct`. To make some static, give a function that has been through `jit`.
    """
    _prepare()
    from hlo_tools.jax import jitted, lowering

    return lowering.module_of(lowering.lowered(jitted.traceable(function), args, kwargs))


def call(module: Module, /) -> Callable[..., Any]:
    """The module as a JAX function. Under `jit` it becomes a part of the program, whichever compiler gets that.

    It takes the arrays of the parameters, and gives an array or tuples of them, as the module does.
    """
    _prepare()
    from hlo_tools.jax.calls import ModuleFunction

    return ModuleFunction(module)


def install_passes(names: Sequence[str], *, options: Mapping[str, object] | None = None) -> ExitStack:
    """Run these passes in all that XLA compiles for the CPU from now on, after its own and before its scheduler.

    To undo that, call `close()` on the result, or use it in a `with` statement.
    """
    _prepare()
    from hlo_tools.jax.hook import install

    return install(names, options)


def _prepare() -> None:
    """Check that jax is there, load the installed plug-ins, and take the targets that are registered with jaxlib."""
    require_jax("hlo_tools.jax")
    try:
        importlib.import_module("hlo_tools.jax.internals")
        _watch_registrations()
    except (ImportError, AttributeError) as error:
        hint = f"jax may be newer than hlo_tools: upgrade hlo_tools, or pip install jax=={OLDEST_JAX}"
        raise HloError(f"hlo_tools.jax does not work with the installed jax: {error}", hint=hint) from None
    from hlo_tools.plugins.loading import discover

    discover()


def _watch_registrations() -> None:
    importlib.import_module("hlo_tools.plugins.jaxlib_targets").watch()


if sys.modules.get("jaxlib"):  # as early as it costs little, since jaxlib does not show all of an earlier registration
    with suppress(ImportError, AttributeError):  # `_prepare` reports these
        _watch_registrations()
