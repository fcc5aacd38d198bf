"""The binary form of HloUnoptimizedSnapshot, which keeps arguments outside the message so that they may pass 2 GiB.

It has a varint length, the message without arguments, and then for each argument a 64-bit length, a ShapeProto and the
raw leaves. A dynamic leaf starts with its sizes, and pred and the types of 1, 2 or 4 bits are packed, low bits first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from hlo_tools.formats.proto.literals import as_array
from hlo_tools.formats.proto.schema import message_class
from hlo_tools.formats.proto.shapes import read_shape, shape_message
from hlo_tools.ir.arrays import resized
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.ir.types import PRED, Array


class Frames:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def header(self) -> bytes:
        """The message, or nothing if the data cannot be of this form."""
        size = 0
        for count, byte in enumerate(self.data[:5]):
            size |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                self.position = count + 1
                return self._take(size) if self.position + size <= len(self.data) else b""
        return b""

    def argument(self, size: int) -> list[Array]:
        """The array leaves of the next argument, which takes `size` bytes."""
        start = self.position
        shape = read_shape(message_class("ShapeProto").FromString(self._take(int.from_bytes(self._take(8), "little"))))
        arrays = [self._leaf(leaf) for leaf in shape.arrays()]
        if self.position - start != size:
            raise ValueError(f"an argument of {shape} takes {self.position - start} bytes, but is said to take {size}")
        return arrays

    def _leaf(self, shape: ArrayShape) -> Array:
        sizes = np.frombuffer(self._take(4 * shape.rank), "<i4").tolist() if shape.dynamic else []
        if (bits := _bits(shape)) > 4:
            return as_array(shape, self._take(shape.nbytes), sizes)
        packed = np.frombuffer(self._take((shape.size * bits + 7) // 8), np.uint8)
        elements = packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8((1 << bits) - 1)
        return as_array(shape, elements.tobytes()[: shape.size], sizes)

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= len(self.data) - self.position:
            raise ValueError("the snapshot ends in the middle of an argument")
        self.position += size
        return self.data[self.position - size : self.position]


def framed(header: bytes, arguments: Iterable[bytes]) -> bytes:
    return b"".join([varint_bytes(len(header)), header, *arguments])


def argument_frame(shape: Shape, leaves: Iterator[Array]) -> bytes:
    head = shape_message(shape).SerializeToString()
    arrays = [_leaf_bytes(leaf, next(leaves)) for leaf in shape.arrays()]
    return b"".join([len(head).to_bytes(8, "little"), head, *arrays])


def _leaf_bytes(shape: ArrayShape, array: Array) -> bytes:
    sizes = np.array(array.shape, "<i4").tobytes() if shape.dynamic else b""
    array = resized(np.asarray(array), shape.dims)
    if (bits := _bits(shape)) > 4:
        return sizes + array.tobytes()
    low_bits = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
    return sizes + np.packbits(low_bits, bitorder="little").tobytes()


def _bits(shape: ArrayShape) -> int:
    return 1 if shape.type is PRED else shape.type.bits


def varint_bytes(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
