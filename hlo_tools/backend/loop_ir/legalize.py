"""Type legalisation: f16 and bf16 become the 16-bit integers that hold their bits.

It runs just before a function is rendered or exported, so kernels and schedules still see the float types. Many
processors cannot hold a 16-bit float in a register, and LLVM would then move one through f32, which is slow and can
change a NaN. Afterwards the only f16 values are those that a conversion instruction takes or gives.
"""

from __future__ import annotations

from typing import Any, TypeVar, cast

from hlo_tools.backend.loop_ir.nodes import (
    Assign,
    Binary,
    Block,
    ControlFlow,
    Convert,
    Function,
    Statement,
    Type,
    Value,
    walk,
)

_Node = TypeVar("_Node")


def legalized(function: Function) -> Function:
    """A new function, unless this one has no 16-bit floats."""
    if not _has_16_bit_floats(function):
        return function
    legalizer = _Legalizer()
    parameters, body = legalizer.copy((function.parameters, function.body))
    buffers = {legalizer.copy(pointer): _legal(element) for pointer, element in function.buffers.items()}
    for number, value in enumerate(sorted(legalizer.defined, key=lambda x: x.number)):
        value.number = number
    return Function(parameters, body, function.target, buffers)


def _legal(type: Type) -> Type:
    return type.as_integer if type.is_16_bit_float else type


def _has_16_bit_floats(function: Function) -> bool:
    parts: list[object] = [*function.parameters, *function.body.yields]
    for statement in walk(function.body):
        if isinstance(statement, Assign):
            parts += (statement.result, *statement.op)
        else:
            parts += statement.results if isinstance(statement, ControlFlow) else statement
    types = {x.type if isinstance(x, Value) else x for x in parts if isinstance(x, (Value, Type))}
    return any(type.is_16_bit_float for type in types)


class _Legalizer:
    def __init__(self) -> None:
        self.defined: list[Value] = []  # each has the number of the value that it was made for, until all are known
        self._copies: dict[Value | Block, Any] = {}

    def copy(self, node: _Node) -> _Node:
        """A value, a type, a block, or a tuple of these such as a statement, with legal types throughout."""
        if isinstance(node, Value):
            return cast(_Node, self._copies.get(node) or self._value(node))
        if isinstance(node, Type):
            return cast(_Node, _legal(node))
        if isinstance(node, tuple):
            return tuple.__new__(node.__class__, map(self.copy, node))
        return cast(_Node, self._block(node)) if isinstance(node, Block) else node

    def _value(self, x: Value) -> Value:
        new = self._copies[x] = Value(_legal(x.type), x.block, x.number, x.constant)
        if x.constant is None:
            self.defined.append(new)
        return new

    def _temporary(self, type: Type, result: Value) -> Value:
        self.defined.append(Value(type, result.block, result.number))
        return self.defined[-1]

    def _block(self, block: Block) -> Block:
        statements = [new for old in block.statements for new in self._statement(old)]
        return Block(block.builder, block.depth, block.branch_depth, statements, self.copy(block.yields), False)

    def _statement(self, statement: Statement) -> list[Statement]:
        if isinstance(statement, Assign) and isinstance(statement.op, Convert):
            result, op = statement.result, statement.op
            if op.x.type.is_16_bit_float or result.type.is_16_bit_float:
                return self._conversion(result, op)
        return [self.copy(statement)]

    def _conversion(self, result: Value, op: Convert) -> list[Statement]:
        x = self.copy(op.x)
        if x.type == _legal(result.type):  # a bitcast that now changes nothing
            self._copies[result] = x
            return []
        if op.name == "bitcast":
            return [Assign(self.copy(result), Convert("bitcast", x))]
        if op.name == "fptrunc":
            half = self._temporary(result.type, result)
            return [Assign(half, Convert("fptrunc", x)), Assign(self.copy(result), Convert("bitcast", half))]
        if op.x.type.kind == "f":
            half = self._temporary(op.x.type, result)
            return [Assign(half, Convert("bitcast", x)), Assign(self.copy(result), Convert("fpext", half))]
        # A bf16 is the high half of the f32 that has its value.
        word = result.type.as_integer
        low, high = self._temporary(word, result), self._temporary(word, result)
        return [
            Assign(low, Convert("zext", x)),
            Assign(high, Binary("shl", low, Value(word, result.block, -1, 16))),
            Assign(self.copy(result), Convert("bitcast", high)),
        ]
