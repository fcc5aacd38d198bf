"""Copying the body of a finished function into one that is being built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import Assign, Block, Function, Stack, Statement, Value


def inline(b: LoopBuilder, function: Function, arguments: Sequence[Value], given: Mapping[type, Value]) -> None:
    """`given` has the values of some operations that take no operands, such as `ThreadId`.

    Each statement stays where it is. In particular no load is hoisted, since the caller may store to its address.
    """
    copier = _Copier(b, given)
    copier.values.update(zip(function.parameters, arguments, strict=True))
    statements = copier.statements(function.body)
    b.current_block.statements += statements


class _Copier:
    def __init__(self, b: LoopBuilder, given: Mapping[type, Value]) -> None:
        self._b, self._given = b, given
        self.values: dict[Value, Value] = {}

    def statements(self, block: Block) -> list[Statement]:
        copies = []
        for statement in block.statements:
            if isinstance(statement, Assign) and type(statement.op) in self._given:
                self.values[statement.result] = self._given[type(statement.op)]
            elif isinstance(statement, Assign) and isinstance(statement.op, Stack):
                self.values[statement.result] = self._b.stack(statement.op.nbytes)
            else:
                copies.append(self._copy(statement))
        return copies

    def _copy(self, old: Any) -> Any:
        """Of a statement, an operation or any of their fields."""
        if isinstance(old, Value):
            if old.constant is None and old not in self.values:
                self.values[old] = self._b.new_value(old.type)
            return self.values.get(old, old)
        if isinstance(old, Block):
            statements, outer = self.statements(old), self._b.current_block.depth
            depths = outer + old.depth, outer + old.branch_depth
            return Block(self._b, *depths, statements, self._copy(old.yields), is_open=False)
        if isinstance(old, tuple):
            return getattr(old, "_make", tuple)(map(self._copy, old))
        return old
