"""Static shapes inside a module that keeps its dynamic signature, for the operations that StableHLO has only so."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import S32
from hlo_tools.options import Options
from hlo_tools.passes.driver import run_pipeline
from hlo_tools.passes.inlining import inline
from hlo_tools.passes.shorthands import parts_of, scalars, stack


def pad_inside(module: Module) -> None:
    """`dynamic_padder` makes each dynamic parameter and result a pair, so a new entry converts to and from those."""
    dynamic, header = module.entry, (module.entry_layout, module.aliases, module.donors)
    parameters, result = dynamic.signature
    run_pipeline(module, ["dynamic-index-splitter", "batchnorm_expander", "dynamic_padder"], Options())
    b = Builder(Computation(dynamic.name))
    received = [b.parameter(shape, x.name) for x, shape in zip(dynamic.parameters, parameters, strict=True)]
    call = b.emit(ops.Call(padded := module.entry), *(_padded(b, x) for x in received))
    module.entry = b.finish(_trimmed(b, call, result))
    inline(call, padded, call.operands)
    module.entry_layout, module.aliases, module.donors = header


def _padded(b: Builder, x: Instruction) -> Instruction:
    """Each dynamic array as (the array at its bounds, its sizes)."""
    shape = x.shape
    if not any(array.dynamic for array in shape.arrays()):
        return x
    if not isinstance(shape, ArrayShape):
        return b.tuple_of([_padded(b, part) for part in parts_of(b, x)])
    sizes = stack(b, [b.emit(ops.GetDimensionSize((d,)), x) for d in range(shape.rank)], 0)
    for d in filter(shape.is_dynamic, range(shape.rank)):
        rest = ArrayShape(shape.type, shape.dims, None, tuple(k > d and shape.is_dynamic(k) for k in range(shape.rank)))
        x = b.emit(ops.SetDimensionSize((d,)), x, b.constant(S32, shape.dims[d]), shape=rest)
    return b.tuple_of([x, sizes])


def _trimmed(b: Builder, x: Instruction, shape: Shape) -> Instruction:
    """The inverse of `_padded`."""
    if not any(array.dynamic for array in shape.arrays()):
        return x
    if isinstance(shape, TupleShape):
        return b.tuple_of([_trimmed(b, *pair) for pair in zip(parts_of(b, x), shape.elements, strict=True)])
    assert isinstance(shape, ArrayShape)
    x, sizes = parts_of(b, x)
    for d, size in enumerate(scalars(b, sizes)):
        if shape.is_dynamic(d):
            x = b.emit(ops.SetDimensionSize((d,)), x, size)
    return x
