"""Loop IR as text for people: what `hlo-opt --stage=loops` shows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import (
    Assign,
    Block,
    ControlFlow,
    For,
    Function,
    If,
    Operation,
    Statement,
    Value,
    While,
    operands_of,
)

_MNEMONICS: dict[type[Operation], str] = {
    nodes.Convert: "cast",
    nodes.BlockId: "block",
    nodes.ThreadId: "thread",
    nodes.SharedMemory: "shared",
}


def function_text(name: str, function: Function) -> str:
    lines = [f"function {name}({_typed(function.parameters)}):", *_block(function.body, "return")]
    return "\n".join(lines) + "\n"


def mnemonic(op: Operation) -> str:
    if isinstance(op, nodes.Unary | nodes.Binary):
        return op.name
    return _MNEMONICS.get(type(op)) or re.sub("(?<=.)(?=[A-Z])", "_", type(op).__name__).lower()


def operation_text(op: Operation) -> str:
    attribute = _attribute(op)
    return f"{mnemonic(op)}{'' if attribute is None else f'<{attribute}>'} {_listed(operands_of(op))}".rstrip()


def _attribute(op: Operation) -> object:
    """The fields that are not values, if the operation has any."""
    match op:
        case nodes.Unary() | nodes.Binary():
            return None
        case nodes.Table(data):
            return f"{len(data)} bytes"
        case nodes.Call(callee):
            return callee if isinstance(callee, str) else None
    return ", ".join(str(x) for x in op if x is not None and not isinstance(x, Value)) or None


def _listed(values: Iterable[Value]) -> str:
    return ", ".join(map(repr, values))


def _typed(values: Iterable[Value]) -> str:
    return ", ".join(f"{value}: {value.type}" for value in values)


def _carrying(statement: For | While) -> str:
    pairs = ", ".join(f"{name} = {first}" for name, first in zip(statement.carried, statement.initial, strict=True))
    return f" carrying {pairs}" if pairs else ""


def _block(block: Block, closing: str = "yield") -> list[str]:
    lines = [line for statement in block.statements for line in statement_lines(statement)]
    if block.yields:
        lines.append(f"{closing} {_listed(block.yields)}")
    return [f"  {line}" for line in lines]


def statement_lines(statement: Statement) -> Iterator[str]:
    if isinstance(statement, Assign):
        yield f"{_typed([statement.result])} = {operation_text(statement.op)}"
    elif isinstance(statement, ControlFlow):
        yield from _control_flow(statement)
    else:
        yield operation_text(statement)


def _control_flow(statement: ControlFlow) -> Iterator[str]:
    assigned = f"{_typed(statement.results)} = " if statement.results else ""
    match statement:
        case For(index, start, stop, step):
            yield f"{assigned}for {index} from {start} below {stop} by {step}{_carrying(statement)}:"
            yield from _block(statement.body)
        case While():
            yield f"{assigned}while{_carrying(statement)}:"
            yield from _block(statement.test, "continue if")
            yield from _block(statement.body)
        case If(condition, then, otherwise):
            yield f"{assigned}if {condition}:"
            yield from _block(then)
            if lines := _block(otherwise):
                yield from ["else:", *lines]
