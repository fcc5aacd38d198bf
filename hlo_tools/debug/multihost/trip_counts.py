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


def fix_trip_counts(module: Module, count: int) -> None:
    """Give each loop a counter, and a condition that looks at nothing else. The module is edited in place."""
    for loop in [instr for instr in module.instructions() if isinstance(instr.op, ops.While)]:
        assert loop.parent is not None
        loop.parent.replace(loop, _counted(Builder(loop.parent, loop), loop, count))
    drop_unused_computations(module)


def _counted(b: Builder, loop: Instruction[ops.While], count: int) -> Instruction:
    state = TupleShape([loop.shape, ArrayShape(S64)])
    op = ops.While(_condition(loop.op.condition.name, state, count), _body(loop.op.body, state))
    counted = b.emit(op, b.tuple_of([loop.operands[0], b.constant(S64, 0)]), shape=state)
    for before in loop.control_predecessors:
        b.computation.add_control_edge(before, counted)
    result = b.emit(ops.GetTupleElement(0), counted, shape=loop.shape)
    result.sharding = loop.sharding
    return result


def _condition(name: str, state: Shape, count: int) -> Computation:
    b = Builder(Computation(f"{name}_counted"))
    return b.finish(b.compare(Direction.LT, b.element(b.parameter(state), 1), b.constant(S64, count)))


def _body(body: Computation, state: Shape) -> Computation:
    b = Builder(Computation(f"{body.name}_counted"))
    both = b.parameter(state)
    step = b.emit(ops.Call(body), b.element(both, 0))
    return b.finish(b.tuple_of([step, b.emit(ops.Add(), b.element(both, 1), b.constant(S64, 1))]))
