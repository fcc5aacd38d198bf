"""Preparing the custom calls whose targets are C functions, so that they can work on a program's own buffers."""

from __future__ import annotations

from hlo_tools.analysis.small_linalg import is_generated
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.options import Options
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import module_pass
from hlo_tools.passes.shorthands import parts_of


@module_pass("c-call-layout-expander", required=True)
def expand_c_call_layouts(module: Module, *, targets: str = "", options: Options) -> None:
    """Replace the layout constraints of each call to a C function by transposes, which can then be fused.

    The call keeps its sizes, and its row-major arrays hold the bytes that those layouts would. `targets` lists further
    targets that are such functions, joined by `+`.
    """
    calls = [x for x in module.instructions() if isinstance(x.op, ops.CustomCall) and has_static_shapes(x)]
    calls = [x for x in calls if not is_generated(x)]
    if not calls:
        return
    from hlo_tools.runtime.host.libraries import c_target_name

    wrapped = {x.op.calls for x in module.instructions() if isinstance(x.op, ops.AsyncStart)}  # they hold just one
    for instr in calls:
        given = instr.op.custom_call_target
        target = given if given in targets.split("+") else c_target_name(given, options.in_jax)
        if target and instr.parent and instr.parent not in wrapped:
            _expand(instr.parent, instr, target)


def _expand(computation: Computation, instr: Instruction[ops.CustomCall], target: str) -> None:
    if instr.op.operand_layout_constraints is None:  # then all is row-major already
        return computation.update(instr, op=instr.op.replace(custom_call_target=target))
    b, shape = Builder(computation, instr), instr.shape
    operands = [_stored(b, *pair) for pair in zip(instr.operands, instr.op.operand_layout_constraints, strict=True)]
    old_value = b.emit(ops.Copy(), instr, shape=shape)  # it holds the users while the call changes in place
    computation.replace_uses(instr, old_value)
    op = instr.op.replace(custom_call_target=target, operand_layout_constraints=None)
    computation.update(instr, op=op, operands=operands, shape=shape.without_layout())
    computation.replace(old_value, _loaded(b, instr, shape))


def _stored(b: Builder, x: Instruction, shape: Shape) -> Instruction:
    """`x` with its elements in the order in which the layout of `shape` stores them."""
    if isinstance(shape, TupleShape) and shape is not shape.without_layout():
        return b.tuple_of([_stored(b, *pair) for pair in zip(parts_of(b, x), shape.elements, strict=True)])
    if not isinstance(shape, ArrayShape):
        return x
    return b.reshape(b.transpose(x, shape.minor_to_major[::-1]), shape.dims)


def _loaded(b: Builder, x: Instruction, shape: Shape) -> Instruction:
    """The inverse of `_stored`."""
    if isinstance(shape, TupleShape) and shape is not shape.without_layout():
        return b.tuple_of([_loaded(b, *pair) for pair in zip(parts_of(b, x), shape.elements, strict=True)])
    if not isinstance(shape, ArrayShape):
        return x
    order = shape.minor_to_major[::-1]
    return b.transpose(b.reshape(x, [shape.dims[d] for d in order]), map(order.index, range(shape.rank)))
