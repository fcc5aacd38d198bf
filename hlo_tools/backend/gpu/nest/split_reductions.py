"""Split reductions: an ordered reduction, such as an argmax, with many terms and too few results to fill the device.

A first launch reduces consecutive ranges of the terms into the workspace. In a second, a thread that reads a result
combines its partial results. Long reductions that commute do not come here: `tree_reduction_rewriter` has split them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.affine import Point
from hlo_tools.analysis.index_maps import REDUCTIONS, dims_of, reduction_sizes
from hlo_tools.analysis.reducers import monoid_of
from hlo_tools.backend.emit.elements import Element, flatten, regroup
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.reductions import reduction_at
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest
from hlo_tools.backend.gpu.nest.maps import MapSchedule, choose_map, each_point
from hlo_tools.backend.gpu.nest.thread_groups import ThreadGroup
from hlo_tools.backend.gpu.spaces import delinearized
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import Schedule, require, require_range
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction

_MIN_TERMS = 8 * BLOCK_SIZE  # of a split
_SPLITS = range(8, 257)  # fewer do not repay a launch, and one thread combines them all
_BUSY_BLOCKS = 1024
_MAX_SPLITS = 4096


@dataclass(frozen=True)
class SplitReductionSchedule(Schedule):
    kind = "split-reduction"

    splits: int  # blocks for each result
    block_size: int
    combine: MapSchedule  # of the second launch


def choose_split(body: Computation) -> SplitReductionSchedule | None:
    """None if there is no such reduction, or if a broadcast would repeat the work of combining."""
    instr, size = _ordered_reduction(body), math.prod(dims_of(body.root))
    if instr is None or size > (results := math.prod(dims_of(instr))):
        return None
    splits = min(math.prod(reduction_sizes(instr)) // _MIN_TERMS, _BUSY_BLOCKS // results, _SPLITS[-1])
    if splits not in _SPLITS:
        return None
    return SplitReductionSchedule(splits, BLOCK_SIZE, choose_map(size, has_inner_loops=False))


def emit_split(kernel: GridKernel, body: Computation, schedule: SplitReductionSchedule) -> None:
    instr = _ordered_reduction(body)
    require(instr, "split-reduction is for a fusion whose only inner loop is a reduce that must keep its order")
    assert instr is not None
    b, terms = GridBuilder(kernel, schedule.block_size), math.prod(reduction_sizes(instr))
    require_range("splits", schedule.splits, 1, _MAX_SPLITS)
    require(schedule.splits * b.threads <= terms, f"splits times block_size must not exceed the {terms} terms")
    nest, partials = FusionNest(body, kernel.target, instr), _PartialResults(kernel, instr, schedule.splits)
    partials.compute(b)
    with each_point(kernel, nest, schedule.combine) as (e, point):
        e.bind(instr, lambda at: partials.combined(e, at))
        nest.store(e, point)


def _ordered_reduction(body: Computation) -> Instruction | None:
    """The fusion's only inner loop, if that is a reduce whose reducer is not known to commute."""
    loops = [x for x in body if isinstance(x.op, REDUCTIONS) or staged_row_dims(x) is not None]
    if len(loops) != 1 or not isinstance(loops[0].op, ops.Reduce) or monoid_of(loops[0].op.to_apply):
        return None
    return None if 0 in dims_of(loops[0]) + dims_of(body.root) else loops[0]


class _PartialResults:
    """In the workspace: an array for each result of the reduce, with a last dimension for the splits."""

    def __init__(self, kernel: GridKernel, instr: Instruction, splits: int) -> None:
        self.instr, self.splits, self.dims = instr, splits, (*dims_of(instr), splits)
        self.types = [leaf.type for leaf in instr.shape.arrays()]
        self.offsets = [kernel.reserve_workspace(math.prod(self.dims) * type.itemsize) for type in self.types]

    def compute(self, b: GridBuilder) -> None:
        """A launch with one block for each partial result."""
        blocks = math.prod(self.dims)
        group = ThreadGroup(b, b.threads, "row", blocks)
        e, numbers = group.e, delinearized(b, b.block, self.dims)
        at = tuple(map(e.variable, numbers, self.dims))
        total = group.all_reduce(reduction_at(e, self.instr, at[:-1]), numbers[-1], self.splits)
        with b.when(b.compare("eq", b.thread, 0)):
            for array, element in zip(self._arrays(e), total, strict=True):
                e.store(array, at, element)
        b.launch(blocks)

    def combined(self, e: Emitter, point: Point) -> Element:
        reduction = reduction_at(e, self.instr, point)
        initial = reduction.initial()

        def step(split: Value, carried: Sequence[Value]) -> list[Value]:
            partial = [e.load(array, (*point, e.variable(split, self.splits))) for array in self._arrays(e)]
            return flatten(reduction.combine(regroup(carried, initial), partial))

        return tuple(e.b.for_loop(0, self.splits, 1, flatten(initial), step))

    def _arrays(self, e: Emitter) -> list[Array]:
        return [Array(e.b.workspace(at), type, self.dims) for at, type in zip(self.offsets, self.types, strict=True)]
