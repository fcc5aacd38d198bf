"""Custom-call targets from plug-ins. They run on the host, whatever the platform."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from hlo_tools.errors import HloError
from hlo_tools.plugins.blame import blaming
from hlo_tools.plugins.loading import commit, registrant

if TYPE_CHECKING:
    from hlo_tools.ir.types import Array
    from hlo_tools.runtime.host.libraries import CustomCallSite, Routine

_Function = TypeVar("_Function", bound=Callable[..., object])


def register_custom_call(target: str) -> Callable[[_Function], _Function]:
    """Register a function from the NumPy arrays of the operands to an array, or to a tuple of them.

    If it has the keywords, it also gets `config`, the text of the `backend_config`, and `shape`, the result's.
    """
    _check_name(target)
    plugin = registrant()

    def declare(function: _Function) -> _Function:
        commit(partial(_register, target, partial(_python_routine, function, plugin)))
        return function

    return declare


def register_c_custom_call(target: str, library: str | os.PathLike[str], *, symbol: str | None = None) -> None:
    """Register a function of a shared library, by default that named as the target, with one of XLA's CPU signatures.

    Each instruction's `api_version` says which.
    """
    from hlo_tools.runtime.host import c_calls

    _check_name(target)
    commit(partial(_register, target, partial(c_calls.prepare, c_calls.load(os.fspath(library), symbol or target))))


def _check_name(target: object) -> None:
    if not isinstance(target, str) or not target:
        raise HloError(f"{target!r} cannot name a custom-call target", hint='write @register_custom_call("my_target")')


def _register(target: str, prepare: Callable[[CustomCallSite], Routine]) -> None:
    from hlo_tools.interpreter.calls import BUILT_IN_TARGETS
    from hlo_tools.runtime.host import libraries

    if target in libraries.TARGETS or target in BUILT_IN_TARGETS:
        raise HloError(f"the custom-call target {target!r} is built in", hint="choose another name")
    libraries.FOREIGN_TARGETS[target] = prepare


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
