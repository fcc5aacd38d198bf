"""Where the elements of a tile lie in shared memory, so that neither stores nor loads meet bank conflicts."""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.analysis.affine import Index
from hlo_tools.analysis.contractions import Contraction
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.backend.gpu.contraction.operands import ACCESS_BYTES
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule, GemmTiling, TileAxis, TileCopy
from hlo_tools.backend.loop_ir.nodes import SWIZZLE_BYTES
from hlo_tools.ir.sizes import round_up

BANK_GROUPS = 8  # of 16 bytes each; so many threads' widest accesses are served at once


class TileLayout(NamedTuple):
    """Of one stage of an operand. Its rows go the way in which the operand lies in memory, so nothing is transposed."""

    along_k: bool
    rows: int
    columns: int
    itemsize: int
    pitch: int  # from a row to the next, in elements, unless it is swizzled
    is_swizzled: bool

    @property
    def nbytes(self) -> int:
        return round_up(self.rows * self.pitch * self.itemsize, 2 * ACCESS_BYTES)

    def offset(self, e: Indexer, free: Index, k: Index) -> Index:
        """Of the element with this index of M or N, and this one of K."""
        row, column = (free, k) if self.along_k else (k, free)
        if not self.is_swizzled:
            return row * self.pitch + column
        side, lanes = SWIZZLE_BYTES // self.itemsize, ACCESS_BYTES // self.itemsize
        if self.along_k:
            line = (row // 8 * (self.columns // side) + column // side) * 8 + row % 8
        else:
            line = column // side * self.rows + row
        place = e.variable(e.value(column // lanes % BANK_GROUPS) ^ e.value(row % 8), BANK_GROUPS)
        return line * side + place * lanes + column % lanes


def tile_layouts(c: Contraction, schedule: GemmSchedule) -> tuple[TileLayout, TileLayout]:
    tiling, itemsize = schedule.tiling, c.lhs.instr.array.type.itemsize
    return _layout(tiling, tiling.m, schedule.lhs, itemsize), _layout(tiling, tiling.n, schedule.rhs, itemsize)


def _layout(tiling: GemmTiling, axis: TileAxis, copy: TileCopy, itemsize: int) -> TileLayout:
    """Rows that are read side by side are padded to an odd number of 16 bytes, so that each has other banks."""
    rows, columns = (axis.size, tiling.k) if copy.along_k else (tiling.k, axis.size)
    lanes = ACCESS_BYTES // itemsize
    is_padded = (tiling.unit == "wmma" or (tiling.unit == "fma" and copy.along_k)) and columns > lanes
    return TileLayout(copy.along_k, rows, columns, itemsize, columns + lanes * is_padded, tiling.unit == "wgmma")


def result_pitch(c: Contraction, schedule: GemmSchedule) -> int:
    """Of the finished tile. Its rows are padded by as much as the threads that store together have of each."""
    n, itemsize = schedule.tiling.n, c.accumulator.itemsize
    if schedule.tiling.unit != "fma":
        padding = 2 * ACCESS_BYTES
    elif not schedule.lhs.along_k:  # the rows of two threads are then 4 apart
        padding = ACCESS_BYTES
    else:
        padding = round_up(n.workers * itemsize, ACCESS_BYTES) if schedule.rhs.along_k else 4 * ACCESS_BYTES
    return n.size + padding // itemsize


def shared_bytes(c: Contraction, schedule: GemmSchedule) -> int:
    """The finished tile takes the place of the operands' tiles."""
    result = schedule.tiling.m.size * result_pitch(c, schedule) * c.accumulator.itemsize
    return max(schedule.tiling.stages * sum(x.nbytes for x in tile_layouts(c, schedule)), result)
