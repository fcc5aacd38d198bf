"""Combining the partial results of a warp's threads by shuffles, always with the earlier terms on the left."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce

from hlo_tools.backend.emit.elements import select_element
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.nest.batches import Batch, Partial


def distances(first: int, limit: int) -> list[int]:
    """The powers of two from `first` up to, and without, `limit`."""
    return [1 << power for power in range(first.bit_length() - 1, limit.bit_length() - 1)]


def butterfly(b: GridBuilder, batch: Batch, partial: Partial, lane_distances: Iterable[int]) -> Partial:
    """Combine with the lane at each distance in turn. Both lanes of a pair get the same bits."""
    for distance in lane_distances:
        partial = _exchange(b, batch, partial, partial, distance)
    return partial


def reduce_scatter(
    b: GridBuilder, batch: Batch, partials: Sequence[Partial], lane_distances: Iterable[int]
) -> list[Partial]:
    """Like a butterfly for each partial result, but one lane of a pair finishes one and the other lane the next.

    So each distance halves their number, and takes the place of the lowest bit that is left of their position.
    """
    for distance in lane_distances:
        partials = [_exchange(b, batch, *pair, distance) for pair in zip(partials[::2], partials[1::2], strict=True)]
    return list(partials)


def reduce_runs(b: GridBuilder, batch: Batch, runs: Sequence[Partial], lanes: int) -> Partial:
    """The total of consecutive runs of terms, each of which is spread in order over that many adjacent lanes."""
    width = math.gcd(len(runs), lanes)
    order = [*distances(width, lanes), *distances(1, width)]  # first what is left of each run, then across the runs
    scattered = reduce_scatter(b, batch, runs, distances(1, width))
    return reduce(batch.combine, [butterfly(b, batch, run, order) for run in scattered])


def _exchange(b: GridBuilder, batch: Batch, first: Partial, second: Partial, distance: int) -> Partial:
    """The lower lane of a pair gets the total of both lanes' `first`, and the higher lane that of their `second`."""
    is_lower = b.compare("eq", b.lane & distance, 0)
    received = tuple(b.warp_shuffle(part, b.lane ^ distance) for part in select_element(b, is_lower, second, first))
    if batch.commutes:
        return batch.combine(select_element(b, is_lower, first, second), received)
    return batch.combine(select_element(b, is_lower, first, received), select_element(b, is_lower, received, second))
