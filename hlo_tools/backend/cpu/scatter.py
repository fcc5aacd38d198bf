"""Scatter, in place.

Updates to one element must be applied in the order of their index vectors. So tasks divide the result among
themselves, never the updates: each visits the index vectors in order, and applies those that land in its partition.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import ZERO, Index, Point, Var, flattened, index_of, unflattened
from hlo_tools.backend.cpu.tasks import (
    MAX_LANES,
    TASK_COST,
    TASKS_PER_CORE,
    ParallelLoop,
    choose_task_size,
    serial_loops,
    vector_loop,
)
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.scatter_windows import ScatterWindows
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.backend.schedules import Schedule, require, require_range
from hlo_tools.backend.target import CACHE_LINE_BYTES, Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_ELEMENT_COST = 4
_WINDOW_PER_PARTITION = 32  # elements of a window that pay for reading its index once more, as each partition does
_BLOCK = 2048  # index vectors that are filtered at a time
_PREFETCH_DISTANCE, _ZEN_PREFETCH_DISTANCE = 4, 8  # windows; a Zen core keeps more misses in flight
_PREFETCHED_BYTES = 512  # of each window; further on, the hardware prefetcher takes over


@dataclass(frozen=True)
class ScatterSchedule(Schedule):
    """A work item is one partition, at one point of the dimensions along which updates never collide."""

    kind = "scatter"
    ordering = ()
    partitioned_dimension: int | None  # an indexed one of the result
    partitions: int  # its ranges. A work item reads all the indices, and updates one range
    lanes: int  # along the last dimension of a window
    prefetch_distance: int  # in windows; 0 for no prefetching
    task_size: int


class _ScatterLoops(ScatterWindows):
    """The dimensions of the updates, by the kind of loop that runs over them."""

    def __init__(self, hero: Instruction[ops.Scatter]) -> None:
        super().__init__(hero)
        op, indexed = self.op, self.op.scatter_dims_to_operand_dims
        first_indexed = min(indexed, default=0)
        # Updates that differ in one of these never collide.
        self.parallel = [u for d, u in sorted(self.follows.items()) if d in op.input_batching_dims or d < first_indexed]
        self.ordered = [u for u in self.batch if u not in self.parallel]
        self.window = [u for u in op.update_window_dims if u not in self.parallel and self.sizes[u] > 1]
        # Dimensions of the result in which a window has size 1, so that it lies in one partition.
        self.partitionable = [d for d in indexed if self.start_count(d) == self.dims[d]]
        self.is_empty = 0 in self.dims + self.sizes

    def count(self, dimensions: list[int]) -> int:
        return math.prod(self.sizes_of(dimensions))


def choose_scatter(body: Computation, hero: Instruction, target: Target) -> ScatterSchedule:
    scatter, types = _ScatterLoops(hero), [leaf.type for leaf in hero.shape.arrays()]
    if scatter.is_empty:
        return ScatterSchedule(None, 1, 1, 0, 1)
    dimension, partitions = _choose_partitions(scatter, target)
    lanes = target.lanes(max(type.real.itemsize for type in types))
    misses_cache = math.prod(scatter.dims) * types[0].itemsize > 2 * target.l2_bytes
    has_long_rows = scatter.count(scatter.window[-1:]) * types[0].itemsize >= 2 * CACHE_LINE_BYTES
    distance = _ZEN_PREFETCH_DISTANCE if target.cpu.startswith("znver") else _PREFETCH_DISTANCE
    prefetches = misses_cache and has_long_rows and scatter.count(scatter.ordered) > distance
    cost = _ELEMENT_COST * scatter.count(scatter.ordered + scatter.window) / partitions
    task_size = choose_task_size(scatter.count(scatter.parallel) * partitions, cost, target)
    return ScatterSchedule(dimension, partitions, lanes, distance if prefetches else 0, task_size)


def _choose_partitions(scatter: _ScatterLoops, target: Target) -> tuple[int | None, int]:
    if not scatter.partitionable:
        return None, 1
    d = max(scatter.partitionable, key=scatter.dims.__getitem__)
    wanted = TASKS_PER_CORE * target.cores // scatter.count(scatter.parallel)
    affordable = scatter.count(scatter.window) // _WINDOW_PER_PARTITION
    count = min(wanted, affordable, scatter.dims[d], math.prod(scatter.sizes) // (4 * TASK_COST))
    return (d, count) if count > 1 else (None, 1)


def _check(scatter: _ScatterLoops, schedule: ScatterSchedule) -> None:
    d, allowed = schedule.partitioned_dimension, scatter.partitionable
    require(d is None or d in allowed, f"partitioned_dimension must be null or among {allowed}")
    require_range("partitions", schedule.partitions, 1, 1 if d is None else scatter.dims[d])
    require_range("lanes", schedule.lanes, 1, MAX_LANES)
    require_range("prefetch_distance", schedule.prefetch_distance, 0, _BLOCK)


class _ScatterItem:
    """The loop of one work item over the index vectors, which are numbered in row-major order."""

    def __init__(
        self, e: Emitter, scatter: _ScatterLoops, schedule: ScatterSchedule, body: Computation, item: Point
    ) -> None:
        self.e, self.b, self.scatter, self.schedule, self.results = e, e.b, scatter, schedule, e.results(body)
        self.parallel, self.partition = dict(zip(scatter.parallel, item[:-1], strict=True)), item[-1]
        self.count = scatter.count(scatter.ordered)
        *self.outer, self.last = scatter.sizes_of(scatter.window) or [1]

    def run(self) -> None:
        if self.schedule.prefetch_distance:
            self._run_with_prefetch()
            return
        with serial_loops(self.e, self.scatter.sizes_of(self.scatter.ordered)) as at, self.b.when(self._applies(at)):
            self._apply(at)

    def _run_with_prefetch(self) -> None:
        """List the vectors that apply, without a branch. The list then tells which memory will be needed soon."""
        b, numbers = self.b, self.b.scratch(8 * _BLOCK)

        def append_if_applies(number: Value, found: Sequence[Value]) -> list[Value]:
            b.store(b.offset(numbers, found[0], I64), number)
            return [found[0] + b.cast("zext", self._applies(self._numbered(number)), I64)]

        def listed(i: Value) -> Point:
            return self._numbered(b.load(b.offset(numbers, i, I64), I64))

        with b.loop(0, self.count, _BLOCK) as first:
            (found,) = b.for_loop(first, b.op("smin", first + _BLOCK, self.count), 1, [b.index(0)], append_if_applies)
            with b.loop(0, found) as i:
                self._prefetch(listed(b.op("smin", i + self.schedule.prefetch_distance, found - 1)))
                self._apply(listed(i))

    def _numbered(self, number: Value) -> Point:
        return unflattened(self.e.variable(number, self.count), self.scatter.sizes_of(self.scatter.ordered))

    def _applies(self, at: Point) -> Value:
        """Whether the window lies wholly in the result, and in this item's partition."""
        b, scatter, source = self.b, self.scatter, self._source(at, ())
        applies, d = scatter.fits(self.e, source), self.schedule.partitioned_dimension
        if d is not None:
            height = ceil_div(scatter.dims[d], self.schedule.partitions)
            start = scatter.starts(self.e, source)[d]
            applies &= b.compare("ult", start - self.e.value(self.partition * height), height)
        return applies

    def _apply(self, at: Point) -> None:
        e, origin = self.e, self._origin(at)
        with serial_loops(e, self.outer) as outer:
            for index in vector_loop(e, self.last, self.schedule.lanes):
                source = self._source(at, (*outer, index))
                target = self.scatter.target(origin, source)
                old = [e.load(result, target) for result in self.results]
                new = e.call(self.scatter.op.to_apply, [*old, *(e.read(x, source) for x in self.scatter.updates)])
                for result, element in zip(self.results, new, strict=True):
                    e.store(result, target, element)

    def _prefetch(self, at: Point) -> None:
        """The window's first row, in each array where that is contiguous."""
        e, column = self.e, Var(self.last)
        source = self._source(at, (*[ZERO] * len(self.outer), index_of(column)))
        rows = [(x, flattened(self.scatter.target(self._origin(at), source), x.dims)) for x in self.results]
        trace = Trace([(update, source) for update in self.scatter.updates], e.is_known)
        rows += [(e.operand(x), offset) for x, _, offset in trace.accesses if isinstance(x.op, ops.Parameter)]
        for array, offset in rows:
            if offset.stride(column) == 1 and all(map(e.is_bound, offset.vars - {column})):
                start, _ = e.address(array, offset - index_of(column))
                for distance in range(0, min(self.last * array.type.itemsize, _PREFETCHED_BYTES), CACHE_LINE_BYTES):
                    self.b.prefetch(self.b.offset(start, distance))

    def _origin(self, at: Point) -> dict[int, Index]:
        return self.scatter.origin(self.e, self._source(at, ()))

    def _source(self, at: Point, in_window: Point) -> Point:
        indices = self.parallel | dict(zip(self.scatter.ordered + self.scatter.window, at + in_window, strict=False))
        return tuple(indices.get(u, ZERO) for u in range(len(self.scatter.sizes)))


def emit_scatter(kernel: Kernel, body: Computation, hero: Instruction, schedule: ScatterSchedule) -> None:
    scatter = _ScatterLoops(hero)
    if scatter.is_empty:
        return
    _check(scatter, schedule)
    e = Emitter(PhaseBuilder(kernel))
    parallel = ParallelLoop([*scatter.sizes_of(scatter.parallel), schedule.partitions], schedule.task_size)
    with parallel.points(e) as item:
        _ScatterItem(e, scatter, schedule, body, item).run()
    e.b.add_phase(parallel.tasks)
