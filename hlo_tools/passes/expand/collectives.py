"""What the operations across devices come to where there is only one."""

from __future__ import annotations

from hlo_tools.analysis.devices import communicates, grid_of
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import PRED, S64, U64
from hlo_tools.passes.patterns import is_static
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.shorthands import blank, clamped_index, picked, scalars, within

RULES = Rules(forced=True)


@module_pass("single-device-collective-remover", value_preserving=False, required=True)
def remove_collectives(module: Module, *, permit: Permit) -> None:
    """If the module is for one device, make its ids 0 and work out each collective."""
    if communicates(module) and grid_of(module).size == 1:
        for computation in module.computations():
            RULES.apply(computation, permit)


@RULES.rule(ops.ReplicaId, ops.PartitionId)
def first_device(instr: Instruction, b: Builder) -> Instruction:
    """replica-id or partition-id -> 0"""
    return b.zeros(instr.array)


@RULES.rule(
    ops.AllReduce, ops.ReduceScatter, ops.AllGather, ops.AllToAll, ops.CollectiveBroadcast, ops.CollectiveReduce
)
def exchange_with_self(instr: Instruction, b: Builder) -> Instruction | None:
    """collective(x) -> x."""
    op, operands = instr.op, instr.operands
    if isinstance(op, ops.AllToAll) and not op.dimensions:
        return b.tuple_of(operands)
    if isinstance(op, ops.CollectiveBroadcast | ops.CollectiveReduce):
        operands = operands[: len(operands) - op.has_dynamic_root]
    return b.one_or_tuple(operands)


@RULES.rule(ops.CollectivePermute)
def permute_to_self(instr: Instruction[ops.CollectivePermute], b: Builder) -> Instruction | None:
    """collective-permute(x) -> x if the device sends to itself, and zeros if nothing is sent to it"""
    sources = [source for source, target in instr.op.source_target_pairs if target == 0]
    if instr.op.slice_sizes:
        return None
    if sources or is_static(instr.shape):
        return b.one_or_tuple(instr.operands) if sources else blank(b, instr.shape)
    never = b.constant(PRED, False)  # a select gives the zeros the operand's run-time sizes
    return b.one_or_tuple([b.emit(ops.Select(), never, x, blank(b, x.shape)) for x in instr.operands])


@RULES.rule(ops.RaggedAllToAll)
def copy_ragged_rows(instr: Instruction[ops.RaggedAllToAll], b: Builder) -> Instruction | None:
    """Each range of rows is copied from the input to the output, by one gather. Rows outside either are left out."""
    x, output, *extents = instr.operands
    reads, sizes, writes = (scalars(b, b.reshape(_saturated(b, y), [y.array.size])) for y in extents[:3])
    row = b.iota(ArrayShape(S64, output.array.dims[:1]), 0)
    source = b.full(row.array, -1)
    for read, size, write in zip(reads, sizes, writes, strict=True):
        offset = row - write
        origin = offset + read
        copied = within(b, offset, 0, size) & within(b, origin, 0, x.array.dims[0])
        source = select(copied, origin, source)
    written = b.broadcast(within(b, source, 0, x.array.dims[0]), output.array.dims, [0])
    return select(written, picked(b, x, 0, source), output)


def _saturated(b: Builder, x: Instruction) -> Instruction:
    return clamped_index(b, x, S64.limits[1]) if x.array.type is U64 else b.convert(x, S64)
