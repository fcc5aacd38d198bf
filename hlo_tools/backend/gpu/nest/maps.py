"""Maps: each thread computes whole elements by itself. Adjacent threads take adjacent ones, so accesses coalesce."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hlo_tools.analysis.affine import Point
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest, strided_loop
from hlo_tools.backend.gpu.spaces import indices_at
from hlo_tools.backend.schedules import Schedule, require_range
from hlo_tools.ir.sizes import ceil_div, round_up

_LARGE = 2**18  # elements; beyond this there are enough threads, and each takes several to amortise its setup
_ELEMENTS_PER_THREAD = 4
_MAX_ELEMENTS_PER_THREAD = 2**16


@dataclass(frozen=True)
class MapSchedule(Schedule):
    kind = "map"

    block_size: int
    elements_per_thread: int  # they lie `block_size` apart


def choose_map(size: int, *, has_inner_loops: bool) -> MapSchedule:
    elements = _ELEMENTS_PER_THREAD if size > _LARGE and not has_inner_loops else 1
    return MapSchedule(min(BLOCK_SIZE, round_up(size, WARP)), elements)


def emit_map(kernel: GridKernel, nest: FusionNest, schedule: MapSchedule) -> None:
    with each_point(kernel, nest, schedule) as (e, point):
        nest.store(e, point)


@contextmanager
def each_point(kernel: GridKernel, nest: FusionNest, schedule: MapSchedule) -> Iterator[tuple[Emitter, Point]]:
    """Add a launch that runs the body of the `with` once for each point of the nest."""
    require_range("elements_per_thread", schedule.elements_per_thread, 1, _MAX_ELEMENTS_PER_THREAD)
    b = GridBuilder(kernel, schedule.block_size)
    e, per_block = Emitter(b), b.threads * schedule.elements_per_thread
    first = b.block * per_block
    with strided_loop(b, first + b.thread, b.op("smin", first + per_block, nest.size), b.threads) as number:
        yield e, nest.space.point(indices_at(e, number, nest.space.axes))
    b.launch(ceil_div(nest.size, per_block))
