"""Loop IR as text for people: what `hlo-opt --stage=loops` shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlo_tools.backend.loop_ir.nodes import Block, For, Function, If, Simple, Statement, Value, While


def function_text(name: str, function: Function) -> str:
    lines = [f"function {name}({_typed(function.parameters)}):", *_block(function.body, "return")]
    return "\n".join(lines) + "\n"


def _listed(values: Iterable[Value]) -> str:
    return ", ".join(map(repr, values))


def _typed(values: Iterable[Value]) -> str:
    return ", ".join(f"{value}: {value.type}" for value in values)


def _carrying(statement: For | While) -> str:
    pairs = ", ".join(f"{name} = {first}" for name, first in zip(statement.carried, statement.initial, strict=True))
    return f" carrying {pairs}" if pairs else ""


def _block(block: Block, closing: str = "yield") -> list[str]:
    lines = [line for statement in block.statements for line in _statement(statement)]
    if block.yields:
        lines.append(f"{closing} {_listed(block.yields)}")
    return [f"  {line}" for line in lines]


def _statement(statement: Statement) -> Iterator[str]:
    if isinstance(statement, Simple):
        op, result, operands, detail = statement
        shown = f"{len(detail)} bytes" if isinstance(detail, bytes) else detail
        call = f"{op}{'' if detail is None else f'<{shown}>'} {_listed(operands)}".rstrip()
        yield f"{_typed([result])} = {call}" if result else call
        return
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
