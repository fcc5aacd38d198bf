"""Guessing which item of one fold is which of another, from the order in which each walks through what it reads.

Only guesses are made here. The solver checks each of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from hlo_tools.analysis.affine import ZERO, FloorDiv, Index, Point, Var, flattened, fresh_point
from hlo_tools.analysis.index_maps import Read
from hlo_tools.debug.proof.elements import Elements
from hlo_tools.debug.proof.values import Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import post_order

_MAX_TRACED = 300


class Axis(NamedTuple):
    dimension: int
    size: int
    is_reversed: bool = False


Order = tuple[Axis, ...]  # the outermost first, without dimensions of size 1


def row_major(sizes: Sequence[int]) -> Order:
    return tuple(Axis(d, size) for d, size in enumerate(sizes) if size != 1)


def placed(order: Order, rank: int, digits: Point) -> Point:
    """The point that has these indices along the axes, and 0 elsewhere."""
    indices = {
        axis.dimension: axis.size - 1 - digit if axis.is_reversed else digit
        for axis, digit in zip(order, digits, strict=True)
    }
    return tuple(indices.get(d, ZERO) for d in range(rank))


class Walk(NamedTuple):
    moving: Order  # as memory is ordered in the oldest value that each axis moves through
    idle: Order  # along which all items seem to be equal


def walk_of(elements: Elements, sizes: Sequence[int], reads_at: Callable[[Point], list[Read]]) -> Walk:
    inner, variables = fresh_point(sizes)
    offsets = _offsets(elements, reads_at(inner))
    ranked, idle = [], []
    for axis in row_major(sizes):
        var = variables[axis.dimension]
        steps = [(age, _probe(offset, var) - _probe(offset, None)) for age, offset in offsets if var in offset.vars]
        if steps:
            age, step = min(steps, key=lambda pair: (not pair[1], pair[0], -abs(pair[1])))
            ranked.append(((age, -abs(step)), axis._replace(is_reversed=step < 0)))
        else:
            idle.append(axis)
    return Walk(tuple(axis for _, axis in sorted(ranked)), tuple(idle))


def _offsets(elements: Elements, reads: list[Read]) -> list[tuple[float, Index]]:
    """Where the sources behind the reads are read, each with its age. Guards come last."""
    found: list[tuple[float, Index]] = []

    def behind(read: Read) -> list[Read]:
        value = cast(Value, read.operand)
        found.extend((float("inf"), guard) for guard in read.guards)
        if further := len(found) < _MAX_TRACED and elements.reads(value, read.point):
            found.append((float("inf"), ZERO))
            return further
        if isinstance(value.op, ops.Iota):
            found.append((float("inf"), read.point[value.op.iota_dimension]))
        else:
            found.append((value.serial, flattened(read.point, value.array.dims)))
        return []

    post_order(reads, behind)
    return found


def _probe(index: Index, stepped: Var | None) -> int:
    """The index where `stepped` is 1, and all else 0. Any looked-up start counts as the offset of where it is read."""
    total = index.constant
    for atom, coefficient in index.terms.items():
        if isinstance(atom, FloorDiv):
            total += coefficient * (_probe(atom.dividend, stepped) // atom.divisor)
        elif isinstance(atom, Var):
            total += coefficient * (atom is stepped)
        else:
            total += coefficient * _probe(flattened(atom.point, atom.instr.array.dims), stepped)
    return total
