"""Passing over the operations of other dialects that stand beside the functions, whose syntax may be anything."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlo_tools.formats.stablehlo.lexer import DEPTH, File, Token, tokens
from hlo_tools.formats.stablehlo.pretty import canonical_name

_OUR_DIALECTS = ("builtin", "func", "sdy", "stablehlo", "chlo", "mhlo")
_PIECE = re.compile(r'"(?:[^"\\\n]|\\.)*+"|//[^\n]*+|[(){}\[\]]|[\n\r]|\b(?=func\.func\b)')
_NEXT_STATEMENT = re.compile(r'\s*+(?:[%}#]|//|\{-#|"?[a-z_]\w*+\.\w|(?:func|module)\s|\Z)')
_CONSTANT_GLOBAL = re.compile(r'\w+\.global (?:p\w+ )?(@(?:[\w$.\-]++|"[^"]*+"))')


def without_foreign_operations(file: File, start: int, end: int) -> Iterator[Token]:
    """The tokens of a part of a file. It notes where the immutable globals are, which functions may load."""
    stream, in_module, last = tokens(file, start, end), [True], ""
    while token := next(stream, None):
        if in_module[-1] and token.type in ("NAME", "QUOTED_NAME"):
            last = canonical_name(token.text.strip('"'))
            if last.partition(".")[0] not in _OUR_DIALECTS:
                after = _statement_end(file.source.text, token.end)
                if found := _CONSTANT_GLOBAL.match(file.source.text, token.start):
                    file.globals[found[1][1:].strip('"')] = found.end(), after
                stream = tokens(file, after, end)
                continue
        if (step := DEPTH.get(token.text, 0)) > 0:
            in_module.append(token.type == "_REGION" and last == "builtin.module")
        elif step and len(in_module) > 1:
            in_module.pop()
        yield token


def _statement_end(text: str, position: int) -> int:
    """Outside brackets, where a line starts with another statement, or where the module is closed."""
    depth = 0
    for piece in _PIECE.finditer(text, position):
        depth += DEPTH.get(piece[0], 0)
        if depth < 0 or (not depth and not piece[0].strip() and _NEXT_STATEMENT.match(text, piece.start())):
            return piece.start()
    return len(text)
