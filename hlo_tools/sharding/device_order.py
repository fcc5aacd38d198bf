"""The order of the devices in a tile assignment, a mesh or replica groups: a list of ids, or a transposed iota."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hlo_tools.errors import HloError

MAX_DEVICES = 1 << 22
_MAX_AXES = 32


def commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


@dataclass(frozen=True)
class IotaOrder:
    """`[2,4]T(1,0)`: the ids from 0, laid out in `dims`, transposed, and read in row-major order."""

    dims: tuple[int, ...]
    transposition: tuple[int, ...]

    @staticmethod
    def of(dims: Iterable[int], transposition: Iterable[int] | None = None) -> IotaOrder:
        dims = tuple(dims)
        return IotaOrder(dims, tuple(transposition or range(len(dims))))

    def __str__(self) -> str:
        is_plain = self.transposition == tuple(range(len(self.dims)))
        return f"[{commas(self.dims)}]" + ("" if is_plain else f"T({commas(self.transposition)})")

    def count(self) -> int:
        """Raises HloError unless the order is valid."""
        dims = self.dims
        if not 0 < len(dims) <= _MAX_AXES or min(dims) < 1 or math.prod(dims) > MAX_DEVICES:
            raise HloError(f"the sizes {{{commas(dims)}}} must be positive, and give at most {MAX_DEVICES} devices")
        if sorted(self.transposition) != list(range(len(dims))):
            raise HloError(f"{{{commas(self.transposition)}}} does not permute {len(dims)} dimensions")
        return math.prod(dims)

    def shortest(self) -> IotaOrder:
        """As XLA spells it: dimensions of size 1 go, and neighbours that the transposition keeps together merge."""
        kept = [d for d, size in enumerate(self.dims) if size > 1]
        runs: list[list[int]] = []
        for d in (kept.index(d) for d in self.transposition if d in kept):
            if runs and runs[-1][-1] == d - 1:
                runs[-1].append(d)
            else:
                runs.append([d])
        merged = sorted(runs)
        sizes = [math.prod(self.dims[kept[d]] for d in run) for run in merged]
        return IotaOrder.of(sizes or [1], [merged.index(run) for run in runs])


DeviceOrder = IotaOrder | tuple[int, ...]


def ids_of(order: DeviceOrder) -> tuple[int, ...]:
    if isinstance(order, tuple):
        return order
    return tuple(np.arange(order.count()).reshape(order.dims).transpose(order.transposition).ravel().tolist())


def order_of(ids: Sequence[int]) -> DeviceOrder:
    """An iota if one gives these ids, and otherwise their list."""
    runs: list[tuple[int, int]] = []  # the stride and the size of each axis, major first
    block = 1
    while block < len(ids):
        stride, size = ids[block], 2
        while size * block < len(ids) and ids[size * block] == size * stride:
            size += 1
        runs.insert(0, (stride, size))
        block *= size
    source = sorted(range(len(runs)), key=lambda axis: -runs[axis][0])
    iota = IotaOrder.of([runs[axis][1] for axis in source] or [1], [source.index(axis) for axis in range(len(runs))])
    return iota if block == len(ids) and ids_of(iota) == tuple(ids) else tuple(ids)
