"""Tiled transposes. Where a read runs across the lanes' direction, square tiles are loaded and turned in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hlo_tools.analysis.accesses import Access, Node, Trace
from hlo_tools.analysis.affine import Index, Var, index_of
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import MAX_SHUFFLED_STRIDE, Array
from hlo_tools.backend.emit.fusion.iteration_space import Axis, IterationSpace
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops

_LEAST_ELEMENTS = 2048  # a smaller array does not repay the time to compile the shuffles
_MOST_TILES = 4


def tile_size(plan: IterationSpace) -> int:
    return min(max(plan.lanes, 4), 16)


def tile_axis(plan: IterationSpace, vector: Axis | None) -> Axis | None:
    """The axis along which those reads are contiguous that would otherwise be gathers."""
    if vector is None or plan.trace.outer or vector.size < tile_size(plan) or vector.step.runs < _LEAST_ELEMENTS:
        return None
    for axis in reversed(plan.axes):
        crossing = [access for access in plan.trace.accesses if _crosses(access, axis.step, vector.step)]
        if axis.size >= tile_size(plan) and 0 < len(crossing) <= _MOST_TILES:
            return axis
    return None


def _crosses(access: Access, row: Var, lane: Var) -> bool:
    if not isinstance(access.instr.op, ops.Parameter) or access.instr.array.type.is_complex:
        return False
    in_range, stride = all(map(Index.within, access.point, access.instr.array.dims)), access.offset.stride(lane)
    return in_range and access.offset.stride(row) == 1 and abs(stride or 0) > MAX_SHUFFLED_STRIDE


@contextmanager
def transposed_reads(e: Emitter, row: Var, roots: Callable[[Index], list[Node]]) -> Iterator[Index]:
    """A loop over the rows of a tile, in which the reads that cross the lanes come from turned copies."""
    lanes, tiles = e.lanes(row.size), []
    if row.size >= 4 and row.size.bit_count() == 1:
        (lane,) = lanes.vars
        accesses = Trace(roots(index_of(row)), e.is_known).accesses
        tiles = [(access, _turned(e, access, row, lane)) for access in accesses if _crosses(access, row, lane)]
    with e.b.loop(0, row.size) as counter:
        index = e.assign(row, counter)
        for access, tile in tiles:
            e.remember(access.instr, access.point, e.load(tile, (index, lanes)))
        yield index


def _turned(e: Emitter, access: Access, row: Var, lane: Var) -> Array:
    shape, size, stride = access.instr.array, row.size, access.offset.terms[lane]
    corner, lanes = access.offset - index_of(row) - index_of(lane) * stride, index_of(lane)
    source = e.operand(access.instr)._replace(dims=(shape.size,))
    offsets = (corner + lanes + n * stride for n in range(size))
    columns = [e.load(source, (Index(at.terms, at.constant, (0, shape.size - 1)),))[0] for at in offsets]
    tile = Array(e.b.stack(size * size * shape.type.itemsize), shape.type, (size * size,))
    for n, vector in enumerate(transposed(e.b, columns)):
        e.store(tile, (lanes + n * size,), (vector,))
    return tile._replace(dims=(size, size))


def transposed(b: LoopBuilder, rows: Sequence[Value]) -> list[Value]:
    """Turn a square whose size is a power of two: swap its off-diagonal quarters, then theirs, and so on."""
    result, size = list(rows), len(rows)
    for distance in (1 << power for power in reversed(range(size.bit_length() - 1))):
        low = [n + size - distance if n & distance else n for n in range(size)]
        high = [n + distance for n in low]
        for n in range(size):
            if not n & distance:
                x, y = result[n], result[n + distance]
                result[n], result[n + distance] = b.shuffle(x, y, low), b.shuffle(x, y, high)
    return result
