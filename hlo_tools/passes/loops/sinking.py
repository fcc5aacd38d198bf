"""Moving constants from a loop's state into its body and condition, where other passes can see them."""

from __future__ import annotations

from functools import partial

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.loops import state
from hlo_tools.passes.loops.callers import Claim, elements_read, visit
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.registry import Permit, module_pass


@module_pass("while-loop-constant-sinking")
def sink_constants(module: Module, *, permit: Permit) -> None:
    """Copy into a loop the constants, iotas and broadcasts of them that its state carries unchanged."""
    visit(module, ops.While, permit, sink)


def sink(loop: Loop, claim: Claim, *, only_scalars: bool = False) -> None:
    """The slots stay, unread, for `simplify-while-loops` to drop."""
    if not state.has_slots(loop):
        return
    constants = {
        slot: value for slot, value in _constant_slots(loop).items() if not only_scalars or value.array.size == 1
    }
    used = _slots_in_use(loop)
    stand_ins = {slot: partial(_copy, value) for slot, value in constants.items() if slot in used}
    if stand_ins and claim("sink_constant"):
        state.substitute(state.holders(loop), stand_ins)


def _constant_slots(loop: Loop) -> dict[int, Instruction]:
    invariant, following = state.invariant_slots(loop), state.written_parts(loop.op.body.root)
    return {
        slot: value
        for slot, value in state.written_parts(loop.operands[0]).items()
        if (key := constant_key(value))
        and (slot in invariant or (slot in following and constant_key(following[slot]) == key))
    }


def _slots_in_use(loop: Loop) -> set[int]:
    """Those that are read for more than to be handed on."""
    in_condition, in_body, _ = state.holders(loop)
    root = loop.op.body.root
    readers = [x for x in in_body.users if isinstance(x.op, ops.GetTupleElement)]
    return elements_read(in_condition) | elements_read(loop) | {x.op.index for x in readers if x.users.keys() - {root}}


def constant_key(value: Instruction) -> tuple[object, ...] | None:
    """For an array that is made from nothing, what tells it from others. An elided constant cannot be copied."""
    source = value.operands[0] if isinstance(value.op, ops.Broadcast) else value
    is_known = isinstance(source.op, ops.Constant) and source.op.literal.stored_bytes is not None
    if not is_known and not isinstance(source.op, ops.Iota):
        return None
    return value.op, value.shape.without_layout(), source.op, source.shape.without_layout()


def _copy(value: Instruction, b: Builder, holder: Instruction) -> Instruction:
    return b.computation.add(value.copy([b.computation.add(source.copy([])) for source in value.operands]))
