"""Type legalisation: f16 and bf16 become the 16-bit integers that hold their bits.

It runs just before a function is rendered or exported, so kernels and schedules still see the float types. Many
processors cannot hold a 16-bit float in a register, and LLVM would then move one through f32, which is slow and can
change a NaN. Afterwards the only 16-bit floats are those that an instruction for them takes or gives.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from hlo_tools.backend.loop_ir.nodes import (
    I16,
    I64,
    Assign,
    Binary,
    Block,
    ControlFlow,
    Convert,
    Function,
    Insert,
    Statement,
    Type,
    Value,
    walk,
)


def legalized(function: Function) -> Function:
    """A new function, unless this one has no 16-bit floats."""
    if not _has_16_bit_floats(function):
        return function
    legal = _Legalized(function.target.is_gpu)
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


class _Legalized(dict[object, Any]):
    """The legal counterpart of each field of a statement, made on first use. As a dict, it costs no call after that."""

    def __init__(self, is_gpu: bool) -> None:
        self._is_gpu = is_gpu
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
        word = result.type.as_integer
        low, high = self._temporary(word, result), self._temporary(word, result)
        return [
            Assign(low, Convert("zext", x)),
            Assign(high, Binary("shl", low, Value(word, result.block, -1, 16))),
            Assign(self[result], Convert("bitcast", high)),
        ]
