"""How a value travels between processes: an envelope of JSON, and the raw bytes of each array in it.

Reading an envelope runs no code that the sender chose. It can only give plain data, bytes and arrays.

An array of any type goes from its own memory, with no copy if it is contiguous, and may exceed 2 GiB.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from hlo_tools.ir.types import ELEMENT_TYPES, Array, type_of

_ARRAY, _BYTES = "$array", "$bytes"  # the only key of an object that stands for a buffer


def pack(value: object) -> tuple[bytes, list[Array]]:
    """The envelope, and a buffer of bytes for each array. That of a contiguous array is its own memory."""
    buffers: list[Array] = []

    def describe(x: object) -> dict[str, Any]:
        if isinstance(x, bytes):
            buffers.append(np.frombuffer(x, np.uint8))
            return {_BYTES: len(x)}
        if isinstance(x, np.ndarray | np.generic) and (type := type_of(x.dtype)):
            buffers.append(np.asarray(x, type.dtype).ravel().view(np.uint8))
            return {_ARRAY: [type.name, x.shape]}
        raise TypeError(f"{x!r:.60} cannot be sent to another process")

    return json.dumps(value, default=describe, check_circular=False).encode(), buffers


def unpack(envelope: bytes | bytearray, fill: Callable[[Array], None]) -> Any:
    """The value, with lists for tuples. `fill` writes the sender's next buffer into the one that it is given."""

    def build(fields: dict[str, Any]) -> object:
        if fields.keys() == {_BYTES}:
            fill(content := np.empty(fields[_BYTES], np.uint8))
            return content.tobytes()
        if fields.keys() == {_ARRAY}:
            name, dims = fields[_ARRAY]
            array = np.empty(dims, ELEMENT_TYPES[name].dtype)
            fill(array.reshape(-1).view(np.uint8))
            return array
        return fields

    return json.loads(envelope, object_hook=build)
