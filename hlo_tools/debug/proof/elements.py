"""One element of a value as a term, found by following index maps, so that its size does not grow with the arrays'.

Indices are mathematical integers, which cannot wrap. A value outside the region, or one that is not modelled, is an
unknown function of the index. So is a reduction, which `fold_lemmas` then relates to its terms.
A point may be out of range where a guard discards what is read there; its element then means nothing.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import reduce
from typing import cast

import numpy as np
import z3

from hlo_tools.analysis.affine import Atom, FloorDiv, Index, Point, Var, fixed, flattened, fresh_point
from hlo_tools.analysis.index_maps import Read, operand_reads
from hlo_tools.debug.proof import scalars, tables
from hlo_tools.debug.proof.operations import apply, encodes
from hlo_tools.debug.proof.scalars import Scalar, Term
from hlo_tools.debug.proof.value_graph import ValueGraph
from hlo_tools.debug.proof.values import Function, Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import post_order
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import S64, Array, ElementType

Element = tuple[Value, Point]

_MAX_ELEMENTS = 4000  # a chain of stencils reads exponentially many
_MAX_INDEX_LENGTH = 200
_MAX_TABULATED = 64  # elements of a constant expression on floats that are listed rather than computed


class Elements:
    def __init__(self, graph: ValueGraph, region: Container[Value]) -> None:
        self.graph, self.region = graph, region
        self.facts: list[Term] = []
        self.unknowns: dict[Element, Scalar] = {}  # those that are not spelled out
        self._scalars: dict[Element, Scalar] = {}
        self._atoms: dict[Atom, Term] = {}

    def any_point(self, dims: Sequence[int]) -> Point:
        """A new point in range, which the solver chooses."""
        assert 0 not in dims, "the facts would contradict each other"
        return fresh_point(dims)[0]

    def at(self, value: Value, point: Point) -> Scalar:
        if (value, point) not in self._scalars:
            plans: dict[Element, list[Read] | None] = {}

            def needed(element: Element) -> list[Element]:
                reads = plans[element] = self.reads(*element) if len(plans) < budget else None
                wanted = (_element(read) for read in reversed(reads or ()))  # indices before what they look up
                return [x for x in wanted if x not in self._scalars]

            budget = _MAX_ELEMENTS - len(self._scalars)
            for element in post_order([(value, point)], needed):
                self.graph.limit.check()
                if element not in self._scalars:
                    self._scalars[element] = self._computed(*element, plans[element])
        return self._scalars[value, point]

    def read(self, read: Read) -> Scalar:
        return self.at(*_element(read))

    def reads(self, value: Value, point: Point) -> list[Read] | None:
        """What an element is made from, or None if it is unknown."""
        op = value.op
        if value not in self.region or value.detail is not None or not value.array.size:
            return None
        if any(index.length > _MAX_INDEX_LENGTH for index in point):
            return None
        if isinstance(op, ops.Iota) or self._table(value) is not None:
            return []
        if isinstance(op, ops.BitcastConvert):
            return _pieces(value, point)
        if isinstance(op, ops.Gather) and not value.operands[0].array.size:
            return []
        is_known = (
            op.to_apply.is_scalar if isinstance(value.op, ops.Map) else op.traits & Trait.MOVES_DATA or encodes(op)
        )
        return operand_reads(value, point) if is_known else None

    def index(self, index: Index) -> Term:
        terms = [self._atom(atom) if n == 1 else self._atom(atom) * n for atom, n in index.terms.items()]
        return z3.Sum([*terms, z3.IntVal(index.constant)]) if index.constant or len(terms) != 1 else terms[0]

    def holds(self, guards: Iterable[Index]) -> Term:
        return z3.And([self.index(guard) >= 0 for guard in guards])

    def in_range(self, point: Point, dims: Sequence[int]) -> Term:
        strays = [(index, size) for index, size in zip(point, dims, strict=True) if not index.within(size)]
        return self.holds(guard for index, size in strays for guard in (index, size - 1 - index))

    def guarded(self, read: Read, otherwise: Scalar) -> Scalar:
        if not read.operand.array.size:
            return otherwise
        return scalars.choose(self.holds(read.guards), self.read(read), otherwise) if read.guards else self.read(read)

    def unknown(self, value: Value, point: Point) -> Scalar:
        if (value, point) not in self.unknowns:
            indices = [self.index(index) for index, size in zip(point, value.array.dims, strict=True) if size != 1]
            self.unknowns[value, point] = scalars.unknown(f"v{value.serial}", value.array.type, *indices)
        return self.unknowns[value, point]

    def _atom(self, atom: Atom) -> Term:
        if atom not in self._atoms:
            if isinstance(atom, Var):
                term = z3.Int(f"i{len(self._atoms)}")
                self.facts += [term >= 0, term < atom.size]
            elif isinstance(atom, FloorDiv):
                term = self.index(atom.dividend) / atom.divisor
            else:
                start = scalars.to_index(self.at(cast(Value, atom.instr), atom.point))
                term = z3.If(start < atom.low, atom.low, z3.If(start > atom.high, atom.high, start))
            self._atoms[atom] = term
        return self._atoms[atom]

    def _table(self, value: Value) -> Array | None:
        if not value.is_constant:
            return None
        is_computed = isinstance(value.op, ops.Iota) or value.op.traits & Trait.MOVES_DATA
        if value.op.traits & Trait.ELEMENTWISE and not is_computed:
            is_computed = value.array.size > _MAX_TABULATED or not value.operands[-1].array.type.is_inexact
        return None if is_computed else cast(Array | None, self.graph.constants.of(value))

    def _computed(self, value: Value, point: Point, reads: list[Read] | None) -> Scalar:
        op, type = value.op, value.array.type
        if reads is None:
            return self.unknown(value, point)
        if (table := self._table(value)) is not None:
            return self._looked_up(value, point, table.reshape(-1))
        match op:
            case ops.Iota(d):
                counter = scalars.from_index(type if type.is_integer else S64, self.index(point[d]))
                return converted(counter, type)
            case ops.Gather() if not reads:
                return zero(type)
            case ops.Pad():
                return self.guarded(reads[0], self.read(reads[1]))
            case ops.DynamicUpdateSlice():
                return self.guarded(reads[1], self.read(reads[0]))
            case ops.Concatenate():
                return reduce(lambda rest, read: self.guarded(read, rest), reads[-2::-1], self.read(reads[-1]))
            case ops.BitcastConvert() if value.array.rank != value.operands[0].array.rank:
                return self._recut(value, point, list(map(self.read, reads)))
            case ops.Map():
                return call(value.functions[0], list(map(self.read, reads)))[0]
        return self.read(reads[0]) if op.traits & Trait.MOVES_DATA else apply(op, type, list(map(self.read, reads)))

    def _looked_up(self, value: Value, point: Point, flat: Array) -> Scalar:
        offset = flattened(point, value.array.dims)
        if not offset.terms:
            return scalars.constant(value.array.type, flat[offset.constant % len(flat), ...])
        if (found := tables.looked_up(flat, self.index(offset))) is None:
            found = self.unknown(value, point)
            self.facts += tables.facts_of(flat, found)
        return found

    def _recut(self, value: Value, point: Point, operands: list[Scalar]) -> Scalar:
        """A bitcast-convert between widths. The first piece is the low bits."""
        type = value.array.type
        if value.array.rank < value.operands[0].array.rank:
            return scalars.from_bits(type, z3.Concat([scalars.bits(x) for x in reversed(operands)]))
        whole, place = scalars.bits(operands[0]), self.index(point[-1])
        pieces = [z3.Extract(low + type.bits - 1, low, whole) for low in range(0, whole.size(), type.bits)]
        chosen = reduce(lambda rest, n: z3.If(place == n, pieces[n], rest), range(1, len(pieces)), pieces[0])
        return scalars.from_bits(type, chosen)


def _element(read: Read) -> Element:
    return cast(Value, read.operand), read.point


def _pieces(value: Value, point: Point) -> list[Read]:
    (x,) = value.operands
    if x.array.rank > value.array.rank:
        return [Read(x, (*point, fixed(n))) for n in range(x.array.dims[-1])]
    return [Read(x, point[: x.array.rank])]


def converted(x: Scalar, type: ElementType) -> Scalar:
    return x if x.type is type else apply(ops.Convert(), type, [x])


def zero(type: ElementType) -> Scalar:
    """No bit set. That is the least positive number in a float that has no 0, as in the interpreter's padding."""
    return scalars.constant(type, np.zeros((), type.dtype))


def call(function: Function, arguments: Sequence[Scalar]) -> list[Scalar]:
    """The results of a function that `is_scalar`."""
    known = dict(zip(function.parameters, arguments, strict=True))
    for x in function.values:
        if isinstance(x.op, ops.Constant):
            known[x] = scalars.constant(x.array.type, x.op.literal.array())
        elif x not in known:
            known[x] = apply(x.op, x.array.type, [known[operand] for operand in x.operands])
    return [known[x] for x in function.results]
