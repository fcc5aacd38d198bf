"""Constants, tokens, and the instructions that only pass values on."""

from __future__ import annotations

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer.annotations import leaf_offsets
from hlo_tools.formats.stablehlo_writer.constants import elements_text
from hlo_tools.formats.stablehlo_writer.site import Site, Value, names, types, writes
from hlo_tools.formats.stablehlo_writer.syntax import dictionary, spaced, type_text
from hlo_tools.ir import ops
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import TOKEN, UNBOUNDED, ArrayShape, TupleShape


@writes(ops.Parameter, ops.Tuple, ops.Copy, ops.Domain)
def forward(op: Op, site: Site) -> list[Value]:
    """A parameter's input is the argument. A copy changes only the layout, which StableHLO does not have."""
    return site.operands


@writes(ops.GetTupleElement)
def element(op: ops.GetTupleElement, site: Site) -> list[Value]:
    shape = site.instr.operands[0].shape
    assert isinstance(shape, TupleShape)
    offsets = leaf_offsets(shape)
    return site.inputs[0][offsets[op.index] : offsets[op.index + 1]]


@writes(ops.Constant)
def constant(op: ops.Constant, site: Site) -> list[Value]:
    shape = op.literal.shape
    if isinstance(shape, ArrayShape) and not site.instr.array.dynamic:
        return site.define("stablehlo.constant", dictionary(site.annotations()), elements_text(op.literal))
    return site.cast(_constants(site, op.literal), site.shapes)


def _constants(site: Site, literal: Literal) -> list[Value]:
    shape = literal.shape
    if isinstance(shape, TupleShape):
        parts = literal.data if isinstance(literal.data, tuple) else [Literal(x, None) for x in shape.elements]
        return [value for part in parts for value in _constants(site, part)]
    return [
        site.token() if shape is TOKEN else site.constant(Literal(ArrayShape(shape.type, shape.dims), literal.data))
    ]


@writes(ops.Iota)
def iota(op: ops.Iota, site: Site) -> list[Value]:
    shape = site.instr.array
    head = f"stablehlo.iota dim = {op.iota_dimension}"
    if not shape.dynamic:
        return site.typed(head, type_text(shape))
    if UNBOUNDED in shape.dims:
        raise UnsupportedError(f"nothing gives the sizes of {shape}")
    static = shape.with_dims(shape.dims)  # with no operand to take a size from, it is as large as its bounds
    return site.cast(site.define(head, ":", type_text(static), shapes=[static]), site.shapes)


@writes(ops.AfterAll)
def after_all(op: ops.AfterAll, site: Site) -> list[Value]:
    head = f"stablehlo.after_all {names(site.operands)}" if site.inputs else "stablehlo.create_token"
    return site.typed(head, type_text(TOKEN))


@writes(ops.OptBarrier)
def barrier(op: ops.OptBarrier, site: Site) -> list[Value]:
    operands = site.cast(site.operands, site.shapes)
    head = spaced("stablehlo.optimization_barrier", dictionary(site.annotations()))
    return site.define(head, names(operands), ":", types(operands)) if operands else []


@writes(ops.AddDependency)
def add_dependency(op: ops.AddDependency, site: Site) -> list[Value]:
    """No result of a barrier is ready until all its operands are."""
    operands = site.operands
    text = f"stablehlo.optimization_barrier {names(operands)} : {types(operands)}"
    return site.define(text, shapes=[x.shape for x in operands])[:-1]
