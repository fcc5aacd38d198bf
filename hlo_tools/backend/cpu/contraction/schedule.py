"""The choices that say how a GEMM is computed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hlo_tools.backend.schedules import Schedule

LhsLayout = Literal["in_place", "packed"]
KeptOperand = Literal["neither", "lhs", "rhs"]
RhsLayout = Literal[
    "in_place",  # read where it lies, as a matrix whose rows are contiguous
    "prepacked_panels",  # read where it lies, as the panels of `passes/memory/panels.py`
    "packed_panels",  # copied to scratch memory, as one contiguous panel for each register tile's columns
    "packed_matrix",  # copied to scratch memory, as a row-major matrix
]


@dataclass(frozen=True)
class RegisterTile:
    """The accumulators of one microkernel: MR is `rows`, and NR is `vectors` times the lanes of a vector."""

    rows: int
    vectors: int
    # The height of the tiles for the rows left over at the end of a cache block. With 0, a full tile overhangs.
    edge_rows: int = 0


@dataclass(frozen=True)
class GemmSchedule(Schedule):
    """`k_block` and `split_k` fix the order of each sum. No other field changes the rounding of a result.

    The loop nests that pack the operands and run the epilogue are not listed: their schedules follow from the blocks.
    """

    kind = "gemm"
    ordering = ("k_block", "split_k")

    pmaddwd: bool  # multiply 16-bit integers two at a time, which halves K
    # Compute the transposed GEMM. Vectors always run along N; the fields below apply after the swap.
    swap_operands: bool
    # The cache block, in elements: MC, NC and KC.
    m_block: int
    n_block: int
    k_block: int
    # Each tile in turn covers as many of the block's remaining columns as it fits into.
    tiles: tuple[RegisterTile, ...]
    lhs: LhsLayout
    rhs: RhsLayout
    accumulate_in_result: bool  # otherwise in scratch memory or the workspace, from where the epilogue reads the sums
    split_k: int  # into how many parts K is cut. A second phase adds their partial sums
    tasks: int  # among which the parts of all blocks of the result are divided
    prefetch: bool = False  # while multiplying, fetch the next blocks of the operands, and what the epilogue touches
    vnni: bool = False  # multiply 8-bit integers four at a time, which quarters K
    prefetch_rows: bool = False  # fetch the lhs one tile ahead instead, which suits long rows that are read in place
    # Successive output blocks share their blocks of this operand, so a thread packs those once, for all of K.
    keep: KeptOperand = "neither"
