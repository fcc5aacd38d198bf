"""Plain loops, for the kernels that must choose their own order of visits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hlo_tools.analysis.affine import Index, Point, unflattened
from hlo_tools.backend.cpu.nest import MAX_TASKS, TASK_COST
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.ir.sizes import ceil_div


class Shares:
    """Independent pieces of work, one at each point of `dims`, dealt out to tasks. Each costs `cost` operations."""

    def __init__(self, dims: Sequence[int], cost: float) -> None:
        self.dims, self.count = dims, math.prod(dims)
        wanted = max(1, min(MAX_TASKS, self.count, int(self.count * cost // TASK_COST)))
        self.chunk = ceil_div(self.count, wanted)
        self.tasks = ceil_div(self.count, self.chunk)

    @contextmanager
    def loop(self, e: Indexer) -> Iterator[Point]:
        """Over the points of the running task."""
        b = e.b
        if self.chunk == 1:
            yield unflattened(e.variable(b.task, self.count), self.dims)
            return
        start = b.task * self.chunk if self.tasks > 1 else b.index(0)
        with b.loop(start, b.op("smin", start + self.chunk, self.count)) as counter:
            yield unflattened(e.variable(counter, self.count), self.dims)


@contextmanager
def each_point(e: Indexer, dims: Sequence[int]) -> Iterator[Point]:
    """Nested loops, in row-major order."""
    with ExitStack() as loops:
        yield tuple(loops.enter_context(e.loop(size)) for size in dims)


def vectors(e: Indexer, size: int, width: int) -> Iterator[Index]:
    """Cover a range: yields once inside a loop over whole vectors, and once more for a shorter one at the end."""
    count, rest = divmod(size, width)
    if count:
        with e.loop(count) as step:
            yield step * width + e.lanes(width)
    if rest:
        yield e.lanes(rest) + count * width
