"""The shape rules behind Python's operators on instructions: broadcasting, `x @ y` and `x[...]`."""

from __future__ import annotations

from typing import Any

from hlo_tools.errors import HloError
from hlo_tools.ir.attributes import SliceDim
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, braces


class OutOfRange(HloError, IndexError):
    """Being an IndexError, it ends iteration, so that `first, second = pair` works."""


def broadcast_pair(low: ArrayShape, high: ArrayShape, given: tuple[int, ...]) -> tuple[ArrayShape, tuple[int, ...]]:
    """The shape that two operands broadcast to, and the dimension of it that each dimension of `low` becomes.

    Dimension i of the lower rank matches `given[i]` of the higher. Then sizes of 1 stretch, on either side.
    """
    matched = _matched_dimensions(low, high, given)
    dims, dynamic = list(high.dims), [high.is_dynamic(d) for d in range(high.rank)]
    for source, target in enumerate(matched):
        size = low.dims[source]
        if dims[target] == 1:
            dims[target], dynamic[target] = size, low.is_dynamic(source)
        elif size not in (1, dims[target]) and UNBOUNDED not in (size, dims[target]):
            sizes = f"dimension {source} of {low} does not match dimension {target} of {high}"
            raise HloError(sizes, hint="the sizes must be equal, or one of them 1")
    return ArrayShape(high.type, dims, None, tuple(dynamic)), matched


def _matched_dimensions(low: ArrayShape, high: ArrayShape, matched: tuple[int, ...]) -> tuple[int, ...]:
    last = list(range(high.rank - low.rank, high.rank))
    if not matched and low.rank in (0, high.rank):
        return tuple(last)
    if not matched:
        raise HloError("the ranks differ", hint=f"call the builder with broadcast_dimensions, such as {last}")
    if len(matched) != low.rank or list(matched) != sorted(set(matched).intersection(range(high.rank))):
        wanted = f"a dimension of {high} for each of {low}, in increasing order"
        raise HloError(f"broadcast_dimensions={braces(matched)} must name {wanted}")
    return matched


def matrix_product(lhs: ArrayShape, rhs: ArrayShape) -> dict[str, Any]:
    """The attributes of a dot of vectors, matrices, or stacks of matrices that agree or meet a single one."""
    left, right = lhs.rank, rhs.rank
    if not left or not right or (right > 2 and left != right):
        hint = "give the builder's dot lhs_contracting_dims= and rhs_contracting_dims="
        raise HloError(f"the ranks of {lhs} and {rhs} do not fit a matrix product", hint=hint)
    batch = tuple(range(right - 2))
    contracted = {"lhs_contracting_dims": (left - 1,), "rhs_contracting_dims": (len(batch),)}
    return {"lhs_batch_dims": batch, "rhs_batch_dims": batch, **contracted}


def position(index: object, size: int, shape: Shape) -> int:
    if not hasattr(index, "__index__"):
        raise HloError(f"{index!r:.60} is not an integer", hint="for a run-time index, use dynamic-slice or gather")
    if not -size <= (number := index.__index__()) < size:
        raise OutOfRange(f"the index {number} is outside {shape}")
    return int(number % size)


def indexed(shape: ArrayShape, key: object) -> tuple[tuple[SliceDim, ...], list[int]]:
    """The slice that `x[key]` takes, and the dimensions that it keeps: those that no integer indexes."""
    dims, parts = shape.dims, key if isinstance(key, tuple) else (key,)
    if len(parts) > len(dims) or UNBOUNDED in dims:
        raise HloError(f"{shape} cannot take the index {key!r:.60}")
    cuts, kept = [(0, size, 1) for size in dims], list(range(len(dims)))
    for d, part in enumerate(parts):
        if not isinstance(part, slice):
            start = position(part, dims[d], shape)
            cuts[d] = start, start + 1, 1
            kept.remove(d)
            continue
        try:
            start, limit, stride = part.indices(dims[d])
        except (TypeError, ValueError):
            raise HloError(f"{part!r:.60} must hold integers, and no step of 0") from None
        if stride < 0:
            raise HloError(f"{part} runs backwards", hint="use the builder's reverse")
        cuts[d] = start, max(start, limit), stride
    return tuple(SliceDim(*cut) for cut in cuts), kept
