"""Loops for a `map` or `reduce` whose function is more than scalar arithmetic, and so fits in no kernel."""

from __future__ import annotations

import math

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.expand.maps import is_scalar_arithmetic
from hlo_tools.passes.rewriting import rule_pass
from hlo_tools.passes.shorthands import counted_loop, parts_of, put, take

RULES = rule_pass(
    "element-loop-expander",
    "Rewrite each `map` and `reduce` whose function has loops or arrays as a `while` that calls it on each element.",
    forced=True,
    required=True,
)


@RULES.rule(ops.Map, static_only=True)
def map_to_loop(instr: Instruction[ops.Map], b: Builder) -> Instruction | None:
    """result[i] = f(x[i], y[i])"""
    function, size = instr.op.to_apply, instr.array.size
    if is_scalar_arithmetic(function):
        return None

    def step(b: Builder, i: Instruction, results: list[Instruction], inputs: list[Instruction]) -> list[Instruction]:
        return [put(b, results[0], 0, i, b.emit(ops.Call(function), *(take(b, x, 0, i) for x in inputs)))]

    inputs = [b.reshape(x, [size]) for x in instr.operands]
    (result,) = counted_loop(b, "map", size, [b.zeros(instr.array.with_dims([size]))], inputs, step)
    return b.reshape(result, instr.array.dims)


@RULES.rule(ops.Reduce, static_only=True)
def reduce_to_loop(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """result[i % n] = f(result[i % n], x[i]), with the reduced dimensions of x moved to the front"""
    op, count, whole = instr.op, len(instr.operands) // 2, instr.operands[0].array
    if is_scalar_arithmetic(op.to_apply):
        return None
    dims = instr.shape.arrays()[0].dims
    order, size = sorted(range(whole.rank), key=lambda d: d not in op.dimensions), math.prod(dims)

    def step(b: Builder, i: Instruction, results: list[Instruction], inputs: list[Instruction]) -> list[Instruction]:
        place = i % size
        arguments = [*(take(b, x, 0, place) for x in results), *(take(b, x, 0, i) for x in inputs)]
        combined = parts_of(b, b.emit(ops.Call(op.to_apply), *arguments))
        return [put(b, x, 0, place, value) for x, value in zip(results, combined, strict=True)]

    inputs = [b.reshape(b.transpose(x, order), [whole.size]) for x in instr.operands[:count]]
    initial = [b.broadcast(x, [size]) for x in instr.operands[count:]]
    return b.one_or_tuple([b.reshape(x, dims) for x in counted_loop(b, "reduce", whole.size, initial, inputs, step)])
