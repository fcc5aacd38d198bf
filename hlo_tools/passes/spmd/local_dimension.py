"""Cutting and masking one dimension of a local array, differently at each position of a split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.passes.shorthands import blank, index_type, within
from hlo_tools.passes.spmd.halo_transfers import moved_by, overlap
from hlo_tools.passes.spmd.shards import ShardBuilder
from hlo_tools.sharding.splits import Split


class LocalDimension(NamedTuple):
    """Dimension `d` of an array. Sequences have an entry for each position of `split`."""

    b: ShardBuilder
    local: Instruction
    d: int
    split: Split

    @property
    def size(self) -> int:
        return self.local.array.dims[self.d]

    def padded(self, value: Instruction | None, low: int, high: int, interior: int = 0) -> LocalDimension:
        """With no value, the padding is undefined."""
        shape, here = self.local.array, PadDim(low, high, interior)
        padding = [here if d == self.d else PadDim(0, 0) for d in range(shape.rank)]
        return self._replace(local=self.b.pad(self.local, value or blank(self.b, ArrayShape(shape.type)), padding))

    def cut(self, start: Instruction, size: int) -> LocalDimension:
        return self._replace(local=self.b.dynamic_slice(self.local, self.d, start, size))

    def shifted(self, starts: Sequence[int | None], size: int) -> Instruction:
        """`size` elements from each start. Those outside the array, or with no start, are undefined."""
        known = [start for start in starts if start is not None] or [0]
        first, last = min(known), max(known)
        low = max(-first, 0)
        wide = self.padded(None, low, max(last + size - self.size, 0))
        if first == last:
            return self.b.slice(wide.local, self.d, low + first, low + first + size)
        return wide.cut(self._own([low + (first if start is None else start) for start in starts]), size).local

    def kept(self, parts: Sequence[range], others: Instruction) -> Instruction:
        """The array within each part, and `others`, a scalar or an array, outside it."""
        b, type = self.b, index_type(self.size)
        first, stop = (self._own([getattr(part, end) if part else 0 for part in parts]) for end in ("start", "stop"))
        inside = within(b, b.iota(ArrayShape(type, [self.size]), 0), b.convert(first, type), b.convert(stop, type))
        return b.adopt(select(b.broadcast(inside, self.local.array.dims, [self.d]), self.local, others))

    def laid_over(
        self, base: Instruction | None, origins: Sequence[int], held: Sequence[range], needed: Sequence[range]
    ) -> Instruction:
        """The `needed` elements of a whole dimension: from this array where it has them, and otherwise from `base`.

        The array starts at `origins` in that dimension, and of its elements only those that are `held` count.
        """
        found = list(map(overlap, held, needed))
        starts = [want.start - at if part else None for at, part, want in zip(origins, found, needed, strict=True)]
        moved = self._replace(local=self.shifted(starts, max(1, *map(len, needed))))
        if base is None or found == list(needed):
            return moved.local
        return moved.kept([moved_by(part, -want.start) for part, want in zip(found, needed, strict=True)], base)

    def _own(self, values: Sequence[int]) -> Instruction:
        return self.b.per_device(values[position] for position in self.split.positions)
