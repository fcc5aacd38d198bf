"""Custom-call targets from plug-ins. They run on the host, whatever the platform."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from hlo_tools.errors import HloError
from hlo_tools.plugins.blame import blaming
from hlo_tools.plugins.loading import commit, registrant
from hlo_tools.plugins.targets import add_target, load_library

if TYPE_CHECKING:
    from hlo_tools.ir.types import Array
    from hlo_tools.runtime.host.c_buffers import CustomCallSite
    from hlo_tools.runtime.host.libraries import Routine

_Function = TypeVar("_Function", bound=Callable[..., object])


def register_custom_call(target: str) -> Callable[[_Function], _Function]:
    """Register a function from the NumPy arrays of the operands to an array, or to a tuple of them.

    If it has the keywords, it also gets `config`, the text of the `backend_config`, and `shape`, the result's.
    """
    _check_name(target)
    plugin = registrant()

    def declare(function: _Function) -> _Function:
        commit(partial(add_target, target, partial(_python_routine, function, plugin)))
        return function

    return declare


def register_c_custom_call(target: str, library: str | os.PathLike[str], *, symbol: str | None = None) -> None:
    """Register a function of a shared library, by default that named as the target, with one of XLA's CPU signatures.

    Each instruction's `api_version` says which.
    """
    _register_symbols(target, library, {"execute": symbol or target}, is_typed=False)


def register_ffi_handler(
    target: str, library: str | os.PathLike[str], *, symbol: str | Mapping[str, str] | None = None
) -> None:
    """Register a handler of XLA's typed FFI from a shared library, by default that named as the target.

    For a handler with several stages, `symbol` has a name for each, as in `{"instantiate": ..., "execute": ...}`.
    """
    from hlo_tools.runtime.ffi.records import STAGES

    symbols = symbol if isinstance(symbol, Mapping) else {"execute": symbol or target}
    if "execute" not in symbols or not symbols.keys() <= set(STAGES):
        hint = f"the stages are {', '.join(STAGES)}, and the last is required"
        raise HloError(f"the target {target!r} cannot have the stages {list(symbols)}", hint=hint)
    _register_symbols(target, library, symbols, is_typed=True)


def _register_symbols(target: str, path: str | os.PathLike[str], symbols: Mapping[str, str], is_typed: bool) -> None:
    from hlo_tools.runtime.host.c_calls import CTarget
    from hlo_tools.runtime.host.c_libraries import address_in

    _check_name(target)
    library = load_library(os.fspath(path), commit)
    stages = {stage: address_in(library, name) for stage, name in symbols.items()}
    commit(partial(add_target, target, CTarget(stages, is_typed)))


def _check_name(target: object) -> None:
    if not isinstance(target, str) or not target:
        raise HloError(f"{target!r} cannot name a custom-call target", hint='write @register_custom_call("my_target")')


def _python_routine(function: Callable[..., object], plugin: str, call: CustomCallSite) -> Routine:
    from hlo_tools.plugins.results import checked_arrays

    what = f"the custom-call target {call.op.custom_call_target!r}"
    keywords = _wanted(function, {"config": call.config, "shape": call.result})

    def run(*operands: Array) -> list[Array]:
        with blaming(what, plugin):
            returned = function(*(x.copy() for x in operands), **keywords)  # it may keep them, or write to them
        return checked_arrays(returned, call.result, what, plugin)

    return run


def _wanted(function: Callable[..., object], offered: dict[str, object]) -> dict[str, object]:
    import inspect

    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # as for some functions that are written in C
        return {}
    return {name: x for name, x in offered.items() if name in parameters}
