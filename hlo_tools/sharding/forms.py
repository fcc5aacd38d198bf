"""The four forms in which HLO writes the sharding of one array. `str` gives XLA's spelling, without the braces."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.sharding.device_order import DeviceOrder, commas, order_of
from hlo_tools.sharding.mesh import Axes, Axis, Mesh
from hlo_tools.sharding.tiling import Tiling

KINDS = ("replicated", "manual", "unknown", "unreduced")


class Uniform(NamedTuple):
    """`replicated`: no dimension is split, and all devices are alike."""

    kind: str  # one of KINDS
    reduction: str = ""  # the "max" of `unreduced=max`

    def __str__(self) -> str:
        return f"{self.kind}={self.reduction}" if self.reduction else self.kind


class Maximal(NamedTuple):
    """`maximal device=3`: one device holds the whole array."""

    device: int
    mesh_keyword: str = ""  # "maximal_mesh" or "single_device", if it is written as a mesh of one device

    def __str__(self) -> str:
        if self.mesh_keyword:
            return f"{self.mesh_keyword}[device_id={self.device}]"
        return f"maximal device={self.device}"


class TileAssignment(NamedTuple):
    """`devices=[2,1,2]<=[4] last_tile_dims={manual}`: GSPMD's array of device ids, with a tile for each."""

    sizes: tuple[int, ...]
    devices: DeviceOrder
    last_tile_dims: tuple[str, ...] = ()  # the kinds of the trailing dimensions, which split no data

    @staticmethod
    def of(tiling: Tiling) -> TileAssignment:
        copies = tiling.used.rest()
        sizes = (*tiling.counts, tiling.manual.count, tiling.unreduced.count, copies.count)
        ids = sorted(range(tiling.devices), key=(tiling.used * copies).positions.__getitem__)
        return TileAssignment(sizes, order_of(ids), ("manual", "unreduced", "replicated"))

    @property
    def rank(self) -> int:
        return len(self.sizes) - len(self.last_tile_dims)

    def check(self) -> None:
        """Raise HloError unless there is a device for each tile."""
        count = len(self.devices) if isinstance(self.devices, tuple) else self.devices.count()
        if min(self.sizes, default=0) < 1 or math.prod(self.sizes) != count or self.rank < 0:
            raise HloError(f"{count} devices do not fill a grid of {{{commas(self.sizes)}}}")

    def canonical(self) -> TileAssignment | Uniform:
        """As XLA keeps it: without trailing dimensions of size 1, and uniform if it splits nothing."""
        counts = self.sizes[: self.rank]
        last = [(kind, n) for kind, n in zip(self.last_tile_dims, self.sizes[self.rank :], strict=True) if n > 1]
        if (len(last) == 1 and math.prod(counts) == 1) or not (counts or last):
            return Uniform(last[0][0] if last else "replicated")
        devices = self.devices if isinstance(self.devices, tuple) else self.devices.shortest()
        return TileAssignment((*counts, *(n for _, n in last)), devices, tuple(kind for kind, _ in last))

    def tiling(self) -> Tiling:
        """A tile assignment is a mesh with an axis for each dimension."""
        mesh = Mesh.of({str(number): size for number, size in enumerate(self.sizes)}, self.devices)
        axes = mesh.whole_axes
        last = list(zip(axes[self.rank :], self.last_tile_dims, strict=True))
        manual, unreduced = ([axis for axis, kind in last if kind == wanted] for wanted in ("manual", "unreduced"))
        return mesh.tiling([[axis] for axis in axes[: self.rank]], manual, unreduced)

    def __str__(self) -> str:
        ids = commas(self.devices) if isinstance(self.devices, tuple) else f"<={self.devices}"
        text = f"devices=[{commas(self.sizes)}]{ids}"
        if self.last_tile_dims == ("replicated",):
            return f"{text} last_tile_dim_replicate"
        return f"{text} last_tile_dims={{{', '.join(self.last_tile_dims)}}}" if self.last_tile_dims else text


class NamedSharding(NamedTuple):
    """`mesh['a'=2,'b'=2], [{'a'}, {?}], manual={'b'}`: splits along the axes of a mesh, in HLO and in Shardy."""

    mesh: Mesh
    dimensions: tuple[Axes, ...] = ()  # the axes that split each, major first; empty for any rank with no split
    open_dimensions: tuple[int, ...] = ()  # those marked `?`, which propagation may split further
    replicated: Axes = ()
    unreduced: Axes = ()
    manual: Axes = ()
    reduction: str = ""  # "sum", "max" or "min", if it is written: what is left to do over the unreduced axes
    priorities: tuple[int, ...] = ()  # of each dimension, lowest first to propagate; only Shardy's syntax has them

    @property
    def axis_sets(self) -> dict[str, Axes]:
        """Those of `replicated`, `unreduced` and `manual` that are not empty, by name."""
        sets = {"replicated": self.replicated, "unreduced": self.unreduced, "manual": self.manual}
        return {kind: axes for kind, axes in sets.items() if axes}

    def with_rank(self, rank: int) -> NamedSharding:
        """With `rank` unsplit dimensions, if it lists none."""
        return self if self.dimensions else self._replace(dimensions=((),) * rank)

    def renamed(self, names: dict[str, str]) -> NamedSharding:
        """With these new names for the axes of the mesh."""

        def rename(axes: Axes) -> Axes:
            return tuple(Axis(names[name], before, size) for name, before, size in axes)

        return self._replace(
            mesh=Mesh.of({names[name]: size for name, size in self.mesh.axes}, self.mesh.order),
            dimensions=tuple(map(rename, self.dimensions)),
            replicated=rename(self.replicated),
            unreduced=rename(self.unreduced),
            manual=rename(self.manual),
        )

    def tiling(self) -> Tiling:
        return self.mesh.tiling(self.dimensions, self.manual, self.unreduced)

    def __str__(self) -> str:
        sets = self.axis_sets
        if not self.dimensions and not sets:
            return f"{self.mesh}, replicated"
        if not self.dimensions and not self.replicated and list(sets.values()) == [self.mesh.whole_axes]:
            return f"{self.mesh}, {Uniform('unreduced', self.reduction) if self.unreduced else 'manual'}"
        dimensions = (_axes_text(axes, d in self.open_dimensions) for d, axes in enumerate(self.dimensions))
        listed = (f"{kind}={self.reduction * (kind == 'unreduced')}{_axes_text(axes)}" for kind, axes in sets.items())
        return ", ".join([str(self.mesh), f"[{', '.join(dimensions)}]", *listed])


ShardingForm = Uniform | Maximal | TileAssignment | NamedSharding


def _axes_text(axes: Axes, is_open: bool = False) -> str:
    return "{" + ", ".join([*map(str, axes), *"?" * is_open]) + "}"
