"""Computing before a loop what would come out the same in each of its iterations."""

from __future__ import annotations

from hlo_tools.analysis.call_graph import instructions_under, owns_callees
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.passes.loops import state
from hlo_tools.passes.loops.callers import Claim, elements_of, parent_of, private_copy, visit
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.patterns import is_static
from hlo_tools.passes.registry import Permit, module_pass

_SMALL_BYTES = 1 << 10  # a value this small is worth keeping whatever it is made from
_SPARE_BYTES = 1 << 24  # memory that hoisting may take, however small the loop's state is

# These mark a place in the program, or belong to a partner.
_ANCHORED = (ops.Domain, ops.AddDependency, ops.CopyStart, ops.AsyncStart, ops.AfterAll, ops.OptBarrier)


@module_pass("while-loop-invariant-code-motion")
def hoist_invariants(module: Module, *, permit: Permit) -> None:
    """Move out of a loop the work that is the same in each iteration, unless storing its result would cost more."""
    visit(module, ops.While, permit, _hoist)


def _hoist(loop: Loop, claim: Claim) -> None:
    trips = trip_count(loop)
    if trips in (0, 1) or not state.has_slots(loop):
        return
    body, runs = loop.op.body, trips is not None
    if not (carried := _values_to_carry(loop, runs)) or not claim("hoist_invariants"):
        return
    carry(loop, carried if loop.op.body is body else _values_to_carry(loop, runs))


def carry(loop: Loop, values: list[Instruction]) -> None:
    """Compute these invariant values of the body before the loop, and read them from new slots."""
    body, slots = loop.op.body, state.add_slots(loop, _compute_before(loop, values))
    for instr, slot in zip(values, slots, strict=True):
        body.replace_uses(instr, state.read(Builder(body, instr), body.parameters[0], slot))
    body.remove_dead(*values)


def _compute_before(loop: Loop, values: list[Instruction]) -> list[Instruction]:
    outer, initial = parent_of(loop), elements_of(loop.operands[0])
    copies: dict[Instruction, Instruction] = {}
    for instr in post_order(values, lambda x: x.operands if state.slot_read(x) is None else ()):
        if (slot := state.slot_read(instr)) is None:
            op = instr.op.map_callees(private_copy) if owns_callees(instr.op) else instr.op
            copies[instr] = outer.add(instr.copy([copies[x] for x in instr.operands], op))
        elif initial[slot].shape is instr.shape:
            copies[instr] = initial[slot]
        else:  # a user may observe the layout
            copies[instr] = Builder(outer, instr).emit(ops.Copy(), initial[slot], shape=instr.shape)
    return [copies[value] for value in values]


def _values_to_carry(loop: Loop, runs: bool) -> list[Instruction]:
    """The invariant values that the rest of the body will read from new slots.

    Rounded arithmetic is never done both before the loop and in it, since the two results might differ in a bit.
    So what stays in the body keeps its users there too, and the choice is made again.
    """
    order, pinned = loop.op.body.post_order(), set[Instruction]()
    while True:
        sources = _invariants(order, state.invariant_slots(loop), pinned, runs)
        carried, staying = _split(loop, order, sources, runs)
        moved = post_order(carried, lambda x: x.operands)
        twice = [x for x in moved if x in staying and not _is_free(x) and _is_rounded(x)]
        if not twice:
            return carried
        pinned.update(twice)


def _invariants(
    order: list[Instruction], slots: set[int], pinned: set[Instruction], runs: bool
) -> dict[Instruction, int]:
    """The instructions that could run before the loop, each with about the number of bytes that it is made from."""
    sources: dict[Instruction, int] = {}
    for instr in order:
        if (slot := state.slot_read(instr)) is not None:
            if slot in slots:
                sources[instr] = instr.shape.nbytes
        elif instr not in pinned and all(x in sources for x in instr.operands) and _may_move(instr, runs):
            size = sum(min(sources[x], x.shape.nbytes) for x in set(instr.operands))
            # A loop that may not run at all must not come to need much memory.
            if runs or _is_free(instr) or instr.shape.nbytes <= max(size, _SPARE_BYTES):
                sources[instr] = instr.shape.nbytes if isinstance(instr.op, ops.Constant) else size
    return sources


def _may_move(instr: Instruction, runs: bool) -> bool:
    op = instr.op
    if isinstance(op, ops.Constant):
        return op.literal.is_known
    if isinstance(op, (ops.Parameter, *_ANCHORED)) or instr.has_control_edges or not is_static(instr.shape):
        return False
    inside = [x.op for x in instructions_under(op.callees)]
    if any(x.has_side_effect or x.traits & Trait.COLLECTIVE for x in (op, *inside)):
        return False
    # Other ops give some result for any operands; these may fail or never end.
    return runs or not any(isinstance(x, ops.While | ops.CustomCall) for x in (op, *inside))


def _split(
    loop: Loop, order: list[Instruction], sources: dict[Instruction, int], runs: bool
) -> tuple[list[Instruction], set[Instruction]]:
    """Walk up from the root, and stop at each invariant that is worth its memory. Also gives what stays."""
    needed = {x for x in order if not x.users and x not in sources} | {loop.op.body.root}
    carried, room = [], max(loop.shape.nbytes, _SPARE_BYTES)
    for instr in reversed(order):
        if instr not in needed:
            continue
        if instr in sources and instr.shape.nbytes <= room and _is_worth_carrying(instr, sources[instr], runs):
            carried.append(instr)
            room -= instr.shape.nbytes
        else:
            needed.update(instr.operands)
    return carried[::-1], needed.difference(carried)


def _is_worth_carrying(instr: Instruction, source_bytes: int, runs: bool) -> bool:
    if not isinstance(instr.shape, ArrayShape) or (_is_free(instr) and not _is_transposed_for_call(instr)):
        return False
    is_stored_anyway = runs and not instr.op.traits & (Trait.ELEMENTWISE | Trait.MOVES_DATA)
    return is_stored_anyway or instr.shape.nbytes <= max(source_bytes, _SMALL_BYTES)


def _is_free(instr: Instruction) -> bool:
    """Whether it is no more than index arithmetic in the kernel that uses it."""
    op = instr.op
    if not instr.operands or isinstance(op, ops.Tuple | ops.Bitcast) or state.slot_read(instr) is not None:
        return True
    return bool(op.traits & Trait.MOVES_DATA) and not isinstance(op, ops.Gather | ops.DynamicUpdateSlice)


def _is_transposed_for_call(instr: Instruction) -> bool:
    """A custom call has no kernel to do the index arithmetic in, so each iteration would store the transpose."""
    source = instr.operands[0] if isinstance(instr.op, ops.Reshape) else instr
    return isinstance(source.op, ops.Transpose) and any(isinstance(x.op, ops.CustomCall) for x in instr.users)


def _is_rounded(instr: Instruction) -> bool:
    return not isinstance(instr.op, ops.Convert) and any(array.type.is_inexact for array in instr.shape.arrays())
