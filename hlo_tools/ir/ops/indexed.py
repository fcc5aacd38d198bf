"""Operations that read or write at positions known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, NamedTuple

from hlo_tools.errors import ShapeError
from hlo_tools.ir.op import Op, Trait, opcode
from hlo_tools.ir.ops.checks import (
    check_count,
    check_dimensions,
    check_kind,
    check_reducer,
    check_same_dims,
    check_same_type,
    check_size,
    one_or_tuple,
    shape_from,
    size_of,
)
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, TupleShape, braces, sizes_agree
from hlo_tools.ir.types import Kind

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation


@opcode("dynamic-slice", traits=Trait.MOVES_DATA)
class DynamicSlice(Op):
    """Each start is clamped so that the slice fits."""

    dynamic_slice_sizes: tuple[int, ...]

    def infer(self, x: ArrayShape, *starts: ArrayShape) -> ArrayShape:
        _check_starts(x, starts)
        _check_slice_sizes("dynamic_slice_sizes", self.dynamic_slice_sizes, x)
        return shape_from(x.type, (_sliced(x, d, size) for d, size in enumerate(self.dynamic_slice_sizes)))


@opcode("dynamic-update-slice", traits=Trait.MOVES_DATA)
class DynamicUpdateSlice(Op):
    """Each start is clamped so that the update fits."""

    def infer(self, x: ArrayShape, update: ArrayShape, *starts: ArrayShape) -> ArrayShape:
        _check_starts(x, starts)
        check_same_type("the operand and the update", x, update)
        if update.rank != x.rank or any(n > size != UNBOUNDED for n, size in zip(update.dims, x.dims, strict=True)):
            raise ShapeError(f"the update, {update}, does not fit in {x}")
        return x.without_layout()


@opcode("gather", traits=Trait.MOVES_DATA)
class Gather(Op):
    """One slice of the operand for each index vector, which is clamped so that the slice fits."""

    _: KW_ONLY
    offset_dims: tuple[int, ...]
    collapsed_slice_dims: tuple[int, ...]
    start_index_map: tuple[int, ...]
    operand_batching_dims: tuple[int, ...] = ()
    start_indices_batching_dims: tuple[int, ...] = ()
    index_vector_dim: int
    slice_sizes: tuple[int, ...]
    indices_are_sorted: bool = False

    def infer(self, x: ArrayShape, indices: ArrayShape) -> ArrayShape:
        batch = _check_indexing(self, _GATHER, x, indices)
        _check_slice_sizes("slice_sizes", self.slice_sizes, x)
        dropped = self.collapsed_slice_dims + self.operand_batching_dims
        sizes = [size_of(indices, d) for d in batch]
        kept = [d for d in range(x.rank) if d not in dropped]
        for position, d in zip(self.offset_dims, kept, strict=True):
            sizes.insert(position, _sliced(x, d, self.slice_sizes[d]))
        for d in dropped:
            if self.slice_sizes[d] > 1:
                problem = f"slice_sizes={braces(self.slice_sizes)} exceeds 1 in dimension {d}, which the result drops"
                raise ShapeError(problem, attribute="slice_sizes")
        return shape_from(x.type, sizes)


@opcode("scatter")
class Scatter(Op):
    """On inputs, indices and updates: combines one window of the updates into the inputs for each index vector."""

    _: KW_ONLY
    update_window_dims: tuple[int, ...]
    inserted_window_dims: tuple[int, ...]
    scatter_dims_to_operand_dims: tuple[int, ...]
    input_batching_dims: tuple[int, ...] = ()
    scatter_indices_batching_dims: tuple[int, ...] = ()
    index_vector_dim: int
    indices_are_sorted: bool = False
    unique_indices: bool = False
    to_apply: Computation

    def infer(self, *operands: ArrayShape) -> Shape:
        count = len(operands) // 2
        if not count or len(operands) % 2 == 0:
            raise ShapeError(
                f"it takes inputs, indices and as many updates as inputs, but has {len(operands)} operands"
            )
        inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
        check_same_dims("the inputs", *inputs)
        check_same_dims("the updates", *updates)
        for x, update in zip(inputs, updates, strict=True):
            check_same_type("an input and its update", x, update)
        self._check_update(inputs[0], indices, updates[0])
        check_reducer("to_apply", self.to_apply, inputs)
        return one_or_tuple(inputs)

    def _check_update(self, x: ArrayShape, indices: ArrayShape, update: ArrayShape) -> None:
        batch = _check_indexing(self, _SCATTER, x, indices)
        if update.rank != (rank := len(batch) + len(self.update_window_dims)):
            raise ShapeError(f"with the indices {indices}, the updates must have rank {rank}, but are {update}")
        outside = [d for d in range(rank) if d not in self.update_window_dims]
        for position, d in zip(outside, batch, strict=True):
            check_size("the updates and the indices", update, position, indices, d)
        kept = [d for d in range(x.rank) if d not in self.inserted_window_dims + self.input_batching_dims]
        for position, d in zip(self.update_window_dims, kept, strict=True):
            if update.dims[position] > x.dims[d] != UNBOUNDED:
                raise ShapeError(f"window dimension {position} of {update} is larger than dimension {d} of {x}")


class _Names(NamedTuple):
    """Gather and scatter have the same five lists of dimensions, under different names."""

    window: str
    collapsed: str
    index_map: str
    operand_batching: str
    indices_batching: str


_GATHER = _Names(
    "offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims", "start_indices_batching_dims"
)
_SCATTER = _Names(
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


def _check_indexing(op: Gather | Scatter, names: _Names, x: ArrayShape, indices: ArrayShape) -> list[int]:
    """Check the dimension numbers, and give the dimensions of the indices that count the index vectors."""

    def listed(*attributes: str) -> dict[str, tuple[int, ...]]:
        return {name: getattr(op, name) for name in attributes}

    def quoted(*attributes: str) -> str:
        return " and ".join(f"{name}={braces(getattr(op, name))}" for name in attributes)

    window, collapsed, index_map, operand_batching, indices_batching = listed(*names).values()
    vector = op.index_vector_dim
    check_kind("the indices", indices, Kind.INTEGER)
    if not 0 <= vector <= indices.rank:
        raise ShapeError(
            f"index_vector_dim={vector} is outside 0 to the rank of {indices}", attribute="index_vector_dim"
        )
    length = indices.dims[vector] if vector < indices.rank else 1
    if not sizes_agree(length, len(index_map)):
        problem = f"{quoted(names.index_map)} does not match the index vectors in {indices}, of length {length}"
        raise ShapeError(problem, attribute=names.index_map)
    batch = [d for d in range(indices.rank) if d != vector]
    check_dimensions("the array of windows", len(batch) + len(window), ascending=True, **listed(names.window))
    check_dimensions(x, x.rank, ascending=True, **listed(names.collapsed))
    check_dimensions(x, x.rank, ascending=True, **listed(names.operand_batching))
    check_dimensions(x, x.rank, ascending=False, **listed(names.collapsed, names.operand_batching))
    check_dimensions(x, x.rank, ascending=False, **listed(names.index_map, names.operand_batching))
    check_dimensions(indices, indices.rank, ascending=False, **listed(names.indices_batching))
    if len(window) + len(collapsed) + len(operand_batching) != x.rank:
        lists = quoted(names.window, names.collapsed, names.operand_batching)
        raise ShapeError(f"{lists} must have one entry for each dimension of {x}", attribute=names.window)
    if vector in indices_batching:
        raise ShapeError(
            f"{quoted(names.indices_batching)} holds index_vector_dim={vector}", attribute=names.indices_batching
        )
    if len(operand_batching) != len(indices_batching):
        lists = quoted(names.operand_batching, names.indices_batching)
        raise ShapeError(f"{lists} differ in length", attribute=names.operand_batching)
    for i, j in zip(operand_batching, indices_batching, strict=True):
        check_size("the batching dimensions", x, i, indices, j, names.operand_batching)
    return batch


def _check_starts(x: ArrayShape, starts: Sequence[ArrayShape]) -> None:
    """Starts are one scalar for each dimension or, in old text, a single vector."""
    in_vector = len(starts) == 1 and starts[0].dims == (x.rank,)
    if not in_vector and (len(starts) != x.rank or any(start.rank for start in starts)):
        raise ShapeError(f"{x} needs {x.rank} scalar starts, but they are {TupleShape(starts)}")
    for start in starts:
        check_kind("a start", start, Kind.INTEGER)
        check_same_type("the starts", starts[0], start)


def _check_slice_sizes(attribute: str, sizes: Sequence[int], x: ArrayShape) -> None:
    check_count(attribute, sizes, x)
    for d, size in enumerate(sizes):
        if size < 0 or size > x.dims[d] != UNBOUNDED:
            raise ShapeError(f"{attribute}={braces(sizes)} does not fit in dimension {d} of {x}", attribute=attribute)


def _sliced(x: ArrayShape, dimension: int, size: int) -> tuple[int, bool]:
    """A slice that takes a dynamic dimension whole is dynamic too."""
    return size, x.is_dynamic(dimension) and size == x.dims[dimension] != 1
