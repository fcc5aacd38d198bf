"""Rewrites of instructions that StableHLO has only in a narrower form."""

from __future__ import annotations

from hlo_tools.analysis.devices import grid_of
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import C64, C128, F32, F64, PRED, S32, S64, ElementType
from hlo_tools.passes.shorthands import stack


def list_all_to_all_groups(module: Module) -> None:
    """StableHLO's all-to-all says into how many pieces it cuts, so "all devices" will not do for a group."""
    found = [x for x in module.instructions() if isinstance(x.op, ops.AllToAll) and not x.op.replica_groups.groups]
    grid = grid_of(module) if found else None
    for instr in found:
        assert grid and instr.parent is not None
        group = tuple(range(grid.replicas if instr.op.channel_id is None else grid.partitions))
        instr.parent.update(instr, op=instr.op.replace(replica_groups=ReplicaGroups((group,))))


def exchanges_tuple(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.AllToAll) and not instr.op.dimensions


def exchange_stacked(instr: Instruction, b: Builder) -> Instruction:
    """all-to-all(x, y) -> the rows of all-to-all(stack(x, y))"""
    rows = b.emit(instr.op.replace(dimensions=(0,)), stack(b, instr.operands, 0))
    rows.frontend_attributes = instr.frontend_attributes
    return b.tuple_of([b.reshape(b.slice(rows, 0, n, n + 1), x.array.dims) for n, x in enumerate(instr.operands)])


def convolves_two_types(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.Convolution) and len({x.array.type for x in instr.operands[:2]}) > 1


def convolve_in_one_type(instr: Instruction, b: Builder) -> Instruction:
    """convolution(x, y) -> convolution(convert(x), convert(y))"""
    type = _common_type([x.array.type for x in instr.operands[:2]])
    return b.computation.add(instr.copy([*(b.convert(x, type) for x in instr.operands[:2]), *instr.operands[2:]]))


def _common_type(types: list[ElementType]) -> ElementType:
    """One that holds the values of both, as far as any does."""
    if len(numbers := [type for type in types if type is not PRED]) == 1 and numbers[0].bits >= 16:
        return numbers[0]
    if not any(type.is_inexact for type in types):
        return S32 if all(type.bits < 32 or type is S32 for type in types) else S64
    is_wide = any(type.real.bits > (32 if type.is_inexact else 16) for type in types)
    if any(type.is_complex for type in types):
        return C128 if is_wide else C64
    return F64 if is_wide else F32
