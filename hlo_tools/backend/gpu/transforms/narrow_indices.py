"""Index arithmetic in 32 bits, where a range analysis shows that it fits. In 64 bits it takes several instructions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import (
    I32,
    I64,
    Assign,
    Block,
    ControlFlow,
    Expression,
    For,
    Statement,
    Type,
    Value,
    blocks_of,
    operands_of,
    walk,
)

_Table = dict[str, Callable[[int, int], int]]
# Each takes its extremes where its operands take theirs. The unsigned ones need operands that are not negative.
_SIGNED: _Table = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "smin": min, "smax": max}
_UNSIGNED: _Table = {"udiv": operator.floordiv, "lshr": operator.rshift, "umin": min}


class _Range(NamedTuple):
    """Of an integer taken as signed. Both ends belong to it."""

    low: int
    high: int

    def fits(self, type: Type) -> bool:
        limit = 1 << type.bits - 1
        return -limit <= self.low and self.high < limit


def narrow_indices(b: LoopBuilder, blocks: int, threads: int) -> None:
    body, ranges = b.current_block, _Ranges(blocks, threads)
    narrowed, wide = set[Value](), set(body.yields)
    for statement in walk(body):
        ranges.define(statement)
        if isinstance(statement, Assign) and ranges.allow_32_bits(*statement):
            narrowed.add(statement.result)
        else:
            wide.update(_uses(statement))
    _Narrower(b, ranges, narrowed, wide).block(body, {})


def _uses(statement: Statement) -> list[Value]:
    if not isinstance(statement, ControlFlow):
        return operands_of(statement.op if isinstance(statement, Assign) else statement)
    initial = () if isinstance(statement, nodes.If) else statement.initial
    yielded = [x for block in blocks_of(statement) for x in block.yields]
    return [*(x for x in statement if isinstance(x, Value)), *initial, *yielded]


class _Ranges:
    def __init__(self, blocks: int, threads: int) -> None:
        self._blocks, self._threads = blocks, threads
        self._known: dict[Value, _Range] = {}

    def __getitem__(self, x: Value) -> _Range:
        if isinstance(x.constant, int):
            return _Range(x.constant, x.constant)
        return self._known.get(x) or _Range(-(2 ** (x.type.bits - 1)), 2 ** (x.type.bits - 1) - 1)

    def define(self, statement: Statement) -> None:
        if isinstance(statement, For):
            low = self[statement.start].low
            self._known[statement.counter] = _Range(low, max(low, self[statement.stop].high - 1))
        elif isinstance(statement, Assign) and statement.result.type in (I32, I64):
            found = self._range_of(statement.op)
            if found and found.fits(statement.result.type):
                self._known[statement.result] = found

    def allow_32_bits(self, result: Value, op: Expression) -> bool:
        if not isinstance(op, nodes.Binary | nodes.Compare) or op.x.type != I64:
            return False
        values = (op.x, op.y, result) if isinstance(op, nodes.Binary) else (op.x, op.y)
        return all(self[x].fits(I32) for x in values)

    def _range_of(self, op: Expression) -> _Range | None:
        match op:
            case nodes.BlockId():
                return _Range(0, self._blocks - 1)
            case nodes.ThreadId():
                return _Range(0, self._threads - 1)
            case nodes.Convert("sext" | "trunc" | "zext" as name, x) if x.type.bits > 1:
                return _Range(0, 2**x.type.bits - 1) if name == "zext" and self[x].low < 0 else self[x]
            case nodes.Binary(name, x, y):
                return _binary_range(name, self[x], self[y])
        return None


def _binary_range(name: str, x: _Range, y: _Range) -> _Range | None:
    if name in _UNSIGNED and (x.low < 0 or y.low < (name == "udiv") or (name == "lshr" and y.high >= 32)):
        return None
    if name == "and" and y.low >= 0:
        return _Range(0, y.high)
    if function := _SIGNED.get(name) or _UNSIGNED.get(name):
        corners = [function(left, right) for left in x for right in y]
        return _Range(min(corners), max(corners))
    return None


class _Narrower(NamedTuple):
    b: LoopBuilder
    ranges: _Ranges
    narrowed: set[Value]  # the results of the operations to rewrite
    wide: set[Value]  # the values that some other operation needs in 64 bits

    def block(self, block: Block, words: dict[Value, Value]) -> None:
        """`words` has the 32-bit form of each value that is in scope and has one."""
        old, block.statements = block.statements, []
        for statement in old:
            if isinstance(statement, Assign) and statement.result in self.narrowed:
                self._rewrite(block, words, *statement)
                continue
            block.statements.append(statement)
            match statement:
                case Assign(result, nodes.Convert("sext" | "zext", x)) if x.type == I32:
                    words[result] = x
            for inner in blocks_of(statement) if isinstance(statement, ControlFlow) else ():
                self.block(inner, dict(words))

    def _rewrite(self, block: Block, words: dict[Value, Value], result: Value, op: Expression) -> None:
        assert isinstance(op, nodes.Binary | nodes.Compare)
        op = op._replace(x=self._word(block, words, op.x), y=self._word(block, words, op.y))
        if isinstance(op, nodes.Compare):
            block.statements.append(Assign(result, op))
            return
        word = words[result] = self.b.new_value(I32)
        block.statements.append(Assign(word, op))
        if result in self.wide:
            extension = nodes.Convert("sext" if self.ranges[result].low < 0 else "zext", word)
            block.statements.append(Assign(result, extension))

    def _word(self, block: Block, words: dict[Value, Value], x: Value) -> Value:
        if x.constant is not None:
            return self.b.constant(I32, x.constant)
        if x not in words:
            words[x] = self.b.new_value(I32)
            block.statements.append(Assign(words[x], nodes.Convert("trunc", x)))
        return words[x]
