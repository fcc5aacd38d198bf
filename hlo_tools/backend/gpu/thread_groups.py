"""Teams: the threads of a block that share the folds of one row or column, and the rows that those folds keep."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import ElementType

LEAST_SHARED_STEPS = 16  # a thread finishes a shorter fold sooner than a team could combine its parts


class Seating(NamedTuple):
    """Which threads of a block make a team. Both figures are powers of two.

    Along a row, the members are adjacent threads. Down a column they lie apart, with one thread of every other team
    between them. Either way, a warp reads adjacent elements.
    """

    members: int
    spacing: int


class Team:
    """Every thread of the block must call the methods together, as they hold shuffles and barriers."""

    def __init__(self, b: GridBuilder, seating: Seating, blocks: int) -> None:
        self.b, self.e, self._blocks = b, Emitter(b), blocks
        self.size, self._spacing = seating
        self.count = b.threads // self.size  # of teams in a block
        self.member = b.op("udiv", b.thread, self._spacing) & self.size - 1
        self.number = b.thread & self._spacing - 1 if self._spacing > 1 else b.op("udiv", b.thread, self.size)

    def prepare(self, dims: Sequence[int], body: Callable[[Point], LoopBody]) -> IterationSpace:
        """Plan a visit to each point, and compute now the folds and the rows that all the points have in common."""
        e = self.e
        plan = IterationSpace(self.b.target, dims, body, e.is_known)
        for instr, point in plan.trace.loops():
            if not all(map(e.is_bound, vars_of(point))):
                continue
            if staged_row_dims(instr) is not None:
                self._stage(instr, point)
            elif not e.is_known(instr, point):
                self._fold(instr, point)
        return plan

    def _stage(self, instr: Instruction, row: Point) -> None:
        b, e, dims = self.b, self.e, dims_of(instr)[len(row) :]
        plain = unstaged(instr)
        plan = self.prepare(dims, lambda point: LoopBody([(plain, row + point)]))
        array = self._common_array(instr.array.type, dims)
        with b.loop(self.member, math.prod(dims), self.size) as number:
            point = plan.point(indices_at(e, number, plan.axes))
            e.store(array, point, e.read(plain, row + point))
        b.barrier()
        e.remember_row(instr, row, array)

    def _common_array(self, type: ElementType, dims: tuple[int, ...]) -> Array:
        """New memory of this team's own. What shared memory cannot hold goes to the workspace."""
        b, team_bytes = self.b, math.prod(dims) * type.itemsize
        block_bytes = team_bytes * self.count
        if b.shared_bytes + block_bytes + SHARED_ALIGNMENT <= b.device.shared_bytes:
            pointer = b.shared(block_bytes)
        else:
            pointer = b.offset(
                b.workspace(b.kernel.reserve_workspace(block_bytes * self._blocks)), b.block * block_bytes
            )
        return Array(b.offset(pointer, self.number * team_bytes), type, dims)

    # Folds

    def _fold(self, instr: Instruction, point: Point) -> None:
        fold, dims = reduction_at(self.e, instr, point), reduction_sizes(instr)
        if math.prod(dims) < max(LEAST_SHARED_STEPS, 0 if fold.monoid else self.size):
            self.e.read(instr, point)
            return
        total = fold.combine(fold.initial(), self.reduce(fold))
        self.e.remember(instr, point, tuple(flatten(fold.result(total))))

    def reduce(self, fold: Reduction, piece: Value | int = 0, pieces: int = 1) -> Accumulators:
        """Combine the terms, without the initial value. A fold that keeps its order may be taken a piece at a time."""

        def terms(inner: Point) -> LoopBody:
            return LoopBody([read[:2] for read in live_reads(fold.instr, fold.point, inner)])

        plan = self.prepare(reduction_sizes(fold.instr), terms)
        if fold.monoid:
            assert pieces == 1
            part = self._interleaved_part(fold, plan)
        else:
            part = self._consecutive_part(fold, plan, self.member + piece * self.size, pieces * self.size)
        return self._across_warps(fold, self._within_warp(fold, part))

    def _interleaved_part(self, fold: Reduction, plan: IterationSpace) -> Accumulators:
        """The members take the terms in turn, which coalesces their loads."""
        assert fold.monoid is not None
        identity = [number_element(self.b, fold.monoid.type, fold.monoid.identity)]

        def step(number: Value, carried: Sequence[Value]) -> list[Value]:
            return flatten(fold.step(regroup(carried, identity), plan.point(indices_at(self.e, number, plan.axes))))

        return regroup(self.b.for_loop(self.member, size_of(plan.axes), self.size, flatten(identity), step), identity)

    def _consecutive_part(self, fold: Reduction, plan: IterationSpace, stretch: Value, stretches: int) -> Accumulators:
        """Each member takes one stretch, which keeps the order. No identity is known, so none may be empty."""
        b, unused = self.b, fold.initial()
        start, stop = (b.op("udiv", (stretch + n) * size_of(plan.axes), stretches) for n in (0, 1))

        def step(number: Value, carried: Sequence[Value]) -> Sequence[Value]:
            term = fold.term(plan.point(indices_at(self.e, number, plan.axes)))
            is_first = b.compare("eq", number, start)
            return b.choose(
                is_first, lambda: flatten(term), lambda: flatten(fold.combine(regroup(carried, term), term))
            )

        return regroup(b.for_loop(start, stop, 1, flatten(unused), step), unused)

    @property
    def _members_in_warp(self) -> int:
        return max(1, min(self.size, WARP // self._spacing))

    def _within_warp(self, fold: Reduction, state: Accumulators) -> Accumulators:
        """Neighbours combine, then neighbouring pairs, and so on. Both do the same sum, so all get the same bits."""
        b = self.b
        for power in range(self._members_in_warp.bit_length() - 1):
            distance, own = self._spacing << power, tuple(flatten(state))
            other = tuple(b.warp_shuffle(part, b.lane ^ distance) for part in own)
            is_earlier = b.compare("eq", b.lane & distance, 0)
            earlier, later = select_element(b, is_earlier, own, other), select_element(b, is_earlier, other, own)
            state = fold.combine(regroup(earlier, state), regroup(later, state))
        return state

    def _across_warps(self, fold: Reduction, state: Accumulators) -> Accumulators:
        """One member in each warp leaves its part in memory, and every member combines them all."""
        b, e, warps = self.b, self.e, self.size // self._members_in_warp
        if warps == 1:
            return state
        types = [fold.monoid.type] if fold.monoid else [leaf.type for leaf in fold.instr.shape.arrays()]
        arrays = [self._common_array(type, (warps,)) for type in types]

        def part_of(warp: Value) -> Accumulators:
            return [e.load(array, (e.variable(warp, warps),)) for array in arrays]

        def step(warp: Value, carried: Sequence[Value]) -> list[Value]:
            return flatten(fold.combine(regroup(carried, state), part_of(warp)))

        with b.when(b.compare("eq", self.member & self._members_in_warp - 1, 0)):
            own = e.variable(b.op("udiv", self.member, self._members_in_warp), warps)
            for array, element in zip(arrays, state, strict=True):
                e.store(array, (own,), element)
        b.barrier()
        return regroup(b.for_loop(1, warps, 1, flatten(part_of(b.index(0))), step), state)
