"""The cheapest option from one tiling of an array to another, as a list of the tilings in between.

Each step is one operation. A dimension is split further (a local slice) or less (an all-gather), the minor part of a
split moves to another dimension (an all-to-all), or the same tiles go to other devices (a collective-permute).

Where most shards are only padding, an all-reduce collects the real ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from hlo_tools.ir.sizes import round_up
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

Dims = tuple[int, ...]


class ReshardingRoute(NamedTuple):
    cost: int  # the elements that pass through a device's collectives
    steps: tuple[Tiling, ...]


@lru_cache(1 << 14)
def route(source: Tiling, target: Tiling, dims: Dims) -> ReshardingRoute:
    """Both tilings are in one manual region, and neither is unreduced or maximal."""
    found = (_follow(steps, source, target, dims) for steps in (_steps_by_axes, _steps_by_counts))
    return min(filter(None, found), key=lambda option: (option.cost, len(option.steps)))


def nests(size: int, coarse: int, fine: int) -> bool:
    """Whether the `fine` shards of a dimension make up its `coarse` ones, padding and all."""
    return coarse == 1 or round_up(size, coarse) == round_up(size, fine)


def further(size: int, split: Split, goal: Split) -> Split:
    """The split of each shard that leads to `goal`. It is whole if there is none."""
    leads = goal.starts_with(split) and nests(size, split.count, goal.count)
    return goal.minor(goal.count // split.count if leads else 1)


def _follow(
    steps: Callable[[Tiling, Tiling, Dims], Iterator[Tiling]], source: Tiling, target: Tiling, dims: Dims
) -> ReshardingRoute | None:
    """Take the first possible step until the target is reached. None where uneven shards leave no step."""
    path, cost = [source], 0
    while (here := path[-1]) is not target:
        possible = (step for step in steps(here, target, dims) if _is_possible(here, step, dims))
        if (there := next(possible, None)) is None:
            return None
        if there.tiles.count <= here.tiles.count:
            cost += math.prod(there.shard_dims(dims))
        path.append(there)
    return ReshardingRoute(cost, tuple(path[1:]))


def _is_possible(here: Tiling, there: Tiling, dims: Dims) -> bool:
    sizes = zip(dims, here.counts, there.counts, strict=True)
    return here is not there and all(nests(size, min(a, b), max(a, b)) for size, a, b in sizes)


def _steps_by_axes(here: Tiling, target: Tiling, dims: Dims) -> Iterator[Tiling]:
    """Steps that each bring a dimension nearer to its split in the target. Those that shrink the shard come first."""
    missing = list(map(further, dims, here.splits, target.splits))
    yield from _slices(here, target, dims)
    if here.counts == target.counts:
        yield target
    kept = [split.common_major(goal) for split, goal in zip(here.splits, target.splits, strict=True)]
    kept = [
        part if nests(size, part.count, max(goal.count, part.count)) and nests(size, part.count, now) else part.major(1)
        for size, part, goal, now in zip(dims, kept, target.splits, here.counts, strict=True)
    ]
    surplus = [split.minor(split.count // part.count) for split, part in zip(here.splits, kept, strict=True)]
    for i, j in itertools.permutations(range(here.rank), 2):
        for count in range(math.gcd(surplus[i].count, missing[j].count), 1, -1):
            divides = surplus[i].count % count == missing[j].count % count == 0
            if divides and surplus[i].minor(count) is missing[j].major(count):
                yield _moved(here, i, j, count)
    # What stands in the option of a slice is gathered first, since the slice makes the other gathers smaller.
    for d in sorted(range(here.rank), key=lambda d: surplus[d].independent_of(target.tiles)):
        yield here.with_split(d, kept[d])


def _slices(here: Tiling, target: Tiling, dims: Dims) -> Iterator[Tiling]:
    for d, (size, split, goal) in enumerate(zip(dims, here.splits, target.splits, strict=True)):
        part = further(size, split, goal).major_independent_of(here.used)
        if nests(size, split.count * part.count, goal.count):
            yield here.with_split(d, split * part)


def _steps_by_counts(here: Tiling, target: Tiling, dims: Dims) -> Iterator[Tiling]:
    """Cut the right tiles on whichever devices, permute them, and only then gather: no shard outgrows both ends."""
    common = list(map(math.gcd, here.counts, target.counts))
    missing = [count // shared for count, shared in zip(target.counts, common, strict=True)]
    surplus = [count // shared for count, shared in zip(here.counts, common, strict=True)]
    if max(missing) > 1:
        yield from _slices(here, target, dims)
        idle = here.used.rest()
        for d, split in enumerate(here.splits):
            yield here.with_split(d, split * idle.major(math.gcd(idle.count, missing[d])))
        for i, j in itertools.permutations(range(here.rank), 2):
            yield _moved(here, i, j, math.gcd(surplus[i], missing[j]))
    elif all(map(Split.starts_with, here.splits, target.splits)):
        yield from (here.with_split(d, goal) for d, goal in enumerate(target.splits))
    else:
        finer = target
        for d, count in enumerate(surplus):
            finer = finer.with_split(d, finer.splits[d] * finer.used.rest().major(count))
        yield finer


def _moved(tiling: Tiling, source: int, destination: int, count: int) -> Tiling:
    stays, moves = divmod(tiling.splits[source], count)
    return tiling.with_split(source, stays).with_split(destination, tiling.splits[destination] * moves)
