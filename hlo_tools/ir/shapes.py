"""Shapes and layouts. Shapes are interned, so equal shapes are the same object and compare in one step."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hlo_tools.errors import NoSuchMember
from hlo_tools.ir.types import ElementType

ShapeIndex = tuple[int, ...]  # a path into nested tuples
UNBOUNDED = -1  # the size of a dimension written `?`


def commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def braces(values: Iterable[object]) -> str:
    return "{" + commas(values) + "}"


class Layout(NamedTuple):
    minor_to_major: tuple[int, ...]
    details: str = ""  # the text after the colon: tiles, element size, memory space

    def __str__(self) -> str:
        return "{" + commas(self.minor_to_major) + (f":{self.details}" if self.details else "") + "}"


class Shape:
    """The type of an HLO value. `str` gives it without layouts, as error messages quote it."""

    __slots__ = ()

    @property
    def is_array(self) -> bool:
        return isinstance(self, ArrayShape)

    @property
    def is_tuple(self) -> bool:
        return isinstance(self, TupleShape)

    # Users know only this class, so it declares what its subclasses have.

    @property
    def dims(self) -> tuple[int, ...]:
        raise self._lacks("dims", "is_array")

    @property
    def rank(self) -> int:
        raise self._lacks("rank", "is_array")

    @property
    def type(self) -> ElementType:
        raise self._lacks("type", "is_array")

    @property
    def dtype(self) -> np.dtype[Any]:
        raise self._lacks("dtype", "is_array")

    @property
    def elements(self) -> tuple[Shape, ...]:
        raise self._lacks("elements", "is_tuple")

    def _lacks(self, member: str, test: str) -> NoSuchMember:
        return NoSuchMember(f"the shape {self} has no {member}", hint=f"test shape.{test} first")

    def leaves(self) -> Iterator[tuple[ShapeIndex, Shape]]:
        """Each part that is not a tuple, depth first, with its path."""
        yield (), self

    def arrays(self) -> list[ArrayShape]:
        """The array leaves, depth first: what flat argument and result lists hold."""
        return [self] if isinstance(self, ArrayShape) else []

    def map_arrays(self, change: Callable[[ArrayShape], Shape]) -> Shape:
        return self

    def without_layout(self) -> Shape:
        return self

    def at(self, index: ShapeIndex) -> Shape:
        shape = self
        for position in index:
            assert isinstance(shape, TupleShape)
            shape = shape.elements[position]
        return shape

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def __repr__(self) -> str:
        return str(self)


class ArrayShape(Shape):
    """`layout` is None for plain row-major. `dynamic` is empty, or says of each dimension whether it is a bound."""

    __slots__ = ("_plain", "dims", "dynamic", "layout", "rank", "size", "type")
    __match_args__ = ("type", "dims")
    _interned: ClassVar[dict[tuple[Any, ...], ArrayShape]] = {}

    type: ElementType
    dims: tuple[int, ...]
    layout: Layout | None
    dynamic: tuple[bool, ...]
    rank: int
    size: int
    _plain: ArrayShape

    def __new__(
        cls, type: ElementType, dims: Iterable[int] = (), layout: Layout | None = None, dynamic: tuple[bool, ...] = ()
    ) -> ArrayShape:
        dims = tuple(dims)
        key = (type, dims, layout, dynamic)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls._create(type, dims, layout, dynamic))

    @classmethod
    def _create(
        cls, type: ElementType, dims: tuple[int, ...], layout: Layout | None, dynamic: tuple[bool, ...]
    ) -> ArrayShape:
        if layout == (tuple(reversed(range(len(dims)))), ""):
            return cls(type, dims, None, dynamic)
        if dynamic and not any(dynamic):
            return cls(type, dims, layout)
        self = object.__new__(cls)
        self.type, self.dims, self.layout, self.dynamic = type, tuple(map(int, dims)), layout, dynamic
        self.rank, self.size = len(dims), math.prod(self.dims)
        self._plain = self if layout is None else cls(type, dims, None, dynamic)
        return self

    @property
    def nbytes(self) -> int:
        return self.size * self.type.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def stored_bits(self) -> int:
        """What an element takes in XLA's memory: whole bytes, unless the layout packs sub-byte ones with `E(bits)`."""
        packed = re.search(r"E\((\d+)\)", self.layout.details) if self.layout and self.type.bits < 8 else None
        return int(packed[1]) if packed else 8 * self.type.itemsize

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        return self.layout.minor_to_major if self.layout else tuple(reversed(range(self.rank)))

    def is_dynamic(self, dimension: int) -> bool:
        return bool(self.dynamic) and self.dynamic[dimension]

    def map_arrays(self, change: Callable[[ArrayShape], Shape]) -> Shape:
        return change(self)

    def without_layout(self) -> ArrayShape:
        return self._plain

    def with_type(self, type: ElementType) -> ArrayShape:
        """The same dimensions of another type, row-major."""
        return ArrayShape(type, self.dims, None, self.dynamic)

    def with_dims(self, dims: Iterable[int]) -> ArrayShape:
        """Other, static dimensions of the same type, row-major."""
        return ArrayShape(self.type, dims)

    def permuted(self, dimensions: Iterable[int]) -> ArrayShape:
        """The listed dimensions in the listed order, row-major. Any that are left out are dropped."""
        chosen = tuple(dimensions)
        dynamic = tuple(self.dynamic[d] for d in chosen) if self.dynamic else ()
        return ArrayShape(self.type, (self.dims[d] for d in chosen), None, dynamic)

    def __str__(self) -> str:
        sizes = ("?" if n == UNBOUNDED else f"<={n}" if self.is_dynamic(d) else str(n) for d, n in enumerate(self.dims))
        return f"{self.type.name}[{','.join(sizes)}]"

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayShape, (self.type, self.dims, self.layout, self.dynamic)


class TupleShape(Shape):
    __slots__ = ("_arrays", "_plain", "elements")
    __match_args__ = ("elements",)
    _interned: ClassVar[dict[tuple[Shape, ...], TupleShape]] = {}

    elements: tuple[Shape, ...]
    _plain: TupleShape
    _arrays: list[ArrayShape] | None

    def __new__(cls, elements: Iterable[Shape] = ()) -> TupleShape:
        elements = tuple(elements)
        if found := cls._interned.get(elements):
            return found
        self = object.__new__(cls)
        self.elements, self._arrays = elements, None
        plain = tuple(element.without_layout() for element in elements)
        self._plain = self if plain == elements else cls(plain)
        return cls._interned.setdefault(elements, self)

    def leaves(self) -> Iterator[tuple[ShapeIndex, Shape]]:
        for position, element in enumerate(self.elements):
            for index, leaf in element.leaves():
                yield (position, *index), leaf

    def arrays(self) -> list[ArrayShape]:
        if self._arrays is None:
            self._arrays = [array for element in self.elements for array in element.arrays()]
        return self._arrays.copy()

    def map_arrays(self, change: Callable[[ArrayShape], Shape]) -> Shape:
        return TupleShape(element.map_arrays(change) for element in self.elements)

    def without_layout(self) -> TupleShape:
        return self._plain

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return TupleShape, (self.elements,)


class BufferShape(Shape):
    """`b(f32[4])`: a mutable buffer, which only custom calls can use."""

    __slots__ = ("array",)
    _interned: ClassVar[dict[ArrayShape, BufferShape]] = {}

    array: ArrayShape

    def __new__(cls, array: ArrayShape) -> BufferShape:
        self = object.__new__(cls)
        self.array = array
        return cls._interned.setdefault(array, self)

    def without_layout(self) -> BufferShape:
        return BufferShape(self.array.without_layout())

    def __str__(self) -> str:
        return f"b({self.array})"

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferShape, (self.array,)


class MarkerShape(Shape):
    """`token[]` or `opaque[]`: a value with no elements."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return f"{self.name}[]"

    def __reduce__(self) -> str:
        return self.name.upper()


TOKEN = MarkerShape("token")
OPAQUE = MarkerShape("opaque")


def sizes_agree(x: int, y: int) -> bool:
    return x == y or UNBOUNDED in (x, y)


def same_dims(x: ArrayShape, y: ArrayShape) -> bool:
    """Whether the sizes agree. A bound counts as a size, since both take the same room."""
    return x.dims == y.dims or (x.rank == y.rank and all(map(sizes_agree, x.dims, y.dims)))


def compatible(x: Shape, y: Shape) -> bool:
    """Whether a value of one shape may stand for the other: layouts and which sizes are dynamic do not matter."""
    if x.without_layout() is y.without_layout():
        return True
    if isinstance(x, TupleShape) and isinstance(y, TupleShape):
        return len(x.elements) == len(y.elements) and all(map(compatible, x.elements, y.elements))
    return isinstance(x, ArrayShape) and isinstance(y, ArrayShape) and x.type is y.type and same_dims(x, y)


class Signature(NamedTuple):
    parameters: tuple[Shape, ...]
    result: Shape

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parameters))}) -> {self.result}"
