"""The heuristics that choose a loop nest's schedule."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hlo_tools.analysis.accesses import Trace, staged_row_dims
from hlo_tools.analysis.affine import Index, Point, Var, flattened, index_of, vars_of
from hlo_tools.analysis.fusions import is_hero
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.backend.cpu.nest.columns import can_reduce_in_bands
from hlo_tools.backend.cpu.nest.schedule import (
    MAX_BODY_COPIES,
    MAX_TILE,
    Loop,
    LoopNest,
    NestSchedule,
    instructions_under,
    reduction_instructions,
    staged_instructions,
)
from hlo_tools.backend.cpu.nest.transposes import is_transposed_read
from hlo_tools.backend.cpu.tasks import choose_task_count
from hlo_tools.backend.emit.fusion.emitter import unstaged
from hlo_tools.backend.emit.fusion.iteration_space import CHEAP_WORK, IterationSpace, LoopAxis, LoopBody, most_runs
from hlo_tools.backend.emit.fusion.reduction_loops import ReductionLoops, choose_reduction_loops, reduction_space
from hlo_tools.backend.emit.fusion.reductions import has_loops
from hlo_tools.backend.target import CACHE_LINE_BYTES, Target
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div, round_up

_SPLIT_NODES = 60  # how much code index-set splitting may add to remove the guards of pads and concatenates
_MANY_SPLITS, _LEAST_SHARED_PIECE = 64, 128  # a piece, in elements, is what lies between two splits
_WORTH_UNROLLING = 2_000_000  # simple operations; less does not repay four times the code
_WORTH_SHARING = 30_000  # simple operations; a second core then saves more than it takes to hand it a task
_MOST_UNROLLED_WORK = 400  # at one point
_MOST_INTERLEAVED = 6
_MOST_INTERLEAVED_NODES = 200
_RAGGED = 1.25  # a vector of 3, 5 or 6 lanes is loaded and stored in two pieces
_MOST_RECOMPUTED_TERMS = 2048  # several tasks do not each compute a reduction that is longer than this
_LEAST_TILED_ELEMENTS = 2048  # a smaller array does not repay the time to compile the shuffles
_MOST_TILED_READS = 4
_BLOCK_ROWS, _BLOCK_LENGTH = 64, 256  # of the operand, in one task of a large transpose
_MOST_BLOCKED_ELEMENTS = 1 << 24  # beyond that the blocks grow longer, which bounds the number of tasks
_BYTES_PER_OPERATION = 8  # that come from beyond the L2 cache in the time of a simple operation
_PREFETCH_BYTES, _TILE_PREFETCH_BYTES = 4096, 128
# The band, and the widths that get one, set the order of a sum. So they do not depend on the target's caches.
_BAND = 16
_BANDED_WIDTHS = range(64, 16385)  # narrower rows are one stream anyway, and wider accumulators would leave the cache
_LEAST_TASK_COLUMNS = 512  # fewer make the streams too short, which is accepted only to give every core a task


def choose_nest(
    target: Target,
    dims: Sequence[int],
    body: Callable[[Point], LoopBody],
    is_known: Callable[[Instruction, Point], bool] = lambda instr, point: False,
    *,
    parallel: bool,
) -> NestSchedule:
    """`is_known` tells the values that will have been computed before the nest."""
    if 0 in dims:
        return NestSchedule((), None, (), ())
    space = IterationSpace(target, dims, body, is_known)
    outputs = [instr for instr, _ in body(_any_point(dims)).roots]
    line_tile = _line_tile(target, space, outputs) if parallel else None
    nontemporal = bool(line_tile) and target.gains_from_stream_hints
    footprint = _footprint(space, outputs) if parallel else 0
    nest = _choose_loops(
        target, space, parallel=parallel, footprint=footprint, line_tile=line_tile if nontemporal else None
    )
    loops = _in_cache_blocks(nest.loops) if line_tile and not nontemporal else nest.loops
    instructions = instructions_under(outputs)
    rows = tuple(_choose_row(target, instr) for instr in staged_instructions(instructions))
    reductions = tuple(_choose_reduction(target, instr) for instr in reduction_instructions(instructions))
    schedule = NestSchedule(loops, nest.band, rows, reductions, nontemporal=nontemporal)
    is_streaming = 2 * footprint >= target.l2_bytes
    return _with_prefetch(schedule) if is_streaming and target.gains_from_stream_hints else schedule


def _choose_row(target: Target, instr: Instruction) -> LoopNest:
    count, plain = staged_row_dims(instr), unstaged(instr)
    row_dims, dims = dims_of(instr)[:count], dims_of(instr)[count:]
    row = _any_point(row_dims)

    def body(point: Point) -> LoopBody:
        return LoopBody([(plain, row + point)], [flattened(point, dims)])

    space = IterationSpace(
        target, dims, body, lambda other, point: other is not plain and _is_hoisted(row, other, point)
    )
    return _choose_loops(target, space, parallel=False, repeats=math.prod(row_dims))


def _choose_reduction(target: Target, instr: Instruction) -> ReductionLoops:
    point = _any_point(dims_of(instr))
    return choose_reduction_loops(instr, reduction_space(target, instr, point, partial(_is_hoisted, point)))


def _any_point(dims: Sequence[int]) -> Point:
    """The point of one iteration of the loops around those that are being chosen."""
    return tuple(index_of(Var(size)) for size in dims)


def _is_hoisted(outer: Point, instr: Instruction, point: Point) -> bool:
    """A reduction or a staged row that depends only on `outer` is computed ahead of the loops inside it.

    So is a hero, whose elements are given to the nest.
    """
    return is_hero(instr) or (has_loops(instr) and vars_of(point[: staged_row_dims(instr)]) <= vars_of(outer))


def _choose_loops(
    target: Target,
    space: IterationSpace,
    *,
    parallel: bool,
    repeats: int = 1,
    footprint: int = 0,
    line_tile: int | None = None,
) -> LoopNest:
    """The loops stay in row-major order, but with a `line_tile`. `repeats` says how often the nest runs."""
    vector, interleaved = _vector_axis(space)
    tile = None if interleaved else _tile_axis(space, vector)
    band = _BAND if _is_column_reduction(space, vector) else None
    steps = dict.fromkeys(space.axes, 1)
    if vector:
        steps[vector] = _tile_size(space) if tile else _vector_lanes(space, vector, repeats)
    if tile:
        steps[tile] = _tile_size(space)
    if interleaved:
        steps[interleaved] = interleaved.size
    if line_tile and vector and tile:
        # Non-temporal stores are as quick in any order, so the reads are made the streams.
        steps = {axis: steps[axis] for axis in space.axes if axis not in (vector, tile)}
        steps |= dict.fromkeys((vector, tile), line_tile)
    tasks = _task_count(target, space.cost(vector, interleaved=bool(interleaved)), footprint) if parallel else 1
    splits = _splits(target, space, vector)
    task_sizes = _task_sizes(target, space, steps, tasks, vector if band else None, splits)
    loops = (
        Loop(
            axis=space.axes.index(axis),
            extent=axis.size,
            kind="vector" if axis is vector else "tile" if axis is tile else "serial",
            step=steps[axis],
            task_size=task_sizes[axis],
            splits=() if axis is interleaved else splits[axis],
        )
        for axis in steps
    )
    return LoopNest(tuple(loops), band)


# Vectorisation


def _vector_axis(space: IterationSpace) -> tuple[LoopAxis | None, LoopAxis | None]:
    """The axis along the lanes, and a short last axis to unroll inside it. Rows are staged outside the vector loop."""
    rows = [vars_of(row) for instr, row in space.trace.loops() if staged_row_dims(instr) is not None]
    choices = [axis for axis in reversed(space.axes) if all(row.isdisjoint(axis.variables) for row in rows)]
    cheapest = min([*choices, None], key=space.cost)
    if choices[:2] == space.axes[::-1][:2] and _pays_to_interleave(space, cheapest):
        return choices[1], choices[0]
    return cheapest, None


def _pays_to_interleave(space: IterationSpace, otherwise: LoopAxis | None) -> bool:
    """Whether to unroll a short last axis, such as the channels of an image, and vectorise the one before it."""
    if len(space.axes) < 2:
        return False
    outer, inner = space.axes[-2:]
    nodes = inner.size * len(space.trace.nodes)
    if inner.size > _MOST_INTERLEAVED or outer.size < space.lanes or nodes > _MOST_INTERLEAVED_NODES:
        return False
    is_dense = all((at.stride(outer.step), at.stride(inner.step)) == (inner.size, 1) for at in space.stores)
    is_ragged = otherwise is inner and inner.size.bit_count() > 1
    return is_dense and space.cost(outer, interleaved=True) < space.cost(otherwise) * (_RAGGED if is_ragged else 1)


def _vector_lanes(space: IterationSpace, axis: LoopAxis, repeats: int) -> int:
    """A reduction or a long formula is a chain of dependent operations. Several registers hide its latency."""
    lanes = space.lanes
    work = sum(cost for variables, cost in space.trace.work.items() if axis.step in variables)
    is_cached = bool(space.trace.outer) or repeats > 1
    if any(axis.step in outer and var.size >= 8 for var, outer in space.trace.outer.items()):
        while lanes < 4 * space.lanes and 2 * lanes <= axis.size and space.is_cheap:
            lanes *= 2
    elif CHEAP_WORK <= work <= _MOST_UNROLLED_WORK and axis.size >= 32 * lanes:
        lanes *= 4 if repeats * space.cost(axis) >= _WORTH_UNROLLING else 1
    elif work < CHEAP_WORK and is_cached and axis.size % (2 * lanes) == 0 and axis.size >= 32 * lanes:
        # The row is in the cache after its reductions, so the loop's own counting sets the pace.
        lanes *= 2 if repeats * space.cost(axis) >= _WORTH_UNROLLING / 2 else 1
    return min(lanes, axis.size)


# Tiled transposes and column reductions


def _tile_size(space: IterationSpace) -> int:
    """The side of a transpose's square tile."""
    return min(max(space.lanes, 4), MAX_TILE)


def _tile_axis(space: IterationSpace, vector: LoopAxis | None) -> LoopAxis | None:
    """The other axis of a transpose: reads that would be gathers along the lanes are contiguous along it."""
    size = _tile_size(space)
    if vector is None or space.trace.outer or vector.size < size or vector.step.runs < _LEAST_TILED_ELEMENTS:
        return None
    for axis in reversed(space.axes):
        reads = sum(is_transposed_read(access, axis.step, vector.step) for access in space.trace.accesses)
        if axis.size >= size and 0 < reads <= _MOST_TILED_READS:
            return axis
    return None


def _is_column_reduction(space: IterationSpace, vector: LoopAxis | None) -> bool:
    """Whether the nest has just one reduction, whose columns are long and lie side by side along the lanes."""
    loops = space.trace.loops()
    if vector is None or vector is not space.axes[-1] or vector.size not in _BANDED_WIDTHS or len(loops) != 1:
        return False
    instr, point = loops[0]
    if not can_reduce_in_bands(instr) or vector.step not in vars_of(point):
        return False
    reduced = [var for var in space.trace.outer if var.size > 1]
    is_tall = bool(reduced) and math.prod(reduction_sizes(instr)) > 2 * _BAND
    return is_tall and any((offset.stride(reduced[-1]) or 0) >= _BANDED_WIDTHS.start for offset in space.offsets)


# Streams


def _footprint(space: IterationSpace, outputs: Sequence[Instruction]) -> int:
    """About how many bytes the nest reads and writes."""
    reads = Counter[Instruction]()
    for access in space.trace.accesses:
        reads[access.instr] += most_runs(access.offset.vars)
    read = sum(min(count, x.array.size) * x.array.type.itemsize for x, count in reads.items())
    return read + math.prod(space.dims) * sum(x.array.type.itemsize for x in outputs)


def _with_prefetch(schedule: NestSchedule) -> NestSchedule:
    """A staged row takes longest to compute, so the prefetches go there. A transpose has a stream for each row."""
    if schedule.nontemporal or schedule.band:  # the processor follows those streams well by itself
        return schedule
    if any(loop.kind == "tile" for loop in schedule.loops):
        return replace(schedule, prefetch_bytes=_TILE_PREFETCH_BYTES)
    rows = tuple(replace(row, prefetch_bytes=_PREFETCH_BYTES) for row in schedule.rows)
    return replace(schedule, prefetch_bytes=_PREFETCH_BYTES, rows=rows)


def _line_tile(target: Target, space: IterationSpace, outputs: Sequence[Instruction]) -> int | None:
    """For a transpose whose results the cores' own caches cannot hold, the side of a tile that writes whole lines."""
    sizes = [x.array.type.itemsize for x in outputs]
    size = max(_tile_size(space), CACHE_LINE_BYTES // min(sizes))
    if math.prod(space.dims) * sum(sizes) <= target.cores * target.l2_bytes or size > MAX_TILE:
        return None
    vector, interleaved = _vector_axis(space)
    tile = None if interleaved else _tile_axis(space, vector)
    if vector is None or tile is None or vector.size % size or tile.size < size:
        return None
    is_aligned = all(at.stride(vector.step) == 1 and (at.stride(tile.step) or 1) % size == 0 for at in space.stores)
    return size if is_aligned and not any(x.array.type.is_complex for x in outputs) else None


def _in_cache_blocks(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
    """The rows of such a transpose crowd into few cache sets, so a task reads only a few of them at a time."""
    scale = ceil_div(math.prod(loop.extent for loop in loops), _MOST_BLOCKED_ELEMENTS)
    sizes = {"tile": _BLOCK_LENGTH * scale, "vector": _BLOCK_ROWS}
    return tuple(
        replace(loop, task_size=min(round_up(sizes[loop.kind], loop.step), loop.extent)) if loop.kind in sizes else loop
        for loop in loops
    )


# Tasks


def _task_count(target: Target, cost: float, footprint: int) -> int:
    """Data that another kernel left is seldom in this core's cache, so moving it may take longer than the arithmetic.

    With equally many tasks for each core, a core also gets the same part of an array in one kernel as in the next.
    """
    tasks = choose_task_count(max(cost, footprint / _BYTES_PER_OPERATION), target)
    if cost >= _WORTH_SHARING:
        tasks = max(tasks, min(2, target.cores))
    return round_up(tasks, target.cores) if tasks > target.cores else tasks


def _task_sizes(
    target: Target,
    space: IterationSpace,
    steps: dict[LoopAxis, int],
    tasks: int,
    columns: LoopAxis | None,
    splits: dict[LoopAxis, tuple[int, ...]],
) -> dict[LoopAxis, int]:
    """Divide the outermost axes first, until there are about that many tasks. `steps` is in the loops' order."""
    sizes, parallel_depth, elements = {}, _parallel_depth(space), math.prod(axis.size for axis in space.axes)
    for depth, axis in enumerate(steps):
        iterations = ceil_div(axis.size, steps[axis])
        parts = min(iterations, max(tasks, 1)) if depth < parallel_depth else 1
        if len(splits[axis]) > _MANY_SPLITS and elements < _LEAST_SHARED_PIECE * len(splits[axis]):
            parts = 1  # finding its part of each piece would take a task longer than computing the piece
        if axis is columns:
            parts = min(parts, max(target.cores, axis.size // _LEAST_TASK_COLUMNS))
        sizes[axis] = min(ceil_div(iterations, parts) * steps[axis], axis.size)
        tasks = round(tasks / parts)
    return sizes


def _parallel_depth(space: IterationSpace) -> int:
    """Splitting below a reduction's loop makes every task recompute it, which is allowed only for a short one."""
    outers = space.trace.outer
    around = {var: outer.difference(outers) for var, outer in outers.items()}  # nested inner loops count as one
    long = [outer for var, outer in around.items() if var.runs > _MOST_RECOMPUTED_TERMS * most_runs(outer)]
    return min(map(space.depth, long), default=len(space.axes))


# Index-set splitting


def _splits(target: Target, space: IterationSpace, vector: LoopAxis | None) -> dict[LoopAxis, tuple[int, ...]]:
    trace, found, copies = space.trace, {}, 1
    # AVX2 has no masked load of narrow elements, and reads them one at a time.
    is_narrow = any(access.instr.array.type.itemsize < 4 for access in trace.accesses)
    lacks_masks = target.is_avx2 and is_narrow
    guards = [*trace.positions, *(_window_edges(trace) if lacks_masks else ())]
    least_size = 3 * space.lanes if lacks_masks else 64
    for axis in reversed(space.axes):
        boundaries = axis.sign_changes(trace.concat_guards)
        # Between two boundaries only one operand of a concatenate is left, so splitting there adds little code.
        size = len(trace.nodes) / (len(boundaries) + 1)
        most_nodes = min(len(trace.nodes) + _SPLIT_NODES, size * (MAX_BODY_COPIES // _MOST_INTERLEAVED))
        is_long = axis is vector and axis.size >= least_size
        both = boundaries | axis.sign_changes(guards) if is_long else boundaries
        splits = next((x for x in (both, boundaries) if copies * (len(x) + 1) * size <= most_nodes), set())
        copies *= len(splits) + 1
        found[axis] = tuple(sorted(splits))
    return found


def _window_edges(trace: Trace) -> list[Index]:
    """Each guard at the place in its window where it is least. Where that holds, the window needs no guard."""
    edges = []
    for guard in trace.positions:
        window = [(var, n) for var, n in guard.terms.items() if isinstance(var, Var) and var in trace.outer]
        edges.append(sum((index_of(var) * -n + min(0, n * (var.size - 1)) for var, n in window), guard))
    return edges
