"""The load-store vectoriser: adjacent scalar accesses become one access of up to 16 bytes.

A GPU computes on scalars, and faults on a vector access that is not aligned to its size. So kernels only unroll over
adjacent elements, and this pass merges what it can prove. It writes each address as a sum of values times constants,
plus a constant. Accesses that differ only in that constant are neighbours, and the factors give their alignment.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hlo_tools.backend.gpu.transforms.effects import is_arithmetic
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import (
    I8,
    I64,
    PTR,
    Assign,
    Block,
    ControlFlow,
    Expression,
    Statement,
    Type,
    Value,
    blocks_of,
)

VECTOR_BYTES = 16  # the widest access. Every buffer, and shared memory, starts at a multiple of it.
_MOST_TERMS = 16  # a longer sum is data rather than an address, and following it would take quadratic time


class _Sum(NamedTuple):
    """`constant` plus each value times its factor."""

    terms: Mapping[Value, int]
    constant: int = 0

    def plus(self, other: _Sum, factor: int = 1) -> _Sum:
        terms = dict(self.terms)
        for value, own in other.terms.items():
            terms[value] = terms.get(value, 0) + own * factor
        return _Sum({value: n for value, n in terms.items() if n}, self.constant + other.constant * factor)


class _Access(NamedTuple):
    position: int  # among the statements of its block
    pointer: Value
    value: Value  # that it loads or stores
    byte: int  # the constant of its address


class _Family(NamedTuple):
    """What the accesses that may be merged have in common."""

    is_store: bool
    type: Type
    terms: frozenset[tuple[Value, int]]


def vectorize_accesses(b: LoopBuilder) -> None:
    """Each parameter of the function must be the address of a buffer."""
    _Vectorizer(b).block(b.current_block)


class _Vectorizer:
    def __init__(self, b: LoopBuilder) -> None:
        self._b, self._aligned = b, set(b.parameters)
        self._sums: dict[Value, _Sum] = {}

    def block(self, block: Block) -> None:
        replaced: dict[int, list[Statement]] = {}
        for family, accesses in self._families(block):
            merge = self._merged_stores if family.is_store else self._merged_loads
            for run in _aligned_runs(accesses, family.type.bits // 8, self._alignment(family)):
                replaced |= merge(run)
        if replaced:
            block.statements[:] = [new for n, old in enumerate(block.statements) for new in replaced.get(n, [old])]

    # Addresses

    def _sum(self, x: Value) -> _Sum:
        return _Sum({}, x.constant) if isinstance(x.constant, int) else self._sums.get(x) or _Sum({x: 1})

    def _define(self, result: Value, op: Expression) -> None:
        match op:
            case nodes.Offset(pointer, distance, element):
                total = self._sum(pointer).plus(self._sum(distance), element.bits // 8)
            case nodes.Binary("add" | "sub" as name, x, y):
                total = self._sum(x).plus(self._sum(y), 1 if name == "add" else -1)
            case nodes.Binary("mul", x, Value(constant=int(n))) | nodes.Binary("mul", Value(constant=int(n)), x):
                total = _Sum({}).plus(self._sum(x), n)
            case _:
                if isinstance(op, nodes.SharedMemory):
                    self._aligned.add(result)
                return
        if len(total.terms) <= _MOST_TERMS:
            self._sums[result] = total

    def _alignment(self, family: _Family) -> int:
        """Of the addresses without their constants."""
        return math.gcd(VECTOR_BYTES, *(factor for value, factor in family.terms if value not in self._aligned))

    # Finding neighbours

    def _families(self, block: Block) -> Iterator[tuple[_Family, list[_Access]]]:
        """Loads may pass other loads. A store passes only those of its own family, whose addresses are known."""
        pending: dict[_Family, list[_Access]] = {}
        for position, statement in enumerate(block.statements):
            if isinstance(statement, ControlFlow):
                for inner in blocks_of(statement):
                    self.block(inner)
            elif isinstance(statement, Assign) and statement.result.type in (I64, PTR):
                self._define(*statement)
            if is_arithmetic(statement):
                continue
            family, access = self._scalar_access(position, statement) or (None, None)
            if pending and family not in pending and (not family or family.is_store or next(iter(pending)).is_store):
                yield from pending.items()
                pending = {}
            if family and access:
                pending.setdefault(family, []).append(access)
        yield from pending.items()

    def _scalar_access(self, position: int, statement: Statement) -> tuple[_Family, _Access] | None:
        match statement:
            case Assign(value, nodes.Load(pointer)) | nodes.Store(pointer, value):
                if value.lanes == 1 and value.type != PTR:
                    terms, byte = self._sum(pointer)
                    family = _Family(isinstance(statement, nodes.Store), value.type, frozenset(terms.items()))
                    return family, _Access(position, pointer, value, byte)
        return None

    # Merging

    def _assign(self, statements: list[Statement], op: Expression, type: Type) -> Value:
        result = self._b.new_value(type)
        statements.append(Assign(result, op))
        return result

    def _merged_loads(self, run: list[_Access]) -> dict[int, list[Statement]]:
        """The vector is loaded where the first of its lanes was, and the other addresses may not yet be defined."""
        first, type = min(run), run[0].value.type.vector(len(run))
        pointer, load = first.pointer, list[Statement]()
        if first is not run[0]:
            pointer = self._assign(load, nodes.Offset(pointer, self._b.index(run[0].byte - first.byte), I8), PTR)
        vector = self._assign(load, nodes.Load(pointer, alignment=type.bits // 8 * type.lanes), type)
        return {
            x.position: [*(load if x is first else []), Assign(x.value, nodes.Extract(vector, self._b.index(lane)))]
            for lane, x in enumerate(run)
        }

    def _merged_stores(self, run: list[_Access]) -> dict[int, list[Statement]]:
        """The vector is stored where the last of its lanes was."""
        type, store = run[0].value.type.vector(len(run)), list[Statement]()
        vector = self._assign(store, nodes.Splat(run[0].value), type)
        for lane, x in enumerate(run[1:], 1):
            vector = self._assign(store, nodes.Insert(vector, x.value, self._b.index(lane)), type)
        store.append(nodes.Store(run[0].pointer, vector, alignment=type.bits // 8 * type.lanes))
        return {x.position: [] for x in run} | {max(run).position: store}


def _aligned_runs(accesses: list[_Access], itemsize: int, alignment: int) -> Iterator[list[_Access]]:
    """The longest runs of neighbours that start at a multiple of their size."""
    at = {x.byte: x for x in accesses}
    if len(at) < len(accesses):  # two stores to one address must keep their order
        return
    end = -math.inf
    for start in sorted(at):
        nbytes = math.gcd(alignment, start)
        while nbytes > itemsize and not all(byte in at for byte in range(start, start + nbytes, itemsize)):
            nbytes //= 2
        if start >= end and nbytes > itemsize:
            end = start + nbytes
            yield [at[byte] for byte in range(start, start + nbytes, itemsize)]
