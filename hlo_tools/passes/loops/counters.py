"""Putting to use what is known of a loop's counter."""

from __future__ import annotations

import operator

from hlo_tools.analysis.trip_counts import find_counter, trip_count
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import PRED
from hlo_tools.passes.loops import state
from hlo_tools.passes.loops.callers import Claim, visit
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.patterns import uniform_value
from hlo_tools.passes.registry import Permit, module_pass

_INT64 = range(-(2**63), 2**63)  # what the fields of XLA's backend config hold
_ORDERS = {Direction.LT: operator.lt, Direction.LE: operator.le, Direction.GT: operator.gt, Direction.GE: operator.ge}


@module_pass("while-loop-trip-count-annotator")
def annotate_trip_counts(module: Module, *, permit: Permit) -> None:
    """Record a loop's number of iterations, and its counter, in its `backend_config`, as XLA does."""
    visit(module, ops.While, permit, _annotate)


def _annotate(loop: Loop, claim: Claim) -> None:
    config, trips = state.read_config(loop), trip_count(loop)
    if config is None or trips is None or trips not in _INT64:
        return
    facts = {"known_trip_count": {"n": str(trips)}}
    counter = find_counter(loop)
    if counter and len(counter.path) == 1 and counter.start in _INT64 and counter.step in _INT64:
        facts["known_init_step"] = {"init": str(counter.start), "step": str(counter.step)}
        facts["known_induction_variable"] = {"tuple_index": str(counter.path[0])}
    if config | facts != config and claim("annotate_trip_count"):
        state.write_config(loop, config | facts)


def fold_counter_comparisons(loop: Loop, claim: Claim) -> None:
    """Decide comparisons that are the same in every iteration, such as the `i < 0` that JAX puts before each index."""
    if _decided_comparisons(loop) and claim("fold_counter_comparison"):
        for instr, answer in _decided_comparisons(loop).items():  # the claim may have brought a new body
            loop.op.body.replace(instr, Builder(loop.op.body, instr).constant(PRED, answer))


def _decided_comparisons(loop: Loop) -> dict[Instruction, bool]:
    counter = find_counter(loop)
    if counter is None or len(counter.path) != 1:
        return {}
    ends = (counter.start, counter.start + (counter.trips - 1) * counter.step)
    readers = [x for x in loop.op.body.parameters[0].users if state.slot_read(x) == counter.path[0]]
    answers = {user: _answer(user, reader, ends) for reader in readers for user in reader.users}
    return {instr: answer for instr, answer in answers.items() if answer is not None}


def _answer(instr: Instruction, counter: Instruction, ends: tuple[int, int]) -> bool | None:
    """An order between a constant and a counter that does not wrap holds throughout if it holds at both ends."""
    op, (low, high) = instr.op, counter.array.type.limits
    if not isinstance(op, ops.Compare) or op.direction not in _ORDERS or not low <= ends[1] <= high:
        return None
    if instr.array.rank or instr.has_control_edges or op.type not in (None, op.usual_ordering(counter.array.type)):
        return None
    pairs = [[end if x is counter else uniform_value(x) for x in instr.operands] for end in ends]
    if None in pairs[0]:
        return None
    first, last = (bool(_ORDERS[op.direction](*pair)) for pair in pairs)
    return first if first == last else None
