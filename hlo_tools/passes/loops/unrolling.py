"""Replacing a loop by one copy of its body for each iteration."""

from __future__ import annotations

from hlo_tools.analysis.call_graph import instructions_under
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.passes.loops.callers import Claim, inlined_call, parent_of, visit
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.registry import Permit, module_pass

_KERNEL_SIZE = 40  # what an op that needs a kernel of its own counts as, in elementwise instructions


@module_pass("while_loop_unroller")
def unroll_loops(
    module: Module, *, permit: Permit, max_trips: int = 8, max_size: int = 300, min_elements: int = 0
) -> None:
    """Unroll loops of at most `max_trips` iterations, if the copies come to at most `max_size` instructions.

    With `min_elements`, only those whose body computes an array that large, so that fusing them saves traffic.
    """

    def unroll_if_small(loop: Loop, claim: Claim) -> None:
        trips = trip_count(loop)
        if trips is None or trips > max_trips or trips * _size(loop.op.body) > max_size:
            return
        computed = [array.size for instr in loop.op.body if _weight(instr) for array in instr.shape.arrays()]
        if max(computed, default=0) >= min_elements:
            unroll(loop, trips, claim)

    visit(module, ops.While, permit, unroll_if_small)


def unroll(loop: Loop, trips: int, claim: Claim) -> None:
    """A loop with side effects stays, since its place among the other instructions orders them."""
    if loop.has_side_effect or not claim("unroll_loop"):
        return
    b, value = Builder(parent_of(loop), loop), loop.operands[0]
    for _ in range(trips):
        value = inlined_call(b, loop.op.body, value)
    b.computation.replace(loop, value)


def _size(body: Computation) -> int:
    return sum(map(_weight, instructions_under([body])))


def _weight(instr: Instruction) -> int:
    if not instr.operands or isinstance(instr.op, ops.Tuple | ops.GetTupleElement | ops.Broadcast | ops.Reshape):
        return 0
    return 1 if instr.op.traits & (Trait.ELEMENTWISE | Trait.MOVES_DATA) else _KERNEL_SIZE
