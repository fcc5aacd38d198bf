"""The three ways in which a block multiplies the tiles in shared memory: by threads, by warps and by warpgroups."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from hlo_tools.analysis.affine import ZERO, Index, fixed, flattened, unflattened
from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.math.primitives import from_bits, is_nan
from hlo_tools.backend.gpu.contraction.copies import SharedTile
from hlo_tools.backend.gpu.contraction.layouts import TileLayout
from hlo_tools.backend.gpu.contraction.operands import ACCESS_BYTES
from hlo_tools.backend.gpu.contraction.schedule import GemmTiling, TileAxis
from hlo_tools.backend.gpu.device import WARP, WARPGROUP
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import FLOAT, MATRIX_FORMATS, MATRIX_SIZE, MatrixElement, MatrixLayout, Value
from hlo_tools.ir.types import ElementType

_HALF_TF32_STEP, _NAN_BITS = 1 << 12, 0x7FFFFFFF


class Multiplier(ABC):
    """A thread's accumulators are a list of values, whose meaning only its multiplier knows."""

    is_async = False  # whether `multiply` only starts, and may go on until the next one has started

    def __init__(self, b: GridBuilder, e: Emitter, tiling: GemmTiling) -> None:
        self.b, self.e, self.tiling = b, e, tiling

    @abstractmethod
    def zeros(self) -> Sequence[Value]: ...

    @abstractmethod
    def multiply(self, lhs: SharedTile, rhs: SharedTile, sums: Sequence[Value]) -> Sequence[Value]: ...

    def completed(self, sums: Sequence[Value]) -> Sequence[Value]:
        return sums

    @abstractmethod
    def store(self, result: Array, sums: Sequence[Value]) -> None: ...

    def _address(self, result: Array, row: Index, column: Index) -> Value:
        return self.e.address(result, flattened((row, column), result.dims))[0]


class ThreadMultiplier(Multiplier):
    """Each thread adds outer products to its own small tile. For each of its rows, it has a few vectors along N."""

    def __init__(
        self,
        b: GridBuilder,
        e: Emitter,
        tiling: GemmTiling,
        thread: Index,
        type: ElementType,
        layouts: Sequence[TileLayout],
    ) -> None:
        super().__init__(b, e, tiling)
        self.type, self.lanes = stored_type(type), ACCESS_BYTES // type.itemsize
        # Shared memory serves a load twice as fast if threads ask in pairs for one address, so they sit in squares.
        pair = min(2, tiling.m.workers)
        high, thread_n, low = unflattened(thread, (tiling.m.workers // pair, tiling.n.workers, pair))
        self.rows = self._own_indices(tiling.m, high * pair + low, layouts[0])
        self.columns = self._own_indices(tiling.n, thread_n, layouts[1])
        self.width = self._adjacent(tiling.n, layouts[1])
        self.depth = min(tiling.k, self.lanes) if any(x.along_k for x in layouts) else 1  # of K, in one iteration

    def _adjacent(self, axis: TileAxis, layout: TileLayout) -> int:
        return 1 if layout.along_k else min(axis.per_worker, self.lanes)

    def _own_indices(self, axis: TileAxis, thread: Index, layout: TileLayout) -> list[Index]:
        """What one load reaches is adjacent. Beyond that, the threads are interleaved, which avoids bank conflicts."""
        lanes = self._adjacent(axis, layout)
        return [(thread + n // lanes * axis.workers) * lanes + n % lanes for n in range(axis.per_worker)]

    def zeros(self) -> Sequence[Value]:
        return [self.b.constant(self.type.vector(len(self.columns)), 0)] * len(self.rows)

    def multiply(self, lhs: SharedTile, rhs: SharedTile, sums: Sequence[Value]) -> Sequence[Value]:
        b, count = self.b, self.tiling.k // self.depth

        def add_outer_products(number: Value, sums: Sequence[Value]) -> Sequence[Value]:
            first = self.e.variable(number, count) * self.depth
            for xs, ys in zip(self._read(lhs, self.rows, first), self._read(rhs, self.columns, first), strict=True):
                row = b.constant(sums[0].type, 0)
                for lane, y in enumerate(ys):
                    row = b.insert(row, lane, y)
                sums = [b.fma(x, row, total) for x, total in zip(xs, sums, strict=True)]
            return sums

        return b.for_loop(0, count, 1, sums, add_outer_products)

    def _read(self, tile: SharedTile, indices: list[Index], first_k: Index) -> list[list[Value]]:
        """For each of the next indices of K, the elements with these indices of M or N."""

        def run(free: Index, k: Index, lanes: int) -> list[Value]:
            vector = self.b.load_aligned(tile.address(self.e, free, k), self.type.vector(lanes))
            return [self.b.extract(vector, lane) for lane in range(lanes)]

        if tile.layout.along_k:
            return [list(x) for x in zip(*(run(free, first_k, self.depth) for free in indices), strict=True)]
        lanes = min(len(indices), self.lanes)
        return [[x for free in indices[::lanes] for x in run(free, first_k + k, lanes)] for k in range(self.depth)]

    def store(self, result: Array, sums: Sequence[Value]) -> None:
        for (row, vector), lane in itertools.product(
            zip(self.rows, sums, strict=True), range(0, sums[0].lanes, self.width)
        ):
            run = self.b.shuffle(vector, vector, range(lane, lane + self.width))
            self.b.store_aligned(self._address(result, row, self.columns[lane]), run)


class _MatrixMultiplier(Multiplier):
    def __init__(self, b: GridBuilder, e: Emitter, tiling: GemmTiling, worker: Index, element: MatrixElement) -> None:
        super().__init__(b, e, tiling)
        self.element, self.format = element, MATRIX_FORMATS[element]
        worker_m, worker_n = unflattened(worker, (tiling.m.workers, tiling.n.workers))
        self.first_m, self.first_n = worker_m * tiling.m.per_worker, worker_n * tiling.n.per_worker


def _matrix_layouts(lhs: SharedTile, rhs: SharedTile) -> tuple[MatrixLayout, MatrixLayout]:
    return "row" if lhs.layout.along_k else "col", "col" if rhs.layout.along_k else "row"


class WarpMultiplier(_MatrixMultiplier):
    """Each warp has a few matrices of 16 by 16 sums, for `wmma`. It loads the fragments of its operands first."""

    def __init__(self, b: GridBuilder, e: Emitter, tiling: GemmTiling, thread: Index, element: MatrixElement) -> None:
        super().__init__(b, e, tiling, thread // WARP, element)
        self.rows = [self.first_m + n for n in range(0, tiling.m.per_worker, MATRIX_SIZE)]
        self.columns = [self.first_n + n for n in range(0, tiling.n.per_worker, MATRIX_SIZE)]

    def zeros(self) -> Sequence[Value]:
        return [self.b.constant(self.format.sums, 0)] * (len(self.rows) * len(self.columns))

    def multiply(self, lhs: SharedTile, rhs: SharedTile, sums: Sequence[Value]) -> Sequence[Value]:
        layouts = _matrix_layouts(lhs, rhs)
        for k in range(0, self.tiling.k, self.format.k):
            xs = [self._fragment(lhs, "a", layouts[0], row, k) for row in self.rows]
            ys = [self._fragment(rhs, "b", layouts[1], column, k) for column in self.columns]
            products = zip(itertools.product(xs, ys), sums, strict=True)
            sums = [self.b.matrix_sums(nodes.MatrixMultiply(*pair, c, self.element, *layouts)) for pair, c in products]
        return sums

    def _fragment(
        self, tile: SharedTile, operand: Literal["a", "b"], layout: MatrixLayout, free: Index, k: int
    ) -> Value:
        address = tile.address(self.e, free, fixed(k))
        bits = self.b.matrix_load(nodes.MatrixLoad(address, operand, self.element, layout, tile.layout.pitch))
        if self.element != "tf32":
            return bits
        # Tensor cores ignore the low bits of an f32. This makes that a rounding to nearest, and keeps a NaN a NaN.
        return self.b.select(is_nan(from_bits(bits)), _NAN_BITS, bits + _HALF_TF32_STEP)

    def store(self, result: Array, sums: Sequence[Value]) -> None:
        for (row, column), c in zip(itertools.product(self.rows, self.columns), sums, strict=True):
            self.b.perform(nodes.MatrixStore(self._address(result, row, column), c, result.dims[1]))


class WarpgroupMultiplier(_MatrixMultiplier):
    """Each warpgroup has one wide matrix of sums, for `wgmma`, which reads its operands from shared memory itself."""

    is_async = True

    def __init__(self, b: GridBuilder, e: Emitter, tiling: GemmTiling, thread: Index, element: MatrixElement) -> None:
        # `wgmma` takes addresses in registers that a warp shares. The shuffle shows `ptxas` that they can go there.
        count = b.threads // WARPGROUP
        super().__init__(b, e, tiling, e.variable(b.warp_shuffle(e.value(thread // WARPGROUP), 0), count), element)
        self.thread = thread % WARPGROUP

    def zeros(self) -> Sequence[Value]:
        return [self.b.constant(FLOAT.vector(self.tiling.n.per_worker // 2), 0)]

    def multiply(self, lhs: SharedTile, rhs: SharedTile, sums: Sequence[Value]) -> Sequence[Value]:
        a, b = lhs.address(self.e, self.first_m, ZERO), rhs.address(self.e, self.first_n, ZERO)
        op = nodes.WarpgroupMultiply(a, b, sums[0], self.element, *_matrix_layouts(lhs, rhs), self.tiling.k)
        return [self.b.matrix_sums(op)]

    def completed(self, sums: Sequence[Value]) -> Sequence[Value]:
        return [self.b.matrix_sums(nodes.WarpgroupWait(sums[0]))]

    def store(self, result: Array, sums: Sequence[Value]) -> None:
        (c,), (warp, row, pair) = sums, unflattened(self.thread, (WARPGROUP // WARP, 8, 4))
        first_m, first_n = self.first_m + warp * MATRIX_SIZE + row, self.first_n + pair * 2
        for lane in range(0, c.lanes, 2):
            address = self._address(result, first_m + lane // 2 % 2 * 8, first_n + lane // 4 * 8)
            self.b.store_aligned(address, self.b.shuffle(c, c, (lane, lane + 1)))
