"""A slab of a factor in shared memory: a few terms of the sum, for each row (or column) of a tile."""

from __future__ import annotations

from collections.abc import Iterator

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Index, Var, unflattened
from hlo_tools.analysis.contractions import GemmOperand, Loops, substituted, trip_count
from hlo_tools.backend.emit.elements import number_element, select_element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.gpu.contraction.schedule import Side
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.loop_ir.nodes import Value

_UNROLLED_NODES = 64  # up to this many values in all of a thread's reads, they are under way together, with no loop


def loop_values(loops: Loops, number: Index) -> dict[Var, Index]:
    """Where nested loops stand after this many steps."""
    return dict(zip(loops, unflattened(number, [loop.size for loop in loops]), strict=True))


def runs_of(side: Side, thread: Index, itemsize: int) -> list[Index]:
    """Where each run of a thread's rows begins. The threads' runs alternate, so a warp touches each bank once."""
    lanes = side.lanes(itemsize)
    return [(thread + run * side.threads) * lanes for run in range(side.each // lanes)]


def slab_dims(side: Side, depth: int, itemsize: int) -> tuple[int, int]:
    """Each term has one run more than it needs, so that threads that write different terms use different banks."""
    return depth, side.size + side.lanes(itemsize)


class Slab:
    """Element (k, i) is term k of row i, whichever way the factor lies in memory."""

    def __init__(self, b: GridBuilder, e: Emitter, array: Array, factor: GemmOperand, terms: Loops, side: Side) -> None:
        self.b, self.e, self.array, self.factor, self.terms, self.side = b, e, array, factor, terms, side
        self._trace = Trace([factor[:2]], e.is_known)

    def fill(self, matrix: dict[Var, Index], first_row: Index, first_term: Index, filler: float) -> None:
        """All threads of the block take part. Terms beyond the last are `filler`; rows beyond it repeat it."""
        e, factor, rows, depth = self.e, self.factor, self.side.size, self.array.dims[0]
        along_terms = self._stride(self.terms) <= self._stride(factor.free)  # a warp should read adjacent elements
        for number in self._share(rows * depth):
            i, k = unflattened(number, (rows, depth)) if along_terms else unflattened(number, (depth, rows))[::-1]
            row, term = first_row + i, first_term + k
            values = matrix | self._nearest(factor.free, row) | self._nearest(self.terms, term)
            element = e.read(factor.instr, substituted(factor.point, values))
            if not term.within(count := trip_count(self.terms)):
                outside = number_element(self.b, self.array.type, filler)
                element = select_element(self.b, e.holds([count - 1 - term]), element, outside)
            e.store(self.array, (k, i), element)

    def read(self, k: Index, thread: Index) -> list[Value]:
        """Term `k` of a thread's rows: a vector for each run."""
        itemsize, pitch = self.array.type.itemsize, self.array.dims[1]
        vector = stored_type(self.array.type).vector(self.side.lanes(itemsize))
        offsets = (k * pitch + start for start in runs_of(self.side, thread, itemsize))
        return [self.b.load_aligned(self.e.address(self.array, offset)[0], vector) for offset in offsets]

    def _share(self, count: int) -> Iterator[Index]:
        """This thread's share of the numbers below `count`."""
        b, e, turns = self.b, self.e, count // self.b.threads
        if not turns:
            with b.when(b.compare("slt", b.thread, count)):
                yield e.variable(b.thread, count)
            return
        thread = e.variable(b.thread, b.threads)
        if turns * len(self._trace.nodes) <= _UNROLLED_NODES:
            yield from (thread + turn * b.threads for turn in range(turns))
            return
        with e.loop(turns) as turn:
            yield thread + turn * b.threads

    def _nearest(self, loops: Loops, number: Index) -> dict[Var, Index]:
        return loop_values(loops, self.e.capped(number, trip_count(loops)))

    def _stride(self, loops: Loops) -> float:
        """How far a step of the innermost loop moves in the largest array that the factor reads."""
        access = max(self._trace.accesses, key=lambda access: access.instr.array.size, default=None)
        stride = access.offset.stride(loops[-1]) if access and loops else None
        return float("inf") if stride is None else abs(stride)
