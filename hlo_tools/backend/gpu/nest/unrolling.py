"""How far a nest can be unrolled: the widest chunks whose accesses become vectors, and the size of the code."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from hlo_tools.analysis.accesses import Trace, element_cost
from hlo_tools.analysis.affine import Index, Var, vars_of
from hlo_tools.analysis.index_maps import REDUCTIONS, reduction_sizes
from hlo_tools.backend.emit.fusion.iteration_space import most_runs
from hlo_tools.backend.gpu.transforms.vectorize import VECTOR_BYTES
from hlo_tools.backend.schedules import require, require_power_of_two, require_range
from hlo_tools.ir.sizes import power_below

SHORT_TERMS = 15  # a thread finishes so short a reduction sooner than a group could combine its results
_MOST_UNROLLED_TERMS = 64
_MOST_UNROLL = 32
_MOST_CODE = 2**15  # of an unrolled body in a schedule that is handed in, in the unit of `code_size`
_MINOR_SHARE = 8  # a stream that is this many times smaller than the largest is served by the caches


class Stream(NamedTuple):
    """The loads or the stores of one array at one offset."""

    offset: Index
    itemsize: int
    size: int  # of the array

    @property
    def nbytes(self) -> int:
        return min(self.size, most_runs(self.offset.vars)) * self.itemsize


def loads_of(trace: Trace) -> list[Stream]:
    leaves = ((offset, instr.shape.arrays()[0]) for instr, _, offset in trace.accesses)
    return [Stream(offset, leaf.type.itemsize, leaf.size) for offset, leaf in leaves]


def major(streams: Sequence[Stream]) -> list[Stream]:
    """Those that decide how long the kernel takes."""
    largest = max((x.nbytes for x in streams), default=0)
    return [x for x in streams if x.nbytes * _MINOR_SHARE > largest]


def vector_size(streams: Iterable[Stream], along: Collection[Var], step: Callable[[Index], Var | None]) -> int:
    """The most iterations for which each stream moves at most one aligned vector.

    A wider chunk would spread a warp's accesses over more sectors. The loops `along` are walked in row-major order, and
    `step` gives the innermost of them for an offset.
    """
    moving = [(x, var) for x in streams if (var := step(x.offset)) and var in x.offset.vars]
    return min((_vector_size(x, along, var) for x, var in moving), default=1)


def _vector_size(stream: Stream, along: Collection[Var], step: Var) -> int:
    if not (stride := stream.offset.stride(step)):
        return 1
    terms, run = {atom: n for atom, n in stream.offset.terms.items() if atom is not step}, step.size
    while outer := next((var for var in along if terms.get(var) == stride * run), None):
        run *= outer.size
        del terms[outer]
    widest = VECTOR_BYTES // stream.itemsize
    # The taps of a sliding window need no alignment: neighbours in a chunk share them.
    taps = [x for x, n in terms.items() if isinstance(x, Var) and x.runs > step.runs and abs(n) <= abs(stride)]
    start = 0 if taps else stream.offset.constant + (stride < 0)
    alignment = math.gcd(widest, start, *(n for atom, n in terms.items() if atom not in taps))
    is_whole = not terms and run == math.prod(var.size for var in along)  # so only the last chunk can be partial
    return math.gcd(alignment, power_below(widest // abs(stride)), 0 if is_whole else run)


def code_size(trace: Trace, unroll_terms: int) -> float:
    """About how many operations are emitted for each point, if reductions of so many terms are unrolled."""
    total = 1.0
    for instr, point in trace.nodes:
        if not vars_of(point):  # all points share it
            continue
        copies = math.prod(x.size for x in vars_of(point) if trace.trips.get(x, math.inf) <= unroll_terms)
        terms = math.prod(reduction_sizes(instr)) if isinstance(instr.op, REDUCTIONS) else 1
        total += copies * (1 + element_cost(instr) * (terms if terms <= unroll_terms else 1))
    return total


def check_unrolling(trace: Trace, vector_size: int, unroll: int, unroll_terms: int, rows: int = 1) -> None:
    require_power_of_two("vector_size", vector_size, VECTOR_BYTES)
    require_range("unroll", unroll, 1, _MOST_UNROLL)
    require_range("unroll_terms", unroll_terms, 0, _MOST_UNROLLED_TERMS)
    if (copies := vector_size * unroll * rows) > 1 or unroll_terms:
        require(copies * code_size(trace, unroll_terms) <= _MOST_CODE, "it unrolls to too much code")
