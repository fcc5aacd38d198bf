"""Calling C functions that have XLA's CPU signatures for custom calls.

    void original(void* out, const void** in);
    void status_returning(void* out, const void** in, XlaCustomCallStatus* status);
    void unified(void* out, const void** in, const char* opaque, size_t length, XlaCustomCallStatus* status);

An array is a pointer to its elements, and a tuple is a pointer to a table of pointers.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import Array
from hlo_tools.runtime.host import c_status
from hlo_tools.runtime.memory import aligned_bytes

if TYPE_CHECKING:
    from hlo_tools.runtime.host.libraries import CustomCallSite, Routine

_ALIGNMENT = 64  # as in XLA, on which such functions may rely
_UNIFIED = "API_VERSION_STATUS_RETURNING_UNIFIED"
_VERSIONS = ("API_VERSION_UNSPECIFIED", "API_VERSION_ORIGINAL", "API_VERSION_STATUS_RETURNING", _UNIFIED)


def load(library: str, symbol: str) -> Callable[..., None]:
    c_status.export_functions()
    try:
        function = ctypes.CDLL(library)[symbol]
    except OSError as error:
        raise HloError(f"cannot load a library: {error}", hint="a name without a / is sought on the system") from None
    except AttributeError:
        raise HloError(f"{library} has no symbol {symbol!r}", hint='in C++, declare it extern "C"') from None
    function.restype = None
    return function


def prepare(function: Callable[..., None], call: CustomCallSite) -> Routine:
    op, version = call.op, str(call.op.api_version or _VERSIONS[1])
    if version not in _VERSIONS:
        raise UnsupportedError(f"a C function cannot be called with {version}")
    operands, result = TupleShape(op.operand_layout_constraints or call.operands), call.result
    if op.operand_layout_constraints is None:
        operands, result = operands.without_layout(), result.without_layout()
    for leaf in TupleShape((operands, result)).arrays():
        if leaf.dynamic or 1 < leaf.type.bits < 8:
            raise UnsupportedError(f"a C function cannot take or give {leaf}")
    opaque = call.config.encode(errors="surrogateescape")
    extra = (opaque, ctypes.c_size_t(len(opaque))) if version == _UNIFIED else ()
    shared = _shared_leaves(call, operands, result)

    def run(*values: Array) -> list[Array]:
        inputs = [_buffer(shape) for shape in operands.arrays()]
        for buffer, value in zip(inputs, values, strict=True):
            buffer[...] = value
        outputs = [inputs[shared[n]] if n in shared else _buffer(x) for n, x in enumerate(result.arrays())]
        tables: list[Array] = []
        out, ins = _address(result, iter(outputs), tables), _address(operands, iter(inputs), tables)
        status = c_status.CustomCallStatus()  # a function with the original signature ignores it
        function(ctypes.c_void_p(out), ctypes.c_void_p(ins), *extra, status.memory)
        if (message := status.failure()) is not None:
            raise HloError(f"the custom-call target {op.custom_call_target!r} failed: {message}")
        return outputs

    return run


def _shared_leaves(call: CustomCallSite, operands: TupleShape, result: Shape) -> dict[int, int]:
    """For each array of the result that lives in an operand's memory, the position of that among the operands'."""
    inputs, outputs = ([index for index, x in s.leaves() if isinstance(x, ArrayShape)] for s in (operands, result))
    return {
        n: inputs.index((alias.operand, *alias.operand_index, *index[len(alias.output) :]))
        for alias in call.op.output_to_operand_aliasing
        for n, index in enumerate(outputs)
        if index[: len(alias.output)] == alias.output
    }


def _buffer(shape: ArrayShape) -> Array:
    """Zeros, indexed logically, in aligned memory that follows the shape's layout."""
    size, order = shape.size * shape.type.dtype.itemsize, shape.minor_to_major[::-1]
    memory = aligned_bytes(size, _ALIGNMENT)
    memory.fill(0)
    stored: Array = np.ndarray([shape.dims[d] for d in order], shape.type.dtype, memory)
    return stored.transpose([order.index(d) for d in range(shape.rank)])


def _address(shape: Shape, arrays: Iterator[Array], tables: list[Array]) -> int:
    """`tables` keeps the tables of tuples alive."""
    if not isinstance(shape, TupleShape):
        return next(arrays).ctypes.data if isinstance(shape, ArrayShape) else 0
    parts: Sequence[int] = [_address(element, arrays, tables) for element in shape.elements]
    tables.append(np.array(parts, np.uintp))
    return tables[-1].ctypes.data
