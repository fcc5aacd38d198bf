"""An instruction in einsum-like form: which dimensions of its operands and results are split together.

A dot of [i,k] and [k,j] has the factors i, j and k, of which k is reduced. A reshape of [8,4] to [2,16] has three
factors, [ij,k] to [i,jk]. Sharding propagation and the partitioner both read this; `factor_rules` holds the table.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from typing import NamedTuple

from hlo_tools.analysis.leaves import leaves_of
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape, Shape


class Role(enum.Enum):
    """What it takes to divide the work along a factor."""

    PARALLEL = "each device computes its part of the result from its parts of the operands"
    REDUCED = "each device computes a partial result, and those are combined"
    SHIFTED = "elements cross between shards, or depend on their position"
    INDEXED = "positions are known only at run time, so each device handles those that it holds"
    WHOLE = "the computation needs all of it"


class Factor(NamedTuple):
    size: int  # the dimensions of a SHIFTED or WHOLE factor may differ in size; this is that of the first
    role: Role


Dimensions = tuple[tuple[int, ...], ...]  # for each dimension of an array, the numbers of its factors, major first


class Factors(NamedTuple):
    """`operands` has an entry for each operand and `results` for each leaf. It is empty for all but arrays.

    A dimension with no factor cannot be split while the instruction runs.
    """

    factors: tuple[Factor, ...]
    operands: tuple[Dimensions, ...]
    results: tuple[Dimensions, ...]

    def kept_whole(self, numbers: Collection[int]) -> Factors:
        """With these factors made WHOLE."""
        changed = (x._replace(role=Role.WHOLE) if f in numbers else x for f, x in enumerate(self.factors))
        return self._replace(factors=tuple(changed))


Axis = tuple[int, int]  # the number of an array, and one of its dimensions


class Sketch:
    """Collects an instruction's factors. Arrays are numbered from 0: the operands, and then the result's leaves."""

    def __init__(self, instr: Instruction) -> None:
        shapes = [x.shape for x in instr.operands] + leaves_of(instr.shape)
        self.sizes = [_sizes(shape) for shape in shapes]
        self.result = len(instr.operands)
        self.operands = range(self.result)
        self.results = range(self.result, len(shapes))
        self.all = range(len(shapes))
        self._shapes = shapes
        self._factors: list[Factor] = []
        self._dimensions: list[list[tuple[int, ...]]] = [[() for _ in sizes] for sizes in self.sizes]

    def rank(self, array: int) -> int:
        return len(self.sizes[array])

    def share(self, role: Role, *axes: Axis, size: int | None = None) -> None:
        """A new factor, as the most minor so far of each of these dimensions."""
        if any(self._is_dynamic(*axis) for axis in axes):
            role = Role.WHOLE
        for array, d in axes:
            self._dimensions[array][d] += (len(self._factors),)
        self._factors.append(Factor(self.sizes[axes[0][0]][axes[0][1]] if size is None else size, role))

    def align(self, role: Role, arrays: Iterable[int], *dimensions: int) -> None:
        """A new factor for each of the dimensions, in all of these arrays that have it."""
        chosen = list(arrays)
        for d in dimensions:
            self.share(role, *((array, d) for array in chosen if d < self.rank(array)))

    def finish(self) -> Factors:
        arrays = [tuple(dimensions) for dimensions in self._dimensions]
        return Factors(tuple(self._factors), tuple(arrays[: self.result]), tuple(arrays[self.result :]))

    def _is_dynamic(self, array: int, dimension: int) -> bool:
        shape = self._shapes[array]
        return isinstance(shape, ArrayShape) and shape.is_dynamic(dimension)


def _sizes(shape: Shape) -> tuple[int, ...]:
    return shape.dims if isinstance(shape, ArrayShape) else ()
