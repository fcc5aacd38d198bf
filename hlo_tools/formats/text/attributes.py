"""Reading an attribute's value. The type of the op's field chooses the reader."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hlo_tools.errors import nearest_hint
from hlo_tools.formats.text import lexer
from hlo_tools.formats.text.grammar import integer, parse_piece
from hlo_tools.formats.text.groups import read_replica_groups
from hlo_tools.formats.text.lexer import TextError
from hlo_tools.formats.text.literals import read_literal
from hlo_tools.ir.attributes import DimLabels, OperandAlias, PadDim, Precision, WindowDim
from hlo_tools.ir.op import Keyword
from hlo_tools.ir.strings import unquote
from hlo_tools.ir.unknowns import NEWER

_Keyword = TypeVar("_Keyword", bound=Keyword)
_STRING = lexer.pattern(lexer.STRING)
_KEY = lexer.pattern(rf"{lexer.SPACE},?{lexer.SPACE}({lexer.NAME})={lexer.SPACE}")
_SPELLED_DEFAULTS = ("API_VERSION_ORIGINAL", "SCHEDULE_NONE", "PADDING_INVALID", "unset", "{mode=default}")
_WINDOW_FIELDS = ("size", "stride", "pad", "lhs_dilate", "rhs_dilate", "rhs_reversal")


def read_string(text: str) -> str:
    if not _STRING.fullmatch(text):
        raise TextError("expected a string in double quotes", 0, len(text))
    return unquote(text)


def read_bool(text: str) -> bool:
    if text not in ("true", "false"):
        raise TextError(f"expected true or false, but found {text[:40]!r}", 0, len(text))
    return text == "true"


def read_pairs(text: str) -> Iterator[tuple[str, str, int]]:
    """The key, the value and the value's offset of each entry of `{key=value key=value}`."""
    if not text.startswith("{"):
        raise TextError("expected '{'", hint="write it as {key=value ...}")
    position, seen = 1, set()
    while found := _KEY.match(text, position):
        if found[1] in seen:
            raise TextError(f"{found[1]} is given twice", *found.span(1))
        seen.add(found[1])
        position = lexer.value_end(text, found.end())
        yield found[1], text[found.end() : position], found.end()
    if (position := lexer.after_space(text, position)) != len(text) - 1:
        raise TextError("expected key=value or '}'", position)


def unknown_key(key: str, value_start: int, owner: str, known: Any) -> TextError:
    start = value_start - len(key) - 1
    return TextError(f"{owner} has no field {key!r}", start, value_start - 1, hint=nearest_hint(key, known))


def _verbatim(text: str) -> str | None:
    """None for a default that is spelled out, so that equal ops compare equal."""
    if text.startswith(("{mode=", "{tolerance=")):
        text = re.sub(r"(?<=\d)\.0+\b(?!\.)", "", re.sub(r"\s+", "", text.lower()))
    return None if text in _SPELLED_DEFAULTS else text


def _float(text: str) -> float:
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(float(text)))  # XLA keeps such attributes in f32
    except ValueError:
        raise TextError(f"expected a number, but found {text[:40]!r}", 0, len(text)) from None


def _keyword(keywords: type[_Keyword], text: str) -> _Keyword:
    for keyword in keywords:
        if keyword.value.lower() == text.lower():
            return keyword
    hint = f"use one of {', '.join(keyword.value for keyword in keywords)}; or {NEWER}"
    raise TextError(f"{text[:40]!r} is not a valid choice", 0, len(text), hint=hint)


def _by_dimension(text: str, counts: tuple[int, ...], example: str, start: int = 0) -> list[list[int]]:
    """`1_2x3_4`: dimensions are separated by x, and the numbers of one dimension by _."""
    rows = [part.split("_") for part in text.split("x")]
    if not re.fullmatch(r"-?[0-9]+([_x]-?[0-9]+)*", text) or any(len(row) not in counts for row in rows):
        raise TextError(f"cannot read {text[:40]!r}", start, start + len(text), hint=f"write it like {example}")
    return [[integer(number, start) for number in row] for row in rows]


def _padding(text: str) -> tuple[PadDim, ...]:
    return tuple(PadDim(*row) for row in _by_dimension(text, (2, 3), "0_1x2_2_1: low_high[_interior] by dimension"))


def _window(text: str) -> tuple[WindowDim, ...]:
    columns: dict[str, list[Any]] = {}
    for key, value, start in read_pairs(text):
        if key == "pad":
            rows = _by_dimension(value, (2,), "0_1x2_2", start)
            columns["low"], columns["high"] = [low for low, _ in rows], [high for _, high in rows]
        elif key in _WINDOW_FIELDS:
            numbers = [number for (number,) in _by_dimension(value, (1,), "3x3", start)]
            columns |= {"reversal": list(map(bool, numbers))} if key == "rhs_reversal" else {key: numbers}
        else:
            raise unknown_key(key, start, "a window", _WINDOW_FIELDS)
    if any(len(column) != len(columns.get("size", ())) for column in columns.values()):
        raise TextError("a window needs a size, and as many dimensions in each other field", 0, len(text))
    return tuple(WindowDim(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))


def _dim_labels(text: str) -> DimLabels:
    hint = "write it like b01f_01io->b01f"
    if not (found := re.fullmatch(r"([bf0-9?]+)_([io0-9?]+)->([bf0-9?]+)", text)):
        raise TextError(f"cannot read the labels {text[:40]!r}", 0, len(text), hint=hint)
    numbers: list[Any] = []
    digits = "0123456789"[: sum(map(str.isdigit, found[1]))]
    for group, letters in enumerate(("bf", "io", "bf"), 1):
        labels = found[group]
        if sorted(labels.replace("?", "")) != sorted(letters + digits):
            problem = f"{labels} must have each of {', '.join(letters + digits)} exactly once"
            raise TextError(problem, *found.span(group), hint=hint)
        numbers += [*map(labels.index, letters), tuple(map(labels.index, digits))]
    return DimLabels(*numbers)


def _precisions(text: str) -> tuple[Precision, ...]:
    precisions = tuple(_keyword(Precision, str(word)) for word in parse_piece("words", text))
    return () if all(precision is Precision.DEFAULT for precision in precisions) else precisions


def _operand_aliases(text: str) -> tuple[OperandAlias, ...]:
    return tuple(OperandAlias(*alias[:3]) for alias in parse_piece("aliases", text))


READERS: dict[str, Callable[[str], Any]] = {
    "int": integer,
    "bool": read_bool,
    "float": _float,
    "str": read_string,
    "Verbatim": _verbatim,
    "Shape": partial(parse_piece, "shape"),
    "Literal": read_literal,
    "DimLabels": _dim_labels,
    "ReplicaGroups": read_replica_groups,
    "tuple[int, ...]": partial(parse_piece, "integers"),
    "tuple[tuple[int, ...], ...]": partial(parse_piece, "integer_lists"),
    "tuple[Shape, ...]": partial(parse_piece, "shapes"),
    "tuple[SliceDim, ...]": partial(parse_piece, "slices"),
    "tuple[PadDim, ...]": _padding,
    "tuple[WindowDim, ...]": _window,
    "tuple[Precision, ...]": _precisions,
    "tuple[OperandAlias, ...]": _operand_aliases,
    **{keywords.__name__: partial(_keyword, keywords) for keywords in Keyword.__subclasses__()},
}
