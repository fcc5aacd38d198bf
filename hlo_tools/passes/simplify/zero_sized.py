"""Removing arrays that have no elements, so that no kernel need allow for them."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.passes.patterns import is_static
from hlo_tools.passes.registry import Permit, computation_pass
from hlo_tools.passes.rewriting import Rules

RULES = Rules(forced=True)


@computation_pass("zero_sized_hlo_elimination", required=True)
def remove_empty_arrays(computation: Computation, *, permit: Permit) -> None:
    """Make each empty array a constant, and work out the ops that read one."""
    if any(_is_empty(leaf) for shape in {instr.shape for instr in computation} for leaf in shape.arrays()):
        RULES.apply(computation, permit)


def _is_empty(shape: Shape) -> bool:
    return isinstance(shape, ArrayShape) and shape.size == 0 and not shape.dynamic


@RULES.rule(Op)
def empty_result(instr: Instruction, b: Builder) -> Instruction | None:
    """An op that gives only empty arrays -> constants"""
    shape = instr.shape
    if type(shape) is ArrayShape and shape.size:
        return None
    is_tuple = isinstance(shape, TupleShape) and not isinstance(instr.op, ops.Tuple | ops.AsyncStart | ops.AsyncUpdate)
    parts = shape.elements if is_tuple and isinstance(shape, TupleShape) else (shape,)
    if not parts or not all(map(_is_empty, parts)) or isinstance(instr.op, ops.Constant | ops.Parameter):
        return None
    has_partner = instr.op.traits & Trait.COLLECTIVE or isinstance(instr.op, ops.AsyncDone | ops.CopyDone)
    if has_partner or instr.has_side_effect:
        return None
    constants = [b.literal(Literal(part.without_layout(), b"")) for part in parts]
    return b.tuple_of(constants) if is_tuple else constants[0]


@RULES.rule(ops.Concatenate)
def drop_empty_parts(instr: Instruction[ops.Concatenate], b: Builder) -> Instruction | None:
    """concatenate(x, empty, y) -> concatenate(x, y)"""
    parts = [x for x in instr.operands if not _is_empty(x.shape)]
    return b.concatenate(parts, instr.op.dimensions[0]) if 0 < len(parts) < len(instr.operands) else None


@RULES.rule(ops.Pad, ops.Reduce)
def only_initial_values(instr: Instruction, b: Builder) -> Instruction | None:
    """pad(empty, v) or reduce(empty, v) -> broadcast(v)"""
    if not _is_empty(instr.operands[0].shape) or not is_static(instr.shape):
        return None
    values = instr.operands[len(instr.operands) // 2 :]
    filled = [b.broadcast(value, shape.dims) for value, shape in zip(values, instr.shape.arrays(), strict=True)]
    return b.one_or_tuple(filled)


@RULES.rule(ops.ReduceWindow, static_only=True)
def only_padding(instr: Instruction[ops.ReduceWindow], b: Builder) -> Instruction | None:
    """reduce-window(empty, v) -> reduce-window(broadcast(v), v). The padding holds v, which may be no identity."""
    x, values = instr.operands[0], instr.operands[len(instr.operands) // 2 :]
    if not _is_empty(x.shape):
        return None
    dims = [w.size + places - 1 for w, places in zip(instr.op.window, instr.shape.arrays()[0].dims, strict=True)]
    op = instr.op.replace(window=tuple(WindowDim(w.size) for w in instr.op.window))
    return b.emit(op, *(b.broadcast(value, dims) for value in values), *values)


@RULES.rule(ops.SelectAndScatter, static_only=True)
def nothing_to_select(instr: Instruction, b: Builder) -> Instruction | None:
    """select-and-scatter(x, empty, v) -> broadcast(v)"""
    _, source, value = instr.operands
    return b.broadcast(value, instr.array.dims) if _is_empty(source.shape) else None


@RULES.rule(ops.Dot, ops.Convolution, ops.Gather)
def nothing_to_read(instr: Instruction, b: Builder) -> Instruction | None:
    """A sum of no products, or a gather from an empty array -> 0"""
    read = instr.operands[:1] if isinstance(instr.op, ops.Gather) else instr.operands[:2]
    return b.zeros(instr.array) if any(_is_empty(x.shape) for x in read) and is_static(instr.shape) else None


@RULES.rule(ops.DynamicUpdateSlice, ops.Scatter)
def nothing_to_write(instr: Instruction, b: Builder) -> Instruction | None:
    """An update with no elements -> the arrays as they were"""
    is_scatter = isinstance(instr.op, ops.Scatter)
    if not _is_empty(instr.operands[-1 if is_scatter else 1].shape):
        return None
    targets = instr.operands[: len(instr.operands) // 2 if is_scatter else 1]
    return b.one_or_tuple(targets)
