"""Meshes: devices laid out along named axes, in terms of which Shardy and XLA's named shardings split arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.sharding.device_order import MAX_DEVICES
from hlo_tools.sharding.splits import Groups, Split
from hlo_tools.sharding.tiling import Tiling


class Axis(NamedTuple):
    """An axis of a mesh, or the part of it of this `size` that follows major parts of size `before` in all."""

    name: str
    before: int = 1
    size: int | None = None


class Mesh(NamedTuple):
    sizes: dict[str, int]
    device_ids: Sequence[int] = ()  # in row-major order; none where they count from 0

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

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
        if min(self.sizes.values(), default=1) < 1 or self.devices > MAX_DEVICES:
            raise HloError(f"the sizes of a mesh's axes must be positive, and give at most {MAX_DEVICES} devices")
        if not self.device_ids:
            return Split.each(self.devices)
        if sorted(self.device_ids) != list(range(self.devices)):
            raise HloError(f"a mesh of {self.devices} devices must list each id below {self.devices} once")
        return Split(np.argsort(self.device_ids))

    def _axis_split(self, axis: Axis) -> Split:
        start, end = self._bounds(axis)
        return self._places().major(end).minor(end // start)

    def _bounds(self, axis: Axis) -> tuple[int, int]:
        """Into how many pieces the mesh is cut by all that is major to the axis, and by that and the axis."""
        if axis.name not in self.sizes:
            raise HloError(f"the mesh has no axis {axis.name!r}")
        size = self.sizes[axis.name] if axis.size is None else axis.size
        if min(axis.before, size) < 1 or self.sizes[axis.name] % (axis.before * size):
            raise HloError(f"({axis.before}){size} is no part of the axis {axis.name!r}")
        start = math.prod(list(self.sizes.values())[: list(self.sizes).index(axis.name)]) * axis.before
        return start, start * size
