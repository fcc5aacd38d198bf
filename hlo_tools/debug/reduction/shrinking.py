"""A transformation that makes arrays smaller.

All dimensions of one size shrink together, which keeps most operands in agreement without knowing which dimensions
belong together. Shapes that follow from others are inferred anew, and the verifier refuses what still does not fit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.editor import CaseEditor, Transformation
from hlo_tools.errors import ShapeError
from hlo_tools.interpreter.rules import Value
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import SliceDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape, Shape


class _Shrink(NamedTuple):
    sizes: Mapping[int, int]  # from old to new
    keeps_end: bool  # whether arguments and constants keep their last elements rather than their first

    def dims(self, dims: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.sizes.get(size, size) for size in dims)

    def shape(self, shape: Shape) -> Shape:
        return shape.map_arrays(lambda array: _resized(array, self.dims(array.dims)))

    def value(self, value: Value, has_device_axis: bool = False) -> Value:
        if value is None or isinstance(value, tuple):
            return value and tuple(self.value(part, has_device_axis) for part in value)
        sizes = self.dims(value.shape[has_device_axis:])
        return value[(..., *(slice(-size, None) if self.keeps_end else slice(size) for size in sizes))].copy()

    def literal(self, literal: Literal) -> Literal:
        if isinstance(literal.data, tuple):
            return Literal.tuple_of(tuple(map(self.literal, literal.data)))
        if literal.data is None or not isinstance(literal.shape, ArrayShape):
            return Literal(self.shape(literal.shape), literal.data)
        return Literal.from_array(self.value(literal.array()))


def _shrinks(case: Case) -> list[_Shrink]:
    """The largest reductions in size first."""
    arrays = [array for instr in case.module.instructions() for array in instr.shape.arrays()]
    if any(array.dynamic for array in arrays):
        return []
    sizes = sorted({size for array in arrays for size in array.dims if size > 1}, reverse=True)
    mappings = [dict.fromkeys(sizes, new) for new in (1, 2) if sizes]
    for size in sizes:
        mappings += [{size: new} for new in dict.fromkeys((1, (size + 1) // 2, size * 3 // 4))]
    return [_Shrink(mapping, keeps_end) for mapping in mappings for keeps_end in (False, True)]


def _shrink(editor: CaseEditor, sites: Sequence[_Shrink]) -> None:
    (shrink,) = sites
    for computation in editor.module.computations():
        for instr in computation.post_order():
            computation.update(instr, op=_fitted_op(instr, shrink))
            computation.update(instr, shape=_fitted_shape(instr, shrink))
    editor.arguments = {
        x: shrink.value(value, editor.case.devices.are_several) for x, value in editor.arguments.items()
    }


def _fitted_op(instr: Instruction, shrink: _Shrink) -> Op:
    """The op, with the sizes in its attributes brought within those of its operands, which have shrunk already."""
    op: Op = instr.op
    if isinstance(op, ops.Constant):
        return ops.Constant(shrink.literal(op.literal))
    if not isinstance(op, ops.Slice | ops.DynamicSlice | ops.Gather | ops.TopK):
        return op
    room = instr.operands[0].array.dims
    match op:
        case ops.Slice():
            return ops.Slice(tuple(map(_fitted_range, op.slice, shrink.dims(instr.array.dims), room)))
        case ops.DynamicSlice():
            return op.replace(dynamic_slice_sizes=tuple(map(min, shrink.dims(op.dynamic_slice_sizes), room)))
        case ops.Gather():
            return op.replace(slice_sizes=tuple(map(min, shrink.dims(op.slice_sizes), room)))
        case ops.TopK():
            return op.replace(k=min(*shrink.dims([op.k]), room[-1]))


def _fitted_range(old: SliceDim, count: int, room: int) -> SliceDim:
    """`count` elements if there is room, from the old start or as near to it as they fit."""
    span = min(max((count - 1) * old.stride + 1, 0), room)
    start = min(old.start, room - span)
    return SliceDim(start, start + span, old.stride)


def _fitted_shape(instr: Instruction, shrink: _Shrink) -> Shape:
    shape, operands = shrink.shape(instr.shape), [operand.shape for operand in instr.operands]
    if isinstance(instr.op, ops.Reshape):
        return _holding(instr.operands[0].array.size, shape.arrays()[0])
    try:
        inferred = instr.op.infer(*operands).arrays()
    except ShapeError:  # such as a broadcast, whose shape is its own
        return shape
    dims = (array.dims for array in inferred)
    return shape.map_arrays(lambda array: _resized(array, next(dims, array.dims)))


def _holding(size: int, shape: ArrayShape) -> ArrayShape:
    """The shape with one dimension changed, if that gives it `size` elements."""
    for d, old in enumerate(shape.dims if shape.size != size else ()):
        others = math.prod(shape.dims[:d] + shape.dims[d + 1 :])
        if old > 1 and others and size % others == 0:
            return _resized(shape, (*shape.dims[:d], size // others, *shape.dims[d + 1 :]))
    return shape


def _resized(array: ArrayShape, dims: Sequence[int]) -> ArrayShape:
    return ArrayShape(array.type, dims, array.layout)


SHRINK = Transformation(_shrinks, _shrink, in_groups=False)
