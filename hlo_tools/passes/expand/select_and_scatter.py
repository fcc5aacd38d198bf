"""`select-and-scatter` as its two halves."""

from __future__ import annotations

from hlo_tools.analysis.call_graph import unfused_computations
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, not_equal, select
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ElementType
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.shorthands import finish_inlined, index_type, nested

RULES = Rules(forced=True)
NOWHERE = -1  # the position of padding, which is never selected and which scatter skips


@module_pass("select_and_scatter_expander")
def expand_select_and_scatters(module: Module, *, permit: Permit) -> None:
    """Rewrite each `select-and-scatter` as a `reduce-window` that finds positions, and a `scatter` to them."""
    for computation in unfused_computations(module):
        RULES.apply(computation, permit)


@RULES.rule(ops.SelectAndScatter, static_only=True)
def expand_select_and_scatter(instr: Instruction[ops.SelectAndScatter], b: Builder) -> Instruction | None:
    x, source, initial = instr.operands
    chosen = selected(b, instr.op, x, numbered(b, x.array), initial)
    return scattered(b, instr.op, x.array, chosen, source, initial)


def numbered(b: Builder, shape: ArrayShape) -> Instruction:
    """Each element's row-major position."""
    return b.reshape(b.iota(ArrayShape(index_type(shape.size), [shape.size]), 0), shape.dims)


def selected(
    b: Builder, op: ops.SelectAndScatter, x: Instruction, positions: Instruction, initial: Instruction
) -> Instruction:
    """For each window, the position of the element that it selects."""
    type = positions.array.type
    search = ops.ReduceWindow(window=op.window, to_apply=_choice(b, op.select, x.array.type, type))
    return b.element(b.emit(search, x, positions, initial, b.constant(type, NOWHERE)), 1)


def scattered(
    b: Builder,
    op: ops.SelectAndScatter,
    shape: ArrayShape,
    chosen: Instruction,
    source: Instruction,
    initial: Instruction,
) -> Instruction:
    scatter = ops.Scatter(
        update_window_dims=(),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        index_vector_dim=chosen.array.rank,
        to_apply=op.scatter,
    )
    return b.reshape(b.emit(scatter, b.broadcast(initial, [shape.size]), chosen, source), shape.dims)


def _choice(outer: Builder, selector: Computation, *types: ElementType) -> Computation:
    """Of two values with their positions, the later wins if it exists, unless the earlier does too and is selected."""
    b = nested(outer, f"{selector.name}_with_position")
    (x, i), (y, j) = ([b.parameter(ArrayShape(type)) for type in types] for _ in range(2))
    stays = not_equal(i, NOWHERE) & b.emit(ops.Call(selector), x, y)
    stays = stays | equal(j, NOWHERE)
    return finish_inlined(b, b.tuple_of([select(stays, x, y), select(stays, i, j)]))
