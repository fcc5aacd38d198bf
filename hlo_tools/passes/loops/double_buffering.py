"""Double buffering for stencils.

A step that computes the inside of a grid from its neighbours cannot write in place, so it fills a temporary and copies
that back. With two grids that have the same border, each step writes straight into the other one.
"""

from __future__ import annotations

from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.passes.loops import callers, state
from hlo_tools.passes.loops.callers import Claim
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.registry import Permit, module_pass

_LEAST_TRIPS = 8  # fewer do not repay the copy that makes the second grid
_MOST_INSTRUCTIONS = 200  # in the body, which is compiled twice


@module_pass("while-loop-double-buffering")
def double_buffer_loops(module: Module, *, permit: Permit, min_elements: int = 4096) -> None:
    """Where a loop with an even trip count applies a stencil to the inside of an array, alternate between two arrays.

    The stencil must write at least `min_elements`. The body then takes two steps, so that no array changes its slot.
    """

    def rewrite(loop: Loop, claim: Claim) -> None:
        body = loop.op.body
        if len(body) > _MOST_INSTRUCTIONS or body.callees() or not _stencil_slots(body, min_elements):
            return
        trips = trip_count(loop)
        if trips is None or trips < _LEAST_TRIPS or trips % 2 or loop.has_side_effect or not state.has_slots(loop):
            return
        if claim("double_buffer"):
            for slot in _stencil_slots(loop.op.body, min_elements):
                _alternate(loop, slot)
            _take_two_steps(loop)

    callers.visit(module, ops.While, permit, rewrite)


def _stencil_slots(body: Computation, min_elements: int) -> list[int]:
    parts = state.written_parts(body.root)
    return [slot for slot, x in parts.items() if _is_stencil(x, slot) and x.operands[1].array.size >= min_elements]


def _is_stencil(instr: Instruction, slot: int) -> bool:
    """Whether it replaces a fixed part of the slot, at least half, by a formula of several slices of the slot."""
    if not isinstance(instr.op, ops.DynamicUpdateSlice):
        return False
    grid, update, *starts = instr.operands
    if state.slot_read(grid) != slot or not all(isinstance(x.op, ops.Constant) for x in starts):
        return False
    formula = post_order([update], lambda x: x.operands if x.op.traits & Trait.ELEMENTWISE else ())
    slices = [x for x in formula if isinstance(x.op, ops.Slice) and x.operands[0] is grid]
    return len(slices) > 1 and len(update.users) == 1 and 2 * update.array.size >= grid.array.size


def _alternate(loop: Loop, slot: int) -> None:
    """Write into a spare array, and make the one that was read the next spare. Their borders never change."""
    body = loop.op.body
    (spare,) = state.add_slots(loop, [callers.elements_of(loop.operands[0])[slot]])
    parts = list(body.root.operands)
    grid, *others = parts[slot].operands
    body.update(parts[slot], operands=[parts[spare], *others])
    parts[spare] = grid
    callers.set_root(body, callers.new_tuple(body.root, parts))


def _take_two_steps(loop: Loop) -> None:
    body = loop.op.body
    callers.set_root(body, callers.inlined_call(Builder(body, loop), body, body.root))
    for instr in list(body):
        if instr.parent and isinstance(instr.op, ops.GetTupleElement) and isinstance(instr.operands[0].op, ops.Tuple):
            body.replace(instr, instr.operands[0].operands[instr.op.index])
    state.write_config(loop, {})  # it may state the old trip count
