"""The choices that say how a thin dot is computed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hlo_tools.backend.schedules import Schedule


@dataclass(frozen=True)
class ThinSchedule(Schedule):
    """M counts the rows of the thin operand. `along`, `k_lanes`, `k_block`, `spread` and `split_k` order each sum.

    It is for a dot of up to 64 rows with a large matrix. Only `along` N splits K.
    """

    kind = "thin"
    ordering = ("along", "k_lanes", "k_block", "spread", "split_k")

    along: Literal["k", "n"]  # the direction of a vector of weights
    # How many lanes of an accumulator hold terms of one sum. Along K, the other lanes are for further rows.
    k_lanes: int
    # The register tile, in elements of the result.
    tile_rows: int
    tile_columns: int
    n_block: int  # the columns of a work item
    k_block: int  # the terms that are summed in registers
    spread: bool  # whether a tile's columns (along K) or a block's terms (along N) lie far apart, or are neighbours
    staged: bool  # whether a tile's weights are decoded into scratch memory, or straight into registers
    prefetch_bytes: int  # at least how far ahead of each stream, or 0
    prefetch_level: int  # into which cache
    split_k: int  # into how many work items the blocks of K are divided. A second phase adds their partial sums
    tasks: int
