"""Tiled transposes. Where a read has a large stride along the lanes, square tiles are transposed in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hlo_tools.analysis.accesses import Access, Node, Trace
from hlo_tools.analysis.affine import Index, Var, index_of
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import MAX_SHUFFLED_STRIDE, Array
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import FLOAT, I64, PTR, Function, Value
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops

_LEAST_SHARED_TILE = 16  # its shuffles are slow to compile, and take far longer than a call, so kernels share them
_MOST_STACK_BYTES = 16384  # threads have small stacks, so further tiles are kept in scratch memory


def is_transposed_read(access: Access, row: Var, lane: Var) -> bool:
    """Whether it is contiguous from one row of a tile to the next, and would be a gather along the lanes."""
    if not isinstance(access.instr.op, ops.Parameter) or access.instr.array.type.is_complex:
        return False
    if access.offset.stride(row) != 1 or abs(access.offset.stride(lane) or 0) <= MAX_SHUFFLED_STRIDE:
        return False
    return _is_in_range(access) or all(None not in (x.stride(row), x.stride(lane)) for x in access.point)


def _is_in_range(access: Access) -> bool:
    return all(map(Index.within, access.point, access.instr.array.dims))


class TileTransposer:
    def __init__(self, e: Emitter) -> None:
        self.e = e
        self._bytes = 0

    @contextmanager
    def row_loop(self, row: Var, roots: Callable[[Index], list[Node]]) -> Iterator[Index]:
        """A loop over the rows of a tile, in which transposed reads come from copies. An edge tile may gather them."""
        e = self.e
        lanes, tiles = e.lanes(row.size), []
        if row.size >= 4 and row.size.bit_count() == 1:
            (lane,) = lanes.vars
            accesses = Trace(roots(index_of(row)), e.is_known).accesses
            tiles = [(x, self._transposed_copy(x, row, lane)) for x in accesses if is_transposed_read(x, row, lane)]
        with e.b.loop(0, row.size) as counter:
            index = e.assign(row, counter)
            for access, tile in tiles:
                e.remember(access.instr, access.point, e.load(tile, (index, lanes)))
            yield index

    def _transposed_copy(self, access: Access, row: Var, lane: Var) -> Array:
        e, shape, size, lanes = self.e, access.instr.array, row.size, index_of(lane)
        tile = Array(self._allocate(size * size * shape.type.itemsize), shape.type, (size * size,))
        if size >= _LEAST_SHARED_TILE and shape.type.bits == 32 and _is_in_range(access):
            stride, name = access.offset.terms[lane], f"transpose.{size}"
            corner, _ = e.address(e.operand(access.instr), access.offset - index_of(row) - lanes * stride)
            e.b.kernel.add_routine(name, partial(_tile_routine, e.b.target, size))
            e.b.call(name, tile.pointer, corner, e.b.index(stride))
        else:
            for n, vector in enumerate(transposed(e.b, [self._column(access, row, lane, n) for n in range(size)])):
                e.store(tile, (lanes + n * size,), (vector,))
        return tile._replace(dims=(size, size))

    def _column(self, access: Access, row: Var, lane: Var, number: int) -> Value:
        """What one lane reads in all the rows. Under a pad each index is clamped by itself."""
        source, size = self.e.operand(access.instr), access.instr.array.size

        def exchanged(index: Index) -> Index:
            along_row, along_lane = index.stride(row) or 0, index.stride(lane) or 0
            return index + (index_of(lane) - index_of(row)) * along_row + (number - index_of(lane)) * along_lane

        if not _is_in_range(access):
            return self.e.load(source, tuple(map(exchanged, access.point)))[0]
        at = exchanged(access.offset)
        return self.e.load(source._replace(dims=(size,)), (Index(at.terms, at.constant, (0, size - 1)),))[0]

    def _allocate(self, nbytes: int) -> Value:
        self._bytes += nbytes
        return self.e.b.stack(nbytes) if self._bytes <= _MOST_STACK_BYTES else self.e.b.scratch(nbytes)


def _tile_routine(target: Target, size: int) -> Function:
    """Its parameters: where the tile goes, the first of its 32-bit elements, and the elements between its rows."""
    b = LoopBuilder(target, (PTR, PTR, I64))
    tile, source, stride = b.parameters
    rows = []
    for _ in range(size):
        rows.append(b.load(source, FLOAT.vector(size)))
        source = b.offset(source, stride, FLOAT)
    for n, vector in enumerate(transposed(b, rows)):
        b.store(b.offset(tile, n * size, FLOAT), vector)
    return b.finish()


def transposed(b: LoopBuilder, rows: Sequence[Value]) -> list[Value]:
    """Transpose a square whose size is a power of two: swap its off-diagonal quarters, then theirs, and so on."""
    result, size = list(rows), len(rows)
    for distance in (1 << power for power in reversed(range(size.bit_length() - 1))):
        low = [n + size - distance if n & distance else n for n in range(size)]
        high = [n + distance for n in low]
        for n in range(size):
            if not n & distance:
                x, y = result[n], result[n + distance]
                result[n], result[n + distance] = b.shuffle(x, y, low), b.shuffle(x, y, high)
    return result
