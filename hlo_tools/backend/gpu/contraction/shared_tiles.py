"""The shared-memory tile of a GEMM's operand: a few indices of K, for each index of a block's tile along M or N."""

from __future__ import annotations

from collections.abc import Iterator

from hlo_tools.analysis.affine import Index, Var, unflattened
from hlo_tools.analysis.contractions import GemmOperand, Loops, substituted, trip_count
from hlo_tools.backend.emit.elements import number_element, select_element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.gpu.contraction.schedule import TileAxis, TileCopy
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.loop_ir.nodes import Value


def loop_values(loops: Loops, number: Index) -> dict[Var, Index]:
    """The values of nested loops in the iteration with this number."""
    return dict(zip(loops, unflattened(number, [loop.size for loop in loops]), strict=True))


def vector_starts(axis: TileAxis, thread: Index, itemsize: int) -> list[Index]:
    """Where each of a thread's vectors begins. Those of the threads are interleaved, which avoids bank conflicts."""
    lanes = axis.lanes(itemsize)
    return [(thread + number * axis.threads) * lanes for number in range(axis.per_thread // lanes)]


def shared_tile_dims(axis: TileAxis, k: int, itemsize: int) -> tuple[int, int]:
    """Each row is padded by one vector, so that threads that store to different rows use different banks."""
    return k, axis.size + axis.lanes(itemsize)


class SharedTile:
    """It is indexed by K and then by the operand's free index, M or N, whichever way the operand lies in memory."""

    def __init__(
        self, b: GridBuilder, e: Emitter, array: Array, operand: GemmOperand, k: Loops, axis: TileAxis, copy: TileCopy
    ) -> None:
        self.b, self.e, self.array, self.operand, self.k, self.axis, self.copy = b, e, array, operand, k, axis, copy

    def fill(self, batch: dict[Var, Index], first_free: Index, first_k: Index, padding: float) -> None:
        """The whole block takes part. Past the end of K it stores `padding`; past that of M or N, the last element."""
        e, operand, width, height = self.e, self.operand, self.axis.size, self.array.dims[0]
        for number in self._own_elements(width * height):
            if self.copy.along_k:
                i, j = unflattened(number, (width, height))
            else:
                j, i = unflattened(number, (height, width))
            free, k = first_free + i, first_k + j
            values = batch | self._clamped(operand.free, free) | self._clamped(self.k, k)
            element = e.read(operand.instr, substituted(operand.point, values))
            if not k.within(count := trip_count(self.k)):
                outside = number_element(self.b, self.array.type, padding)
                element = select_element(self.b, e.holds([count - 1 - k]), element, outside)
            e.store(self.array, (j, i), element)

    def read(self, k: Index, thread: Index) -> list[Value]:
        """A thread's fragment of row `k`, as vectors."""
        itemsize, pitch = self.array.type.itemsize, self.array.dims[1]
        vector = stored_type(self.array.type).vector(self.axis.lanes(itemsize))
        offsets = (k * pitch + start for start in vector_starts(self.axis, thread, itemsize))
        return [self.b.load_aligned(self.e.address(self.array, offset)[0], vector) for offset in offsets]

    def _own_elements(self, count: int) -> Iterator[Index]:
        """This thread's share of the numbers below `count`, a power of two."""
        b, e, copies = self.b, self.e, count // self.b.threads
        if not copies:
            with b.when(b.compare("slt", b.thread, count)):
                yield e.variable(b.thread, count)
            return
        thread = e.variable(b.thread, b.threads)
        if self.copy.unrolled:
            yield from (thread + number * b.threads for number in range(copies))
            return
        with e.loop(copies) as number:
            yield thread + number * b.threads

    def _clamped(self, loops: Loops, number: Index) -> dict[Var, Index]:
        return loop_values(loops, self.e.capped(number, trip_count(loops)))
