"""Making every loop run a given number of times, so that a module can be timed on fake arguments."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import S64
from hlo_tools.passes.inlining import drop_unused_computations


def fix_trip_counts(module: Module, count: int, *, at_most: bool = False) -> None:
    """Give each loop a counter, and a condition that looks at nothing else. The module is edited in place.

    With `at_most`, a loop also ends where its own condition says so.
    """
    for loop in [instr for instr in module.instructions() if isinstance(instr.op, ops.While)]:
        assert loop.parent is not None
        loop.parent.replace(loop, _counted(Builder(loop.parent, loop), loop, count, at_most))
    drop_unused_computations(module)


def _counted(b: Builder, loop: Instruction[ops.While], count: int, at_most: bool) -> Instruction:
    state = TupleShape([loop.shape, ArrayShape(S64)])
    op = ops.While(_condition(loop.op.condition, state, count, at_most), _body(loop.op.body, state))
    counted = b.emit(op, b.tuple_of([loop.operands[0], b.constant(S64, 0)]), shape=state)
    for before in loop.control_predecessors:
        b.computation.add_control_edge(before, counted)
    result = b.emit(ops.GetTupleElement(0), counted, shape=loop.shape)
    result.sharding = loop.sharding
    return result


def _condition(condition: Computation, state: Shape, count: int, at_most: bool) -> Computation:
    b = Builder(Computation(f"{condition.name}_counted"))
    both = b.parameter(state)
    goes_on = b.compare(Direction.LT, b.element(both, 1), b.constant(S64, count))
    return b.finish(goes_on & b.emit(ops.Call(condition), b.element(both, 0)) if at_most else goes_on)


def _body(body: Computation, state: Shape) -> Computation:
    b = Builder(Computation(f"{body.name}_counted"))
    both = b.parameter(state)
    step = b.emit(ops.Call(body), b.element(both, 0))
    return b.finish(b.tuple_of([step, b.emit(ops.Add(), b.element(both, 1), b.constant(S64, 1))]))
