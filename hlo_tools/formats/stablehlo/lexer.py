"""Cutting MLIR text into the tokens that grammars/stablehlo.lark declares."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hlo_tools.errors import HloError, Place, Source
from hlo_tools.formats.limits import MAX_NESTING

_SPACE = r"\s*+(?://[^\n]*+\s*+)*+"
_STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
_WORD = r"[A-Za-z_][\w$.]*+"
_VALUE = r"%[\w$.\-]++"
_QUOTED_NAME = r'"(?:\w++\.[\w.\-]++|func|module|module_terminator)"(?=\s*+\()'
_LIST = r"\[[\w\s,?]*+\]"
_STATEMENT = rf"[%^]|{_QUOTED_NAME}|(?:\w++\.)?return\b(?!\s*+=)|{_WORD}(?!{_SPACE}[=,}}])"
_KINDS = {  # the first that matches wins
    "VALUE": rf"{_VALUE}(?:#\d{{1,9}})?",
    "RESOURCES": r"\{-#(?s:.*?)#-\}",
    "_REGION": rf"\{{(?={_SPACE}(?:{_STATEMENT}))",
    "LABELS": rf"{_LIST}\s*+x\s*+{_LIST}\s*+->\s*+{_LIST}",
    "mark": r"[(){}\[\],:=>?]|->|<(?=\{)|x(?=\s*+\[)",
    "_TO": r"to(?=\s++(?:tensor<|index\b|[if]\d))",
    "TYPE": r"(?:tensor|tuple|complex|memref|vector)(?=<)"
    r"|(?:![\w$.]++|(?:[su]?i|[bt]?f)\d\w*+|index\b)(?![\w$.]|\s*+=)",
    "LOCATION": r"loc(?=\()",
    "ANGLED": rf"(?:#{_WORD}|\w++)?(?=<)",
    "KEY": rf"(?:{_WORD}|{_STRING})\s*+=",
    "APPLIES": rf"applies\s++{_WORD}",
    "NAME": r"[A-Za-z_]\w*+\.[\w$.\-]++|(?:return|call|module|func(?=\s++(?:\w++\s++)?@)|constant(?=\s++\S))\b",
    "WORD": _WORD,
    "NUMBER": r"-?(?:0x[0-9a-fA-F]++|\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?)",
    "QUOTED_NAME": _QUOTED_NAME,
    "STRING": _STRING,
    "ALIAS": rf"[#!]{_WORD}\s*+=",
    "REFERENCE": rf"#{_WORD}",
    "SYMBOL": rf"@(?:[\w$.\-]++|{_STRING})(?:::@(?:[\w$.\-]++|{_STRING}))*+",
    "LABEL": r"\^[\w$.\-]++",
    "END": r"\Z",
    "STRAY": r".",
}
_TOKEN = re.compile(_SPACE + "(?:" + "|".join(f"(?P<{kind}>{text})" for kind, text in _KINDS.items()) + ")", re.ASCII)
_RESULTS = re.compile(rf"{_VALUE}(?::\d++)?(?:\s*+,\s*+{_VALUE}(?::\d++)?)*+\s*+=", re.ASCII)
# An operation in pretty form that has no region, string or dictionary, and fills the rest of its line.
_LINE = re.compile(
    r" ((?:stablehlo\.\w++|func\.call|call) [\w %#@$.,=<>()\[\]+-]{0,300}+: (?:tensor<\w++>|->|[(), ])++)"
    r"(?<=[>)])(?=(?: loc\(#\w++\))?\n *+(?:%[\w:]++ = |(?:stablehlo\.)?return\b))",
    re.ASCII,
)
LINE_VALUE = re.compile(_KINDS["VALUE"], re.ASCII)
_BRACKETS = {"<": re.compile(rf"->|<=|[<>]|{_STRING}"), "(": re.compile(rf"[()]|{_STRING}")}
_OPENERS = {"TYPE": "<", "ANGLED": "<", "LOCATION": "("}
DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")


@dataclass(eq=False)
class File:
    """A text, with what it defines outside its operations."""

    source: Source
    aliases: dict[str, Any] = field(default_factory=dict)
    resources: dict[str, str] = field(default_factory=dict)
    globals: dict[str, tuple[int, int]] = field(default_factory=dict)  # where the text of each immutable one is
    meanings: dict[str, Any] = field(default_factory=dict)  # of types and locations, which repeat, by their text
    lines: dict[str, Any] = field(default_factory=dict)  # what each LINE was parsed to, by its text without values


class Token:
    """If the token ends in brackets, `inside` is where their content starts. In a LINE, it is where the name does."""

    __slots__ = ("end", "file", "inside", "start", "text", "type")

    def __init__(self, type: str, file: File, start: int, end: int, inside: int = 0) -> None:
        self.type, self.file, self.start, self.end, self.inside = type, file, start, end, inside
        self.text = file.source.text[start:end]

    @property
    def head(self) -> str:
        """What stands before the brackets, or the results of a LINE."""
        return self.text[: self.inside - self.start - 1] if self.inside else self.text

    @property
    def content(self) -> str:
        return self.text[self.inside - self.start : -1] if self.inside else ""

    @property
    def place(self) -> Place:
        return Place(self.file.source, self.start, self.end)

    def error(self, message: str, hint: str | None = None) -> HloError:
        return HloError(message, place=self.place, hint=hint)


def tokens(file: File, position: int, end: int) -> Iterator[Token]:
    """The tokens of a part of a file, and then one of type END."""
    text, depth, previous = file.source.text, 0, ""
    while True:
        found = _TOKEN.match(text, position, end)
        assert found and found.lastgroup
        kind, (start, position), inside = found.lastgroup, found.span(found.lastgroup), 0
        if kind in _OPENERS and text.startswith(_OPENERS[kind], position):
            inside, position = position + 1, _group_end(file, position, end)
        elif kind == "VALUE" and previous not in ("(", ",", "=") and (results := _RESULTS.match(text, start, end)):
            kind, position = "RESULTS", results.end()
            if line := _LINE.match(text, position, end):
                kind, (inside, position) = "LINE", line.span(1)
        token = Token(kind, file, start, position, inside)
        previous = token.text
        if kind in ("mark", "_REGION") and (depth := depth + DEPTH.get(previous, 0)) > MAX_NESTING:
            raise token.error(f"brackets are nested more than {MAX_NESTING} deep")
        yield token
        if kind == "END":
            return


def _group_end(file: File, start: int, end: int) -> int:
    """The position after the bracket that closes the one at `start`."""
    text, depth = file.source.text, 0
    if text.endswith("dense", 0, start) and (closer := text.find(">", start, end)) > 0:  # may be very long
        return closer + 1
    for found in _BRACKETS[text[start]].finditer(text, start, end):
        depth += (found[0] in ("<", "(")) - (found[0] in (">", ")"))
        if depth > MAX_NESTING:
            raise Token("", file, *found.span()).error(f"brackets are nested more than {MAX_NESTING} deep")
        if not depth:
            return found.end()
    raise Token("", file, start, start + 1).error(f"this {text[start]!r} is never closed", "is the text cut short?")


def unquoted(text: str) -> str:
    """The content of a string, in which MLIR escapes a byte as two hex digits. A bare word stays as it is."""
    if not text.startswith('"'):
        return text
    return _ESCAPE.sub(_unescaped, text[1:-1].encode("utf-8", "surrogateescape")).decode("utf-8", "surrogateescape")


def _unescaped(found: re.Match[bytes]) -> bytes:
    code = found[1]
    return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)
