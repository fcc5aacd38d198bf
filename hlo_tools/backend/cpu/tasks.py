"""Dividing a kernel's work into tasks for the thread pool, and the plain loops that run inside a task."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hlo_tools.analysis.affine import Index, Point, unflattened
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.backend.schedules import require_range
from hlo_tools.backend.target import Target
from hlo_tools.ir.sizes import ceil_div

TASK_COST = 20_000  # simple operations; less than this is done sooner than another thread can be handed it
TASKS_PER_CORE = 4  # with fewer, one slow task leaves the other cores idle for long
_USUAL_MOST_TASKS = 256

# What a schedule may ask for.
MAX_TASKS = 65536
MAX_LANES = 256


def choose_task_count(cost: float, target: Target) -> int:
    """For work of that many simple operations."""
    return max(1, min(max(_USUAL_MOST_TASKS, TASKS_PER_CORE * target.cores), int(cost // TASK_COST)))


def choose_task_size(count: int, cost: float, target: Target) -> int:
    """How many of `count` independent work items a task takes, if each costs that many simple operations."""
    return max(1, ceil_div(count, choose_task_count(count * cost, target)))


class ParallelLoop:
    """A loop over independent work items, one at each point of `dims`. Each task takes `task_size` in a row."""

    def __init__(self, dims: Sequence[int], task_size: int) -> None:
        self.dims, self.count, self.task_size = dims, math.prod(dims), task_size
        require_range("task_size", task_size, ceil_div(self.count, MAX_TASKS), self.count)
        self.tasks = ceil_div(self.count, task_size)

    @contextmanager
    def points(self, e: Indexer) -> Iterator[Point]:
        """The loop over the points of the running task."""
        b = e.b
        if self.task_size == 1:
            yield unflattened(e.variable(b.task, self.count), self.dims)
            return
        start = b.task * self.task_size if self.tasks > 1 else b.index(0)
        with b.loop(start, b.op("smin", start + self.task_size, self.count)) as counter:
            yield unflattened(e.variable(counter, self.count), self.dims)


@contextmanager
def serial_loops(e: Indexer, dims: Sequence[int]) -> Iterator[Point]:
    """Nested loops, in row-major order."""
    with ExitStack() as loops:
        yield tuple(loops.enter_context(e.loop(size)) for size in dims)


def vector_loop(e: Indexer, size: int, lanes: int) -> Iterator[Index]:
    """Yields once inside a loop over whole vectors, and once more for the remainder."""
    count, remainder = divmod(size, lanes)
    if count:
        with e.loop(count) as counter:
            yield counter * lanes + e.lanes(lanes)
    if remainder:
        yield e.lanes(remainder) + count * lanes
