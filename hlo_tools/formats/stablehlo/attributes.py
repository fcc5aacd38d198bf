"""Getting attributes by the kind of value that is expected, whichever of its spellings was used."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.constants import read_elements
from hlo_tools.formats.stablehlo.grammar import parse_inside
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.syntax import Elements, Field
from hlo_tools.ir.op import Keyword

_Value = TypeVar("_Value")
_Keyword = TypeVar("_Keyword", bound=Keyword)
MAY_BE_NEWER = "the file may be newer than hlo_tools"
_MAX_SPLAT = 1 << 20  # of an attribute, which unlike a constant is written out


class Attributes:
    """A method with no default raises where the attribute is missing. Whoever reads the operation adds the place."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def raw(self, name: str, default: Any = None) -> Any:
        if (value := self.values.get(name, default)) is None:
            raise HloError(f"the attribute {name} is missing")
        return value

    def of_kind(self, name: str, kind: type[_Value], what: str, default: _Value | None = None) -> _Value:
        if not isinstance(value := self.raw(name, default), kind):
            raise HloError(f"{name} must be {what}")
        return value

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self.of_kind(name, int, "an integer", default))

    def number(self, name: str, default: float | None = None) -> float:
        value = self.raw(name, default)
        return value if isinstance(value, float) else float(self.integer(name, value))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.of_kind(name, int, "true or false", default))

    def string(self, name: str, default: str | None = None) -> str:
        return str(self.of_kind(name, str, "a string or a name", default))

    def items(self, name: str) -> list[Any]:
        return self.of_kind(name, list, "a list", [])

    def keyword(self, name: str, kind: type[_Keyword], default: str | None = None) -> _Keyword:
        return keyword(name, kind, self.raw(name, default))

    def integers(self, name: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        return integers(name, self.raw(name, default))

    def rows(self, name: str) -> list[tuple[int, ...]]:
        """A matrix of integers; no rows if it is missing."""
        value = self.raw(name, [])
        if not isinstance(value, Elements):
            return [integers(name, row) for row in self.items(name)]
        flat, dims = integers(name, value), read_elements(value)[1].dims
        if flat and len(dims) != 2:
            raise HloError(f"{name} must be a matrix, but has rank {len(dims)}")
        return [flat[start : start + dims[1]] for start in range(0, len(flat), dims[1])] if flat else []

    def struct(self, name: str) -> Attributes:
        """The fields of #stablehlo.gather<...> and its like, or of a dictionary; none if it is missing."""
        return struct(name, self.raw(name, {}))


def struct(name: str, value: Any) -> Attributes:
    if isinstance(value, Token) and value.type == "ANGLED":
        value = dict(clause for clause in parse_inside("fields", value) if isinstance(clause, Field))
    if not isinstance(value, dict):
        raise HloError(f"{name} must have named fields")
    return Attributes(value)


def keyword(name: str, kind: type[_Keyword], value: Any) -> _Keyword:
    if not isinstance(value, str) or value not in kind.__members__:
        raise HloError(f"{name} must be one of {', '.join(kind.__members__)}", hint=MAY_BE_NEWER)
    return kind[value]


def integers(name: str, value: Any) -> tuple[int, ...]:
    """From [0, 1], array<i64: 0, 1> or dense<[0, 1]>."""
    if isinstance(value, Token) and value.head == "array":
        words = value.content.partition(":")[2].replace(",", " ").replace("true", "1").replace("false", "0").split()
        value = [int(word) if re.fullmatch(r"-?[0-9]{1,19}", word) else word for word in words]
    elif isinstance(value, Elements):
        literal, shape = read_elements(value)
        if literal.is_known and shape.size <= _MAX_SPLAT:
            values = literal.values().ravel().tolist() if shape.size else []
            value = values if literal.shape is shape else values * shape.size
    if not isinstance(value, list | tuple) or not all(isinstance(n, int) and -(2**63) <= n < 2**63 for n in value):
        raise HloError(f"{name} must be a list of integers")
    return tuple(map(int, value))
