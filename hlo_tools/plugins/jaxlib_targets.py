"""Making the targets that are registered with jaxlib ours too: those of `jax.ffi.register_ffi_target`, and its own."""

from __future__ import annotations

import importlib
import re
import threading
from collections.abc import Mapping
from ctypes import PYFUNCTYPE, c_void_p, py_object, pythonapi
from functools import cache
from typing import Any

from jaxlib import _jax, xla_client

from hlo_tools.passes.foreign_partitioners import FOREIGN_PARTITIONERS
from hlo_tools.runtime.host import libraries
from hlo_tools.runtime.host.c_calls import CTarget

_HOST = "Host"
# jaxlib's callbacks use XLA's C++ classes where the FFI has C. The others we expand, so that they can be fused.
_LEFT_OUT = re.compile(r"xla_\w*python_\w+|cpu_(l|di)gamma_ffi")
_watching = threading.Lock()
_jaxlib: Any = xla_client
_capsule_name = PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", pythonapi))
_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_void_p)(("PyCapsule_GetPointer", pythonapi))


def watch() -> None:
    """Take all that is registered, now and later. jaxlib still gets each registration.

    jaxlib holds registrations back until its CPU backend starts. Of those that it has taken since, it shows all stages
    but `instantiate`.
    """
    with _watching:
        if _jaxlib._custom_callback_handler.get(_HOST) is _register_target:
            return
        for target, function in _jax.custom_call_targets(_HOST).items():
            _add(target, function, is_typed=isinstance(function, dict))
        FOREIGN_PARTITIONERS["InspectSharding"] = lambda *given: _partitioners().inspect_sharding(*given)
        FOREIGN_PARTITIONERS["CustomSPMDPartitioning"] = lambda *given: _partitioners().partition(*given)
        # jaxlib keeps the first handler that it is given, and passes it the registrations that it has held back.
        _jaxlib._custom_type_id_handler.pop(_HOST, None)
        _jaxlib._custom_callback_handler.pop(_HOST, None)
        _jaxlib.register_custom_type_handler("cpu", _register_type)
        _jaxlib.register_custom_call_handler("cpu", _register_target)


def _partitioners() -> Any:
    return importlib.import_module("hlo_tools.plugins.jaxlib_partitioners")


def _register_target(target: str | bytes, function: Any, platform: str, api_version: int = 0, traits: int = 0) -> None:
    _jax.register_custom_call_target(target, function, platform, api_version, traits)  # it checks the arguments
    _add(target.decode() if isinstance(target, bytes) else target, function, is_typed=api_version == 1)


def _add(target: str, function: object, is_typed: bool) -> None:
    if _LEFT_OUT.fullmatch(target):
        return
    capsules = function if isinstance(function, Mapping) else {"execute": function}
    set_up = _set_up_lapack if target.startswith("lapack_") else None
    name = libraries.JAXLIB_PREFIX * (target in libraries.TARGETS) + target
    libraries.FOREIGN_TARGETS[name] = CTarget({x: pointer_in(y) for x, y in capsules.items()}, is_typed, set_up)


def _register_type(name: str, capsules: Mapping[str, object]) -> None:
    """jaxlib gives the type its id. We need only know how to delete a state of it."""
    from hlo_tools.runtime.ffi.api import api, deleter_in
    from hlo_tools.runtime.ffi.records import words_at

    _jax.register_custom_type(name, capsules)
    deleter = deleter_in(pointer_in(capsules["type_info"])) if "type_info" in capsules else 0
    api().add_type(name, words_at(pointer_in(capsules["type_id"]), 1)[0], deleter)


@cache
def _set_up_lapack() -> None:
    """JAX does so as it lowers such a call, but not for a program that it reads."""
    from jaxlib.cpu import _lapack

    _lapack.initialize()


def pointer_in(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))
