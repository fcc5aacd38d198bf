"""The FFI extension: a client's handlers and types, and the user data of a run, in which JAX passes its callbacks."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from hlo_tools.errors import HloError
from hlo_tools.pjrt import records
from hlo_tools.pjrt.entries import entry
from hlo_tools.pjrt.native import object_at
from hlo_tools.pjrt.records import Address, Record, Span, Word, read_bytes, words_at
from hlo_tools.runtime.feeds import Callbacks, RunContext

UserData = records.record("UserData", type=Word, data=Address, next=Address)
AddUserData = records.arguments("AddUserData", context=Address, type=Word, data=Address)
_HostCallbacks = records.record("HostCallbacks", functions=Address, count=ctypes.c_uint32)  # they are Python objects
_Handler = records.record("Handler", struct_size=Word, target=Span, function=Address, platform=Span)

_callback_wrappers: list[Callable[[list[Callable[..., object]]], Callbacks]] = []  # one, if the client is JAX


def serve_jax() -> None:
    """From now on the client is JAX, so programs have jaxlib's handlers and Python callbacks."""
    from hlo_tools.plugins.jaxlib_callbacks import JaxCallbacks
    from hlo_tools.plugins.jaxlib_targets import watch

    watch()
    _callback_wrappers[:] = [JaxCallbacks]


def serves_jax() -> bool:
    return bool(_callback_wrappers)


def run_context(call: Record) -> RunContext:
    """For the arguments of Execute. The only user data that JAX adds are the callbacks of the executable."""
    head = records.ExecuteOptions.from_address(call.options).context if call.options else 0
    if not (head and serves_jax() and (node := UserData.from_address(head).next)):
        return RunContext(None, head)
    given = _HostCallbacks.from_address(UserData.from_address(node).data)
    functions = list(map(object_at, words_at(given.functions, given.count)))
    return RunContext(_callback_wrappers[0](functions) if functions else None, head)


@entry("FFI_RegisterType", name=Span, type=Word, info=Address)
def _register_type(args: Record) -> None:
    from hlo_tools.runtime.ffi.api import api

    deleter = words_at(args.info, 1)[0] if args.info else 0
    args.type = api().add_type(_text(args.name), args.type, deleter)


@entry("FFI_RegisterHandler", _Handler)
def _register_handler(args: Record) -> None:
    from hlo_tools.plugins.targets import add_target
    from hlo_tools.runtime.ffi.api import HOST_PLATFORMS
    from hlo_tools.runtime.host.c_calls import CTarget

    target, platform = _text(args.target), _text(args.platform)
    if not args.function or platform.lower() not in HOST_PLATFORMS:
        raise HloError(f"the handler of {target!r} must be a function for the platform Host, but is for {platform!r}")
    add_target(target, CTarget({"execute": args.function}, is_typed=True))


def _text(span: Record) -> str:
    return read_bytes(span).decode(errors="replace")
