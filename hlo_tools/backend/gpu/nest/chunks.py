"""Chunks: runs of adjacent points that one thread takes together, so that their accesses become vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hlo_tools.analysis.affine import ZERO, FloorDiv, Index, Point, fixed, unflattened
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace
from hlo_tools.backend.gpu.spaces import delinearized
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.sizes import ceil_div


class Chunks:
    """The points of some axes in row-major order, `size` at a time. `point` turns the axes' indices into a point."""

    def __init__(self, e: Indexer, axes: Sequence[int], size: int, point: Callable[[Sequence[Index]], Point]) -> None:
        self._e, self._axes, self._point = e, axes, point
        self.size, self.count = size, math.prod(axes) // size

    @classmethod
    def covering(cls, e: Indexer, space: IterationSpace, most: int) -> Chunks:
        """They are smaller than `most`, a power of two, if that would leave points over."""
        axes = [axis.size for axis in space.axes]
        return cls(e, axes, math.gcd(most, math.prod(axes)), space.point)

    def points(self, *numbers: Index) -> list[Point]:
        return [self._point(indices) for number in numbers for indices in self._indices(number)]

    def _indices(self, number: Index) -> Sequence[Sequence[Index]]:
        e, axes, size = self._e, self._axes, self.size
        divides = any(isinstance(atom, FloorDiv) for index in unflattened(number * size, axes) for atom in index.terms)
        if not divides or axes[-1] % size:
            return [unflattened(number * size + n, axes) for n in range(size)]
        # Each axis gets a variable of its own, so that indices simplify just as they did when the axes were chosen.
        counts = [*axes[:-1], axes[-1] // size]
        *outer, last = map(e.variable, delinearized(e.b, e.value(number), counts), counts)
        return [(*outer, last * size + n) for n in range(size)]


class Workers:
    """Threads that share out chunks: adjacent threads take adjacent ones, and each takes `unroll` in an iteration."""

    def __init__(self, e: Indexer, rank: Value, count: int, unroll: int) -> None:
        self.e, self.rank, self.count, self.unroll = e, e.variable(rank, count), count, unroll

    def iteration(self, counter: Value, iterations: int) -> list[Index]:
        """This thread's chunks in one iteration of the main loop."""
        first = self.e.variable(counter, iterations) * (self.count * self.unroll) + self.rank
        return [first + n * self.count for n in range(self.unroll)]

    def plan(self, chunks: int) -> tuple[int, list[Index]]:
        """The iterations of the main loop, and this thread's chunks after it, of which the last may not exist."""
        iterations = chunks // (self.count * self.unroll)
        return iterations, [self.rank + n for n in range(iterations * self.count * self.unroll, chunks, self.count)]

    def visit(self, chunks: int, body: Callable[[list[Index]], None]) -> None:
        """Emit `body` for each unrolled set of this thread's chunks."""
        iterations, rest = self.plan(chunks)
        if iterations:
            with self.e.b.loop(0, iterations) as counter:
                body(self.iteration(counter, iterations))
        if certain := [number for number in rest if number.within(chunks)]:
            body(certain)
        if len(certain) < len(rest):
            with only_below(self.e, rest[-1], chunks) as number:
                body([number])

    def visit_segment(self, chunks: int, nth: Value, length: int, body: Callable[[list[Index]], None]) -> None:
        """Visit the `nth` run of `length` chunks. The last run may be shorter."""
        e, (whole, rest) = self.e, divmod(chunks, length)

        def segment(first: Index, count: int, body: Callable[[list[Index]], None] = body) -> list[Value]:
            self.visit(count, lambda numbers: body([first + number for number in numbers]))
            return []

        def checked(numbers: list[Index]) -> None:
            with only_below(e, numbers[0], chunks) as number:
                body([number])

        if not (whole and rest):
            segment(e.variable(nth, whole) * length if whole else ZERO, min(length, chunks))
        elif self.unroll == 1:
            segment(e.variable(nth, whole + 1) * length, length, checked)
        else:  # a test for each chunk would keep their loads apart, so the short run has code of its own
            e.b.choose(
                e.b.compare("slt", nth, whole),
                lambda: segment(e.variable(nth, whole) * length, length),
                lambda: segment(fixed(whole * length), rest),
            )


def is_below(e: Indexer, number: Index, limit: int) -> Value:
    return e.holds([] if number.within(limit) else [limit - 1 - number])


@contextmanager
def only_below(e: Indexer, number: Index, limit: int) -> Iterator[Index]:
    """Gives the number with that bound. Idle threads load nothing, which could race with another thread's store."""
    if number.within(limit):
        yield number
        return
    with e.b.when(is_below(e, number, limit)):
        yield e.capped(number, limit)


def segments(chunks: int, threads: int, most: int) -> tuple[int, int]:
    """The length and the number of the runs that cut these chunks in at most so many. Threads divide that length."""
    length = ceil_div(chunks, most * threads) * threads
    return length, ceil_div(chunks, length)
