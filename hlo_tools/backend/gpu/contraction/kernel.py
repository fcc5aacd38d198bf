"""What a block does: sum its tile, slab by slab, and hand the sums to the epilogue or to a second launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from hlo_tools.analysis.affine import Index, Point, unflattened
from hlo_tools.analysis.contractions import Contraction, contraction_of, loops_in, substituted, trip_count
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import output_stores
from hlo_tools.backend.gpu.contraction.schedule import Tiling, choose_tiling
from hlo_tools.backend.gpu.contraction.shared_tiles import Slab, loop_values, runs_of, slab_dims
from hlo_tools.backend.gpu.kernel import SHARED_ALIGNMENT, GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import round_up


def emit_contraction(kernel: GridKernel, body: Computation, hero: Instruction) -> None:
    c = _with_adjacent_columns(contraction_of(hero))
    tiling = choose_tiling(c)
    block = _Block(kernel, c, tiling)
    if tiling.splits == 1:
        for point, total in block.sums():
            _epilogue(block.e, body, hero, c, point, total)
        block.b.launch(tiling.blocks)
        return
    # There are too few tiles to fill the device. So several blocks share each sum, and a second launch adds the parts.
    dims = (tiling.splits, *_result_dims(c))
    offset = kernel.reserve_workspace(math.prod(dims) * block.type.itemsize)
    for point, part in block.sums():
        block.e.store(Array(block.b.workspace(offset), block.type, dims), (block.split, *point), part)
    block.b.launch(tiling.blocks)
    b = GridBuilder(kernel)
    _join(b, body, hero, c, Array(b.workspace(offset), block.type, dims, invariant=True))


def _with_adjacent_columns(c: Contraction) -> Contraction:
    """Neighbouring threads store neighbouring columns, so those should be the nearer together in the result."""
    innermost = [loop for loop in loops_in(c.result) if loop not in c.batch][-1]
    return c.swapped() if innermost in c.m else c


def _result_dims(c: Contraction) -> tuple[int, int, int]:
    return trip_count(c.batch), trip_count(c.m), trip_count(c.n)


class _Block:
    def __init__(self, kernel: GridKernel, c: Contraction, tiling: Tiling) -> None:
        self.b = b = GridBuilder(kernel, tiling.threads)
        self.e = e = Emitter(b)
        self.c, self.tiling, self.type = c, tiling, c.lhs.instr.array.type
        rows, columns, itemsize = tiling.rows, tiling.columns, self.type.itemsize
        self.split, self.matrix, down, across = unflattened(e.variable(b.block, tiling.blocks), tiling.grid)
        self.first_row, self.first_column = down * rows.size, across * columns.size
        self.thread = e.variable(b.thread, b.threads)
        self.y, self.x = unflattened(self.thread, (rows.threads, columns.threads))

        # The finished tile takes the place of the slabs.
        left, right = (slab_dims(side, tiling.depth, itemsize) for side in (rows, columns))
        left_bytes = round_up(math.prod(left) * itemsize, SHARED_ALIGNMENT)
        memory = b.shared(max(left_bytes + math.prod(right) * itemsize, rows.size * columns.size * itemsize))
        self.left = Slab(b, e, Array(memory, self.type, left), c.lhs, c.k, rows)
        self.right = Slab(b, e, Array(b.offset(memory, left_bytes), self.type, right), c.rhs, c.k, columns)
        self.tile = Array(memory, self.type, (rows.size, columns.size))

    def sums(self) -> Iterator[tuple[Point, Element]]:
        """Yields once, in a loop over this thread's share of the finished tile: (matrix, row, column), and the sum.

        The sums change hands through shared memory. So the epilogue is emitted once, and a warp stores whole rows.
        """
        b, e = self.b, self.e
        self._write_tile(self._multiply())
        b.barrier()
        with e.loop(math.prod(self.tile.dims) // b.threads) as turn:
            i, j = unflattened(turn * b.threads + self.thread, self.tile.dims)
            point, dims = (self.matrix, self.first_row + i, self.first_column + j), _result_dims(self.c)
            room = [size - 1 - index for index, size in zip(point, dims, strict=True) if not index.within(size)]
            with b.when(e.holds(room)):
                yield tuple(map(self._inside, point, dims)), e.load(self.tile, (i, j))

    def _inside(self, index: Index, size: int) -> Index:
        return index if index.within(size) else self.e.variable(self.e.value(index), size)

    def _multiply(self) -> Sequence[Value]:
        """This thread's sums: for each of its rows, a vector for each run of its columns."""
        b, e, tiling = self.b, self.e, self.tiling
        matrix = loop_values(self.c.batch, self.matrix)

        def add_slab(number: Value, sums: Sequence[Value]) -> Sequence[Value]:
            first_term = e.variable(number, tiling.slabs) * tiling.depth
            # The product of these fillers is -0, which changes no sum.
            self.left.fill(matrix, self.first_row, first_term, filler=-0.0)
            self.right.fill(matrix, self.first_column, first_term, filler=0.0)
            b.barrier()
            sums = b.for_loop(0, tiling.depth, 1, sums, self._add_term)
            b.barrier()
            return sums

        run = stored_type(self.type).vector(tiling.columns.lanes(self.type.itemsize))
        zeros = [b.constant(run, 0)] * (tiling.rows.each * tiling.columns.each // run.lanes)
        first, end = (e.value((self.split + n) * tiling.slabs // tiling.splits) for n in (0, 1))
        return b.for_loop(first, end, 1, zeros, add_slab)

    def _add_term(self, number: Value, sums: Sequence[Value]) -> list[Value]:
        k = self.e.variable(number, self.tiling.depth)
        rows = [self.b.extract(run, lane) for run in self.left.read(k, self.y) for lane in range(run.lanes)]
        pairs = itertools.product(rows, self.right.read(k, self.x))
        return [self.b.fma(x, y, total) for (x, y), total in zip(pairs, sums, strict=True)]

    def _write_tile(self, sums: Sequence[Value]) -> None:
        tiling, itemsize = self.tiling, self.type.itemsize
        lanes = range(tiling.rows.lanes(itemsize))
        rows = [start + lane for start in runs_of(tiling.rows, self.y, itemsize) for lane in lanes]
        places = itertools.product(rows, runs_of(tiling.columns, self.x, itemsize))
        for (i, j), run in zip(places, sums, strict=True):
            self.b.store_aligned(self.e.address(self.tile, i * tiling.columns.size + j)[0], run)


def _join(b: GridBuilder, body: Computation, hero: Instruction, c: Contraction, parts: Array) -> None:
    e, (splits, *dims) = Emitter(b), parts.dims
    with b.each_thread(hero.array.size) as number:
        point = unflattened(e.variable(number, hero.array.size), dims)

        def part(split: Value) -> Element:
            return e.load(parts, (e.variable(split, splits), *point))

        total = b.for_loop(1, splits, 1, part(b.index(0)), lambda split, before: [before[0] + part(split)[0]])
        _epilogue(e, body, hero, c, point, tuple(total))


def _epilogue(e: Emitter, body: Computation, hero: Instruction, c: Contraction, point: Point, total: Element) -> None:
    """Round one sum, and store the outputs that follow from it. Fusion lets them read the hero at no other point."""
    matrix, row, column = map(loop_values, (c.batch, c.m, c.n), point)
    rounded = arithmetic.convert(e.b, total, c.lhs.instr.array.type, hero.array.type)
    e.bind(hero, lambda _: rounded)
    for store in output_stores(body, e.results(body), substituted(c.result, matrix | row | column), hero.array.dims):
        e.store(store.to, store.at, e.read(store.instr, store.point))
