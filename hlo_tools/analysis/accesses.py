"""What a piece of a fusion reads and computes, found by following index maps from its results to its parameters."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hlo_tools.analysis.affine import Index, Point, Var, flattened, inner_point, vars_of
from hlo_tools.analysis.index_maps import REDUCTIONS, Read, dims_of, operand_reads, reduction_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.op import Trait

Node = tuple[Instruction, Point]
_GUARDED = (ops.Pad, ops.Concatenate, ops.DynamicUpdateSlice)
_DIVISIONS = (ops.Divide, ops.Remainder, ops.Sqrt, ops.Rsqrt)


class Access(NamedTuple):
    """An element of an array in memory, or of one that the kernel has already computed."""

    instr: Instruction
    point: Point
    offset: Index


def element_cost(instr: Instruction) -> float:
    """About how many simple operations one element takes, or one term of a reduction."""
    op = instr.op
    if isinstance(op, REDUCTIONS):
        return sum(map(element_cost, op.callees[0])) if op.callees else 1
    if isinstance(op, _GUARDED):
        return 2
    if op.traits & Trait.MOVES_DATA or not op.traits & Trait.ELEMENTWISE:
        return 0
    type = instr.operands[-1].array.type
    cost = 1
    if isinstance(op, _DIVISIONS):
        cost = 6 if type.is_inexact and not isinstance(op, ops.Remainder) else 20
    elif op.traits & Trait.TRANSCENDENTAL:
        cost = 20
    return cost * 4 if type.is_complex else cost + 2 * (type.is_float and type.bits < 32)


def stage_rows(instr: Instruction, row_dims: int) -> None:
    """Ask that for each index into the first `row_dims` dimensions, the rest be computed once into scratch memory."""
    instr.backend_config = json.dumps({"row_dims": row_dims})


def staged_row_dims(instr: Instruction) -> int | None:
    return int(json.loads(instr.backend_config)["row_dims"]) if "row_dims" in instr.backend_config else None


def live_reads(instr: Instruction, point: Point, inner: Point = ()) -> list[Read]:
    """Without those whose guards never hold."""
    return [read for read in operand_reads(instr, point, inner) if all(guard.high >= 0 for guard in read.guards)]


class Trace:
    """Everything under `roots`, down to parameters and to the nodes for which `is_known` holds."""

    def __init__(self, roots: Iterable[Node], is_known: Callable[[Instruction, Point], bool]) -> None:
        self._is_known = is_known
        self._rows: dict[Node, Point] = {}
        self.accesses: list[Access] = []
        self.row_offsets: list[Index] = []  # at which staged rows are read
        self.positions: list[Index] = []  # indices that are used as numbers: guards and iotas
        self.concat_guards: list[Index] = []  # the guards of concatenates
        self.work: dict[frozenset[Var], float] = {}  # by the variables that it depends on
        self.outer: dict[Var, frozenset[Var]] = {}  # for the variable of an inner loop: what that loop depends on
        self.trips: dict[Var, int] = {}  # likewise: the terms of its reduction, or the elements of its row
        self.nodes = post_order(roots, self._expand)

    def loops(self) -> list[Node]:
        """Reductions and staged rows, each after those that it needs. A row's point has only its first indices."""
        found: dict[Node, None] = {}
        for instr, point in self.nodes:
            if (row_dims := staged_row_dims(instr)) is not None:
                if (instr, point[:row_dims]) in self._rows:
                    found[instr, point[:row_dims]] = None
            elif isinstance(instr.op, REDUCTIONS) and not self._is_known(instr, point):
                found[instr, point] = None
        return list(found)

    def _expand(self, node: Node) -> list[Node]:
        instr, point = node
        if isinstance(instr.op, ops.Parameter | ops.Constant) or self._is_known(instr, point):
            self.accesses.append(Access(instr, point, flattened(point, dims_of(instr))))
            return []
        if (row_dims := staged_row_dims(instr)) is not None:
            row = point[:row_dims]
            if (instr, row) not in self._rows:
                self._rows[instr, row] = row + self._loop(dims_of(instr)[row_dims:], row)
            if point != self._rows[instr, row]:
                self.row_offsets.append(flattened(point[row_dims:], dims_of(instr)[row_dims:]))
                return [(instr, self._rows[instr, row])]
        if isinstance(instr.op, ops.Iota):
            self.positions.append(point[instr.op.iota_dimension])
        inner = self._loop(reduction_sizes(instr), point) if isinstance(instr.op, REDUCTIONS) else ()
        if cost := element_cost(instr):
            variables = vars_of(point + inner)
            self.work[variables] = self.work.get(variables, 0) + cost
        reads = live_reads(instr, point, inner)
        for read in reads:
            (self.concat_guards if isinstance(instr.op, ops.Concatenate) else self.positions).extend(read.guards)
        return [(read.operand, read.point) for read in reads]

    def _loop(self, dims: tuple[int, ...], around: Point) -> Point:
        inner, variables = inner_point(dims, around)
        needed = vars_of(around)
        self.outer.update(dict.fromkeys(variables, needed.union(*(self.outer.get(var, ()) for var in needed))))
        self.trips.update(dict.fromkeys(variables, math.prod(dims)))
        return inner
