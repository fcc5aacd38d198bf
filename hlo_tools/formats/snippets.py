"""Finding code in what surrounds it: log prefixes, string literals and Markdown.

Each step gives texts whose lines have the numbers that they had in the file, so errors point at what the user sees.

What stands before `ENTRY` or `func.func` is a log's prefix, apart from times and line numbers. Lines with another
prefix, such as another thread's, are passed over. Each Markdown block and each prefix is judged by itself.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlo_tools.formats.characters import plain

# How a text of MLIR starts: after any comments comes an alias, a module or a function, pretty or generic.
MLIR_START = (
    r'(?:\s++|//[^\n]*+)*+(?:[#!][\w.]++\s*+=|"?(?:builtin\.(?:module|func)|func\.func|sdy\.mesh)\b'
    r'|module\s*+(?:[@{]|attributes\b)|"(?:module|func)"\(\)|(?:func|[a-z_]++\.(?:func|global))\s++(?:[a-z]++\s++)*+@)'
)
# The same amid prose, which must not fit, so this asks for more.
MLIR_OPENING = (
    r'\bmodule (?:@\S{1,999} )?(?:attributes \{|\{\s*+(?:func[. ]|sdy\.|builtin\.))|"builtin\.module"\(\)'
    r"|\b(?:(?:func|builtin)\.)?func (?:\w++ )?@[^\s(]{1,999}\([%)]"
)

_LONGEST_PREFIX = 300
_CODE = r"(?:HloModule\s|ENTRY\s|module\s+(?:[@{]|attributes)|(?:func\.)?func\s++(?:\w++\s++)?@|#loc\d*\s*=)"
_MODULE_SIGN = rf'(?m)^[ \t\r]*+{_CODE}|HloModule\s+\S+(?:,\s*\w+=|\s*$)|"func\.func"'
_INSTRUCTION_SIGN = r"\w\[[\d,]*\]\S{0,99} [a-z\-]+\("
_TIME = r"\d+(?:[-:.,/T]\d+)+"
_LITERAL = r"""b?(?:'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?)"""
_BETWEEN_LITERALS = r"""(?:(?<=\\n['"]),(?=\n))?\s+"""  # a notebook keeps output as a list of lines
_ESCAPES = {"n": " \r", "r": "  ", "t": "  ", "\\": "\\", "'": "'", '"': '"', "/": "/"}


def snippets(text: str) -> list[str]:
    """The parts of a text that may hold modules: at least one."""
    found = [block for lines in _channels(plain(text)) for block in _blocks(_unquoted(lines))]
    if len(found) == 1:
        return found
    # Where there is a whole module, a single instruction is only a quotation from it.
    for sign in (_MODULE_SIGN, _INSTRUCTION_SIGN):
        if chosen := [snippet for snippet in found if re.search(sign, snippet)]:
            return chosen
    return [plain(text)]


def is_mlir(snippet: str) -> bool:
    """Whether MLIR comes before any HLO. Each may quote the other in a string or a comment."""
    if re.match(MLIR_START, snippet):
        return True
    if not re.search(r"func(?:\.func| @| p)", snippet):
        return False
    hlo = rf"HloModule \S+[,\r\n]|{_INSTRUCTION_SIGN}"
    signs = rf"(?<!:)//[^\n]*+|(?P<mlir>{MLIR_OPENING})|(?P<hlo>{hlo})"
    return next((found.lastgroup for found in re.finditer(signs, snippet) if found.lastgroup), None) == "mlir"


def _channels(text: str) -> Iterator[str]:
    """For each prefix that a module's lines have, those lines without it; then the lines that have none.

    Logs differ too much to list their forms. But a line with ENTRY starts with that word, so whatever stands before
    it is the prefix, and it tells apart the threads or hosts that write to one log.
    """
    for prefix in _prefixes(text):
        lines = text.split("\n")
        pairs = list(zip(map(re.compile(prefix).match, lines), lines, strict=True))
        yield "\n".join(" " * mark.end() + line[mark.end() :] if mark else "" for mark, line in pairs)
        text = "\n".join("" if mark else line for mark, line in pairs)
    yield text


def _prefixes(text: str) -> list[str]:
    """Patterns for what stands both before a line that opens a program, and before a closing brace."""
    openings = (
        *re.finditer(r"ENTRY %?[^\s({]{1,999} ?[({]", text),
        *re.finditer(r"func(?:\.func |(?<![\w.]func) @)", text),
    )
    heads = (text[max(found.start() - _LONGEST_PREFIX, 0) : found.start()].rpartition("\n")[2] for found in openings)
    opening = [_pattern(head) for head in heads if head.strip() and not re.search(r"""["'{}]|/[/*]|HloModule""", head)]
    if not opening:
        return []
    closing = set(map(_pattern, re.findall(rf"(?m)^([^{{}}\n]{{1,{_LONGEST_PREFIX}}}+)\}}", text)))
    return [pattern for pattern in dict.fromkeys(opening) if pattern in closing]


def _pattern(prefix: str) -> str:
    """Times, line numbers and the width of gaps may vary."""
    varying = r"\d+" if re.fullmatch(r"\s*\d+\W*", prefix) else _TIME
    words = (varying.join(map(re.escape, re.split(varying, word))) for word in prefix.split())
    return "[ \t]*+" + "[ \t]++".join(words)


def _unquoted(text: str) -> str:
    """A module shown as a Python or JSON string, in place of that string."""
    if "\\n" not in text or re.search(rf"(?m)^[ \t]*{_CODE}", text):
        return text
    pieces, position = [], 0
    for found in re.finditer(rf"""(?=b?['"](?:\\n| )*{_CODE}){_LITERAL}(?:{_BETWEEN_LITERALS}{_LITERAL})*""", text):
        between = text[position : found.start()]
        pieces += ["\n" * between.count("\n"), " " * (len(between) - between.rfind("\n")), _content(found[0])]
        pieces.append("\n" * found[0].count("\n"))
        position = found.end()
    return "".join(pieces) or text


def _content(literals: str) -> str:
    """What adjacent literals hold. A line break in them becomes \\r, which the numbering of lines does not count."""
    parts = (literal.removeprefix("b") for literal in re.findall(_LITERAL, literals))
    escaped = "".join(part[1:].removesuffix(part[0]) for part in parts)
    content = re.sub(r"\\(x[0-9a-f]{2}|u[0-9a-cA-CefEF][0-9a-fA-F]{3}|.)", _unescaped, escaped)
    if literals.startswith("b"):
        content = content.encode("latin-1", "replace").decode("utf-8", "surrogateescape")
    return re.sub(r'("(?:[^"\\]|\\.)*+")|//[^\r]*', lambda found: found[1] or " " * len(found[0]), content)


def _unescaped(found: re.Match[str]) -> str:
    return chr(int(found[1][1:], 16)) if len(found[1]) > 1 else _ESCAPES.get(found[1], found[0])


def _blocks(text: str) -> Iterator[str]:
    """The parts between Markdown's fences."""
    if "```" not in text and "~~~" not in text:
        yield text
        return
    lines_before = 0
    for block in re.split(r"(?m)^[ \t]*(?:`{3,}|~{3,})(?:[\w+\-]*[ \t]*$)?|`{3,}[ \t]*$", text):
        if "(" in block:  # any instruction has one
            yield "\n" * lines_before + block
        lines_before += block.count("\n")
