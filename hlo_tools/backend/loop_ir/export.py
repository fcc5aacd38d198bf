"""Scalar loop IR as dicts, lists, strings and numbers, for renderers outside this package.

docs/loop-ir.md is the specification. The form is released: a change to it needs a new version.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hlo_tools.backend.loop_ir.nodes import Block, For, Function, If, Simple, Statement, Type, Value, While

VERSION = 1

Data = dict[str, Any]

# The key under which an operation keeps its detail. That of a cast is the name of the operation itself.
_DETAILS: dict[str, Callable[[Any], Data]] = {
    "call": lambda name: {"callee": _identifier(name)},
    "compare": lambda predicate: {"predicate": predicate},
    "cast": lambda name: {"op": name},
    "offset": lambda element: {"stride": element.bits // 8},
    "stack": lambda nbytes: {"bytes": nbytes},
    "table": lambda data: {"hex": data.hex()},
}


def function_data(name: str, function: Function) -> Data:
    return {"name": _identifier(name), "parameters": _values(function.parameters), "body": _block(function.body)}


def _identifier(name: str) -> str:
    return "".join(c if c.isalnum() else "_" for c in name)


def _block(block: Block) -> Data:
    return {"statements": [_statement(x) for x in block.statements], "yields": _values(block.yields)}


def _statement(statement: Statement) -> Data:
    match statement:
        case Simple(op, result, operands, detail):
            data = {"op": op, "operands": _values(operands), "results": _values([result] if result else [])}
            return data | _DETAILS[op](detail) if op in _DETAILS else data
        case For(counter, start, stop, step, initial, carried, body, results):
            bounds = {"counter": _value(counter), "start": _value(start), "stop": _value(stop), "step": step}
            return _head("for", initial, results) | bounds | {"carried": _values(carried), "body": _block(body)}
        case While(initial, carried, test, body, results):
            blocks = {"test": _block(test), "body": _block(body)}
            return _head("while", initial, results) | {"carried": _values(carried)} | blocks
        case If(condition, then, otherwise, results):
            return _head("if", [condition], results) | {"then": _block(then), "else": _block(otherwise)}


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
