"""Merging launches. A launch costs a microsecond or two, which is longer than a small kernel runs.

So consecutive small operations become one launch. Those that are independent get blocks of their own (horizontal
fusion). Tiny ones that depend on each other run in one block, with barriers between them, and so does a whole loop or
conditional of tiny kernels. Each kernel keeps its schedule and its code, so no result changes.

`operations` says what may be merged, `groups` decides what is, and `emit` builds the launch.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from hlo_tools.backend.buffers.assignment import BufferAssignment
from hlo_tools.backend.emit.kernel import NamedKernel
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.merging.emit import emit_group
from hlo_tools.backend.gpu.merging.groups import find_groups
from hlo_tools.backend.gpu.merging.operations import Operations
from hlo_tools.backend.interface import MergedLaunch, Unit
from hlo_tools.ir.graph import Computation, Instruction


def merge_launches(
    entry: Computation, kernels: Mapping[Instruction, NamedKernel], buffers: BufferAssignment, device: GpuModel
) -> list[MergedLaunch]:
    """Groups that run the same kernels on their buffers in the same way share a unit."""
    operations, merged = Operations(kernels, buffers, device), []
    units: dict[Hashable, Unit] = {}
    users: dict[Hashable, list[Instruction]] = {}
    for group in find_groups(entry, operations):
        members, key = [operation.instr for operation in group.members], group.key()
        users.setdefault(key, []).extend(members)
        if key not in units:
            units[key] = Unit(f"merged{len(units)}", emit_group(group, operations), users[key], 0, 0, {})
        writes = {x for chain in group.chains for x in chain.footprint.writes}
        written = {x for x in group.buffers if operations.memory_of([x]) <= writes}
        merged.append(MergedLaunch(units[key], members, list(group.buffers), written, group.members[0].may_pause))
    return merged
