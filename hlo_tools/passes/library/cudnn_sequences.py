"""Where the sequences of cuDNN's attention lie in an array of [batch, head, position, feature]."""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import S32
from hlo_tools.passes.library.arithmetic import reshaped
from hlo_tools.passes.shorthands import joined, picked, total, within


def from_pages(b: Builder, pages: Instruction, table: Instruction) -> Instruction:
    """The batch dimension of a paged cache holds pages, and the table lists those of each sequence."""
    (_, heads, length, features), (batch, _, count, _) = pages.array.dims, table.array.dims
    chosen = b.reshape(
        picked(b, pages, 0, reshaped(b, table, [batch * count])), (batch, count, heads, length, features)
    )
    return joined(b, chosen, [[0], [2], [1, 3], [4]])


class Sequences(NamedTuple):
    """The length of each sequence. Where several are packed into one row of the batch, also its first element."""

    lengths: Instruction
    offsets: Instruction | None = None

    def is_inside(self, b: Builder, dims: tuple[int, ...], position: int) -> Instruction:
        """Whether the index along the dimension `position` is below the length of its sequence."""
        lengths = b.broadcast(b.convert(reshaped(b, self.lengths, dims[:1]), S32), dims, [0])
        return b.compare(Direction.LT, b.iota(ArrayShape(S32, dims), position), lengths)

    def unpacked(self, b: Builder, x: Instruction) -> Instruction:
        """One sequence to a row, with zeros past its end: cuDNN does not read what is there, which may be NaN."""
        if self.offsets is not None:
            grid = ArrayShape(S32, (self.lengths.array.size, x.array.dims[2]))
            places = b.emit(ops.Add(), b.broadcast(self._starts(b, x.array), grid.dims, [0]), b.iota(grid, 1))
            x = _from_tokens(b, x, b.reshape(places, [grid.size]), grid.dims[0])
        return b.emit(ops.Select(), self.is_inside(b, x.array.dims, 2), x, b.zeros(x.array))

    def packed(self, b: Builder, x: Instruction, batch: int) -> Instruction:
        """The inverse of `unpacked`. A token that belongs to no sequence is zero."""
        if self.offsets is None:
            return x
        count, _, length, _ = x.array.dims
        grid = ArrayShape(S32, (batch * length, count))
        places = b.iota(grid, 0) - b.broadcast(self._starts(b, x.array), grid.dims, [1])
        lengths = b.broadcast(b.convert(b.reshape(self.lengths, [count]), S32), grid.dims, [1])
        is_owner = within(b, places, 0, lengths)
        sources = b.iota(grid, 1) * length + places
        y = _from_tokens(b, x, total(b, select(is_owner, sources, 0), [1]), batch)
        is_owned = total(b, b.convert(is_owner, S32), [1]) > 0
        is_owned = b.broadcast(b.reshape(is_owned, (batch, length)), y.array.dims, [0, 2])
        return select(is_owned, y, b.zeros(y.array))

    def _starts(self, b: Builder, array: ArrayShape) -> Instruction:
        """In tokens, counted through the whole batch."""
        assert self.offsets is not None
        offsets = b.slice(b.reshape(self.offsets, [self.offsets.array.size]), 0, 0, self.lengths.array.size)
        return b.convert(offsets, S32) / (array.dims[1] * array.dims[3])


def _from_tokens(b: Builder, x: Instruction, places: Instruction, batch: int) -> Instruction:
    """A batch of the tokens at `places`, which count through all the rows of `x`."""
    _, heads, length, features = x.array.dims
    tokens = picked(b, joined(b, x, [[0, 2], [1], [3]]), 0, places)
    return b.transpose(b.reshape(tokens, (batch, length, heads, features)), (0, 2, 1, 3))
