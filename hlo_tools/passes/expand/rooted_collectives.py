"""The collectives that have a root, as an `all-reduce`, which every backend for several devices has."""

from __future__ import annotations

from hlo_tools.analysis.devices import grid_of
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import PRED, S32
from hlo_tools.passes.expand.float_parts import clip
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.shorthands import blank, clamped_index, scalars, take
from hlo_tools.runtime.distributed.devices import Grid


@module_pass("rooted-collective-expander")
def expand_rooted_collectives(module: Module, *, permit: Permit) -> None:
    """Rewrite each `collective-broadcast` and `collective-reduce` of several devices as `all-reduce` and `select`."""
    rules, grid = Rules(forced=True), grid_of(module)

    @rules.rule(ops.CollectiveBroadcast, ops.CollectiveReduce, static_only=True)
    def reduce_on_all(instr: Instruction, b: Builder) -> Instruction:
        return _Expansion(b, instr, grid).result()

    for computation in module.computations() if grid.size > 1 else ():
        rules.apply(computation, permit)


class _Expansion:
    def __init__(
        self, b: Builder, instr: Instruction[ops.CollectiveBroadcast | ops.CollectiveReduce], grid: Grid
    ) -> None:
        from hlo_tools.runtime.distributed.groups import device_groups

        self._b, self._instr, self._grid = b, instr, grid
        self._groups = device_groups(instr.op, grid)
        self._position = self._own({id: place for group in self._groups for place, id in enumerate(group)})

    def result(self) -> Instruction:
        b, op, operands = self._b, self._instr.op, self._instr.operands
        data = operands[: len(operands) - op.has_dynamic_root]
        parts = zip(data, self._roots(len(data)), strict=True)
        return b.one_or_tuple([self._part(x, equal(self._position, root)) for x, root in parts])

    def _roots(self, count: int) -> list[Instruction]:
        """For each array, the position in the group of its root."""
        b = self._b
        if not self._instr.op.has_dynamic_root:
            return [b.constant(S32, 0)] * count
        given = self._instr.operands[-1]
        roots = b.convert(clamped_index(b, b.reshape(given, [given.array.size]), self._grid.size), S32)
        last = self._own({id: len(group) - 1 for group in self._groups for id in group})
        listed = scalars(b, clip(0, roots, last))
        return [listed[n % len(listed)] for n in range(count)]

    def _part(self, x: Instruction, is_root: Instruction) -> Instruction:
        b, op, type = self._b, self._instr.op, x.array.type
        if isinstance(op, ops.CollectiveReduce):
            return select(is_root, b.emit(self._all_reduce(op.to_apply), x), blank(b, x.shape))
        # Adding -0 changes no value, not even a zero's sign.
        nothing = -blank(b, x.shape) if type.is_inexact else blank(b, x.shape)
        adder = scalar_computation(ops.Or() if type is PRED else ops.Add(), type)
        total = b.emit(self._all_reduce(adder), select(is_root, x, nothing))
        return select(self._position >= 0, total, blank(b, x.shape))

    def _all_reduce(self, reducer: Computation) -> ops.AllReduce:
        """A device that is in no group gets one of its own."""
        members = {id for group in self._groups for id in group}
        groups = ReplicaGroups((*self._groups, *((id,) for id in range(self._grid.size) if id not in members)))
        if self._grid.partitions == 1:
            return ops.AllReduce(replica_groups=groups, to_apply=reducer)
        channel = self._instr.op.channel_id or 1
        return ops.AllReduce(replica_groups=groups, to_apply=reducer, channel_id=channel, use_global_device_ids=True)

    def _own(self, by_device: dict[int, int]) -> Instruction:
        """The running device's number in a table, or -1."""
        b, id = self._b, self._b.emit(ops.ReplicaId())
        if self._grid.partitions > 1:
            id = id * self._grid.partitions + b.emit(ops.PartitionId())
        return take(b, b.constant(S32, [by_device.get(device, -1) for device in range(self._grid.size)]), 0, id)
