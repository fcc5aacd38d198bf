"""The fusion pass: every instruction that computes something moves into a fusion, which becomes one kernel."""

from __future__ import annotations

from hlo_tools.analysis.accesses import stage_rows
from hlo_tools.analysis.call_graph import control_flow_callees
from hlo_tools.analysis.fusions import takes_epilogue
from hlo_tools.analysis.index_maps import REDUCTIONS
from hlo_tools.analysis.polynomials import CONTRACTED, is_horner_product
from hlo_tools.analysis.small_linalg import is_generated
from hlo_tools.analysis.thin_dots import is_marked_thin, mark_thin, streamed_operand
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FusionKind, OperandAlias
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.passes.fuse.estimates import CPU, MachineModel
from hlo_tools.passes.fuse.grouping import group_instructions
from hlo_tools.passes.fuse.groups import FusionGroup
from hlo_tools.passes.registry import module_pass


@module_pass("fusion", required=True)
def fuse(
    module: Module,
    *,
    memory_cost: int = CPU.memory_cost,
    kernel_cost: int = CPU.kernel_cost,
    row_bytes: int = CPU.row_bytes,
    parallel_rows: int = CPU.parallel_rows,
    serial_work: int = CPU.serial_work,
    copies_tiles: bool = CPU.copies_tiles,
    fills_scatters: bool = CPU.fills_scatters,
    copies_operands: bool = CPU.copies_operands,
    fuses_attention: bool = CPU.fuses_attention,
    factorises: bool = CPU.factorises,
    streams_weights: bool = CPU.streams_weights,
    generates_ffts: bool = CPU.generates_ffts,
    rounds_to_bf16: bool = CPU.rounds_to_bf16,
) -> None:
    """Group instructions into kernels, repeating a value where that costs less than storing it.

    The options describe the hardware: what a load and one more kernel cost in simple operations, how long a row fits
    in fast memory, how many rows keep the cores busy, how many elements are best left to one core, whether a GEMM
    is much quicker on operands that are in memory, whether a scatter can fill its own result, whether a wide
    concatenate can just copy its operands, whether there are kernels for attention, small LAPACK calls,
    thin dots and FFTs, and whether rounding to bf16 is cheap.
    """
    machine = MachineModel(
        memory_cost,
        kernel_cost,
        row_bytes,
        parallel_rows,
        serial_work,
        copies_tiles,
        fills_scatters,
        copies_operands,
        fuses_attention,
        factorises,
        streams_weights,
        generates_ffts,
        rounds_to_bf16,
    )
    for computation in post_order([module.entry], control_flow_callees):
        for dot in [x for x in computation if isinstance(x.op, ops.Dot)]:
            mark_thin(dot, streams_weights and streamed_operand(dot) is not None)
        groups = group_instructions(computation, machine)
        stored: dict[Instruction, Instruction] = {}
        for group in groups:
            stored.update(_outline(computation, group, stored))
        members = {member for group in groups for member in group.members}
        for old, new in stored.items():
            new.sharding = old.sharding
        computation.replace_all_uses(stored)
        for instr in reversed(computation.post_order()):
            if instr in members and instr.parent and not instr.users and instr is not computation.root:
                computation.remove(instr)


def _outline(
    computation: Computation, group: FusionGroup, stored: dict[Instruction, Instruction]
) -> dict[Instruction, Instruction]:
    """Add the group's fusion beside its members. Returns what now gives each of its outputs."""
    outer, root = Builder(computation, group.hero or group.root), group.root
    members = _without_outer_tuples(group)
    if not members:
        return {}
    if all(isinstance(member.op, ops.Reshape | ops.Copy) for member in members) and _is_plain(members):
        (source,) = members[0].operands
        return {root: outer.emit(ops.Bitcast(), stored.get(source, source), shape=root.shape, name=root.name)}
    body, operands = _body(group, members)
    is_tuple = isinstance(body.root.shape, TupleShape)
    updated = range(len(group.updated))
    aliases = tuple(OperandAlias((n,) if is_tuple else (), n) for n in updated)
    op = ops.Fusion(_kind(group), body, aliases)
    fusion = outer.emit(op, *(stored.get(x, x) for x in operands), shape=body.root.shape, name=f"{_name(group)}_fusion")
    if len(group.outputs) == 1:
        return {root: fusion}
    return {output: Builder(computation, output).element(fusion, n) for n, output in enumerate(group.outputs)}


def _without_outer_tuples(group: FusionGroup) -> list[Instruction]:
    """The members, each after its operands. Taking apart a tuple that another kernel made is no work.

    The order follows from the group's graph alone, so equal groups number their parameters alike and share a kernel.
    """
    return [
        member
        for member in post_order(group.outputs, lambda instr: [x for x in instr.operands if x in group.members])
        if not isinstance(member.op, ops.GetTupleElement) or member.operands[0] in group.members
    ]


def _is_plain(members: list[Instruction]) -> bool:
    return all(x.array.layout is None for x in (*members, *members[0].operands))


def _body(group: FusionGroup, members: list[Instruction]) -> tuple[Computation, list[Instruction]]:
    b = Builder(Computation(f"fused_{_name(group)}"))
    operands = list(group.updated)
    updated = [b.parameter(x.shape, x.name) for x in operands]
    inside = dict(zip(operands, updated, strict=True))
    for member in members:
        skipped = len(updated) if member is group.hero else 0
        for x in member.operands[skipped:]:
            # An array that gives its own updates is a second operand, so that copy insertion sees the conflict.
            if x not in inside or (skipped and inside[x] in updated):
                operands.append(x)
                inside[x] = b.parameter(x.shape, x.name)
        copy = member.copy([*updated[:skipped], *(inside[x] for x in member.operands[skipped:])])
        inside[member] = b.computation.add(copy)
        copy.backend_config = member.backend_config if is_generated(member) or is_marked_thin(member) else ""
        if member in group.rows:
            stage_rows(copy, group.rows[member])
        elif member not in group.outputs and is_horner_product(member):
            copy.backend_config = CONTRACTED  # decided here, where all its users are seen, so that every copy agrees
    results = [inside[output] for output in group.outputs]
    if isinstance(group.root.shape, TupleShape) and group.hero is None:
        parts = [b.element(results[0], n) for n in range(len(group.root.shape.elements))]
        return b.finish(b.tuple_of(parts)), operands
    return b.finish(results[0] if len(results) == 1 else b.tuple_of(results)), operands


def _name(group: FusionGroup) -> str:
    if group.row_vars is not None:
        return "attention"
    main = group.hero or next((member for member in group.members if isinstance(member.op, REDUCTIONS)), group.root)
    return str(main.op.opcode).replace("-", "_")


def _kind(group: FusionGroup) -> FusionKind:
    if group.hero is not None and takes_epilogue(group.hero):
        return FusionKind.OUTPUT
    return FusionKind.INPUT if group.has_reductions or group.hero else FusionKind.LOOP
