"""A fusion as one loop nest: its iteration space, and what it stores at each point. No schedule changes these."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from hlo_tools.analysis.accesses import Access, Trace
from hlo_tools.analysis.affine import Index, Point, Var, flattened, fresh_point, reshaped
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.analysis.index_maps import dims_of, slice_starts
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopBody
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction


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

    def store(self, e: Emitter, point: Point) -> None:
        """All loads come before any store, as a result may share the buffer of an operand."""
        outputs = self._outputs(point)
        elements = [e.read(output.instr, output.point) for output in outputs]
        for result, output, element in zip(e.results(self._body), outputs, elements, strict=True):
            e.store(result, output.at, element)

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


@contextmanager
def strided_loop(b: GridBuilder, start: Value, stop: Value, stride: int) -> Iterator[Value]:
    """The branch keeps idle threads from running hoisted loads, which would race with another thread's store."""
    with b.when(b.compare("slt", start, stop)), b.loop(start, stop, stride) as number:
        yield number
