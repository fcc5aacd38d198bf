"""The shift-reduce loop that runs a parse table. It calls each rule's action as it goes, so no tree is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from hlo_tools.formats.parse_tables import Rule, load_table

END = "$END"  # the terminal that follows the last token

_Reducer = Callable[[list[Any]], Any]


class UnexpectedTerminal(Exception):
    """The grammar does not allow this token here."""


class Parser:
    """For one of the grammars. `actions` has a function for each rule, from the list of its parts to its value."""

    def __init__(self, name: str, starts: Sequence[str], actions: object) -> None:
        self.table = load_table(name, starts)
        self.states = [{x: n for symbols, n in state.items() for x in symbols.split()} for state in self.table.states]
        self.rules = [(rule.symbol, rule.size, _reducer(rule, actions)) for rule in self.table.rules]


class Parse:
    """One text, on its way through a parser."""

    def __init__(self, parser: Parser, start: str) -> None:
        first, self._last = parser.table.starts[start]
        self._states, self._rules = parser.states, parser.rules
        self._stack = [first]
        self._values: list[Any] = []

    @property
    def state(self) -> int:
        return self._stack[-1]

    @property
    def expected(self) -> dict[str, int]:
        """Its keys are the symbols that may come next."""
        return self._states[self._stack[-1]]

    def feed(self, terminal: str, token: object) -> Any:
        """Gives the value of the whole text if the terminal is END."""
        states, stack, values = self._states, self._stack, self._values
        while (action := states[stack[-1]].get(terminal)) is not None:
            if action >= 0:
                stack.append(action)
                values.append(token)
                return None
            symbol, size, reduce = self._rules[~action]
            bottom = len(values) - size
            values[bottom:] = [reduce(values[bottom:])]
            stack[bottom + 1 :] = [states[stack[bottom]][symbol]]
            if stack[-1] == self._last and terminal == END:
                return values[-1]
        raise UnexpectedTerminal


def _reducer(rule: Rule, actions: object) -> _Reducer:
    """From the values of a rule's symbols to that of the rule."""
    parts, passes_one = rule.parts, rule.passes_one
    is_spliced = any(part is not None and part < 0 for part in parts)
    if passes_one and not is_spliced and len(parts) == 1 and parts[0] is not None:
        return itemgetter(parts[0])
    action: _Reducer | None = getattr(actions, rule.action) if rule.action else None
    if action and not passes_one and parts == list(range(rule.size)):
        return action

    def reduce(values: list[Any]) -> Any:
        chosen: list[Any] = []
        for part in parts:
            if part is None or part >= 0:
                chosen.append(None if part is None else values[part])
            elif chosen:
                chosen += values[~part]
            else:  # a repetition recurses on the left, so its list grows in place
                chosen = values[~part]
        return chosen[0] if passes_one and len(chosen) == 1 else action(chosen) if action else chosen

    return reduce
