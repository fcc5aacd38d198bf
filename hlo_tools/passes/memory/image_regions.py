"""Regions: the values between convolutions that share one layout, and how to give them another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo_tools.analysis.dimensions import inverse
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.passes.patterns import has_static_shapes

Order = tuple[int, ...]  # the dimensions of a value, as a transpose lists them

# The attribute that has an item for each dimension, or else that lists some dimensions.
_PER_DIMENSION = {ops.Pad: "padding", ops.Slice: "slice", ops.ReduceWindow: "window", ops.SelectAndScatter: "window"}
_OF_DIMENSIONS = (ops.Concatenate, ops.Reverse)
_IN_ANY_LAYOUT = (ops.Broadcast, ops.Iota)  # operands that take no memory


class Roles(NamedTuple):
    """Which dimension of an image plays which part."""

    batch: int
    channel: int
    spatial: tuple[int, ...]

    def order(self, *, channels_first: bool) -> Order:
        """The spatial dimensions keep the order that they have."""
        spatial = sorted(self.spatial)
        return (self.batch, self.channel, *spatial) if channels_first else (self.batch, *spatial, self.channel)

    def moved(self, places: Sequence[int]) -> Roles:
        return Roles(places[self.batch], places[self.channel], tuple(places[d] for d in self.spatial))


def image_roles(op: ops.Convolution) -> Roles:
    return Roles(op.dim_labels.input_batch, op.dim_labels.input_feature, op.dim_labels.input_spatial)


def result_roles(op: ops.Convolution) -> Roles:
    return Roles(op.dim_labels.output_batch, op.dim_labels.output_feature, op.dim_labels.output_spatial)


def moves_elements(shape: ArrayShape, order: Order) -> bool:
    long = [d for d in order if shape.dims[d] > 1]
    return long != sorted(long)


@dataclass(eq=False)
class Region:
    """Values that are connected by instructions which work in any layout."""

    roles: dict[Instruction, Roles] = field(default_factory=dict)


class Regions:
    def __init__(self) -> None:
        self._of: dict[Instruction, Region] = {}

    def around(self, value: Instruction, roles: Roles) -> Region | None:
        """None if the value's dimensions play other parts in its region."""
        if value not in self._of:
            self._grow(Region(), value, roles)
        return self._of[value] if self._of[value].roles[value][:2] == roles[:2] else None

    def _grow(self, region: Region, start: Instruction, roles: Roles) -> None:
        work = [(start, roles)]
        while work:
            value, roles = work.pop()
            if value not in self._of:
                self._of[value], region.roles[value] = region, roles
                work += _neighbours(value, roles)


def _neighbours(value: Instruction, roles: Roles) -> Iterator[tuple[Instruction, Roles]]:
    if is_in_any_layout(value):
        return
    for x in value.operands if is_movable(value) else ():
        if x.array.rank and not is_in_any_layout(x):
            yield x, roles.moved(value.op.dimensions) if isinstance(value.op, ops.Transpose) else roles
    for x in filter(is_movable, value.users):
        yield x, roles.moved(inverse(x.op.dimensions)) if isinstance(x.op, ops.Transpose) else roles


def is_in_any_layout(x: Instruction) -> bool:
    return isinstance(x.op, _IN_ANY_LAYOUT)


def is_movable(x: Instruction) -> bool:
    """Whether it does the same to transposed operands. They all have its rank, or are scalars."""
    op = x.op
    if not (
        op.traits & Trait.ELEMENTWISE or type(op) in _PER_DIMENSION or isinstance(op, (*_OF_DIMENSIONS, ops.Transpose))
    ):
        return False
    if not all(isinstance(y.shape, ArrayShape) for y in (x, *x.operands)) or isinstance(op, ops.Map):
        return False
    return is_plain(x) and all(y.array.rank in (0, x.array.rank) for y in x.operands)


def is_plain(x: Instruction) -> bool:
    return has_static_shapes(x) and not (x.has_control_edges or x.sharding or x.has_side_effect)


def transpose_instruction(computation: Computation, x: Instruction, order: Order) -> None:
    """Compute a movable instruction in this order of its dimensions, between transposes."""
    op, b = x.op, Builder(computation, x)
    if isinstance(op, ops.Transpose):
        replace_by_transposed(computation, x, transposed(b, x.operands[0], [op.dimensions[d] for d in order]), order)
        return
    if isinstance(op, ops.ReduceWindow | ops.SelectAndScatter) and not _keeps_window_order(op, order):
        return
    if name := _PER_DIMENSION.get(type(op)):
        op = op.replace(**{name: tuple(getattr(op, name)[d] for d in order)})
    elif isinstance(op, _OF_DIMENSIONS):
        op = op.replace(dimensions=tuple(sorted(map(order.index, op.dimensions))))
    operands = [transposed(b, y, order) if y.array.rank else y for y in x.operands]
    new = b.emit(op, *operands, shape=x.array.without_layout().permuted(order), name=x.name)
    replace_by_transposed(computation, x, new, order)


def _keeps_window_order(op: ops.ReduceWindow | ops.SelectAndScatter, order: Order) -> bool:
    """A reducer that does not commute, or a tie in a selection, can tell in which order a window is visited."""
    windowed = [d for d in order if op.window[d].size > 1]
    return windowed == sorted(windowed)


def replace_by_transposed(computation: Computation, old: Instruction, new: Instruction, order: Order) -> None:
    """`new` is `old` with its dimensions in this order."""
    computation.replace(old, transposed(Builder(computation, old), new, inverse(order)))
    if new.parent:
        computation.remove_dead(new)


def transposed(b: Builder, x: Instruction, order: Sequence[int]) -> Instruction:
    """Two transposes merge, so those inside a region cancel as it is rewritten."""
    if isinstance(x.op, ops.Transpose) and is_plain(x):
        return b.transpose(x.operands[0], (x.op.dimensions[d] for d in order))
    return b.transpose(x, order)
