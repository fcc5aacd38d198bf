"""Splitting collectives into a start and a done, so that work can go between them, and joining those that have none."""

from __future__ import annotations

import itertools

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.ops.collectives import Collective
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import U32
from hlo_tools.passes.expand.asynchronous import START_AND_DONE, SYNCHRONOUS
from hlo_tools.passes.inlining import drop_unused_computations
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.sharding.sharding import MANUAL, REPLICATED

_DONES: tuple[type[Op], ...] = (ops.AsyncDone, *(done for _, done in START_AND_DONE.values()))


@module_pass("async-collective-creator")
def split_collectives(module: Module, *, least_bytes: int = 0, permit: Permit) -> None:
    """Turn each collective into a start and a done. One with no opcodes for that goes into an `async-start`."""
    wrapped = {x.op.calls for x in module.instructions() if isinstance(x.op, ops.AsyncStart | ops.Fusion)}
    for computation in module.computations():
        if computation in wrapped or not any(_is_synchronous(instr) for instr in computation):
            continue
        order: list[Instruction] = []
        for instr in computation.post_order():
            is_wanted = _is_synchronous(instr) and instr.shape.nbytes >= least_bytes
            order += _split(computation, instr) if is_wanted and permit("start_and_done", instr) else [instr]
        computation.reorder(order)


def _is_synchronous(instr: Instruction) -> bool:
    """One that the partitioner has yet to split does not count, since its sharding would not suit a start."""
    is_split = instr.sharding not in (None, MANUAL, REPLICATED)
    return isinstance(instr.op, Collective) and type(instr.op) not in SYNCHRONOUS and not is_split


def _split(computation: Computation, instr: Instruction) -> list[Instruction]:
    if type(instr.op) in START_AND_DONE:
        start_class, done_class = START_AND_DONE[type(instr.op)]
        start = instr.copy(instr.operands, start_class(**vars(instr.op)))
        start.shape, start.name = _state(instr), start_class.opcode
        computation.add(start)
    else:
        inner, done_class = Builder(Computation(f"async_{instr.name}")), ops.AsyncDone
        body = inner.finish(inner.computation.add(instr.copy([inner.parameter(x.shape) for x in instr.operands])))
        state = TupleShape((TupleShape(body.signature.parameters), instr.shape))
        start = Builder(computation, instr).emit(
            ops.AsyncStart(calls=body), *instr.operands, shape=state, name=f"{instr.op.opcode}-start"
        )
    done = Builder(computation, instr).emit(done_class(), start, shape=instr.shape, name=f"{instr.op.opcode}-done")
    start.sharding = done.sharding = instr.sharding
    _substitute(computation, [instr], [start, done])
    return [start, done]


def _state(instr: Instruction) -> Shape:
    if isinstance(instr.op, ops.AllReduce):
        return instr.shape
    given = [x.shape for x in (instr.operands[:1] if getattr(instr.op, "slice_sizes", ()) else instr.operands)]
    context = [ArrayShape(U32)] * 2 if isinstance(instr.op, ops.CollectivePermute) else []
    return TupleShape((given[0] if len(given) == 1 else TupleShape(given), instr.shape, *context))


@module_pass("convert-async-collectives-to-sync")
def join_collectives(module: Module, *, permit: Permit) -> None:
    """Make each asynchronous collective a plain one, unless the schedule has work between its start and its done."""
    has_joined = False
    for computation in module.computations():
        if not any(map(_starts_collective, computation)):
            continue
        order = computation.post_order()
        work_so_far = dict(zip(order, itertools.accumulate(map(_is_work, order)), strict=True))
        joined: dict[Instruction, list[Instruction]] = {}
        for start in filter(_starts_collective, order):
            done = next(iter(start.users), start)
            if len(start.users) > 1 or start is computation.root or not isinstance(done.op, _DONES):
                continue
            overlaps = module.is_scheduled and work_so_far[done] > work_so_far[start]
            if not (overlaps or _encloses(start, done)) and permit("join_start_and_done", start):
                joined[start], joined[done] = [_join(computation, start, done)], []
        computation.reorder([x for instr in order for x in joined.get(instr, [instr])])
        has_joined |= bool(joined)
    if has_joined:
        drop_unused_computations(module)


def _is_work(instr: Instruction) -> bool:
    return not (instr.op.traits & Trait.NO_WORK or isinstance(instr.op, _DONES) or _starts_collective(instr))


def _starts_collective(instr: Instruction) -> bool:
    if not isinstance(instr.op, ops.AsyncStart):
        return type(instr.op) in SYNCHRONOUS
    body = instr.op.calls
    is_plain = len(body) == len(instr.operands) + 1 and list(body.root.operands) == body.parameters
    return is_plain and _is_synchronous(body.root)


def _encloses(start: Instruction, done: Instruction) -> bool:
    """Whether control edges may put something between the two, which one instruction could not honour."""
    return bool(set(start.control_successors) - {done} and set(done.control_predecessors) - {start})


def _join(computation: Computation, start: Instruction, done: Instruction) -> Instruction:
    if isinstance(start.op, ops.AsyncStart):
        plain = start.op.calls.root.copy(start.operands)
    else:
        plain_class = SYNCHRONOUS[type(start.op)]
        plain = start.copy(start.operands, plain_class(**vars(start.op)))
        plain.name = plain_class.opcode
    plain.shape, plain.sharding = done.shape, done.sharding
    _substitute(computation, [start, done], [computation.add(plain)])
    return plain


def _substitute(computation: Computation, old: list[Instruction], new: list[Instruction]) -> None:
    """Put one chain of instructions in the place of another."""
    computation.replace_uses(old[-1], new[-1])
    for instr in reversed(old):
        for before in instr.control_predecessors:
            if before not in old:
                computation.add_control_edge(before, new[0])
        for after in instr.control_successors:
            computation.add_control_edge(new[-1], after)
        computation.drop_control_edges(instr)
        computation.remove(instr)
