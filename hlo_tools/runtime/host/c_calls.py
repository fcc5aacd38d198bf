"""Custom-call targets that are C functions: handlers of the typed FFI, or functions with XLA's older CPU signatures.

    void original(void* out, const void** in);
    void status_returning(void* out, const void** in, XlaCustomCallStatus* status);
    void unified(void* out, const void** in, const char* opaque, size_t length, XlaCustomCallStatus* status);

In those, an array is a pointer to its elements, and a tuple is a pointer to a table of pointers.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import Array
from hlo_tools.runtime.host.c_buffers import CustomCallSite, Staging

if TYPE_CHECKING:
    from hlo_tools.runtime.ffi.sites import Site

TYPED_FFI = "API_VERSION_TYPED_FFI"
_UNIFIED = "API_VERSION_STATUS_RETURNING_UNIFIED"
_VERSIONS = ("API_VERSION_UNSPECIFIED", "API_VERSION_ORIGINAL", "API_VERSION_STATUS_RETURNING", _UNIFIED)


@dataclass(frozen=True)
class CTarget:
    stages: Mapping[str, int]  # the address for each stage of the typed FFI; an older function is the stage `execute`
    is_typed: bool
    set_up: Callable[[], None] | None = None  # what its library needs done before any call

    def site(self, call: CustomCallSite) -> Site:
        """For a handler of the typed FFI."""
        from hlo_tools.runtime.ffi.sites import Site

        if self.set_up:
            self.set_up()
        return Site(self.stages, call)

    def __call__(self, call: CustomCallSite) -> Callable[..., list[Array]]:
        """The routine for one of the older signatures."""
        from hlo_tools.runtime.host.c_status import CustomCallStatus

        version, staging = str(call.op.api_version or _VERSIONS[1]), Staging(call)
        if self.is_typed:
            raise UnsupportedError(f"it is a handler of the typed FFI, but is called with {version}")
        if version not in _VERSIONS:
            hint = "register a handler of the typed FFI with register_ffi_handler" if version == TYPED_FFI else None
            raise UnsupportedError(f"a C function cannot be called with {version}", hint=hint)
        opaque = call.config.encode(errors="surrogateescape")
        extra = (opaque, ctypes.c_size_t(len(opaque))) if version == _UNIFIED else ()
        function: Callable[..., None] = ctypes.CFUNCTYPE(None)(self.stages["execute"])

        def run(*values: Array) -> list[Array]:
            inputs, outputs = staging.buffers(values)
            tables: list[Array] = []
            out, ins = _address(staging.result, iter(outputs), tables), _address(staging.operands, iter(inputs), tables)
            status = CustomCallStatus()  # a function with the original signature ignores it
            function(ctypes.c_void_p(out), ctypes.c_void_p(ins), *extra, status.memory)
            if (message := status.failure()) is not None:
                raise HloError(f"the custom-call target {call.op.custom_call_target!r} failed: {message}")
            return staging.values(outputs)

        return run


def _address(shape: Shape, arrays: Iterator[Array], tables: list[Array]) -> int:
    """`tables` keeps the tables of tuples alive."""
    if not isinstance(shape, TupleShape):
        return next(arrays).ctypes.data if isinstance(shape, ArrayShape) else 0
    parts: Sequence[int] = [_address(element, arrays, tables) for element in shape.elements]
    tables.append(np.array(parts, np.uintp))
    return tables[-1].ctypes.data
