"""What a block does: the main loop along K, and then the epilogue, or with split-K a store of its partial sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hlo_tools.analysis.affine import Index, Point, unflattened
from hlo_tools.analysis.contractions import Contraction, contraction_of, substituted
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import output_stores
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule, check_gemm, result_dims
from hlo_tools.backend.gpu.contraction.shared_tiles import SharedTile, loop_values, shared_tile_dims, vector_starts
from hlo_tools.backend.gpu.kernel import SHARED_ALIGNMENT, GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import round_up


def emit_gemm(kernel: GridKernel, body: Computation, hero: Instruction, schedule: GemmSchedule) -> None:
    c = contraction_of(hero).swapped() if schedule.swap_operands else contraction_of(hero)
    check_gemm(c, schedule, kernel.device)
    block = _BlockGemm(kernel, c, schedule)
    if schedule.tiling.split_k == 1:
        with block.each_sum() as (point, total):
            _epilogue(block.e, body, hero, c, point, total)
        return
    # Split-K: each block stores partial sums in the workspace, and a second launch adds them.
    dims = (schedule.tiling.split_k, *result_dims(c))
    offset = kernel.reserve_workspace(math.prod(dims) * c.accumulator.itemsize)
    with block.each_sum() as (point, partial):
        block.e.store(Array(block.b.workspace(offset), c.accumulator, dims), (block.split, *point), partial)
    b = GridBuilder(kernel, schedule.combine_block_size)
    _combine_splits(b, body, hero, c, Array(b.workspace(offset), c.accumulator, dims, invariant=True))


class _BlockGemm:
    """The launch in which each block computes one tile of the result."""

    def __init__(self, kernel: GridKernel, c: Contraction, schedule: GemmSchedule) -> None:
        self.c, self.tiling, self.type = c, schedule.tiling, c.accumulator
        self.b = b = GridBuilder(kernel, self.tiling.block_size)
        self.e = e = Emitter(b)
        m, n, itemsize, grid = self.tiling.m, self.tiling.n, self.type.itemsize, self.tiling.grid(c)
        self.blocks = math.prod(grid)
        self.split, self.batch, tile_m, tile_n = unflattened(e.variable(b.block, self.blocks), grid)
        self.first_m, self.first_n = tile_m * m.size, tile_n * n.size
        self.thread = e.variable(b.thread, b.threads)
        self.thread_m, self.thread_n = unflattened(self.thread, (m.threads, n.threads))

        # The tile of the result reuses the shared memory of the operands' tiles.
        lhs, rhs = (shared_tile_dims(axis, self.tiling.k, itemsize) for axis in (m, n))
        lhs_bytes = round_up(math.prod(lhs) * itemsize, SHARED_ALIGNMENT)
        memory = b.shared(max(lhs_bytes + math.prod(rhs) * itemsize, m.size * n.size * itemsize))
        self.lhs = SharedTile(b, e, Array(memory, self.type, lhs), c.lhs, c.k, m, schedule.lhs)
        self.rhs = SharedTile(b, e, Array(b.offset(memory, lhs_bytes), self.type, rhs), c.rhs, c.k, n, schedule.rhs)
        self.result = Array(memory, self.type, (m.size, n.size))

    @contextmanager
    def each_sum(self) -> Iterator[tuple[Point, Element]]:
        """Run the body of the `with` for each sum of the tile, with its (batch, m, n); then launch.

        The sums pass through shared memory, so that the epilogue is emitted once, and its stores coalesce.
        """
        b, e = self.b, self.e
        self._store_accumulators(self._main_loop())
        b.barrier()
        with e.loop(math.prod(self.result.dims) // b.threads) as number:
            i, j = unflattened(number * b.threads + self.thread, self.result.dims)
            point, dims = (self.batch, self.first_m + i, self.first_n + j), result_dims(self.c)
            guards = [size - 1 - index for index, size in zip(point, dims, strict=True) if not index.within(size)]
            with b.when(e.holds(guards)):
                yield tuple(map(self._known_below, point, dims)), e.load(self.result, (i, j))
        b.launch(self.blocks)

    def _known_below(self, index: Index, size: int) -> Index:
        return index if index.within(size) else self.e.variable(self.e.value(index), size)

    def _main_loop(self) -> Sequence[Value]:
        """Gives this thread's accumulators: for each of its indices of M, its vectors along N."""
        b, e, tiling, k_tiles = self.b, self.e, self.tiling, self.tiling.k_tiles(self.c)
        batch = loop_values(self.c.batch, self.batch)

        def multiply_tiles(number: Value, accumulators: Sequence[Value]) -> Sequence[Value]:
            first_k = e.variable(number, k_tiles) * tiling.k
            # The product of the two paddings is -0, which changes no sum.
            self.lhs.fill(batch, self.first_m, first_k, padding=-0.0)
            self.rhs.fill(batch, self.first_n, first_k, padding=0.0)
            b.barrier()
            accumulators = b.for_loop(0, tiling.k, 1, accumulators, self._add_outer_product)
            b.barrier()
            return accumulators

        vector = stored_type(self.type).vector(tiling.n.lanes(self.type.itemsize))
        zeros = [b.constant(vector, 0)] * (tiling.m.per_thread * tiling.n.per_thread // vector.lanes)
        first, end = (e.value((self.split + n) * k_tiles // tiling.split_k) for n in (0, 1))
        return b.for_loop(first, end, 1, zeros, multiply_tiles)

    def _add_outer_product(self, number: Value, accumulators: Sequence[Value]) -> list[Value]:
        b, k = self.b, self.e.variable(number, self.tiling.k)
        scalars = [
            b.extract(vector, lane) for vector in self.lhs.read(k, self.thread_m) for lane in range(vector.lanes)
        ]
        pairs = itertools.product(scalars, self.rhs.read(k, self.thread_n))
        return [b.fma(x, y, total) for (x, y), total in zip(pairs, accumulators, strict=True)]

    def _store_accumulators(self, accumulators: Sequence[Value]) -> None:
        m, n, itemsize = self.tiling.m, self.tiling.n, self.type.itemsize
        lanes = range(m.lanes(itemsize))
        rows = [start + lane for start in vector_starts(m, self.thread_m, itemsize) for lane in lanes]
        points = itertools.product(rows, vector_starts(n, self.thread_n, itemsize))
        for (i, j), vector in zip(points, accumulators, strict=True):
            self.b.store_aligned(self.e.address(self.result, i * n.size + j)[0], vector)


def _combine_splits(b: GridBuilder, body: Computation, hero: Instruction, c: Contraction, partials: Array) -> None:
    e, (splits, *dims) = Emitter(b), partials.dims
    with b.each_thread(hero.array.size) as number:
        point = unflattened(e.variable(number, hero.array.size), dims)

        def partial(split: Value) -> Element:
            return e.load(partials, (e.variable(split, splits), *point))

        total = b.for_loop(1, splits, 1, partial(b.index(0)), lambda split, before: [before[0] + partial(split)[0]])
        _epilogue(e, body, hero, c, point, tuple(total))


def _epilogue(e: Emitter, body: Computation, hero: Instruction, c: Contraction, point: Point, total: Element) -> None:
    """Round one sum, and store the outputs that follow from it. Fusion lets them read the hero at no other point."""
    batch, m, n = map(loop_values, (c.batch, c.m, c.n), point)
    rounded = arithmetic.convert(e.b, total, c.accumulator, hero.array.type)
    e.bind(hero, lambda _: rounded)
    for store in output_stores(body, e.results(body), substituted(c.result, batch | m | n), hero.array.dims):
        e.store(store.to, store.at, e.read(store.instr, store.point))
