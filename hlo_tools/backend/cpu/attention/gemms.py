"""What the attention kernel needs of its two GEMMs, whichever unit of the processor multiplies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from hlo_tools.analysis.affine import Index
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.loop_ir.nodes import Value

RowWriter = Callable[[Index, Array], None]  # computes this row of the block into an array of one dimension


class Gemms(Protocol):
    packed_bytes: int  # of the keys and the values of one matrix
    pieces: int  # in which those can be packed independently

    def pack(self, matrix: Index, piece: Index, packed: Value) -> None: ...

    def first_row(self, block: Index) -> Index:
        """Where the block of this number begins. The last one may reach beyond the matrix."""

    def scores(self, first: Index, queries: RowWriter, packed: Value) -> Array: ...

    def product(self, first: Index, weights: RowWriter, packed: Value) -> Array:
        """It may overwrite a row of the scores once the weights of that row have been written."""
