"""Putting the body of a computation in the place of the instruction that calls it."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.call_graph import reached
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.sources import with_source
from hlo_tools.passes.registry import Permit


def inline_all(module: Module, op_class: type[Op], permit: Permit) -> None:
    """Inline each instruction of an op that has one callee. Callers go first, so that nothing is copied twice."""
    work, seen, inlined = [module.entry], {module.entry}, False
    while work:
        computation = work.pop()
        if any(issubclass(found, op_class) for found in computation.op_classes()):
            inlined |= _inline_within(computation, op_class, permit)
        callees = [callee for callee in dict.fromkeys(computation.callees()) if callee not in seen]
        seen.update(callees)
        work += callees
    if inlined:
        drop_unused_computations(module)


def _inline_within(computation: Computation, op_class: type[Op], permit: Permit) -> bool:
    """Each body is listed where its caller was, which keeps a schedule, and the order of side effects."""
    stack, order, inlined = computation.post_order()[::-1], [], False
    while stack:
        instr = stack.pop()
        is_wanted = instr.parent and isinstance(instr.op, op_class) and not instr.op.callees[0].has_unknown_interface
        if is_wanted and permit(f"inline_{instr.op.opcode}", instr):
            stack += reversed(inline(instr, instr.op.callees[0], instr.operands))
            inlined = True
        else:
            order.append(instr)
    if inlined:
        computation.reorder([instr for instr in dict.fromkeys([*order, *computation]) if instr.parent])
    return inlined


def inline(caller: Instruction, callee: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
    """Replace `caller` by a copy of `callee` on the arguments, and give the new instructions in a valid order."""
    computation = caller.parent
    assert computation is not None
    copies: dict[Instruction, Instruction] = {}
    added: list[Instruction] = []
    for instr in callee.post_order():
        if isinstance(instr.op, ops.Parameter):
            new = arguments[instr.op.number]
            if new.shape is not instr.shape and any(user.op.traits & Trait.OBSERVES_LAYOUT for user in instr.users):
                added.append(new := Builder(computation, caller).emit(ops.Copy(), new, shape=instr.shape))
        else:
            added.append(new := computation.add(instr.copy([copies[operand] for operand in instr.operands])))
            new.metadata = with_source(new.metadata, caller.metadata)  # JAX's shared functions name no line
            for before in instr.control_predecessors:
                computation.add_control_edge(copies[before], new)
        copies[instr] = new
    result = copies[callee.root]
    if result.sharding is None and not isinstance(callee.root.op, ops.Parameter):
        result.sharding = caller.sharding
    if caller.has_control_edges:
        _inherit_control_edges(computation, caller, added)
    computation.replace(caller, result)
    return added


def _inherit_control_edges(computation: Computation, caller: Instruction, body: list[Instruction]) -> None:
    members = set(body)
    for instr in body:
        if members.isdisjoint(instr.operands):
            for before in caller.control_predecessors:
                computation.add_control_edge(before, instr)
        if not instr.users:
            for after in caller.control_successors:
                computation.add_control_edge(instr, after)


def drop_unused_computations(module: Module) -> None:
    used = set(reached([module.entry]))
    module.listed = [computation for computation in module.listed if computation in used]
