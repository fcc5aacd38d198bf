"""Removing loops that do not repeat, and the parts of a loop's state that it can do without."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial

from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.passes.loops import state
from hlo_tools.passes.loops.callers import Claim, elements_of, elements_read, is_used_whole, parent_of, visit
from hlo_tools.passes.loops.counters import fold_counter_comparisons
from hlo_tools.passes.loops.sinking import constant_key, sink
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.loops.unrolling import unroll
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.simplify.tuples import simplify_tuples


@module_pass("simplify-while-loops")
def simplify_loops(module: Module, *, permit: Permit) -> None:
    """Remove loops that do not repeat; flatten a loop's state, and drop what is constant, repeated or unused in it."""
    visit(
        module,
        ops.While,
        permit,
        _remove_trivial_loop,
        partial(_flatten_state, permit=permit),
        partial(sink, only_scalars=True),
        fold_counter_comparisons,
        _merge_equal_slots,
        _drop_unused_slots,
    )


def _remove_trivial_loop(loop: Loop, claim: Claim) -> None:
    if (trips := trip_count(loop)) is not None and trips <= 1:
        unroll(loop, trips, claim)


def _flatten_state(loop: Loop, claim: Claim, permit: Permit) -> None:
    """Give each leaf of a nested tuple a slot of its own."""
    if not state.has_slots(loop):
        return
    nested = [slot for slot, shape in enumerate(state.slot_shapes(loop)) if isinstance(shape, TupleShape)]
    if not nested or not claim("flatten_state"):
        return
    shapes = state.slot_shapes(loop)
    initial, following = (
        [leaf for slot, part in enumerate(elements_of(whole)) if slot in nested for leaf in _leaves(part)]
        for whole in (loop.operands[0], loop.op.body.root)
    )
    added = iter(state.add_slots(loop, initial, following))
    leaves = {slot: [next(added) for _ in shapes[slot].leaves()] for slot in nested}

    def stand_in(slot: int) -> state.StandIn:
        return lambda b, holder: _nest(b, shapes[slot], (state.read(b, holder, leaf) for leaf in leaves[slot]))

    state.substitute(state.holders(loop), {slot: stand_in(slot) for slot in nested})
    if loop.parent is None:  # nothing used it
        return
    state.keep_slots(loop, [slot for slot in range(len(state.slot_shapes(loop))) if slot not in nested])
    for computation in (*loop.op.callees, parent_of(loop)):
        simplify_tuples(computation, permit=permit)


def _leaves(x: Instruction) -> list[Instruction]:
    return [leaf for part in elements_of(x) for leaf in _leaves(part)] if isinstance(x.shape, TupleShape) else [x]


def _nest(b: Builder, shape: Shape, leaves: Iterator[Instruction]) -> Instruction:
    if not isinstance(shape, TupleShape):
        return next(leaves)
    return b.tuple_of([_nest(b, element, leaves) for element in shape.elements])


def _merge_equal_slots(loop: Loop, claim: Claim) -> None:
    """Read only the first of several slots that are equal in every iteration, which leaves the others unused."""
    if not state.has_slots(loop):
        return
    first = _first_equal_slots(loop)
    stand_ins = {slot: partial(state.read, slot=other) for slot, other in enumerate(first) if other != slot}
    if stand_ins and claim("merge_equal_slots"):
        state.substitute(state.holders(loop), stand_ins)


def _first_equal_slots(loop: Loop) -> list[int]:
    """By induction: suppose that slots which start equal stay so, and split them until one iteration bears that out."""
    initial, following = state.written_parts(loop.operands[0]), state.written_parts(loop.op.body.root)
    if not initial or not following:
        return []
    first = _first_occurrences([constant_key(x) or x for x in initial.values()])
    while len(set(first)) < len(first):
        numbers = _value_numbers(loop.op.body, first)
        refined = _first_occurrences([(first[slot], numbers[x]) for slot, x in following.items()])
        if refined == first:
            break
        first = refined
    return first


def _first_occurrences(keys: list[Hashable]) -> list[int]:
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, position) for position, key in enumerate(keys)]


def _value_numbers(body: Computation, first: list[int]) -> dict[Instruction, int]:
    """Numbers that are equal for instructions with equal values, if each slot equals its `first`."""
    numbers: dict[Instruction, int] = {}
    seen: dict[Hashable, int] = {}
    for instr in body.post_order():
        key: Hashable = instr
        if (slot := state.slot_read(instr)) is not None:
            key = first[slot]
        elif _depends_on_operands_alone(instr):
            key = instr.op, instr.shape, instr.backend_config, *(numbers[x] for x in instr.operands)
        numbers[instr] = seen.setdefault(key, len(seen))
    return numbers


def _depends_on_operands_alone(instr: Instruction) -> bool:
    if isinstance(instr.op, ops.Constant):
        return instr.op.literal.is_known
    return not instr.has_side_effect and not instr.op.traits & Trait.OBSERVES_LAYOUT


def _drop_unused_slots(loop: Loop, claim: Claim) -> None:
    """What follows the loop takes an invariant slot from before it, so only the loop itself can need one."""
    if not state.has_slots(loop):
        return
    count, invariant = len(state.slot_shapes(loop)), state.invariant_slots(loop)
    after = set(range(count)) if is_used_whole(loop) else elements_read(loop)
    needed = _slots_needed(loop, after - invariant)
    if (len(needed) == count and invariant.isdisjoint(elements_read(loop))) or not claim("drop_unused_slots"):
        return
    initial = elements_of(loop.operands[0])
    computation = parent_of(loop)

    def stand_in(slot: int) -> state.StandIn:
        return lambda b, holder: initial[slot]

    state.substitute([loop], {slot: stand_in(slot) for slot in invariant})
    if loop.parent is not None and len(needed) < count:
        state.keep_slots(loop, sorted(needed))
    computation.remove_dead(*initial)


def _slots_needed(loop: Loop, wanted: set[int]) -> set[int]:
    """The slots on which the wanted ones, the condition and the side effects depend, over any number of iterations."""
    in_condition, in_body, _ = state.holders(loop)
    body, every = loop.op.body, set(range(len(state.slot_shapes(loop))))
    if is_used_whole(in_condition):
        return every
    needed = wanted | elements_read(in_condition)
    if body.root is in_body and all(state.slot_read(x) is not None and not x.users for x in in_body.users):
        return needed
    following = state.written_parts(body.root)
    if not following:
        return every
    work = [following[slot] for slot in needed] + [x for x in body if x.has_control_edges or x.has_side_effect]
    seen: set[Instruction] = set()
    while work:
        if (instr := work.pop()) is in_body:
            return every
        if instr not in seen:
            seen.add(instr)
            if (slot := state.slot_read(instr)) is None:
                work += instr.operands
            else:
                needed.add(slot)
                work.append(following[slot])
    return needed
