"""Several f32 divisions by one divisor, as in a softmax, from one reciprocal.

Let `r` be `1 / y` and `q` be `x * r`, each rounded. Then `q + (x - q * y) * r`, by two FMAs, is the correctly rounded
quotient (Markstein's correction), if nothing overflows or underflows. One branch tests that for all the divisions.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from hlo_tools.backend.gpu.transforms.effects import is_arithmetic, is_load
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import (
    BOOL,
    FLOAT,
    I32,
    Assign,
    Block,
    ControlFlow,
    Expression,
    If,
    Statement,
    Type,
    Value,
    blocks_of,
    operands_of,
)

_FEWEST = 4  # divisions that repay the reciprocal
# Binary exponents within which the quotient is normal, and the remainder is a multiple of the least subnormal.
_DIVISOR_RANGE, _DIVIDEND_RANGE = 30, 90
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23


def share_reciprocals(b: LoopBuilder, block: Block) -> None:
    by_divisor: dict[Value, dict[Value, Value]] = {}
    for statement in block.statements:
        match statement:
            case Assign(result, nodes.Binary("div", x, y)) if result.type == FLOAT:
                by_divisor.setdefault(y, {})[result] = x
        for inner in blocks_of(statement) if isinstance(statement, ControlFlow) else ():
            share_reciprocals(b, inner)
    for divisor, dividends in by_divisor.items():
        if len(dividends) >= _FEWEST:
            _divide_together(b, block, dividends, divisor)


def _divide_together(b: LoopBuilder, block: Block, dividends: dict[Value, Value], divisor: Value) -> None:
    """`dividends` has the one of each quotient. What uses a quotient moves behind the last division, if it can."""
    places = [n for n, x in enumerate(block.statements) if isinstance(x, Assign) and x.result in dividends]
    between = slice(places[0], places[-1] + 1)
    before, after, late = list[Statement](), list[Statement](), set(dividends)
    for statement in block.statements[between]:
        if not isinstance(statement, Assign) or not (is_arithmetic(statement) or is_load(statement)):
            return
        if late.isdisjoint(operands_of(statement.op)):
            before += [] if statement.result in dividends else [statement]
        elif statement.result in dividends:
            return
        else:
            late.add(statement.result)
            after.append(statement)
    test, quick, plain = (_Code(b, block) for _ in range(3))
    condition = test.are_in_range(list(dividends.values()), divisor)
    reciprocal = quick.add(nodes.Binary("div", b.constant(FLOAT, 1), divisor))
    negated = quick.add(nodes.Unary("neg", divisor))
    then = quick.yielding([quick.quotient(x, negated, reciprocal) for x in dividends.values()])
    otherwise = plain.yielding([plain.add(nodes.Binary("div", x, divisor)) for x in dividends.values()])
    block.statements[between] = [*before, *test.statements, If(condition, then, otherwise, tuple(dividends)), *after]


class _Code:
    """New statements for a block that the builder has closed, or for a branch in it."""

    def __init__(self, b: LoopBuilder, around: Block) -> None:
        self._b, self._depth = b, around.depth + 1
        self.statements: list[Statement] = []

    def add(self, op: Expression, type: Type = FLOAT) -> Value:
        result = self._b.new_value(type)
        self.statements.append(Assign(result, op))
        return result

    def yielding(self, values: Sequence[Value]) -> Block:
        return Block(self._b, self._depth, self._depth, self.statements, tuple(values), is_open=False)

    def quotient(self, x: Value, negated_divisor: Value, reciprocal: Value) -> Value:
        estimate = self.add(nodes.Binary("mul", x, reciprocal))
        return self.add(nodes.Fma(self.add(nodes.Fma(estimate, negated_divisor, x)), reciprocal, estimate))

    def are_in_range(self, dividends: Sequence[Value], divisor: Value) -> Value:
        """The divisor must be positive. A dividend may also be +0, as the masked elements of a softmax are."""
        b, one = self._b, self._b.constant(I32, 1)
        # With the sign as their lowest bit, magnitudes are ordered as unsigned integers. Less one, +0 comes last.
        keys = [self._integer("rotl", self.add(nodes.Convert("bitcast", x), I32), one) for x in dividends]
        greatest = reduce(partial(self._integer, "umax"), keys)
        least = reduce(partial(self._integer, "umin"), [self._integer("sub", key, one) for key in keys])
        low, high = ((_EXPONENT_BIAS + n) << _MANTISSA_BITS + 1 for n in (-_DIVIDEND_RANGE, _DIVIDEND_RANGE))
        tests = [
            nodes.Compare("ogt", divisor, b.constant(FLOAT, 2.0**-_DIVISOR_RANGE)),
            nodes.Compare("olt", divisor, b.constant(FLOAT, 2.0**_DIVISOR_RANGE)),
            nodes.Compare("uge", least, b.constant(I32, low)),
            nodes.Compare("ult", greatest, b.constant(I32, high)),
        ]
        return reduce(partial(self._integer, "and"), [self.add(test, BOOL) for test in tests])

    def _integer(self, name: nodes.BinaryName, x: Value, y: Value) -> Value:
        return self.add(nodes.Binary(name, x, y), x.type)
