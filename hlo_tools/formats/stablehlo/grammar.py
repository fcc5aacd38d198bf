"""Running grammars/stablehlo.lark, and putting its complaints into plain words."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from functools import cache
from typing import Any

from hlo_tools.formats import lalr
from hlo_tools.formats.stablehlo import pretty
from hlo_tools.formats.stablehlo.bounds import FileTokens, ends_too_early
from hlo_tools.formats.stablehlo.lexer import LINE_VALUE, Token, tokens, unquoted
from hlo_tools.formats.stablehlo.syntax import (
    Argument,
    Dictionary,
    Elements,
    Field,
    Frame,
    FunctionType,
    Location,
    Operation,
    Region,
    Symbol,
    Word,
)
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES
from hlo_tools.sharding.mesh import Axis

STARTS = ("file", "pretty", "clauses", "fields", "types", "location", "mesh", "sharding")

_MAX_FRAMES = 256  # aliases let a short text describe a stack of any depth
_ENUMERATION = re.compile(r'\s*"?(?:\w+\s+)?([A-Z][A-Z_0-9]*)"?\s*')  # #stablehlo<comparison_direction GT>
_RESOURCE = re.compile(r'([\w$.\-]++|"[^"]*+")\s*+:\s*+"(0x\w*+)"|\w++')
_MEANINGS = {"NAME": "an operation", "VALUE": "a value", "TYPE": "a type", "NUMBER": "a number", "KEY": "'name ='"}


def _key(token: Token) -> str:
    return unquoted(token.text[:-1].rstrip())


def _result_names(token: Token, available: int) -> list[str]:
    """%a:2, %b names %a, %a#1 and %b."""
    text, names = token.head, list[str]()
    if available and ":" not in text and "," not in text:
        return [text[:-1].rstrip()]
    for name, count in re.findall(r"(%[^\s:,=]+)(?::(\d+))?", text):
        if len(count) > 9 or not 0 < int(count or 1) <= available - len(names):
            raise _before_name(token).error(f"these names do not suit an operation with {available} result types")
        names += [name, *(f"{name}#{n}" for n in range(1, int(count or 1)))]
    return names


def _before_name(token: Token) -> Token:
    """Errors point to a LINE's results alone."""
    return Token("RESULTS", token.file, token.start, token.inside - 1) if token.type == "LINE" else token


def aliased(token: Token) -> Any:
    if token.text not in token.file.aliases:
        raise token.error(f"{token.text} is not defined")
    return token.file.aliases[token.text]


class _Actions:
    """What each rule gives."""

    values = regions = clauses = fields = trailer = types = some_types = result_types = staticmethod(list[Any])
    entries = mesh = mesh_axes = sharding = dimensions = axes = staticmethod(list[Any])
    result = range = staticmethod(tuple)
    argument = staticmethod(Argument._make)
    group = staticmethod(pretty.Group)

    def file(self, parts: list[Any]) -> list[Operation]:
        return [part for part in parts if part]

    def alias(self, parts: list[Any]) -> None:
        name, value = parts
        if isinstance(value, Token) and value.type == "LOCATION":
            value = parse_inside("location", value)
        elif isinstance(value, Token) and value.type == "TYPE":
            value = name.file.aliases.get(value.text, value)
        if name.file.aliases.setdefault(_key(name), value) is not value:
            raise name.error(f"{_key(name)} is defined twice")

    def resources(self, parts: list[Token]) -> None:
        parts[0].file.resources.update((unquoted(name), data) for name, data in _RESOURCE.findall(parts[0].text))

    def statement(self, parts: list[Any]) -> Operation:
        names, operation, operation.location = parts
        assert isinstance(operation, Operation)
        if names and not (
            operation.token.type == "NAME" and pretty.has_foreign_syntax(operation.name)
        ):  # it has no types
            operation.results = _result_names(names, len(operation.type.results))
        return operation

    def region(self, parts: list[Any]) -> Region:
        return Region.of(parts[0] or [], parts[1:])

    def block_header(self, parts: list[Any]) -> list[Argument]:
        return [part for part in parts[1:] if part]

    def generic(self, parts: list[Any]) -> Operation:
        name, operands, properties, regions, attributes, type = parts
        merged = {**(properties or {}), **(attributes or {})}
        operation = Operation(pretty.canonical_name(name.text[1:-1]), name, operands, merged, regions or [], type)
        operation.dictionaries = list(filter(None, [properties, attributes]))
        operation.properties = tuple(properties or ())
        if operation.name == "func.func" and "type" in merged:  # until 2022
            merged.setdefault("function_type", merged["type"])
        return operation

    def pretty(self, parts: list[Any]) -> Operation:
        name, clauses, type, trailer = parts
        return pretty.generic_form(name, clauses + (trailer or []), type or FunctionType(None, []))

    def line(self, parts: list[Any]) -> Operation:
        """Most lines of a large program differ from an earlier one only in their operands, and are not parsed again."""
        token, location = parts
        file, start = token.file, token.inside
        values = [Token("VALUE", file, *x.span()) for x in LINE_VALUE.finditer(file.source.text, start, token.end)]
        form = LINE_VALUE.sub("%", token.text[start - token.start :])
        if first := file.lines.get(form):
            name = Token("NAME", file, start, start + len(first.token.text))
            operation = Operation(first.name, name, values, first.attributes, type=first.type, form=form)
        else:
            operation = _parse("pretty", tokens(file, start, token.end))
            if [x.start for x in operation.operands] == [x.start for x in values]:
                file.lines[form], operation.form = operation, form
        operation.results, operation.location = _result_names(token, len(operation.type.results)), location
        return operation

    def field(self, parts: list[Any]) -> Field:
        return Field(_key(parts[0]), parts[1])

    entry = field

    def axis_set(self, parts: list[Any]) -> Field:
        return Field(_key(parts[0]), (parts[1].text if parts[1] else "", parts[2]))

    def paired_field(self, parts: list[Any]) -> Field:
        return Field(_key(parts[0]), parts[1:])

    def unit_entry(self, parts: list[Token]) -> Field:
        return Field(unquoted(parts[0].text), True)

    def unnamed_argument(self, parts: list[Any]) -> Argument:
        return Argument(parts[0], parts[0], parts[1])

    def reduced(self, parts: list[Token]) -> Any:
        return pretty.Reduced(parts[0], parts[2])

    def carried(self, parts: list[Token]) -> Any:
        return pretty.Carried(*parts)

    def function_type(self, parts: list[Any]) -> FunctionType:
        operands, results = parts
        return FunctionType(operands, [type for type, _ in results], [attributes for _, attributes in results])

    def short_type(self, parts: list[Any]) -> FunctionType:
        return FunctionType(None, parts[0]) if parts[1] is None else self.function_type([None, parts[1]])

    def result_type(self, parts: list[Any]) -> FunctionType:
        return self.function_type([None, parts[0]])

    def one_result(self, parts: list[Token]) -> Any:
        return [(parts[0], None)]

    def typed(self, parts: list[Any]) -> Any:
        value, type = parts
        if isinstance(value, int) and (named := ELEMENT_TYPES.get(type.text.lower())) and named.is_float:
            bits = (value % 2**named.bits).to_bytes(named.itemsize, "little")  # as in 0x7F800000 : f32
            return float(Literal(ArrayShape(named), bits).values())
        return Elements(value, type) if isinstance(value, Token) else value

    def number(self, parts: list[Token]) -> int | float:
        text = parts[0].text
        if "x" not in text and not text.lstrip("-").isdigit():
            return float(text)
        if len(text) > 30 or not -(2**63) <= (value := int(text, 16 if "x" in text else 10)) < 2**64:
            raise parts[0].error("this integer does not fit in 64 bits")
        return value

    def string(self, parts: list[Token]) -> str:
        return unquoted(parts[0].text)

    def word(self, parts: list[Token]) -> Word | bool:
        return {"true": True, "false": False, "unit": True}.get(parts[0].text, Word(parts[0].text))

    def symbol(self, parts: list[Token]) -> Symbol:
        return Symbol(unquoted(parts[0].text[1:]))

    def angled(self, parts: list[Token]) -> Word | Token:
        token = parts[0]
        member = token.text.startswith("#") and _ENUMERATION.fullmatch(token.content)
        return Word(member[1]) if member else token

    def reference(self, parts: list[Token]) -> Any:
        return aliased(parts[0])

    def dictionary(self, parts: list[Any]) -> Dictionary:
        opening, entries, closing = parts
        found = Dictionary(entries)
        found.text = opening.file.source.text[opening.start : closing.end]
        return found

    def unknown_location(self, parts: list[Token]) -> Location:
        return Location()

    def location_reference(self, parts: list[Token]) -> Location:
        """Excerpts of a file often lack the aliases, which come last, and the program is whole without them."""
        found = parts[0].file.aliases.get(parts[0].text)
        return found if isinstance(found, Location) else Location()

    def file_location(self, parts: list[Any]) -> Location:
        line, column, end_line, end_column = (n if isinstance(n, int) and 0 < n < 2**31 else 0 for n in parts[1:])
        frame = Frame(unquoted(parts[0].text), "", line, end_line or line, column, end_column or column)
        return Location(frames=(frame,))

    def named_location(self, parts: list[Any]) -> Location:
        """JAX names a line after its function, a stack after the operation, and all that after the primitive."""
        name, inner = unquoted(parts[0].text), parts[1] or Location()
        if name.endswith(":"):
            return Location(inner.name, name[:-1], inner.frames)
        if len(inner.frames) == 1 and not inner.name:
            return Location(name, frames=(inner.frames[0]._replace(function=name),))
        return Location(name, inner.kind, inner.frames)

    def call_site(self, parts: list[Any]) -> Location:
        _, callee, caller = parts
        return Location(callee.name, callee.kind, (callee.frames + caller.frames)[:_MAX_FRAMES])

    def fused_location(self, parts: list[Any]) -> Location:
        return Location(*(next(filter(None, values), values[0]) for values in zip(*parts[1:], strict=True)))

    def dimension(self, parts: list[Any]) -> Any:
        """Its axes, and its priority if it has one."""
        return parts[0], next(iter(parts[1:]), None)

    def axis(self, parts: list[Any]) -> Axis:
        name, before, size = parts
        return Axis(unquoted(name.text), 1 if before is None else before, size)

    def open_axis(self, parts: list[Any]) -> None:
        return None

    list = staticmethod(list[Any])


@cache
def _parser() -> lalr.Parser:
    return lalr.Parser("stablehlo", STARTS, _Actions())


def parse_file(stream: FileTokens) -> list[Operation]:
    operations: list[Operation] = _parse("file", stream)
    return operations


def parse_inside(rule: str, token: Token) -> Any:
    """What is between a token's brackets."""
    return _parse(rule, tokens(token.file, token.inside, token.end - 1))


def _parse(rule: str, stream: Iterable[Token]) -> Any:
    parse, marks = lalr.Parse(_parser(), rule), _parser().table.marks
    for token in stream:
        if token.type == "mark" or (rule == "location" and token.text in ("at", "to")):
            token.type = marks[token.text]
        elif token.type == "END":
            token.type = lalr.END
        try:
            result = parse.feed(token.type, token)
        except lalr.UnexpectedTerminal:
            raise _unexpected(_before_name(token), parse.expected) from None
    return result


def _unexpected(token: Token, expected: Container[str]) -> Exception:
    words = _MEANINGS | {name: repr(text) for text, name in _parser().table.marks.items()}
    choices = [word for name, word in words.items() if name in expected]
    hint = f"expected {' or '.join(choices)}" if 0 < len(choices) <= 4 else None
    if token.type == lalr.END:
        return ends_too_early(token, hint)
    if token.text == '"':
        return token.error("this string never ends")
    return token.error(f"unexpected {token.text[:40].splitlines()[0]!r}", hint)
