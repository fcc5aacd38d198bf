"""The LALR(1) tables of the grammars. Lark builds them, which takes far longer than reading a small module does.

So each table is kept beside its grammar, and `python -m tools.write_parse_tables` renews it. Lark is imported only
if a grammar has changed since.
"""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """How to reduce the values on top of the stack to one."""

    symbol: str
    size: int
    action: str  # the name of the function that gets the parts; empty if the value is their list
    parts: list[int | None]  # n for value n, ~n for all in the list that value n is, None for an absent [optional]
    passes_one: bool  # a single part is itself the value, as in a ?rule


class ParseTable(NamedTuple):
    """It is plain data, as JSON holds it."""

    checksum: int  # of the grammar and its start rules
    starts: dict[str, list[int]]  # the first and the last state of each start rule
    marks: dict[str, str]  # the terminal of each keyword and each punctuation mark
    patterns: dict[str, str]  # of the other terminals, unless a lexer of ours makes them
    ignored: list[str]  # the patterns of white space and comments
    rules: list[Rule]
    states: list[dict[str, int]]  # for symbols, with spaces between them: n to shift to state n, ~n to reduce by rule n


def table_path(name: str) -> Path:
    """The grammars lie inside the package once it is installed, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "grammars" if (package / "grammars").exists() else package.parent / "grammars"
    return folder / f"{name}.table.json"


def load_table(name: str, starts: Sequence[str]) -> ParseTable:
    with contextlib.suppress(FileNotFoundError):
        table = ParseTable(**json.loads(table_path(name).read_bytes()))
        if table.checksum == _checksum(_grammar(name), starts):
            return table._replace(rules=list(map(Rule._make, table.rules)))
    return build_table(name, starts)


def table_text(table: ParseTable) -> str:
    """JSON, with a line for each rule and each state."""

    def text(value: object) -> str:
        return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]" if isinstance(value, list) else json.dumps(value)

    return "{\n" + ",\n".join(f'"{name}": {text(value)}' for name, value in table._asdict().items()) + "\n}\n"


def _grammar(name: str) -> str:
    return table_path(name).with_name(f"{name}.lark").read_text(encoding="utf-8")


def _checksum(grammar: str, starts: Sequence[str]) -> int:
    return zlib.crc32(" ".join([grammar, *starts]).encode())


def build_table(name: str, starts: Sequence[str]) -> ParseTable:
    """Lark's numbering differs from run to run, so states are numbered anew, in the order of a search."""
    import lark

    grammar = _grammar(name)
    parser = lark.Lark(grammar, parser="lalr", lexer="basic", start=list(starts))
    found = parser.parse_interactive("", start=starts[0]).parser_state.parse_conf.parse_table
    order = [found.start_states[start] for start in starts]
    numbers, rules, states = {state: n for n, state in enumerate(order)}, {}, []  # type: ignore[var-annotated]
    for state in order:
        symbols: dict[int, list[str]] = {}
        for symbol, (_, target) in sorted(found.states[state].items()):
            if isinstance(target, int) and target not in numbers:
                numbers[target] = len(order)
                order.append(target)
            action = numbers[target] if isinstance(target, int) else ~rules.setdefault(target, len(rules))
            symbols.setdefault(action, []).append(symbol)
        states.append({" ".join(names): action for action, names in symbols.items()})
    ends = {start: [numbers[found.start_states[start]], numbers[found.end_states[start]]] for start in starts}
    terminals = {x.name: x.pattern for x in sorted(parser.terminals, key=lambda x: x.name)}
    ignored = [terminals.pop(terminal).to_regexp() for terminal in parser.ignore_tokens]
    marks = {pattern.value: terminal for terminal, pattern in terminals.items() if pattern.type == "str"}
    patterns = {terminal: pattern.to_regexp() for terminal, pattern in terminals.items() if pattern.type != "str"}
    return ParseTable(_checksum(grammar, starts), ends, marks, patterns, ignored, list(map(_rule, rules)), states)


def _rule(rule: Any) -> Rule:
    """Lark's conventions: punctuation is left out, except in a !rule, and a _rule is spliced into its parent."""
    options, symbols = rule.options, enumerate(rule.expansion)
    parts: list[int | None] = []
    for is_absent in options.empty_indices or [False] * len(rule.expansion):
        if is_absent:
            parts.append(None)
            continue
        n, symbol = next(symbols)
        if not symbol.is_term:
            parts.append(~n if symbol.name.startswith("_") else n)
        elif options.keep_all_tokens or not symbol.filter_out:
            parts.append(n)
    name = str(rule.origin.name)
    action = "" if name.startswith("_") else str(rule.alias or name)
    return Rule(name, len(rule.expansion), action, parts, bool(options.expand1 and not rule.alias))
