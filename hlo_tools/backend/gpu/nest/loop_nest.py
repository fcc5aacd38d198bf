"""A fusion as one loop nest: its iteration space, and what it stores at each point. No schedule changes these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from hlo_tools.analysis.accesses import Access, Trace
from hlo_tools.analysis.affine import Index, Point, Var, flattened, fresh_point, reshaped
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.analysis.index_maps import REDUCTIONS, dims_of, reduction_sizes, slice_starts
from hlo_tools.backend.emit.fusion.emitter import Emitter, is_searched
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopBody
from hlo_tools.backend.emit.fusion.reduction_loops import ReductionLoops
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.nest.unrolling import Stream, loads_of
from hlo_tools.backend.gpu.transforms.hoist_loads import hoist_loads
from hlo_tools.backend.gpu.transforms.narrow_indices import narrow_indices
from hlo_tools.backend.gpu.transforms.shared_divisors import share_reciprocals
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction


class NestBuilder(GridBuilder):
    """These passes suit a nest, which has little live but what it loads, and adds constants to addresses last."""

    def optimize(self, blocks: int) -> None:
        super().optimize(blocks)
        hoist_loads(self.current_block)
        share_reciprocals(self, self.current_block)
        narrow_indices(self, blocks, self.threads)


class _Output(NamedTuple):
    """`result[at] = instr[point]`"""

    instr: Instruction
    point: Point
    at: Point


class AxisAccesses(NamedTuple):
    """A point of the nest and its memory accesses, written in one variable for each axis."""

    variables: tuple[Var, ...]
    point: Point
    accesses: list[Access]


class FusionNest:
    """It visits each element of the results. An earlier launch has computed the instruction `precomputed`."""

    def __init__(self, body: Computation, target: Target, precomputed: Instruction | None = None) -> None:
        self.dims = dims_of(body.root)
        self._body, self._target, self._precomputed = body, target, precomputed
        self._result_dims = [leaf.dims for leaf in body.root.shape.arrays()]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @cached_property
    def space(self) -> IterationSpace:
        return IterationSpace(self._target, self.dims, self.body_at, self._is_known)

    @cached_property
    def by_axis(self) -> AxisAccesses:
        indices, variables = fresh_point([axis.size for axis in self.space.axes])
        point = self.space.point(indices)
        return AxisAccesses(variables, point, Trace(self.body_at(point).roots, self._is_known).accesses)

    def body_at(self, point: Point) -> LoopBody:
        outputs = self._outputs(point)
        offsets = [flattened(output.at, dims) for output, dims in zip(outputs, self._result_dims, strict=True)]
        return LoopBody([(output.instr, output.point) for output in outputs], offsets)

    @cached_property
    def streams(self) -> list[Stream]:
        leaves = zip(self.space.stores, self._body.root.shape.arrays(), strict=True)
        return [*loads_of(self.space.trace), *(Stream(offset, x.type.itemsize, x.size) for offset, x in leaves)]

    @cached_property
    def searches(self) -> bool:
        """Whether it branches to an operand of a concatenate."""
        return any(map(is_searched, self._body))

    def emitter(self, b: GridBuilder, unroll_terms: int = 0) -> Emitter:
        """One that emits no loop for a reduction of at most so many terms."""
        e = Emitter(b)
        for instr in self._body:
            if isinstance(instr.op, REDUCTIONS) and math.prod(dims := reduction_sizes(instr)) <= unroll_terms:
                e.reduction_loops[instr] = ReductionLoops(dims, None, 1, 1, unrolled=True)
        return e

    def store(self, e: Emitter, points: Sequence[Point]) -> None:
        if self.searches:
            e.compute([(x.instr, x.point) for point in points for x in self._outputs(point)])
        self.store_each([(e, point) for point in points])

    def store_each(self, places: Sequence[tuple[Emitter, Point]]) -> None:
        """All loads come first, as a result may share the buffer of an operand. Each result's stores come in a row."""
        computed = [[(e, x.at, e.read(x.instr, x.point)) for x in self._outputs(point)] for e, point in places]
        for result, stores in zip(places[0][0].results(self._body), zip(*computed, strict=True), strict=True):
            for e, at, element in stores:
                e.store(result, at, element)

    def _outputs(self, point: Point) -> list[_Output]:
        points = [reshaped(point, self.dims, dims) for dims in self._result_dims]
        return list(map(_Output, outputs_of(self._body), points, points))

    def _is_known(self, instr: Instruction, point: Point) -> bool:
        return instr is self._precomputed


class UpdateNest(FusionNest):
    """A dynamic-update-slice in place: it visits only the slice. Fusion lets no start be read from the array."""

    def __init__(self, body: Computation, hero: Instruction, target: Target) -> None:
        super().__init__(body, target)
        _, self._update, *starts = hero.operands
        self.dims = self._update.array.dims
        self._starts = slice_starts(starts, hero.array.dims, self.dims)

    def _outputs(self, point: Point) -> list[_Output]:
        return [_Output(self._update, point, tuple(map(Index.__add__, point, self._starts)))]
