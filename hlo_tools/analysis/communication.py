"""Who takes part in a collective operation, and how much each of them sends.

For groups of n and operands of b bytes, a device sends 2b(n - 1)/n in an all-reduce, b(n - 1)/n in a reduce-scatter or
an all-to-all, b(n - 1) in an all-gather, and b in a permute, a broadcast or a send.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hlo_tools.analysis.call_graph import reached
from hlo_tools.analysis.cost import executions
from hlo_tools.analysis.tiles import dense_bytes
from hlo_tools.analysis.trip_counts import expected_trips
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.ops.collectives import Collective, Gathering, GroupCollective, Permuting, Reducing
from hlo_tools.ir.shapes import TupleShape


class Exchange(NamedTuple):
    """One execution, as one device sees it."""

    groups: tuple[tuple[int, ...], ...]  # as listed; for a permute, its pairs
    group_size: int
    operand_bytes: int
    sent_bytes: int  # by an algorithm that sends the least, such as a ring


def exchanges(module: Module) -> Iterator[tuple[Instruction, int, Exchange]]:
    """Each collective and each send, with how often it runs. A fusion may hold some."""
    for computation, times in executions(module.entry).items():
        for instr in post_order(computation, lambda x: x.op.calls if isinstance(x.op, ops.Fusion) else ()):
            if isinstance(instr.op, Collective | ops.Send):
                yield instr, times, exchange(module, instr)


def open_ended_loops(module: Module, senders: Iterable[Instruction]) -> list[Instruction]:
    """The loops of unknown length that hold any of these instructions, however deep."""
    holders, loops = {x.parent for x in senders}, []
    for computation in reached([module.entry]):
        for instr in computation:
            if not holders.isdisjoint(instr.op.callees):
                holders.add(computation)
                if isinstance(instr.op, ops.While) and expected_trips(instr) is None:
                    loops.append(instr)
    return loops


def exchange(module: Module, instr: Instruction) -> Exchange:
    op = instr.op
    is_in_place = isinstance(op, ops.RaggedAllToAll | ops.Send) or (isinstance(op, Permuting) and op.slice_sizes)
    given = sum(dense_bytes(x.shape) for x in (instr.operands[:1] if is_in_place else instr.operands))
    if not isinstance(op, GroupCollective):
        pairs = op.source_target_pairs if isinstance(op, Permuting) else ()
        stays = isinstance(op, Permuting) and all(source == target for source, target in pairs)
        return Exchange(pairs, 2, given, 0 if stays else given)
    size = _group_size(module, instr, given)
    if isinstance(op, Gathering):
        sent = given * (size - 1)
    elif isinstance(op, ops.CollectiveBroadcast | ops.CollectiveReduce):
        sent = given * (size > 1)
    else:  # an all-reduce is a reduce-scatter and then an all-gather
        sent = given * (size - 1) * (2 if isinstance(op, ops.AllReduce | ops.AllReduceStart) else 1) // size
    return Exchange(op.replica_groups.groups, size, given, sent)


def _group_size(module: Module, instr: Instruction[GroupCollective], given: int) -> int:
    """The shapes tell it where they can, since a header need not say how many devices there are."""
    op, result = instr.op, instr.shape
    if isinstance(op, ops.AllGatherStart) and isinstance(result, TupleShape):
        result = result.elements[1]
    if isinstance(op, Gathering | ops.ReduceScatter) and given and dense_bytes(result):
        return max(dense_bytes(result) // given, given // dense_bytes(result))
    listed = max(map(len, op.replica_groups.groups), default=0)
    if op.channel_id is None:
        return listed or module.replica_count
    if isinstance(op, Reducing | Gathering) and not op.use_global_device_ids:
        return (listed or module.replica_count) * module.num_partitions
    return listed or module.num_partitions
