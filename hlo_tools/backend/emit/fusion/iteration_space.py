"""The loops over an iteration space: which dimensions to split or merge, and what it costs to vectorise each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hlo_tools.analysis.accesses import Node, Trace
from hlo_tools.analysis.affine import FloorDiv, Index, Point, Var, flattened, fresh_point, inner_point, reshaped
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.backend.emit.fusion.indexing import MAX_SHUFFLED_STRIDE, Array
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction

_GATHER_COST = 1.5  # for each element, in simple operations
_SCATTER_COST = 2.5
CHEAP_WORK = 12  # with at most this many operations for each term, the latency of the accumulator limits a loop
_HORIZONTAL_COST = 8  # of reducing the lanes of a vector to one


class LoopBody(NamedTuple):
    """What the loops do at one point: the values that they need, and the offsets that they write to."""

    roots: list[Node]
    stores: Sequence[Index] = ()


class LoopAxis(NamedTuple):
    """One loop. It covers adjacent dimensions that every access treats as one."""

    variables: tuple[Var, ...]

    @property
    def size(self) -> int:
        return math.prod(var.size for var in self.variables)

    @property
    def step(self) -> Var:
        """The innermost of its variables: the one that advances in every iteration."""
        return self.variables[-1]

    def sign_changes(self, guards: Sequence[Index]) -> set[int]:
        """The positions along it at which a guard that depends on nothing else changes its sign."""
        positions = set()
        for guard in guards:
            if len(self.variables) == len(guard.terms) == 1 and (factor := guard.terms.get(self.step)):
                positions.add(-(guard.constant // factor) if factor > 0 else guard.constant // -factor + 1)
        return {position for position in positions if 0 < position < self.size}


class IterationSpace:
    """The loops over some dimensions, the outermost first, which visit the points in row-major order."""

    def __init__(
        self,
        target: Target,
        dims: Sequence[int],
        body: Callable[[Point], LoopBody],
        is_known: Callable[[Instruction, Point], bool],
        *,
        is_reduction: bool = False,
    ) -> None:
        self.dims = dims
        sizes = [size for size in dims if size != 1]
        while True:
            point, variables = inner_point(sizes, ()) if is_reduction else fresh_point(sizes)
            roots, self.stores = body(reshaped(point, sizes, dims))
            self.trace = trace = Trace(roots, is_known)
            self.offsets = [access.offset for access in trace.accesses]
            if target.has_vectors:  # a GPU reads a staged row at any stride
                self.offsets += trace.row_offsets
            indices = [*self.offsets, *self.stores, *trace.positions, *trace.concat_guards]
            if (finer := _split(variables, indices)) == sizes:
                break
            sizes = finer
        if is_reduction:
            trace.work[frozenset(variables)] = trace.work.get(frozenset(variables), 0) + 1
        self.axes = _merged(variables, list(dict.fromkeys(indices)))
        self.lanes = target.lanes(_typical_itemsize(trace))
        guards = () if is_reduction else trace.concat_guards
        shares = {axis: self._share([0, *sorted(axis.sign_changes(guards)), axis.size]) for axis in self.axes}
        self._share_along = {var: share for axis, share in shares.items() for var in axis.variables}

    @property
    def is_cheap(self) -> bool:
        return sum(self.trace.work.values()) <= CHEAP_WORK

    def point(self, indices: Sequence[Index]) -> Point:
        return reshaped(tuple(indices), [axis.size for axis in self.axes], self.dims)

    def depth(self, variables: frozenset[Var]) -> int:
        """How many loops must be open for these to have values."""
        return max((n + 1 for n, axis in enumerate(self.axes) if variables & set(axis.variables)), default=0)

    def cost(self, vector: LoopAxis | None, *, interleaved: bool = False) -> float:
        """An estimate of the simple operations in all, with that axis along the lanes.

        `interleaved` says that the stores of a short inner axis are shuffled together.
        """
        total = sum(self._cost(variables, None, vector) * work for variables, work in self.trace.work.items())
        total += sum(self._cost(offset.vars, offset, vector) for offset in self.offsets)
        for offset in self.stores:
            if vector is None or interleaved or offset.stride(vector.step) == 1:
                total += self._cost(offset.vars, None, vector) * (1 + interleaved)
            else:
                total += most_runs(offset.vars) * _SCATTER_COST
        for var, outer in self.trace.outer.items():
            if vector is None or vector.step not in outer:
                total += _HORIZONTAL_COST * most_runs(outer) * (var.size > 1)
        return total

    def _cost(self, variables: frozenset[Var], offset: Index | None, vector: LoopAxis | None) -> float:
        """An inner loop that does not depend on the vectorised axis is itself vectorised."""
        inner = [var for var in variables if var in self.trace.outer]
        choices = inner
        if vector and (vector.step in variables or any(vector.step in self.trace.outer[var] for var in inner)):
            choices = [vector.step]
        return most_runs(variables) * min((self._element_cost(offset, var) for var in choices), default=1)

    def _share(self, bounds: Sequence[int]) -> float:
        """Vectors for each element, in a loop that is split at these bounds, as between a concatenate's operands."""
        return sum(math.ceil((stop - start) / self.lanes) for start, stop in itertools.pairwise(bounds)) / bounds[-1]

    def _element_cost(self, offset: Index | None, var: Var) -> float:
        share = self._share_along.get(var) or self._share([0, var.size])
        stride = offset.stride(var) if offset else 0
        if stride is None or abs(stride) > MAX_SHUFFLED_STRIDE:
            return _GATHER_COST
        return share if stride in (0, 1) else share * (1 + abs(stride))


def most_runs(variables: Iterable[Var]) -> int:
    """How often a value that depends on these variables is computed."""
    return max((var.runs for var in variables), default=1)


def _split(variables: Sequence[Var], indices: Iterable[Index]) -> list[int]:
    """The sizes, with each dimension that a reshape has merged split in two, if that removes a division."""
    periods: dict[Var, int] = {}
    for index in indices:
        for atom in index.terms:
            if isinstance(atom, FloorDiv):
                for var, coefficient in atom.dividend.terms.items():
                    if isinstance(var, Var) and atom.divisor % coefficient == 0:
                        period = atom.divisor // abs(coefficient)
                        if 1 < period < var.size and var.size % period == 0:
                            periods[var] = period
    return [
        n for var in variables for n in ((var.size // periods[var], periods[var]) if var in periods else (var.size,))
    ]


def _merged(variables: Sequence[Var], indices: Sequence[Index]) -> list[LoopAxis]:
    axes: list[LoopAxis] = []
    for var in variables:
        if axes and all(_continues(index, axes[-1].step, var) for index in indices):
            axes[-1] = LoopAxis((*axes[-1].variables, var))
        else:
            axes.append(LoopAxis((var,)))
    return axes


def _continues(index: Index, outer: Var, inner: Var) -> bool:
    """Whether the index is affine in the one counter that would replace these two loops."""
    stride = index.stride(inner)
    return stride is not None and index.stride(outer) == stride * inner.size


def _typical_itemsize(trace: Trace) -> int:
    """The element size that sets the vector width: the smallest of at least 4 bytes, or else the largest.

    Scalars do not count, and narrow floats count as f32, in which they are computed.
    """
    types = {leaf.type.real for instr, point in trace.nodes if point for leaf in instr.shape.arrays()}
    sizes = {max(type.itemsize, 4 * type.is_float) for type in types}
    return min((size for size in sizes if size >= 4), default=max(sizes, default=4))


class ElementStore(NamedTuple):
    """`to[at] = instr[point]`"""

    instr: Instruction
    point: Point
    to: Array
    at: Point


def body_of(stores: Sequence[ElementStore]) -> LoopBody:
    return LoopBody([store[:2] for store in stores], [flattened(store.at, store.to.dims) for store in stores])


def output_stores(body: Computation, results: list[Array], point: Point, dims: tuple[int, ...]) -> list[ElementStore]:
    """The stores of all outputs, which have equally many elements, at a point of an array with these dimensions."""
    points = [reshaped(point, dims, result.dims) for result in results]
    return list(map(ElementStore, outputs_of(body), points, results, points))
