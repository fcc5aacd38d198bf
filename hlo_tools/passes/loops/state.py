"""A loop's state as a list of slots: which of them change, and how to add, replace and drop them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.passes.loops import callers
from hlo_tools.passes.loops.callers import elements_of, new_tuple, parent_of

Loop = Instruction[ops.While]

# Builds what stands for a slot, given the tuple that holds the state at that place.
StandIn = Callable[[Builder, Instruction], Instruction]


def holders(loop: Loop) -> tuple[Instruction, Instruction, Instruction]:
    """The three tuples from which the state is read: in the condition, in the body, and after the loop."""
    return loop.op.condition.parameters[0], loop.op.body.parameters[0], loop


def has_slots(loop: Loop) -> bool:
    return callers.can_reshape([*holders(loop), loop.op.body.root])


def slot_shapes(loop: Loop) -> tuple[Shape, ...]:
    assert isinstance(loop.shape, TupleShape)
    return loop.shape.elements


def slot_read(instr: Instruction) -> int | None:
    """The slot that an instruction of the body or the condition takes out of the state."""
    is_read = isinstance(instr.op, ops.GetTupleElement) and isinstance(instr.operands[0].op, ops.Parameter)
    return instr.op.index if is_read else None


def written_parts(state: Instruction) -> dict[int, Instruction]:
    """The value of each slot, if the state is put together on the spot."""
    return dict(enumerate(state.operands)) if isinstance(state.op, ops.Tuple) else {}


def invariant_slots(loop: Loop) -> set[int]:
    """The slots that the body hands on untouched."""
    root = loop.op.body.root
    if isinstance(root.op, ops.Parameter):
        return set(range(len(slot_shapes(loop))))
    return {slot for slot, value in written_parts(root).items() if slot_read(value) == slot}


def substitute(places: Sequence[Instruction], stand_ins: Mapping[int, StandIn]) -> None:
    """Make whatever reads these slots from these holders use their stand-ins."""
    for holder in places:
        callers.take_apart(holder)
        computation = parent_of(holder)
        for reader in list(holder.users):
            if reader.parent and (stand_in := stand_ins.get(reader.op.index)):
                computation.replace(reader, stand_in(Builder(computation, reader), holder))


def add_slots(loop: Loop, initial: Sequence[Instruction], following: Sequence[Instruction] | None = None) -> range:
    """Widen the state, and give the new slots. Without `following` values for the next iteration they are invariant."""
    for holder in holders(loop):
        callers.take_apart(holder)
    body, first = loop.op.body, len(slot_shapes(loop))
    starts, steps = elements_of(loop.operands[0]), elements_of(body.root)
    for holder in holders(loop):
        assert isinstance(holder.shape, TupleShape)
        parent_of(holder).update(holder, shape=TupleShape([*holder.shape.elements, *(x.shape for x in initial)]))
    slots = range(first, first + len(initial))
    if following is None:
        following = [read(Builder(body, loop), body.parameters[0], slot) for slot in slots]
    previous, body.root = body.root, new_tuple(body.root, [*steps, *following])
    body.remove_dead(previous)
    callers.set_operand(loop, 0, new_tuple(loop.operands[0], [*starts, *initial]))
    return slots


def read(b: Builder, holder: Instruction, slot: int) -> Instruction:
    return b.emit(ops.GetTupleElement(slot), holder, shape=holder.shape.at((slot,)))


def keep_slots(loop: Loop, kept: list[int]) -> None:
    """Drop the other slots, on which only dropped slots may depend."""
    body = loop.op.body
    for holder in holders(loop):
        callers.take_apart(holder)
    starts, steps = elements_of(loop.operands[0]), elements_of(body.root)
    callers.set_root(body, new_tuple(body.root, [steps[slot] for slot in kept]))
    for holder in holders(loop):
        callers.keep_elements(holder, kept)
    callers.set_operand(loop, 0, new_tuple(loop.operands[0], [starts[slot] for slot in kept]))
    if config := read_config(loop):  # of what XLA records here, all but the trip count speaks of slots by number
        write_config(loop, {key: value for key, value in config.items() if key == "known_trip_count"})


def read_config(loop: Loop) -> dict[str, Any] | None:
    """The loop's backend config, or None if that is not a JSON object."""
    try:
        config = json.loads(loop.backend_config or "{}")
    except (ValueError, RecursionError):
        return None
    return config if isinstance(config, dict) else None


def write_config(loop: Loop, config: Mapping[str, Any]) -> None:
    loop.backend_config = json.dumps(config, separators=(",", ":")) if config else ""
    parent_of(loop).update(loop)
