"""Which devices take part in a collective. Its ids count replicas, partitions or both; those given here are global."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from functools import lru_cache

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.entries import frontend_values
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.ops.collectives import Collective, Gathering, GroupCollective, Permuting, Reducing
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.sharding.splits import Groups

_PAIRS_NAME = "_xla_send_recv_source_target_pairs"
_PAIR = r"\{(\d{1,9}),(\d{1,9})\}"


class Mode(enum.Enum):
    """What the ids in a collective's groups or pairs stand for."""

    REPLICAS = enum.auto()  # within each partition
    PARTITIONS = enum.auto()  # within each replica
    WHOLE_REPLICAS = enum.auto()  # each with all its partitions
    DEVICES = enum.auto()


def mode_of(op: Collective | ops.Transfer, grid: Grid) -> Mode:
    if isinstance(op, ops.Transfer):  # most have a channel, even between replicas
        return Mode.PARTITIONS if op.channel_id and grid.partitions > 1 else Mode.REPLICAS
    if op.channel_id is None:
        return Mode.REPLICAS
    if isinstance(op, Reducing | Gathering):
        return Mode.DEVICES if op.use_global_device_ids else Mode.WHOLE_REPLICAS
    return Mode.PARTITIONS


def id_count(mode: Mode, grid: Grid) -> int:
    return {Mode.PARTITIONS: grid.partitions, Mode.DEVICES: grid.size}.get(mode, grid.replicas)


def device_groups(op: GroupCollective, grid: Grid) -> Groups:
    """The members of each group, in the order in which they contribute."""
    mode = mode_of(op, grid)
    return global_ids(op.replica_groups.groups or (tuple(range(id_count(mode, grid))),), mode, grid)


@lru_cache(256)
def global_ids(groups: Groups, mode: Mode, grid: Grid) -> Groups:
    count, width = id_count(mode, grid), grid.partitions
    if (highest := max((id for group in groups for id in group), default=0)) >= count:
        raise UnsupportedError(f"it needs {highest + 1} devices, but runs on {count}")
    match mode:
        case Mode.REPLICAS:
            return tuple(tuple(r * width + p for r in group) for group in groups for p in range(width))
        case Mode.PARTITIONS:
            return tuple(tuple(r * width + p for p in group) for group in groups for r in range(grid.replicas))
        case Mode.WHOLE_REPLICAS:
            return tuple(tuple(r * width + p for r in group for p in range(width)) for group in groups)
    return groups


@lru_cache(4096)
def group_with(device: int, groups: Groups) -> Sequence[int]:
    """Empty if the device is in none."""
    return next((group for group in groups if device in group), ())


def listed_pairs(instr: Instruction) -> Groups | None:
    """The sources and targets of a permute, a send or a recv, if it names any."""
    if isinstance(instr.op, Permuting):
        return instr.op.source_target_pairs
    if (written := frontend_values(instr.frontend_attributes).get(_PAIRS_NAME)) is None:
        return None
    found = re.match(rf"\{{((?:{_PAIR},?)*)\}}", "".join(written.split()))
    pairs = tuple((int(source), int(target)) for source, target in re.findall(_PAIR, found[1] if found else ""))
    if not found or any(len(set(ends)) < len(pairs) for ends in zip(*pairs, strict=True)):
        hint = "write them as {{0,1},{1,2}}, with no source and no target twice"
        raise HloError(f"{_PAIRS_NAME} of %{instr.name} is not a list of pairs", place=instr.place, hint=hint)
    return pairs
