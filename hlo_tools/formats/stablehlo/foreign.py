"""Passing over the operations of other dialects, whose syntax may be anything.

One that stands beside the functions is dropped. One in a function keeps its name, and is an error if that is read.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlo_tools.formats.limits import MAX_NESTING
from hlo_tools.formats.stablehlo.lexer import DEPTH, File, Token, tokens
from hlo_tools.formats.stablehlo.pretty import OWN_DIALECTS, canonical_name, has_foreign_syntax

_PIECE = re.compile(r'"(?:[^"\\\n]|\\.)*+"|//[^\n]*+|[(){}\[\]]|[\n\r]|\b(?=func\.func\b)')
_NEXT_STATEMENT = re.compile(r'\s*+(?:[%}#^]|//|\{-#|"?[a-z_]\w*+\.\w|(?:func|module|return|call)\s|\Z)')
_CONSTANT_GLOBAL = re.compile(r'\w+\.global (?:p\w+ )?(@(?:[\w$.\-]++|"[^"]*+"))')


def without_foreign_operations(file: File, start: int, end: int) -> Iterator[Token]:
    """The tokens of a part of a file. It notes where the immutable globals are, which functions may load."""
    text, stream, name = file.source.text, tokens(file, start, end), ""
    owners = ["builtin.module"]  # of each open bracket: the operation whose region it opens, if it opens one
    while token := next(stream, None):
        if owners[-1] and token.type in ("NAME", "QUOTED_NAME"):
            name = canonical_name(token.text.strip('"'))
            if owners[-1] == "builtin.module" and name.partition(".")[0] not in OWN_DIALECTS:
                after = _statement_end(text, token.end)
                if found := _CONSTANT_GLOBAL.match(text, token.start):
                    file.globals[found[1][1:].strip('"')] = found.end(), after
                stream = tokens(file, after, end)
                continue
            if token.type == "NAME" and has_foreign_syntax(name):
                stream = tokens(file, _statement_end(text, token.end), end)
        if (step := DEPTH.get(token.text, 0)) > 0:
            if len(owners) > MAX_NESTING:  # each new stream counts from 0
                raise token.error(f"brackets are nested more than {MAX_NESTING} deep")
            owners.append(name if token.type == "_REGION" else "")
        elif step and len(owners) > 1:
            name = owners.pop() or name
        yield token


def _statement_end(text: str, position: int) -> int:
    """Outside brackets, where a line starts with another statement, or where the module is closed."""
    depth = 0
    for piece in _PIECE.finditer(text, position):
        depth += DEPTH.get(piece[0], 0)
        if depth < 0 or (not depth and not piece[0].strip() and _NEXT_STATEMENT.match(text, piece.start())):
            return piece.start()
    return len(text)
