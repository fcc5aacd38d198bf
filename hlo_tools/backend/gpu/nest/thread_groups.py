"""Thread groups: the threads of a block that compute the reductions and the staged rows of one row together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

from hlo_tools.analysis.accesses import live_reads, staged_row_dims
from hlo_tools.analysis.affine import Point, vars_of
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.backend.emit.elements import flatten, number_element, regroup, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter, unstaged
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopBody
from hlo_tools.backend.emit.fusion.reductions import Accumulators, Reduction, reduction_at
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import SHARED_ALIGNMENT, GridBuilder
from hlo_tools.backend.gpu.spaces import indices_at, size_of
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import require_power_of_two
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import ElementType

# Which threads of a block make a group. For a row reduction they are adjacent. For a column reduction they are
# interleaved with those of the block's other groups. Either way, a warp reads adjacent elements.
ThreadLayout = Literal["row", "column"]


class ThreadGroup:
    """`size` threads, a power of two. Its methods emit shuffles and barriers, which the whole block must reach."""

    def __init__(self, b: GridBuilder, size: int, layout: ThreadLayout, blocks: int, serial_below: int = 1) -> None:
        require_power_of_two("block_size", b.threads, b.device.threads_per_block)
        self.b, self.e, self._blocks, self._serial_below = b, Emitter(b), blocks, serial_below
        self.size, self.per_block = size, b.threads // size
        self._stride = self.per_block if layout == "column" else 1  # from one of its threads to the next
        # This thread's number in the group, and the group's number in the block.
        self.rank = b.op("udiv", b.thread, self._stride) & size - 1
        self.number = b.thread & self._stride - 1 if self._stride > 1 else b.op("udiv", b.thread, size)

    def hoist(self, dims: Sequence[int], body: Callable[[Point], LoopBody]) -> IterationSpace:
        """Compute the reductions and staged rows that are invariant in a loop over `dims`, and give its axes."""
        e = self.e
        space = IterationSpace(self.b.target, dims, body, e.is_known)
        for instr, point in space.trace.loops():
            if not all(map(e.is_bound, vars_of(point))):
                continue
            if staged_row_dims(instr) is not None:
                self._stage(instr, point)
            elif not e.is_known(instr, point):
                self._compute_reduction(instr, point)
        return space

    def _stage(self, instr: Instruction, row: Point) -> None:
        b, e, dims = self.b, self.e, dims_of(instr)[len(row) :]
        plain = unstaged(instr)
        space = self.hoist(dims, lambda point: LoopBody([(plain, row + point)]))
        array = self._allocate(instr.array.type, dims)
        with b.loop(self.rank, math.prod(dims), self.size) as number:
            point = space.point(indices_at(e, number, space.axes))
            e.store(array, point, e.read(plain, row + point))
        b.barrier()
        e.remember_row(instr, row, array)

    def _allocate(self, type: ElementType, dims: tuple[int, ...]) -> Array:
        """An array for this group in shared memory. One that does not fit there spills to the workspace."""
        b, group_bytes = self.b, math.prod(dims) * type.itemsize
        block_bytes = group_bytes * self.per_block
        if b.shared_bytes + block_bytes + SHARED_ALIGNMENT <= b.device.shared_bytes:
            pointer = b.shared(block_bytes)
        else:
            spilled = b.workspace(b.kernel.reserve_workspace(block_bytes * self._blocks))
            pointer = b.offset(spilled, b.block * block_bytes)
        return Array(b.offset(pointer, self.number * group_bytes), type, dims)

    # Reductions

    def _compute_reduction(self, instr: Instruction, point: Point) -> None:
        reduction, terms = reduction_at(self.e, instr, point), math.prod(reduction_sizes(instr))
        # With no identity to start from, each thread needs at least one term.
        if terms < max(self._serial_below, 0 if reduction.monoid else self.size):
            self.e.read(instr, point)
            return
        total = reduction.combine(reduction.initial(), self.all_reduce(reduction))
        self.e.remember(instr, point, tuple(flatten(reduction.result(total))))

    def all_reduce(self, reduction: Reduction, split: Value | int = 0, splits: int = 1) -> Accumulators:
        """Combine the terms, without the initial value, and give every thread the result.

        An ordered reduction may be cut into `splits` consecutive ranges, of which this group takes one.
        """

        def terms(inner: Point) -> LoopBody:
            return LoopBody([read[:2] for read in live_reads(reduction.instr, reduction.point, inner)])

        space = self.hoist(reduction_sizes(reduction.instr), terms)
        if reduction.monoid:
            assert splits == 1
            partial = self._reduce_strided(reduction, space)
        else:
            partial = self._reduce_range(reduction, space, self.rank + split * self.size, splits * self.size)
        return self._across_warps(reduction, self._within_warp(reduction, partial))

    def _reduce_strided(self, reduction: Reduction, space: IterationSpace) -> Accumulators:
        """Each thread takes every `size`th term, which coalesces the loads."""
        assert reduction.monoid is not None
        identity = [number_element(self.b, reduction.monoid.type, reduction.monoid.identity)]

        def step(number: Value, carried: Sequence[Value]) -> list[Value]:
            inner = space.point(indices_at(self.e, number, space.axes))
            return flatten(reduction.step(regroup(carried, identity), inner))

        return regroup(self.b.for_loop(self.rank, size_of(space.axes), self.size, flatten(identity), step), identity)

    def _reduce_range(self, reduction: Reduction, space: IterationSpace, nth: Value, ranges: int) -> Accumulators:
        """Each thread takes consecutive terms, which keeps their order. No identity is known, so no range is empty."""
        b, unused = self.b, reduction.initial()
        start, stop = (b.op("udiv", (nth + n) * size_of(space.axes), ranges) for n in (0, 1))

        def step(number: Value, carried: Sequence[Value]) -> Sequence[Value]:
            term = reduction.term(space.point(indices_at(self.e, number, space.axes)))
            is_first = b.compare("eq", number, start)
            return b.choose(
                is_first, lambda: flatten(term), lambda: flatten(reduction.combine(regroup(carried, term), term))
            )

        return regroup(b.for_loop(start, stop, 1, flatten(unused), step), unused)

    @property
    def _threads_per_warp(self) -> int:
        """How many of the group's threads share a warp."""
        return max(1, min(self.size, WARP // self._stride))

    def _within_warp(self, reduction: Reduction, partial: Accumulators) -> Accumulators:
        """A butterfly of shuffles. Both threads of a pair combine in the same order, so all get the same bits."""
        b = self.b
        for power in range(self._threads_per_warp.bit_length() - 1):
            distance, own = self._stride << power, tuple(flatten(partial))
            other = tuple(b.warp_shuffle(part, b.lane ^ distance) for part in own)
            is_earlier = b.compare("eq", b.lane & distance, 0)
            earlier, later = select_element(b, is_earlier, own, other), select_element(b, is_earlier, other, own)
            partial = reduction.combine(regroup(earlier, partial), regroup(later, partial))
        return partial

    def _across_warps(self, reduction: Reduction, partial: Accumulators) -> Accumulators:
        """One thread in each warp stores the warp's partial result, and every thread combines them all."""
        b, e, warps = self.b, self.e, self.size // self._threads_per_warp
        if warps == 1:
            return partial
        types = [reduction.monoid.type] if reduction.monoid else [leaf.type for leaf in reduction.instr.shape.arrays()]
        arrays = [self._allocate(type, (warps,)) for type in types]

        def partial_of(warp: Value) -> Accumulators:
            return [e.load(array, (e.variable(warp, warps),)) for array in arrays]

        def step(warp: Value, carried: Sequence[Value]) -> list[Value]:
            return flatten(reduction.combine(regroup(carried, partial), partial_of(warp)))

        with b.when(b.compare("eq", self.rank & self._threads_per_warp - 1, 0)):
            own = e.variable(b.op("udiv", self.rank, self._threads_per_warp), warps)
            for array, element in zip(arrays, partial, strict=True):
                e.store(array, (own,), element)
        b.barrier()
        return regroup(b.for_loop(1, warps, 1, flatten(partial_of(b.index(0))), step), partial)
