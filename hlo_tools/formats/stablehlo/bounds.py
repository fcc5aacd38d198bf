"""Where MLIR starts and ends, in a text that may hold a program's other output before, between and after modules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from hlo_tools.formats.snippets import MLIR_OPENING, MLIR_START
from hlo_tools.formats.stablehlo.foreign import without_foreign_operations
from hlo_tools.formats.stablehlo.lexer import DEPTH, File, Token

_OPENING = re.compile(rf"(?<!:)//[^\n]*+|(?P<start>{MLIR_OPENING})")
_FIRST_ALIAS = re.compile(r"#loc\d*+ = loc\(|^[ \t]*+[#!][\w.]++ = ", re.MULTILINE)
_GAP = re.compile(r"(?:\s++|//[^\n]*+)*+")
_NEXT_ALIAS = re.compile(r"([#!][\w.]++)\s*+=")
_STRING_END = ('"""', "'''", ')"')
# What may go on at the top of a file, and what remains of a module that a stray brace closed too early.
_MORE_CODE = re.compile(
    r"""[%^}:,)]|->|\{(?!\s*+["'][^"']*+["']:)|loc\(|(?:module|attributes|return)\b|[#!][\w.]++\s*+="""
    r'|"?(?:builtin|func|sdy|stablehlo|chlo|mhlo)\.\w|(?:func|\w++\.[\w.]++) (?:\w++ )*+@'
)


def first_start(text: str) -> int:
    """If no module is found, the parser gets the whole text, and says what is wrong."""
    return 0 if re.match(MLIR_START, text) else next_start(text, 0) or 0


def next_start(text: str, position: int) -> int | None:
    """Where the next module or function starts, with the aliases that stand before it."""
    opening = next((found for found in _OPENING.finditer(text, position) if found["start"]), None)
    if opening is None:
        return None
    return (_FIRST_ALIAS.search(text, position, opening.start()) or opening).start()


class FileTokens(Iterable[Token]):
    """The tokens from `start` that share their aliases. Once they are used up, `end` is where other text goes on."""

    def __init__(self, file: File, start: int) -> None:
        self.file, self.start, self.end = file, start, len(file.source.text)

    def __iter__(self) -> Iterator[Token]:
        depth, has_body = 0, False
        for token in without_foreign_operations(self.file, self.start, self.end):
            if token.type == "END" and depth > 0:
                raise ends_too_early(token, "a closing bracket is missing")
            depth += DEPTH.get(token.text, 0)
            has_body = has_body or token.type == "_REGION"
            may_be_last = token.text in ("}", ")") or token.type in ("LOCATION", "RESOURCES")
            yield token
            if not depth and has_body and may_be_last and self._ends(token.end):
                self.end = token.end
                yield Token("END", self.file, token.end, token.end)
                return

    def _ends(self, position: int) -> bool:
        text, gap = self.file.source.text, _GAP.match(self.file.source.text, position)
        assert gap
        if alias := _NEXT_ALIAS.match(text, gap.end()):  # each printed module counts its locations from the start
            return alias[1] in self.file.aliases and next_start(text, position) is not None
        if text[position - 1] == ")" and "// -----" in gap[0]:  # MLIR's tools split here, and forget the locations
            return True
        if text.startswith(_STRING_END, gap.end()):
            return True
        return ("\n" in gap[0] or "\r" in gap[0]) and not _MORE_CODE.match(text, gap.end())


def ends_too_early(end: Token, hint: str | None) -> Exception:
    last = max(len(end.file.source.text[: end.start].rstrip()) - 1, 0)
    return Token("", end.file, last, last + 1).error("the text ends too early", hint)
