"""Reductions across devices as an exchange and plain arithmetic, so that a backend compiles their reducers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hlo_tools.analysis.devices import grid_of
from hlo_tools.analysis.reducers import is_sum
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import clamp, equal, select
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.ops.collectives import Reducing
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import F32, S32
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import module_pass
from hlo_tools.passes.shorthands import blank, scalars, take
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.sharding.splits import Groups

_REDUCTIONS = (ops.AllReduce, ops.ReduceScatter, ops.CollectiveReduce)


@module_pass("all-reduce-expander", required=True)
def expand_reductions(module: Module) -> None:
    """Spell out each reduction across several devices, such as `all-reduce`: collect the terms, then combine them."""
    found = [x for x in module.instructions() if isinstance(x.op, _REDUCTIONS)]
    if not found or (grid := grid_of(module)).size == 1:
        return
    for computation in dict.fromkeys(x.parent for x in found if x.parent):
        order: list[Instruction] = []
        for instr in computation.post_order():
            if instr.parent and isinstance(instr.op, _REDUCTIONS) and has_static_shapes(instr):
                expansion = _Expansion(Builder(computation, instr), instr, grid)
                computation.replace(instr, expansion.result())
                order += expansion.collects
            order.append(instr)
        # An exchange has a side effect, and those run as listed, so each takes the place of what it stands for.
        computation.reorder([x for x in dict.fromkeys([*order, *computation]) if x.parent])
        computation.reorder(computation.post_order())


class _Expansion:
    def __init__(self, b: Builder, instr: Instruction[Reducing], grid: Grid) -> None:
        from hlo_tools.runtime.distributed.groups import device_groups

        self.collects: list[Instruction] = []
        self._b, self._instr, self._grid = b, instr, grid
        self._groups: Groups = device_groups(instr.op, grid)
        self._sizes = sorted({len(group) for group in self._groups})

    def result(self) -> Instruction:
        from hlo_tools.runtime.distributed.collectives import reduces_in_pieces

        b, instr, count = self._b, self._instr, self._sizes[-1]
        if isinstance(instr.op, ops.ReduceScatter):
            parts = self._scattered(instr.op.dimensions[0])
        elif isinstance(instr.op, ops.CollectiveReduce):
            parts = self._at_roots(instr.op.has_dynamic_root)
        elif len(self._sizes) == 1 and reduces_in_pieces(count, instr.shape.nbytes):
            parts = self._in_pieces()
        else:
            parts = list(map(self._combined, self._collect(instr.operands, scatters=False)))
        return b.one_or_tuple(parts)

    def _scattered(self, along: int) -> list[Instruction]:
        from hlo_tools.runtime.distributed.collectives import check_group_size

        b, instr, count, rows = self._b, self._instr, self._sizes[-1], []
        try:
            check_group_size(instr, count)
        except UnsupportedError as error:
            raise UnsupportedError(f"reduce-scatter %{instr.name}: {error.message}", place=instr.place) from None
        for x, shard in zip(instr.operands, instr.shape.arrays(), strict=True):
            cut = b.reshape(x, (*shard.dims[:along], count, *shard.dims[along:]))
            rows.append(b.transpose(cut, [along, *(d for d in range(shard.rank + 1) if d != along)]))
        return list(map(self._combined, self._collect(rows, scatters=True)))

    def _at_roots(self, has_dynamic_root: bool) -> list[Instruction]:
        """Each total on the root of the group, and zeros on the other members."""
        b, operands = self._b, self._instr.operands
        data = operands[: len(operands) - has_dynamic_root]
        position = self._own({id: place for group in self._groups for place, id in enumerate(group)})
        roots = scalars(b, operands[-1]) if has_dynamic_root else [b.constant(S32, 0)] * len(data)
        last, parts = b.adopt(self._own_group_size() - 1), []
        for root, rows in zip(roots, self._collect(data, scatters=False), strict=True):
            is_root = b.adopt(equal(position, clamp(0, root, last)))
            total = self._combined(rows)
            parts.append(b.adopt(select(is_root, total, blank(b, total.shape))))
        return parts

    def _in_pieces(self) -> list[Instruction]:
        """Each member combines one piece and shares that, so its work and traffic do not grow with the group."""
        b, count, operands, rows = self._b, self._sizes[-1], self._instr.operands, []
        for x in operands:
            size = x.array.size
            padded = b.pad(b.reshape(x, [size]), blank(b, x.array.with_dims(())), [PadDim(0, -size % count, 0)])
            rows.append(b.reshape(padded, [count, ceil_div(size, count)]))
        totals = self._collect(list(map(self._combined, self._collect(rows, scatters=True))), scatters=False)
        return [
            b.reshape(b.slice(b.reshape(total, [total.array.size]), 0, 0, x.array.size), x.array.dims)
            for total, x in zip(totals, operands, strict=True)
        ]

    def _collect(self, operands: Sequence[Instruction], scatters: bool) -> list[Instruction]:
        from hlo_tools.runtime.distributed.collectives import COLLECT_TARGET, Rendezvous, collect_config

        shape = TupleShape(x.array.with_dims((self._sizes[-1], *x.array.dims[scatters:])) for x in operands)
        op = ops.CustomCall(COLLECT_TARGET, custom_call_has_side_effect=True)
        call = self._b.emit(op, *operands, shape=shape.without_layout())
        call.backend_config = collect_config(Rendezvous.at(self._instr), self._groups, scatters)
        self.collects.append(call)
        return [self._b.element(call, i) for i in range(len(operands))]

    def _combined(self, rows: Instruction) -> Instruction:
        """Where groups differ in size, each device picks the total of as many rows as its group has."""
        b, reducer = self._b, self._instr.op.to_apply
        total, *others = (_total(b, reducer, b.slice(rows, 0, 0, size)) for size in self._sizes)
        for size, other in zip(self._sizes[1:], others, strict=True):
            total = b.adopt(select(equal(self._own_group_size(), size), other, total))
        return total

    def _own_group_size(self) -> Instruction:
        return self._own({device: len(group) for group in self._groups for device in group})

    def _own(self, by_device: Mapping[int, int]) -> Instruction:
        """The running device's number in a table."""
        b = self._b
        first = b.adopt(b.emit(ops.ReplicaId()) * self._grid.partitions)
        table = b.constant(S32, [by_device.get(device, 0) for device in range(self._grid.size)])
        return take(b, table, 0, b.emit(ops.Add(), first, b.emit(ops.PartitionId())))


def _total(b: Builder, reducer: Computation, rows: Instruction) -> Instruction:
    """Combine rows as a tree of neighbours, earlier ones on the left. A sum of narrow floats is rounded only once."""
    type, (count, *dims) = rows.array.type, rows.array.dims
    if is_sum(reducer) and type.is_inexact and type.bits < F32.bits and count > 1:
        return b.convert(_total(b, scalar_computation(ops.Add(), F32), b.convert(rows, F32)), type)

    def combine(left: Instruction, right: Instruction) -> Instruction:
        return b.emit(ops.Map(to_apply=reducer, dimensions=tuple(range(left.array.rank))), left, right)

    leftovers = []
    while (count := rows.array.dims[0]) > 1:
        if count % 2:
            leftovers.append(b.slice(rows, 0, count - 1, count))
        rows = combine(b.slice(rows, 0, 0, count - 1, 2), b.slice(rows, 0, 1, count, 2))
    for leftover in reversed(leftovers):
        rows = combine(rows, leftover)
    return b.reshape(rows, dims)
