"""Which launches must wait for which. The others may run side by side."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hlo_tools.runtime.program import Program, Space


class Access(NamedTuple):
    """To the bytes from `start` to `end`. Arguments and results count as one byte each, before the arena."""

    start: int
    end: int
    writes: bool


def accesses_of(program: Program[Any], slots: Iterable[int], written: frozenset[int]) -> Iterator[Access]:
    for slot in slots:
        space, at = program.table[slot]
        if space == Space.ARENA:
            yield Access(at, at + program.slot_bytes[slot], slot in written)
        elif space in (Space.ARGUMENT, Space.RESULT):
            if space == Space.RESULT:  # it may have the memory of the argument that is donated to it
                donor = program.donations[at]
                at = len(program.argument_bytes) + at if donor is None else donor
            yield Access(-1 - at, -at, slot in written)


def predecessors(launches: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each launch, the earlier ones that touch the same bytes, where either writes: their transitive reduction.

    Sets of launches are bit masks.
    """
    bounds = sorted({bound for accesses in launches for x in accesses for bound in (x.start, x.end)})
    writer, readers = [0] * len(bounds), [0] * len(bounds)  # of the bytes from each bound to the next
    ancestors: list[int] = []
    found = []
    for number, accesses in enumerate(launches):
        this, conflicts = 1 << number, 0
        for start, end, writes in accesses:
            for piece in range(bisect.bisect_left(bounds, start), bisect.bisect_left(bounds, end)):
                conflicts |= writer[piece] | (readers[piece] if writes else 0)
                writer[piece], readers[piece] = (this, 0) if writes else (writer[piece], readers[piece] | this)
        direct, reached = [], this
        while conflicts := conflicts & ~reached:
            direct.append(conflicts.bit_length() - 1)
            reached |= ancestors[direct[-1]]
        ancestors.append(reached)
        found.append(direct)
    return found
