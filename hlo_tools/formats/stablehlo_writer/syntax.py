"""How MLIR spells strings, names, types and attribute values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir.shapes import TOKEN, UNBOUNDED, ArrayShape, BufferShape, Shape, TupleShape
from hlo_tools.ir.strings import is_dictionary
from hlo_tools.ir.types import PRED, ElementType

Attributes = Mapping[str, str | None]  # each value as MLIR text; None leaves the attribute out
UNIT = "unit"  # the value of an attribute that is only a name

_ESCAPES = {byte: f"\\{byte:02X}" for byte in (*range(32), ord('"'), ord("\\"), *range(127, 256))}
_BARE = re.compile(r"[A-Za-z_][A-Za-z0-9_$.]*")


def string(content: str) -> str:
    return '"' + content.encode("utf-8", "surrogateescape").decode("latin-1").translate(_ESCAPES) + '"'


def key(name: str) -> str:
    return name if _BARE.fullmatch(name) else string(name)


def symbol(name: str) -> str:
    return f"@{key(name)}"


class Names:
    """Gives out names that differ from each other, and that MLIR takes without quotes."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        name = stem = re.sub(r"[^\w.]|^(?![A-Za-z_])", "_", wish, flags=re.ASCII)
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 0
        return name


def element_type(type: ElementType) -> str:
    if type is PRED:
        return "i1"
    if type.is_complex:
        return f"complex<{type.real}>"
    if type.is_float:
        return re.sub(r"(?<=\d)e.*", lambda format: format[0].upper(), type.name)  # f8E4M3FN
    if type.bits == 1:
        raise UnsupportedError(f"StableHLO has no type like {type}")
    return f"{'i' if type.is_signed else 'ui'}{type.bits}"


@cache
def type_text(shape: Shape) -> str:
    if shape is TOKEN:
        return "!stablehlo.token"
    if isinstance(shape, TupleShape):
        return f"tuple<{', '.join(map(type_text, shape.elements))}>"
    if isinstance(shape, BufferShape):
        return type_text(shape.array).replace("tensor", "memref")
    if not isinstance(shape, ArrayShape):
        raise UnsupportedError(f"StableHLO has no type like {shape}")
    sizes = "".join("?x" if shape.is_dynamic(d) else f"{n}x" for d, n in enumerate(shape.dims))
    bounds = [str(n) if shape.is_dynamic(d) and n != UNBOUNDED else "?" for d, n in enumerate(shape.dims)]
    encoding = f", #stablehlo.bounds<{', '.join(bounds)}>" if set(bounds) - {"?"} else ""
    return f"tensor<{sizes}{element_type(shape.type)}{encoding}>"


def function_type(operands: Iterable[Shape], results: Sequence[Shape]) -> str:
    listed = ", ".join(map(type_text, results))
    return f"({', '.join(map(type_text, operands))}) -> {listed if len(results) == 1 else f'({listed})'}"


def boolean(value: bool) -> str:
    return "true" if value else "false"


def if_set(value: bool) -> str | None:
    """A flag that is left out where it is false."""
    return "true" if value else None


def i64(value: int) -> str:
    return f"{value} : i64"


def bracketed(values: Iterable[object]) -> str:
    return f"[{', '.join(map(str, values))}]"


def array(values: Iterable[int]) -> str:
    listed = ", ".join(map(str, values))
    return f"array<i64: {listed}>" if listed else "array<i64>"


def matrix(rows: Sequence[Sequence[object]], columns: int) -> str:
    return f"dense<{bracketed(map(bracketed, rows)) if rows else ''}> : tensor<{len(rows)}x{columns}xi64>"


def fields(**values: object) -> str:
    """The inside of #stablehlo.gather<...> and its like, which leave out an empty list."""
    return ", ".join(f"{name} = {bracketed(x) if isinstance(x, tuple) else x}" for name, x in values.items() if x != ())


def dictionary(attributes: Attributes) -> str:
    """Nothing at all, if it is empty."""
    present = sorted((name, text) for name, text in attributes.items() if text is not None)
    entries = [key(name) if text == UNIT else f"{key(name)} = {text}" for name, text in present]
    return f"{{{', '.join(entries)}}}" if entries else ""


def spaced(*parts: str) -> str:
    return " ".join(filter(None, parts))


def checked_dictionary(what: str, text: str) -> str:
    """A dictionary that HLO holds as a string. It is written without quotes, so it must be one and nothing more."""
    from hlo_tools.errors import Source
    from hlo_tools.formats.stablehlo.grammar import parse_inside
    from hlo_tools.formats.stablehlo.lexer import File, Token
    from hlo_tools.formats.stablehlo.syntax import Dictionary

    try:
        clauses = parse_inside("clauses", Token("ANGLED", File(Source(what, f"<{text}>")), 0, len(text) + 2, 1))
    except HloError:
        clauses = []
    if len(clauses) != 1 or not isinstance(clauses[0], Dictionary) or not is_dictionary(text := text.strip()):
        raise UnsupportedError(f"{what} is not a dictionary of MLIR attributes", hint="one looks like {n = 2 : i64}")
    return text
