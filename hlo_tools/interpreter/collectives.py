"""Operations across devices. The runtime moves the arrays, and a start does all the work of its done."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlo_tools.interpreter.combiners import Reducer, tree_reduce
from hlo_tools.interpreter.control import with_context
from hlo_tools.interpreter.rules import PreparedRule, Run, Value, evaluates, flatten, one_or_tuple, prepares, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.ops.collectives import Reducing
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed.collectives import (
    MOVING_OPS,
    Rendezvous,
    check_group_size,
    cut,
    joined,
    members,
    mover,
    reduces_in_pieces,
)
from hlo_tools.runtime.feeds import host_transfer

_STARTS = (ops.AllGatherStart, ops.CollectivePermuteStart)


@prepares(*(cls for cls in MOVING_OPS if cls not in _STARTS))
def prepare_move(instr: Instruction) -> PreparedRule:
    if transfer := host_transfer(instr):
        return lambda run, *operands: unflatten(instr.shape, iter(transfer(flatten(operands), run.feeds)))
    move = mover(instr)
    return lambda run, *operands: unflatten(instr.shape, iter(move(run.device, flatten(operands))))


@prepares(*_STARTS)
def prepare_start(instr: Instruction) -> PreparedRule:
    move = mover(instr)

    def start(run: Run, *operands: Value) -> Value:
        sent = operands[0] if getattr(instr.op, "slice_sizes", ()) else one_or_tuple(operands)
        return with_context(instr, sent, unflatten(instr.shape.at((1,)), iter(move(run.device, flatten(operands)))))

    return start


@prepares(ops.AllReduce, ops.AllReduceStart, ops.ReduceScatter, ops.CollectiveReduce)
def prepare_reduction(instr: Instruction[Reducing]) -> PreparedRule:
    """Every member combines the same values in the same order, that of the group, so all get the same bits."""
    op, at = instr.op, Rendezvous.at(instr)
    is_static = not any(x.array.dynamic for x in instr.operands)

    def totals(run: Run, stacks: Sequence[Array]) -> list[Array]:
        if len(stacks[0]) == 1:
            return [x[0, ...] for x in stacks]
        load, combine, store = Reducer.of(run, op.to_apply)
        return [store(tree_reduce(combine, load([x])))[0] for x in stacks]

    def reduce(run: Run, *operands: Array) -> Value:
        device, group = run.device, members(op, run.device)
        check_group_size(instr, count := len(group))
        if isinstance(op, ops.ReduceScatter):
            pieces = at.exchange(device, group, cut(operands, count, op.dimensions[0]))
            return one_or_tuple(totals(run, joined(pieces, np.stack)))
        if isinstance(op, ops.CollectiveReduce):
            data = operands[: len(operands) - op.has_dynamic_root]
            roots = np.clip(operands[-1], 0, count - 1) if op.has_dynamic_root else [0] * len(data)
            found = zip(roots, totals(run, at.gather(device, group, data)), strict=True)
            return one_or_tuple([x if group[root] == device.id else np.zeros_like(x) for root, x in found])
        if not (is_static and reduces_in_pieces(count, instr.shape.nbytes)):
            return one_or_tuple(totals(run, at.gather(device, group, operands)))
        own = totals(run, at.scatter(device, group, [_in_rows(x, count) for x in operands]))
        wholes = zip(at.gather(device, group, own), operands, strict=True)
        return one_or_tuple([whole.ravel()[: x.size].reshape(x.shape) for whole, x in wholes])

    return reduce


def _in_rows(x: Array, count: int) -> Array:
    """The elements in so many rows, with the first again as padding."""
    flat = x.ravel()
    if missing := -x.size % count:
        flat = np.concatenate([flat, flat[:1].repeat(missing)])
    return flat.reshape(count, flat.size // count)


@evaluates(ops.AllReduceDone, ops.AllGatherDone, ops.CollectivePermuteDone)
def finish(op: Op, started: Value) -> Value:
    return started if isinstance(op, ops.AllReduceDone) else started[1]
