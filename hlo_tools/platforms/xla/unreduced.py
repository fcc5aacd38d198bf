"""Summing `unreduced` values before XLA gets them without Shardy.

XLA's partitioner leaves the terms of such a value apart, and relies on Shardy to have put an all-reduce wherever the
sum is needed. Given the annotation alone, it takes one term for the sum.
"""

from __future__ import annotations

import itertools

import numpy as np

from hlo_tools.analysis.annotations import crossing, marker
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sharded_shapes import leaf_tilings, sharding_from, tiling_of
from hlo_tools.ir.sharding_annotations import CONSTRAINT, ENTER, LEAVE
from hlo_tools.ir.types import PRED
from hlo_tools.sharding.sharding import Sharding
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

_REMARK = "XLA sums unreduced values only under Shardy, so it gets a module in which each is summed at once"


def is_unreduced(instr: Instruction) -> bool:
    return instr.sharding is not None and instr.sharding.is_partly("unreduced")


def sum_unreduced(module: Module) -> list[str]:
    """Edit a global module so that each such value is replicated instead. Give a remark if there was one."""
    if not (unreduced := list(filter(is_unreduced, module.instructions()))):
        return []
    devices = module.num_partitions
    cuts = {x: crossing(x, devices) for x in module.instructions() if marker(x) in (ENTER, LEAVE) and x.shape.is_array}
    for instr in unreduced:
        assert instr.sharding
        tilings = leaf_tilings(instr.sharding, instr.shape, devices)
        instr.sharding = sharding_from([x and Tiling(x.splits, x.manual, None, x.device) for x in tilings], instr.shape)
    used = (getattr(instr.op, "channel_id", None) or 0 for instr in module.instructions())
    channels = itertools.count(max(used) + 1)
    for boundary, cut in cuts.items():
        if cut.unreduced.is_whole:
            continue
        if marker(boundary) == LEAVE:
            _sum_before(boundary, cut.unreduced, module.replica_count, next(channels))
        else:
            _keep_first_term(boundary, cut)
    module.name_uniquely()
    return [_REMARK]


def _sum_before(leave: Instruction, along: Split, replicas: int, channel: int) -> None:
    """The local results of a manual region are the terms."""
    assert leave.parent
    (term,), b = leave.operands, Builder(leave.parent, leave)
    firsts = range(0, replicas * along.devices, along.devices)
    groups = along.groups(_inner_tiling(term, along.devices).manual)
    op = ops.AllReduce(
        to_apply=scalar_computation(ops.Or() if term.array.type is PRED else ops.Add(), term.array.type),
        replica_groups=ReplicaGroups(tuple(tuple(first + x for x in group) for first in firsts for group in groups)),
        channel_id=channel,
        use_global_device_ids=True,
    )
    total = b.emit(op, term)
    total.sharding = term.sharding
    leave.parent.update(
        leave, operands=[_marked(b, CONSTRAINT, total, total.array, _inner_tiling(term, along.devices))]
    )


def _keep_first_term(enter: Instruction, cut: Tiling) -> None:
    """In a manual region one device gets the sum, and the others zeros.

    XLA takes no `partition-id` in a partly manual region, so a flag for each device enters beside the value.
    """
    assert enter.parent
    b, along, inner = Builder(enter.parent, enter), cut.unreduced, _inner_tiling(enter, cut.devices)
    flags = b.constant(PRED, np.arange(along.count) == 0)
    flags = _marked(b, CONSTRAINT, flags, flags.array, Tiling([along], cut.manual))
    is_first = b.reshape(_marked(b, ENTER, flags, ArrayShape(PRED, [1]), inner.unsplit(1)), ())
    total = _marked(b, ENTER, enter.operands[0], enter.array, inner)
    term = b.emit(ops.Select(), b.broadcast(is_first, enter.array.dims), total, b.zeros(enter.array))
    enter.parent.replace(enter, term)


def _inner_tiling(instr: Instruction, devices: int) -> Tiling:
    stated = instr.sharding and tiling_of(instr.sharding, instr.shape, devices)
    return stated or Tiling.fully_manual(instr.array.rank, devices)


def _marked(b: Builder, target: str, x: Instruction, shape: ArrayShape, tiling: Tiling) -> Instruction:
    instr = b.emit(ops.CustomCall(target), x, shape=shape)
    instr.sharding = Sharding.of(tiling)
    return instr
