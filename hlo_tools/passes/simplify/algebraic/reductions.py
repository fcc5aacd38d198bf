"""Rules for reductions and sorts."""

from __future__ import annotations

import functools
import math

from hlo_tools.analysis.dimensions import others, surviving_dimensions
from hlo_tools.analysis.ranges import holds
from hlo_tools.analysis.reducers import commutative_op, identity_of, is_idempotent, is_sum
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import PRED
from hlo_tools.passes.expand.maps import widen
from hlo_tools.passes.patterns import uniform_value
from hlo_tools.passes.rewriting import Licence, Rules

RULES = Rules()
rule = RULES.rule


@rule(ops.Reduce, ops.ReduceWindow)
def reduce_one_element(instr: Instruction, b: Builder) -> Instruction | None:
    """A reduction of one element to each result -> f(init, x). The initial value still counts: 0 + -0 is 0."""
    count, dims = len(instr.operands) // 2, instr.shape.arrays()[0].dims
    if math.prod(dims) != instr.operands[0].array.size:
        return None
    if isinstance(instr.op, ops.ReduceWindow) and any(w[:5] != (1, 1, 0, 0, 1) for w in instr.op.window):
        return None
    initial = [b.broadcast(x, dims) for x in instr.operands[count:]]
    return widen(b, instr.op.to_apply, initial + [b.reshape(x, dims) for x in instr.operands[:count]])


@rule(ops.Reduce)
def reduce_before_transpose(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """reduce(transpose(x)) -> transpose(reduce(x)), for a reducer that commutes"""
    match instr.operands:
        case [Instruction(ops.Transpose(order), [x]), initial] if commutative_op(instr.op.to_apply):
            reduced = tuple(sorted(order[d] for d in instr.op.dimensions))
            kept = [d for d in order if d not in reduced]
            return b.transpose(b.emit(instr.op.replace(dimensions=reduced), x, initial), map(sorted(kept).index, kept))
    return None


@rule(ops.Reduce)
def reduce_before_reshape(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """reduce(reshape(x)) -> reshape(reduce(x)), where the reshape only adds or drops dimensions of size 1"""
    match instr.operands:
        case [Instruction(ops.Reshape(), [x]) as reshaped, initial] if x.array.size:
            before, after = x.array.dims, reshaped.array.dims
            if [size for size in before if size > 1] == [size for size in after if size > 1]:
                source = surviving_dimensions(after, before)
                reduced = tuple(sorted(source[d] for d in instr.op.dimensions if after[d] > 1))
                return b.reshape(b.emit(instr.op.replace(dimensions=reduced), x, initial), instr.array.dims)
    return None


@rule(ops.Reduce)
def reduce_all_of_reshape(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """reduce(reshape(x)) -> reduce(x), where the reshape regroups only what is reduced"""
    match instr.operands:
        case [Instruction(ops.Reshape(), [x]) as reshaped, initial] if x.array.size and len(reshaped.users) == 1:
            source = surviving_dimensions(reshaped.array.dims, x.array.dims)
            kept = [source.get(d) for d in range(reshaped.array.rank) if d not in instr.op.dimensions]
            if None not in kept:
                op = instr.op.replace(dimensions=tuple(d for d in range(x.array.rank) if d not in kept))
                return b.reshape(b.emit(op, x, initial), instr.array.dims)
    return None


@rule(ops.Reduce)
def reduce_before_broadcast(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """reduce(broadcast(x)) -> broadcast(reduce(x)). Repeats may be reduced away only if op(x, x) is x."""
    match instr.operands:
        case [Instruction(ops.Broadcast(places), [x]) as spread, initial] if spread.array.size:
            op, reduced = instr.op, set(instr.op.dimensions)
            ignores_repeats = is_idempotent(commutative_op(op.to_apply))
            if ignores_repeats or (reduced <= set(places) and list(places) == sorted(places)):
                kept = others(spread.array.rank, *reduced)
                inner = op.replace(dimensions=tuple(i for i, d in enumerate(places) if d in reduced))
                return b.broadcast(
                    b.emit(inner, x, initial), instr.array.dims, (kept.index(d) for d in places if d in kept)
                )
    return None


@rule(ops.Reduce)
def sum_of_repeats(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """A sum of n repeats of x -> x * n + 0, which rounds once, as a wide sum does"""
    match instr.operands:
        case [Instruction(ops.Broadcast(places), [x]) as spread, initial] if (
            is_sum(instr.op.to_apply) and spread.array.size
        ):
            type, count = x.array.type, spread.array.size // instr.array.size
            if set(places) & set(instr.op.dimensions) or type is not instr.array.type or not holds(type, 0, count):
                return None
            if type is PRED or uniform_value(initial) != 0:
                return None
            total = b.emit(
                ops.Add(), b.emit(ops.Multiply(), x, b.full(x.array, count)), b.broadcast(initial, x.array.dims)
            )
            kept = others(spread.array.rank, *instr.op.dimensions)
            return b.broadcast(total, instr.array.dims, map(kept.index, places))
    return None


@rule(ops.Reduce)
def reduce_stacked_scalars(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """reduce(concatenate(x, y), v) -> op(op(v, x), y), for single elements and an op that does not round"""
    whole, op = instr.operands[0], commutative_op(instr.op.to_apply)
    if op is None or not isinstance(whole.op, ops.Concatenate) or instr.array.rank or len(whole.users) > 1:
        return None
    rounds = instr.array.type.is_inexact and not isinstance(op, ops.Maximum | ops.Minimum)
    if rounds or whole.array.type is not instr.array.type or any(x.array.size != 1 for x in whole.operands):
        return None
    return functools.reduce(lambda total, x: b.emit(op, total, b.reshape(x, ())), whole.operands, instr.operands[1])


@rule(ops.Reduce)
def reduce_before_reverse(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """reduce(reverse(x)) -> reduce(x), along the reversed dimensions, for a reducer that commutes"""
    match instr.operands:
        case [Instruction(ops.Reverse(flipped), [x]), initial] if commutative_op(instr.op.to_apply):
            return b.emit(instr.op, x, initial) if set(flipped) <= set(instr.op.dimensions) else None
    return None


@rule(ops.Reduce)
def merge_extremes(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """reduce(reduce(x)) -> reduce(x) for max and min, which never round"""
    return merge_reduces(instr, b) if isinstance(instr.op.to_apply.root.op, ops.Maximum | ops.Minimum) else None


@rule(ops.Reduce, floats_need=Licence.REROUND)
def merge_reduces(instr: Instruction[ops.Reduce], b: Builder) -> Instruction | None:
    """reduce(reduce(x)) -> reduce(x), where both apply one op and the first starts from its identity"""
    inner, op = instr.operands[0], commutative_op(instr.op.to_apply)
    if op is None or not isinstance(inner.op, ops.Reduce) or len(inner.users) > 1:
        return None
    x, initial = inner.operands
    identity, value = identity_of(op, x.array.type), uniform_value(initial)
    if commutative_op(inner.op.to_apply) != op or value is None or value != identity:
        return None
    kept = others(x.array.rank, *inner.op.dimensions)
    reduced = tuple(sorted([*inner.op.dimensions, *(kept[d] for d in instr.op.dimensions)]))
    return b.emit(instr.op.replace(dimensions=reduced), x, instr.operands[1])


@rule(ops.Sort)
def sort_one_element(instr: Instruction[ops.Sort], b: Builder) -> Instruction | None:
    """A sort along a dimension of size 1 -> its operands"""
    if instr.operands[0].array.dims[instr.op.dimensions[0]] > 1:
        return None
    return b.one_or_tuple(instr.operands)
