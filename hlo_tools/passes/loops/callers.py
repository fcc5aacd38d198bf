"""What the passes over loops and conditionals share: visiting them, and editing or copying their callees."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from hlo_tools.analysis.call_graph import owns_callees
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.passes.inlining import drop_unused_computations, inline
from hlo_tools.passes.patterns import is_all_static
from hlo_tools.passes.registry import Permit

# Asked just before an edit, with the rule's name. If it says yes, the instruction's callees are its own to change.
Claim = Callable[[str], bool]


def visit(
    module: Module, op_class: type[Op], permit: Permit, *rewrites: Callable[[Instruction, Claim], object]
) -> None:
    """Try each rewrite in turn on each instruction of an op, inner ones first."""
    callers = [instr for body in module.computations() if body.callees() for instr in body if instr.op.callee_fields]
    uses = Counter(callee for instr in callers for callee in instr.op.callees)
    claimed = False

    def own(callee: Computation) -> Computation:
        if uses[callee] <= 1 and callee is not module.entry:
            return callee
        uses[callee] -= 1
        return private_copy(callee)

    def claim(rule: str) -> bool:
        nonlocal claimed
        if not permit(rule, instr):
            return False
        claimed = True
        parent_of(instr).update(instr, op=instr.op.map_callees(own))
        return True

    for instr in callers:
        if isinstance(instr.op, op_class) and _may_change(instr):
            for rewrite in rewrites:
                if instr.parent is not None:
                    rewrite(instr, claim)
    if claimed:
        drop_unused_computations(module)


def _may_change(instr: Instruction) -> bool:
    """Not with control edges or dynamic sizes, nor if what a callee or its parameter says is unknown."""
    if instr.has_control_edges or any(callee.has_unknown_interface for callee in instr.op.callees):
        return False
    ends = [x for callee in instr.op.callees for x in (*callee.parameters, callee.root)]
    return is_all_static([instr, *instr.operands, *ends])


def parent_of(instr: Instruction) -> Computation:
    assert instr.parent is not None, instr
    return instr.parent


def private_copy(computation: Computation) -> Computation:
    """A copy with its own fusions, loops and branches."""

    def owned(caller: Computation) -> list[Computation]:
        return [callee for instr in caller if owns_callees(instr.op) for callee in instr.op.callees]

    copies: dict[Computation, Computation] = {}
    for original in post_order([computation], owned):
        copies[original] = original.clone(copies)
    return copies[computation]


def inlined_call(b: Builder, callee: Computation, argument: Instruction) -> Instruction:
    """Add a copy of the callee's instructions, and give its result."""
    computation = b.computation
    call = b.emit(ops.Call(private_copy(callee)), argument)
    holder = b.tuple_of([call])  # follows the result through the replacement
    inline(call, call.op.to_apply, [argument])
    (result,) = holder.operands
    computation.remove(holder)
    return result


def can_reshape(ends: Iterable[Instruction]) -> bool:
    """Whether these tuples may gain and lose elements. A sharding lists the elements, and would be wrong then."""
    return all(
        isinstance(x.shape, TupleShape) and x.sharding is None and not any(y.has_control_edges for y in (x, *x.users))
        for x in ends
    )


def elements_of(x: Instruction) -> list[Instruction]:
    """The elements of a tuple, as instructions."""
    assert isinstance(x.shape, TupleShape)
    if isinstance(x.op, ops.Tuple):
        return list(x.operands)
    b = Builder(parent_of(x), x)
    return [b.emit(ops.GetTupleElement(n), x, shape=shape) for n, shape in enumerate(x.shape.elements)]


def is_used_whole(x: Instruction) -> bool:
    return x is parent_of(x).root or any(not isinstance(user.op, ops.GetTupleElement) for user in x.users)


def elements_read(x: Instruction) -> set[int]:
    """The elements of a tuple that something takes out of it and uses."""
    readers = [user for user in x.users if isinstance(user.op, ops.GetTupleElement)]
    return {reader.op.index for reader in readers if reader.users or reader is parent_of(x).root}


def take_apart(x: Instruction) -> None:
    """Leave a tuple with no users but `get-tuple-element`: the others get a new tuple of its elements."""
    if not is_used_whole(x):
        return
    computation, users = parent_of(x), list(x.users)
    whole = Builder(computation, x).emit(ops.Tuple(), *elements_of(x), shape=x.shape)
    for user in users:
        if not isinstance(user.op, ops.GetTupleElement):
            computation.update(user, operands=[whole if y is x else y for y in user.operands])
    if computation.root is x:
        computation.root = whole


def keep_elements(x: Instruction, kept: list[int]) -> None:
    """Narrow the shape of a tuple whose other elements are unread, and renumber its readers."""
    assert isinstance(x.shape, TupleShape)
    computation, position = parent_of(x), {old: new for new, old in enumerate(kept)}
    for user in list(x.users):
        if user.op.index in position:
            computation.update(user, op=ops.GetTupleElement(position[user.op.index]))
        else:
            computation.remove(user)
    computation.update(x, shape=TupleShape(x.shape.elements[n] for n in kept))


def new_tuple(like: Instruction, parts: Iterable[Instruction]) -> Instruction:
    """A tuple to stand in for another, with the layouts of its parts."""
    parts = list(parts)
    return Builder(parent_of(like), like).emit(ops.Tuple(), *parts, shape=TupleShape(x.shape for x in parts))


def set_root(computation: Computation, root: Instruction) -> None:
    computation.root = root
    computation.remove_dead(*[instr for instr in computation if not instr.users])


def set_operand(instr: Instruction, number: int, operand: Instruction) -> None:
    computation, old = parent_of(instr), instr.operands[number]
    computation.update(instr, operands=[*instr.operands[:number], operand, *instr.operands[number + 1 :]])
    computation.remove_dead(*(old.users.keys() - {instr}), old)
