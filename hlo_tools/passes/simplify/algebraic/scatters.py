"""Rules that merge scatters, and updates. A scatter skips a window that is outside, and an update clamps it."""

from __future__ import annotations

from hlo_tools.analysis.reducers import commutative_op, identity_of, is_sum
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.passes.patterns import repeated_element, same_number, uniform_value
from hlo_tools.passes.rewriting import Licence, Rules
from hlo_tools.passes.shorthands import clamped_index

RULES = Rules()
rule = RULES.rule


@rule(ops.Scatter)
def drop_idle_scatter(instr: Instruction[ops.Scatter], b: Builder) -> Instruction | None:
    """scatter(x, i, 0) -> x for a sum of integers, and likewise wherever each update is the identity"""
    x, value = instr.operands[0], uniform_value(instr.operands[-1])
    if value is None or (op := commutative_op(instr.op.to_apply)) is None:
        return None
    return x if same_number(identity_of(op, x.array.type), value) else None


@rule(ops.Scatter)
def merge_scatters(instr: Instruction[ops.Scatter], b: Builder) -> Instruction | None:
    """scatter(scatter(x, i, u), i, v) -> scatter(x, i, op(u, v)) if op never rounds. An overwrite needs only v."""
    match instr.operands:
        case [Instruction(ops.Scatter() as first, [x, i, u]) as inner, j, v] if i is j and len(inner.users) == 1:
            combiner = instr.op.to_apply
            if first.replace(to_apply=combiner) != instr.op or u.array.dims != v.array.dims or inner.has_side_effect:
                return None
            if _overwrites(combiner):
                return b.emit(instr.op, x, i, v)
            op = commutative_op(combiner)
            rounds = x.array.type.is_inexact and not (
                x.array.type.is_float and isinstance(op, ops.Maximum | ops.Minimum)
            )
            if op and not rounds and op == commutative_op(first.to_apply):
                return b.emit(instr.op, x, i, b.emit(op, u, v))
    return None


@rule(ops.Add, floats_need=Licence.REROUND)
def add_into_scatter(instr: Instruction, b: Builder) -> Instruction | None:
    """x + scatter(0, i, u) -> scatter(x + 0, i, u), for a scatter that sums"""
    for x, scatter in (instr.operands, instr.operands[::-1]):
        if type(scatter.op) is ops.Scatter and len(scatter.users) == 1 and x is not scatter:
            zeros, *rest = scatter.operands
            if uniform_value(zeros) == 0 and is_sum(scatter.op.to_apply) and not scatter.has_side_effect:
                return b.emit(scatter.op, b.emit(instr.op, x, zeros), *rest)
    return None


@rule(ops.Select)
def select_within_update(instr: Instruction, b: Builder) -> Instruction | None:
    """select(p, x, dynamic-update-slice(x, u, i)) -> an update of x by select(p, its old part, u), for a single p"""
    predicate, *choices = instr.operands
    for side in (0, 1):
        updated, x = choices[side], choices[1 - side]
        if type(updated.op) is ops.DynamicUpdateSlice and updated.operands[0] is x and len(updated.users) == 1:
            if (test := repeated_element(predicate)) is None:
                return None
            _, update, *starts = updated.operands
            dims = update.array.dims
            choices[side], choices[1 - side] = update, b.emit(ops.DynamicSlice(dims), x, *starts)
            return b.emit(updated.op, x, b.emit(instr.op, b.broadcast(b.reshape(test, ()), dims), *choices), *starts)
    return None


@rule(ops.DynamicUpdateSlice)
def merge_nested_updates(instr: Instruction, b: Builder) -> Instruction | None:
    """x[i] = (x[i] with u at j) -> x[i + j] = u, where each of i and j is clamped first"""
    match instr.operands:
        case [x, Instruction(ops.DynamicUpdateSlice(), [old, u, *inner]) as part, *outer] if len(part.users) == 1:
            reads_back = isinstance(old.op, ops.DynamicSlice) and old.operands == (x, *outer)
            if not reads_back or any(start.array.rank for start in (*inner, *outer)):
                return None
            starts = [
                b.emit(ops.Add(), clamped_index(b, i, whole - size), clamped_index(b, j, size - least))
                for i, j, whole, size, least in zip(
                    outer, inner, x.array.dims, old.array.dims, u.array.dims, strict=True
                )
            ]
            return b.emit(instr.op, x, u, *starts)
    return None


def _overwrites(combiner: Computation) -> bool:
    return combiner.root is combiner.parameters[1]
