"""The memory that a C function is given for a custom call: laid out as the instruction says, and shared by aliases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import Array
from hlo_tools.runtime.memory import aligned_bytes

_ALIGNMENT = 64  # as in XLA, on which such functions may rely


class CustomCallSite(NamedTuple):
    """All that a target from a plug-in is told of an instruction."""

    op: ops.CustomCall
    operands: Sequence[Shape]
    result: Shape
    config: str


class Staging:
    """Copies logical values into such memory, and back. Without layout constraints, all arrays are row-major."""

    def __init__(self, call: CustomCallSite) -> None:
        constraints = call.op.operand_layout_constraints
        self.operands, self.result = TupleShape(constraints or call.operands), call.result
        if constraints is None:
            self.operands, self.result = self.operands.without_layout(), self.result.without_layout()
        arrays = self.operands.arrays() + self.result.arrays()
        for leaf in arrays:
            if leaf.dynamic or 8 % min(leaf.type.bits, 8):
                raise UnsupportedError(f"a C function cannot take or give {leaf}")
        # Whether a program's own buffers will do, which are row-major and have a byte for each element at least.
        self.is_plain = all(is_row_major(leaf) and not _is_packed(leaf) for leaf in arrays)
        self._shared = shared_leaves(call.op, self.operands, self.result)

    def buffers(self, values: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The bytes of each operand, and zeros for each result."""
        inputs = [_stored(shape, value) for shape, value in zip(self.operands.arrays(), values, strict=True)]
        results = enumerate(self.result.arrays())
        return inputs, [inputs[self._shared[n]] if n in self._shared else _zeros(shape) for n, shape in results]

    def values(self, outputs: Sequence[Array]) -> list[Array]:
        return [np.asarray(_loaded(*pair), order="C") for pair in zip(self.result.arrays(), outputs, strict=True)]


def is_row_major(shape: ArrayShape) -> bool:
    return shape.minor_to_major == shape.without_layout().minor_to_major


def _is_packed(shape: ArrayShape) -> bool:
    """XLA:CPU packs elements of 2 and 4 bits, with the first in the low bits of its byte."""
    return shape.type.bits in (2, 4)


def _zeros(shape: ArrayShape) -> Array:
    memory = aligned_bytes(shape.nbytes, _ALIGNMENT)  # packed elements need less, but XLA sizes buffers so too
    memory.fill(0)
    return memory


def _logical_view(shape: ArrayShape, memory: Array) -> Array:
    order = shape.minor_to_major[::-1]
    stored: Array = np.ndarray([shape.dims[d] for d in order], shape.type.dtype, memory)
    return stored.transpose([order.index(d) for d in range(shape.rank)])


def _stored(shape: ArrayShape, value: Array) -> Array:
    memory = _zeros(shape)
    _logical_view(shape, memory)[...] = value
    if _is_packed(shape):
        bits = np.unpackbits(memory[:, None], axis=1, count=shape.type.bits, bitorder="little")
        packed = np.packbits(bits, bitorder="little")
        memory[: packed.size] = packed
    return memory


def _loaded(shape: ArrayShape, memory: Array) -> Array:
    if _is_packed(shape):
        bits = np.unpackbits(memory, count=shape.size * shape.type.bits, bitorder="little")
        memory = np.packbits(bits.reshape(-1, shape.type.bits), axis=1, bitorder="little")
    return _logical_view(shape, memory)


def shared_leaves(op: ops.CustomCall, operands: TupleShape, result: Shape) -> dict[int, int]:
    """For each array of the result that lives in an operand's memory, the position of that among the operands'."""
    inputs, outputs = ([index for index, x in s.leaves() if isinstance(x, ArrayShape)] for s in (operands, result))
    return {
        n: inputs.index((alias.operand, *alias.operand_index, *index[len(alias.output) :]))
        for alias in op.output_to_operand_aliasing
        for n, index in enumerate(outputs)
        if index[: len(alias.output)] == alias.output
    }
