"""Type legalisation: f16 and bf16 become the 16-bit integers that hold their bits.

It runs just before a function is rendered or exported, so kernels and schedules still see the float types. Many
processors cannot hold a 16-bit float in a register, and LLVM would then move one through f32, which is slow and can
change a NaN. Afterwards the only 16-bit floats are those that an instruction for them takes or gives.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from hlo_tools.backend.loop_ir.nodes import (
    BFLOAT,
    I16,
    I32,
    I64,
    PTR,
    Assign,
    Binary,
    Block,
    ControlFlow,
    Convert,
    Expression,
    Function,
    Insert,
    Load,
    Offset,
    Shuffle,
    Statement,
    Type,
    Value,
    walk,
)

_AFTER_ZEROS = tuple(n for lane in (0, 1, 2, 3, 12, 13, 14, 15) for n in (16, lane))  # none leaves its half


def legalized(function: Function) -> Function:
    """A new function, unless this one has no 16-bit floats."""
    if not _has_16_bit_floats(function):
        return function
    legal = _Legalized(function.target.is_gpu, _widened_loads(function))
    parameters, body = legal[function.parameters], legal[function.body]
    buffers = {legal[pointer]: legal[element] for pointer, element in function.buffers.items()}
    for number, value in enumerate(sorted(legal.defined, key=attrgetter("number"))):
        value.number = number
    return Function(parameters, body, function.target, buffers)


def _has_16_bit_floats(function: Function) -> bool:
    parts: list[object] = [*function.parameters, *function.body.yields]
    for statement in walk(function.body):
        if isinstance(statement, Assign):
            parts += (statement.result, *statement.op)
        else:
            parts += statement.results if isinstance(statement, ControlFlow) else statement
    types = {x.type if isinstance(x, Value) else x for x in set(parts) if isinstance(x, (Value, Type))}
    return any(type.is_16_bit_float for type in types)


def _widened_loads(function: Function) -> set[Value]:
    """On AVX2, the loads of bf16 that become whole registers of f32."""
    if not function.target.is_avx2:
        return set()
    assignments = [x for x in walk(function.body) if isinstance(x, Assign)]
    loaded = {x.result for x in assignments if isinstance(x.op, Load) and x.op.mask is None}
    widened = {x.op.x for x in assignments if isinstance(x.op, Convert) and x.op.name == "fpext"}
    return {x for x in loaded & widened if x.type.scalar == BFLOAT and x.lanes in (8, 16, 32, 64)}


class _Legalized(dict[object, Any]):
    """The legal counterpart of each field of a statement, made on first use. As a dict, it costs no call after that."""

    def __init__(self, is_gpu: bool, widened_loads: set[Value]) -> None:
        self._is_gpu, self._widened_loads = is_gpu, widened_loads
        self._wide: dict[Value, Value] = {}  # for each of those loads, the bits of its f32
        self.defined: list[Value] = []  # each has the number of the value that it was made for, until all are known

    def __missing__(self, old: object) -> object:
        if isinstance(old, int | float):  # not kept, since True, 1 and 1.0 are one key
            return old
        new = old
        if isinstance(old, Value):
            new = Value(self[old.type], old.block, old.number, old.constant)
            if old.constant is None:
                self.defined.append(new)
        elif isinstance(old, Type):
            new = old.as_integer if old.is_16_bit_float else old
        elif isinstance(old, tuple):
            new = tuple(self[x] for x in old)
        elif isinstance(old, Block):
            new = self._block(old)
        elif isinstance(old, (int, float)):  # as keys, 1 and True would stand for each other
            return old
        self[old] = new
        return new

    def _with_legal_fields(self, node: Any) -> Any:
        return node._make(map(self.__getitem__, node))

    def _temporary(self, type: Type, result: Value) -> Value:
        self.defined.append(Value(type, result.block, result.number))
        return self.defined[-1]

    def _block(self, block: Block) -> Block:
        statements: list[Statement] = []
        for old in block.statements:
            if not isinstance(old, Assign):
                statements.append(self._with_legal_fields(old))
            elif isinstance(old.op, Convert) and (old.op.x.type.is_16_bit_float or old.result.type.is_16_bit_float):
                statements += self._conversion(old.result, old.op)
            elif isinstance(old.op, Binary) and old.result.type.is_16_bit_float:
                statements += self._arithmetic(old.result, old.op)
            else:
                statements.append(Assign(self[old.result], self._with_legal_fields(old.op)))
                if isinstance(old.op, Load) and old.result in self._widened_loads:
                    statements += self._widening_load(old.result, old.op)
        return Block(block.builder, block.depth, block.branch_depth, statements, self[block.yields], is_open=False)

    def _arithmetic(self, result: Value, op: Binary) -> list[Statement]:
        x, y, z = (self._temporary(result.type, result) for _ in range(3))
        return [
            Assign(x, Convert("bitcast", self[op.x])),
            Assign(y, Convert("bitcast", self[op.y])),
            Assign(z, Binary(op.name, x, y)),
            Assign(self[result], Convert("bitcast", z)),
        ]

    def _conversion(self, result: Value, op: Convert) -> list[Statement]:
        x = self[op.x]
        if x.type == self[result.type]:  # a bitcast that now changes nothing
            self[result] = x
            return []
        if op.name == "bitcast":
            return [Assign(self[result], Convert("bitcast", x))]
        if op.name == "fptrunc":
            half = self._temporary(result.type, result)
            return [Assign(half, Convert("fptrunc", x)), Assign(self[result], Convert("bitcast", half))]
        if op.x.type.kind == "f":
            half = self._temporary(op.x.type, result)
            return [Assign(half, Convert("bitcast", x)), Assign(self[result], Convert("fpext", half))]
        # A bf16 is the high half of the f32 that has its value.
        if self._is_gpu and x.lanes == 1:  # pairing it with 0 is one instruction, whichever half of a register it is in
            pair, one = self._temporary(I16.vector(2), result), Value(I64, result.block, -1, 1)
            zeros = Value(pair.type, result.block, -1, 0)
            return [Assign(pair, Insert(zeros, x, one)), Assign(self[result], Convert("bitcast", pair))]
        if op.x in self._wide:
            return [Assign(self[result], Convert("bitcast", self._wide[op.x]))]
        word = result.type.as_integer
        low, high = self._temporary(word, result), self._temporary(word, result)
        return [
            Assign(low, Convert("zext", x)),
            Assign(high, Binary("shl", low, Value(word, result.block, -1, 16))),
            Assign(self[result], Convert("bitcast", high)),
        ]

    def _widening_load(self, result: Value, op: Load) -> list[Statement]:
        """A load can fill both halves of a register. One shuffle then does the work of extending and shifting.

        LLVM drops the plain load if nothing else reads it.
        """
        statements: list[Statement] = []

        def assign(type: Type, expression: Expression) -> Value:
            value = self._temporary(type, result)
            statements.append(Assign(value, expression))
            return value

        def words(first: int, lanes: int) -> Value:
            if lanes > 8:
                low, high = words(first, lanes // 2), words(first + lanes // 2, lanes // 2)
                return assign(I32.vector(lanes), Shuffle(low, high, tuple(range(lanes))))
            distance = Value(I64, result.block, -1, first)
            pointer = assign(PTR, Offset(pointer=self[op.pointer], distance=distance, element=I16))
            x = assign(I16.vector(8), op._replace(pointer=pointer, alignment=min(op.alignment or 2, 16)))
            twice = assign(I16.vector(16), Shuffle(x, x, (*range(8), *range(8))))
            pairs = assign(twice.type, Shuffle(twice, Value(twice.type, result.block, -1, 0), _AFTER_ZEROS))
            return assign(I32.vector(8), Convert("bitcast", pairs))

        self._wide[result] = words(0, result.lanes)
        return statements
