"""Other ways in which text spells what the IR has one form for."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from hlo_tools.errors import Place, ShapeError
from hlo_tools.formats.text.lexer import Token
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.mixed_precision import infer_allowing_mixed
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Layout, Shape, TupleShape

OPCODE = re.compile(r"[A-Za-z_][\w.\-]*", re.ASCII)  # what an unknown one must look like to be kept

# Opcodes of TensorFlow 1.x: today's opcode, and the attributes that the old one implies.
OLD_OPCODES: dict[str, tuple[str, dict[str, str]]] = {
    "equal-to": ("compare", {"direction": "EQ"}),
    "not-equal-to": ("compare", {"direction": "NE"}),
    "less-than": ("compare", {"direction": "LT"}),
    "less-than-or-equal-to": ("compare", {"direction": "LE"}),
    "greater-than": ("compare", {"direction": "GT"}),
    "greater-than-or-equal-to": ("compare", {"direction": "GE"}),
    "cross-replica-sum": ("all-reduce", {}),
}

COMPRESSION = frozenset({"sparsity_config", "block_scaling_config"})  # with either, a `dot` is a CompressedDot

_REPEATED_FROM_START = {"calls": "Computation", "async_execution_thread": "str"}

# Attributes that are not fields of the op, with their types.
ALTERNATIVE_ATTRIBUTES: dict[type[Op], dict[str, str]] = {
    ops.Conditional: {"true_computation": "Computation", "false_computation": "Computation"},
    ops.CustomCall: {"to_apply": "Computation"},
    ops.AsyncUpdate: _REPEATED_FROM_START,
    ops.AsyncDone: _REPEATED_FROM_START,
}


def class_with(op_class: type[Op], attributes: Collection[str]) -> type[Op]:
    """The class of an instruction of this opcode that has these attributes."""
    return ops.CompressedDot if op_class is ops.Dot and not COMPRESSION.isdisjoint(attributes) else op_class


def merge_alternatives(op_class: type[Op], values: dict[str, Any], call: Token) -> None:
    """Turn the alternative attributes among `values` into the fields that they stand for."""
    names = ALTERNATIVE_ATTRIBUTES[op_class]
    given = tuple(values.pop(name) for name in names if name in values)
    if given and op_class.callee_fields:
        (field,) = op_class.callee_fields
        if field in values or len(given) != len(names):
            raise call.error(f"{call.name} takes either {field} or {' and '.join(names)}")
        values[field] = given


def shapeless(op: Op, operands: tuple[Instruction, ...], call: Token) -> tuple[Op, Shape]:
    """The op and shape of an instruction written without one. Some ops hand on layouts, as in XLA."""
    shapes = [operand.shape for operand in operands]
    if isinstance(op, ops.Unknown) and op.known:
        known, shape = shapeless(op.known, operands, call)
        return op.replace(known=known), shape
    if isinstance(op, ops.Broadcast) and len(shapes) == 1 and isinstance(x := shapes[0], ArrayShape):
        added = len(op.dimensions)  # here they are the sizes of new leading dimensions
        return ops.Broadcast(tuple(range(added, added + x.rank))), x.with_dims(op.dimensions + x.dims)
    try:
        shape = infer_allowing_mixed(op, shapes)
    except ShapeError as error:
        raise call.error(f"{call.name}: {error.message}", error.hint) from None
    if isinstance(op, ops.Tuple):
        shape = TupleShape(shapes)
    elif isinstance(op, ops.GetTupleElement):
        shape = shapes[0].at((op.index,))
    elif isinstance(op, ops.Transpose) and isinstance(x := shapes[0], ArrayShape) and isinstance(shape, ArrayShape):
        order = tuple(map(op.dimensions.index, x.minor_to_major))  # the one in which no element moves
        shape = ArrayShape(shape.type, shape.dims, Layout(order), shape.dynamic)
    elif op.traits & Trait.ELEMENTWISE and shapes[0].without_layout() is shape:
        shape = shapes[0]
    return op, shape


def received_shape(written: Shape, operands: tuple[Instruction, ...]) -> Shape:
    """As in XLA, a recv-done gives what its recv takes in, whatever shape is written."""
    match operands:
        case [Instruction(op=ops.Recv(), shape=TupleShape([data, *_]))]:
            return TupleShape((data, TOKEN))
    return written


def async_callee(
    wrapped: Op, state: Shape | None, operands: tuple[Instruction, ...], call: Token, place: Place
) -> Computation:
    """The computation that `OP-start` implies: just that op, on parameters."""
    if not isinstance(state, TupleShape) or len(state.elements) < 2:
        raise call.error(f"the shape of {call.name} must have the form ((operands), result, context...)")
    callee = Computation("async_wrapped")
    parameters = [Instruction(ops.Parameter(n), (), x.shape, "async_param") for n, x in enumerate(operands)]
    root = Instruction(wrapped, tuple(parameters), state.elements[1])
    for instr in (*parameters, root):
        callee.add(instr).place = place
    callee.root = root
    return callee


def annotate_wrapped(start: Instruction) -> None:
    """As in XLA, what is written on `OP-start` also belongs to the op that it wraps."""
    op = start.op.calls.root
    op.frontend_attributes, op.metadata, op.backend_config = (
        start.frontend_attributes,
        start.metadata,
        start.backend_config,
    )


def unpack_constant(constant: Instruction) -> None:
    """As in XLA, a constant's layout loses its element size, `E(4)`, unless a bitcast reads the packed bytes."""

    def unpacked(array: ArrayShape) -> ArrayShape:
        layout = array.layout and array.layout._replace(details=re.sub(r"E\(\d+\)", "", array.layout.details))
        return ArrayShape(array.type, array.dims, layout, array.dynamic)

    if not any(isinstance(user.op, ops.Bitcast) for user in constant.users):
        constant.shape = constant.shape.map_arrays(unpacked)
