"""A nest with reductions, seen as rows: the facts from which its schedule is chosen."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.affine import Index, Var, vars_of
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopAxis
from hlo_tools.backend.gpu.nest.loop_nest import FusionNest
from hlo_tools.backend.gpu.nest.unrolling import SHORT_TERMS, code_size, loads_of, major, vector_size
from hlo_tools.backend.gpu.spaces import size_of
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div

_SMALL = 2**14  # terms in all; unrolling fewer would save no time
_CHEAP_CODE, _MOST_CODE = 64, 4096
_SHORT_AXIS = 8
_FEW_ROWS = 128  # so few need a block each


class InnerLoop(NamedTuple):
    """A reduction or a staged row."""

    instr: Instruction
    depth: int  # how many axes must have values before it can run
    trips: int
    is_staged: bool


def inner_loops(space: IterationSpace) -> list[InnerLoop]:
    """Those that are not inside another."""
    found = []
    for instr, point in space.trace.loops():
        if (needed := vars_of(point)).isdisjoint(space.trace.outer):
            is_staged = staged_row_dims(instr) is not None
            trips = math.prod(dims_of(instr)[len(point) :] if is_staged else reduction_sizes(instr))
            found.append(InnerLoop(instr, space.depth(needed), trips, is_staged))
    return found


class Rows:
    """The first `depth` axes pick the row."""

    def __init__(self, nest: FusionNest, loops: list[InnerLoop], depth: int) -> None:
        self._space, self._trace, self.streams = nest.space, nest.space.trace, major(nest.streams)
        self.outer, self._inner = nest.space.axes[:depth], nest.space.axes[depth:]
        self.loops = [loop for loop in loops if loop.depth <= depth]  # a group runs these once for the row
        self.trips_per_element = sum(loop.trips for loop in loops if loop.depth > depth)
        self.count, self.length = size_of(self.outer), size_of(self._inner)
        self.terms = max(loop.trips for loop in self.loops)
        self.unroll_terms = SHORT_TERMS if code_size(self._trace, SHORT_TERMS) <= _MOST_CODE else 0

    @cached_property
    def copies(self) -> int:
        """How often the body may be repeated. One that has a loop of its own would gain nothing."""
        if self.count * max(self.terms, self.length) < _SMALL or any(map(self._is_nested_loop, self._trace.outer)):
            return 1
        return max(1, int(_MOST_CODE // code_size(self._trace, self.unroll_terms)))

    def _is_nested_loop(self, var: Var) -> bool:
        """Whether one thread runs this inner loop by itself, for each term or element that it takes."""
        around = self._trace.outer[var]
        is_inside = not around.isdisjoint(self._trace.outer) or self._space.depth(around) > len(self.outer)
        return is_inside and self._trace.trips[var] > self.unroll_terms

    @property
    def only_reduces(self) -> bool:
        """Whether a row is one element and stages nothing. What many rows share is better computed where it is read."""
        staged = (loop.depth for loop in self.loops if loop.is_staged)
        return self.length == 1 and all(depth < len(self.outer) and self.copies > 1 for depth in staged)

    @cached_property
    def shared_tile(self) -> tuple[int, ...]:
        """All of each short axis whose rows read the same terms, as the few rows of a thin matrix product do."""
        tile = [1] * len(self.outer)
        terms = [x.offset for x in major(loads_of(self._trace)) if not x.offset.vars.isdisjoint(self._trace.outer)]
        for n, axis in enumerate(self.outer if self.only_reduces and self.count > _FEW_ROWS else ()):
            fits = math.prod(tile) * axis.size <= min(_SHORT_AXIS, self.copies)
            if fits and any(axis.step not in offset.vars for offset in terms):
                tile[n] = axis.size
        return tuple(tile)

    @cached_property
    def registers_per_element(self) -> int:
        """For one element of each large array that is read."""
        loads = loads_of(self._trace)
        large = set(major(loads))
        sizes = {access.instr: x.itemsize for access, x in zip(self._trace.accesses, loads, strict=True) if x in large}
        return max(1, sum(ceil_div(itemsize, 4) for itemsize in sizes.values()))

    @property
    def is_costly(self) -> bool:
        """Whether its reductions take longer than memory takes to deliver an element."""
        return code_size(self._trace, SHORT_TERMS) - code_size(self._trace, 0) > _CHEAP_CODE

    @property
    def has_one_length(self) -> bool:
        """Whether all passes share out the row alike, so that a thread needs just the elements that it had before."""
        return len({self.length, *(loop.trips for loop in self.loops)} - {1}) == 1

    def runs_across(self, axis: LoopAxis) -> bool:
        """Whether more reads have unit stride from one result to the next than from one term to the next."""
        balance = 0
        for offset, _, size in loads_of(self._trace):
            if inner := offset.vars & self._trace.outer.keys():
                across = offset.stride(axis.step) in (1, -1)
                balance += size * (across or -any(offset.stride(var) in (1, -1) for var in inner))
        return balance >= 0

    def vector_across(self, axis: LoopAxis) -> int:
        """The widest chunk of adjacent rows."""
        return math.gcd(axis.size, vector_size(self.streams, axis.variables, lambda _: axis.step))

    def vector_along(self) -> int:
        """The widest chunk of a row's terms and elements."""
        along = [var for var, trips in self._trace.trips.items() if trips > SHORT_TERMS]
        along += [var for axis in self._inner for var in axis.variables]

        def step(offset: Index) -> Var | None:
            return min((x for x in along if x in offset.vars), key=lambda x: abs(offset.stride(x) or 0), default=None)

        return math.gcd(self.terms, vector_size(self.streams, along, step))
