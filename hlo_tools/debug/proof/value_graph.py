"""Hash-consing of values and functions, so that whatever two modules compute alike is one object.

Making a value also folds scalar constants and unrolls short loops, which is what gives a loop's trip count.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from hlo_tools.debug.proof.evaluation import Constants, is_cheap_constant
from hlo_tools.debug.proof.time_limit import TimeLimit
from hlo_tools.debug.proof.values import Function, Loop, Value, Variable
from hlo_tools.ir import ops
from hlo_tools.ir.graph import post_order
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.ir.types import PRED, ElementType

_MAX_UNROLLED_VALUES = 20_000


class ValueGraph:
    """With `sees_nan_bits`, x + y and y + x are two values for floats, since they may give different NaNs."""

    def __init__(self, limit: TimeLimit, max_trips: int = 1, *, sees_nan_bits: bool = False) -> None:
        self.limit = limit
        self.constants = Constants(limit)
        self._max_trips, self._sees_nan_bits = max_trips, sees_nan_bits
        self._values: dict[Hashable, Value] = {}
        self._functions: dict[Hashable, Function] = {}
        self._unrolled: dict[Value, list[Value] | None] = {}

    def make(
        self,
        op: Op,
        operands: tuple[Value, ...],
        shape: Shape,
        detail: Hashable = None,
        name: str | None = None,
    ) -> Value:
        commutes = op.traits & Trait.COMMUTATIVE and detail is None and self._commutes(op, shape.type)
        key = op, operands[::-1] if commutes and operands[0].serial > operands[1].serial else operands, shape, detail
        if (found := self._values.get(key)) is None:
            self.limit.check()
            value = Value(op, operands, shape, detail, name)
            value.is_constant = is_cheap_constant(value)
            found = self._values[key] = value if detail is not None else self._simplified(value)
        return found

    def inferred(self, op: Op, *operands: Value) -> Value:
        return self.make(op, operands, op.infer(*(x.shape for x in operands)))

    def remade(self, x: Value, operands: tuple[Value, ...]) -> Value:
        return x if operands == x.operands else self.make(x.op, operands, x.shape, x.detail, x.name)

    def variable(self, scope: int, position: int, shape: Shape) -> Value:
        return self.make(Variable(scope, position), (), shape, detail=())

    def literal(self, literal: Literal) -> Value:
        return self.make(ops.Constant(literal), (), literal.shape)

    def scalar(self, type: ElementType, number: int) -> Value:
        return self.literal(Literal.of(type, number))

    def select(self, predicate: Value, x: Value, y: Value) -> Value:
        return self.make(ops.Select(), (predicate, x, y), x.shape)

    def parts(self, whole: Value) -> list[Value]:
        if isinstance(whole.shape, ArrayShape):
            return [whole]
        shapes = enumerate(whole.shape.elements)
        return [self.make(ops.GetTupleElement(n), (whole,), shape, name=whole.name) for n, shape in shapes]

    def function(self, parameters: Sequence[Value], results: Sequence[Value], has_effect: bool = False) -> Function:
        key = tuple(parameters), tuple(results), has_effect
        if key not in self._functions:
            self._functions[key] = Function(*key)
        return self._functions[key]

    def apply(
        self, function: Function, arguments: Iterable[Value], results: Sequence[Value] | None = None
    ) -> list[Value]:
        """All the function's results, or some of them. Arguments beyond its parameters are ignored."""
        images = dict(zip(function.parameters, arguments, strict=False))
        for x in function.values if results is None else post_order(results, lambda y: y.operands):
            if x not in images:
                images[x] = self.remade(x, tuple([images[operand] for operand in x.operands]))
        return [images[x] for x in (function.results if results is None else results)]

    def _commutes(self, op: Op, type: ElementType) -> bool:
        return op.commutes(type) and not (type.is_inexact and self._sees_nan_bits)

    def _simplified(self, x: Value) -> Value:
        op, shape = x.op, x.shape
        if type(op) is ops.Constant or type(shape) is not ArrayShape:
            return x
        if not shape.size and type(op) is not ops.GetTupleElement:
            return self.literal(Literal(shape, b""))
        if shape.size == 1 and (elements := self.constants.of(x)) is not None:
            return self.literal(Literal.from_array(np.asarray(elements)))
        match op, x.operands:
            case ops.Select(), [predicate, on_true, on_false] if on_true is on_false or _truth(predicate) is not None:
                return on_true if _truth(predicate) else on_false
            case ops.And(), _:
                return next((operand for operand in x.operands if _truth(operand) is False), x)
            case ops.GetTupleElement(slot), [loop] if type(loop.op) is Loop:
                return self._final_state(loop, slot) or x
        return x

    def _final_state(self, loop: Value, slot: int) -> Value | None:
        body = loop.op.body
        if body.results[slot] is body.parameters[slot]:
            return loop.operands[slot]
        if loop not in self._unrolled:
            self._unrolled[loop] = self._unroll(loop)
        state = self._unrolled[loop]
        return state[slot] if state else None

    def _unroll(self, loop: Value) -> list[Value] | None:
        """Run the body until the condition is surely false, and pick the first state that ends the loop."""
        tests = self._tests(loop)
        if tests is None or len(tests) * len(loop.op.body.values) > _MAX_UNROLLED_VALUES:
            return None
        states = [list(loop.operands)]
        for _ in tests:
            states.append(self.apply(loop.op.body, states[-1]))
        final = states.pop()
        for test, state in zip(tests[::-1], states[::-1], strict=True):
            final = [self.select(test, *pair) for pair in zip(final, state, strict=True)]
        return final

    def _tests(self, loop: Value) -> list[Value] | None:
        """The condition before each iteration that may run, if those are few. Only the slots that it needs are run."""
        condition, body = loop.op.condition, loop.op.body
        tested = condition.parameters_read(condition.results)
        needed = post_order(tested, lambda slot: body.parameters_read([body.results[slot]]))
        state, tests = list(loop.operands), list[Value]()
        while _truth(test := self.apply(condition, state)[0]) is not False:
            if len(tests) == self._max_trips or not any(state[slot].is_constant for slot in tested):
                return None
            tests.append(test)
            for slot, value in zip(needed, self.apply(body, state, [body.results[n] for n in needed]), strict=True):
                state[slot] = value
        return tests


def _truth(x: Value) -> bool | None:
    """The value of a constant pred with one element."""
    if type(x.op) is not ops.Constant or x.detail is not None or x.array.type is not PRED or x.array.size != 1:
        return None
    return bool(x.op.literal.array().item())
