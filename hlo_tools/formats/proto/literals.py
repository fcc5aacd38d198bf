"""Values, to and from LiteralProto, which holds elements in the order of memory that the shape's layout gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.formats.proto.schema import Message, message_class
from hlo_tools.formats.proto.shapes import read_shape, shape_message
from hlo_tools.ir.arrays import resized
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, TupleShape, braces
from hlo_tools.ir.types import PRED, Array, ElementType, type_of

_PACKED = ("pred", "f32", "f64", "c64", "c128")  # as Python's floats these would be slow, and lose the bits of NaNs
_LISTED = ("s32", "s64", "u32", "u64")


class RawField(NamedTuple):
    """The content of a literal's field that holds the elements as they lie in memory."""

    number: int
    content: memoryview


def read_detached(message: Message, raw: RawField) -> Literal:
    """A literal whose elements were taken out of its message. It shares their memory."""
    shape, field = read_shape(message.shape), message.DESCRIPTOR.fields_by_number.get(raw.number)
    if not isinstance(shape, ArrayShape) or field is None or field.name != f"{shape.type.name}s":
        return read_literal(message)
    elements = from_memory(shape, raw.content)
    return (
        Literal(shape.without_layout(), elements.tobytes()) if shape.dynamic else Literal.viewing(elements, shape.type)
    )


def read_literal(message: Message) -> Literal:
    shape = read_shape(message.shape)
    if isinstance(shape, TupleShape):
        return Literal.tuple_of(tuple(map(read_literal, message.tuple_literals)))
    if not isinstance(shape, ArrayShape):
        return Literal(shape, b"")
    return Literal(shape.without_layout(), from_memory(shape, _stored(message, shape.type)).tobytes())


def read_arrays(message: Message) -> list[Array]:
    """The array leaves, depth first, each at its run-time size."""
    shape = read_shape(message.shape)
    if isinstance(shape, ArrayShape):
        return [as_array(shape, _stored(message, shape.type), message.dynamic_sizes)]
    return [array for part in message.tuple_literals for array in read_arrays(part)]


def as_array(shape: ArrayShape, memory: bytes, sizes: Sequence[int]) -> Array:
    """`sizes` are those at run time, or empty if they are the shape's own."""
    whole = from_memory(shape, memory)
    if sizes:
        if len(sizes) != shape.rank or not all(0 <= n <= bound for n, bound in zip(sizes, shape.dims, strict=True)):
            raise ValueError(f"the run-time sizes {braces(sizes)} do not fit {shape}")
        whole = whole[tuple(map(slice, sizes))]
    return whole.copy().view(shape.type.dtype)


def from_memory(shape: ArrayShape, memory: bytes | memoryview) -> Array:
    """The elements by their logical indices, as opaque bytes."""
    type, order = shape.type, _major_to_minor(shape)
    if len(memory) != shape.nbytes or UNBOUNDED in shape.dims:
        raise ValueError(f"a literal of {shape} has {len(memory) / type.itemsize:g} elements")
    raw = np.frombuffer(memory, np.uint8)
    if type.bits < 8:
        raw = raw & np.uint8((1 << type.bits) - 1)
    stored = raw.view(f"V{type.itemsize}").reshape([shape.dims[d] for d in order])
    return stored.transpose([order.index(d) for d in range(shape.rank)])


def _major_to_minor(shape: ArrayShape) -> tuple[int, ...]:
    if sorted(shape.minor_to_major) != list(range(shape.rank)):
        raise ValueError(f"the layout {braces(shape.minor_to_major)} does not permute the dimensions of {shape}")
    return shape.minor_to_major[::-1]


def _stored(message: Message, type: ElementType) -> bytes:
    if type.name in _PACKED:
        message.DiscardUnknownFields()
        message = message_class("PackedLiteral").FromString(message.SerializeToString())
    values = getattr(message, f"{type.name}s")
    return np.array(values, type.dtype).tobytes() if type.name in _LISTED else bytes(values)


def literal_message(literal: Literal, shape: Shape) -> Message:
    """`shape` is the literal's, with the layouts to write it in."""
    if literal.data is None:
        hint = "dump the module again with --xla_dump_large_constants or --xla_dump_hlo_as_proto"
        raise HloError("the constant is elided as {...}, and a proto needs its values", hint=hint)
    if shape.without_layout() is not literal.shape:
        shape = literal.shape
    message = message_class("LiteralProto")(shape=shape_message(shape))
    if isinstance(shape, TupleShape) and isinstance(literal.data, tuple):
        message.tuple_literals.extend(map(literal_message, literal.data, shape.elements))
    elif isinstance(shape, ArrayShape) and isinstance(literal.data, bytes):
        _store(message, shape, np.frombuffer(literal.data, f"V{shape.type.itemsize}").reshape(shape.dims))
    return message


def arrays_messages(shapes: Sequence[Shape], arrays: Sequence[Array]) -> list[Message]:
    """A literal of each shape, from a flat list of all their array leaves."""
    if len(arrays) != (count := len(TupleShape(shapes).arrays())):
        raise ValueError(f"{TupleShape(shapes)} needs {count} arrays, but there are {len(arrays)}")
    remaining = iter(arrays)
    return [_arrays_message(shape, remaining) for shape in shapes]


def _arrays_message(shape: Shape, arrays: Iterator[Array]) -> Message:
    message = message_class("LiteralProto")(shape=shape_message(shape))
    if isinstance(shape, TupleShape):
        message.tuple_literals.extend([_arrays_message(part, arrays) for part in shape.elements])
    elif isinstance(shape, ArrayShape):
        array = np.asarray(next(arrays))
        sizes = enumerate(zip(array.shape, shape.dims, strict=False))
        fits = array.ndim == shape.rank and all(
            n == bound or (n < bound and shape.is_dynamic(d)) for d, (n, bound) in sizes
        )
        if not fits or type_of(array.dtype) is not shape.type:
            raise ValueError(f"an array of {array.dtype}{list(array.shape)} does not fit {shape}")
        _store(message, shape, array.view(f"V{array.itemsize}"))
    return message


def _store(message: Message, shape: ArrayShape, elements: Array) -> None:
    if shape.dynamic:  # the data always fills the bounds
        message.dynamic_sizes.extend(elements.shape)
        elements = resized(elements, shape.dims)
    type, memory = shape.type, elements.transpose(_major_to_minor(shape)).tobytes()
    if type is PRED:
        memory = (np.frombuffer(memory, np.uint8) != 0).tobytes()
    if type.name in _PACKED:
        message.MergeFromString(message_class("PackedLiteral")(**{f"{type.name}s": memory}).SerializeToString())
    elif type.name in _LISTED:
        getattr(message, f"{type.name}s").extend(np.frombuffer(memory, type.dtype).tolist())
    else:
        setattr(message, f"{type.name}s", memory)
