"""Maps: each thread computes whole elements by itself. Adjacent threads take adjacent chunks, so accesses coalesce."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hlo_tools.analysis.affine import unflattened
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridKernel
from hlo_tools.backend.gpu.nest.chunks import Chunks, Workers, only_below
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest, NestBuilder
from hlo_tools.backend.gpu.nest.unrolling import (
    SHORT_TERMS,
    Stream,
    check_unrolling,
    code_size,
    major,
    vector_size,
)
from hlo_tools.backend.gpu.transforms.vectorize import VECTOR_BYTES
from hlo_tools.backend.schedules import Schedule, require, require_range
from hlo_tools.ir.sizes import ceil_div, power_below, round_up

_SMALL = 2**12  # elements; so few are done soonest with a thread for each
_LARGE = 2**18  # elements; beyond this every core has threads enough
_SMALL_CODE, _LARGE_CODE = 256, 2048  # the most operations of a thread below that size, and above it
_UNROLL = 4
_MAX_ELEMENTS_PER_THREAD = 2**16


@dataclass(frozen=True)
class MapSchedule(Schedule):
    """Each thread computes whole elements. `vector_size` is a power of two up to 16, here and in other nests."""

    kind = "map"
    ordering = ("vector_size", "unroll_terms")

    block_size: int
    elements_per_thread: int  # a multiple of `vector_size`
    vector_size: int = 1  # the adjacent elements of a chunk; a thread's chunks lie `block_size` chunks apart
    unroll: int = 1  # chunks in an iteration, whose loads are in flight together
    unroll_terms: int = 0  # a reduction of at most so many terms has no loop


def choose_map(nest: FusionNest) -> MapSchedule:
    if nest.size <= _SMALL and not (nest.size and nest.space.trace.outer):
        return MapSchedule(min(BLOCK_SIZE, round_up(max(nest.size, 1), WARP)), 1)
    trace = nest.space.trace
    terms = SHORT_TERMS if code_size(trace, SHORT_TERMS) <= _LARGE_CODE else 0
    vector = unroll = 1
    # Loops would keep the elements of a chunk apart.
    if nest.size > _SMALL and max(trace.trips.values(), default=0) <= terms:
        most = power_below(int((_LARGE_CODE if nest.size >= _LARGE else _SMALL_CODE) // code_size(trace, terms)))
        streams, axes = major(nest.streams), nest.space.axes
        along = [var for axis in axes for var in axis.variables]
        vector = min(most, vector_size(streams, along, lambda _: along[-1]))
        if nest.searches:  # a chunk must lie in one operand of a concatenate, for its elements to share the branches
            bounds = [*streams, *(Stream(guard, 1, 0) for guard in trace.concat_guards)]
            vector = math.gcd(vector, along[-1].size, vector_size(bounds, along, lambda _: along[-1]))
        elif nest.size >= _LARGE and not trace.outer:  # make up for narrow accesses by their number
            unroll = min(_UNROLL, most // vector, VECTOR_BYTES // (vector * max(x.itemsize for x in streams)))
    block_size = min(BLOCK_SIZE, round_up(nest.size, WARP))
    return MapSchedule(block_size, vector * unroll, vector, unroll, terms if trace.outer else 0)


def emit_map(kernel: GridKernel, nest: FusionNest, schedule: MapSchedule) -> None:
    b = NestBuilder(kernel, schedule.block_size)
    map_over(b, nest.emitter(b, schedule.unroll_terms), nest, schedule)


def map_over(b: NestBuilder, e: Emitter, nest: FusionNest, schedule: MapSchedule) -> None:
    """Store each point of the nest, and launch."""
    space, size = nest.space, schedule.vector_size
    check_unrolling(space.trace, size, schedule.unroll, schedule.unroll_terms)
    require_range("elements_per_thread", schedule.elements_per_thread, 1, _MAX_ELEMENTS_PER_THREAD)
    require(schedule.elements_per_thread % size == 0, "vector_size must divide elements_per_thread")
    require(size <= nest.size, f"vector_size must not exceed the {nest.size} elements")
    axes, per_block = [axis.size for axis in space.axes], b.threads * schedule.elements_per_thread // size
    chunks, workers = Chunks(e, axes, size, space.point), Workers(e, b.thread, b.threads, schedule.unroll)
    blocks = ceil_div(chunks.count, per_block)
    workers.visit_segment(chunks.count, b.block, per_block, lambda numbers: nest.store(e, chunks.points(*numbers)))
    if rest := nest.size % size:
        with only_below(e, e.variable(b.global_thread, blocks * b.threads), rest) as number:
            nest.store(e, [space.point(unflattened(number + (nest.size - rest), axes))])
    b.launch(blocks)
