"""Meshes: devices laid out along named axes, in terms of which Shardy and XLA's named shardings split arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.sharding.device_order import MAX_DEVICES, DeviceOrder, commas, ids_of
from hlo_tools.sharding.splits import Groups, Split
from hlo_tools.sharding.tiling import Tiling


class Axis(NamedTuple):
    """An axis of a mesh, or a sub-axis: its part of this `size`, after major parts whose sizes multiply to `before`."""

    name: str
    before: int = 1  # Shardy's "pre-size"
    size: int | None = None  # None for a whole axis

    def __str__(self) -> str:
        return _quoted(self.name) + ("" if self.size is None else f":({self.before}){self.size}")


Axes = tuple[Axis, ...]


class Mesh(NamedTuple):
    """`mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0))`"""

    axes: tuple[tuple[str, int], ...]  # each name and size, major first
    order: DeviceOrder = ()  # of the devices, row-major; empty where they count from 0

    @staticmethod
    def of(sizes: Mapping[str, int], order: DeviceOrder = ()) -> Mesh:
        return Mesh(tuple(sizes.items()), order)

    def __str__(self) -> str:
        text = "mesh[" + commas(f"{_quoted(name)}={size}" for name, size in self.axes) + "]"
        ids = commas(self.order) if isinstance(self.order, tuple) else str(self.order)
        return f"{text}, device_ids=({ids})" if ids else text

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.axes)

    @property
    def whole_axes(self) -> Axes:
        return tuple(Axis(name) for name, _ in self.axes)

    @property
    def devices(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def device_ids(self) -> tuple[int, ...]:
        return ids_of(self.order)

    def split(self, axes: Iterable[Axis]) -> Split:
        """Along these axes, major first."""
        result = Split.whole(self._places().count)
        for part in map(self._axis_split, axes):
            if not part.independent_of(result):
                raise HloError("a sharding uses an axis of its mesh twice")
            result *= part
        return result

    def tiling(
        self, dimensions: Sequence[Sequence[Axis]], manual: Sequence[Axis] = (), unreduced: Sequence[Axis] = ()
    ) -> Tiling:
        self.split(axis for axes in (*dimensions, manual, unreduced) for axis in axes)  # finds any overlap
        return Tiling(map(self.split, dimensions), self.split(manual), self.split(unreduced))

    def groups(self, axes: Iterable[Axis]) -> Groups:
        """The devices that differ only along these axes, in the order of the mesh. Replica groups mean this."""
        bounds = list(map(self._bounds, axes))
        # Cut wherever a listed part starts or ends, so that each is a run of the dimensions of one array.
        pieces = list(itertools.pairwise(sorted({1, self.devices, *itertools.chain(*bounds)})))
        inner = [d for start, end in bounds for d, (a, b) in enumerate(pieces) if start <= a and b <= end]
        if len(set(inner)) != len(inner) or any(b % a for a, b in pieces):
            raise HloError("the listed axes overlap")
        ids = np.array(self.device_ids or range(self.devices)).reshape([b // a for a, b in pieces])
        rows = ids.transpose([d for d in range(ids.ndim) if d not in inner] + inner)
        return tuple(map(tuple, rows.reshape(-1, math.prod(ids.shape[d] for d in inner)).tolist()))

    def _places(self) -> Split:
        """Each device's row-major position in the mesh."""
        if min(self.sizes.values(), default=1) < 1 or self.devices > MAX_DEVICES:
            raise HloError(f"the sizes of a mesh's axes must be positive, and give at most {MAX_DEVICES} devices")
        if not (ids := self.device_ids):
            return Split.each(self.devices)
        if sorted(ids) != list(range(self.devices)):
            raise HloError(f"a mesh of {self.devices} devices must list each id below {self.devices} once")
        return Split(np.argsort(ids))

    def _axis_split(self, axis: Axis) -> Split:
        start, end = self._bounds(axis)
        return self._places().major(end).minor(end // start)

    def _bounds(self, axis: Axis) -> tuple[int, int]:
        """The product of the sizes of all that is major to the axis, and that product times the axis's own size."""
        if axis.name not in (sizes := self.sizes):
            raise HloError(f"the mesh has no axis {axis.name!r}")
        size = sizes[axis.name] if axis.size is None else axis.size
        if min(axis.before, size) < 1 or sizes[axis.name] % (axis.before * size):
            raise HloError(f"({axis.before}){size} is no part of the axis {axis.name!r}")
        start = math.prod(list(sizes.values())[: list(sizes).index(axis.name)]) * axis.before
        return start, start * size


def _quoted(name: str) -> str:
    return f'"{name}"' if "'" in name else f"'{name}'"
