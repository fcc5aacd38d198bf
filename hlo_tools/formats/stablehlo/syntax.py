"""What the grammar gives: operations in their generic form, with types and attributes not yet looked into."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlo_tools.formats.stablehlo.lexer import Token


class Word(str):
    """A bare word, or the member of an enumeration."""


class Symbol(str):
    """The name of a function or a mesh, without its @."""


class Dictionary(dict[str, Any]):
    text = "{}"  # as written


class Elements(NamedTuple):
    """dense<...> : tensor<...>"""

    values: Token
    type: Token


class Field(NamedTuple):
    name: str
    value: Any


class Argument(NamedTuple):
    name: Token
    type: Token
    attributes: Dictionary | None = None
    location: Token | None = None


class FunctionType(NamedTuple):
    """The short forms leave out the operands. Those with no arrow list types of which the last are the results'."""

    operands: list[Token] | None
    results: list[Token]
    result_attributes: list[Dictionary | None] | None = None  # None where there is no arrow


@dataclass(eq=False)
class Region:
    arguments: list[Argument]
    body: list[Operation]
    free: dict[str, Token]  # the values that it uses and does not define, each with its first use

    @staticmethod
    def of(arguments: list[Argument], body: list[Operation]) -> Region:
        defined, free = set(), dict[str, Token]()
        for operation in body:
            for use in operation.operands:
                if (name := value_name(use)) not in defined:
                    free.setdefault(name, use)
            for inner in operation.regions:
                free |= {name: use for name, use in inner.free.items() if name not in defined and name not in free}
            defined.update(operation.results)
        region = Region([], body, free)
        region.bind(arguments)
        return region

    def bind(self, arguments: list[Argument]) -> None:
        """Give it the arguments, which pretty forms write outside the braces."""
        self.arguments = self.arguments + arguments
        for argument in arguments:
            self.free.pop(value_name(argument.name), None)


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    token: Token
    operands: list[Token] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    type: FunctionType = FunctionType(None, [])  # noqa: RUF009
    results: list[str] = field(default_factory=list)
    location: Token | None = None
    dictionaries: list[Dictionary] = field(default_factory=list)  # in which attributes are written
    properties: tuple[str, ...] = ()  # the attributes that the generic form marks as the operation's own, with <{...}>
    form: str = ""  # of a simple line: its text without the values


def value_name(token: Token) -> str:
    """%x and %x#0 are one value."""
    return token.text.removesuffix("#0")


class Frame(NamedTuple):
    file: str
    function: str
    line: int
    end_line: int
    column: int
    end_column: int


class Location(NamedTuple):
    name: str = ""
    kind: str = ""  # the op_type of metadata
    frames: tuple[Frame, ...] = ()  # innermost first
