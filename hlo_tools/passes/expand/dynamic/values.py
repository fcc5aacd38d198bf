"""Padded arrays, and the table that says how each op works on them. What the padding holds is arbitrary."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import OpTable
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import PRED, S32
from hlo_tools.passes.expand.dynamic.boundary import padded_shape
from hlo_tools.passes.shorthands import blank, parts_of

Size = Instruction | None  # an s32 scalar, or None for a dimension that is full


class Padded(NamedTuple):
    """An array and its run-time sizes. A token counts as an array of rank 0."""

    data: Instruction
    sizes: tuple[Size, ...]

    @property
    def bounds(self) -> tuple[int, ...]:
        return self.data.array.dims

    def size(self, b: Builder, dimension: int) -> Instruction:
        return self.sizes[dimension] or b.constant(S32, self.bounds[dimension])


Value = Padded | list["Value"]

# How each op works on padded arrays. The function gets a builder, the instruction and its operands.
HANDLERS = OpTable[Callable[..., Value]]()
pads = HANDLERS.handles


def unsupported(instr: Instruction, what: str) -> UnsupportedError:
    return UnsupportedError(f"{instr.op.opcode} %{instr.name} cannot be compiled with {what}", place=instr.place)


def on_padded(b: Builder, instr: Instruction, operands: Iterable[Instruction], sizes: Iterable[Size]) -> Value:
    """The instruction as it is, on other operands. Each of its results has these sizes."""
    result = b.emit(instr.op, *operands, shape=instr.shape.map_arrays(padded_shape), name=instr.name)
    listed = tuple(sizes)
    if isinstance(result.shape, ArrayShape):
        return Padded(result, listed)
    return [Padded(part, listed) for part in parts_of(b, result)]


def least(b: Builder, *sizes: Size) -> Size:
    """The size of dimensions that go together."""
    known = list(dict.fromkeys(filter(None, sizes)))
    return functools.reduce(lambda x, y: b.emit(ops.Minimum(), x, y), known) if known else None


def shared_sizes(b: Builder, arrays: Iterable[Padded]) -> tuple[Size, ...]:
    """The sizes of arrays that go together element by element. Scalars go with anything."""
    return tuple(least(b, *sizes) for sizes in zip(*(x.sizes for x in arrays if x.sizes), strict=True))


def positions(b: Builder, dims: Iterable[int], dimension: int) -> Instruction:
    return b.iota(ArrayShape(S32, dims), dimension)


def in_use(b: Builder, dims: Sequence[int], sizes: Sequence[Size]) -> Instruction:
    """Whether each position is within the sizes."""
    mask = b.full(ArrayShape(PRED, dims), True)
    for d, size in enumerate(sizes):
        if size:
            mask = b.adopt((positions(b, dims, d) < size) & mask)
    return mask


def only(sizes: Sequence[Size], dimensions: Iterable[int]) -> list[Size]:
    chosen = set(dimensions)
    return [size if d in chosen else None for d, size in enumerate(sizes)]


def filled(b: Builder, x: Instruction, sizes: Sequence[Size], value: Instruction | float) -> Instruction:
    """`x` with `value` beyond the sizes."""
    if not any(sizes):
        return x
    filler = blank(b, ArrayShape(x.array.type)) if isinstance(value, int) and value == 0 else value
    return b.adopt(select(in_use(b, x.array.dims, sizes), x, filler))
