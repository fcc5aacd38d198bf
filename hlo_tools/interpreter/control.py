"""Constants, tuples, tokens, calls, loops and feeds. An asynchronous call runs when it is awaited."""

from __future__ import annotations

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.interpreter import dynamic
from hlo_tools.interpreter.rules import (
    PreparedRule,
    Run,
    Value,
    evaluates,
    executes,
    flatten,
    one_or_tuple,
    prepares,
    unflatten,
)
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.ir.types import Array


@prepares(ops.Constant)
def prepare_constant(instr: Instruction[ops.Constant]) -> PreparedRule:
    value = _value_of(instr.op.literal)
    return lambda run: value


def _value_of(literal: Literal) -> Value:
    if isinstance(literal.data, tuple):
        return tuple(map(_value_of, literal.data))
    if literal.data is None and literal.shape.arrays():
        raise HloError("it was elided as {...}, so its values are unknown")
    return literal.array() if literal.shape.arrays() else None


def zeros(shape: Shape) -> Value:
    return unflatten(shape, (np.zeros(dynamic.bounded(leaf.dims), leaf.type.dtype) for leaf in shape.arrays()))


def with_context(instr: Instruction, *parts: Value) -> Value:
    """The tuple of an operation in flight: the parts that mean something here, then zeros."""
    assert isinstance(instr.shape, TupleShape)
    return (*parts, *map(zeros, instr.shape.elements[len(parts) :]))


@evaluates(ops.Tuple)
def make_tuple(op: ops.Tuple, *elements: Value) -> Value:
    return elements


@evaluates(ops.GetTupleElement)
def get_tuple_element(op: ops.GetTupleElement, elements: Value) -> Value:
    return elements[op.index]


@evaluates(ops.Copy, ops.OptBarrier, ops.Domain, ops.AddDependency)
def pass_on(op: Op, value: Value, *tokens: Value) -> Value:
    return value


@evaluates(ops.AfterAll)
def after_all(op: ops.AfterAll, *tokens: Value) -> None:
    return None


@executes(ops.Call, ops.Fusion)
def call(instr: Instruction[ops.Call | ops.Fusion], run: Run, *operands: Value) -> Value:
    return run.call(instr.op.callees[0], *operands)


@executes(ops.Map)
def map_elements(instr: Instruction[ops.Map], run: Run, *operands: Array) -> Array:
    return run.apply(instr.op.to_apply, *operands)[0]


@executes(ops.While)
def loop(instr: Instruction[ops.While], run: Run, state: Value) -> Value:
    while run.call(instr.op.condition, state):
        run.device.checkpoint()
        state = run.call(instr.op.body, state)
    return state


@executes(ops.Conditional)
def conditional(instr: Instruction[ops.Conditional], run: Run, selector: Array, *operands: Value) -> Value:
    chosen = branch_taken(selector, len(operands))
    return run.call(instr.op.branch_computations[chosen], operands[chosen])


def branch_taken(selector: Array, branches: int) -> int:
    """True takes the first branch, and an index that is out of range the last."""
    chosen = int(not selector) if selector.dtype == bool else int(selector)
    return chosen if 0 <= chosen < branches else branches - 1


@executes(ops.Scan)
def scan(instr: Instruction[ops.Scan], run: Run, *operands: Array) -> Value:
    op, (along,) = instr.op, instr.op.dimensions
    count = len(operands) - op.num_carries
    inputs, carries = [np.moveaxis(x, along, 0) for x in operands[:count]], list(operands[count:])
    stacked = instr.shape.arrays()[: -op.num_carries or None]
    steps: list[list[Array]] = []
    for position in range(len(inputs[0]))[:: -1 if op.is_reverse else 1]:
        results = flatten(run.call(op.to_apply, *(x[position, ...] for x in inputs), *carries))
        steps.append(results[: len(stacked)])
        carries = results[len(stacked) :]
    if steps:
        outputs = [np.stack(parts, along) for parts in zip(*steps[:: -1 if op.is_reverse else 1], strict=True)]
    else:
        outputs = [zeros(x.with_dims((*x.dims[:along], 0, *x.dims[along + 1 :]))) for x in stacked]
    return one_or_tuple(outputs + carries)


@executes(ops.CopyStart)
def copy_start(instr: Instruction[ops.CopyStart], run: Run, value: Value) -> Value:
    return with_context(instr, value, value)


@evaluates(ops.CopyDone)
def copy_done(op: ops.CopyDone, copying: Value) -> Value:
    return copying[0]


@executes(ops.AsyncStart)
def async_start(instr: Instruction[ops.AsyncStart], run: Run, *operands: Value) -> Value:
    return with_context(instr, operands)


@executes(ops.AsyncUpdate)
def async_update(instr: Instruction[ops.AsyncUpdate], run: Run, state: Value, *operands: Value) -> Value:
    return with_context(instr, state[0] + operands)


@executes(ops.AsyncDone)
def async_done(instr: Instruction[ops.AsyncDone], run: Run, state: Value) -> Value:
    start = instr.operands[0]
    while not isinstance(start.op, ops.AsyncStart):
        start = start.operands[0]
    return run.call(start.op.calls, *state[0])


@executes(ops.Infeed)
def infeed(instr: Instruction[ops.Infeed], run: Run, token: Value) -> Value:
    return unflatten(instr.shape, iter(run.feeds.take(instr.shape.at((0,)))))


@executes(ops.Outfeed)
def outfeed(instr: Instruction[ops.Outfeed], run: Run, data: Value, token: Value) -> None:
    run.feeds.put(flatten(data))
