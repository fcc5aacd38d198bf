"""The constraints that many opcodes share. Each raises a ShapeError that quotes the offending values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from typing import TYPE_CHECKING

from hlo_tools.errors import ShapeError
from hlo_tools.ir.attributes import OperandAlias, WindowDim
from hlo_tools.ir.shapes import (
    UNBOUNDED,
    ArrayShape,
    BufferShape,
    Shape,
    Signature,
    TupleShape,
    braces,
    compatible,
    same_dims,
    sizes_agree,
)
from hlo_tools.ir.types import ElementType, Kind

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation

Size = tuple[int, bool]  # a dimension's size, and whether that is only a bound

_KIND_NAMES = {
    Kind.PRED: "pred",
    Kind.SIGNED: "signed integer",
    Kind.UNSIGNED: "unsigned integer",
    Kind.FLOAT: "floating-point",
    Kind.COMPLEX: "complex",
}
_LARGEST_INDEX = 2**62  # leaves room to add two positions in 64 bits

_MAX_BYTES = 2**63


def check_shape(shape: Shape) -> None:
    for _, leaf in shape.leaves():
        array = leaf.array if isinstance(leaf, BufferShape) else leaf
        if not isinstance(array, ArrayShape):
            continue
        if array.dynamic and len(array.dynamic) != array.rank:
            raise ShapeError(f"a shape of rank {array.rank} marks {len(array.dynamic)} dimensions as static or not")
        extent = array.type.itemsize
        for size in array.dims:
            if size < 0 and size != UNBOUNDED:
                raise ShapeError(f"{array} has a negative size")
            extent *= max(size, 1)  # an empty array has strides too
        if extent >= _MAX_BYTES:
            raise ShapeError(f"{array} is too large: its size in bytes does not fit in 64 bits")
        if array.layout and sorted(array.minor_to_major) != list(range(array.rank)):
            hint = f"list each of {braces(range(array.rank))} exactly once"
            raise ShapeError(f"the layout {array.layout} does not permute the dimensions of {array}", hint=hint)


def size_of(shape: ArrayShape, dimension: int) -> Size:
    return shape.dims[dimension], shape.is_dynamic(dimension)


def shape_from(type: ElementType, sizes: Iterable[Size]) -> ArrayShape:
    listed = list(sizes)
    return ArrayShape(type, [size for size, _ in listed], None, tuple(dynamic for _, dynamic in listed))


def scalar_of(shape: ArrayShape) -> ArrayShape:
    return ArrayShape(shape.type)


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    """How an op with any number of results gives them: one alone, several in a tuple."""
    return (shapes[0] if len(shapes) == 1 else TupleShape(shapes)).without_layout()


def check_array(what: str, shape: Shape) -> ArrayShape:
    if not isinstance(shape, ArrayShape):
        raise ShapeError(f"{what} must be an array, but is {shape}")
    return shape


def split_result(what: str, shape: Shape, count: int) -> tuple[Shape, ...]:
    """The elements of a tuple that must have `count` of them."""
    if not isinstance(shape, TupleShape) or len(shape.elements) != count:
        raise ShapeError(f"{what} must be a tuple of {count}, but is {shape}")
    return shape.elements


def check_kind(what: str, shape: ArrayShape, kinds: Kind) -> None:
    if shape.type.kind not in kinds:
        names = " or ".join(name for kind, name in _KIND_NAMES.items() if kind in kinds)
        raise ShapeError(f"{what} must have {names} elements, but is {shape}")


def check_rank(what: str, shape: ArrayShape, *, least: int) -> None:
    if shape.rank < least:
        raise ShapeError(f"{what} must have rank {least} or more, but is {shape}")


def check_scalar(what: str, shape: Shape, type: ElementType) -> None:
    check_same(what, shape, ArrayShape(type))


def check_same(what: str, shape: Shape, expected: Shape, attribute: str | None = None) -> None:
    if not compatible(shape, expected):
        raise ShapeError(f"{what} must be {expected}, but is {shape}", attribute=attribute)


def check_result(result: Shape, inferred: Shape) -> None:
    if not compatible(result, inferred):
        raise ShapeError(f"the result is written as {result}, but the operands give {inferred}")


def check_same_type(what: str, first: ArrayShape, *others: ArrayShape) -> None:
    for other in others:
        if other.type is not first.type:
            raise ShapeError(f"{what} differ in element type: {first} and {other}", hint="convert one of them")


def check_same_dims(what: str, first: ArrayShape, *others: ArrayShape) -> None:
    for other in others:
        if not same_dims(first, other):
            raise ShapeError(f"{what} differ in dimensions: {first} and {other}")


def check_size(what: str, x: ArrayShape, i: int, y: ArrayShape, j: int, attribute: str | None = None) -> None:
    """Dimension i of x and dimension j of y go together."""
    if not sizes_agree(x.dims[i], y.dims[j]):
        raise ShapeError(f"{what} differ in size: dimension {i} of {x} and dimension {j} of {y}", attribute=attribute)


def check_count(attribute: str, values: Sized, shape: ArrayShape) -> None:
    if len(values) != shape.rank:
        raise ShapeError(
            f"{attribute} needs one entry for each of the {shape.rank} dimensions of {shape}, but has {len(values)}",
            attribute=attribute,
        )


def check_dimensions(owner: object, rank: int, *, ascending: bool = False, **lists: Sequence[int]) -> None:
    """The attributes in `lists` name dimensions of `owner`, and none twice between them."""
    seen: dict[int, str] = {}
    for name, dimensions in lists.items():
        for dimension in dimensions:
            if not 0 <= dimension < rank:
                problem = f"names dimension {dimension}, but {owner} has rank {rank}"
            elif seen.get(dimension) == name:
                problem = f"repeats dimension {dimension}"
            elif other := seen.get(dimension):
                problem = f"shares dimension {dimension} with {other}={braces(lists[other])}"
            else:
                seen[dimension] = name
                continue
            raise ShapeError(f"{name}={braces(dimensions)} {problem}", attribute=name)
        if ascending and list(dimensions) != sorted(dimensions):
            raise ShapeError(f"{name}={braces(dimensions)} is not in ascending order", attribute=name)


def only_dimension(dimensions: Sequence[int], shape: ArrayShape) -> int:
    if len(dimensions) != 1:
        raise ShapeError(f"dimensions={braces(dimensions)} must name exactly one dimension", attribute="dimensions")
    check_dimensions(shape, shape.rank, dimensions=dimensions)
    return dimensions[0]


def check_extents(attribute: str, *values: int) -> None:
    """Native code computes positions in 64 bits, so no step on the way to a result may be larger."""
    for value in values:
        if abs(value) >= _LARGEST_INDEX:
            raise ShapeError(f"{attribute} reaches position {value}, which is too large", attribute=attribute)


def check_callee(attribute: str, callee: Computation, parameters: Sequence[Shape], result: Shape | None = None) -> None:
    """The callee takes these parameters and, unless that is None, gives this result."""
    actual = callee.signature
    expected = Signature(tuple(parameters), result or actual.result)
    takes = len(actual.parameters) == len(parameters) and all(map(compatible, actual.parameters, parameters))
    if not takes or not compatible(actual.result, expected.result):
        raise ShapeError(f"{callee} must have the signature {expected}, but has {actual}", attribute=attribute)


def check_reducer(attribute: str, callee: Computation, values: Sequence[ArrayShape]) -> None:
    """The callee combines two scalars of each value's type into one."""
    scalars = [scalar_of(value) for value in values]
    check_callee(attribute, callee, scalars * 2, one_or_tuple(scalars))


def windowed_sizes(window: Sequence[WindowDim], sizes: Iterable[Size]) -> list[Size]:
    """How many places a window has along each dimension, once that is dilated and padded."""
    places: list[Size] = []
    for d, (w, (size, dynamic)) in enumerate(zip(window, sizes, strict=True)):
        for name in ("size", "stride", "lhs_dilate", "rhs_dilate"):
            if (value := getattr(w, name)) < 1:
                raise ShapeError(f"the window's {name} is {value} in dimension {d}, not positive", attribute="window")
        dilated = max((size - 1) * w.lhs_dilate + 1, 0)
        check_extents("window", dilated + abs(w.low) + abs(w.high), w.span, *w)
        count = max((w.low + dilated + w.high - w.span) // w.stride + 1, 0)
        places.append((UNBOUNDED if size == UNBOUNDED else count, dynamic))
    return places


def part_at(what: str, shape: Shape, index: Sequence[int], attribute: str | None = None) -> Shape:
    """The part of nested tuples that a path written in an attribute leads to."""
    part = shape
    for position in index:
        if not isinstance(part, TupleShape) or not 0 <= position < len(part.elements):
            raise ShapeError(f"{what}, {shape}, has no part {braces(index)}", attribute=attribute)
        part = part.elements[position]
    return part


def check_operand_aliases(aliases: Sequence[OperandAlias], result: Shape, operands: Sequence[Shape]) -> None:
    attribute = "output_to_operand_aliasing"
    for position, (output, number, index) in enumerate(aliases):
        if not 0 <= number < len(operands):
            raise ShapeError(f"an alias names operand {number}, but there are {len(operands)}", attribute=attribute)
        if any(output == earlier.output for earlier in aliases[:position]):
            raise ShapeError(f"part {braces(output)} of the result has two aliases", attribute=attribute)
        parts = (
            part_at("the result", result, output, attribute),
            part_at(f"operand {number}", operands[number], index, attribute),
        )
        written, read = (part.array if isinstance(part, BufferShape) else part for part in parts)
        check_same(f"part {braces(output)} of the result, an alias of operand {number},", written, read, attribute)
