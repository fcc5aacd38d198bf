"""Which dimensions a reshape regroups into which."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

Regrouping = tuple[range, range]  # dimensions of the operand, and those of the result that hold the same elements


def regroupings(before: Sequence[int], after: Sequence[int]) -> Iterator[Regrouping]:
    """The shortest runs that cover both sides. A dimension of size 1 joins the next run, or else the last.

    An empty or unbounded array is one run.
    """
    i = j = 0
    if all(size > 0 for size in (*before, *after)):
        limits, total = {math.prod(after[:end]): end for end in range(len(after), 0, -1)}, math.prod(after)
        for end in range(1, len(before)):
            if 1 < (count := math.prod(before[:end])) < total and limits.get(count, 0) > j:
                yield range(i, end), range(j, limits[count])
                i, j = end, limits[count]
    yield range(i, len(before)), range(j, len(after))


@lru_cache(4096)
def tight_regroupings(before: tuple[int, ...], after: tuple[int, ...]) -> tuple[Regrouping, ...]:
    """The same runs, without the dimensions of size 1 at their ends."""
    runs = ((_tight(old, before), _tight(new, after)) for old, new in regroupings(before, after))
    return tuple((old, new) for old, new in runs if old)


def _tight(run: range, dims: Sequence[int]) -> range:
    kept = [d for d in run if dims[d] != 1]
    return range(kept[0], kept[-1] + 1) if kept else range(0)
