"""`rng`, and the module's random state, which becomes an ordinary value that is passed through calls and loops."""

from __future__ import annotations

import math

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import maximum, select
from hlo_tools.ir.attributes import Distribution, RngAlgorithm
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, TupleShape
from hlo_tools.ir.types import F64, PRED, U64
from hlo_tools.passes.expand.random_bits import add_128
from hlo_tools.passes.inlining import drop_unused_computations
from hlo_tools.passes.registry import module_pass
from hlo_tools.passes.shorthands import nested, parts_of, scalars, stack

_INITIAL_STATE = (0x7012395, 0)  # XLA's, low half first
_STATE = ArrayShape(U64, [2])
_DRAWS = (ops.Rng, ops.RngGetAndUpdateState)
_PASSES_STATE = (ops.Call, ops.While, ops.Conditional)

# A computation that draws, and its copy that also takes the state last and gives (result, state).
_Stateful = dict[Computation, Computation]


@module_pass("rng-expander", required=True)
def expand_random_state(module: Module) -> None:
    """Rewrite each `rng` as Philox on a 128-bit state, which starts afresh in each run. Draws stay in listed order."""
    stateful: _Stateful = {}
    for computation in module.computations():
        if any(_draws(instr, stateful) for instr in computation):
            stateful[computation] = computation if computation is module.entry else _with_state(computation, stateful)
    # A draw in a reducer or a fusion is out of reach, and must not start a second sequence.
    others = (x for x in module.instructions() if x.op.callee_fields and not isinstance(x.op, _PASSES_STATE))
    if module.entry in stateful and not any(callee in stateful for x in others for callee in x.op.callees):
        _thread(module.entry, Builder(module.entry).constant(U64, _INITIAL_STATE), stateful)
        drop_unused_computations(module)


def _draws(instr: Instruction, stateful: _Stateful) -> bool:
    op = instr.op
    return isinstance(op, _DRAWS) or (isinstance(op, _PASSES_STATE) and any(f in stateful for f in op.callees))


def _with_state(original: Computation, stateful: _Stateful) -> Computation:
    b = Builder(original.clone())
    state = _thread(b.computation, b.parameter(_STATE, "random_state"), stateful)
    return b.finish(b.tuple_of([b.computation.root, state]))


def _thread(computation: Computation, state: Instruction, stateful: _Stateful) -> Instruction:
    """Give each draw the state that the one before left, and return the last."""
    for instr in [x for x in computation.post_order() if _draws(x, stateful)]:
        b = Builder(computation, instr)
        match instr.op:
            case ops.Rng():
                result, state = _sample(b, instr, state), _advanced(b, state, instr.array.size)
            case ops.RngGetAndUpdateState(delta):
                result, state = state, _advanced(b, state, delta)
            case ops.Call(callee):
                result, state = _call(b, callee, stateful, *instr.operands, state)
            case ops.Conditional():
                result, state = _conditional(b, instr, state, stateful)
            case _:
                result, state = _loop(b, instr, state, stateful)
        computation.replace(instr, result)
    return state


def _advanced(b: Builder, state: Instruction, delta: int) -> Instruction:
    low, high = scalars(b, state)
    return stack(b, add_128(b, low, high, delta % 2**64), 0)


def _call(b: Builder, callee: Computation, stateful: _Stateful, *operands: Instruction) -> list[Instruction]:
    """The result and the next state, from the arguments and the state."""
    if callee in stateful:
        return parts_of(b, b.emit(ops.Call(stateful[callee]), *operands))
    return [b.emit(ops.Call(callee), *operands[:-1]), operands[-1]]


def _conditional(b: Builder, instr: Instruction, state: Instruction, stateful: _Stateful) -> list[Instruction]:
    operands, branches = [b.tuple_of([x, state]) for x in instr.operands[1:]], []
    for branch, operand in zip(instr.op.branch_computations, operands, strict=True):
        inner = nested(b, branch.name)
        results = _call(inner, branch, stateful, *parts_of(inner, inner.parameter(operand.shape)))
        branches.append(inner.finish(inner.tuple_of(results)))
    return parts_of(b, b.emit(ops.Conditional(tuple(branches)), instr.operands[0], *operands))


def _loop(b: Builder, instr: Instruction[ops.While], state: Instruction, stateful: _Stateful) -> list[Instruction]:
    """A condition cannot pass a state on, so it is evaluated before the loop and at the end of each trip."""

    def tested(b: Builder, value: Instruction, state: Instruction) -> Instruction:
        return b.tuple_of([value, *_call(b, instr.op.condition, stateful, value, state)])

    start = tested(b, instr.operands[0], state)
    test, body = nested(b, instr.op.condition.name), nested(b, instr.op.body.name)
    test.finish(test.element(test.parameter(start.shape), 1))
    value, _, state = parts_of(body, body.parameter(start.shape))
    body.finish(tested(body, *_call(body, instr.op.body, stateful, value, state)))
    return parts_of(b, b.emit(ops.While(test.computation, body.computation), start))[::2]


def _sample(b: Builder, instr: Instruction[ops.Rng], state: Instruction) -> Instruction:
    """Each element has one Philox block, with the key 0, as two u64."""
    result, (first, second) = instr.array, instr.operands
    seed, shape = b.concatenate([b.constant(U64, [0]), state], 0), ArrayShape(U64, [result.size, 2])
    drawn = b.emit(ops.RngBitGenerator(RngAlgorithm.PHILOX), seed, shape=TupleShape([seed.shape, shape]))
    bits = [b.reshape(b.slice(b.element(drawn, 1), 1, i, i + 1), result.dims) for i in range(2)]
    if not result.type.is_float:
        low, high = b.convert(first, U64), b.convert(second, U64)
        count = b.adopt(maximum(high - low, 1))
        value = b.adopt(bits[0] % count + low)
        return b.convert(b.adopt(value & 1) if result.type is PRED else value, result.type)
    u, v = (b.adopt(b.convert(x >> 11, F64) * 2.0**-53) for x in bits)
    offset, scale = b.convert(first, F64), b.convert(second, F64)
    if instr.op.distribution is Distribution.NORMAL:  # Box and Muller
        radius = b.emit(ops.Sqrt(), b.emit(ops.Log(), 1 - u) * -2)
        standard = b.adopt(radius * b.emit(ops.Cosine(), v * (2 * math.pi)))
        return b.convert(b.adopt(standard * scale + offset), result.type)
    width = b.emit(ops.Subtract(), scale, offset)
    value = b.convert(b.adopt(u * width + offset), result.type)
    return b.adopt(select(value < second, value, first))  # rounding may reach the limit
