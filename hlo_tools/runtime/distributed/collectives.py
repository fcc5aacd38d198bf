"""How each collective moves arrays between devices. Nothing here computes: a platform applies the reducers."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.ops.collectives import Gathering, GroupCollective, Permuting, Reducing
from hlo_tools.ir.shapes import TupleShape, compatible
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed import point_to_point
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.distributed.groups import device_groups, group_with
from hlo_tools.runtime.distributed.transport import Payload
from hlo_tools.sharding.splits import Groups

# From the array leaves of the operands, to which nobody may write afterwards, to those of the result.
Mover = Callable[[Device, Sequence[Array]], Sequence[Array]]
_Join = Callable[[Sequence[Array]], Array]

COLLECT_TARGET = "hlo_tools.collect"

_GATHERED_BYTES = 1 << 16  # up to this, one exchange of everything costs less than two of pieces
_DIRECT_MEMBERS, _RELAYED_BYTES = 16, 256  # a larger group sends payloads this small through its first member


class Rendezvous(NamedTuple):
    """Devices meet at collectives with equal keys, even if those are different instructions in different branches."""

    key: str
    name: str

    @staticmethod
    def at(instr: Instruction) -> Rendezvous:
        op = instr.op
        parts = [op.opcode.removesuffix("-start"), op.channel_id, getattr(op, "dimensions", ())]
        parts += [(leaf.type.name, leaf.dims) for x in instr.operands for leaf in x.shape.arrays()]
        if isinstance(op, Reducing):
            parts += sorted(x.op.opcode for x in op.to_apply)
        return Rendezvous(" ".join(map(str, parts)), f"{op.opcode} %{instr.name}")

    def exchange(self, device: Device, group: Sequence[int], payloads: Sequence[Payload]) -> list[Payload]:
        """Give each member its payload, and get one from each."""
        return device.exchange(self.among(group), self.name, dict(zip(group, payloads, strict=True)), group)

    def gather(self, device: Device, group: Sequence[int], arrays: Payload, join: _Join = np.stack) -> Payload:
        """Each array, joined with those of the other members."""
        if _is_relayed(group, sum(x.nbytes for x in arrays)):
            return self._relay(device, group, arrays, lambda payloads: [joined(payloads, join)] * len(group))
        return joined(self.exchange(device, group, [arrays] * len(group)), join)

    def scatter(self, device: Device, group: Sequence[int], arrays: Payload) -> Payload:
        """Row i of each array goes to member i, and row i of each result comes from member i."""

        def rows(arrays: Payload) -> list[Payload]:
            return [[x[i, ...] for x in arrays] for i in range(len(group))]

        if _is_relayed(group, sum(x.nbytes for x in arrays) // len(group)):
            return self._relay(
                device, group, arrays, lambda payloads: rows(joined(payloads, partial(np.stack, axis=1)))
            )
        return joined(self.exchange(device, group, rows(arrays)), np.stack)

    def _relay(
        self, device: Device, group: Sequence[int], arrays: Payload, answer: Callable[[list[Payload]], list[Payload]]
    ) -> Payload:
        """Gather to the first member, then scatter from it: two messages for each member, not one for each pair."""
        key, first = self.among(group), group[0]
        received = device.exchange(f"{key} in", self.name, {first: arrays}, group if device.id == first else ())
        answers = dict(zip(group, answer(received), strict=True)) if received else {}
        return device.exchange(f"{key} out", self.name, answers, [first])[0]

    def among(self, group: Sequence[object]) -> str:
        return f"{self.key} {hash(tuple(group))}"  # the hash of numbers is the same in every process


def _is_relayed(group: Sequence[int], nbytes: int) -> bool:
    return len(group) > _DIRECT_MEMBERS and nbytes <= _RELAYED_BYTES


def reduces_in_pieces(count: int, nbytes: int) -> bool:
    """Whether to all-reduce as reduce-scatter then all-gather, in which each member sends under twice its data."""
    return count > 2 and count * nbytes > _GATHERED_BYTES


def members(op: GroupCollective, device: Device) -> Sequence[int]:
    return group_with(device.id, device_groups(op, device.grid))


def cut(arrays: Sequence[Array], count: int, along: int) -> list[Payload]:
    """A payload for each of `count` members, with its piece of each array."""
    for x in arrays:
        if x.shape[along] % count:
            raise HloError(f"dimension {along}, of size {x.shape[along]}, cannot be cut for a group of {count}")
    return list(zip(*(np.split(x, count, along) for x in arrays), strict=True))


def joined(payloads: Sequence[Payload], join: _Join) -> list[Array]:
    try:
        return [join(parts) for parts in zip(*payloads, strict=True)]
    except ValueError:
        raise HloError("the members of a group give arrays of different run-time sizes") from None


def check_group_size(instr: Instruction, count: int) -> None:
    """Where no groups are listed, the verifier cannot know how many devices the shapes must suit."""
    if (implied := implied_group_size(instr)) not in (None, count):
        raise UnsupportedError(f"its shapes are for a group of {implied} devices, but the group has {count}")


def implied_group_size(instr: Instruction) -> int | None:
    op = instr.op
    if isinstance(op, ops.AllToAll) and not op.dimensions:
        return len(instr.operands)
    if not isinstance(op, Gathering | ops.ReduceScatter):
        return None
    sizes = sorted(
        x.dims[op.dimensions[0]] for x in (instr.operands[0].array, instr.shape.arrays()[-len(instr.operands)])
    )
    return sizes[1] // sizes[0] if sizes[0] > 0 else None


def _all_gather(instr: Instruction[Gathering], at: Rendezvous, device: Device, arrays: Sequence[Array]) -> Payload:
    group = members(instr.op, device)
    check_group_size(instr, len(group))
    return at.gather(device, group, arrays, partial(np.concatenate, axis=instr.op.dimensions[0]))


def _all_to_all(instr: Instruction[ops.AllToAll], at: Rendezvous, device: Device, arrays: Sequence[Array]) -> Payload:
    group = members(instr.op, device)
    check_group_size(instr, len(group))
    if not instr.op.dimensions:
        return [x for (x,) in at.exchange(device, group, [[x] for x in arrays])]
    (along,) = instr.op.dimensions
    return joined(at.exchange(device, group, cut(arrays, len(group), along)), partial(np.concatenate, axis=along))


def _ragged(instr: Instruction[ops.RaggedAllToAll], at: Rendezvous, device: Device, arrays: Sequence[Array]) -> Payload:
    """Each member gets as many ranges of rows, which the sender places. Rows outside an array are left out."""
    x, output, *extents = arrays
    group = members(instr.op, device)
    payloads = []
    for ranges in cut([extent.ravel() for extent in extents[:3]], len(group), 0):
        payload = []
        for source, size, target in zip(*(extent.tolist() for extent in ranges), strict=True):
            first, limit = max(0, -source, -target), min(size, len(x) - source, len(output) - target)
            if first < limit:
                payload += [np.array(target + first), x[source + first : source + limit]]
        payloads.append(payload)
    result = output.copy()
    for received in at.exchange(device, group, payloads):
        for start, rows in zip(received[::2], received[1::2], strict=True):
            result[start : start + len(rows)] = rows
    return [result]


def _broadcast(instr: Instruction, at: Rendezvous, device: Device, arrays: Sequence[Array]) -> Payload:
    """A device that is in no group gets zeros. A dynamic root is a position in the group, one for each array."""
    group, data = members(instr.op, device), arrays[: len(arrays) - instr.op.has_dynamic_root]
    if not group:
        return list(map(np.zeros_like, data))
    if not instr.op.has_dynamic_root:
        payloads = dict.fromkeys(group, data) if device.id == group[0] else {}
        return device.exchange(at.among(group), at.name, payloads, group[:1])[0]
    roots = [min(max(root, 0), len(group) - 1) for root in np.resize(arrays[-1], len(data)).tolist()]
    received = at.exchange(device, group, [data if group.index(device.id) in roots else []] * len(group))
    if not all(received[root] for root in roots):
        raise HloError("the members of a group name different roots")
    return [received[root][position] for position, root in enumerate(roots)]


def _permute(instr: Instruction[Permuting], at: Rendezvous, device: Device, arrays: Sequence[Array]) -> Payload:
    return point_to_point.permute(instr, at.among(instr.op.source_target_pairs), at.name, device, arrays)


def collect_config(at: Rendezvous, groups: Groups, scatters: bool) -> str:
    return json.dumps({"key": at.key, "name": at.name, "groups": groups, "scatters": scatters})


def _collector(instr: Instruction) -> Mover:
    """The custom call that brings together what a reducer is to combine.

    Row i of each result is from member i: its operand or, if it scatters, this member's row of that. A group that is
    smaller than others gets its last row again.
    """
    operands, results = TupleShape(x.shape for x in instr.operands).arrays(), instr.shape.arrays()
    try:
        config = json.loads(instr.backend_config)
        at, scatters = Rendezvous(str(config["key"]), str(config["name"])), bool(config["scatters"])
        groups = tuple(tuple(map(int, group)) for group in config["groups"])
        rows = max(map(len, groups))
    except (ValueError, TypeError, KeyError, OverflowError):
        raise HloError(f"the backend_config of {COLLECT_TARGET} is damaged") from None
    if not compatible(TupleShape(results), TupleShape(x.with_dims((rows, *x.dims[scatters:])) for x in operands)) or (
        scatters and any(x.dims[:1] != (len(group),) for x in operands for group in groups)
    ):
        raise HloError(f"the shapes of {COLLECT_TARGET} do not suit its groups")

    def collect(device: Device, arrays: Sequence[Array]) -> Payload:
        if not (group := group_with(device.id, groups)):
            raise HloError(f"no group holds device {device.id}")
        stacks = at.scatter(device, group, arrays) if scatters else at.gather(device, group, arrays)
        return stacks if len(group) == rows else [x.take(range(rows), 0, mode="clip") for x in stacks]

    return collect


_COLLECTIVES: dict[type[Op], Callable[..., Payload]] = {
    ops.AllGather: _all_gather,
    ops.AllGatherStart: _all_gather,
    ops.AllToAll: _all_to_all,
    ops.RaggedAllToAll: _ragged,
    ops.CollectiveBroadcast: _broadcast,
    ops.CollectivePermute: _permute,
    ops.CollectivePermuteStart: _permute,
}
_OTHERS: dict[type[Op], Callable[[Instruction], Mover]] = {
    ops.ReplicaId: lambda instr: lambda device, arrays: [np.array(device.replica, np.uint32)],
    ops.PartitionId: lambda instr: lambda device, arrays: [np.array(device.partition, np.uint32)],
    ops.Send: point_to_point.sender,
    ops.SendDone: lambda instr: lambda device, arrays: [],
    ops.Recv: point_to_point.receiver,
    ops.RecvDone: lambda instr: lambda device, arrays: device.release(int(arrays[-1])),
}
MOVING_OPS = (*_COLLECTIVES, *_OTHERS)


def is_collect(op: Op) -> bool:
    return isinstance(op, ops.CustomCall) and op.custom_call_target == COLLECT_TARGET


def reaches_others(op: Op) -> bool:
    """Whether it may send to another device, or wait for one."""
    is_transfer = isinstance(op, ops.Send | ops.Recv) and not op.is_host_transfer
    return is_transfer or is_collect(op) or type(op) in _COLLECTIVES


def mover(instr: Instruction) -> Mover:
    """For one of `MOVING_OPS` or a collect. That of a `-start` gives the result of its `-done`."""
    if is_collect(instr.op):
        return _collector(instr)
    if type(instr.op) in _OTHERS:
        return _OTHERS[type(instr.op)](instr)
    return partial(_COLLECTIVES[type(instr.op)], instr, Rendezvous.at(instr))
