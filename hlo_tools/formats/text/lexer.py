"""Cutting HLO text into the coarse tokens that grammars/hlo.lark declares."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlo_tools.errors import HloError
from hlo_tools.formats.limits import MAX_NESTING

COMMENT = r"/\*.*?\*/|//[^\n]*+"
SPACE = rf"\s*+(?:(?:{COMMENT})\s*+)*+"
STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
NAME = r"[^\0-@\[-^`{-\x7f][^\0-,/:-@\[-^`{-\x7f]*+"  # [A-Za-z_][\w.-]*, and any character beyond ASCII
_LAYOUT_START = r"\s*+(?=\{\s*+[\d:}])"  # any other brace after a shape opens a computation
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.DOTALL | re.ASCII)


class TextError(HloError):
    """A fault at an offset. Readers of a piece count from its start, and their callers shift the error."""

    def __init__(self, message: str, start: int = 0, end: int | None = None, *, hint: str | None = None) -> None:
        super().__init__(message, hint=hint)
        self.start, self.end = start, start + 1 if end is None else end

    def shifted(self, offset: int) -> TextError:
        return TextError(self.message, self.start + offset, self.end + offset, hint=self.hint)


def too_deep(things: str, position: int) -> TextError:
    return TextError(f"{things} are nested more than {MAX_NESTING} deep", position)


class Token:
    """`name` is the word that a token starts with, if any; `value` is the rest, and begins at `value_start`."""

    __slots__ = ("end", "name", "start", "type", "value", "value_start")

    def __init__(self, type: str, start: int, end: int, name: str = "", value: str = "", value_start: int = 0) -> None:
        self.type, self.start, self.end = type, start, end
        self.name, self.value, self.value_start = name, value, value_start

    def error(self, message: str, hint: str | None = None) -> TextError:
        return TextError(message, self.start, self.end, hint=hint)


class PlainInstruction(Token):
    """`name = f32[4] negate(x)` as one token, which spares the parser two of three. Errors point at its name."""

    __slots__ = ("call", "shape")

    def __init__(self, found: re.Match[str]) -> None:
        root, name, shape, opcode, operands = found.groups("")
        _, _, (self.start, self.end), (shape_start, shape_end), (call_start, _), (first, last) = found.regs
        self.type, self.name, self.value, self.value_start = "PLAIN", name, root, 0
        self.shape = Token("SHAPE", shape_start, shape_end, "", shape, shape_start)
        self.call = Token("CALL", call_start, last + 1, opcode, operands, first)


def _nested(opener: str, closer: str, depth: int) -> str:
    inner = f"|{_nested(opener, closer, depth - 1)}" if depth > 1 else ""
    return rf'\{opener}(?:[^\{opener}\{closer}"/]++|{STRING}|{COMMENT}|/(?!\*){inner})*+\{closer}'


skip_space = pattern(SPACE).match
_SHALLOW_GROUP = pattern("|".join(_nested(opener, closer, 3) for opener, closer in _CLOSERS.items()))
_BRACKET = pattern(rf'[(){{}}\[\]]|{STRING}|{COMMENT}|"|/\*')
_ARRAY_SHAPE = pattern(rf"[a-z]\w*+\[[^\]\[(){{}}]*+\](?P<layout>{_LAYOUT_START})?")
_VALUE_WORD = pattern(rf'{STRING}|(?:[^\s,"/(){{}}\[\]]|/(?![/*]))++')
_MESH_TAIL = pattern(r"(?:\s*+,\s*+device_ids=\((?:[^()]|\([^()]*+\))*+\))?\s*+\{[^{}]*+\}")
_ATTRIBUTE = rf",{SPACE}(?P<ATTRIBUTE>{NAME})={SPACE}"
_TARGET = rf"(?P<root>ROOT\b{SPACE})?%?(?P<TARGET>{NAME}){SPACE}="
_OUTSIDE = pattern(
    rf"{SPACE}(?:{_ATTRIBUTE}|HloModule\s{SPACE}%?(?P<HEADER>{NAME}):?"
    r"|(?P<TABLE>FileNames|FunctionNames|FileLocations|StackFrames)(?![\w.\-])"
    rf'|(?P<ROW>\d++){SPACE}(?=["{{])|(?P<entry>ENTRY\b{SPACE})?%?(?P<OPEN>{NAME}){SPACE}(?=[({{]))'
)
_INSIDE = pattern(
    rf"{SPACE}(?:{_ATTRIBUTE}|(?P<SHAPE>(?=[a-z]\w*+\[|\(|b\())|(?P<CALL>{NAME})\s*+(?=\()|{_TARGET}|(?P<CLOSE>\}}))"
)
_PLAIN = pattern(
    r"\s*+(?:(ROOT) )?%?+(?!ROOT\b)([A-Za-z_][\w.\-]*+) = ([a-z]\w*+\[[\d,]*+\](?:\{[\d,]*+\})?) "
    r'(?!b\()([a-z][a-z\-]*+)\(([^()"/]*+)\)'
)
_ARROW = pattern(rf"{SPACE}->{SPACE}")
_STRAY = pattern(r"[\w.%\-]{1,40}|.")
_BODY_START = pattern(rf"{SPACE}(?:{_TARGET}|(?P<unnamed>(?=[a-z]\w*+\[|\()))")


def after_space(text: str, position: int) -> int:
    found = skip_space(text, position)
    assert found
    return found.end()


def group_end(text: str, start: int) -> int:
    """The position after the bracket that closes the one at `start`."""
    if found := _SHALLOW_GROUP.match(text, start):
        return found.end()
    opened: list[int] = []
    for found in _BRACKET.finditer(text, start):
        if found[0] in ('"', "/*"):
            thing = "comment" if found[0] == "/*" else "string"
            raise TextError(f"this {thing} never ends", found.start(), hint="is the text cut short?")
        if found[0] in _CLOSERS:
            opened.append(found.start())
            if len(opened) > 2 * MAX_NESTING:  # room for an array's braces inside the deepest tuple
                raise too_deep("brackets", found.start())
        elif found[0] in ")]}":
            if found[0] != _CLOSERS[text[opened[-1]]]:
                break
            opened.pop()
            if not opened:
                return found.end()
    bracket = text[opened[-1]]
    raise TextError(f"this {bracket!r} is never closed", opened[-1], hint=f"add the missing {_CLOSERS[bracket]!r}")


def shape_end(text: str, start: int) -> int:
    """The position after the shape at `start`, or `start` itself if there is none."""
    if found := _ARRAY_SHAPE.match(text, start):
        return group_end(text, found.end()) if found.lastgroup else found.end()
    if text.startswith(("(", "b("), start):
        return group_end(text, start + (text[start] == "b"))
    return start


def value_end(text: str, start: int) -> int:
    """The position after a value: words, strings and brackets with no space between, up to a closing brace."""
    end = start
    while end < len(text):
        if text[end] == "{":
            return group_end(text, end)
        if text[end] in "([":
            end = group_end(text, end)
        elif found := _VALUE_WORD.match(text, end):
            end = found.end()
        elif text[end] == '"':
            raise TextError("this string never ends", end, hint="is the text cut short?")
        else:
            break
    return end


def _attribute(text: str, found: re.Match[str]) -> Token:
    name, start = found["ATTRIBUTE"], found.end()
    end = value_end(text, start)
    if end == start:
        raise TextError(f"{name} has no value", *found.span("ATTRIBUTE"))
    # The two values that have a space inside.
    if name == "replica_groups" and (tail := _MESH_TAIL.match(text, end)):
        end = tail.end()
    elif name == "literal" and text[start] != "(":
        end = value_end(text, after_space(text, end))
    return Token("ATTRIBUTE", found.start("ATTRIBUTE"), end, name, text[start:end], start)


def _opening_end(text: str, position: int) -> int:
    """The position after a computation's brace. The signature before it only repeats what the body says."""
    if text[position] == "(":
        position = group_end(text, position)
        if not (arrow := _ARROW.match(text, position)) or shape_end(text, arrow.end()) == arrow.end():
            raise TextError("expected '->' and the result's shape after the parameters", after_space(text, position))
        position = after_space(text, shape_end(text, arrow.end()))
    if not text.startswith("{", position):
        raise TextError("expected '{' to open the computation", position)
    return position + 1


def starts_with_instruction(text: str, position: int) -> bool:
    return bool(_BODY_START.match(text, position))


def tokens(text: str, position: int, end: int, *, inside: bool) -> Iterator[Token]:
    """The tokens of a module or, with `inside`, of a body. The last is the end, or what fits no token."""
    if inside and (found := _BODY_START.match(text, position, end)) and found.lastgroup == "unnamed":
        yield Token("TARGET", found.end(), found.end())
    while True:
        if inside and (found := _PLAIN.match(text, position, end)):
            position = found.end()
            yield PlainInstruction(found)
            continue
        if not (found := (_INSIDE if inside else _OUTSIDE).match(text, position, end)):
            break
        kind, position = found.lastgroup or "", found.end()
        start, name = found.start(kind), found[kind]
        if kind == "ATTRIBUTE":
            token = _attribute(text, found)
        elif kind == "TARGET":
            token = Token(kind, start, start + len(name), name, "ROOT" if found["root"] else "")
            yield token
            continue
        elif kind == "SHAPE":
            stop = shape_end(text, start)
            if stop == start:
                raise TextError("this shape's '[' is never closed", start, hint="a shape looks like f32[2,3]")
            token = Token(kind, start, stop, "", text[start:stop], start)
        elif kind == "CALL":
            stop = group_end(text, position)
            token = Token(kind, start, stop, name, text[position + 1 : stop - 1], position + 1)
        elif kind == "ROW":
            stop = value_end(text, position)
            token = Token(kind, start, stop, name, text[position:stop], position)
        elif kind == "OPEN":
            token, inside = Token(kind, start, _opening_end(text, position), name, found["entry"] or ""), True
        else:
            token, inside = Token(kind, start, position, name), False
        position = token.end
        yield token
    position = after_space(text, position)
    stray = _STRAY.match(text, position, end)
    yield Token("STRAY", position, stray.end()) if stray else Token("$END", end, end)
