"""The choices that say how a direct convolution is computed."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from hlo_tools.backend.schedules import Schedule


@dataclass(frozen=True)
class ConvolutionSchedule(Schedule):
    """`k_block` and `tail` fix the order of each sum, and with a tail so do `pixel_block` and `halos`."""

    kind = "convolution"

    pixel_block: int  # whole inner dimensions of the result's pixels, and a part of one more
    halos: int  # how many of the block's windowed dimensions, from the outermost, are copied once for all their taps
    k_block: int  # how many products are summed in registers before they are added to the earlier ones
    # The register tile: features, and vectors of pixels.
    rows: int
    vectors: int
    tail: bool  # whether the pixels that fill no whole vector are dot products, with their vectors along K
    prefetch: bool  # whether what the epilogue reads and writes is prefetched during the products
    feature_parts: int  # a work item is one of this many ranges of features, for one block of pixels of one group
    parts_outermost: bool  # whether each thread begins with a share of the features, or else of the pixels
    task_size: int

    def summation_order(self) -> Hashable:
        return self.kind, self.k_block, self.tail and (self.pixel_block, self.halos)
