"""Scalar loop IR as dicts, lists, strings and numbers, for renderers outside this package.

docs/loop-ir.md is the specification. The form is released: a change to it needs a new version.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import (
    Assign,
    Block,
    For,
    Function,
    If,
    Operation,
    Statement,
    Type,
    Value,
    While,
    operands_of,
)
from hlo_tools.backend.loop_ir.printer import mnemonic

VERSION = 1

Data = dict[str, Any]


def function_data(name: str, function: Function) -> Data:
    return {"name": _identifier(name), "parameters": _values(function.parameters), "body": _block(function.body)}


def _identifier(name: str) -> str:
    return "".join(c if c.isalnum() else "_" for c in name)


def _block(block: Block) -> Data:
    return {"statements": [_statement(x) for x in block.statements], "yields": _values(block.yields)}


def _statement(statement: Statement) -> Data:
    match statement:
        case Assign(result, op):
            return _operation(op, [result])
        case For(counter, start, stop, step, initial, carried, body, results):
            bounds = {"counter": _value(counter), "start": _value(start), "stop": _value(stop), "step": step}
            return _head("for", initial, results) | bounds | {"carried": _values(carried), "body": _block(body)}
        case While(initial, carried, test, body, results):
            blocks = {"test": _block(test), "body": _block(body)}
            return _head("while", initial, results) | {"carried": _values(carried)} | blocks
        case If(condition, then, otherwise, results):
            return _head("if", [condition], results) | {"then": _block(then), "else": _block(otherwise)}
    return _operation(statement, [])


def _operation(op: Operation, results: list[Value]) -> Data:
    data = _head(mnemonic(op), operands_of(op), results)
    match op:
        case nodes.Call(str(callee)):
            return data | {"callee": _identifier(callee)}
        case nodes.Compare(predicate):
            return data | {"predicate": predicate}
        case nodes.Convert(name):
            return data | {"op": name}
        case nodes.Offset(element=element):
            return data | {"stride": element.bits // 8}
        case nodes.Stack(nbytes):
            return data | {"bytes": nbytes}
        case nodes.Table(content):
            return data | {"hex": content.hex()}
    return data


def _head(op: str, operands: Iterable[Value], results: Iterable[Value]) -> Data:
    return {"op": op, "operands": _values(operands), "results": _values(results)}


def _values(values: Iterable[Value]) -> list[Data]:
    return [_value(x) for x in values]


def _value(x: Value) -> Data:
    if x.constant is None:
        return {"type": str(x.type), "name": f"v{x.number}"}
    assert not isinstance(x.constant, tuple)
    return {"type": str(x.type), "bits": _bits(x.type, x.constant)}


def _bits(type: Type, number: float) -> int:
    """A bit pattern says exactly what a decimal cannot, such as which NaN, and JSON can hold it."""
    if not type.is_float:
        return int(number) % (1 << type.bits)
    with np.errstate(over="ignore"):
        return int(np.array(number).astype(f"f{type.bits // 8}").view(f"u{type.bits // 8}"))
