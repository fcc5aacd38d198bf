"""Split reductions: an ordered reduction, such as an argmax, with many terms and too few results to fill the device.

A first launch reduces consecutive ranges of the terms into the workspace, and a second combines these partial results.
Long reductions that commute do not come here: `tree_reduction_rewriter` has split them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Point, fresh_point
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.analysis.reducers import commutes
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.reductions import Accumulators, Reduction, has_loops, reduction_at
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridKernel
from hlo_tools.backend.gpu.nest.batches import Batch, Partial
from hlo_tools.backend.gpu.nest.chunks import Chunks
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest, NestBuilder
from hlo_tools.backend.gpu.nest.maps import MapSchedule, map_over
from hlo_tools.backend.gpu.nest.reductions import ReductionSchedule
from hlo_tools.backend.gpu.nest.thread_groups import GroupPlan, ThreadGroup
from hlo_tools.backend.gpu.nest.unrolling import check_unrolling
from hlo_tools.backend.gpu.spaces import delinearized, indices_at
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above, power_below, round_up

_MIN_TERMS = 16 * BLOCK_SIZE  # of a block
_SPLITS = range(4, 513)  # fewer do not repay a launch
_BUSY_BLOCKS = 512
_MAX_SPLITS = 4096
_UNROLL = 4


@dataclass(frozen=True)
class SplitReductionSchedule(Schedule):
    """`block_size` and `columns` are powers of two, and there must be a term for each thread."""

    kind = "split-reduction"

    splits: int  # ranges of the terms of each result
    block_size: int
    combine: MapSchedule  # of the second launch
    columns: int = 1  # adjacent results that share a block of the first launch, in the column layout
    vector_size: int = 1  # as in a `ReductionSchedule`, for the first launch
    unroll: int = 1
    combine_threads: int = 1  # that share a result in the second launch; with several, a thread has one element


def choose_split(body: Computation, whole: Schedule) -> SplitReductionSchedule | None:
    """`whole` is the schedule without splits. None if that will do, or if a broadcast would repeat the combining."""
    instr, size = _ordered_reduction(body), math.prod(dims_of(body.root))
    if instr is None or not isinstance(whole, ReductionSchedule) or size > (results := math.prod(dims_of(instr))):
        return None
    columns = min(WARP, power_above(results)) if whole.layout == "column" else 1
    terms, blocks = math.prod(reduction_sizes(instr)), ceil_div(results, columns)
    splits = min(terms * columns // _MIN_TERMS, _BUSY_BLOCKS // blocks, _SPLITS[-1])
    if splits not in _SPLITS:
        return None
    threads = min(power_below(splits // 2), BLOCK_SIZE)
    combine = MapSchedule(min(BLOCK_SIZE, power_above(round_up(size * threads, WARP))), 1)
    unroll = min(_UNROLL, whole.unroll)
    return SplitReductionSchedule(splits, BLOCK_SIZE, combine, columns, whole.vector_size, unroll, threads)


def emit_split(kernel: GridKernel, body: Computation, schedule: SplitReductionSchedule) -> None:
    instr = _ordered_reduction(body)
    require(instr, "split-reduction is for a fusion whose only inner loop is a reduce that must keep its order")
    assert instr is not None
    b, terms = NestBuilder(kernel, schedule.block_size), math.prod(reduction_sizes(instr))
    require_range("splits", schedule.splits, 1, _MAX_SPLITS)
    require_power_of_two("columns", schedule.columns, b.threads)
    threads = b.threads // schedule.columns
    require(schedule.splits * threads <= terms, f"splits times a group's threads must not exceed the {terms} terms")
    trace = Trace([(instr, fresh_point(dims_of(instr))[0])], lambda instr, point: False)
    check_unrolling(trace, schedule.vector_size, schedule.unroll, 0)
    partials = _PartialResults(kernel, instr, schedule)
    partials.compute(b, GroupPlan(threads, "column", schedule.vector_size, schedule.unroll))
    _combine(kernel, FusionNest(body, kernel.target, instr), partials, schedule)


def _ordered_reduction(body: Computation) -> Instruction | None:
    """The fusion's only inner loop, if that is a reduce whose reducer is not known to commute."""
    loops = list(filter(has_loops, body))
    if len(loops) != 1 or not isinstance(loops[0].op, ops.Reduce) or commutes(loops[0]):
        return None
    return None if 0 in dims_of(loops[0]) + dims_of(body.root) else loops[0]


class _PartialResults:
    """In the workspace: an array for each result of the reduce, with a last dimension for the splits."""

    def __init__(self, kernel: GridKernel, instr: Instruction, schedule: SplitReductionSchedule) -> None:
        terms = math.prod(reduction_sizes(instr))
        chunks = terms // math.gcd(terms, schedule.vector_size)
        self.instr, self._length = instr, ceil_div(chunks, schedule.splits)
        self.splits = ceil_div(chunks, self._length)  # so that none is empty
        self._dims, self._types = (*dims_of(instr), self.splits), [leaf.type for leaf in instr.shape.arrays()]
        self._offsets = [kernel.reserve_workspace(math.prod(self._dims) * type.itemsize) for type in self._types]

    def compute(self, b: NestBuilder, plan: GroupPlan) -> None:
        """A launch with a thread group for each partial result. Spare groups repeat the last result."""
        e, dims, columns = Emitter(b), dims_of(self.instr), b.threads // plan.threads
        results = math.prod(dims)
        grid = (ceil_div(results, columns), self.splits)
        group, (tile, nth) = ThreadGroup(b, e, plan, math.prod(grid)), delinearized(b, b.block, grid)
        number, split = tile * columns + group.number, e.variable(nth, self.splits)
        point = tuple(map(e.variable, delinearized(b, b.op("smin", number, results - 1), dims), dims))
        batch = Batch([reduction_at(e, self.instr, point)])
        terms = group.hoist(batch.dims, batch.reads)
        total = group.all_reduce(batch, terms, for_all=False, first=split * self._length, length=self._length)
        with b.when(b.compare("eq", group.rank, 0) & b.compare("slt", number, results)):
            for array, element in zip(self.arrays(e), batch.elements(total), strict=True):
                e.store(array, (*point, split), element)
        b.launch(math.prod(grid))

    def arrays(self, e: Emitter) -> list[Array]:
        return [Array(e.b.workspace(at), type, self._dims) for at, type in zip(self._offsets, self._types, strict=True)]


class _OfPartialResults(Reduction):
    """The same reduction, with the partial results as its terms."""

    def __init__(self, e: Emitter, partials: _PartialResults, point: Point) -> None:
        super().__init__(e, partials.instr, point, None)
        self._arrays = partials.arrays(e)

    def term(self, inner: Point) -> Accumulators:
        return [self.e.load(array, (*self.point, *inner)) for array in self._arrays]


def _combine(kernel: GridKernel, nest: FusionNest, partials: _PartialResults, schedule: SplitReductionSchedule) -> None:
    """The second launch, which also runs the rest of the fusion."""
    b, threads = NestBuilder(kernel, schedule.combine.block_size), schedule.combine_threads
    e = Emitter(b)
    require_power_of_two("combine_threads", threads, b.threads)
    if threads == 1:
        e.bind(partials.instr, lambda point: _combined_by_one(e, partials, point))
        map_over(b, e, nest, schedule.combine)
        return
    require(schedule.combine == MapSchedule(b.threads, 1), "with combine_threads, combine gives only a block size")
    blocks = ceil_div(nest.size * threads, b.threads)
    group = ThreadGroup(b, e, GroupPlan(threads, "row", unroll=_UNROLL), blocks)
    number = b.block * group.per_block + group.number
    point = nest.space.point(indices_at(e, b.op("smin", number, nest.size - 1), nest.space.axes))
    for instr, at, _ in Trace(nest.body_at(point).roots, lambda instr, _: instr is partials.instr).accesses:
        if instr is partials.instr:
            batch = Batch([_OfPartialResults(e, partials, at)])
            total = group.all_reduce(batch, Chunks(e, [partials.splits], 1, tuple), for_all=True)
            e.remember(instr, at, batch.results(total)[0])
    with b.when(b.compare("eq", group.rank, 0) & b.compare("slt", number, nest.size)):
        nest.store(e, [point])
    b.launch(blocks)


def _combined_by_one(e: Emitter, partials: _PartialResults, point: Point) -> Element:
    batch = Batch([_OfPartialResults(e, partials, point)])
    initial = batch.initial()

    def step(split: Value, carried: Sequence[Value]) -> Partial:
        return batch.step((*carried, initial[-1]), (e.variable(split, partials.splits),))[:-1]

    return tuple(e.b.for_loop(0, partials.splits, 1, initial[:-1], step))
