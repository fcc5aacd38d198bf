"""Thread groups: the threads of a block that compute the reductions and the staged rows of one row together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal, NamedTuple

from hlo_tools.analysis.accesses import Node, staged_row_dims
from hlo_tools.analysis.affine import ZERO, Index, Point, fixed, vars_of
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.backend.emit.elements import Element, flatten, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter, unstaged
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopBody
from hlo_tools.backend.emit.fusion.reductions import reduction_at
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import SHARED_ALIGNMENT, GridBuilder
from hlo_tools.backend.gpu.nest.batches import Batch, Partial, batched
from hlo_tools.backend.gpu.nest.chunks import Chunks, Workers, is_below, only_below
from hlo_tools.backend.gpu.nest.warp_reductions import butterfly, distances, reduce_runs, reduce_scatter
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import require_power_of_two
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div, power_above, power_below
from hlo_tools.ir.types import PRED, ElementType

# Which threads of a block make a group. For a row reduction they are adjacent. For a column reduction they are
# interleaved with those of the block's other groups. Either way, a warp reads adjacent elements.
ThreadLayout = Literal["row", "column"]


_MANY_RESULTS = 4  # of a batch; with so many, sharing them out repays a second barrier


class GroupPlan(NamedTuple):
    """The part of a schedule that a thread group applies. `ReductionSchedule` describes the fields."""

    threads: int
    layout: ThreadLayout
    vector_size: int = 1
    unroll: int = 1
    serial_below: int = 1
    stage_rows: bool = True


class ThreadGroup:
    """Its size is a power of two. Its methods emit shuffles and barriers, which the whole block must reach."""

    def __init__(self, b: GridBuilder, e: Emitter, plan: GroupPlan, blocks: int) -> None:
        require_power_of_two("block_size", b.threads, b.device.threads_per_block)
        self.b, self.e, self._plan, self._blocks = b, e, plan, blocks
        self.size, self.per_block = plan.threads, b.threads // plan.threads
        self._stride = self.per_block if plan.layout == "column" else 1  # from one of its threads to the next
        self._threads_per_warp = max(1, min(self.size, WARP // self._stride))
        # This thread's number in the group, and the group's number in the block.
        self.rank = b.op("udiv", b.thread, self._stride) & self.size - 1
        self.number = b.thread & self._stride - 1 if self._stride > 1 else b.op("udiv", b.thread, self.size)
        self.workers = Workers(e, self.rank, self.size, plan.unroll)

    def hoist(self, dims: Sequence[int], body: Callable[[Point], LoopBody], *, for_all: bool = True) -> Chunks:
        """Compute the reductions and staged rows that are invariant in a loop over `dims`, and give its chunks.

        Unless `for_all`, only the first thread needs the results.
        """
        e = self.e
        space = IterationSpace(self.b.target, dims, body, e.is_known)
        batches = batched([loop for loop in space.trace.loops() if all(map(e.is_bound, vars_of(loop[1])))])
        for loops in batches:
            if staged_row_dims(loops[0][0]) is not None:
                for instr, row in loops if self._plan.stage_rows else ():
                    self._stage(instr, row)
            elif unknown := [loop for loop in loops if not e.is_known(*loop)]:
                self._compute_reductions(unknown, for_all or loops is not batches[-1])
        return Chunks.covering(e, space, self._plan.vector_size)

    def _stage(self, instr: Instruction, row: Point) -> None:
        e, dims, plain = self.e, dims_of(instr)[len(row) :], unstaged(instr)
        chunks = self.hoist(dims, lambda point: LoopBody([(plain, row + point)]))
        memory = self._allocate(instr.array.type, (self.per_block, *dims)).pointer
        own = self.b.offset(memory, self.number * (math.prod(dims) * instr.array.type.itemsize))
        array = Array(own, instr.array.type, dims)

        def fill(numbers: list[Index]) -> None:
            for point, element in [(point, e.read(plain, row + point)) for point in chunks.points(*numbers)]:
                e.store(array, point, element)

        self.workers.visit(chunks.count, fill)
        self.b.barrier()
        e.remember_row(instr, row, array)

    def _allocate(self, type: ElementType, dims: tuple[int, ...]) -> Array:
        """An array for this block in shared memory. One that does not fit there spills to the workspace."""
        b, nbytes = self.b, math.prod(dims) * type.itemsize
        if b.shared_bytes + nbytes + SHARED_ALIGNMENT <= b.device.shared_bytes:
            return Array(b.shared(nbytes), type, dims)
        spilled = b.workspace(b.kernel.reserve_workspace(nbytes * self._blocks))
        return Array(b.offset(spilled, b.block * nbytes), type, dims)

    # Reductions

    def _compute_reductions(self, loops: Sequence[Node], for_all: bool) -> None:
        e = self.e
        if math.prod(reduction_sizes(loops[0][0])) < self._plan.serial_below:
            for loop in loops:
                e.read(*loop)
            return
        batch = Batch([reduction_at(e, *loop) for loop in loops])
        total = self.all_reduce(batch, self.hoist(batch.dims, batch.reads), for_all=for_all)
        for loop, result in zip(loops, batch.results(total), strict=True):
            e.remember(*loop, result)

    def all_reduce(
        self, batch: Batch, terms: Chunks, *, for_all: bool, first: Index = ZERO, length: int | None = None
    ) -> Partial:
        """Combine `length` chunks of the terms from `first` on, or as many as there are, without the initial value."""
        length = length or terms.count
        if batch.commutes:
            assert length == terms.count
            partial, done, filled = self._reduce_strided(batch, terms), self._stride, self.size
            if self.size > self._threads_per_warp and len(batch.types) >= _MANY_RESULTS and (single := batch.single):
                return batch.partial(self._combine_many(single, batch.elements(partial)))
        else:
            partial, done, filled = self._reduce_in_order(batch, terms, first, length)
        partial = butterfly(self.b, batch, partial, distances(done, self._threads_per_warp * self._stride))
        warps = ceil_div(filled, self._threads_per_warp)
        if self.size > self._threads_per_warp:
            partial = self._across_warps(batch, partial, warps, for_all)
        return batch.partial(batch.elements(partial))

    def _reduce_strided(self, batch: Batch, terms: Chunks) -> Partial:
        """Each thread takes every `size`th chunk, which coalesces the loads."""
        b, e, state = self.b, self.e, batch.identity()
        iterations, rest = self.workers.plan(terms.count)

        def step(counter: Value, carried: Sequence[Value]) -> Partial:
            points = terms.points(*self.workers.iteration(counter, iterations))
            return reduce(batch.step, points, (*carried, state[-1]))[:-1]

        if iterations:
            state = (*b.for_loop(0, iterations, 1, state[:-1], step), state[-1])
        for number in rest:
            after = reduce(batch.step, terms.points(e.capped(number, terms.count)), state)
            state = select_element(b, is_below(e, number, terms.count), after, state)
        return state

    def _reduce_in_order(self, batch: Batch, terms: Chunks, first: Index, length: int) -> tuple[Partial, int, int]:
        """Each team of adjacent lanes takes a range of the terms, a tile at a time. A tile is loaded with coalesced
        accesses, and its total joins that of the tiles before it. In a column layout each thread is a team.

        Also gives the least distance at which lanes have not been combined, and how many threads may have terms.
        """
        b, e = self.b, self.e
        lanes = self._threads_per_warp if self._stride == 1 else 1
        unroll = min(power_below(self._plan.unroll), power_above(ceil_div(length, self.size)))
        tile, iterations = lanes * unroll, ceil_div(length, self.size * unroll)
        team = e.variable(b.op("udiv", self.rank, lanes), self.size // lanes)
        start, lane = team * (iterations * tile), e.variable(self.rank & lanes - 1, lanes)

        def exists(number: Index) -> Value:
            return is_below(e, number, length) & is_below(e, first + number, terms.count)

        def run(number: Index) -> Partial:
            points = terms.points(e.capped(first + number, terms.count))
            return (*reduce(batch.combine, map(batch.term, points))[:-1], exists(number))

        def step(counter: Value, carried: Sequence[Value]) -> Partial:
            own = start + e.variable(counter, iterations) * tile + lane
            total = reduce_runs(b, batch, [run(own + n * lanes) for n in range(unroll)], lanes)
            joined = batch.combine((*carried, total[-1]), total)
            return select_element(b, b.compare("eq", counter, 0), total[:-1], joined[:-1])

        partial = (*b.for_loop(0, iterations, 1, batch.initial()[:-1], step), exists(start))
        return partial, lanes * self._stride, ceil_div(length, iterations * tile) * lanes

    def _across_warps(self, batch: Batch, partial: Partial, warps: int, for_all: bool) -> Partial:
        """One thread in each warp stores the warp's partial result. Those of the first `warps` are then combined."""
        b, e, all_warps = self.b, self.e, self.size // self._threads_per_warp
        has_flag = partial[-1].constant is None
        types = [*batch.types, PRED][: len(batch.types) + has_flag]
        # Results of one type are adjacent, so that they move as vectors.
        arrays = {x: self._allocate(x, (all_warps, self.per_block, types.count(x))) for x in dict.fromkeys(types)}
        slots = [(arrays[type], fixed(types[:n].count(type))) for n, type in enumerate(types)]
        group = e.variable(self.number, self.per_block)

        def partial_of(warp: int) -> Partial:
            parts = flatten([e.load(array, (fixed(warp), group, slot)) for array, slot in slots])
            return tuple(parts) if has_flag else (*parts, partial[-1])

        def total() -> Partial:
            return reduce(batch.combine, map(partial_of, range(warps)))

        with b.when(b.compare("eq", self.rank & self._threads_per_warp - 1, 0)):
            own = e.variable(b.op("udiv", self.rank, self._threads_per_warp), all_warps)
            for (array, slot), element in zip(slots, [*batch.elements(partial), partial[-1:]], strict=False):
                e.store(array, (own, group, slot), element)
        b.barrier()
        return total() if for_all else tuple(b.choose(b.compare("eq", self.rank, 0), total, lambda: partial))

    def _combine_many(self, single: Batch, own: list[Element]) -> list[Element]:
        """The totals of many results of one reducer. Each is combined by one thread, instead of by all of them."""
        b, e, lanes, count = self.b, self.e, self._threads_per_warp, len(own)
        width, warps, (type,) = math.gcd(count, lanes), self.size // lanes, single.types
        by_warp, totals = (self._allocate(type, (n, self.per_block, count)) for n in (warps, 1))
        steps, partials = distances(self._stride, lanes * self._stride), [single.partial([x]) for x in own]
        scattered = reduce_scatter(b, single, partials, steps[: width.bit_length() - 1])
        partials = [butterfly(b, single, x, steps[width.bit_length() - 1 :]) for x in scattered]
        group, warp = e.variable(self.number, self.per_block), e.variable(b.op("udiv", self.rank, lanes), warps)
        with only_below(e, e.variable(self.rank & lanes - 1, lanes), width) as lane:
            for n, partial in enumerate(partials):
                e.store(by_warp, (warp, group, lane + n * width), partial[:-1])
        b.barrier()

        def add_up(results: list[Index]) -> None:
            for result in results:
                terms = [single.partial([e.load(by_warp, (fixed(n), group, result))]) for n in range(warps)]
                e.store(totals, (ZERO, group, result), reduce(single.combine, terms)[:-1])

        Workers(e, self.rank, self.size, 1).visit(count, add_up)
        b.barrier()
        return [e.load(totals, (ZERO, group, fixed(n))) for n in range(count)]
