"""What the text of one array's sharding means, as a tiling, and the text that XLA would give a tiling."""

from __future__ import annotations

import math
from collections import Counter
from functools import lru_cache

import numpy as np

from hlo_tools.errors import ShapeError
from hlo_tools.sharding.device_order import ids_of, order_of
from hlo_tools.sharding.forms import Grid, grid_of, maximal_device, named_sharding, unreduced_reduction
from hlo_tools.sharding.mesh import Axis, Mesh
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling


@lru_cache(1 << 14)
def extent(text: str) -> tuple[int | None, int | None]:
    """The rank and the number of devices that a sharding is for, where it says so."""
    if grid := grid_of(text):
        return grid.rank, math.prod(grid.sizes)
    if (named := named_sharding(text)) and named.dimensions and named.mesh.sizes:
        return len(named.dimensions), math.prod(named.mesh.sizes.values())
    return None, None


@lru_cache(1 << 14)
def check_devices(text: str, partitions: int) -> None:
    """One partition leaves the count of devices open."""
    ids = grid.devices if (grid := grid_of(text)) and isinstance(grid.devices, tuple) else ()
    if min(ids, default=0) < 0:  # only a whole array may be on a reserved device, such as the host
        raise sharding_error(text, f"names device {min(ids)}, which is negative")
    for id, count in Counter(ids if (device := maximal_device(text)) is None else [device]).items():
        if count > 1:
            raise sharding_error(text, f"names device {id} more than once")
        if partitions > 1 and id >= partitions:
            raise sharding_error(text, f"names device {id}, but num_partitions={partitions}")


@lru_cache(1 << 14)
def read_tiling(text: str, rank: int, devices: int) -> Tiling | None:
    """None for `{unknown}`."""
    if (device := maximal_device(text)) is not None:
        return Tiling.maximal(rank, devices, device)
    if text.startswith("{unknown"):
        return None
    if "unreduced" in text and (reduction := unreduced_reduction(text)) != "sum":
        raise sharding_error(text, f"leaves a {reduction} unreduced, but only sums are supported")
    whole, each = Split.whole(devices), Split.each(devices)
    if grid := grid_of(text):
        tiling = _from_grid(grid)
    elif (named := named_sharding(text)) and (named.dimensions or any(named.sets.values())):
        manual, unreduced = (named.sets.get(kind, ()) for kind in ("manual", "unreduced"))
        tiling = named.mesh.expanded().tiling(named.dimensions or [()] * rank, manual, unreduced)
    else:
        is_manual, is_unreduced = text.startswith("{manual"), text.startswith("{unreduced")
        return Tiling((whole,) * rank, each if is_manual else whole, each if is_unreduced else whole)
    if tiling.devices == 1:
        return Tiling.replicated(rank, devices)
    if tiling.devices != devices:
        raise sharding_error(text, f"has {tiling.devices} devices, but num_partitions={devices}")
    if tiling.rank != rank and not tiling.tiles.is_whole:
        raise sharding_error(text, f"splits an array of rank {tiling.rank}, but the value has rank {rank}")
    return tiling if tiling.rank == rank else tiling.with_splits((whole,) * rank)


def _from_grid(grid: Grid) -> Tiling:
    """A grid is a mesh whose axes have no names."""
    mesh = Mesh({str(number): size for number, size in enumerate(grid.sizes)}, ids_of(grid.devices))
    axes = [Axis(name) for name in mesh.sizes]
    last = list(zip(axes[grid.rank :], grid.purposes, strict=True))
    manual, unreduced = ([axis for axis, purpose in last if purpose == kind] for kind in ("manual", "unreduced"))
    return mesh.tiling([[axis] for axis in axes[: grid.rank]], manual, unreduced)


def sharding_error(text: str, problem: str) -> ShapeError:
    return ShapeError(f"the sharding {text} {problem}", attribute="sharding")


@lru_cache(1 << 14)
def tiling_text(tiling: Tiling) -> str:
    if tiling.device is not None:
        return f"{{maximal device={tiling.device}}}"
    if tiling.devices == 1:
        return "{replicated}"
    rest = tiling.used.rest()
    sizes = (*tiling.counts, tiling.manual.count, tiling.unreduced.count, rest.count)
    order = order_of(np.argsort((tiling.used * rest).positions).tolist())
    return f"{{{Grid(sizes, order, ('manual', 'unreduced', 'replicated'))}}}"
