"""Constant values, kept as raw bytes so that they hash and compare by their bits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt

from hlo_tools.ir import floats
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import Array, ElementType, type_of

_HASHED_ELEMENTS = 256  # of a larger array, only a sample


@dataclass(frozen=True, repr=False, eq=False)
class Literal:
    """An array's elements in row-major order, a tuple's parts, or None for a constant elided as `{...}`.

    The shape has no layout. Elided literals of one shape compare equal, so check `is_known` before merging two.
    """

    shape: Shape
    data: bytes | tuple[Literal, ...] | None

    @staticmethod
    def of(type: ElementType, values: npt.ArrayLike) -> Literal:
        """Plain numbers rounded or wrapped to `type`. It needs no ml_dtypes."""
        with np.errstate(all="ignore"):
            if type.is_float and not type.in_numpy:
                stored = floats.encode(type, np.asarray(values, np.float64))
            elif type.bits < 8:
                stored = np.asarray(values).astype(np.uint8) & np.uint8((1 << type.bits) - 1)
            else:
                stored = np.asarray(values).astype(type.dtype)
        return Literal(ArrayShape(type, stored.shape), stored.tobytes())

    @staticmethod
    def from_array(array: Array) -> Literal:
        type = type_of(array.dtype)
        assert type is not None, array.dtype
        return Literal(ArrayShape(type, array.shape), array.tobytes())

    @staticmethod
    def viewing(array: Array, type: ElementType | None = None) -> Literal:
        """It shares the memory of an array with any strides, which must never change. By default `type` is its own."""
        type = type or type_of(array.dtype)
        assert type is not None, array.dtype
        return _ViewLiteral(ArrayShape(type, array.shape), array.view(_opaque_dtype(type)))

    @staticmethod
    def tuple_of(parts: tuple[Literal, ...]) -> Literal:
        return Literal(TupleShape(part.shape for part in parts), parts)

    @property
    def is_known(self) -> bool:
        return all(part.is_known for part in self.data) if isinstance(self.data, tuple) else self.data is not None

    @property
    def stored_bytes(self) -> int | None:
        """The size of the elements, if it is an array that is known."""
        return len(self.data) if isinstance(self.data, bytes) else None

    def elements(self) -> Array:
        """A read-only view of the bits of each element, with any strides. It never copies."""
        assert isinstance(self.shape, ArrayShape)
        return np.frombuffer(self.tobytes(), _opaque_dtype(self.shape.type)).reshape(self.shape.dims)

    def sample(self) -> Array:
        """A few of `elements`, from all over the array."""
        elements = self.elements()
        return np.asarray(elements.flat[:: elements.size // _HASHED_ELEMENTS | 1])

    def tobytes(self) -> bytes:
        """The elements of an array that is known."""
        assert isinstance(self.data, bytes)
        return self.data

    def array(self) -> Array:
        """A read-only view in the type's own dtype."""
        assert isinstance(self.shape, ArrayShape)
        return np.frombuffer(self.tobytes(), self.shape.type.dtype).reshape(self.shape.dims)

    def values(self) -> Array:
        """The exact values in a plain NumPy dtype: f64 for floats that NumPy lacks, 8 bits for sub-byte integers."""
        assert isinstance(self.shape, ArrayShape)
        type = self.shape.type
        if type.in_numpy:
            return self.array()
        bits = np.frombuffer(self.tobytes(), f"u{type.itemsize}")
        if type.is_float:
            return floats.decode(type, bits).reshape(self.shape.dims)
        unused = 8 - type.bits
        extended: Array = (bits << unused).view(np.int8 if type.is_signed else np.uint8) >> unused
        return extended.reshape(self.shape.dims)

    def __repr__(self) -> str:
        return f"Literal({self.shape})"

    def __hash__(self) -> int:
        shape = self.shape
        if isinstance(shape, ArrayShape) and shape.size > _HASHED_ELEMENTS and self.stored_bytes == shape.nbytes:
            return hash((shape, self.sample().tobytes()))
        return hash((shape, self.data))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Literal) and self.shape == other.shape and self.data == other.data)


class _ViewLiteral(Literal):
    """Weights are too large to copy at each step, so `data` is made only if it is asked for."""

    _elements: Array

    def __init__(self, shape: ArrayShape, elements: Array) -> None:
        elements.flags.writeable = False
        vars(self).update(shape=shape, _elements=elements)

    @cached_property
    def data(self) -> bytes:
        return np.ascontiguousarray(self._elements).tobytes()

    @property
    def is_known(self) -> bool:
        return True

    @property
    def stored_bytes(self) -> int:
        return self._elements.nbytes

    def elements(self) -> Array:
        return self._elements


def _opaque_dtype(type: ElementType) -> str:
    return f"u{type.itemsize}" if type.itemsize <= 8 else f"V{type.itemsize}"
